"""The one training loop, with its checkpoints."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from miralib.device import autocast
from miralib.errors import MiraError
from miralib.store import read_tensors, write_tensors
from miralib.training.optimiser import FitConfig, optimisers

Loss = Callable[[int], tuple[Tensor, dict[str, float]]]  # of the update with that number
History = list[dict[str, float]]
SAVE_SECONDS = 60


def fit(
    model: nn.Module,
    loss: Loss,
    cfg: FitConfig,
    checkpoint: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    solvers: list[torch.optim.Optimizer] | None = None,
) -> History:
    """Train `model`, leave the moving average of its weights in it, and return each step's losses.

    It goes on from `checkpoint` if that exists, and refuses one that had other `settings`. Each
    update is seeded by its number, so a run that was stopped ends as one that was not.
    `solvers` replace the optimisers that `cfg` describes, and follow its schedule.
    """
    device = next(model.parameters()).device
    weights = model.state_dict()
    average = {name: tensor.clone() for name, tensor in weights.items()}
    solvers = solvers or optimisers(model, cfg, dtype)
    run = json.loads(json.dumps({"fit": asdict(cfg), **(settings or {})}))
    history: History = []
    if checkpoint and checkpoint.exists():
        history = _restore(checkpoint, run, weights, average, solvers)

    name, saved = checkpoint.stem if checkpoint else "training", time.monotonic()
    with tqdm(desc=name, total=cfg.steps, initial=len(history), mininterval=1) as bar:
        for step in range(len(history), cfg.steps):
            began = time.monotonic()
            torch.manual_seed(int(np.random.SeedSequence([cfg.seed, step]).generate_state(1)[0]))
            with autocast(device, dtype):
                value, report = loss(step)
            model.zero_grad()
            value.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.clip_norm).item()
            if not math.isfinite(norm):
                raise MiraError(f"Training diverged at step {step}. Try a lower learning_rate.")
            for solver in solvers:
                for group in solver.param_groups:
                    group["lr"] = solver.defaults["lr"] * cfg.schedule(step)
                solver.step()
            memory = min(cfg.ema, (1 + step) / (10 + step))  # soon forgets the random start
            for key, tensor in weights.items():
                average[key].lerp_(tensor, 1 - memory)

            history.append(report | {"step": step + 1, "seconds": time.monotonic() - began})
            bar.set_postfix({k: v for k, v in report.items() if k == "loss"}, refresh=False)
            bar.update()
            if checkpoint and (step + 1 == cfg.steps or time.monotonic() - saved > SAVE_SECONDS):
                _save(checkpoint, run, history, weights, average, solvers)
                saved = time.monotonic()
    model.zero_grad()
    model.load_state_dict(average)
    return history


def _save(
    path: Path,
    run: dict[str, Any],
    history: History,
    weights: dict[str, Tensor],
    average: dict[str, Tensor],
    solvers: list[torch.optim.Optimizer],
) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in weights.items()}
    tensors |= {f"average/{name}": tensor for name, tensor in average.items()}
    for number, solver in enumerate(solvers):
        for index, state in solver.state_dict()["state"].items():
            tensors |= {f"solver{number}/{index}/{key}": value for key, value in state.items()}
    # As a tensor, because the header's size is limited.
    tensors["history"] = torch.frombuffer(
        bytearray(json.dumps(history).encode()), dtype=torch.uint8
    )
    write_tensors(path, tensors, run)


def _restore(
    path: Path,
    run: dict[str, Any],
    weights: dict[str, Tensor],
    average: dict[str, Tensor],
    solvers: list[torch.optim.Optimizer],
) -> History:
    tensors, found = read_tensors(path)
    if differences := _differences(found, run):
        raise MiraError(
            f"{path} was trained with other settings ({'; '.join(differences)}). "
            "Train into another folder, or delete that file to start its stage again."
        )
    for name in weights:
        weights[name].copy_(tensors[f"weights/{name}"])
        average[name].copy_(tensors[f"average/{name}"])
    for number, solver in enumerate(solvers):
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith(f"solver{number}/"):
                _, index, key = name.split("/")
                state.setdefault(int(index), {})[key] = tensor
        solver.load_state_dict(solver.state_dict() | {"state": state})
    return json.loads(tensors["history"].numpy().tobytes())


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Settings that only `new` has were added to miralib later, and do not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [d for key in old for d in _differences(old[key], new.get(key), f"{name}.{key}")]
    return [] if old == new else [f"{name[1:]} was {old}, and is now {new}"]
