"""Train the guide's reader and referee on cached latents and their true states."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B
from miralib import ranks
from miralib.config import Amount, Count, Length, config
from miralib.guide import Guide
from miralib.guide.camera import Camera, unturned
from miralib.guide.reader import VECTORS, Reader
from miralib.guide.referee import Referee
from miralib.guide.sketch import BOARD
from miralib.guide.training.constants import constant
from miralib.training.latents import Latents
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig
from miralib.world import flow
from miralib.world.objective import Batch

# What an error in each field costs. The place and the camera decide the whole picture.
COSTS = (
    (1.0, 1.0, 2.0) + (0.3,) * 3 + (0.04,) * 3 + (0.3,) * 6 + (3.0,) * 2 + (0.15, 1, 0.2, 0.2, 0.3)
)
BALL_COSTS = (8.0, 8.0, 5.0)
NEAREST = 0.3  # the least depth of a ball whose place is learned


@config
class ReaderStage:
    fit: FitConfig  # its batch counts clips: of one view for the reader, and otherwise of four
    latents: Length = 1  # in a clip
    noise: Amount = 0.0  # the most that is added to a latent
    matches: Count | None = None  # learn from this many of the data's first matches alone


def _noised(z: Tensor, most: float) -> Tensor:
    return z + flow.broadcast(most * ranks.rand(len(z), device=z.device), z) * ranks.randn_like(z)


def surprise(error: Tensor, doubt: Tensor) -> Tensor:
    """Least when `doubt` is the logarithm of the mean `error`, which it leaves alone."""
    return 0.02 * ((error.detach() + 1e-3) * (-doubt).exp() + doubt).sum(-1)


def reader_loss(
    reader: Reader, camera: Camera, batch: Batch, noise: float
) -> tuple[Tensor, Report]:
    assert batch.state is not None
    reading = reader(_noised(batch.z, noise))
    car, ball = batch.state[..., 0, :].float().clone(), batch.state[..., 1, B.POSITION].float()
    point, depth = camera.project(car, ball)
    for part in VECTORS:
        car[..., part] = unturned(car[..., part], car[..., B.CAMERA])

    error, cells = (reading.car - car).abs(), batch.ball.flatten(-2)
    miss = (reading.ball - torch.cat([point, depth.clamp(min=0.05).log()], -1)).abs()
    shown = cells.any(-1) & (depth[..., 0] > NEAREST)
    report = {
        "car": (error * constant(COSTS, car.device)).sum(-1).mean(),
        "ball": ((miss * constant(BALL_COSTS, car.device)).sum(-1) * shown).mean(),
        "cells": 5 * F.binary_cross_entropy_with_logits(reading.cells, cells.float()),
    }
    doubts = surprise(error, reading.car_doubt) + surprise(miss, reading.ball_doubt) * shown
    loss = torch.stack(list(report.values())).sum()
    return loss + doubts.mean(), {name: x.detach() for name, x in (report | {"loss": loss}).items()}


def referee_loss(referee: Referee, batch: Batch, noise: float) -> tuple[Tensor, Report]:
    assert batch.state is not None
    replay = batch.state[:, :, 0, BOARD, B.REPLAYING] > 0
    scenes = torch.cat([(batch.state[:, :, 0, 1, B.AWAY] > 0) & ~replay, replay], -1).float()
    loss = F.binary_cross_entropy_with_logits(referee.read_scene(_noised(batch.z, noise)), scenes)
    return loss, {"loss": loss.detach()}


def train_reading(
    guide: Guide,
    name: str,
    files: list[Path],
    stage: ReaderStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train the "reader" or the "referee" in place. Only the second sees replays."""
    net, device = getattr(guide, name), guide.reader.places.device
    net.requires_grad_(True)
    latents = Latents(files, 1 if name == "reader" else 4, stage.latents, name != "referee")
    loss = {
        "reader": partial(reader_loss, net, guide.camera, noise=stage.noise),
        "referee": partial(referee_loss, net, noise=stage.noise),
    }[name]

    def feed(step: int) -> Batch:
        return latents.sample(stage.fit.batch, device)

    return fit(net, loss, stage.fit, checkpoint, settings, monitor=monitor, feed=feed, uniform=True)
