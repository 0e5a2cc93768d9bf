"""One match from the model's opening, with the simulator beside it if asked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from miralib.data.video import mosaic
from miralib.game import game_of

if TYPE_CHECKING:
    from miralib.model import Model

ROWS = 2  # one step of a stream takes two rows of keys and gives two frames


@dataclass(frozen=True)
class Frame:
    index: int  # frames since the opening, whose last frame is 0
    picture: np.ndarray  # uint8: the views in a grid, with any simulator's on the right
    keys: np.ndarray  # bool [P, K]: the row that caused it; none for a car the model drives


class Game:
    """People drive some cars and the model drives the rest.

    With `compare`, the simulator plays too. It can't be told what the model's drivers press, so
    its bots drive the rest, and the model is given their keys. Only keys reach the model.
    """

    def __init__(self, model: "Model", seed: int, compare: bool = False) -> None:
        self._model = model
        self._stream = model.start(seed=seed)
        self._match = None
        if compare:
            rules = game_of(model, "The comparison")
            self._match = rules.after_opening(model.opening.match_seed, model.opening.frames)
        no_keys = np.zeros((model.players, len(model.key_names)), bool)
        self.latest = Frame(0, self._picture(self._stream.frames[:, -1], self._truth()), no_keys)

    def step(self, driven: Mapping[int, np.ndarray]) -> list[Frame]:
        """Frames T and T+1, given each driven car's rows T-1 and T, bool [2, K]."""
        cars = range(self._model.key_streams)  # one view may read everybody's keys
        keys = np.zeros((len(cars), ROWS, len(self._model.key_names)), bool)
        truths = []
        for row in range(ROWS):
            every = keys[:, row] if self._match is None else self._match.bot_keys()
            for car, rows in driven.items():
                every[car] = rows[row]
            keys[:, row] = every[: len(cars)]
            if self._match is not None:
                self._match.step(every)
            truths.append(self._truth())

        absent = [car for car in cars if car not in driven and self._match is None]
        views = self._stream.step(keys, absent=absent)
        shown = keys[: self._model.players]
        frames = [
            Frame(self.latest.index + 1 + row, self._picture(views[:, row], truth), shown[:, row])
            for row, truth in enumerate(truths)
        ]
        self.latest = frames[-1]
        return frames

    def _truth(self) -> np.ndarray | None:
        return None if self._match is None else self._match.render_with_masks(self._model.size)[0]

    @staticmethod
    def _picture(views: np.ndarray, truth: np.ndarray | None) -> np.ndarray:
        return np.hstack([mosaic(x[: len(views)]) for x in (views, truth) if x is not None])
