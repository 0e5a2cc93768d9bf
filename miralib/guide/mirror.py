"""The match in a mirror, with left and right swapped, is a match too.

The networks do not know that, and err differently on the two. So the mean of their answers is
better than either.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B
from miralib.guide.axes import square
from miralib.guide.reader import Reading
from miralib.keys import KEYS, A, D, E, Q

SWAPPED = [{A: D, D: A, Q: E, E: Q}.get(key, key) for key in range(len(KEYS))]
# The signs of a vector and of a spin: in the world, and as a camera sees them (ahead, right, up).
VECTOR, SPIN, SEEN_VECTOR, SEEN_SPIN = (-1, 1, 1), (1, -1, -1), (1, -1, 1), (-1, 1, -1)
REST = (-1, 1, -1, 1, 1, 1, 1)  # from CAMERA on
STATE = (*VECTOR, *VECTOR, *SPIN, *VECTOR, *VECTOR, *REST)
READ_CAR = (*VECTOR, *SEEN_VECTOR, *SEEN_SPIN, *SEEN_VECTOR, *SEEN_VECTOR, *REST)
READ_BALL = (-1, 1, 1, *SEEN_SPIN)


def mirrored(state: Tensor) -> Tensor:
    """[..., FIELDS], with x reversed."""
    return state * state.new_tensor(STATE)


def mirrored_keys(keys: Tensor) -> Tensor:
    """[..., 9], with steering and rolling reversed."""
    return keys[..., SWAPPED]


def mirrored_reading(reading: Reading) -> Reading:
    """Its `cells` stay in their order, since a tracker only asks whether any shows the ball."""
    car, ball = reading.car, reading.ball
    return reading._replace(
        car=car * car.new_tensor(READ_CAR), ball=ball * ball.new_tensor(READ_BALL[: ball.shape[-1]])
    )


def merged(states: Tensor) -> Tensor:
    """[2 B, ..., FIELDS] to [B, ...], where the second half are answers for the mirrored matches.

    A tank is filled or it is not, so that and the flags are the first half's.
    """
    plain, other = states.chunk(2)
    mean = (plain + mirrored(other)) / 2
    axes = square(mean[..., B.FORWARD], mean[..., B.UP])
    camera = F.normalize(mean[..., B.CAMERA], dim=-1)
    parts = mean[..., : B.SPIN.stop], axes, camera, mean[..., B.TURN], plain[..., B.TANK.start :]
    return torch.cat(parts, -1)
