"""The real play that the ablations are scored against, and what a codec makes of it.

Both are slow to get and the same for many jobs, so the last of each is kept.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from miralib.arena import FPS, VIEW_SIZE
from miralib.experiments.evidence import pseudo_values
from miralib.fingerprint import fingerprint
from miralib.metrics.arr import precisions
from miralib.metrics.clips import CONTEXT, reconstruct, unseen_clips
from miralib.metrics.frechet import unpaired
from miralib.metrics.networks import features
from miralib.metrics.pixels import psnr, ssim
from miralib.model import Model

NETWORKS = {"frames": "resnet50", "clips": "resnet50-motion"}  # no arm is built on either
Scores = dict[str, np.ndarray]


class Copies(NamedTuple):
    """Of a codec's reconstructions."""

    scores: Scores
    precisions: Callable[[np.ndarray], np.ndarray]  # of the action probe: ARR's denominator


class Truth:
    """A clip of each of M matches, with `seconds` after its context, and two later seconds."""

    def __init__(self, clips: range, seconds: int, every: int, device: torch.device) -> None:
        lengths, self._every, self._device = [CONTEXT + seconds * FPS, FPS, FPS], every, device
        found = [unseen_clips(seed, lengths, VIEW_SIZE) for seed in clips]
        self.played = [each[0] for each in found]
        self.keys = np.stack([clip.keys for clip in self.played])  # [M, 4, CONTEXT + T, 9]
        self.video = np.stack([clip.frames[:, CONTEXT:] for clip in self.played])
        others = [np.stack([each[n].frames for each in found]) for n in (1, 2)]
        self._others = {score: [self._features(score, x) for x in others] for score in NETWORKS}
        self._copies: dict[str, Copies] = {}

    def distance(self, score: str, video: np.ndarray) -> np.ndarray:
        """From a second [m, 4, FPS, H, W, 3] of the first m matches to other moments of them."""
        reals = [each[: len(video)] for each in self._others[score]]
        return _distance(self._features(score, video), reals)

    def copies(self, model: Model | None) -> Copies:
        """Their distances are to the same moments. With no model, the copy is the video itself."""
        if model is None:
            return Copies({}, precisions(self.video, self.keys[:, :, CONTEXT:]))
        if (key := fingerprint(model.codec)) not in self._copies:
            best = np.stack([reconstruct(model, views) for views in self.video])
            ends = best[:, :, -FPS:], self.video[:, :, -FPS:]
            pairs = [
                (a[:, :: self._every], b[:, :: self._every]) for a, b in zip(*ends, strict=True)
            ]
            scores = {
                f"codec_{f.__name__}": np.array([f(*pair).mean() for pair in pairs])
                for f in (psnr, ssim)
            }
            for score, real in self._ends.items():
                scores[f"codec_{score}"] = _distance(self._features(score, ends[0]), [real])
            self._copies[key] = Copies(scores, precisions(best, self.keys[:, :, CONTEXT:]))
        return self._copies[key]

    @cached_property
    def _ends(self) -> dict[str, np.ndarray]:
        return {score: self._features(score, self.video[:, :, -FPS:]) for score in NETWORKS}

    def _features(self, score: str, video: np.ndarray) -> np.ndarray:
        return features(NETWORKS[score], video, self._every, self._device)


truth = lru_cache(maxsize=1)(Truth)


def _distance(made: np.ndarray, reals: list[np.ndarray]) -> np.ndarray:
    """Between features [M, S, D], as pseudo-values."""
    return pseudo_values(lambda some: unpaired(made[some], [x[some] for x in reals]), len(made))
