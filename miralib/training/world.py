"""Train the world model for one stage."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import pydantic
import torch
from torch import nn

from miralib import ranks
from miralib.config import Count, Few, Length, config
from miralib.fingerprint import fingerprint
from miralib.layers.stack import Block, Context, StackConfig
from miralib.names import name_of
from miralib.training.critic import Critic, CriticConfig, critic_loss
from miralib.training.latents import Latents, first_matches
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig, optimisers
from miralib.training.parallel import Parallel
from miralib.training.rollouts import Rollouts
from miralib.world import WorldModel, flow, objective
from miralib.world.objective import LossTerm, ObjectiveConfig, Prediction


@config
class WorldStage:
    name: Annotated[str, pydantic.Field(pattern=r"^[a-z0-9-]+$")]  # of its checkpoint
    players: Few  # views in a clip: 1, or all
    latents: Length  # in a clip
    fit: FitConfig  # its steps, batch and optimiser
    objective: ObjectiveConfig = ObjectiveConfig()  # what it learns from
    skip_replays: bool = False  # a goal cuts straight to the next kickoff
    matches: Count | None = None  # learn from this many of the data's first matches alone
    critic: CriticConfig | None = None  # it also learns from its own rollouts

    def __post_init__(self) -> None:
        if self.objective.spoiled_views and self.players > 1 and self.fit.batch < 2:
            raise ValueError("spoiled_views blends two clips, and so needs a batch of 2 or more")

    def check_shares(self) -> None:
        """Refuse a stage that the ranks cannot share equally."""
        ranks.per_rank(self.fit.batch, f"In stage {self.name!r}, a batch")
        if self.critic:
            ranks.per_rank(self.critic.rollouts, f"In stage {self.name!r}, a number of rollouts")


def own_code(
    model: WorldModel, loss: LossTerm | None, sampler: flow.Sampler | None
) -> dict[str, str | None] | None:
    """A reader's part in some training, as its checkpoint records it. None if there is none."""
    parts = {"block": model.block, "loss": loss, "sampler": sampler}
    ours = (Block, Context, StackConfig, Prediction, WorldModel)  # which an upgrade may change
    found = {
        kind: None if code is None else f"{name_of(code)} {fingerprint(code, without=ours)}"
        for kind, code in parts.items()
    }
    return found if any(found.values()) else None


def train_world(
    model: WorldModel,
    files: list[Path],
    stage: WorldStage,
    checkpoint: Path | None = None,
    dtype: torch.dtype = torch.float32,
    start: Any = None,
    parallel: Parallel = None,
    recompute: bool = False,
    *,
    loss: LossTerm | None = None,
    sampler: flow.Sampler | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train `model` in place on cached latents. `start` says where its weights came from.

    The term `loss` is added to the paper's. `sampler` draws the rollouts of a stage with a critic.
    """
    stage.check_shares()
    files = first_matches(files, stage.matches)
    latents = Latents(files, stage.players, stage.latents, stage.skip_replays, model.cfg.other_keys)
    device = model.head.weight.device
    world = asdict(model.cfg) | model.attached_settings()
    settings = asdict(stage) | {"world": world, "start": start}
    settings["codec and data"] = files[0].parent.name
    settings["code"] = own_code(model, loss, sampler if stage.critic else None)
    terms = () if loss is None else (loss,)

    def flow_loss(step: int) -> tuple[torch.Tensor, Report]:
        batch = latents.sample(stage.fit.batch, device)
        return objective.world_loss(model, batch, stage.objective, *terms)

    if (cfg := stage.critic) is None:
        return fit(
            model,
            flow_loss,
            stage.fit,
            checkpoint,
            settings,
            dtype,
            parallel=parallel,
            recompute=recompute,
            monitor=monitor,
        )

    torch.manual_seed(stage.fit.seed)
    critic = Critic(cfg, model.codec_cfg, len(model.cfg.key_names)).to(device)
    lives = Latents(files, stage.players, cfg.life, stage.skip_replays)
    conditioned = stage.objective.guided if model.conditioning else 0
    rollouts = Rollouts(model, lives, cfg.rollouts, cfg.sampling, conditioned, sampler)

    def judged_loss(step: int) -> tuple[torch.Tensor, Report]:
        value, report = flow_loss(step)
        more, verdict = critic_loss(critic, rollouts.real(), rollouts.advance(model, step))
        return value + more, {**report, **verdict}

    parts = nn.ModuleDict({"world": model, "critic": critic, "rollouts": rollouts})
    solvers = optimisers(model, stage.fit, dtype) + optimisers(critic, cfg.fit(stage.fit), dtype)
    split = {f"rollouts.{name}": axis for name, axis in rollouts.batch_axes.items()}
    return fit(
        parts,
        judged_loss,
        stage.fit,
        checkpoint,
        settings,
        dtype,
        solvers=solvers,
        parallel=parallel,
        recompute=recompute,
        split=split,
        monitor=monitor,
    )
