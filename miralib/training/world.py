"""Train the world model for one stage."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pydantic
import torch
from torch import nn

from miralib import ranks
from miralib.config import Amount, Count, Few, Length, Share, config
from miralib.device import autocast
from miralib.fingerprint import fingerprint
from miralib.layers.stack import Block, Context, StackConfig
from miralib.names import name_of
from miralib.training import hard_clips
from miralib.training.critic import Critic, CriticConfig, critic_loss
from miralib.training.latents import Latents, first_matches
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig, optimisers
from miralib.training.own_past import OwnPast
from miralib.training.parallel import Parallel
from miralib.training.rollouts import Rollouts
from miralib.world import WorldModel, flow, objective
from miralib.world.objective import Batch, LossTerm, ObjectiveConfig, Prediction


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
    own_past: Share = 0.0  # of the clips, whose previous latents are the model's own estimates
    # Clips are drawn in proportion to this power of the error that the model has on them when the
    # stage begins. So it is for a model that has learned something already.
    hard_clips: Annotated[Amount, pydantic.Field(le=16)] = 0.0

    def __post_init__(self) -> None:
        if self.own_past == 1:
            raise ValueError("own_past must be under 1, or no new clip would come")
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
    latents = Latents(files, stage.players, stage.latents, stage.skip_replays, model.cfg)
    device = model.head.weight.device
    if stage.hard_clips:
        with autocast(device, dtype):
            errors = hard_clips.errors(model, latents)
        latents.favour(hard_clips.odds(errors, stage.latents, stage.hard_clips))
    world = asdict(model.cfg) | model.attached_settings()
    settings = asdict(stage) | {"world": world, "start": start}
    settings["codec and data"] = files[0].parent.name
    settings["code"] = own_code(model, loss, sampler if stage.critic else None)
    # All that a checkpoint must hold beside the model, by name.
    parts: dict[str, Any] = {}
    solvers = optimisers(model, stage.fit, dtype)
    if stage.own_past:
        parts["own_past"] = OwnPast(latents, stage.fit.batch, stage.own_past).to(device)
    if cfg := stage.critic:
        torch.manual_seed(stage.fit.seed)
        parts["critic"] = Critic(cfg, model.codec_cfg, len(model.cfg.key_names)).to(device)
        lives = Latents(files, stage.players, cfg.life, stage.skip_replays)
        conditioned = stage.objective.guided if model.conditioning else 0
        parts["rollouts"] = Rollouts(model, lives, cfg.rollouts, cfg.sampling, conditioned, sampler)
        solvers += optimisers(parts["critic"], cfg.fit(stage.fit), dtype)

    past = parts.get("own_past")

    def feed(step: int) -> tuple[Batch, torch.Tensor]:
        batch = past.sample(step) if past else latents.sample(stage.fit.batch, device)
        return batch, torch.full((), step, device=device)

    def update_loss(fed: tuple[Batch, torch.Tensor]) -> tuple[torch.Tensor, Report]:
        batch, step = fed
        given: tuple[Any, ...] = () if loss is None else (loss,)
        if past:
            given = loss, partial(past.keep, step)
        value, report = objective.world_loss(model, batch, stage.objective, *given)
        if rollouts := parts.get("rollouts"):
            real = rollouts.real()
            more, verdict = critic_loss(parts["critic"], real, rollouts.advance(model, int(step)))
            value, report = value + more, report | verdict
        return value, report

    split = {
        f"{name}.{buffer}": axis
        for name, part in parts.items()
        for buffer, axis in getattr(part, "batch_axes", {}).items()
    }
    return fit(
        nn.ModuleDict({"world": model} | parts) if parts else model,
        update_loss,
        stage.fit,
        checkpoint,
        settings,
        dtype,
        solvers=solvers,
        parallel=parallel,
        recompute=recompute,
        split=split,
        monitor=monitor,
        feed=feed,
        uniform=not any(
            (cfg, stage.objective.distil, model.conditioning, settings["code"], recompute)
        ),
    )
