"""Time updates of the world model: the loss, its gradient, the optimiser and the moving average."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from miralib.bench import authors
from miralib.bench.machine import matmul_peak, seconds
from miralib.bench.subjects import random_model
from miralib.config import changed
from miralib.device import at_most_threads
from miralib.kernels import ops
from miralib.layers.stack import compile_each
from miralib.model import Model
from miralib.recipes import load_recipe
from miralib.store import write_tensors
from miralib.stream import Runtime
from miralib.training.latents import Latents
from miralib.training.loop import History, fit
from miralib.training.world import WorldStage, train_world

Trainer = Callable[[int], History]  # makes that many updates
TURN = 3  # updates that are timed in a row
# Changes to the cpu recipe, which has a width of 128 and 4 layers: 16 clips of one view, with Muon.
SMALL: dict[str, Any] = {
    "codec": {"size": (48, 80), "extractor_size": (42, 70)},
    "world": {"players": 1},
    "stage": {"latents": 4, "fit": {"batch": 16, "muon": True}},
}


def _latents(model: Model, length: int, folder: Path) -> list[Path]:
    """A cache of one random match."""
    codec, shape = model.codec.cfg, (length, model.players)
    tensors = {
        "z": torch.randn(*shape, *codec.grid, codec.channels).half(),
        "keys": torch.rand(*shape, codec.time_stride, len(model.key_names)) < 0.3,
        "ball": torch.rand(*shape, *codec.grid) < 0.05,
        "replay": torch.zeros(length, dtype=torch.bool),
    }
    write_tensors(path := folder / "000000-000000.safetensors", tensors)
    return [path]


def _ours(model: Model, stage: WorldStage, files: list[Path], compile: bool) -> Trainer:
    world = deepcopy(model.world)
    if compile:
        compile_each(world.stack.blocks)

    def train(steps: int) -> History:
        short = replace(stage, fit=replace(stage.fit, steps=steps))
        return train_world(world, files, short, dtype=model.runtime.dtype)

    return train


def _theirs(model: Model, stage: WorldStage, dtype: torch.dtype, compile: bool) -> Trainer:
    net = authors.transformer(model)
    if compile:
        net.compile()
    loss = authors.loss(net, model, stage.fit.batch, stage.latents)
    return lambda steps: fit(net, loss, replace(stage.fit, steps=steps), dtype=dtype)


def _flops(train: Trainer) -> int:
    """In the matrix products of one update, the optimiser's included."""
    # The counter sees no other kernels, and cannot count fused attention with grouped queries.
    counter = FlopCounterMode(display=False)
    with ops.using("torch"), sdpa_kernel(SDPBackend.MATH), counter:
        train(1)
    return counter.get_total_flops()


def time_small_training(runtime: Runtime, device: torch.device, turns: int) -> dict[str, Any]:
    """An update of the model that ablations train, on one thread. See `SMALL`."""
    recipe = load_recipe("cpu")
    stage = changed(recipe.stages[0], SMALL["stage"])
    codec, world = changed(recipe.codec, SMALL["codec"]), changed(recipe.world, SMALL["world"])
    model = random_model(codec, world, recipe.sampling, runtime, device)
    with TemporaryDirectory() as folder, at_most_threads(1):
        files = _latents(model, stage.latents + 100, Path(folder))
        train = _ours(model, stage, files, False)
        rows = [row for _ in range(turns) for row in train(1 + 3 * TURN)[1:]]
        update = float(np.median([row["seconds"] for row in rows]))
        flops, peak = _flops(train), matmul_peak(device, runtime.dtype)
    return {
        "tokens_per_update": stage.fit.batch * stage.latents * codec.grid[0] * codec.grid[1],
        "ms": round(1e3 * update, 1),
        "share_of_peak": round(flops / update / peak, 3),
        "matmul_peak_gflops": round(peak / 1e9, 1),
    }


def time_training(
    model: Model, stage: WorldStage, turns: int, compile: bool, peak: float
) -> dict[str, Any]:
    """Tokens a second in `stage`. The authors' code has AdamW, and so do its two rivals."""
    device, (rows, columns) = model.codec.latent_std.device, model.codec.cfg.grid
    tokens = stage.fit.batch * stage.latents * model.players * rows * columns
    modes = {"": False} | ({", compiled": True} if compile else {})
    with TemporaryDirectory() as folder:
        files = _latents(model, stage.latents + 100, Path(folder))
        trainers = {"ours": _ours(model, stage, files, False)}
        if compile and device.type != "cpu":  # a CPU has its own kernels
            trainers["ours, compiled"] = _ours(model, stage, files, True)
        if authors.installed():
            adam = changed(stage, {"fit": {"muon": False}})
            trainers["ours with AdamW"] = _ours(model, adam, files, False)
            trainers["ours at their shape"] = _ours(authors.matched(model), adam, files, False)
            for name, mode in modes.items():
                for precision, dtype in authors.precisions(model).items():
                    trainers[f"authors' {precision}{name}"] = _theirs(model, adam, dtype, mode)

        flops = _flops(trainers["ours"])
        times: dict[str, list[float]] = defaultdict(list)
        for _ in range(turns):
            for name, train in trainers.items():  # the first update makes the optimiser's state
                times[name] += [row["seconds"] for row in train(1 + TURN)[1:]]
        latents = Latents(files, stage.players, stage.latents, stage.skip_replays)
        load = partial(latents.sample, stage.fit.batch, device)
        loading = np.median([seconds(load, device) for _ in range(9)])

    update = {name: float(np.median(found)) for name, found in times.items()}
    ours = [name for name in update if name.split(",")[0] == "ours"]
    return {
        "tokens_per_update": tokens,
        "tokens_per_second": {name: round(tokens / time) for name, time in update.items()},
        "share_of_peak": {n: round(flops / update[n] / peak, 3) for n in ours},
        "share_loading": round(float(loading) / min(update[name] for name in ours), 4),
    }
