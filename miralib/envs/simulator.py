"""A game's simulator, behind the interface of a model's stream."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from miralib.game import Match
from miralib.model import Model
from miralib.stream.inputs import as_absent, as_keys


class SimulatedStream:
    """It has the views and keys of `model`. The bots play for all whose keys it does not get."""

    frames: np.ndarray  # the latest, uint8 [P, 2, H, W, 3]

    def __init__(self, model: Model, match: Match) -> None:
        self.match, self._views, self._size = match, model.players, model.size
        self._key_shape = model.key_streams, len(model.key_names)
        self.frames = np.stack([self._render()] * model.codec.cfg.time_stride, 1)

    def step(self, keys: Any, absent: Iterable[int] = ()) -> np.ndarray:
        """Hold `keys` [P, K] for one latent's frames, and return those."""
        held = as_keys(keys, self._key_shape).numpy()
        driven, frames = np.flatnonzero(~as_absent(absent, len(held)).numpy()), []
        for _ in range(self.frames.shape[1]):
            everybody = self.match.bot_keys()
            everybody[driven] = held[driven]
            self.match.step(everybody)
            frames.append(self._render())
        self.frames = np.stack(frames, 1)
        return self.frames

    def fork(self) -> "SimulatedStream":
        other = copy.copy(self)
        other.match, other.frames = self.match.branch(), self.frames.copy()
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "SimulatedStream":
        return self.fork()

    def _render(self) -> np.ndarray:
        return self.match.render_with_masks(self._size)[0][: self._views]
