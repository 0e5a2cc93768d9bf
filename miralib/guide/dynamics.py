"""Learned motion: from one latent's state and the keys to the next latent's state.

The networks are told three things: a car is best seen from its own frame, the field is the same in
its four quarters, and a body moves by about its velocity. With `contacts`, they are also told the
gaps between the bodies. All forces and collisions are learned.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies as B
from miralib.guide.axes import frame, local, quarter, square
from miralib.guide.camera import direction, turned
from miralib.guide.contacts import Contacts, ContactsConfig
from miralib.guide.mirror import merged, mirrored, mirrored_keys
from miralib.guide.network import Network, NetworkConfig
from miralib.keys import KEYS

REACH = 1.0  # a car that is further from the ball cannot touch it within one latent
KICKOFFS = 32


def _waves(place: Tensor) -> Tensor:
    """[..., 3] to [..., 20]. Walls are sharp, and a network learns sharp things from waves."""
    place = torch.cat([place, place[..., :1] + place[..., 1:2]], -1)
    angles = torch.cat([2 * place, 6 * place], -1)
    return torch.cat([place / 2, angles.sin(), angles.cos()], -1)


class Dynamics(nn.Module):
    low: Tensor  # [5, 9]: the least position, velocity and spin of each body in the data
    high: Tensor
    absence: Tensor  # [5, 1]: for how long each body stays away
    kickoffs: Tensor  # [KICKOFFS, 5, FIELDS]: states of the data, just after the ball came back
    returns: Tensor  # [5, FIELDS]: each car just after it came back

    def __init__(
        self, cfg: NetworkConfig, rows: int, seconds: float, contacts: ContactsConfig | None = None
    ) -> None:
        super().__init__()
        self.seconds = seconds
        self.contacts = contacts and Contacts(contacts, seconds)
        car, ball = (Contacts.CAR, Contacts.BALL) if contacts else (0, 0)
        self.car = Network(69 + 2 * rows * len(KEYS) + car, 28, cfg.width, cfg.layers)
        self.ball = Network(41 + ball, 10, cfg.width, cfg.layers)
        self.register_buffer("low", torch.full((5, 9), -9.0))
        self.register_buffer("high", torch.full((5, 9), 9.0))
        self.register_buffer("absence", torch.ones(5, 1))
        self.register_buffer("kickoffs", torch.zeros(KICKOFFS, 5, B.FIELDS))
        self.register_buffer("returns", torch.zeros(5, B.FIELDS))

    def step(self, state: Tensor, keys: Tensor, luck: Tensor, mirror: bool = False) -> Tensor:
        """`forward`, with bodies that leave and come back. Uniform `luck` [B] picks a kickoff.

        With `mirror`, it is the mean of its answers for the match and for its mirror image.
        """
        if mirror:
            both = torch.cat([state, mirrored(state)]), torch.cat([keys, mirrored_keys(keys)])
            after, logits = self(*both)
            after, logits = merged(after), logits.unflatten(0, (2, -1)).mean(0)
        else:
            after, logits = self(state, keys)
        away = state[..., B.AWAY]
        away = (away + self.seconds) * ((away > 0) | (logits[..., 3:] > 0))
        after[..., B.AWAY] = away
        after[..., B.VELOCITY] *= away == 0
        back = away > self.absence
        after = torch.where(back, self.returns, after)
        kickoff = self.kickoffs[(luck * 1000 * KICKOFFS).long() % KICKOFFS]  # not tied to the keys
        return torch.where(back[:, :1], kickoff, after)

    def forward(self, state: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The next state [B, 5, FIELDS], in which a body that is away stays as it was.

        `keys` is bool [B, 4, 2 rows, 9]: those of the last latent, then those of the next. Also
        gives the logits [B, 5, 4] that a body is boosting, is grounded, fills its tank at a pad,
        and is taken away.
        """
        ball, cars, here = state[:, 0], state[:, 1:], state[..., B.AWAY] == 0
        axes = frame(cars)
        out = self.car(self._car_features(state, keys, axes))
        vectors = (out[..., :21].unflatten(-1, (7, 3, 1)) * axes[:, :, None]).sum(-2)
        change, roll, push = vectors[:, :, :3], vectors[:, :, 3], vectors[:, :, 4:]
        gap = (cars[..., B.POSITION] - ball[:, None, B.POSITION]).norm(dim=-1, keepdim=True)
        push = (push * ((gap < REACH) & here[:, 1:])[..., None]).sum(1)

        mirror = quarter(ball[:, B.POSITION])
        mirror = torch.stack([mirror, mirror, mirror * mirror.prod(-1, keepdim=True)], 1)
        motion = ball[:, :9].unflatten(-1, (3, 3)) * mirror
        coming = motion[:, 0] + self.seconds * motion[:, 1]
        told = [motion[:, 0], 2 * motion[:, 1], motion[:, 2] / 3, _waves(coming)]
        told += [
            2 * (push * mirror).flatten(1),
            (4 * coming[:, 2:]).tanh(),
            motion[:, 1, 2:].tanh(),
        ]
        told.append(motion[:, 1].norm(dim=-1, keepdim=True))
        if self.contacts:
            told.append(self.contacts.of_ball(motion[:, 0], motion[:, 1]))
        own = self.ball(torch.cat(told, -1))
        kick = push + own[:, :9].unflatten(-1, (3, 3)) * mirror

        moved = self._moved(state, torch.cat([kick[:, None], change], 1))
        roll = self.seconds * (roll + (cars[..., B.SPIN] + moved[:, 1:, B.SPIN]) / 2)
        forward, up = (_rolled(cars[..., part], roll) for part in (B.FORWARD, B.UP))
        turn = cars[..., B.TURN] + out[..., 21:22]
        swing = self.seconds * (turn + out[..., 22:23])
        camera = F.normalize(turned(cars[..., B.CAMERA], direction(swing)), dim=-1)
        logits = 4 * torch.cat([F.pad(own[:, None, 9:], (3, 0)), out[..., 24:]], 1)
        tank = (cars[..., B.TANK] + 0.1 * out[..., 23:24] + (logits[:, 1:, 2:3] > 0)).clamp(0, 1)
        flags = (logits[:, 1:, :2] > 0).float()
        rest = torch.cat([square(forward, up), camera, turn, tank, flags], -1)
        after = torch.cat([moved, F.pad(rest, (0, 0, 1, 0)), state[..., B.AWAY]], -1)
        return torch.where(here, after, state), logits

    def _moved(self, state: Tensor, change: Tensor) -> Tensor:
        """Position, velocity and spin [B, 5, 9], after the networks' `change` [B, 5, 3, 3]."""
        velocity = state[..., B.VELOCITY] + change[:, :, 1]
        pace = (state[..., B.VELOCITY] + velocity) / 2 + change[:, :, 0]
        place, spin = state[..., B.POSITION] + self.seconds * pace, state[..., B.SPIN]
        moved = torch.cat([place, velocity, spin + 3 * change[:, :, 2]], -1)
        return moved + (moved.clamp(self.low, self.high) - moved).detach()

    def _car_features(self, state: Tensor, keys: Tensor, axes: Tensor) -> Tensor:
        """[B, 4, D]: each car's own motion, its place, the ball and the nearest other car."""
        cars, here = state[:, 1:], state[..., B.AWAY] == 0
        place, velocity = cars[..., B.POSITION], cars[..., B.VELOCITY]
        apart = (place[:, :, None] - place[:, None]).norm(dim=-1)
        apart = apart + 99 * (torch.eye(4, device=state.device) + ~here[:, None, 1:, 0])
        other = cars.gather(1, apart.argmin(-1, keepdim=True).expand(-1, -1, B.FIELDS))
        vectors = [velocity, cars[..., B.SPIN] / 2, F.pad(cars[..., B.CAMERA], (0, 1)) * 2]
        scalars = [cars[..., B.TURN] / 2, cars[..., B.TANK.start : B.AWAY.start]]
        for body, turning in ((state[:, :1], B.SPIN), (other, B.FORWARD)):
            way, closing = body[..., B.POSITION] - place, body[..., B.VELOCITY] - velocity
            later = way + self.seconds * closing
            gap, then = (x.norm(dim=-1, keepdim=True) for x in (way, later))
            near = (-((gap + then) / 1.6).pow(4)).clamp(min=-20).exp() * (body[..., B.AWAY] == 0)
            scale = 0.2 if turning == B.SPIN else 1
            vectors += [near * v for v in (4 * way, 5 * later, closing, scale * body[..., turning])]
            scalars += [near * (8 * then - 3)]
        outwards = axes.mT * quarter(place)[..., None]  # towards the two nearest walls, and up
        coming = (place + self.seconds * velocity).abs()
        heights = [(10 * place[..., 2:]).tanh() * 2]
        parts = [local(vectors, axes), outwards.flatten(-2), _waves(coming), *scalars]
        gaps = [self.contacts.of_cars(state, axes)] if self.contacts else []
        return torch.cat([*parts, *heights, keys.flatten(-2).float(), *gaps], -1)


def _rolled(vector: Tensor, roll: Tensor) -> Tensor:
    """`vector` [..., 3] turned by the small rotation `roll` [..., 3], to the second order."""
    side = torch.linalg.cross(roll, vector)
    return vector + side + torch.linalg.cross(roll, side) / 2
