"""Train the guide's dynamics and its driver on matches that are played but never rendered."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B
from miralib import ranks
from miralib.config import Amount, Length, Share, config
from miralib.errors import MiraError
from miralib.guide.driver import Driver
from miralib.guide.dynamics import KICKOFFS, Dynamics
from miralib.guide.played import Played
from miralib.guide.training.constants import constant
from miralib.training.clips import send
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig

TOUCHING = 0.55  # a car and the ball are about to touch, or just have
BUMPING = 0.33  # and two cars
# What an error in each field costs, up to the tank. A tenth of a second turns them into each other.
COSTS = (5.0,) * 3 + (2.0,) * 3 + (0.1,) * 3 + (1.0,) * 6 + (4.0,) * 2 + (0.3, 1.0)
FLAG_COSTS = (1.0, 1.0, 8.0, 8.0)  # the last two events are rare
SHAKE = (0.01,) * 3 + (0.03,) * 3 + (0.1,) * 3 + (0.005,) * 8 + (0.05, 0.0)


@config
class MotionStage:
    fit: FitConfig  # its batch counts clips of all five bodies
    latents: Length = 1  # the dynamics run on their own states for this long
    near_ball: Share = 0.0  # the share of clips that are drawn around a touch of the ball
    near_car: Share = 0.0  # and around two cars that touch, if the matches have any
    shake: Amount = 0.0  # noise on a clip's first state, which the reader never gets quite right

    def __post_init__(self) -> None:
        if self.near_ball + self.near_car > 1:
            raise ValueError("near_ball and near_car add up to more than 1")


def _gaps(state: Tensor) -> Tensor:
    """[T, 5, FIELDS] to [2, T]: the least distance from a car to the ball, and to another car."""
    place, gone = state[..., B.POSITION].float(), state[:, 1:, B.AWAY] > 0
    apart = (place[:, 1:, None] - place[:, None]).norm(dim=-1)
    cars = apart[..., 1:] + 99 * (torch.eye(4) + gone + gone.mT)
    return torch.stack([apart[..., 0].amin(1), cars.amin((1, 2))])


class Moves:
    """Random clips of `latents` steps of `rows` frames, throughout which physics runs."""

    def __init__(self, played: Played, rows: int, stage: MotionStage, device: torch.device) -> None:
        self.rows, self.stage, span = rows, stage, rows * stage.latents
        if played.live.shape[1] <= span + rows:
            raise MiraError(f"The guide's matches must be longer than {span + rows} frames.")
        fits = F.pad(played.live.unfold(1, span + 1, 1).all(-1), (0, span))
        fits[:, :rows] = False
        ball, car = torch.stack([_gaps(s) for s in played.state], 1).roll(-(span + 1) // 2, 2)
        kinds = fits, fits & (ball < TOUCHING), fits & (car < BUMPING)
        self.starts, self.near, bumps = (x.flatten().nonzero()[:, 0] for x in kinds)
        self.bumps = bumps if len(bumps) else self.starts
        if not len(self.near):
            raise MiraError("No car touches the ball in the guide's matches. Make them longer.")
        self.state, self.keys = (x.flatten(0, 1).to(device) for x in played[:2])

    def __call__(self) -> tuple[Tensor, Tensor]:
        """States [B, latents + 1, 5, FIELDS], and the keys [B, latents + 1, 4, rows, 9] to each."""
        count, steps = self.stage.fit.batch, self.stage.latents + 1
        anywhere, near = (x[torch.randint(len(x), (count,))] for x in (self.starts, self.near))
        luck = torch.rand(count)
        starts = torch.where(luck < self.stage.near_ball, near, anywhere)
        if self.stage.near_car:
            bumps = self.bumps[torch.randint(len(self.bumps), (count,))]
            starts = torch.where(luck >= 1 - self.stage.near_car, bumps, starts)
        device = self.state.device
        starts = send(starts[ranks.share(count), None], device)
        frames = starts + self.rows * torch.arange(steps, device=device)
        causes = frames[..., None] - torch.arange(self.rows, 0, -1, device=device)
        return self.state[frames].float(), self.keys[causes].transpose(2, 3)


def _remember(dynamics: Dynamics, played: Played) -> None:
    """Take from the data what is not learned by gradient: the limits, and how bodies come back."""
    state, live = played.state.flatten(0, 1), played.live.flatten()
    dynamics.low.copy_(state[..., :9].amin(0))
    dynamics.high.copy_(state[..., :9].amax(0))
    begins = state[1:][live[1:] & ~live[:-1]]
    dynamics.kickoffs.copy_(begins[torch.arange(KICKOFFS) % len(begins)])
    dynamics.returns.copy_(begins[0])
    away = state[..., B.AWAY]
    dynamics.absence.copy_(away[live].amax(0).clamp(min=1))
    for car in range(1, 5):
        back = (away[:-1, car, 0] > 0) & (away[1:, car, 0] == 0) & live[:-1] & live[1:]
        if back.any():
            dynamics.returns[car] = state[1:, car][back][0]


def dynamics_loss(
    dynamics: Dynamics, states: Tensor, keys: Tensor, shake: float
) -> tuple[Tensor, Report]:
    """The absolute error of a run on its own states. It gives medians: a hit, or else a miss."""
    costs, state = constant(COSTS, states.device), states[:, 0].clone()
    level = shake * ranks.rand(len(state), 1, 1, device=state.device) ** 2
    noise = level * constant(SHAKE, state.device) * ranks.randn_like(state[..., : len(SHAKE)])
    state[..., : len(SHAKE)] += noise
    errors, flags = [], []
    for t in range(1, states.shape[1]):
        truth, was_here = states[:, t], states[:, t - 1, :, B.AWAY] == 0
        state, logits = dynamics(state, torch.cat([keys[:, t - 1], keys[:, t]], 2))
        here = was_here & (truth[..., B.AWAY] == 0)
        errors.append((state - truth)[..., : len(COSTS)].abs() * costs * here)
        filled = truth[..., B.TANK] > states[:, t - 1, :, B.TANK]
        facts = torch.cat([truth[..., B.BOOSTING], truth[..., B.GROUNDED], filled, ~here], -1)
        wrong = F.binary_cross_entropy_with_logits(logits, facts, reduction="none")
        flags.append((wrong * constant(FLAG_COSTS, wrong.device) * was_here).mean())
        state = torch.where(here, state, truth)
    error = torch.stack(errors).sum(-1).mean((0, 1))
    ball, cars, flag = error[0], error[1:].mean(), torch.stack(flags).mean()
    loss = ball + cars + flag
    return loss, {"loss": loss.detach(), "ball": ball.detach(), "cars": cars.detach()}


def train_motion(
    net: Dynamics | Driver,
    played: Played,
    rows: int,
    stage: MotionStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
    dtype: torch.dtype = torch.float32,
) -> History:
    """Train either network in place. Its inner layers multiply in `dtype`."""
    moves = Moves(played, rows, stage, next(net.parameters()).device)
    if isinstance(net, Dynamics):
        _remember(net, played)

    def loss(clips: tuple[Tensor, Tensor]) -> tuple[Tensor, Report]:
        states, keys = clips
        if isinstance(net, Dynamics):
            return dynamics_loss(net, states, keys, stage.shake)
        logits, pressed = net(states[:, 0], keys[:, 0]), net.number(keys[:, 1, :, -1])
        value = F.cross_entropy(logits.flatten(0, 1), pressed.flatten())
        return value, {"loss": value.detach()}

    return fit(
        net,
        loss,
        stage.fit,
        checkpoint,
        settings,
        dtype,
        monitor=monitor,
        feed=lambda _: moves(),
        uniform=True,
    )
