"""How well a model reconstructs, predicts, obeys its keys and lasts."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from miralib.data import Clip, Dataset
from miralib.data.checks import whole
from miralib.device import describe
from miralib.metrics.bank import MAX_CLIPS, Bank, check_seeds
from miralib.metrics.clips import CONTEXT, HORIZON, TEST_SEED, reconstruct
from miralib.metrics.held_out import held_out
from miralib.metrics.intervals import summary
from miralib.metrics.pixels import ball_kept, detail, motion, psnr
from miralib.model import Model


def _last_frames(model: Model, clip: Clip, futures: list[np.ndarray], seed: int) -> np.ndarray:
    """[B, P, H, W, 3]: how `clip` would end with each of the keys [P, T, 9], in one batch."""
    known = CONTEXT - 1  # the last row of the context causes the first frame after it
    keys = [np.concatenate([clip.keys[:, :known], future[:, known:]], 1) for future in futures]
    count = len(futures)
    return model.rollouts([clip.frames[:, :CONTEXT]] * count, keys, [seed] * count)[:, :, -1]


def evaluate(
    model: Model,
    clips: int = 64,
    rollouts: int = 4,
    seconds: float = 60,
    seed: int = TEST_SEED,
    data: str | Path | Dataset | None = None,
) -> dict[str, Any]:
    """Score one clip from each of `clips` unseen matches, and `rollouts` rollouts of `seconds`.

    The matches have the seeds `seed`, `seed + 1`... Tune on other seeds than you report. A model
    of another game gets clips of the matches that it has not learned from, in `data` or else in
    its own dataset: at most as many as fit there.
    """
    unseen = held_out(model, data, seed)
    bank = Bank(model, 2, rollouts, seconds, seed, held_out=unseen)
    return basics(bank.fitted(), clips)


def basics(bank: Bank, clips: int) -> dict[str, Any]:
    """`evaluate`, with the long rollouts of a bank that other instruments read too."""
    model, cut, clips = bank.model, bank.clip, whole("clips", clips, 2, MAX_CLIPS)
    check_seeds(bank.seed, clips)
    bank.check_memory(instruments=False)
    if bank.held_out:
        clips = max(2, min(clips, bank.held_out.count([CONTEXT + HORIZON])))
    scores: dict[str, list[float]] = defaultdict(list)

    other, balls = cut(clips - 1, CONTEXT + HORIZON), [np.empty(0)]
    for number in tqdm(range(clips), "clips", leave=False):
        clip = cut(number, CONTEXT + HORIZON)
        decoded, truth = reconstruct(model, clip.frames), clip.frames[:, -1]
        if clip.masks is not None:
            balls.append(ball_kept(decoded, clip.frames, clip.masks))
        right, wrong = _last_frames(model, clip, [clip.keys, other.keys], number)
        guesses = {"model": right, "frozen": clip.frames[:, CONTEXT - 1], "wrong_keys": wrong}
        db = {name: float(psnr(guess, truth).mean()) for name, guess in guesses.items()}
        scores["codec_psnr"].append(float(psnr(decoded, clip.frames).mean()))
        for name, value in db.items():
            scores[f"psnr_{name}"].append(value)
        scores["gain_over_frozen"].append(db["model"] - db["frozen"])
        scores["gain_over_wrong_keys"].append(db["model"] - db["wrong_keys"])
        other = clip

    for drive in bank.drives:
        for name, video in {"late": drive.tail, "real": drive.start.frames}.items():
            scores[f"motion_{name}"].append(motion(video))
            scores[f"detail_{name}"].append(detail(video))

    step_seconds = [drive.step_seconds for drive in bank.drives]
    kept = np.concatenate(balls, None)
    kept = kept[~np.isnan(kept)]
    fps = model.codec.cfg.time_stride / np.mean(step_seconds) if step_seconds else None
    return about(bank, clips) | {
        "scores": {name: summary(values) for name, values in scores.items()},
        "codec_ball": {"kept": int(kept.sum()), "frames": len(kept)},
        "fps": fps and round(float(fps), 1),
    }


def about(bank: Bank, clips: int) -> dict[str, Any]:
    """What was asked for, and on which machine."""
    rollouts, seed = int(bank.rollouts), int(bank.seed)
    result: dict[str, Any] = {
        "settings": {"clips": clips, "rollouts": rollouts, "seconds": bank.seconds, "seed": seed},
        "sampling": asdict(bank.model.sampling),
        "machine": describe(bank.device, bank.model.runtime.precision),
    }
    if bank.held_out:
        data = bank.held_out.data
        result["data"] = {
            "path": str(data.path),
            "matches": len(data),
            "known_unseen": bank.model.trained_on is not None,
            "horizon_seconds": round(HORIZON / bank.model.fps, 3),
        }
    return result
