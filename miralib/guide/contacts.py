"""How near the bodies are to touching each other, the floor and the walls.

A touch is all or nothing, and a small network is slow to find that edge in bare positions. So the
dynamics are told the gaps between the bodies' shapes. What a touch does is still learned.
"""

import math

import torch
from torch import Tensor, nn

from miralib import bodies as B
from miralib.config import Amount, Positive, config
from miralib.guide.axes import frame, local, quarter, within

TOP_SPEED = 2.2  # a car that is faster demolishes an opponent
UPRIGHT = 0.7  # a camera follows a car whose roof points up by more than this


@config
class ContactsConfig:
    """The defaults are the arena's."""

    field: tuple[Positive, Positive, Positive] = (2.9, 3.9, 2.048)  # half of two sides, and height
    corner: Amount = 0.9  # each is cut off this far along both walls
    goal: tuple[Positive, Positive] = (0.95, 0.85)  # half its width, and its height
    radius: Positive = 0.24  # of the ball
    box: tuple[Positive, Positive, Positive] = (0.145, 0.1, 0.05)  # half of a car's, each way
    centre: tuple[float, float, float] = (0.01, 0.0, 0.05)  # of that box, in the car's frame


def _touching(gap: Tensor) -> Tensor:
    """[..., N] to [..., 2 N]: two steps from 0 to 1 as a gap closes, a sharp and a soft one."""
    return (-2 * torch.cat([gap / 0.03, gap / 0.15], -1)).sigmoid()


def _nearby(gap: Tensor, reach: float) -> Tensor:
    """1 at a gap of 0, and all but 0 beyond `reach`."""
    return (-(gap.clamp(min=0) / reach).pow(4).clamp(max=20)).exp()


def _length(vector: Tensor) -> Tensor:
    return vector.norm(dim=-1, keepdim=True)


class Contacts(nn.Module):
    """It has no weights. Bodies are taken to keep their speed for one step of `seconds`."""

    CAR, BALL = 66, 32  # features
    normals: Tensor
    limits: Tensor
    box: Tensor
    centre: Tensor
    times: Tensor

    def __init__(self, cfg: ContactsConfig, seconds: float) -> None:
        super().__init__()
        self.cfg, self.seconds = cfg, seconds
        (x, y, z), slant = cfg.field, math.sqrt(0.5)
        constants = {
            # In one quarter: the side, the end and the corner, then the ceiling and the floor.
            "normals": [[1, 0, 0], [0, 1, 0], [slant, slant, 0], [0, 0, 1], [0, 0, -1]],
            "limits": [x, y, (x + y - cfg.corner) * slant, z, 0],
            "box": cfg.box,
            "centre": cfg.centre,
            "times": [[0], [seconds / 2], [seconds]],
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def of_ball(self, place: Tensor, velocity: Tensor) -> Tensor:
        """[B, BALL], for a `place` and `velocity` [B, 3] that are mirrored into one quarter."""
        coming = place + self.seconds * velocity
        now, then = (
            self.limits - (at[:, None] * self.normals).sum(-1) - self.cfg.radius
            for at in (place, coming)
        )
        closing = _nearby(then, 0.2) * (now - then) / self.seconds
        posts = torch.cat([coming[:, :1] - self.cfg.goal[0], coming[:, 2:] - self.cfg.goal[1]], -1)
        rims = [(posts / 0.25).tanh(), _touching(posts + self.cfg.radius)]
        mouth = _nearby(then[:, 1:2], 0.3) * torch.cat([*rims, (2 * then[:, 1:2]).tanh()], -1)
        return torch.cat([_touching(now), _touching(then), closing, mouth], -1)

    def of_cars(self, state: Tensor, axes: Tensor) -> Tensor:
        """[B, 4, CAR], for `state` [B, 5, FIELDS] and its cars' frames `axes` [B, 4, 3, 3]."""
        cars = state[:, 1:]
        velocity, speed = cars[..., B.VELOCITY], _length(cars[..., B.VELOCITY])
        thresholds = [
            20 * (speed - TOP_SPEED),
            10 * local([velocity], axes)[..., :1],
            20 * cars[..., B.TANK],
            15 * (cars[..., B.UP][..., 2:] - UPRIGHT),
        ]
        gaps = [self._ball(state, axes), self._car(cars, axes), self._walls(cars, axes)]
        return torch.cat([*gaps, speed, torch.cat(thresholds, -1).tanh()], -1)

    def _middle(self, cars: Tensor, axes: Tensor) -> Tensor:
        return cars[..., B.POSITION] + (self.centre[:, None] * axes).sum(-2)

    def _way(self, place: Tensor, body: Tensor, cars: Tensor, axes: Tensor) -> Tensor:
        """[B, 4, times, 3]: from each car's box to a `place` that moves with `body`."""
        closing = (body - cars)[:, :, None, B.VELOCITY]
        return (place - self._middle(cars, axes))[:, :, None] + self.times * closing

    def _ball(self, state: Tensor, axes: Tensor) -> Tensor:
        """From the nearest point of each car's box."""
        ball, cars = state[:, :1], state[:, 1:]
        way = within(self._way(ball[..., B.POSITION], ball, cars, axes), axes)
        spin = within(cars[:, :, None, B.SPIN], axes)
        way = way - self.times * torch.linalg.cross(spin, way)
        outside = way - way.clamp(-self.box, self.box)
        touch = _touching(_length(outside) - self.cfg.radius) * (ball[:, :, None, B.AWAY] == 0)
        normal = outside / (_length(outside) + 1e-3)
        return torch.cat([touch, 2 * touch[..., 1:] * normal], -1).flatten(-2)

    def _car(self, cars: Tensor, axes: Tensor) -> Tensor:
        """Two boxes overlap only if their shadows do, along each of the axes of both."""
        soon = cars[..., B.POSITION] + self.seconds / 2 * cars[..., B.VELOCITY]
        ignored = torch.eye(4, device=cars.device) + (cars[..., B.AWAY].mT > 0)
        apart = (soon[:, :, None] - soon[:, None]).norm(dim=-1) + 99 * ignored
        distance, nearest = apart.min(-1, keepdim=True)
        other = cars.gather(1, nearest.expand(-1, -1, B.FIELDS))
        theirs = frame(other)
        way, turn = self._way(self._middle(other, theirs), other, cars, axes), within(theirs, axes)
        gaps = torch.cat(
            [
                within(way, own).abs() - self.box - (shadows.abs() * self.box).sum(-1)[:, :, None]
                for own, shadows in ((axes, turn.mT), (theirs, turn))
            ],
            -1,
        )
        velocity = other[..., B.VELOCITY]
        told = [
            _touching(gaps.amax(-1)),
            (gaps[:, :, 1] / 0.06).tanh(),
            local([5 * way[:, :, 1], velocity, velocity - cars[..., B.VELOCITY]], theirs),
            turn[:, :, 1:].flatten(-2),
            local([other[..., B.SPIN] / 3], axes),
            other[..., B.BOOSTING.start : B.GROUNDED.stop],
        ]
        return _nearby(distance, 0.6) * torch.cat(told, -1)

    def _walls(self, cars: Tensor, axes: Tensor) -> Tensor:
        """The nearest wall, whichever of them it is, and the floor."""
        velocity, middle = cars[..., B.VELOCITY], self._middle(cars, axes)
        soon = middle + self.seconds / 2 * velocity
        normals = self.normals[:3] * quarter(middle)[:, :, None]
        room, wall = (self.limits[:3] - (normals * soon[:, :, None]).sum(-1)).min(-1, keepdim=True)
        normal = normals.gather(2, wall[..., None].expand(-1, -1, 1, 3))[:, :, 0]
        facing, closing = local([normal], axes), (normal * velocity).sum(-1, keepdim=True)
        gap = room - (facing.abs() * self.box).sum(-1, keepdim=True)
        mouth = (wall == 1) * (10 * (self.cfg.goal[0] - soon[..., :1].abs())).sigmoid()
        ahead = _touching(torch.cat([gap, gap - self.seconds / 2 * closing], -1))
        told = torch.cat([2 * facing, closing, mouth, (3 * room).clamp(-2, 2), ahead], -1)
        height = middle[..., 2:] - (axes[..., 2].abs() * self.box).sum(-1, keepdim=True)
        below = _touching(torch.cat([height, height + self.seconds * velocity[..., 2:]], -1))
        return torch.cat([_nearby(room, 0.7) * told, below], -1)
