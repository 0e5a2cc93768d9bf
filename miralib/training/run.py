"""The stages of a codec and of a world model, one after another in the folder of a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from miralib import ranks
from miralib.codec import Codec
from miralib.data import Dataset
from miralib.layers.stack import Block, compile_each
from miralib.model import save_weights
from miralib.training.codec import CodecStage, train_codec
from miralib.training.identity import data_identity, weights_identity
from miralib.training.latents import States, cache_latents
from miralib.training.loop import UNWATCHED, History, Monitor
from miralib.training.optimiser import FitConfig
from miralib.training.parallel import Parallel
from miralib.training.stages import Stage
from miralib.training.world import WorldStage, own_code, train_world
from miralib.world import WorldConfig, WorldModel, flow
from miralib.world.objective import LossTerm
from miralib.world.transformer import warm_start, without_conditioning


class Conditioning(NamedTuple):
    """Something more than the keys, which a world model learns to read."""

    states: States  # what it is told of each latent
    attach: Callable[[WorldModel], WorldModel]  # at the first stage with an `objective.guided`
    settings: dict[str, Any]  # which the files of such stages record


@dataclass(frozen=True, kw_only=True)
class Run:
    """What all the stages in the folder `out` share. `miralib.training.train` describes each."""

    out: Path
    data: Dataset
    dtype: torch.dtype = torch.float32
    compile: bool = False
    parallel: Parallel = None
    recompute: bool = False
    monitor: Monitor = UNWATCHED
    block: type[Block] | None = None
    loss: LossTerm | None = None
    sampler: flow.Sampler | None = None
    conditioning: Conditioning | None = None
    _checked: dict[tuple[str, int | None], list[Path]] = field(default_factory=dict)

    def codec(
        self, codec: Codec, plans: Mapping[str, CodecStage], started: bool
    ) -> dict[str, History]:
        """Train `codec` in place, and save it. `started` says that its weights are not new."""
        histories = {
            name: self._codec_stage(codec, name, plan, started or name == "decoder")
            for name, plan in plans.items()
        }
        ranks.on_rank_zero(save_weights, codec, self.out / "codec.safetensors")
        return histories

    def _codec_stage(self, codec: Codec, name: str, plan: CodecStage, started: bool) -> History:
        settings = asdict(plan) | {"codec": asdict(codec.cfg), "data": data_identity(self.data)}
        settings["start"] = weights_identity(codec) if started else None
        stage = Stage(self.out, name, plan.fit, settings)

        def steps(cfg: FitConfig) -> History:
            self.prepare(*codec.stack.blocks)
            return train_codec(
                codec,
                self.data,
                replace(plan, fit=cfg),
                stage.checkpoint,
                self.dtype,
                parallel=self.parallel,
                recompute=self.recompute,
                decoder_only=name == "decoder",
                monitor=self.monitor,
            )

        return stage.run(codec, steps)

    def world(
        self,
        codec: Codec,
        cfg: WorldConfig,
        schedule: Sequence[WorldStage],
        start: WorldModel | None,
    ) -> tuple[WorldModel, dict[str, History]]:
        """A world model after the stages of `schedule`: a new one of `cfg`, or else `start`."""
        torch.manual_seed(schedule[0].fit.seed)
        first = replace(cfg, players=schedule[0].players)
        world = start or WorldModel(first, codec.cfg, self.block).to(codec.latent_std.device)
        if world.conditioning and not self.conditioning:
            world = without_conditioning(world)
        shared = {
            "world": asdict(world.cfg) | world.attached_settings(),
            "codec": weights_identity(codec),
            "data": data_identity(self.data),
            "start": weights_identity(world) if start else None,
        }
        plans: list[WorldStage] = []
        stages = []
        for plan in schedule:
            if plan.players < world.cfg.players:
                reason = f"the model has {world.cfg.players} views already"
                ranks.on_rank_zero(print, f"Skipping stage {plan.name!r}: {reason}")
                continue
            # A stage's file stands for all that came before it, so it records their settings too.
            before = {earlier.name: asdict(earlier) for earlier in plans}
            settings = asdict(plan) | shared | {"before": before, "order": list(before)}
            if self.conditioning and plan.objective.guided:
                settings |= self.conditioning.settings
            plans.append(plan)
            sampler = self.sampler if any(each.critic for each in plans) else None
            settings["code"] = own_code(world, self.loss, sampler)
            stages.append(Stage(self.out, plan.name, plan.fit, settings))

        histories: dict[str, History] = {}
        for number, (plan, stage) in enumerate(zip(plans, stages, strict=True)):
            origin = weights_identity(world) if start or number else None
            if plan.players > world.cfg.players:
                world = warm_start(world, plan.players)
            if self.conditioning and plan.objective.guided and not world.conditioning:
                torch.manual_seed(plan.fit.seed)
                world = self.conditioning.attach(world)
            overtaken = any(later.path.exists() for later in stages[number + 1 :])
            if not overtaken or stage.checkpoint.exists() or stage.finished():
                histories[plan.name] = self._world_stage(codec, world, plan, stage, origin)
        return world, histories

    def prepare(self, *networks: nn.Module | None) -> None:
        """Compile those that a stage is about to run, if this run compiles."""
        if self.compile:
            torch.compiler.reset()  # earlier stages' graphs would count towards its limit
            compile_each(network for network in networks if network is not None)

    def latents(self, codec: Codec, matches: int | None) -> list[Path]:
        """The cached files of the data's first `matches`, which are made or checked only once."""
        key = weights_identity(codec), matches
        if key not in self._checked:
            states = self.conditioning.states if self.conditioning else None
            self._checked[key] = cache_latents(
                codec, self.data, self.dtype, matches, self.monitor.deadline, states
            )
        return self._checked[key]

    def _world_stage(
        self, codec: Codec, world: WorldModel, plan: WorldStage, stage: Stage, origin: str | None
    ) -> History:
        files = [] if stage.finished() else self.latents(codec, plan.matches)

        def steps(cfg: FitConfig) -> History:
            self.prepare(*world.stack.blocks, world.conditioning)
            # The rest of a carried stage begins with that stage's own weights.
            begun = origin if cfg == plan.fit else weights_identity(world)
            return train_world(
                world,
                files,
                replace(plan, fit=cfg),
                stage.checkpoint,
                self.dtype,
                start=begun,
                loss=self.loss,
                sampler=self.sampler,
                parallel=self.parallel,
                recompute=self.recompute,
                monitor=self.monitor,
            )

        return stage.run(world, steps)
