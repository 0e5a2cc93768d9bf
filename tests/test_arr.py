"""The action probe, its training, and ARR."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchmetrics.functional.classification import binary_average_precision

from miralib.arena import Match
from miralib.errors import MiraError
from miralib.keys import KEYS, A, D, Q
from miralib.metrics.action_probe import MIRRORED, WEIGHTS, load_probe, pressed, shipped_probe
from miralib.metrics.arr import accuracy, arr, average_precision, model_arr
from miralib.metrics.clips import unseen_clip
from miralib.store import read_tensors
from scripts import train_action_probe as training


@cache
def real():
    clips = [unseen_clip(seed, 24, (64, 112)) for seed in range(4)]
    return [clip.frames for clip in clips], [clip.keys for clip in clips]


class Lamps:
    """A perfect probe, for videos whose frames show the keys that caused them."""

    key_names = KEYS

    def read(self, video):
        return pressed(np.roll(video[:, :, 0, :, 0], -1, 1)).astype(float)


def lamps(keys):
    return np.roll(keys, 1, -2)[..., None, :, None].astype(np.uint8)


def test_average_precision_agrees_with_torchmetrics_on_resamples_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.random((4, 50)) < 0.3
    labels[3] = False
    scores = ((rng.random((4, 50)) + 0.5 * labels) / 1.5).round(1)
    counts = np.array([[1, 1, 1, 1], [3, 0, 0, 1], [0, 2, 1, 1], [0, 0, 0, 4]])
    found = average_precision(scores, labels, counts)
    for row, value in zip(counts[:3], found, strict=False):
        drawn = (torch.from_numpy(x.repeat(row, 0).ravel()) for x in (scores, labels))
        assert value == pytest.approx(binary_average_precision(*drawn).item(), abs=1e-5)
    assert np.isnan(found[3])


def test_a_key_counts_in_the_windows_that_show_its_effect():
    keys = np.zeros((20, 9), bool)
    keys[9, A] = True  # it changes frame 9 into frame 10
    assert np.flatnonzero(pressed(keys)[:, A]).tolist() == list(range(3, 10))
    assert pressed(keys).shape == (13, 9)


def test_arr_is_one_for_a_faithful_video_and_the_rate_for_a_key_that_is_ignored():
    keys = np.random.default_rng(0).random((8, 4, 30, 9)) < 0.04
    keys[..., Q] = False
    deaf = lamps(keys & (np.arange(9) != D))
    result = arr(deaf, lamps(keys), keys, Lamps())
    rate = pressed(keys)[..., D].mean()
    assert result["keys"]["A"]["arr"] == {"mean": 1, "low": 1, "high": 1}
    assert result["keys"]["D"]["arr"]["mean"] == pytest.approx(rate, abs=1e-4)
    assert result["keys"]["Q"]["arr"] is None
    assert result["arr"]["mean"] == pytest.approx((7 + rate) / 8, abs=1e-4)
    assert result["arr"]["low"] < result["arr"]["mean"] < result["arr"]["high"]
    assert result["shuffled_keys"]["high"] < 0.35 and result["frozen"]["high"] < 0.35
    assert (result["matches"], result["windows"]) == (8, 8 * 4 * 23)


def test_the_shipped_probe_reads_real_play_and_fails_on_the_controls():
    result = accuracy(*real())
    assert result["map"]["mean"] > 0.65
    assert result["shuffled_keys"]["mean"] < result["chance"] + 0.1
    assert result["frozen"]["mean"] < result["map"]["mean"] - 0.25
    assert WEIGHTS.stat().st_size < 1.5e6


def test_arr_falls_as_the_video_is_blurred():
    videos, keys = (part[:2] for part in real())
    blurred = (gaussian_filter(videos, sigma, axes=(3, 4)) for sigma in (2, 6))
    some, much = (arr(damaged, videos, keys)["arr"]["mean"] for damaged in blurred)
    assert much < some < 1


def test_a_mirror_swaps_left_and_right():
    video = real()[0][0][0, :10]
    plain, mirrored = shipped_probe().read(video), shipped_probe().read(video[:, :, ::-1])
    assert plain.shape == (3, len(KEYS))
    assert np.allclose(mirrored, plain[:, MIRRORED], atol=0.05)  # grey levels may round apart
    assert not np.allclose(mirrored, plain, atol=0.5)


def test_the_mirrored_motion_is_that_of_the_mirrored_keys():
    def moved(held):
        match = Match(0, noise=False)
        keys = np.tile(np.isin(np.arange(9), held), (4, 1))
        for _ in range(20):
            match.step(keys)
        return training.motion(match.state)[0]

    left, right = moved([0, A, Q, 6]), moved([0, D, MIRRORED[Q], 6])
    assert np.allclose(left * training.MIRRORED_MOTION.numpy(), right, atol=0.05)
    assert not np.allclose(left, right, atol=0.5)


def test_bad_input_is_named():
    video, keys = np.zeros((4, 8, 64, 112, 3), np.uint8), np.zeros((4, 8, 9), bool)
    for videos, rows, words in [
        ([video], [keys], "two or more"),
        ([video], [keys, keys], "1 videos"),
        ([video] * 2, [keys, keys[:2]], "one shape"),
        ([video[:, :7]] * 2, [keys[:, :7]] * 2, "8 or more"),
        ([video[:2]] * 2, [keys] * 2, "do not fit"),
        ([video[:, :, :32]] * 2, [keys] * 2, "64, 112"),
        ([video / 255] * 2, [keys] * 2, "uint8"),
    ]:
        with pytest.raises(MiraError, match=words):
            accuracy(videos, rows)
    assert accuracy([video] * 2, [keys] * 2)["map"] is None


def test_a_model_that_draws_the_truth_has_an_arr_of_one(monkeypatch):
    def rollouts(frames, keys, seeds):
        return unseen_clip(seeds[0], keys[0].shape[1], (64, 112)).frames[
            None, :, len(frames[0][0]) :
        ]

    codec = SimpleNamespace(cfg=SimpleNamespace(time_stride=2))
    model = SimpleNamespace(codec=codec, fps=20, size=(64, 112), players=4, rollouts=rollouts)
    model.game = "arena"
    monkeypatch.setattr("miralib.metrics.arr.reconstruct", lambda model, frames: frames)
    result = model_arr(model, matches=2, seconds=0.5, seed=0)
    assert result["arr"]["mean"] == 1 and result["windows"] == 2 * 4 * 3
    assert result["map_generated"]["mean"] > 0.6  # so the keys are those of these frames
    with pytest.raises(MiraError, match="0.4 seconds"):
        model_arr(model, seconds=0.2)


def test_no_training_window_crosses_a_cut():
    frame = torch.cat([torch.arange(9), torch.arange(50, 58)])
    keys = torch.zeros(17, 9, dtype=torch.bool)
    keys[0, Q] = True
    weights = training.chances(training.Footage(None, None, keys, None, frame))
    assert weights.tolist() == [1 + training.RARE[Q], 1, 0, 0, 0, 0, 0, 0, 0, 1]


def test_training_is_repeatable_and_goes_on_from_a_probe(home, tmp_path):
    first, again, more = (tmp_path / name for name in "abc")
    small = {"steps": 1, "matches": 1, "seconds": 1, "batch": 2, "learning_rate": 1e-3}
    training.train(first, **small)
    training.train(again, **small)
    assert first.read_bytes() == again.read_bytes()
    training.train(more, start=WEIGHTS, stop=1, **small | {"steps": 5})
    assert read_tensors(more)[1] == [*read_tensors(WEIGHTS)[1], small]
    assert 0 < (load_probe(more).join.weight - shipped_probe().join.weight).abs().max() < 0.01
