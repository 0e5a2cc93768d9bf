"""Matches as states and keys alone. With nothing rendered, an hour of play takes seconds."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from miralib import ranks
from miralib.arena import FPS, WORLD_VERSION, Match
from miralib.data.generate import match_seed
from miralib.data.workers import cores, run_each
from miralib.files import home
from miralib.store import FORMAT_VERSION, read_tensors, write_tensors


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
    frames = round(seconds * FPS)
    folder = home() / "states" / f"v{FORMAT_VERSION}-world{WORLD_VERSION}-{frames}"
    paths = {s: folder / f"{s}.safetensors" for s in map(partial(match_seed, seed), range(matches))}
    with ranks.rank_zero_first():
        missing = [s for s, path in paths.items() if not path.exists()]
        workers = min(cores(), torch.get_num_threads())
        with closing(run_each(partial(play, frames), missing, workers)) as results:
            bar = tqdm(missing, "playing", unit="match", disable=not missing)
            for s, parts in zip(bar, results, strict=True):
                tensors = map(torch.from_numpy, parts)
                write_tensors(paths[s], dict(zip(Played._fields, tensors, strict=True)))
    found = [read_tensors(path)[0] for path in paths.values()]
    return Played(*(torch.stack([one.pop(name) for one in found]) for name in Played._fields))
