"""Long rollouts in which the model drives every car, and how far they stray from real play."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from miralib.data import Clip
from miralib.data.checks import MAX_ROLLOUT_SECONDS, positive
from miralib.errors import MiraError
from miralib.metrics.clips import CONTEXT
from miralib.metrics.frechet import floor, ratio, unpaired
from miralib.metrics.intervals import jackknife
from miralib.metrics.networks import features
from miralib.model import Model

TAIL = 100  # frames at the end of a long rollout whose motion and detail are judged
EARLY = 4  # seconds: the paper's horizon, which later windows are compared with
TIMES = (1, 2, EARLY, 8, 15, 30, 60, 120, 180, 240, 300)  # at which the kept windows end


class LongRollout(NamedTuple):
    """What is kept of one long rollout. Frames are uint8 [P, T, H, W, 3]."""

    start: Clip  # it was primed on the first CONTEXT frames of this
    windows: dict[int, np.ndarray]  # one second each, by the second at which it ends
    tail: np.ndarray
    step_seconds: float  # the mean


def drive(
    model: Model, start: Clip, seconds: float, seed: int = 0, times: Sequence[int] = TIMES
) -> LongRollout:
    """Roll out with all players absent, and keep the windows at `times` and the last whole one."""
    stride, fps = model.codec.cfg.time_stride, model.fps
    steps = max(1, round(positive("seconds", seconds, MAX_ROLLOUT_SECONDS) * fps / stride))
    wanted, windows, spent = {*times, steps * stride // fps}, {}, 0.0
    stream = model.stream(start.frames[:, :CONTEXT], start.keys[:, :CONTEXT], seed)
    recent = deque(stream.frames.swapaxes(0, 1).copy(), max(TAIL, fps))
    for step in range(steps):
        began = time.perf_counter()
        frames = stream.step(start.keys[:, 0], absent=range(model.players))
        spent += time.perf_counter() - began
        for count, frame in enumerate(frames.swapaxes(0, 1).copy(), step * stride + 1):
            recent.append(frame)
            if count % fps == 0 and count // fps in wanted:
                windows[count // fps] = np.stack(list(recent)[-fps:], 1)
    return LongRollout(start, windows, np.stack(list(recent)[-TAIL:], 1), spent / steps)


def drift(
    name: str,
    drives: Sequence[LongRollout],
    reals: np.ndarray,
    every: int = 1,
    device: str | torch.device = "cpu",
) -> dict[str, Any]:
    """The Fréchet distance of each window in the network `name`, by its time under "windows".

    `reals` [K, M, P, 20, H, W, 3] are K other seconds of each drive's match. Every window meets
    the same ones, at the same sample count. "ratio" is the last window's distance over that at
    4 s. The floor in both pulls it towards 1, so "ratio_above_floor" takes that off first.
    """
    if len(drives) < 2 or not drives[0].windows:
        raise MiraError("Drift needs two or more rollouts, of a second or more.")
    real = np.stack([features(name, videos, every, device) for videos in reals])
    made = {
        second: features(name, np.stack([d.windows[second] for d in drives]), every, device)
        for second in drives[0].windows
    }
    last = max(made)

    def statistics(some: np.ndarray) -> dict[str, float]:
        sets = list(real[:, some])
        found = {str(second): unpaired(x[some], sets) for second, x in made.items()}
        late, early = found[str(last)], found.get(str(EARLY), np.nan) if last > EARLY else np.nan
        least = floor(sets)
        ratios = {"ratio": ratio(late, early), "ratio_above_floor": ratio(late, early, least)}
        return found | ratios | {"floor": least}

    scores = jackknife(statistics, len(drives))
    windows = {str(second): scores.pop(str(second)) for second in made}
    return {"windows": windows, **scores, "samples": real.shape[1] * real.shape[2]}
