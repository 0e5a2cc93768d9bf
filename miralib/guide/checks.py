"""Whether primed latents show a match that the guide can read, by what its own networks find."""

import math
import warnings

import torch
from torch import Tensor

from miralib import bodies as B
from miralib.guide.reader import Reading
from miralib.stream.conditioner import Unreadable

ALIKE = 0.05  # latents whose values differ by less show the same picture
PLAIN = 4.0  # the reader's logit for a ball that a view shows. A goal's blast gets less.
IN_GOAL = 4.0  # from the centre line
LATELY, HIDDEN = 8, 2  # the last latents, in which a goal is looked for, and a ball
WITHOUT = "So the transformer plays without it."


def first_in_play(z: Tensor, reading: Reading, most_doubt: float) -> Tensor:
    """[B, 1]: the first of the latents `z` [B, T, 4, ...] after any replay, or `Unreadable`."""
    alike = z.std(2).mean((2, 3, 4)) < ALIKE
    if alike[:, -1].any():
        raise Unreadable(
            "The guide was primed on one picture for all four players, as in a goal's replay, "
            f"and needs the view of each. {WITHOUT}"
        )
    times = torch.arange(z.shape[1], device=z.device)
    first = ((times + 1) * alike).amax(1, keepdim=True)
    doubts = torch.cat([reading.car_doubt[..., :2], reading.car_doubt[..., B.CAMERA]], -1)
    doubt = doubts.mean((2, 3)).where(times >= first, torch.nan).nanmean(1)
    if (doubt > math.log(most_doubt)).any():
        raise Unreadable(
            f"The guide does not recognise the arena in the frames that it was primed on. {WITHOUT}"
        )
    return first


def warn_of_lost_ball(states: Tensor, reading: Reading, seconds: float) -> None:
    """If the ball has crossed a goal line in `states` [B, T, 5, FIELDS], or no view shows it.

    The reader cannot tell a goal from a save or a hidden ball surely enough to change the state.
    """
    ball = states[:, -LATELY:, 0]
    coming = ball[..., B.POSITION] + seconds * ball[..., B.VELOCITY]
    unseen = reading.cells[:, -HIDDEN:].amax((1, 2, 3)) < PLAIN
    if (coming[..., 1].abs() > IN_GOAL).any() or unseen.any():
        warnings.warn(
            "The frames that the guide was primed on end in a goal, or show no ball. "
            "The ball's place is a guess.",
            stacklevel=1,
        )
