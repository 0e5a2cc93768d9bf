"""Fine-tune a world model on the walker, on the bots, or on both."""

from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from miralib.arena import Match
from miralib.codec import Codec
from miralib.config import Count, Share, config
from miralib.data import record
from miralib.data.generate import match_seed
from miralib.disk_cache import cached
from miralib.extras import dtype_of
from miralib.game import ARENA, TABLE, game_of
from miralib.generalisation.table import TableWalk
from miralib.generalisation.walker import Walk
from miralib.model import Model
from miralib.table import Match as TableMatch
from miralib.training.checkpoint import History
from miralib.training.latents import encode_span
from miralib.training.loop import UNWATCHED, Monitor
from miralib.training.optimiser import FitConfig
from miralib.training.stages import Stage
from miralib.training.world import WorldStage, train_world
from miralib.world.objective import ObjectiveConfig
from miralib.world.transformer import without_conditioning

VERSION, DATA_SEED = 1, 21
PLAYERS: dict[str, dict[str, Any]] = {  # by game, each kind of match
    ARENA: {"bots": Match, "walker": Walk},
    TABLE: {"bots": TableMatch, "walker": TableWalk},
}


@config
class FineTune:
    """Of the transformer alone. The model loses any guide."""

    on: tuple[Literal["bots", "walker"], ...]  # whose driving it learns from
    fit: FitConfig  # its updates and optimiser
    matches: Count  # of each kind
    seconds: Count  # of each match
    objective: ObjectiveConfig = ObjectiveConfig()  # the options of its loss
    own_past: Share = 0.0  # as in `WorldStage`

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
        stage = Stage(out, "tune", self.fit, asdict(self))

        def train(rest: FitConfig) -> History:
            plan = WorldStage(
                name=stage.name,
                players=world.cfg.players,
                latents=world.cfg.stack.window,
                fit=rest,
                objective=self.objective,
                skip_replays=True,
                own_past=self.own_past,
            )
            files, dtype = self._latents(before), dtype_of(before)
            return train_world(world, files, plan, stage.checkpoint, dtype, monitor=monitor)

        stage.run(world, train)
        return replace(before, world=world, guide=None)

    def _latents(self, model: Model) -> list[Path]:
        seeds, files = [match_seed(DATA_SEED, number) for number in range(self.matches)], []
        players = PLAYERS[game_of(model, "Fine-tuning").name]
        for kind in self.on:
            make = partial(_encoded, model.codec, players[kind], self.seconds)
            files += cached("drivers", make, seeds)
        return files


def _encoded(codec: Codec, kind: Any, seconds: int, seed: int) -> dict[str, Tensor]:
    match, fps = kind(seed), codec.cfg.fps
    clips = [record(match, fps, codec.cfg.size) for _ in range(seconds)]
    return encode_span(codec, clips, lambda: match.events, range(seconds * fps), torch.float32)
