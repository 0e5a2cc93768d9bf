import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from miralib.data.generate import MAX_MATCHES, match_seed
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL
from miralib.metrics import ball_kept, evaluate, psnr
from miralib.metrics import clips as clips_module
from miralib.metrics.clips import CONTEXT, HORIZON, predict, unseen_clip
from miralib.metrics.intervals import summary
from miralib.metrics.pixels import detail, motion
from miralib.metrics.report import ROWS, table
from miralib.stream import Runtime, Sampling


def flat(level, *shape):
    return np.full((*shape, 12, 12, 3), level, np.uint8)


def test_psnr_on_known_cases():
    a = np.stack([flat(0), flat(0), flat(200), flat(7)])
    b = np.stack([flat(255), flat(51), flat(199), flat(7)])
    wanted = [0, 20 * math.log10(5), 20 * math.log10(255), 100]
    assert psnr(a, b) == pytest.approx(wanted, abs=1e-3) and np.array_equal(psnr(a, b), psnr(b, a))
    assert psnr(flat(0, 4, 2), flat(9, 4, 2)).shape == (4, 2)


def picture(top=4, left=4, height=3, width=4, level=250):
    frame, mask = flat(50), np.zeros((12, 12), np.uint8)
    frame[top : top + height, left : left + width] = level
    mask[top : top + height, left : left + width] = BALL_LABEL
    return frame, mask


@pytest.mark.parametrize(
    "shown, kept",
    [
        ({}, 1),
        ({"level": 160}, 1),
        ({"level": 140}, 0),  # nearer the floor than the ball
        ({"height": 0}, 0),
        ({"left": 5}, 1),
        ({"left": 6}, 0),  # exactly half is not enough
    ],
)
def test_a_ball_is_kept_when_most_of_it_shows(shown, kept):
    assert ball_kept(picture(**shown)[0], *picture()) == kept


def test_only_balls_of_six_pixels_count_and_frames_are_judged_apart():
    cases = [picture(height=1, width=5), picture(0, 0, 2, 3), picture(height=0), picture()]
    truth, masks = (
        np.stack(part).reshape(2, 2, *part[0].shape) for part in zip(*cases, strict=True)
    )
    masks[1, 0] = FIRST_CAR_LABEL
    shown = truth.copy()
    shown[1, 1] = 50
    assert np.array_equal(
        ball_kept(shown, truth, masks), [[np.nan, 1], [np.nan, 0]], equal_nan=True
    )


def test_motion_and_detail_on_known_cases():
    blinking = np.stack([flat(200), flat(0), flat(100)])[None]
    stripes = flat(0, 1, 3)
    stripes[..., ::2, :] = 200
    assert (motion(blinking), detail(blinking)) == (150, 0)
    assert (motion(stripes), detail(stripes), detail(stripes.swapaxes(2, 3))) == (0, 100, 100)


def test_a_summary_is_a_mean_with_its_interval():
    assert summary([1, 3, np.nan]) == {"mean": 2, "margin": 12.7062, "n": 2}
    assert summary([1, np.nan]) is None and summary([]) is None


def test_an_unseen_clip_is_all_play():
    for seed in range(4):
        clip = unseen_clip(seed, 150, (2, 4), players=2)
        clock = [row["game"]["time_remaining"] for row in clip.physics]
        assert np.diff(clock) == pytest.approx([-0.05] * 149)
        assert clip.frames.shape[:2] == clip.keys.shape[:2] == clip.masks.shape[:2] == (2, 150)
    assert match_seed(0, 0) >= MAX_MATCHES


class Simulator:
    """A perfect model: it finds the match that it is shown, and plays it on with the keys given."""

    players, size, fps, sampling, runtime = 4, tiny.SIZE, 20, Sampling(), Runtime()
    game = "arena"
    codec = SimpleNamespace(
        cfg=tiny.CODEC, latent_std=torch.ones(()), encode=lambda x: x, decode=lambda z: z
    )

    def __init__(self, monkeypatch):
        record, self.starts = clips_module.record, {}

        def remembered(match, frames, size):
            start, clip = match.frame, record(match, frames, size)
            self.starts[clip.frames[:, :CONTEXT].tobytes()] = match, start
            return clip

        monkeypatch.setattr(clips_module, "record", remembered)

    def stream(self, frames, keys, seed):
        source, start = self.starts[frames.tobytes()]
        match = source.branch(start + frames.shape[1] - 1)

        def step(keys, absent=()):
            views = []
            for row in range(2):
                match.step(None if absent else keys[:, row])
                views.append(match.render(self.size))
            return np.stack(views, 1)

        return SimpleNamespace(step=step, frames=frames[:, -2:])

    def rollouts(self, frames, keys, seeds):
        clips = [SimpleNamespace(frames=f, keys=k) for f, k in zip(frames, keys, strict=True)]
        return np.stack([predict(self, clip, clip.keys, CONTEXT, 0) for clip in clips])


def test_a_perfect_model_predicts_the_very_frames_of_the_clip(monkeypatch):
    model = Simulator(monkeypatch)
    clip = unseen_clip(0, CONTEXT + HORIZON, model.size)
    assert np.array_equal(predict(model, clip, clip.keys, CONTEXT, 0), clip.frames[:, CONTEXT:])


def test_a_perfect_model_gets_perfect_scores_and_its_controls_do_not(monkeypatch):
    result = evaluate(Simulator(monkeypatch), clips=2, rollouts=2, seconds=2)
    mean = {name: score["mean"] for name, score in result["scores"].items()}
    assert mean["codec_psnr"] == mean["psnr_model"] == pytest.approx(100)
    for control in ("frozen", "wrong_keys"):
        assert 10 < mean[f"psnr_{control}"] < 60
        assert mean[f"gain_over_{control}"] == pytest.approx(
            100 - mean[f"psnr_{control}"], abs=1e-3
        )
    for measure in ("motion", "detail"):
        assert mean[f"{measure}_late"] == pytest.approx(mean[f"{measure}_real"], rel=0.5)
    assert result["codec_ball"]["kept"] == result["codec_ball"]["frames"]
    assert all(f"| {label.format(horizon=0.5)} |" in table(result) for label in ROWS.values())
    assert "| Codec PSNR (dB) | 100.00 ± 0.00 | 2 matches |" in table(result)


def test_a_random_model_scores_badly_repeatably_and_names_its_machine(dino, seeded):
    model = tiny.model(dino, tiny.EXTRAS | {"players": 1}, steps=1)
    result = evaluate(model, clips=2, rollouts=0)
    assert json.loads(json.dumps(result)) == result == evaluate(model, clips=2, rollouts=0)
    assert result["scores"]["gain_over_frozen"]["mean"] < -3 and result["fps"] is None
    assert "Motion" not in table(result) and f"torch {torch.__version__}" in table(result)
    result["codec_ball"] = {"kept": 1, "frames": 8}
    assert "| 12.5% | 8 frames |" in table(result)


@pytest.mark.parametrize(
    "bad, cause",
    [
        ({"clips": 1}, "clips"),
        ({"rollouts": -1}, "rollouts"),
        ({"seconds": float("nan")}, "seconds"),
        ({"seed": -1}, "seed"),
        ({"seed": MAX_MATCHES - 1}, "belong to datasets"),
    ],
)
def test_bad_arguments_are_named(bad, cause):
    with pytest.raises(MiraError, match=cause):
        evaluate(tiny.model(), **bad)
