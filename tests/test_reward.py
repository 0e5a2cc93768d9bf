"""Surprise, the staged faults, best-of-N and gradient guidance."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

from miralib import MiraError
from miralib.codec import to_pixels
from miralib.codec.pixels import for_imagenet
from miralib.reward import Steering, Windows, best_of, rate, reward, steer
from miralib.reward.jepa import JepaConfig, SmallJepa
from miralib.reward.search import candidates, expected_best
from miralib.reward.staged import BOUNCES, FAULTS, stage
from miralib.reward.surprise import _build, load, surprise, vjepa2

pytestmark = pytest.mark.usefixtures("seeded", "home")
CPU, SHORT = torch.device("cpu"), Windows(window=4, context=2, stride=2)


@pytest.fixture(scope="module")
def small_vjepa(tmp_path_factory):
    from transformers import VJEPA2Config, VJEPA2Model

    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2, "crop_size": 48}
    sizes |= {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    folder = tmp_path_factory.mktemp("vjepa")
    net = VJEPA2Model(VJEPA2Config(**sizes, initializer_range=0.3))
    net.predictor.embeddings.mask_tokens.data.zero_()[0].normal_()  # as in the released weights
    net.save_pretrained(folder)
    return str(folder)


def darkness(pixels, context):
    """A predictor that is the less surprised the darker the future is."""
    angle = 0.5 * (1 + pixels[:, context:].mean((2, 3, 4)))
    return torch.stack([angle.cos(), angle.sin()], -1), torch.tensor([[[1.0, 0.0]]])


def test_surprise_is_one_minus_the_cosine_in_each_window():
    levels = torch.linspace(-1, 1, 24)
    found = surprise(darkness, levels.view(1, 24, 1, 1, 1), Windows())
    each = 1 - (0.5 * (1 + levels)).cos()
    assert tiny.close(found, torch.stack([each[8:16].mean(), each[16:].mean()])[None])
    with pytest.raises(MiraError, match="does not fit"):
        surprise(darkness, torch.zeros(1, 15, 1, 1, 1), Windows())
    with pytest.raises(MiraError, match="Unknown reward"):
        reward("vjepa")


@pytest.mark.parametrize("side", [32, 48])
def test_vjepa_is_the_librarys_own_with_the_trained_mask_token_at_any_side(small_vjepa, side):
    from transformers import VJEPA2Model

    pixels, net = (
        torch.rand(1, 6, side, side, 3),
        VJEPA2Model.from_pretrained(small_vjepa, crop_size=side),
    )
    net.predictor.embeddings.forward = partial(net.predictor.embeddings.forward, mask_index=0)
    video, cut = for_imagenet(pixels[0])[None], (side // 16) ** 2
    numbers = torch.arange(3 * cut)[None]
    past = net.encoder(video[:, :2]).last_hidden_state
    guess = net.predictor(past, [numbers[:, :cut]], [numbers[:, cut:]]).last_hidden_state
    future = F.layer_norm(net.get_vision_features(video)[:, cut:], (24,))
    assert all(map(tiny.close, vjepa2(side, CPU, small_vjepa)(pixels, 2), (guess, future)))
    assert not any(p.requires_grad for p in load(_build, small_vjepa, CPU).parameters())


def test_vjepa_in_bf16_is_as_surprised_as_in_fp32(small_vjepa):
    pixels = torch.rand(2, 4, 32, 32, 3)
    full, half = (
        surprise(vjepa2(32, CPU, small_vjepa, dtype), pixels, SHORT)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert half.dtype == torch.float32 and 0 < (full - half).abs().max() < 0.02


def test_no_prediction_sees_the_future(small_vjepa):
    pixels = torch.rand(1, 8, 32, 32, 3)
    other = torch.cat([pixels[:, :4], -pixels[:, 4:]], 1)
    for predict in vjepa2(32, CPU, small_vjepa), SmallJepa(JepaConfig(width=16, size=(32, 32))):
        (guess, future), (same, changed) = predict(pixels, 4), predict(other, 4)
        assert tiny.close(guess, same) and tiny.apart(future, changed)


@pytest.mark.parametrize("seed", range(3))
def test_a_staged_fault_changes_the_ball_alone_and_only_after_the_context(seed):
    videos = stage(seed)
    white = {kind: (video[:, 8:].min(-1) > 190).sum((1, 2)) for kind, video in videos.items()}
    for kind in FAULTS:
        changed = (videos[kind] != videos["real"]).any(-1).mean((1, 2))
        assert not changed[: BOUNCES[0]].any() and 0 < changed[-4] < 0.2
    assert white["real"][:18].all() and not white["vanish"][15:].any() and not white["wall"][-1]
    assert np.array_equal(videos["frozen"][-1], videos["frozen"][BOUNCES[1]])


def test_expected_best_is_the_mean_over_every_subset():
    costs, values = np.random.default_rng(0).random((2, 7))
    for count in (1, 3, 7):
        picks = [values[min(some, key=costs.__getitem__)] for some in combinations(range(7), count)]
        assert expected_best(costs, values, count) == pytest.approx(np.mean(picks))


def test_best_of_returns_the_candidate_whose_view_costs_least(dino):
    model, frames, keys = tiny.model(dino), tiny.frames(4, 8).numpy(), tiny.keys(4, 12).numpy()
    drawn = candidates(model, frames, keys, 5)
    best = best_of(model, frames, keys, lambda pixels: pixels.mean((1, 2, 3, 4)), 5, view=2)
    assert np.array_equal(best, drawn[drawn[:, 2].mean((1, 2, 3, 4)).argmin()])
    assert len({x.tobytes() for x in drawn}) == 5


@pytest.mark.parametrize("whole", [False, True])
def test_a_gradient_lowers_the_surprise_and_each_option_tells(dino, whole):
    model = tiny.model(dino, {} if whole else tiny.EXTRAS, steps=4, knee=0.5)
    frames, keys = tiny.frames(4, 10).numpy(), tiny.keys(4, 14).numpy()

    def cost(**options):
        drawn = steer(
            model, frames, keys, darkness, Steering(whole=whole, windows=SHORT, **options), 1
        )
        assert drawn.shape == (4, 4, *tiny.SIZE, 3)
        return float(to_pixels(torch.from_numpy(drawn[1])).mean())

    assert cost(scale=2) < cost(scale=2, every=4) < cost(scale=0) != cost(scale=0, context=2)


def test_steering_goes_through_the_models_sampler(dino):
    model, frames, keys = tiny.model(dino), tiny.frames(4, 10).numpy(), tiny.keys(4, 12).numpy()
    idle = replace(model, sampler=lambda v, z, times, shape: z)

    def drawn(model, scale):
        return steer(model, frames, keys, darkness, Steering(scale=scale, windows=SHORT))

    assert np.array_equal(drawn(idle, 0), drawn(idle, 2))
    assert not np.array_equal(drawn(idle, 0), drawn(model, 0))


def test_every_bit_of_a_seed_changes_steering_and_candidates(dino):
    model, frames, keys = tiny.model(dino), tiny.frames(4, 10).numpy(), tiny.keys(4, 12).numpy()
    plain, seeds = Steering(scale=0, windows=SHORT), (0, 1, 2**32)
    assert len({steer(model, frames, keys, darkness, plain, seed=x).tobytes() for x in seeds}) == 3
    assert len({candidates(model, frames, keys, 1, x).tobytes() for x in seeds}) == 3


def test_steering_needs_only_the_frames_that_it_reads(dino):
    model, frames, keys = tiny.model(dino), tiny.frames(4, 18).numpy(), tiny.keys(4, 20).numpy()
    long = Steering(windows=Windows(window=18, context=16))
    assert steer(model, frames, keys, darkness, long).shape[:2] == (4, 2)
    with pytest.raises(MiraError, match="16 frames are too few: this needs 18"):
        steer(model, frames[:, 2:], keys[:, 2:], darkness, long)


def test_steering_gives_each_latent_the_keys_that_a_stream_does(dino):
    model, frames, keys = tiny.model(dino), tiny.frames(4, 10).numpy(), tiny.keys(4, 14).numpy()
    plain = Steering(scale=0, windows=SHORT)
    usual = steer(model, frames, keys, darkness, plain)
    for row, first in {9: 0, 10: 0, 11: 2, 12: 2, 13: 4}.items():
        other = keys.copy()
        other[:, row] ^= True
        moved = (steer(model, frames, other, darkness, plain) != usual).any((0, 2, 3, 4))
        assert moved.tolist() == [time >= first for time in range(4)]
    with pytest.raises(MiraError, match="previous clean latent"):
        steer(model, frames, keys, darkness, Steering(whole=True))


def test_the_shipped_jepa_is_surprised_by_a_cut():
    """On average: a cut between two scenes that look alike can go unnoticed."""
    real = np.stack([stage(seed)["real"] for seed in range(4)])
    cut = np.concatenate([real[:, :12], np.roll(real, -1, 0)[:, 12:]], 1)
    assert 0 < 1.3 * rate(reward(), real).mean() < rate(reward(), cut).mean()
