"""Train the world model for one stage."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import pydantic
import torch

from miralib.config import Count, config
from miralib.training.latents import Latents
from miralib.training.loop import History, fit
from miralib.training.optimiser import FitConfig
from miralib.world import WorldModel
from miralib.world.objective import ObjectiveConfig, world_loss


@config
class WorldStage:
    name: Annotated[str, pydantic.Field(pattern=r"^[a-z0-9-]+$")]  # of its checkpoint
    players: Count
    latents: Count  # in a clip
    fit: FitConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    skip_replays: bool = False


def train_world(
    model: WorldModel,
    files: list[Path],
    stage: WorldStage,
    checkpoint: Path | None = None,
    dtype: torch.dtype = torch.float32,
    start: Any = None,
) -> History:
    """Train `model` in place on cached latents. `start` says where its weights came from."""
    latents = Latents(files, stage.players, stage.latents, stage.skip_replays)
    device = model.head.weight.device
    settings = asdict(stage) | {"world": asdict(model.cfg), "start": start}
    settings["codec and data"] = files[0].parent.name

    def loss(step: int) -> tuple[torch.Tensor, dict[str, float]]:
        return world_loss(model, latents.sample(stage.fit.batch, device), stage.objective)

    return fit(model, loss, stage.fit, checkpoint, settings, dtype)
