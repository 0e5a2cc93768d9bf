"""The report card, and the bank of rollouts and the drift that it is built on."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from miralib.arena import VIEW_SIZE
from miralib.errors import MiraError
from miralib.metrics import networks
from miralib.metrics.bank import Bank
from miralib.metrics.card import SECTIONS, report_card
from miralib.metrics.drift import LongRollout, drift, drive
from miralib.metrics.report import figure, table
from miralib.metrics.targets import TARGETS, Target
from miralib.stream import Runtime, Sampling


@pytest.fixture
def judges(dino, monkeypatch):
    """Small networks under the real names, so that a card takes a second."""
    small = networks.JUDGES["dinov2-small"]._replace(source=dino)
    colour = networks.Judge(lambda *_: lambda pixels: pixels.mean((1, 2)), "")
    monkeypatch.setitem(networks.JUDGES, "dinov2-small", small)
    monkeypatch.setitem(networks.JUDGES, "colour", colour)
    return {"networks": ["dinov2-small"], "perceptual": ["resnet18"]}


class Still:
    """A model with a perfect codec, in whose rollouts nothing ever moves."""

    players, size, fps, sampling, runtime = 4, VIEW_SIZE, 20, Sampling(), Runtime()
    game = "arena"
    codec = SimpleNamespace(
        cfg=tiny.CODEC,
        latent_std=torch.ones(()),
        extractor=None,
        encode=lambda x: x,
        decode=lambda z: z,
    )

    def rollouts(self, frames, keys, seeds, absent=()):
        frames = np.asarray(frames)
        return frames[:, :, -1:].repeat(np.shape(keys)[2] - frames.shape[2], 2)


def targets(result):
    return {row["name"]: row for row in result["card"]["targets"]}


def test_a_model_that_stands_still_misses_the_targets_for_play():
    only = ["keys", "objects", "steering", "hits", "driving"]
    result = report_card(Still(), clips=2, rollouts=0, only=only)
    rows = targets(result)
    for name in ("arr", "steering_ratio", "ball_there_4", "hits_right", "speed_ratio"):
        assert rows[name]["verdict"].startswith("missed"), rows[name]
    for name in ("ball_there_1", "hits_right"):
        assert rows[name]["score"] == rows[name]["baselines"]["frozen"]
    assert rows["codec_psnr"]["verdict"] == "not measured" and "scores" not in result
    assert "Not run: ask for it with --only basics." in table(result)


def test_a_full_card_has_every_target_and_says_what_it_cannot_judge(dino, judges, seeded, home):
    model = tiny.model(dino, tiny.EXTRAS | {"players": 1}, steps=2)
    result = report_card(model, True, clips=2, rollouts=2, seconds=5, **judges)
    rows, sections, text = targets(result), result["card"]["sections"], table(result)
    assert json.loads(json.dumps(result, allow_nan=False))["settings"]["seconds"] == 5
    assert list(rows) == list(TARGETS) and tuple(sections) == SECTIONS
    for name in ("arr", "ball_there_1", "steering_ratio", "hits_right", "speed_ratio"):
        assert rows[name]["verdict"] == "not measured" and "64" in rows[name]["over"]
    assert rows["codec_psnr"]["verdict"].startswith("missed")
    assert rows["steps_ratio"]["over"] == rows["generation_ratio"]["over"]
    assert "8 samples of 2 matches" in rows["steps_ratio"]["over"]
    found = {row["name"]: row["score"] for row in sections["distances"]["rows"]}
    assert found["dinov2-small_two_steps"] == found["dinov2-small_generated"]
    assert found["dinov2-small_two_steps"] != found["dinov2-small_ten_steps"]
    assert all(section["rows"] or section["note"] in text for section in sections.values())
    assert "at 5 s over 4 s" in text and "ball's position at 4 s" in text and "FDD" not in text


@pytest.mark.parametrize("seconds", [60, 300])
def test_the_drift_target_is_judged_only_at_five_minutes(judges, monkeypatch, seconds):
    real = np.random.default_rng(0).integers(0, 256, (4, 2, 1, 20, 4, 4, 3), np.uint8)
    drives = [
        LongRollout(None, {4: a, seconds: b // 4}, b, 0) for a, b in zip(*real[:2], strict=True)
    ]
    monkeypatch.setattr(Bank, "drives", drives)
    monkeypatch.setattr(Bank, "others", real[2:])
    row = targets(report_card(Still(), rollouts=2, only=["drift"], **judges))["drift_ratio"]
    if seconds == 60:
        assert row["verdict"] == "not measured" and "--seconds 300" in row["over"]
    else:
        ends = {name: score["mean"] for name, score in row["baselines"].items()}
        assert row["score"]["mean"] == pytest.approx(ends["300 s"] / ends["4 s"], 0.01)


def test_a_bank_lines_its_videos_up_with_its_clips():
    model = Still()
    model.size = (4, 6)
    bank = Bank(model, matches=2, seed=3)
    real = np.stack([clip.frames for clip in bank.clips])
    assert np.array_equal(real[1], bank.clip(1, 96).frames)
    assert np.array_equal(bank.reconstructed, real[:, :, 16:])
    assert np.array_equal(bank.generated[:, :, -1], real[:, :, 15])
    assert bank.others.shape == (2, 2, 4, 20, 4, 6, 3) and bank.sampled(8) is bank.generated


def test_a_window_is_the_second_that_ends_at_its_time():
    numbers = iter(np.arange(2, 256, dtype=np.uint8).reshape(-1, 1, 2, 1, 1, 1))
    stream = SimpleNamespace(frames=np.zeros((1, 2, 1, 1, 1), np.uint8))
    stream.step = lambda keys, absent: next(numbers) - 1
    model = SimpleNamespace(codec=Still.codec, players=1, fps=20, stream=lambda *_: stream)
    start = SimpleNamespace(frames=np.zeros((1, 16)), keys=np.zeros((1, 16)))
    found = drive(model, start, 6.5)
    assert list(found.windows) == [1, 2, 4, 6]
    assert found.windows[4].ravel().tolist() == list(range(61, 81))
    assert found.tail.ravel().tolist() == list(range(31, 131))


def test_drift_is_flat_for_real_play_and_rises_for_a_picture_that_fades(judges):
    seconds = np.random.default_rng(0).integers(100, 200, (5, 8, 4, 20, 1, 1, 3), np.uint8)

    def curve(early, late):
        drives = [LongRollout(None, {4: a, 9: b}, b, 0) for a, b in zip(early, late, strict=True)]
        return drift("colour", drives, seconds[2:])

    steady, fading = (
        curve(seconds[0] - 20, seconds[1] - 20),
        curve(seconds[0] - 20, seconds[1] - 40),
    )
    assert (
        steady["samples"] == 640 and steady["floor"]["mean"] < steady["windows"]["4"]["mean"] / 20
    )
    assert steady["ratio"]["mean"] == pytest.approx(1, 0.2)
    assert fading["ratio"]["mean"] < fading["ratio_above_floor"]["mean"] == pytest.approx(4, 0.2)


@pytest.mark.parametrize(
    "score, verdict",
    [
        ({"mean": 1, "margin": 0.3}, "met"),
        ({"mean": 1.2, "margin": 0.2}, "met, unsure"),
        ({"mean": 1}, "met, unsure"),
        ({"mean": 0.6, "low": 0.5, "high": 0.8, "margin": 0}, "missed, unsure"),
        ({"mean": 2, "margin": 0.5}, "missed"),
        (None, "can't tell"),
    ],
)
def test_a_verdict_is_sure_only_if_the_whole_interval_agrees(score, verdict):
    assert Target("", "", 0.7, 1.3).verdict(score) == verdict


def test_figures_and_targets_read_plainly():
    assert figure({"mean": 1234.5, "margin": 0.5}) == "1234 ± 0.500"
    assert figure({"mean": 0.5, "low": 0.25, "high": 1}, percent=True) == "50% (25% to 100%)"
    names = "hits_right", "speed_ratio", "drift_ratio"
    assert [str(TARGETS[name]) for name in names] == ["75% or more", "0.7 to 1.3", "1.3 at most"]


@pytest.mark.parametrize(
    "bad, cause",
    [
        ({"clips": 1}, "clips"),
        ({"matches": 1}, "matches"),
        ({"seconds": 0}, "seconds"),
        ({"seed": 999_999}, "belong to datasets"),
        ({"only": ["speed"]}, "Unknown section 'speed'.*driving"),
        ({"networks": ["vgg"]}, "Unknown network"),
        ({"networks": ["i3d"]}, "Cannot load the network"),
        ({"perceptual": ["vgg"], "only": ["reconstruction"]}, "Unknown perceptual"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_bad_request_stops_before_any_rollout(bad, cause, home):
    with pytest.raises(MiraError, match=cause):
        report_card(SimpleNamespace(codec=Still.codec, game=Still.game), **bad)
