"""Matches as states and keys alone. With nothing rendered, an hour of play takes seconds."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from miralib import ranks
from miralib.arena import FPS, Match
from miralib.data.generate import match_seed
from miralib.data.workers import cores
from miralib.disk_cache import cached, concatenated


class Played(NamedTuple):
    state: Tensor  # float16 [..., T, 5, FIELDS]
    keys: Tensor  # bool [..., T, 4, 9]; row t causes frame t + 1
    live: Tensor  # bool [..., T]: physics runs from this frame to the next


def play(frames: int, seed: int, noise: bool = True) -> tuple[np.ndarray, ...]:
    """The parts of `Played` for the first `frames` of one match."""
    match, rows = Match(seed, noise), []
    for _ in range(frames):
        rows.append((match.bodies(), match.bot_keys(), match.phase in ("play", "goal")))
        match.step()
    state, keys, live = map(np.array, zip(*rows, strict=True))
    return state.astype(np.float16), keys, live


def played(matches: int, seconds: float, seed: int) -> Played:
    """The matches that `generate` would write, [matches, T, ...]. They are kept on disk."""
    seeds = (match_seed(seed, number) for number in range(matches))
    workers = min(cores(), torch.get_num_threads())
    with ranks.rank_zero_first():
        files = cached("states", partial(_one_match, round(seconds * FPS)), seeds, workers)
    return Played(**concatenated(files))


def _one_match(frames: int, seed: int) -> dict[str, Tensor]:
    parts = zip(Played._fields, play(frames, seed), strict=True)
    return {name: torch.from_numpy(part)[None] for name, part in parts}
