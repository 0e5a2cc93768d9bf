"""A model of the table that a reader wrote from nothing, made to fit the player."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from miralib import table
from miralib.errors import MiraError
from miralib.game import TABLE
from miralib.play.game import ROWS
from miralib.stream.inputs import as_absent, as_array, as_keys
from miralib.stream.stream import seeded_generator


class _Kickoff(NamedTuple):
    """As a model's `Opening`, for the simulator beside it."""

    match_seed: int = 0
    frames: int = 1


@dataclass(frozen=True)
class OwnModel:
    """What `Player` takes in place of a `Model`, for 1 or 4 `players`.

    `begin` is given the kickoff's views, a uint8 tensor [P, 48, 80, 3], and returns your stream.
    That has `step(keys, absent)`, from bool tensors [P, 2, 6] and [P] to uint8 [P, 2, 48, 80, 3].
    Both run without gradients, and with PyTorch's random numbers set by the player's seed.
    """

    begin: Callable[[Tensor], Any]
    players: int
    game, size, fps, key_names, opening = TABLE, table.VIEW_SIZE, table.FPS, table.KEYS, _Kickoff()

    def __post_init__(self) -> None:
        if self.players not in (1, 4):
            raise MiraError(f"players must be 1 or 4, not {self.players!r}.")

    @property
    def key_streams(self) -> int:
        return self.players

    def start(self, seed: int = 0) -> "OwnStream":
        return OwnStream(self, seed)


class OwnStream:
    """As a `Stream`: `frames` holds the latest two, uint8 [P, 2, H, W, 3]."""

    def __init__(self, model: OwnModel, seed: int) -> None:
        kickoff = table.Match(model.opening.match_seed).render()[: model.players]
        self.frames = np.stack([kickoff] * ROWS, 1)
        self._random = seeded_generator(seed).get_state()
        self._stream = self._call(model.begin, torch.tensor(kickoff))

    def step(self, keys: Any, absent: Iterable[int] = ()) -> np.ndarray:
        players, wanted = len(self.frames), self.frames.shape
        rows, away = as_keys(keys, (players, ROWS, len(table.KEYS))), as_absent(absent, players)
        frames = as_array(self._call(self._stream.step, rows, away), "What your step returns")
        if frames.shape != wanted or frames.dtype != np.uint8:
            found = f"{frames.dtype} {list(frames.shape)}"
            raise MiraError(f"Your step must return uint8 {list(wanted)}, not {found}.")
        self.frames = frames
        return frames

    def _call(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random)
            result = function(*arguments)
            self._random = torch.get_rng_state()
        return result
