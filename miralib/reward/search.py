"""Best of N: draw several futures, and keep the one that a reward likes best."""

from math import comb
from typing import Any

import numpy as np

from miralib.data.checks import whole
from miralib.errors import MiraError
from miralib.model import Model
from miralib.reward.rewards import Reward, rate
from miralib.stream.stream import seeds_from

LEAD = 8  # the real frames that a reward sees before a candidate
BATCH = 4  # candidates that are drawn at once


def candidates(model: Model, frames: Any, keys: Any, count: int, seed: int = 0) -> np.ndarray:
    """Uint8 [count, P, n, H, W, 3] after `frames` [P, T, H, W, 3], for `keys` [P, T + n, 9]."""
    seeds = seeds_from(whole("seed", seed, 0), whole("count", count, 1))
    parts = (seeds[at : at + BATCH] for at in range(0, count, BATCH))
    return np.concatenate([model.rollouts([frames] * len(s), [keys] * len(s), s) for s in parts])


def with_lead(past: np.ndarray, futures: np.ndarray) -> np.ndarray:
    """The end of `past` [T, H, W, 3] before each of `futures` [N, n, H, W, 3]."""
    return np.concatenate([past[None, -LEAD:].repeat(len(futures), 0), futures], 1)


def best_of(
    model: Model,
    frames: Any,
    keys: Any,
    cost: Reward,
    count: int = 16,
    view: int = 0,
    seed: int = 0,
) -> np.ndarray:
    """Of that many `candidates`, the one whose `view` costs least: [P, n, H, W, 3]."""
    if view not in range(model.players):
        raise MiraError(f"view must be from 0 to {model.players - 1}, not {view!r}.")
    drawn = candidates(model, frames, keys, count, seed)
    return drawn[rate(cost, with_lead(np.asarray(frames)[view], drawn[:, view])).argmin()]


def expected_best(costs: np.ndarray, values: np.ndarray, count: int) -> float:
    """The mean of `values` [N] that best-of-`count` gets, over every subset of the N candidates."""
    wins = [comb(len(costs) - 1 - rank, count - 1) for rank in range(len(costs))]
    return float(np.average(values[costs.argsort()], weights=wins))
