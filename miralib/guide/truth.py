"""The true states of a dataset's matches, found by playing them again."""

import torch
from torch import Tensor

from miralib.arena import WORLD_VERSION
from miralib.data import Dataset
from miralib.data.index import Entry
from miralib.errors import MiraError
from miralib.guide.played import play
from miralib.guide.sketch import seen
from miralib.world.conditioning import keys_by_latent


def states(data: Dataset, match: Entry, span: range, keys: Tensor) -> Tensor:
    """[T, P, 6, FIELDS] at the last frame of each latent of `span`, whose `keys` must agree."""
    length, _, stride, _ = keys.shape
    span = span[: length * stride]
    if data.world_version == WORLD_VERSION and match.seed is not None:
        for noise in (True, False):
            state, pressed, _ = map(torch.from_numpy, play(span.stop, match.seed, noise))
            if keys_by_latent(pressed[span.start :].transpose(0, 1), stride).equal(keys):
                return seen(state[span.start + stride - 1 :: stride])
    raise MiraError(
        f"A guide learns from true states, and match {match.match_id} cannot be played again for "
        'them. Use matches generated on this machine, or a --recipe with {"guide": null}.'
    )


def check_replayable(data: Dataset) -> None:
    """Refuse data that has no true states before anything is trained, not hours later."""
    span = data.spans(0)[0]
    keys = torch.from_numpy(data.clip(0, span.start, min(len(span), 40)).keys)
    states(data, data.matches[0], span, keys_by_latent(keys, 1))
