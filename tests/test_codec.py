import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import apart, close

from miralib.codec import Codec, losses, to_pixels, to_uint8
from miralib.codec.extractor import Extractor, aggregate
from miralib.codec.losses import LPIPS, CodecLoss, CodecLossConfig, dino_distance, feature_distance
from miralib.codec.pixels import for_imagenet
from miralib.config import changed
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL, HUD_LABEL
from miralib.training.codec import MaskedLossConfig

pytestmark = pytest.mark.usefixtures("seeded")
DINO_ONLY = CodecLossConfig(perceptual="none")


def pixels(*shape):
    return to_pixels(tiny.frames(*shape))


@pytest.fixture
def codec(dino):
    return tiny.codec(extractor=dino)


@pytest.fixture(scope="module")
def random_lpips():
    return LPIPS(random_trunk=True)


@pytest.fixture
def lpips(random_lpips, monkeypatch):
    monkeypatch.setattr(losses, "LPIPS", lambda: random_lpips)
    return random_lpips


def test_every_level_survives_the_pixel_range_and_the_rest_is_clipped():
    levels = torch.arange(256).to(torch.uint8)
    assert to_pixels(levels)[[0, -1]].tolist() == [-1, 1]
    assert torch.equal(to_uint8(to_pixels(levels)), levels)
    assert to_uint8(torch.tensor([-3, 1.01, 9])).tolist() == [0, 255, 255]
    white = for_imagenet(torch.ones(1, 2, 5, 3))
    assert white.shape == (1, 3, 2, 5)
    assert close(white[0, :, 0, 0], torch.tensor([2.2489, 2.4286, 2.64]))


# The extractor


def check_against_hidden_states(name, blocks, size, grid, leading):
    """`leading` tokens come before the patches."""
    from transformers import AutoModel

    images = torch.rand(2, *size, 3) * 2 - 1
    with torch.no_grad():
        model = AutoModel.from_pretrained(name)
        whole = model(for_imagenet(images), output_hidden_states=True)
    wanted = torch.stack([whole.hidden_states[block][:, leading:] for block in sorted(blocks)])
    assert close(Extractor(name, blocks, size, normalise=False)(images), wanted.unflatten(2, grid))
    net, norm = Extractor(name, blocks, size), getattr(model, "layernorm", None) or model.norm
    assert close(net(images), norm(wanted).unflatten(2, grid))
    assert len(net.layers) == max(*blocks, 1)
    assert not net.training and not any(p.requires_grad for p in net.parameters())


@pytest.mark.parametrize("blocks", [(0,), (0, 1), (2, 1)])
def test_the_extractor_reads_the_blocks_asked_for(dino, blocks):
    check_against_hidden_states(dino, blocks, (8, 12), (2, 3), 1)


def test_the_real_dinov2_is_read_likewise():
    check_against_hidden_states("facebook/dinov2-small", (0, 1, 5), (56, 98), (4, 7), 1)


def test_no_normalised_block_drowns_another_and_the_last_is_dinos_own_output():
    from transformers import AutoModel

    name, size, images = "facebook/dinov2-small", (56, 98), torch.rand(2, 56, 98, 3) * 2 - 1
    raw, normalised = (Extractor(name, (6, 12), size, normalise=x)(images) for x in (False, True))
    output = AutoModel.from_pretrained(name)(for_imagenet(images)).last_hidden_state
    assert close(normalised[1].flatten(1, 2), output[:, 1:])
    assert raw[0].norm() / raw[1].norm() < 0.2
    assert 1 / 3 < normalised[0].norm() / normalised[1].norm() < 3  # the norm's gains differ


@pytest.mark.parametrize("normalise", [False, True])
def test_the_encoder_and_p_dino_read_blocks_as_the_config_says(dino, normalise):
    codec, (a, b) = tiny.codec(extractor=dino, normalise_blocks=normalise), pixels(2, 2)
    net = Extractor(dino, codec.cfg.blocks, codec.cfg.extractor_size, normalise=normalise)
    assert close(codec.features(a[None])[0], aggregate(net(a)))
    assert close(dino_distance(codec, a, b), feature_distance(net(a), net(b), -1))
    scratch = tiny.codec(extractor=dino, normalise_blocks=normalise, features="scratch")
    assert scratch.encoder.final_norm.weight.requires_grad == normalise


def test_a_dinov3_with_random_weights_is_read_past_its_registers_and_trains_a_codec(tmp_path):
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    cfg = DINOv3ViTConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        patch_size=4,
        num_register_tokens=4,
        initializer_range=0.2,
    )
    DINOv3ViTModel(cfg).save_pretrained(tmp_path)
    check_against_hidden_states(str(tmp_path), (0, 1, 2), (16, 24), (4, 6), 5)
    codec = tiny.codec(extractor=str(tmp_path), extractor_size=(16, 24), space_stride=2)
    assert codec.encode(pixels(1, 4)).shape == (1, 2, *tiny.GRID, tiny.CHANNELS)
    CodecLoss(DINO_ONLY, codec)(pixels(1, 4), None)[0].backward()
    assert 0 < codec.bottleneck.weight.grad.norm() < torch.inf


def test_aggregation_is_the_mean_plus_the_deepest_block():
    assert aggregate(torch.tensor([1.0, 2, 6])) == 9


def test_the_extractor_is_shared_and_is_no_part_of_the_weights(codec, dino):
    names = set(codec.state_dict())
    assert codec.extractor is tiny.codec(extractor=dino).extractor
    assert set(codec.state_dict()) == names


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"blocks": [0, 4]}, "3 blocks, so no block 4"),
        ({"extractor_width": 32}, "extractor_width=16"),
        ({"extractor_patch": 2, "extractor_size": [4, 6]}, "extractor_patch=4"),
    ],
)
def test_an_extractor_that_does_not_fit_is_named(dino, changes, cause):
    with pytest.raises(MiraError, match=cause):
        tiny.codec(extractor=dino, **changes).encode(pixels(1, 2))


def test_a_damaged_extractor_is_named(dino, tmp_path):
    folder = shutil.copytree(dino, tmp_path / "dino")
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(MiraError, match="Cannot load the feature extractor"):
        tiny.codec(extractor=str(folder)).encode(pixels(1, 2))


def test_a_failed_download_of_the_extractor_stops_with_its_name(offline):
    with pytest.raises(MiraError, match="feature extractor 'facebook/dinov2-small'"):
        tiny.codec(extractor="facebook/dinov2-small").encode(pixels(1, 2))


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")  # lpips uses an old argument
@pytest.mark.parametrize("name", ["resnet18", "lpips"])
def test_a_failed_download_of_a_perceptual_network_stops_with_its_name(offline, name):
    with pytest.raises(MiraError, match=f"Cannot load the weights of {name}"):
        CodecLoss(CodecLossConfig(perceptual=name), tiny.codec())


# Encoding and decoding


@pytest.mark.parametrize(
    "changes, shape",
    [
        ({}, (3, 2, 3, 4)),
        ({"time_stride": 1, "channels": 5}, (6, 2, 3, 5)),
        ({"time_stride": 3, "place_embedding": True}, (2, 2, 3, 4)),
        ({"extractor_size": [16, 24]}, (3, 4, 6, 4)),
        ({"extractor_size": [16, 24], "space_stride": 2, "blocks": [3]}, (3, 2, 3, 4)),
    ],
)
def test_each_shape_of_codec_gives_back_its_input_shape_and_uses_every_weight(dino, changes, shape):
    codec, clip = tiny.codec(extractor=dino, **changes), pixels(2, 6)
    z = codec.encode(clip)
    decoded = codec.decode(z)
    assert z.shape == (2, *shape) and decoded.shape == clip.shape
    decoded.square().sum().backward()
    assert all(p.grad.any() for p in codec.parameters() if p.numel())


def test_a_latent_token_is_a_linear_function_of_its_own_cell():
    codec = tiny.codec(extractor_size=[16, 24], space_stride=2)
    a, b = torch.randn(2, 1, 4, 4, 6, 16)
    assert close(codec.compress((a + b) / 2), (codec.compress(a) + codec.compress(b)) / 2)
    moved = a.clone()
    moved[0, 3, 1, 4] += 1
    touched = (codec.compress(moved) != codec.compress(a)).any(-1)
    assert touched.nonzero().tolist() == [[0, 1, 0, 2]]


def test_a_latent_holds_its_own_two_frames_of_its_own_view(codec):
    clip = pixels(2, 6)
    other = clip.clone()
    other[1, 3] = 0
    touched = (codec.encode(clip) - codec.encode(other)).abs().amax((2, 3, 4)) > 1e-4
    assert touched.nonzero().tolist() == [[1, 1]]


def test_a_decoder_without_attention_paints_each_token_in_its_own_place():
    codec, z = tiny.codec(), tiny.latents(1, 2)
    codec.stack.blocks = torch.nn.ModuleList()
    other = z.clone()
    other[0, 1, 0, 2] += 1
    wanted = torch.zeros(1, 4, *tiny.SIZE, dtype=torch.bool)
    wanted[0, 2:, :8, 16:] = True
    assert torch.equal((codec.decode(z) != codec.decode(other)).any(-1), wanted)


def test_no_frame_depends_on_a_later_latent():
    codec, z = tiny.codec(), tiny.latents(2, 5)
    other = torch.cat([z[:, :3], tiny.latents(2, 1), z[:, 4:]], 1)
    a, b = codec.decode(z), codec.decode(other)
    assert torch.equal(a[:, :6], b[:, :6])
    assert all(apart(a[:, t], b[:, t]) for t in range(6, 10))


def test_standardising_the_latents_does_not_change_the_picture(codec):
    clip = pixels(1, 2)
    z, before = codec.encode(clip), codec.decode(codec.encode(clip)).detach()
    codec.latent_mean += 2
    codec.latent_std *= 3
    assert apart(codec.encode(clip), z) and close(codec.decode(codec.encode(clip)), before)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"blocks": []}, "at least one block"),
        ({"extractor_size": [9, 12]}, "extractor_size must be"),
        ({"space_stride": 2}, "extractor_size must be"),
        ({"size": [16, 27]}, "twice the latent's grid"),
    ],
)
def test_a_bad_config_is_refused(changes, cause):
    with pytest.raises(MiraError, match=cause):
        Codec(changed(tiny.CODEC, changes))


# Losses


def test_feature_distance_compares_directions():
    x, y = torch.eye(2)[:, None]
    distances = [feature_distance(x, other, -1).item() for other in (5 * x, y, -x)]
    assert distances == pytest.approx([0, 2, 4], abs=1e-4)


def test_reconstruction_weighs_the_ball_and_the_cars():
    cfg = MaskedLossConfig(perceptual="none", l2_weight=4, ball_weight=5, car_weight=2)
    loss, truth = CodecLoss(cfg, tiny.codec()).reconstruction, torch.zeros(1, 1, 1, 3)
    labels = [0, BALL_LABEL, FIRST_CAR_LABEL, FIRST_CAR_LABEL + 3, HUD_LABEL]
    masks = torch.tensor(labels, dtype=torch.uint8).view(-1, 1, 1, 1)
    assert loss(truth - 0.5, truth, None) == 1.5
    assert [loss(truth - 0.5, truth, x) / 1.5 for x in cfg.pixel_weights(masks)] == [1, 5, 2, 2, 1]


@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize("share", [1, 0.5])
def test_the_one_pass_gradient_equals_the_plain_formula(codec, adaptive, share):
    cfg = CodecLossConfig(
        perceptual="resnet18",
        perceptual_weight=0.7,
        dino_weight=0.3,
        adaptive=adaptive,
        perceptual_frames=share,
        l2_weight=2,
    )
    criterion, weights = CodecLoss(cfg, codec), [p for p in codec.parameters() if p.numel()]
    clip, emphasis = pixels(1, 4), 1 + 2 * torch.rand(1, 4, *tiny.SIZE)
    torch.manual_seed(1)
    value, report = criterion(clip, emphasis)
    fast = torch.autograd.grad(value, weights)

    def size(loss):
        return torch.autograd.grad(loss, codec.head.weight, retain_graph=True)[0].norm()

    torch.manual_seed(1)
    seen, decoded = torch.randperm(4)[: int(4 * share)], codec.decode(codec.encode(clip))[0]
    total = base = criterion.reconstruction(decoded, clip[0], emphasis[0])
    for name, weight in [("resnet18", 0.7), ("p-dino", 0.3)]:
        term = criterion.terms[name][1](decoded[seen], clip[0, seen])
        weight *= (size(base) / size(term)).item() if adaptive else 1
        total = total + weight * term
        assert report[name] == pytest.approx(term.item(), rel=1e-4)
        assert report[f"{name} weight"] == pytest.approx(weight, rel=1e-3)
    for a, b in zip(fast, torch.autograd.grad(total, weights), strict=True):
        assert (a - b).norm() < 1e-3 * b.norm()
    assert report["loss"] == pytest.approx(base.item())
    assert report["mse"] == pytest.approx(F.mse_loss(decoded, clip[0]).item())


def test_latent_noise_is_scaled_to_the_latents(codec, monkeypatch):
    clip, seen, decode = pixels(32, 2), [], codec.decode
    monkeypatch.setattr(codec, "decode", lambda z: seen.append(z) or decode(z))
    for noise in (0, 0.5):
        CodecLoss(changed(DINO_ONLY, {"latent_noise": noise, "dino_weight": 0}), codec)(clip, None)
    z = codec.encode(clip)
    levels = (seen[1] - z).flatten(1).std(1) / z.var((0, 1, 2, 3)).mean().sqrt()
    assert torch.equal(seen[0], z) and levels.min() < 0.1 and 0.35 < levels.max() < 0.75


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_lpips_gets_pixels_from_minus_one_to_one(codec, lpips):
    cfg = CodecLossConfig(perceptual="lpips", dino_weight=0, perceptual_frames=1)
    frames, seen = tiny.frames(1, 2), []
    with lpips.net.scaling_layer.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        _, report = CodecLoss(cfg, codec)(to_pixels(frames), None)
    truth = seen[1]
    assert truth.shape == (2, 3, *tiny.SIZE) and (truth.min(), truth.max()) == (-1, 1)
    assert report["lpips"] > 0 and lpips(*[pixels(1)] * 2) == 0


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
@pytest.mark.parametrize("perceptual", ["lpips", "resnet18"])
def test_flat_images_give_finite_gradients(dino, lpips, perceptual):
    codec = tiny.codec(extractor=dino)
    criterion = CodecLoss(CodecLossConfig(perceptual=perceptual, latent_noise=0.25), codec)
    for level, perfect in [(-1.0, False), (-1.0, True), (0.0, True), (1.0, True)]:
        if perfect:
            torch.nn.init.zeros_(codec.head.weight)
            torch.nn.init.constant_(codec.head.bias, level)
        codec.zero_grad()
        criterion(torch.full((1, 2, *tiny.SIZE, 3), level), None)[0].backward()
        assert all(p.grad.isfinite().all() for p in codec.parameters() if p.numel()), level
