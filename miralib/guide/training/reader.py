"""Train the guide's reader and its tracker on cached latents and their true states."""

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
# And for the tracker, whose errors in speed grow as the match is played on.
TRACK_COSTS = (1, 1, 4, *[1] * 3, *[0.1] * 3, *[1] * 6, 2, 2, 0.3, 0.5, 0.1, 0.3, 0.3)
ABSENT = 0.1  # the share of the tracker's clips whose keys are not known


@config
class ReaderStage:
    fit: FitConfig  # its batch counts clips: of one view for the reader, of four for the tracker
    latents: Length = 1  # in a clip
    noise: Amount = 0.0  # the most that is added to a latent
    matches: Count | None = None  # learn from this many of the data's first matches alone


def _noised(z: Tensor, most: float) -> Tensor:
    return z + flow.broadcast(most * ranks.rand(len(z), device=z.device), z) * ranks.randn_like(z)


def _surprise(error: Tensor, doubt: Tensor) -> Tensor:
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
    shown = cells.any(-1) & (depth[..., 0] > 0.3)
    report = {
        "car": (error * car.new_tensor(COSTS)).sum(-1).mean(),
        "ball": ((miss * car.new_tensor(BALL_COSTS)).sum(-1) * shown).mean(),
        "cells": 5 * F.binary_cross_entropy_with_logits(reading.cells, cells.float()),
    }
    doubts = _surprise(error, reading.car_doubt) + _surprise(miss, reading.ball_doubt) * shown
    loss = torch.stack(list(report.values())).sum()
    return loss + doubts.mean(), {name: x.detach() for name, x in (report | {"loss": loss}).items()}


def train_reader(
    reader: Reader,
    camera: Camera,
    files: list[Path],
    stage: ReaderStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    latents, device = Latents(files, 1, stage.latents, skip_replays=True), reader.places.device

    def loss(step: int) -> tuple[Tensor, Report]:
        return reader_loss(reader, camera, latents.sample(stage.fit.batch, device), stage.noise)

    return fit(reader, loss, stage.fit, checkpoint, settings, monitor=monitor)


def tracker_loss(guide: Guide, batch: Batch, noise: float) -> tuple[Tensor, Report]:
    assert batch.state is not None
    truth = batch.state[:, :, 0, 1:].float()
    absent = ranks.rand(len(truth), 1, 1, device=truth.device) < ABSENT
    found, _ = guide.estimates(
        _noised(batch.z, noise), batch.keys, absent.expand(batch.z.shape[:3])
    )
    error, shown = found - truth, truth[:, :, :1, B.AWAY] == 0
    # Whether a car will hit the ball depends on where each is as seen from the other.
    gap = (truth[:, :, 1:] - truth[:, :, :1])[..., B.POSITION].norm(dim=-1, keepdim=True)
    apart = (error[:, :, 1:] - error[:, :, :1])[..., :6].abs() * (-gap).exp()
    report = {
        "car": (error[:, :, 1:].abs() * truth.new_tensor(TRACK_COSTS)).sum(-1).mean(),
        "ball": (error[:, :, :1, :6].abs() * shown).sum(-1).mean() / 2,
        "near": (apart * shown).sum(-1).mean(),
    }
    loss = torch.stack(list(report.values())).sum()
    return loss, {name: x.detach() for name, x in (report | {"loss": loss}).items()}


def train_tracker(
    guide: Guide,
    files: list[Path],
    stage: ReaderStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    latents, device = (
        Latents(files, 4, stage.latents, skip_replays=True),
        guide.reader.places.device,
    )

    def loss(step: int) -> tuple[Tensor, Report]:
        return tracker_loss(guide, latents.sample(stage.fit.batch, device), stage.noise)

    return fit(guide.tracker, loss, stage.fit, checkpoint, settings, monitor=monitor)
