"""The distances agree with closed forms and libraries, grow with damage, and catch controls."""

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage

from miralib.codec import to_pixels
from miralib.codec.pixels import for_imagenet
from miralib.data import open_dataset
from miralib.errors import MiraError
from miralib.metrics import damage, networks, psnr
from miralib.metrics.clips import unseen_clips
from miralib.metrics.distances import compare
from miralib.metrics.frechet import floor, frechet, ratio, unpaired
from miralib.metrics.intervals import jackknife, summary
from miralib.metrics.networks import JUDGES, features
from miralib.metrics.perceptual import perceptual
from miralib.metrics.pixels import ssim


@pytest.fixture(scope="module")
def play():
    """Two sets [3, 2, 8, 64, 112, 3] of the same matches, at different times."""
    data = open_dataset()
    return [
        np.stack([data.clip(m, t, 8, players=(0, 2)).frames for m in range(3)]) for t in (30, 70)
    ]


@pytest.fixture
def fresh():
    """For a test that loads a network with made-up weights under a real name."""
    networks.load.cache_clear()
    yield
    networks.load.cache_clear()


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def test_ssim_is_wangs_formula(play):
    a, b = play[0][0, 0, :2] / 255, play[0][0, 0, 2:4] / 255

    def mean(x):
        return ndimage.gaussian_filter(x, 1.5, mode="mirror", radius=5, axes=(1, 2))

    ma, mb = mean(a), mean(b)
    light = (2 * ma * mb + 1e-4) / (ma**2 + mb**2 + 1e-4)
    shape = (2 * (mean(a * b) - ma * mb) + 9e-4) / (mean(a * a + b * b) - ma**2 - mb**2 + 9e-4)
    found = ssim(play[0][0, 0, :2], play[0][0, 0, 2:4])
    assert found == pytest.approx((light * shape).mean((1, 2, 3)), abs=1e-4)
    assert ssim(play[0][0, 0, 0], play[0][0, 0, 0]) == pytest.approx(1, abs=1e-4)


def test_psnr_is_that_of_torchmetrics(play):
    from torchmetrics.functional.image import peak_signal_noise_ratio

    a, b = (torch.tensor(video[0, 0, 0]).float() for video in play)
    wanted = float(peak_signal_noise_ratio(a, b, data_range=255.0))
    assert psnr(*(video[0, 0, 0] for video in play)) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("spoil", [damage.blurred, damage.noisy])
def test_each_score_of_frames_worsens_with_damage(play, spoil):
    true = play[0][0, :, 0]
    copies = [spoil(true, amount) for amount in (0, 2, 16)]
    for score in (psnr, ssim):
        assert (np.diff([score(copy, true).mean() for copy in copies]) < 0).all()
    for name in ("resnet18", "dinov2-small"):
        none, little, much = (perceptual(name, copy, true) for copy in copies)
        assert 0 == none < little < much


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_lpips_is_the_librarys_on_alexnet_with_pixels_in_its_range(play, monkeypatch, fresh):
    import lpips

    net, asked = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False), []
    monkeypatch.setattr(lpips, "LPIPS", lambda **options: asked.append(options["net"]) or net)
    a, b = (video[0, :, 0] for video in play)
    wanted = net(*(torch.tensor(x).permute(0, 3, 1, 2) / 255 for x in (a, b)), normalize=True)
    assert perceptual("lpips", a, b) == pytest.approx(wanted.mean().item(), rel=1e-4)
    assert asked == ["alex"] and perceptual("lpips", a, a) == 0
    with pytest.raises(MiraError, match="at least 31"):
        perceptual("lpips", a[:, :30], b[:, :30])


def test_inception_gets_the_frames_as_they_are(play, monkeypatch, fresh):
    from torch_fidelity import feature_extractor_inceptionv3 as module

    seen, net = [], module.FeatureExtractorInceptionV3
    monkeypatch.setattr(module, "load_state_dict_from_url", lambda *_, **__: None)
    monkeypatch.setattr(net, "load_state_dict", lambda self, _: seen.append(self))
    video = play[0][:1, :1, :1]
    found = features("inception", video)
    (wanted,) = seen[0](torch.tensor(video[0, 0]).permute(0, 3, 1, 2))
    assert found.shape == (1, 1, 2048) and np.allclose(found[0], wanted, rtol=1e-4, atol=0)


class Corner(torch.nn.Module):
    """Is called as the published I3D is, and tells what it was given."""

    def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
        assert return_features and not rescale and not resize and x.shape[1:] == (3, 8, 224, 224)
        return x[:, 0, :, 0, 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_i3d_is_read_from_the_users_file(home, fresh):
    video = np.zeros((1, 1, 8, 4, 6, 3), np.uint8)
    video[:, :, 4:] = 255
    with pytest.raises(MiraError, match="networks/i3d_torchscript.pt"):
        features("i3d", video)
    (home / "networks").mkdir(parents=True)
    torch.jit.script(Corner()).save(home / "networks" / networks.I3D_FILE)
    assert features("i3d", video)[0, 0] == pytest.approx([-1] * 4 + [1] * 4)


def test_vjepa_reads_whole_clips_at_its_own_size(play, tmp_path, monkeypatch, seeded):
    from transformers import VJEPA2Config, VJEPA2Model

    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    predictor = {f"pred_{name}": size for name, size in sizes.items()}
    net = VJEPA2Model(VJEPA2Config(crop_size=32, **sizes, **predictor)).eval()
    net.save_pretrained(tmp_path)
    monkeypatch.setitem(JUDGES, "vjepa2", JUDGES["vjepa2"]._replace(source=str(tmp_path)))
    video = play[0][:1, :1, :, :32, :32]
    images = for_imagenet(to_pixels(torch.tensor(video[0, 0])))
    wanted = net(images[None]).last_hidden_state.mean(1).detach()
    assert np.allclose(features("vjepa2", video)[0], wanted, atol=1e-5)
    assert features("vjepa2", play[0]).shape == (3, 2, 24)


def test_frechet_has_the_closed_form_of_a_shift_and_a_stretch():
    x = normal(0, 50, 6)
    x -= x.mean(0)
    assert frechet(x, x) == pytest.approx(0, abs=1e-9)
    assert frechet(x, 3 * x + 2) == pytest.approx(4 * 6 + 4 * x.var(0, ddof=1).sum())


@pytest.mark.parametrize("count", [40, 9, 3])
def test_frechet_agrees_with_scipy_and_torchmetrics_with_many_samples_or_few(count):
    from torchmetrics.image.fid import FrechetInceptionDistance

    a, b = normal(0, count, 8) @ normal(1, 8, 8), normal(2, count + 5, 8) + 1
    net = torch.nn.Identity()
    net.num_features = 8
    metric = FrechetInceptionDistance(net)
    metric.update(torch.tensor(a), real=True)
    metric.update(torch.tensor(b), real=False)
    assert (
        frechet(a, b)
        == pytest.approx(frechet(b, a))
        == pytest.approx(metric.compute().item(), 1e-5)
    )
    if count > 8:  # with fewer, the product is singular and its root unsound
        ca, cb = np.cov(a.T), np.cov(b.T)
        trace = np.trace(ca + cb - 2 * linalg.sqrtm(ca @ cb).real)
        assert frechet(a, b) == pytest.approx(np.square(a.mean(0) - b.mean(0)).sum() + trace, 1e-5)


def test_the_floor_falls_with_the_sample_count_and_pulls_a_ratio_to_one():
    floors = [floor(normal(0, 3, count, 64)) for count in (8, 64, 512)]
    assert floors[0] > 2 * floors[1] > 8 * floors[2] > 0
    reals, made = normal(1, 4, 32, 64), normal(2, 32, 64)
    late, early = unpaired(made + 2**0.5, reals), unpaired(made + 1, reals)  # truly 2 to 1
    assert ratio(late, early) < 1.7 and ratio(late, early, floor(reals)) == pytest.approx(2, 0.1)
    assert np.isnan(ratio(3, 1, floor=1)) and np.isnan(ratio(0, 0))


def test_a_paired_copy_escapes_the_floor_and_a_perfect_stranger_does_not():
    real, stranger, *others = normal(0, 4, 8, 4, 64)
    copy = real + 0.1 * normal(1, 8, 4, 64)
    found = compare({"real": real, "reconstructed": copy, "generated": stranger}, np.stack(others))
    least = found["floor"]["mean"]
    assert found["samples"] == 32 and found["reconstructed_paired"]["mean"] < least / 20
    for name in ("reconstructed_unpaired", "generated_unpaired", "generated_paired"):
        assert found[name]["mean"] == pytest.approx(least, 0.1)
    assert found["generation_ratio_paired"]["mean"] > 20 and "steps_ratio_paired" not in found
    assert found["generation_ratio_unpaired"]["mean"] == pytest.approx(1, 0.1)


def test_the_jackknife_of_a_mean_is_students_interval():
    x = normal(0, 6)

    def statistics(some):
        return {"mean": x[some].mean(), "never": np.nan, "frail": 1 if 0 in some else np.nan}

    found = jackknife(statistics, len(x))
    assert found["mean"] == pytest.approx(summary(x), abs=1e-4)
    assert found["never"] is None and found["frail"] == {"mean": 1, "n": 6}


@pytest.mark.parametrize("name", ["dinov2-small", "resnet50"])
def test_a_distance_of_frames_grows_with_damage_and_is_blind_to_order(play, name):
    video = play[0][:2, :1, [0, 7]]
    real = features(name, video)
    little, much = (frechet(features(name, damage.blurred(video, n)), real) for n in (1, 8))
    assert frechet(features(name, video[:, :, ::-1]), real) < little / 1000 < much / 1000
    assert np.allclose(features(name, video, every=2)[:, 0], real[:, 1], atol=1e-3)


def test_the_clip_network_notices_shuffled_and_frozen_frames():
    videos = np.array([[c.frames for c in unseen_clips(n, [20, 20], (64, 112))] for n in (0, 1)])
    real, other = videos.swapaxes(0, 1)
    clips = real, damage.shuffled(real), damage.frozen(real)
    reference = features("resnet50-motion", other)
    least, *spoilt = (frechet(features("resnet50-motion", x), reference) for x in clips)
    assert min(spoilt) > 2 * least


FRAMES = np.zeros((1, 1, 2, 12, 12, 3), np.uint8)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: frechet(normal(0, 1, 4), normal(0, 5, 4)), "two or more"),
        (lambda: frechet(normal(0, 5, 4) * np.nan, normal(0, 5, 4)), "finite"),
        (lambda: frechet(normal(0, 5, 3), normal(0, 5, 4)), "of 3 and of 4"),
        (lambda: unpaired(normal(0, 5, 4), [normal(0, 6, 4)]), "equal sample counts"),
        (lambda: floor([normal(0, 5, 4)]), "two or more sets"),
        (lambda: features("vgg", FRAMES), "Unknown network 'vgg'.*resnet50"),
        (lambda: features("resnet50", FRAMES / 255), "uint8"),
        (lambda: features("resnet50", FRAMES, every=0), "every"),
        (lambda: features("resnet50-motion", FRAMES), "3 frames"),
        (lambda: perceptual("vgg", FRAMES, FRAMES), "Unknown.*lpips"),
        (lambda: ssim(FRAMES, FRAMES[0]), "one shape"),
        (lambda: ssim(FRAMES[..., :4, :], FRAMES[..., :4, :]), "at least 11"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(MiraError, match=cause):
        call()
