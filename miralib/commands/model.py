"""Commands that train, run and measure a model."""

import json as json_module
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from miralib.errors import MiraError
from miralib.files import home
from miralib.game import TABLE, GameName, check_learned


def train(
    part: Positional[Literal["all", "codec", "world"]] = "all",
    scale: Literal["smoke", "cpu", "gpu", "paper", "shipped"] = "cpu",
    recipe: Path | None = None,
    data: Path | None = None,
    out: Path | None = None,
    start: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    compile: bool = False,
    parallel: Literal["ddp", "fsdp"] | None = None,
    recompute: bool = False,
    render: bool = False,
    minutes: float | None = None,
    shards: int | None = None,
    tensorboard: bool = False,
    game: GameName | None = None,
    only: tuple[str, ...] = (),
) -> None:
    """Train the codec, the world model or both. Run it again to resume.

    Args:
        part: What to train.
        scale: Which recipe to follow.
        recipe: A JSON file of settings that replace the scale's.
        data: A dataset's folder or Hugging Face name. Without one, matches are generated.
        out: The folder for checkpoints and the model. The default is runs/SCALE in MIRALIB_HOME,
            or runs/table-SCALE.
        start: A model to go on from, in place of new weights.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto is bf16 where the hardware has it.
        compile: Use torch.compile, which pays on a GPU and needs a C++ compiler.
        parallel: Under torchrun: ddp, the default, or fsdp, which shares out the weights too.
        recompute: Activation checkpointing, which saves memory and costs a second forward pass.
        render: Render the recipe's matches straight into training, with no video files.
        minutes: Save and stop after this long, with exit status 75 if there is more to do.
        shards: Learn from only so many of the dataset's first shards.
        tensorboard: Write the losses for TensorBoard too, into the folder tensorboard in OUT.
        game: Whose recipes. The default is the game of --data or --start, or else the arena.
        only: Train these stages and those that they need, and write no model.
    """
    from miralib import ranks
    from miralib.config import changed
    from miralib.data import open_dataset
    from miralib.loading import read_config
    from miralib.recipes import load_recipe, train
    from miralib.training.board import logged
    from miralib.training.loop import Monitor, OutOfTime

    if shards is not None and data is None:
        raise MiraError("--shards needs --data.")
    if render and data:
        raise MiraError("--render needs a recipe that generates matches, and no --data.")
    dataset = None if data is None else open_dataset(data, shards)
    if start and not dataset:
        learned = read_config(start)[1].game
        check_learned(learned, game, f"The model in {start}")
        game = learned
    settings = load_recipe(scale, recipe, dataset, game=game)
    if out is None:
        source = dataset or settings.data
        out = home() / "runs" / (f"{TABLE}-{scale}" if source and source.game == TABLE else scale)
    if render:
        if not settings.data:
            raise MiraError("--render needs a recipe that generates matches.")
        settings = changed(settings, {"data": {"render": True}})
    try:
        with logged(out.expanduser() / "tensorboard") if tensorboard else nullcontext() as watch:
            train(
                settings,
                out,
                part,
                dataset,
                start,
                device=device,
                precision=precision,
                compile=compile,
                parallel=parallel,
                recompute=recompute,
                minutes=minutes,
                only=only,
                monitor=Monitor(watch=watch),
            )
    except OutOfTime as stop:
        ranks.on_rank_zero(print, f"{stop} Run the same command again to go on.")
        sys.exit(75)  # EX_TEMPFAIL
    made = "stages are" if only else "codec is" if part == "codec" else "model is"
    ranks.on_rank_zero(print, f"The {made} in {out}")


def rollout(
    out: Positional[Path],
    seconds: float = 10,
    model: Path | None = None,
    seed: int = 0,
    video: Path | None = None,
    zoom: int = 4,
    device: str = "auto",
    guide: bool = True,
    game: GameName | None = None,
) -> None:
    """Let the model play all four seats, and write the video.

    Args:
        out: A new .mp4 or .gif file.
        seconds: Its length.
        model: A model's folder. The default is the shipped model.
        seed: Of the sampling noise.
        video: Start from the first second of this video, not from the bundled opening.
        zoom: Each pixel is written as a square this wide.
        device: auto, cpu, cuda, cuda:N or mps.
        guide: Without the model's guide, the transformer works alone, as in the paper.
        game: Whose shipped model. The default is the arena's.
    """
    from miralib.loading import load
    from miralib.play.rollout import rollout

    loaded = load(model, device, guide=guide, game=game)
    print("Wrote", rollout(out, seconds, loaded, seed, video, zoom))


def evaluate(
    model: Positional[Path | None] = None,
    clips: int | None = None,
    rollouts: int | None = None,
    seconds: float | None = None,
    seed: int = 1000,
    device: str = "auto",
    json: bool = False,
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    full: bool = False,
    matches: int | None = None,
    only: tuple[str, ...] = (),
    networks: tuple[str, ...] = (),
    perceptual: tuple[str, ...] = (),
    guide: bool = True,
    data: Path | None = None,
    game: GameName | None = None,
) -> None:
    """Print a model's report card, from matches that it has not learned from.

    The defaults and sections below are the arena's. The table's card has 16 matches and 2 rollouts
    of 30 s, or 48 and 4 of 300 s with --full. Its sections are prediction, keys, goals, idle and
    self-play.

    Args:
        model: A model's folder. The default is the shipped model.
        clips: How many short clips, each from a match of its own: 16, or 64 with --full.
        rollouts: How many long rollouts: 3, or 8 with --full.
        seconds: The length of each long rollout: 10, or 300 with --full.
        seed: Of the first match.
        device: auto, cpu, cuda, cuda:N or mps.
        json: Print JSON, not tables.
        precision: Of the rollouts. auto is bf16 where the hardware has it.
        full: The whole card, which takes about an hour on two cores and not a few minutes.
        matches: How many for the instruments: 10, or 48 with --full, or --clips if that is less.
        only: Sections to run, of basics, reconstruction, distances, drift, keys, objects,
            steering, hits, driving and state.
        networks: For Fréchet distances, of dinov2-small, dinov2-base, dinov3-base, resnet50,
            inception, resnet50-motion, i3d and vjepa2.
        perceptual: Distances for the codec, of lpips, resnet18 and the three DINOs.
        guide: Without the model's guide, the transformer works alone, as in the paper.
        data: For a model of another game: a dataset to score it on. The default is the matches
            that its training held out.
        game: Whose shipped model. The default is the arena's.
    """
    from miralib.loading import load
    from miralib.metrics.card import report_card
    from miralib.metrics.report import table
    from miralib.store import FORMAT_VERSION

    result = report_card(
        load(model, device, precision, guide=guide, game=game),
        full,
        clips=clips,
        matches=matches,
        rollouts=rollouts,
        seconds=seconds,
        seed=seed,
        networks=networks,
        perceptual=perceptual,
        only=only,
        data=data,
    )
    versioned = {"format_version": FORMAT_VERSION, **result}
    print(json_module.dumps(versioned, indent=1) if json else table(result))


def bench(
    model: Positional[Path | None] = None,
    scale: Literal["smoke", "cpu", "gpu", "paper", "shipped"] = "shipped",
    steps: int = 200,
    training: bool = True,
    growth: bool = True,
    compile: bool | None = None,
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    json: bool = False,
    game: GameName | None = None,
) -> None:
    """Time streaming and training, beside the authors' code if that is installed.

    Args:
        model: A model's folder. Without one, the scale's model is used.
        scale: Whose shapes and batches to time. All but the shipped model have random weights.
        steps: How many streamed steps are timed. The other parts take a share of this.
        training: Time updates of the world model too.
        growth: Show how a step's cost grows with players, window, resolution and batch.
        compile: Also time torch.compile. The default is to, on a GPU or beside the authors' code.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto is bf16 where the hardware has it.
        json: Print JSON, not tables.
        game: Whose shipped model and scales. The default is MODEL's, or else the arena.
    """
    from miralib.bench.report import tables
    from miralib.bench.run import bench

    result = bench(model, scale, steps, training, growth, compile, device, precision, game)
    print(json_module.dumps(result, indent=1) if json else tables(result))
