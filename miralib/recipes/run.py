"""Follow a recipe from data to a model that `miralib.load` opens."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from miralib import ranks
from miralib.codec import Codec
from miralib.data import Dataset, open_dataset
from miralib.data.checks import positive
from miralib.data.split import TrainingData, describe_training, for_training
from miralib.device import training_dtype
from miralib.errors import MiraError
from miralib.guide import Guide, truth
from miralib.guide.guide import make_guide
from miralib.guide.sketch import with_sketch
from miralib.guide.training.stages import DRAWING_STAGES, NEEDS, GuideRecipe, train_guide
from miralib.layers.stack import Block
from miralib.loading import load, read_config, take_shipped_encoder
from miralib.model import Model, load_weights
from miralib.recipes.folder import check_folder, save_run
from miralib.recipes.matches import check_opening, generated, make_opening, simulated_game
from miralib.recipes.recipe import Recipe
from miralib.recipes.sizes import check_memory
from miralib.training.begun import began_on, codec_as_begun, has_codec
from miralib.training.latents import check_length
from miralib.training.loop import UNWATCHED, History, Monitor
from miralib.training.parallel import Parallel, check_parallel
from miralib.training.run import Conditioning, Run
from miralib.training.stages import CHECKPOINTS
from miralib.training.world import WorldStage
from miralib.world import WorldModel, flow
from miralib.world.objective import LossTerm
from miralib.world.transformer import with_block

Part = Literal["all", "codec", "world"]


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
    only: Sequence[str] = (),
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

    With `only`, it trains those stages and the ones that they need, and writes no model. Several
    such runs can work in `out` at once, beside the one that will write it.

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
    # A codec that was trained in this folder is kept, and a model to start from brings its own.
    keeps_encoder = (
        part == "all" and not has_codec(out) and bool(recipe.guide and recipe.guide.shipped_encoder)
    )
    codec_stages = {} if part == "world" or keeps_encoder else recipe.codec_stages
    check_folder(out, bool(codec_stages))
    schedule, guide_stages = _chosen(recipe, part, only)
    torch.manual_seed(recipe.codec_stage.fit.seed)
    source = None if start is None else _load_start(start, where, block)
    if not source:
        recipe = replace(recipe, codec=codec_as_begun(recipe.codec, out))
    views = source.players if source else 1
    ahead = [stage for stage in schedule if stage.players >= views]
    check_memory(
        source.codec.cfg if source else recipe.codec,
        source.world.cfg if source else recipe.world,
        codec_stages,
        ahead,
        where,
        sharded=parallel == "fsdp",
        recompute=recompute,
    )
    codec = source.codec if source else Codec(recipe.codec).to(where)
    if part == "world" and not source:
        if not (out / "codec.safetensors").exists():
            raise MiraError(f"{out} has no codec. Train one first, or give a model to start from.")
        load_weights(codec, out / "codec.safetensors")
    if keeps_encoder and not source:
        take_shipped_encoder(codec)
    for name, plan in codec_stages.items():
        ranks.per_rank(plan.fit.batch, f"The {name}'s batch")
    for stage in ahead:
        stage.check_shares()
    with ranks.rank_zero_first():
        if not codec.raw:
            codec.extractor  # noqa: B018  A failed download stops the run before any data is made.
        data = generated(recipe.data, codec.cfg.size) if data is None else data
        dataset = data if isinstance(data, Dataset) else open_dataset(data)
    if not dataset.has_keys(known := (source.world.cfg if source else recipe.world).key_names):
        raise MiraError(f"The data has the keys {dataset.key_names}, and the model has {known}.")
    dataset, trained_on = _hold_out(dataset, recipe.held_out, out, source)
    if part != "codec":
        _check_data(dataset, codec.cfg.time_stride, ahead, recipe.guide)
        check_opening(dataset, codec.cfg.size)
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

    run = Run(
        out=out,
        data=dataset,
        dtype=dtype,
        compile=compile,
        parallel=parallel,
        recompute=recompute,
        monitor=monitor,
        block=block,
        loss=loss,
        sampler=sampler,
        conditioning=_sketching(recipe.guide) if recipe.guide else None,
    )
    histories = (
        {} if part == "world" or keeps_encoder else run.codec(codec, codec_stages, bool(source))
    )
    if part == "codec":
        return histories
    if schedule:
        world, more = run.world(codec, recipe.world, schedule, source.world if source else None)
        histories |= more
    guide = None
    if recipe.guide and guide_stages:
        started = source.guide if source else None
        guide = started or _new_guide(recipe.guide, codec, world if schedule else None)
        histories |= train_guide(guide, codec, recipe.guide, run, guide_stages, bool(started))
    if only:
        return histories
    opening = make_opening(codec, dataset, world.cfg.players, world.cfg.key_streams)
    model = Model(
        codec,
        world,
        recipe.sampling,
        opening,
        guide=guide,
        sampler=sampler,
        trained_on=trained_on,
        game=simulated_game(dataset),
    )
    ranks.on_rank_zero(save_run, model, recipe, out)
    return histories


def _chosen(
    recipe: Recipe, part: Part, only: Sequence[str]
) -> tuple[Sequence[WorldStage], list[str]]:
    """The world model's stages that a run goes through, and the names of the guide's."""
    world = () if part == "codec" else recipe.stages
    guide = [] if part == "codec" or not recipe.guide else recipe.guide.stages
    guide = [name for name in guide if part == "all" or name not in DRAWING_STAGES]
    if not only:
        return world, guide
    known = [*(stage.name for stage in world), *guide]
    if isinstance(only, str) or not {*only} <= {*known}:
        raise MiraError(f"`only` takes a list of stages, of {known}, and not {only!r}.")
    last = max((n + 1 for n, stage in enumerate(world) if stage.name in only), default=0)
    needed = {*only, *(earlier for name in only for earlier in NEEDS.get(name, ()))}
    return world[:last], [name for name in guide if name in needed]


def _load_start(path: str | Path, device: torch.device, block: type[Block] | None) -> Model:
    stock = read_config(path)[1].block is None
    model = load(path, device, block=None if stock else block, sampler=flow.integrate)
    return replace(model, world=with_block(model.world, block)) if stock and block else model


def _hold_out(
    data: Dataset, share: float, out: Path, start: Model | None
) -> tuple[Dataset, TrainingData | None]:
    """The matches to learn from, and what the model will remember of them.

    A game with a simulator needs none held out, since that makes new ones.
    """
    if simulated_game(data):
        return data, None
    if start and not start.game and not start.trained_on:
        return data, None  # it may have learned from any of them
    used = data if began_on(data, out) else for_training(data, share)
    if count := len(data) - len(used):
        news = f"Holding out the last {count} of {len(data)} matches for `miralib evaluate`."
        ranks.on_rank_zero(print, news)
    before = start.trained_on.learned if start and start.trained_on else ()
    return used, describe_training(data, used, before)


def _check_data(
    data: Dataset, stride: int, stages: list[WorldStage], guide: GuideRecipe | None
) -> None:
    """Refuse data that a later stage cannot learn from before anything is trained."""
    for stage in stages:
        latents = max(stage.latents, stage.critic.life if stage.critic else 0)
        check_length(data, stride, stage.name, latents, stage.skip_replays, stage.matches)
    if guide:
        for name, plan in (("reader", guide.reader), ("tracker", guide.tracker)):
            check_length(data, stride, name, plan.latents, skip_replays=True, matches=plan.matches)
        truth.check_replayable(data)


def _sketching(recipe: GuideRecipe) -> Conditioning:
    return Conditioning(
        states=truth.states,
        attach=partial(with_sketch, cfg=recipe.sketch),
        settings={"sketch": asdict(recipe.sketch)},
    )


def _new_guide(recipe: GuideRecipe, codec: Codec, world: WorldModel | None) -> Guide:
    """For that world model, or for the one that the recipe will make."""
    torch.manual_seed(recipe.dynamics.fit.seed)
    cfg, device = recipe.networks, codec.latent_std.device
    guide = make_guide(cfg, world) if world else Guide(cfg, codec.cfg, recipe.sketch.camera)
    return guide.to(device)
