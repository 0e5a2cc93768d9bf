"""The walker and the repeated moves, on the table."""

from random import Random

import numpy as np

from miralib.generalisation.walker import CHANGE, ROWS
from miralib.table import KEYS, TEAMS, Match
from miralib.table.layout import DOWN, LEFT, RIGHT, UP

SIDE = 12  # frames for which a repeated move goes one way


class TableWalk(Match):
    """Each disc walks one of eight ways or stands. None sprints, blows or heeds the puck."""

    def __init__(self, seed: int) -> None:
        self._walk = np.random.default_rng([seed, 3])
        self._ways = self._walk.integers(-1, 2, (len(TEAMS), 2))
        super().__init__(seed, noise=False)

    def _choose_keys(self) -> None:
        if self.frame % ROWS:  # rows 2k - 1 and 2k are those of latent k
            changing = self._walk.random((len(TEAMS), 1)) < CHANGE
            self._ways = np.where(
                changing, self._walk.integers(-1, 2, self._ways.shape), self._ways
            )
        self._keys = np.zeros((len(TEAMS), len(KEYS)), bool)
        self._keys[:, [RIGHT, DOWN]], self._keys[:, [LEFT, UP]] = self._ways > 0, self._ways < 0


class TableRepeats(Match):
    """With an even seed each disc goes round and round a square, and with an odd one to and fro."""

    def __init__(self, seed: int) -> None:
        rng = Random(seed)
        self._starts = [rng.randrange(4 * SIDE) for _ in TEAMS]  # frames into each one's move
        self._moves = [
            rng.choice([(RIGHT, LEFT), (DOWN, UP)]) if seed % 2 else (RIGHT, DOWN, LEFT, UP)
            for _ in TEAMS
        ]
        super().__init__(seed, noise=False)

    def _choose_keys(self) -> None:
        self._keys = np.zeros((len(TEAMS), len(KEYS)), bool)
        for keys, move, start in zip(self._keys, self._moves, self._starts, strict=True):
            keys[move[(self.frame + start) // SIDE % len(move)]] = True
