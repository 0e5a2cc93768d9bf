"""Follow a recipe from data to a model that `miralib.load` opens."""

import math
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from miralib import ranks
from miralib.arena import Match
from miralib.codec import Codec
from miralib.data import Dataset, generate, open_dataset, record
from miralib.data.checks import positive
from miralib.data.rendered import Rendered
from miralib.device import training_dtype
from miralib.errors import MiraError
from miralib.files import home
from miralib.formats import RECIPE
from miralib.guide import Guide
from miralib.layers.stack import Block
from miralib.model import (
    CONFIG,
    Model,
    Opening,
    encode_clip,
    load,
    load_weights,
    make_guide,
    read_config,
    save_weights,
)
from miralib.store import write_json
from miralib.training.begun import codec_as_begun
from miralib.training.codec import CodecStage, train_codec
from miralib.training.guide import train_guide
from miralib.training.identity import data_identity, weights_identity
from miralib.training.latents import cache_latents, true_states
from miralib.training.loop import UNWATCHED, History, Monitor
from miralib.training.optimiser import FitConfig
from miralib.training.parallel import Parallel, check_parallel
from miralib.training.recipes import Recipe
from miralib.training.stages import CHECKPOINTS, STAGES, Stage
from miralib.training.world import WorldStage, own_code, train_world
from miralib.world import WorldModel, flow
from miralib.world.conditioning import keys_by_latent
from miralib.world.objective import LossTerm
from miralib.world.transformer import warm_start, with_block, with_sketch

Part = Literal["all", "codec", "world"]
OPENING_SEED, OPENING_FRAMES = 1, 16  # just after a kickoff, in a match that no dataset holds


def train(
    recipe: Recipe,
    out: str | Path,
    part: Part = "all",
    data: str | Path | Dataset | None = None,
    start: str | Path | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool = False,
    parallel: Parallel = None,
    recompute: bool = False,
    minutes: float | None = None,
    *,
    block: type[Block] | None = None,
    loss: LossTerm | None = None,
    sampler: flow.Sampler | None = None,
    monitor: Monitor = UNWATCHED,
) -> dict[str, History]:
    """Train into the folder `out`, or go on from its checkpoints. Returns each stage's history.

    `start` is a model whose weights, and whose shapes, are used in place of new ones. Part "world"
    leaves the codec as it is: the one in `start`, or else the one already trained in `out`.

    Under torchrun the processes share each batch: with `parallel` "ddp", the default there, or
    "fsdp", which also shares out the weights. `recompute` is activation checkpointing.

    After `minutes` it saves and raises `OutOfTime`, and the same call goes on. Each stage reports
    to `monitor`.

    An idea of your own is a `block` in place of the world model's, a term `loss` that is added to
    its loss, or a `sampler` in place of `flow.integrate`. A `start` with stock blocks lends a
    `block` the weights that they share.
    """
    limit = math.inf if minutes is None else 60 * positive("minutes", minutes)
    monitor = replace(monitor, deadline=min(monitor.deadline, time.monotonic() + limit))
    out, where = Path(out).expanduser(), ranks.initialise(device)
    check_parallel(parallel)
    dtype = training_dtype(precision, where)
    if part not in ("all", "codec", "world"):
        raise MiraError(f"Unknown part {part!r}. Choose all, codec or world.")
    _check_folder(out, part != "world" and bool(recipe.codec_stages))
    torch.manual_seed(recipe.codec_stage.fit.seed)
    source = None if start is None else _load_start(start, where, block)
    if not source:
        recipe = replace(recipe, codec=codec_as_begun(recipe.codec, out))
    codec = source.codec if source else Codec(recipe.codec).to(where)
    if part == "world" and not source:
        if not (out / "codec.safetensors").exists():
            raise MiraError(f"{out} has no codec. Train one first, or give a model to start from.")
        load_weights(codec, out / "codec.safetensors")
    if part != "world":
        for name, plan in recipe.codec_stages.items():
            ranks.per_rank(plan.fit.batch, f"The {name}'s batch")
    for stage in recipe.stages:
        if part != "codec" and stage.players >= (source.players if source else 1):
            stage.check_shares()
    with ranks.rank_zero_first():
        if not codec.raw:
            codec.extractor  # noqa: B018  A failed download stops the run before any data is made.
        dataset = _dataset(recipe, data, codec.cfg.size)
    if (known := (source.world.cfg if source else recipe.world).key_names) != dataset.key_names:
        raise MiraError(f"The data has the keys {dataset.key_names}, and the model has {known}.")
    if recipe.guide and part != "codec":
        _check_replayable(dataset)
    try:
        (out / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MiraError(f"Cannot train into {out}: {error.strerror}.") from error
    team = (
        f"{ranks.world_size()} processes ({parallel or 'ddp'}) on "
        if ranks.is_distributed()
        else ""
    )
    ranks.on_rank_zero(print, f"Training on {dataset} with {team}{where}, {dtype}, into {out}")

    run = _Run(
        out,
        dataset,
        dtype,
        compile,
        parallel,
        recompute,
        monitor,
        bool(recipe.guide),
        block,
        loss,
        sampler,
    )
    histories = {} if part == "world" else run.codec(codec, recipe, bool(source))
    if part == "codec":
        return histories
    world, more = run.world(codec, recipe, source.world if source else None)
    guide, last = run.guide(codec, world, recipe, source.guide if source else None)
    opening = make_opening(codec, dataset, world.cfg.players, world.cfg.other_keys)
    ranks.on_rank_zero(
        Model(codec, world, recipe.sampling, opening, guide=guide, sampler=sampler).save, out
    )
    ranks.on_rank_zero(write_json, out / "recipe.json", asdict(recipe), RECIPE)
    return histories | more | last


def _load_start(path: str | Path, device: torch.device, block: type[Block] | None) -> Model:
    stock = read_config(path)[1].block is None
    model = load(path, device, block=None if stock else block, sampler=flow.integrate)
    return replace(model, world=with_block(model.world, block)) if stock and block else model


def _check_folder(out: Path, trains_codec: bool) -> None:
    """Refuse a run that would overwrite a model, or the codec that a world model learned."""
    folders = [folder for folder in (out / CHECKPOINTS, out / STAGES) if folder.is_dir()]
    if (out / CONFIG).exists() and not folders:
        raise MiraError(f"{out} holds a model that was not trained there. Choose another folder.")
    begun = {path.stem for folder in folders for path in folder.glob("*.safetensors")}
    if trains_codec and begun and "codec" not in begun:
        raise MiraError(
            f"The world model in {out} needs its codec. "
            f"Bring {STAGES}/codec.safetensors too, or choose another folder."
        )


def _check_replayable(data: Dataset) -> None:
    """Refuse data that has no true states before anything is trained, not hours later."""
    span = data.spans(0)[0]
    keys = torch.from_numpy(data.clip(0, span.start, min(len(span), 40)).keys)
    true_states(data, data.matches[0], span, keys_by_latent(keys, 1))


@dataclass(frozen=True)
class _Run:
    """What all the stages of one call share."""

    out: Path
    data: Dataset
    dtype: torch.dtype
    compile: bool
    parallel: Parallel
    recompute: bool
    monitor: Monitor
    states: bool  # cached latents come with their true states
    block: type[Block] | None
    loss: LossTerm | None
    sampler: flow.Sampler | None

    def codec(self, codec: Codec, recipe: Recipe, started: bool) -> dict[str, History]:
        histories = {
            name: self._codec_stage(codec, name, plan, started or name == "decoder")
            for name, plan in recipe.codec_stages.items()
        }
        ranks.on_rank_zero(save_weights, codec, self.out / "codec.safetensors")
        return histories

    def _codec_stage(self, codec: Codec, name: str, plan: CodecStage, started: bool) -> History:
        settings = asdict(plan) | {"codec": asdict(codec.cfg), "data": data_identity(self.data)}
        settings["start"] = weights_identity(codec) if started else None
        stage = Stage(self.out, name, plan.fit, settings)

        def steps(cfg: FitConfig) -> History:
            _prepare(codec, self.compile)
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
        self, codec: Codec, recipe: Recipe, start: WorldModel | None
    ) -> tuple[WorldModel, dict[str, History]]:
        torch.manual_seed(recipe.stages[0].fit.seed)
        first = replace(recipe.world, players=recipe.stages[0].players)
        world = start or WorldModel(first, codec.cfg, self.block).to(codec.latent_std.device)
        if world.sketch and not recipe.guide:
            world = with_sketch(world, None)
        shared = {
            "world": asdict(world.cfg),
            "codec": weights_identity(codec),
            "data": data_identity(self.data),
            "start": weights_identity(world) if start else None,
        }
        plans: list[WorldStage] = []
        stages = []
        for plan in recipe.stages:
            if plan.players < world.cfg.players:
                reason = f"the model has {world.cfg.players} views already"
                ranks.on_rank_zero(print, f"Skipping stage {plan.name!r}: {reason}")
                continue
            # A stage's file stands for all that came before it, so it records their settings too.
            before = {earlier.name: asdict(earlier) for earlier in plans}
            settings = asdict(plan) | shared | {"before": before, "order": list(before)}
            if recipe.guide and plan.objective.guided:
                settings["sketch"] = asdict(recipe.guide.sketch)
            plans.append(plan)
            sampler = self.sampler if any(each.critic for each in plans) else None
            settings["code"] = own_code(world, self.loss, sampler)
            stages.append(Stage(self.out, plan.name, plan.fit, settings))

        histories: dict[str, History] = {}
        for number, (plan, stage) in enumerate(zip(plans, stages, strict=True)):
            origin = weights_identity(world) if start or number else None
            if plan.players > world.cfg.players:
                world = warm_start(world, plan.players)
            if recipe.guide and plan.objective.guided and not world.sketch:
                torch.manual_seed(plan.fit.seed)
                world = with_sketch(world, recipe.guide.sketch)
            overtaken = any(later.path.exists() for later in stages[number + 1 :])
            if not overtaken or stage.checkpoint.exists() or stage.finished():
                histories[plan.name] = self._world_stage(codec, world, plan, stage, origin)
        return world, histories

    def guide(
        self, codec: Codec, world: WorldModel, recipe: Recipe, start: Guide | None
    ) -> tuple[Guide | None, dict[str, History]]:
        if not recipe.guide:
            return None, {}
        torch.manual_seed(recipe.guide.dynamics.fit.seed)
        guide = start or make_guide(recipe.guide.networks, world).to(codec.latent_std.device)
        source = {"codec": weights_identity(codec), "data": data_identity(self.data)}
        latents = partial(self._latents, codec)
        return guide, train_guide(
            guide, recipe.guide, self.out, latents, source, bool(start), monitor=self.monitor
        )

    def _latents(self, codec: Codec, matches: int | None) -> list[Path]:
        return cache_latents(
            codec, self.data, self.dtype, matches, self.monitor.deadline, self.states
        )

    def _world_stage(
        self, codec: Codec, world: WorldModel, plan: WorldStage, stage: Stage, origin: str | None
    ) -> History:
        files = [] if stage.finished() else self._latents(codec, plan.matches)

        def steps(cfg: FitConfig) -> History:
            _prepare(world, self.compile)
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


def _dataset(recipe: Recipe, path: str | Path | Dataset | None, size: tuple[int, int]) -> Dataset:
    if path is not None:
        return path if isinstance(path, Dataset) else open_dataset(path)
    if (cfg := recipe.data) is None:
        raise MiraError("This recipe generates no matches. Give it a dataset with --data.")
    if cfg.render:
        return Rendered(cfg.matches, cfg.seconds, cfg.seed, size, noise=cfg.noise)
    name = f"seed{cfg.seed}-{cfg.matches}x{cfg.seconds:g}s-{size[0]}x{size[1]}"
    name += "" if cfg.noise else "-clean"
    return generate(home() / "data" / name, cfg.matches, cfg.seconds, cfg.seed, size, cfg.noise)


def _prepare(network: Codec | WorldModel, compile: bool) -> None:
    if compile:
        torch.compiler.reset()  # earlier stages' graphs would count towards its limit
        network.stack.compile_blocks()


def make_opening(codec: Codec, data: Dataset, players: int, other_keys: int = 0) -> Opening:
    """A kickoff in the arena, or the start of the data if that came from another game."""
    seed = OPENING_SEED if data.world_version else None
    if seed is None:
        clip = data.clip(0, 0, min(OPENING_FRAMES, len(data.spans(0)[0])), size=codec.cfg.size)
    else:
        clip = record(Match(seed, noise=False), OPENING_FRAMES, codec.cfg.size)
    keys = torch.from_numpy(clip.keys[: players + other_keys])
    z, causes = encode_clip(codec, clip.frames[:players], keys, OPENING_FRAMES)
    assert causes is not None
    return Opening(z, causes, seed, clip.frames.shape[1])
