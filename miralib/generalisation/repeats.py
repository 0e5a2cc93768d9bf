"""Matches whose frames must repeat. Each car has a quarter of the field to itself."""

import math

import numpy as np

from miralib import bodies
from miralib.arena import Match
from miralib.keys import KEYS, A, D, S, W

QUARTERS = [(x, y) for y in (-1900, 1900) for x in (-1400, 1400)]
RADIUS = 540  # of a car's tightest circle, in Unreal units
NEAR = 0.08, 0.06  # two poses are the same within 80 units and this many radians
APART = 10  # frames, so that a car that stands still repeats nothing


class Cycle(Match):
    """Every car turns as tightly as it can, and comes round again in under 3 s."""

    def _kick_off(self) -> None:
        super()._kick_off()
        self._left = np.array([self._rng.random() < 0.5 for _ in QUARTERS])
        for car, (x, y) in enumerate(QUARTERS):
            yaw = self._yaw[car] = self._rng.uniform(-math.pi, math.pi)
            aside = RADIUS if self._left[car] else -RADIUS
            self._physics.place_car(car, x - aside * math.sin(yaw), y + aside * math.cos(yaw), yaw)
        self.state = self._start = self._physics.snapshot()

    def _choose_keys(self) -> np.ndarray:
        keys = np.zeros((4, len(KEYS)), bool)
        keys[:, W], keys[:, A], keys[:, D] = True, self._left, ~self._left
        return keys


class Reverse(Cycle):
    """Every car drives straight on for two lengths, backs up to where it was, and does so again."""

    def _choose_keys(self) -> np.ndarray:
        way = self.state.position[1:] - self._start.position[1:]
        gone = (way * self._start.axes[1:, 0]).sum(1)
        keys = np.zeros((4, len(KEYS)), bool)
        keys[:, S] = (gone > 450) | (self._keys[:, S] & (gone > 0))
        keys[:, W] = ~keys[:, S]
        return keys


def partners(poses: np.ndarray) -> np.ndarray:
    """For each of one car's `poses` [T, FIELDS], the earlier frame that it repeats, or -1: [T]."""
    place, facing = poses[:, bodies.POSITION], poses[:, bodies.CAMERA]
    gaps = [
        np.linalg.norm(x[:, None] - x, axis=-1) / most
        for x, most in zip((place, facing), NEAR, strict=True)
    ]
    times, gap = np.arange(len(poses)), np.maximum(*gaps)
    gap[times[:, None] - times < APART] = np.inf
    return np.where(gap.min(1) < 1, gap.argmin(1), -1)
