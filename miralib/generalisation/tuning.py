"""Fine-tune a world model on the walker, on the bots, or on both."""

from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from miralib.arena import FPS, Match
from miralib.codec import Codec
from miralib.config import Count, config
from miralib.data import record
from miralib.data.generate import match_seed
from miralib.disk_cache import cached
from miralib.extras import dtype_of, train_stage
from miralib.generalisation.walker import Walk
from miralib.model import Model
from miralib.training.latents import Latents, encode_span
from miralib.training.loop import UNWATCHED, Loss, Monitor
from miralib.training.optimiser import FitConfig
from miralib.world import WorldModel, objective
from miralib.world.objective import ObjectiveConfig
from miralib.world.transformer import without_conditioning

VERSION, DATA_SEED = 1, 21
PLAYERS = {"bots": Match, "walker": Walk}


@config
class FineTune:
    """Of the transformer alone. The model loses any guide."""

    on: tuple[Literal["bots", "walker"], ...]  # whose driving it learns from
    fit: FitConfig  # its updates and optimiser
    matches: Count  # of each kind
    seconds: Count  # of each match
    objective: ObjectiveConfig = ObjectiveConfig()  # the options of its loss

    def __post_init__(self) -> None:
        if not self.on:
            raise ValueError("on must name bots, walker or both")

    @property
    def steps(self) -> int:
        return self.fit.steps

    def identity(self) -> Any:
        return VERSION

    def __call__(self, before: Model, out: Path, monitor: Monitor = UNWATCHED) -> Model:
        world = (
            without_conditioning(before.world)
            if before.world.conditioning
            else deepcopy(before.world)
        )
        loss = partial(self._loss, world, before.codec)
        train_stage(
            world, loss, self.fit, out, "tune", asdict(self), dtype_of(before), monitor=monitor
        )
        return replace(before, world=world, guide=None)

    def _loss(self, world: WorldModel, codec: Codec) -> Loss:
        seeds, files = [match_seed(DATA_SEED, number) for number in range(self.matches)], []
        for kind in self.on:
            files += cached("drivers", partial(_encoded, codec, kind, self.seconds), seeds)
        cfg, device = world.cfg, codec.latent_std.device
        latents = Latents(files, cfg.players, cfg.stack.window, True, cfg)
        return lambda _: objective.world_loss(
            world, latents.sample(self.fit.batch, device), self.objective
        )


def _encoded(codec: Codec, kind: str, seconds: int, seed: int) -> dict[str, Tensor]:
    match = PLAYERS[kind](seed)
    clips = [record(match, FPS, codec.cfg.size) for _ in range(seconds)]
    return encode_span(codec, clips, lambda: match.events, range(seconds * FPS), torch.float32)
