"""The chase camera's geometry, between the world and the picture."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.bodies import CAMERA, FIELDS, POSITION, TURN, VELOCITY
from miralib.config import Amount, Positive, config

# A replay is filmed from this height, and this share of the way from the centre spot to the ball.
REPLAY_HEIGHT, REPLAY_SHARE = 0.8, 0.3


def turned(vector: Tensor, by: Tensor) -> Tensor:
    """`vector` [..., 2 or 3], turned about the vertical by a cosine and sine `by` [..., 2]."""
    x, y, cos, sin = vector[..., 0], vector[..., 1], by[..., 0], by[..., 1]
    rest = vector[..., 2:].unbind(-1)
    return torch.stack(torch.broadcast_tensors(x * cos - y * sin, x * sin + y * cos, *rest), -1)


def unturned(vector: Tensor, by: Tensor) -> Tensor:
    """The inverse of `turned`: for a camera, to ahead, right and up."""
    return turned(vector, torch.stack([by[..., 0], -by[..., 1]], -1))


def direction(angle: Tensor) -> Tensor:
    """[..., 1] to its cosine and sine, [..., 2]."""
    return torch.cat([angle.cos(), angle.sin()], -1)


@config
class Camera:
    """A pinhole that follows a car and never rolls. The defaults are the arena's.

    A point of the picture is (right, down) from its centre, in picture widths.
    """

    behind: Amount = 0.68  # the car, in thousands of Unreal units
    above: Amount = 0.44  # the floor, when the car's height is 0
    rise: Amount = 0.7  # the share of the car's height that it follows
    tilt: float = 0.25  # radians downwards
    focal: Positive = 0.46  # in picture widths

    def eye(self, car: Tensor) -> Tensor:
        """[..., FIELDS] to [..., 3]."""
        place = car[..., POSITION]
        height = self.rise * place[..., 2:] + self.above
        return torch.cat([place[..., :2] - self.behind * car[..., CAMERA], height], -1)

    def watching(self, ball: Tensor) -> Tensor:
        """[..., FIELDS] to a car whose camera would be a replay's, which looks at the `ball`."""
        place, velocity = ball[..., POSITION], ball[..., VELOCITY]
        facing = direction(torch.atan2(place[..., 1:2], place[..., :1]))
        turn = unturned(velocity, facing)[..., 1:2] / place[..., :2].norm(dim=-1, keepdim=True)
        car = ball.new_zeros(*ball.shape[:-1], FIELDS)
        height = (REPLAY_HEIGHT - self.above) / self.rise if self.rise else 0
        behind = REPLAY_SHARE * place[..., :2] + self.behind * facing
        car[..., POSITION], car[..., CAMERA] = F.pad(behind, (0, 1), value=height), facing
        car[..., TURN] = turn = turn.nan_to_num().clamp(-9, 9)
        swing = self.behind * turn * torch.stack([-facing[..., 1], facing[..., 0]], -1)
        car[..., VELOCITY] = F.pad(REPLAY_SHARE * velocity[..., :2] + swing, (0, 1))
        return car

    def ray(self, car: Tensor, point: Tensor) -> Tensor:
        """From the eye through `point` [..., 2] to a depth of 1, in the world: [..., 3]."""
        return turned(self.levelled(F.pad(point / self.focal, (0, 1), value=1)), car[..., CAMERA])

    def levelled(self, vector: Tensor) -> Tensor:
        """`vector` [..., 3] from right, down and into the picture, to ahead, right and up."""
        right, down, depth = vector.unbind(-1)
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        return torch.stack([depth * cos - down * sin, right, -depth * sin - down * cos], -1)

    def project(self, car: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        """Where `place` [..., 3] shows, [..., 2], and its depth [..., 1], negative if behind."""
        ahead, right, up = unturned(place - self.eye(car), car[..., CAMERA]).split(1, -1)
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        depth, down = ahead * cos - up * sin, -ahead * sin - up * cos
        return self.focal * torch.cat([right, down], -1) / depth.clamp(min=0.05), depth


def picture_points(size: tuple[int, int], rows: int, columns: int) -> Tensor:
    """[rows, columns, 2]: the centres of a grid over a picture of `size`."""
    right = (torch.arange(columns) + 0.5) / columns - 0.5
    down = ((torch.arange(rows) + 0.5) / rows - 0.5) * size[0] / size[1]
    return torch.stack(torch.meshgrid(right, down, indexing="xy"), -1)
