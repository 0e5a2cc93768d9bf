"""Estimate what each stage of the `gpu` recipe costs on an H100, with no GPU.

It runs real updates on the CPU at two small batch sizes, counts their operators, FLOPs and bytes,
and extends the counts in a line to the recipe's batch. The rates below are assumptions.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from miralib.arena import FPS, TEAMS
from miralib.codec import Codec
from miralib.data.rendered import Rendered
from miralib.guide import Guide, truth
from miralib.guide.played import played
from miralib.guide.sketch import with_sketch
from miralib.guide.training.stages import GUIDE_STAGES, fit_part
from miralib.kernels import ops
from miralib.markdown import markdown_table, table_row
from miralib.training import Recipe, load_recipe
from miralib.training.clips import RENDERED_USES
from miralib.training.codec import train_codec
from miralib.training.latents import cache_latents
from miralib.training.world import WorldStage, train_world
from miralib.world import WorldModel

LAUNCH = 12e-6  # seconds of the host for each operator, with its share of Python and autograd
FLOPS, BYTES = 300e12, 2e12  # a second, for small bf16 products and for strided memory traffic
VIEWS = 12_000  # rendered and encoded a second, with 16 cores
DIVISORS = (16, 8)  # of the recipe's batch and rollouts


class Traffic(TorchDispatchMode):
    """Counts the operators that are not views, their FLOPs, and the bytes that they touch."""

    operators = flops = bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.operators += 1
            if formula := flop_registry.get(func.overloadpacket):
                self.flops += formula(*args, **kwargs or {}, out_val=result)
            for x in tree_leaves((args, result)):
                if isinstance(x, torch.Tensor):  # a broadcast is read once
                    self.bytes += min(x.nbytes, x.untyped_storage().nbytes())
        return result


def update_cost(train: Callable[[int, int], object]) -> np.ndarray:
    """Operators, FLOPs and bytes of one update. `train` takes a number of steps and a divisor."""

    def count(steps: int, divisor: int) -> np.ndarray:
        with Traffic() as traffic:
            train(steps, divisor)
        return np.array([traffic.operators, traffic.flops, traffic.bytes], float)

    small, large = (count(2, divisor) - count(1, divisor) for divisor in DIVISORS)
    a, b = (1 / divisor for divisor in DIVISORS)
    cost = small + (large - small) * (1 - a) / (b - a)
    cost[0] = large[0]
    return cost


def codec_steps(recipe: Recipe, data: Rendered, steps: int, divisor: int) -> None:
    stage = recipe.codec_stage
    fit = replace(stage.fit, steps=steps, batch=stage.fit.batch // divisor)
    train_codec(Codec(recipe.codec), data, replace(stage, fit=fit))


def world_steps(
    recipe: Recipe, stage: WorldStage, files: list[Path], steps: int, divisor: int
) -> None:
    fit = replace(stage.fit, steps=steps, batch=stage.fit.batch // divisor)
    critic = stage.critic and replace(stage.critic, rollouts=stage.critic.rollouts // divisor)
    model = WorldModel(replace(recipe.world, players=stage.players), recipe.codec)
    if recipe.guide and stage.objective.guided:
        model = with_sketch(model, recipe.guide.sketch)
    train_world(model, files, replace(stage, fit=fit, critic=critic))


def guide_steps(recipe: Recipe, name: str, files: list[Path], steps: int, divisor: int) -> None:
    assert recipe.guide
    guide = Guide(recipe.guide.networks, recipe.codec, recipe.guide.sketch.camera)
    stage = getattr(recipe.guide, name)
    stage = replace(stage, fit=replace(stage.fit, steps=steps, batch=stage.fit.batch // divisor))
    fit_part(guide, name, stage, lambda: played(1, 20, 0), lambda _: files)


def main() -> None:
    ops.FEWEST = sys.maxsize  # a GPU runs the plain blocks, not the CPU's kernels
    recipe = load_recipe("gpu")
    assert recipe.data
    data, codec = Rendered(1, 20), recipe.codec_stage
    files = cache_latents(Codec(recipe.codec), data, states=truth.states)
    seen = codec.fit.steps * codec.fit.batch * codec.latents * recipe.codec.time_stride
    rows = [("codec", codec.fit, seen / RENDERED_USES, partial(codec_steps, recipe, data))]
    for stage in recipe.stages:
        views = (stage.matches or recipe.data.matches) * recipe.data.seconds * FPS * len(TEAMS)
        rows.append((stage.name, stage.fit, views, partial(world_steps, recipe, stage, files)))
    for name in GUIDE_STAGES:
        rows.append(
            (name, getattr(recipe.guide, name).fit, 0, partial(guide_steps, recipe, name, files))
        )
    costs = "Operators", "GFLOP", "GB", "Host (ms)", "GPU (ms)", "Training (s)", "Rendering (s)"
    print(markdown_table(["Stage", "Updates", "Batch", *costs]))
    for name, fit, views, train in rows:
        operators, flops, traffic = update_cost(train)
        host, gpu = operators * LAUNCH, flops / FLOPS + traffic / BYTES
        cells = fit.steps, fit.batch, operators, flops / 1e9, traffic / 1e9, 1e3 * host, 1e3 * gpu
        seconds = fit.steps * max(host, gpu), views / VIEWS
        print(table_row([f"`{name}`", *(f"{x:,.0f}" for x in (*cells, *seconds))]), flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.environ["MIRALIB_HOME"] = scratch
        main()
