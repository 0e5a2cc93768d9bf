"""The true states of a dataset's matches, found by playing them again."""

import numpy as np
import torch
from torch import Tensor

from miralib.arena import WORLD_VERSION, Match
from miralib.data import Dataset
from miralib.data.index import Entry
from miralib.errors import MiraError
from miralib.guide.camera import Camera
from miralib.guide.sketch import shown
from miralib.world.conditioning import keys_by_latent


def watch(match: Match, frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """The state that each of a new match's first `frames` shows, its scoreboard and its keys."""
    rows = []
    for _ in range(frames):
        rows.append((match.bodies(), match.board(), match.bot_keys(), match.shown_frame))
        match.step()
    state, board, keys, which = (torch.from_numpy(np.array(x)) for x in zip(*rows, strict=True))
    return state[which], board, keys


def states(data: Dataset, match: Entry, span: range, keys: Tensor) -> Tensor:
    """[T, P, 7, FIELDS] at the last frame of each latent of `span`, whose `keys` must agree."""
    length, _, stride, _ = keys.shape
    span = span[: length * stride]
    if data.world_version == WORLD_VERSION and match.seed is not None:
        for noise in (True, False):
            state, board, pressed = watch(Match(match.seed, noise), span.stop)
            if keys_by_latent(pressed[span.start :].transpose(0, 1), stride).equal(keys):
                last = slice(span.start + stride - 1, None, stride)
                return shown(state[last], board[last], Camera())
    raise MiraError(
        f"A guide learns from true states, and match {match.match_id} cannot be played again for "
        'them. Use matches generated on this machine, or a --recipe with {"guide": null}.'
    )


def check_replayable(data: Dataset) -> None:
    """Refuse data that has no true states before anything is trained, not hours later."""
    span = data.spans(0)[0]
    keys = torch.from_numpy(data.clip(0, span.start, min(len(span), 40)).keys)
    states(data, data.matches[0], span, keys_by_latent(keys, 1))
