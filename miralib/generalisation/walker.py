"""A random walker, and its coarse actions: a throttle and a steering of -1, 0 or 1 for a latent."""

from typing import Any

import numpy as np

from miralib.arena import Match
from miralib.errors import MiraError
from miralib.keys import KEYS, A, D, S, W

ROWS = 2  # of keys in one action
THROTTLE = 0.2, 0.15, 0.65  # how often it is -1, 0 and 1
CHANGE = 0.12  # the chance that a car takes up a new action


def to_keys(actions: Any) -> np.ndarray:
    """Actions [..., T, 2] to the keys that they stand for, bool [..., 2 T, 9]."""
    values = np.asarray(actions)
    if values.ndim < 2 or values.shape[-1] != 2 or not np.isin(values, (-1, 0, 1)).all():
        raise MiraError("Actions are [..., T, 2]: a throttle and a steering, each -1, 0 or 1.")
    keys = np.zeros((*values.shape[:-1], len(KEYS)), bool)
    keys[..., [W, D]], keys[..., [S, A]] = values > 0, values < 0
    return keys.repeat(ROWS, -2)


def to_actions(keys: Any) -> np.ndarray:
    """Keys [..., 2 T, 9] to actions [..., T, 2]. Jumps, boost, rolls and slides are lost."""
    rows = np.asarray(keys)
    if rows.ndim < 2 or rows.shape[-1] != len(KEYS) or rows.shape[-2] % ROWS:
        raise MiraError(f"Keys are [..., T, {len(KEYS)}] for an even T, not {list(rows.shape)}.")
    signed = rows[..., [W, D]].astype(int) - rows[..., [S, A]].astype(int)
    return np.sign(signed.reshape(*rows.shape[:-2], -1, ROWS, 2).sum(-2))


class Walk(Match):
    """A match in which walkers take the bots' place. They pay the ball no heed."""

    def __init__(self, seed: int, noise: bool = False) -> None:
        super().__init__(seed, False)
        self._walk, self._actions = np.random.default_rng([seed, 3]), np.tile([1, 0], (4, 1))

    def _choose_keys(self) -> np.ndarray:
        if self.frame % ROWS:  # rows 2k - 1 and 2k are those of latent k
            new = [self._walk.choice([-1, 0, 1], 4, p=THROTTLE), self._walk.integers(-1, 2, 4)]
            changing = self._walk.random((4, 1)) < CHANGE
            self._actions = np.where(changing, np.stack(new, 1), self._actions)
        return to_keys(self._actions[:, None])[:, 0]
