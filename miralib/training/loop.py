"""The one training loop, for one process or many."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from miralib import ranks
from miralib.errors import MiraError
from miralib.training.checkpoint import History, State, restore, save
from miralib.training.graphs import Graphed, graphs_wanted
from miralib.training.optimiser import FitConfig, clip_gradients, optimisers
from miralib.training.parallel import Parallel, distributed, local

Report = Mapping[str, Tensor | float]  # a tensor is left on its device until the history needs it
Loss = Callable[[Any], tuple[Tensor, Report]]  # of the update with that number, or of its `feed`
SAVE_SECONDS = 60
QUICK_SAVE_SECONDS = 3  # a checkpoint that takes longer is written that much less often
READ_SECONDS = 1  # reading the losses makes the CPU wait for a GPU, so it is not done every step

Watcher = Callable[[str, History, int], None]  # a stage's name, its history, its length


class OutOfTime(Exception):
    """`fit` stopped at its deadline. The same call goes on from its checkpoint."""


@dataclass(frozen=True)
class Monitor:
    """When `fit` must stop, and whom it reports to. None of this changes what is learned."""

    deadline: float = math.inf  # by `time.monotonic`
    watch: Watcher | None = None  # called about once a second
    bar: bool = True  # show a progress bar
    stop: Callable[[], bool] | None = None  # asked after each step. True acts as the deadline does.

    def due(self, now: float) -> bool:
        return now >= self.deadline or bool(self.stop and self.stop())


UNWATCHED = Monitor()


def fit(
    model: nn.Module,
    loss: Loss,
    cfg: FitConfig,
    checkpoint: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    solvers: list[torch.optim.Optimizer] | None = None,
    parallel: Parallel = None,
    recompute: bool = False,
    split: Mapping[str, int] | None = None,
    monitor: Monitor = UNWATCHED,
    feed: Callable[[int], Any] | None = None,
    uniform: bool = False,
) -> History:
    """Train `model`, leave the moving average of its weights in it, and return each step's losses.

    It goes on from `checkpoint` if that exists, and refuses one that had other `settings`. Each
    update is seeded by its number, so a run that was stopped ends as one that was not.
    `solvers` replace the optimisers that `cfg` describes, and follow its schedule.

    With a `feed`, `loss` is given what that makes of the update's number. If it is `uniform`, it
    does the same with those tensors every time, and can be replayed: see `graphs`.

    Under torchrun, `loss` is that of this rank's share of the batch, and the mean over the ranks
    is minimised. `split` names the buffers that are shared out in the same way, each with its batch
    axis; they have no moving average. `recompute` is activation checkpointing.

    After the first step that ends past `monitor.deadline`, it saves and raises `OutOfTime`, unless
    that step was the last.
    """
    device, split = next(model.parameters()).device, split or {}
    solvers = solvers or optimisers(model, cfg, dtype)
    run = json.loads(json.dumps({"fit": asdict(cfg), **(settings or {})}))
    name = checkpoint.stem if checkpoint else "training"
    # The cache of bf16 weights would keep a whole copy of what FSDP has just let go.
    cast = torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, parallel != "fsdp")

    with distributed(model, loss, solvers, parallel, recompute) as (loss, weights):
        parameters = list(model.parameters())
        average = {
            key: x.detach().clone()
            for key, x in weights.items()
            if key not in split and x.is_floating_point()  # not a batch norm's counter
        }
        state, averaged = State(weights, average, solvers, split), [weights[k] for k in average]
        history = restore(checkpoint, run, state) if checkpoint and checkpoint.exists() else []
        done, unread = len(history), []
        if ranks.all_reduce_max(done) != [-x for x in ranks.all_reduce_max(-done)]:
            raise MiraError(f"All processes must see the same checkpoint, {checkpoint}.")

        def update(given: Any, share: Any) -> tuple[Report, Tensor]:
            """With this `share` of the learning rate. It gives the gradient's norm too."""
            _forget_gradients(parameters)
            with cast:
                value, report = loss(given)
            value.backward()
            norm = clip_gradients(parameters, cfg.clip_norm)
            for solver in solvers:
                for group in solver.param_groups:
                    group["lr"] = solver.defaults["lr"] * share
                solver.step()
            return report, norm

        graphed = uniform and graphs_wanted(device) and Graphed(update, solvers, device)
        next_read, next_save = 0.0, time.monotonic() + SAVE_SECONDS
        quiet = ranks.rank() > 0 or not monitor.bar
        with tqdm(desc=name, total=cfg.steps, initial=done, mininterval=1, disable=quiet) as bar:
            for step in range(done, cfg.steps):
                began = time.monotonic()
                _seed(cfg.seed, step, device)
                given, share = feed(step) if feed else step, cfg.schedule(step)
                if graphed:
                    report, norm = graphed(given, torch.full((), share, device=device))
                else:
                    report, norm = update(given, share)
                memory = min(cfg.ema, (1 + step) / (10 + step))  # soon forgets the random start
                _move(list(average.values()), averaged, 1 - memory)

                now, last = time.monotonic(), step + 1 == cfg.steps
                unread.append((report, norm, now - began))
                # Clocks differ, and the ranks must all do the same.
                reading, saving, late = ranks.all_reduce_max(
                    now > next_read, now > next_save or last, monitor.due(now)
                )
                if reading or saving or late:
                    _read(unread, history)
                    unread, next_read = [], time.monotonic() + READ_SECONDS
                    bar.set_postfix({k: v for k, v in history[-1].items() if k == "loss"}, False)
                    if monitor.watch:
                        monitor.watch(name, history, cfg.steps)
                bar.update()
                if saving or late:
                    if checkpoint:
                        save(checkpoint, run, history, state)
                    slowness = max(1, (time.monotonic() - now) / QUICK_SAVE_SECONDS)
                    next_save = time.monotonic() + SAVE_SECONDS * slowness
                if late:
                    break
        _forget_gradients(parameters)
        if len(history) == cfg.steps:
            with torch.no_grad():
                for key, tensor in average.items():
                    local(weights[key]).copy_(local(tensor))
    if len(history) < cfg.steps:
        raise OutOfTime(f"Out of time at step {len(history)} of {cfg.steps} in {name}.")
    return history


def _seed(seed: int, step: int, device: torch.device) -> None:
    """`torch.manual_seed` for this device alone: seeding every backend is far slower."""
    number = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)
    elif device.type != "cpu":
        torch.manual_seed(number)


def _forget_gradients(parameters: list[nn.Parameter]) -> None:
    for p in parameters:
        p.grad = None


@torch.no_grad()
def _move(average: list[Tensor], weights: list[Tensor], share: float) -> None:
    torch._foreach_lerp_([local(x) for x in average], [local(x) for x in weights], share)


@torch.no_grad()
def _read(steps: list[tuple[Report, Tensor, float]], history: History) -> None:
    """Add each step's report, gradient norm and seconds to `history`, as means over the ranks."""
    began, device = time.monotonic(), steps[0][1].device
    values = [x for report, norm, _ in steps for x in (norm, *report.values())]
    if ranks.world_size() > 1:
        values = [torch.as_tensor(x, device=device) for x in values]
    tensors = [x.to(device, torch.float32).reshape(()) for x in values if isinstance(x, Tensor)]
    fetched = iter(ranks.mean(torch.stack(tensors)).tolist())
    numbers = (next(fetched) if isinstance(x, Tensor) else x for x in values)
    for report, _, seconds in steps:
        if not math.isfinite(next(numbers)):
            raise MiraError(f"Training diverged at step {len(history)}. Try a lower learning_rate.")
        row = {name: next(numbers) for name in report}
        history.append(row | {"step": len(history) + 1, "seconds": seconds})
    history[-1]["seconds"] += time.monotonic() - began  # the work that a GPU still had queued
