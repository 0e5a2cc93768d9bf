"""A learned filter, which weighs what the reader sees against what the dynamics expect.

Like a Kalman filter, it moves each value part of the way towards its reading. Networks choose how
far, because the reader's errors last from one latent to the next, and some are wild.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies as B
from miralib.guide.axes import square
from miralib.guide.camera import Camera, turned, unturned
from miralib.guide.network import Network
from miralib.guide.reader import VECTORS, Reading

MEMORY = 24  # values that are kept for each body, from one latent to the next
# About how far off a reading is, in each field.
SCALES = (0.15,) * 2 + (0.03,) + (0.3,) * 3 + (0.6,) * 3 + (0.08,) * 8 + (0.4, 0.1, 1, 1, 0.5)
ZOOM = 5  # about how many times nearer a lens brings a place


def _in_frame(cars: Tensor, camera: Tensor, back: bool = False) -> Tensor:
    """Every vector in `cars` [..., FIELDS] as `camera` [..., 2] sees it, or `back` from that."""
    turn = turned if back else unturned
    vectors = turn(cars[..., : B.UP.stop].unflatten(-1, (-1, 3)), camera[..., None, :])
    rest = cars[..., B.CAMERA.stop :]
    return torch.cat([vectors.flatten(-2), turn(cars[..., B.CAMERA], camera), rest], -1)


def _unit(cars: Tensor) -> Tensor:
    """With axes that are square, and a camera that is a direction."""
    axes = square(cars[..., B.FORWARD], cars[..., B.UP])
    camera = F.normalize(cars[..., B.CAMERA], dim=-1)
    return torch.cat([cars[..., : B.SPIN.stop], axes, camera, cars[..., B.CAMERA.stop :]], -1)


class Tracker(nn.Module):
    scales: Tensor

    def __init__(self, camera: Camera, width: int, layers: int, sharp: bool) -> None:
        """`sharp` readings have been through a lens, and so tell the ball's spin too."""
        super().__init__()
        self.camera, self.spins, self.zoom = camera, 3 * sharp, ZOOM if sharp else 1
        sighting, moved = 10 + 3 * self.spins, 6 + self.spins
        self.car = Network(3 * B.FIELDS + sighting + MEMORY, 2 * B.FIELDS + MEMORY, width, layers)
        self.ball = Network(13 + sighting + moved + MEMORY, 1 + 2 * moved + MEMORY, width, layers)
        scales = torch.tensor(SCALES)
        for part in (B.POSITION, B.CAMERA):
            scales[part] /= self.zoom
        self.register_buffer("scales", scales, persistent=False)

    def first(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """What to expect before anything is known, [B, 5, FIELDS], and an empty memory."""
        state = F.pad(self._cars(reading), (0, 0, 1, 0))
        return state, state.new_zeros(len(state), 5, MEMORY)

    def forward(self, expected: Tensor, memory: Tensor, reading: Reading) -> tuple[Tensor, Tensor]:
        """A better state [B, 5, FIELDS] and memory [B, 5, MEMORY], for a `reading` [B, 4, ...]."""
        cars, ball = expected[:, 1:], expected[:, :1]
        camera, place = cars[..., B.CAMERA], cars[..., B.POSITION]
        news, own = _in_frame(self._cars(reading) - cars, camera), _in_frame(cars, camera)
        _, sighting = self._sighting(cars, ball, reading)
        told = [(news / self.scales).asinh(), own[..., 3:].asinh(), place.abs() / 2]
        out = self.car(torch.cat([*told, reading.car_doubt / 2 + 1, sighting, memory[:, 1:]], -1))
        gain, nudge, car_memory = out.split([B.FIELDS, B.FIELDS, MEMORY], -1)
        change = (2 * gain).sigmoid() * news + self.scales * nudge
        cars = _unit(cars + _in_frame(change, camera, back=True))

        # Each view proposes a change to the ball, and says how much it should count.
        camera, gap = cars[..., B.CAMERA], ball[..., B.POSITION] - cars[..., B.POSITION]
        news, sighting = self._sighting(cars.detach(), ball, reading)
        moves = [unturned(v, camera).asinh() for v in (gap, ball[..., B.VELOCITY], cars[..., 3:6])]
        doubts = (
            torch.cat([reading.car_doubt[..., :2], reading.car_doubt[..., B.CAMERA]], -1) / 2 + 1
        )
        told = [sighting, *moves, ball[..., B.POSITION].abs().expand(-1, 4, -1) / 2, doubts]
        told += [(4 * self.zoom * change[..., :3]).asinh(), memory[:, :1].expand(-1, 4, -1)]
        told += [unturned(ball[..., B.SPIN], camera)[..., : self.spins] / 3]
        moved = 6 + self.spins  # the ball's place, its velocity, and perhaps its spin
        out = self.ball(torch.cat(told, -1))
        vote, gain, nudge, also = out.split([1, moved, moved, MEMORY], -1)
        steps = [
            (2 * gain[..., :3] + 1).sigmoid() * news[..., :3] + 0.2 / self.zoom * nudge[..., :3],
            2 * self.zoom * gain[..., 3:6] * news[..., :3].tanh() + 0.2 * nudge[..., 3:6],
            (2 * gain[..., 6:]).sigmoid() * news[..., 3:] + nudge[..., 6:],
        ]
        step = turned(torch.cat(steps, -1).unflatten(-1, (-1, 3)), camera[:, :, None]).flatten(2)
        share = (2 * vote + 3 * sighting[..., -1:]).softmax(1)
        ball = ball + F.pad((share * step).sum(1, keepdim=True), (0, B.FIELDS - moved))
        memory = torch.cat([(share * also).sum(1, keepdim=True), car_memory], 1)
        return torch.cat([ball, cars], 1), (memory + 1).tanh()

    def _cars(self, reading: Reading) -> Tensor:
        """The reader's word alone, in the world's frame: [B, 4, FIELDS]."""
        cars, camera = reading.car.clone(), F.normalize(reading.car[..., B.CAMERA], dim=-1)
        for part in VECTORS:
            cars[..., part] = turned(reading.car[..., part], camera)
        return _unit(cars)

    def _sighting(self, cars: Tensor, ball: Tensor, reading: Reading) -> tuple[Tensor, Tensor]:
        """How far from `ball` each view sees it, [B, 4, 3 + spins], and what a network is told."""
        shown = reading.cells.amax(-1, keepdim=True).sigmoid()
        point, depth = reading.ball[..., :2], reading.ball[..., 2:3].clamp(max=2.5).exp()
        way = depth * self.camera.ray(cars, point)
        news = unturned(self.camera.eye(cars) + way - ball[..., B.POSITION], cars[..., B.CAMERA])
        told = [(6 * self.zoom * news).asinh(), reading.ball[..., :3], reading.ball_doubt / 2 + 2]
        if self.spins:
            spin = reading.ball[..., 3:] + F.pad(cars[..., B.TURN], (2, 0))
            twist = spin - unturned(ball[..., B.SPIN], cars[..., B.CAMERA])
            news, told = torch.cat([news, twist], -1), [*told, spin / 3, twist.asinh()]
        return shown * news, shown * F.pad(torch.cat(told, -1), (0, 1), value=1)


def settled(state: Tensor) -> Tensor:
    """An estimate [..., FIELDS], with its flags decided and its tank in range."""
    flags, away = state[..., B.BOOSTING.start : B.GROUNDED.stop] > 0.5, state[..., B.AWAY]
    rest = [state[..., B.TANK].clamp(0, 1), flags.float(), away * (away > 0.2)]
    return torch.cat([state[..., : B.TANK.start], torch.cat(rest, -1).detach()], -1)
