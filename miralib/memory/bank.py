"""The bank of past latents, and Algorithm 1, which picks those that show what the camera faces.

A pose is a car's row of `miralib.bodies`, of which the position and the camera are read.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from miralib.arena import VIEW_SIZE
from miralib.config import Amount, Count, Share, Whole, config
from miralib.guide.camera import Camera

# For the Monte Carlo. They reach past the walls, so that a camera near one still sees some.
POINTS = np.random.default_rng(0).uniform([-4.5, -5.5, 0], [4.5, 5.5, 1.6], (2048, 3))
HALF_PICTURE = 0.5, 0.5 * VIEW_SIZE[0] / VIEW_SIZE[1]


@config
class Retrieval:
    count: Count = 4  # latents that are recalled for each one that is drawn
    capacity: Count = 256  # the most latents that the bank holds
    recent: Whole = 3  # so many of the last latents are left to time attention
    time_penalty: Amount = 0.2  # for the match's first latent; it falls to 0 for the present
    threshold: Share = 0.9  # a latent is dropped if a chosen one shows more than this of its view


class Entry(NamedTuple):
    z: Tensor  # [rows, columns, channels]
    pose: Tensor  # [FIELDS]
    time: int  # in latents


def in_view(poses: Tensor) -> np.ndarray:
    """Which of `POINTS` lie in the field of view at `poses` [..., FIELDS]: 0 or 1, [..., S]."""
    place, depth = Camera().project(poses.cpu()[..., None, :], torch.from_numpy(POINTS).float())
    inside = (place.abs() < torch.tensor(HALF_PICTURE)).all(-1) & (depth[..., 0] > 0)
    return inside.float().numpy()


def shown_by(views: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of each of `views` [N, S] that each of `others` [M, S] shows too: [N, M]."""
    return views @ others.T / views.sum(1, keepdims=True).clip(1)


def retrieve(views: np.ndarray, ages: np.ndarray, view: np.ndarray, cfg: Retrieval) -> list[int]:
    """The numbers of those `views` [N, S] that are most use for `view` [S], best first.

    `ages` [N] are shares of the time that the match has run.
    """
    confidence = shown_by(view[None], views)[0] - cfg.time_penalty * ages
    chosen: list[int] = []
    while len(chosen) < cfg.count and np.isfinite(confidence).any():
        chosen.append(best := int(confidence.argmax()))
        confidence[shown_by(views, views[best, None])[:, 0] > cfg.threshold] = -np.inf
        confidence[best] = -np.inf
    return chosen


class MemoryBank:
    """When it is full, it forgets the latent whose view a later one shows most of."""

    def __init__(self, cfg: Retrieval) -> None:
        self.cfg, self.time = cfg, 0
        self.entries: list[Entry] = []
        self._views = np.zeros((cfg.capacity, len(POINTS)), np.float32)
        self._covered = np.zeros(cfg.capacity)

    def add(self, z: Tensor, pose: Tensor) -> None:
        view, slot = in_view(pose), len(self.entries)
        covered = self._covered[:slot]
        np.maximum(covered, shown_by(self._views[:slot], view[None])[:, 0], out=covered)
        if slot == self.cfg.capacity:
            slot = int(covered.argmax())
        self.entries[slot : slot + 1] = [Entry(z, pose, self.time)]
        self._views[slot], self._covered[slot] = view, 0
        self.time += 1

    def recall(self, pose: Tensor, rng: np.random.Generator | None = None) -> list[Entry]:
        """For the next latent, which is seen from `pose`. With `rng`, they are drawn at random."""
        gaps = np.array([self.time - entry.time for entry in self.entries])
        old = np.flatnonzero(gaps > self.cfg.recent)
        if rng:
            chosen = rng.permutation(old)[: self.cfg.count]
        else:
            chosen = old[retrieve(self._views[old], gaps[old] / self.time, in_view(pose), self.cfg)]
        return [self.entries[slot] for slot in chosen]
