"""Time a stream: its step, its start, its rivals, and how its cost grows."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from miralib.bench.machine import seconds
from miralib.bench.subjects import random_model, reshaped
from miralib.data.video import tile
from miralib.model import Model
from miralib.play.wire import encode
from miralib.stream import Runtime, engine
from miralib.stream.changes import weights_of
from miralib.stream.recording import record

Work = Callable[[], object]
FIRST_FRAME = """
import sys, time
began = time.perf_counter()
import miralib
model = miralib.load(*sys.argv[1:])
model.start().step([[False] * len(model.key_names)] * model.players)
print(time.perf_counter() - began)
"""


class Steps:
    """The three parts of a step, for `batch` streams of a model."""

    def __init__(self, model: Model, batch: int = 1) -> None:
        z, keys = (x.expand(batch, *x.shape) for x in (model.opening.z, model.opening.keys))
        self.streams = model.streams(z, keys, range(batch))
        self.keys, self.absent = keys[:, -1], torch.zeros(keys[:, -1].shape[:2], dtype=torch.bool)
        self.device = model.codec.latent_std.device

    def world(self) -> None:
        self.z = self.streams.draw(self.keys, self.absent)

    def decode(self) -> None:
        self.streams.show(self.z)

    def jpeg(self) -> None:
        for match in self.streams.frames:
            for views in match.swapaxes(0, 1):
                encode(tile(views))

    def timed(self) -> list[float]:
        """The milliseconds of each part."""
        return [1e3 * seconds(part, self.device) for part in (self.world, self.decode, self.jpeg)]


def step_times(steps: Steps, count: int) -> dict[str, float]:
    """Medians over `count` steps, with the mean and the 99th percentile of the whole step."""
    parts = np.array([steps.timed() for _ in range(count)])
    whole = parts.sum(1)
    found = dict(zip(("world", "decode", "jpeg"), np.median(parts, 0), strict=True))
    found |= {"step": np.median(whole), "mean": whole.mean(), "p99": np.percentile(whole, 99)}
    return {name: round(float(ms), 2) for name, ms in found.items()}


def race(rivals: Mapping[str, Work], device: torch.device, count: int) -> dict[str, float]:
    """Median milliseconds. They take short turns, so that a busy spell slows all of them alike."""
    times: dict[str, list[float]] = defaultdict(list)
    for work in rivals.values():
        work(), work()  # the first fills a cache, and each may compile
    for _ in range(-(-count // 2)):
        for name, work in rivals.items():
            work()  # brings its weights back into the processor's cache
            times[name] += [seconds(work, device) for _ in range(2)]
    return {name: round(1e3 * float(np.median(found)), 2) for name, found in times.items()}


def step_flops(model: Model) -> int:
    """The arithmetic in the matrix products of one replayed step."""
    meta, runtime = torch.device("meta"), Runtime(kernels="torch")
    ghost = random_model(model.codec.cfg, model.world.cfg, model.sampling, runtime, meta)
    z, keys = ghost.opening.z[None, :1].to(meta), ghost.opening.keys[None, :1].to(meta)
    world, codec, position = ghost.world, ghost.codec, torch.tensor(0, device=meta)
    rings = [world.stack.new_cache(1).rings, z.new_zeros(0)]
    if not codec.raw:
        rings[1] = codec.stack.new_cache(model.players).rings
    extra = z.new_zeros(1, 1, 1, 1, 1, 1)
    inputs = [x.clone() for x in (z, z, z, *2 * (keys, keys[..., 0, 0], z, z, extra))]

    def step(*_: torch.Tensor) -> torch.Tensor:
        drawn = engine.draw(
            world, rings[0], position, *inputs, sampling=model.sampling, sampler=None
        )
        return engine.decode(codec, rings[1], position, drawn)

    program = record(step, [*rings, position, *inputs], weights_of(world) + weights_of(codec))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        program.run()
    return counter.get_total_flops()


def first_frame(folder: Path, device: torch.device, precision: str) -> dict[str, float]:
    """Seconds from `import miralib` to a frame in a new process: with empty caches, and again."""
    command = [sys.executable, "-c", FIRST_FRAME, str(folder), str(device), precision]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        return {
            name: round(float(subprocess.check_output(command, env=env)), 2)
            for name in ("first_frame_ever", "first_frame")
        }


def growth(model: Model, count: int) -> Iterator[dict[str, Any]]:
    """A step's cost as one thing at a time is changed, in multiples of the cost of `model`'s."""
    model = replace(model, guide=None)  # the random models have none
    cfg, window, usual = model.codec.cfg, model.world.cfg.stack.window, Steps(model)

    def row(what: str, value: object, other: Model, batch: int = 1) -> dict[str, Any]:
        pair = Steps(other, batch), usual
        turns = np.array([[steps.timed() for steps in pair] for _ in range(1 + count)])[1:]
        turns[..., 2] = turns.sum(2)  # the whole step, in place of the JPEGs
        world, decode, step = np.median(turns[:, 0] / turns[:, 1], 0).round(2).tolist()
        return {"what": what, "value": value, "world": world, "decode": decode, "step": step}

    for players in (1, 2, 4):
        order = [[(view + n) % players for n in range(players)] for view in range(players)]
        changes = {"players": players, "key_order": model.world.cfg.key_order and order}
        yield row("players", players, reshaped(model, changes))
    for size in (2 * window, 4 * window):
        yield row("window", size, reshaped(model, {"stack": {"window": size}}))
    sizes = {name: [2 * side for side in getattr(cfg, name)] for name in ("size", "extractor_size")}
    yield row("resolution", "x".join(map(str, sizes["size"])), reshaped(model, codec=sizes))
    for batch in (2, 4, 8):
        yield row("batch", batch, model, batch)
