"""The whole benchmark. docs/figures.md says what each figure means."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from miralib import limits
from miralib.bench import authors, machine, streaming
from miralib.bench.subjects import random_model, running, shape
from miralib.bench.training import time_small_training, time_training
from miralib.config import changed
from miralib.data.checks import whole
from miralib.device import choose, describe
from miralib.errors import MiraError
from miralib.game import ARENA
from miralib.guide.sketch import with_sketch
from miralib.loading import load, shipped
from miralib.model import Model, choose_runtime
from miralib.store import FORMAT_VERSION
from miralib.training import load_recipe

STREAM_BYTES, TRAINING_BYTES = 8, 28  # for each parameter, at the least
MAX_STEPS = 100_000


def bench(
    path: Path | None = None,
    scale: str = "shipped",
    steps: int = 200,
    training: bool = True,
    growth: bool = True,
    compile: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    game: str | None = None,
) -> dict[str, Any]:
    """Time the model in `path`, or else that of `scale`. `miralib bench` explains the rest."""
    steps, where = whole("steps", steps, 1, MAX_STEPS), choose(device)
    runtime = choose_runtime(where, precision)
    compile = (where.type == "cuda" or authors.installed()) if compile is None else compile
    folder = shipped(game or ARENA) if path is None and scale == "shipped" else path
    torch.manual_seed(0)
    if folder is None:
        recipe = load_recipe(scale, game=game or ARENA)
        configs = recipe.codec, recipe.world, recipe.sampling, runtime
        if lack := _lack(random_model(*configs, torch.device("meta")), STREAM_BYTES, where):
            raise MiraError(f"The {scale} scale is too large for this device: {lack}.")
        model = random_model(*configs, where)
    else:
        model = load(folder, where, runtime.precision, game=game)
        recipe = load_recipe(scale, game=model.game or ARENA)

    began = time.perf_counter()
    stream = streaming.Steps(model)
    stream.timed()
    warm_up = {"warm_up": round(time.perf_counter() - began, 2)}
    ms = streaming.step_times(stream, steps)
    memory = {"stream": machine.peak_memory(where)}
    peak = machine.matmul_peak(where, runtime.dtype)
    used = stream.streams.runtime
    del stream
    if folder is not None:
        warm_up |= streaming.first_frame(folder, where, runtime.precision)
    result = {
        "format_version": FORMAT_VERSION,
        "weights": "random" if folder is None else "trained",
        "machine": describe(where, runtime.precision)
        | {"kernels": used.kernels, "compiled": used.compile},
        "shape": shape(model),
        "ms": ms,
        "fps": round(1e3 * model.codec.cfg.time_stride / ms["mean"], 1),
        "seconds": warm_up,
        "peak_memory": memory,
        "share_of_peak": round(streaming.step_flops(model) / (ms["step"] / 1e3) / peak, 3),
        "matmul_peak_gflops": round(peak / 1e9, 1),
        "world_ms": streaming.race(_rivals(model, compile), where, -(-steps // 4)),
        "growth": list(streaming.growth(model, -(-steps // 25))) if growth else [],
        "training": None,
        "small_training": None,
    }
    if training and (lack := _lack(model, TRAINING_BYTES, where)):
        result["not_timed"] = f"Training: {lack}."
    elif training:
        stage = [s for s in recipe.stages if not s.critic][-1]
        stage = changed(stage, {"players": model.players, "objective": {"distil": 0, "guided": 0}})
        if where.type == "cpu":  # the shipped recipes' batches are a GPU's
            stage = changed(stage, {"fit": {"batch": min(stage.fit.batch, 10)}})
        torch.compiler.reset()
        plain = replace(model, world=with_sketch(model.world, None), guide=None)
        result["training"] = time_training(plain, stage, -(-steps // 100), compile, peak)
        result["small_training"] = time_small_training(runtime, where, -(-steps // 100))
        memory["all"] = machine.peak_memory(where)
    return result


def _rivals(model: Model, compile: bool) -> dict[str, streaming.Work]:
    """Each draws one latent, with the same sampling steps and context noise."""
    rivals: dict[str, streaming.Work] = {"ours": streaming.Steps(model).world}
    # Any hook stops the replay, as a reader's own block or sampler does.
    rivals["ours with a hook"] = partial(_hooked, model, streaming.Steps(model).world)
    if compile and model.codec.latent_std.is_cuda:
        rivals["ours, compiled"] = streaming.Steps(running(model, compile=True)).world
    if not authors.installed():
        plain = running(model, kernels="reference", precision="fp32")
        return rivals | {"our reference path": streaming.Steps(plain).world}
    rivals["ours at their shape"] = streaming.Steps(authors.matched(model)).world
    for name, dtype in authors.precisions(model).items():
        rivals[f"authors' {name}"] = authors.stream(model, dtype, False)
        if compile:
            rivals[f"authors' {name}, compiled"] = authors.stream(model, dtype, True)
    return rivals


def _hooked(model: Model, work: streaming.Work) -> None:
    with model.world.register_forward_hook(lambda *_: None):
        work()


def _lack(model: Model, each: int, device: torch.device) -> str:
    """Why the world model can't fit `device` at `each` bytes a parameter, if it can't."""
    need, have = each * sum(p.numel() for p in model.world.parameters()), limits.memory(device)
    return f"it needs {need / 1e9:.0f} GB, and there are {have / 1e9:.0f}" if need > have else ""
