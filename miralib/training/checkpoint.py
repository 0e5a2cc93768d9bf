"""A stage's checkpoint: safetensors files that any number of processes can write or read.

`STAGE.safetensors` holds all that is the same on every rank, and for one process that is all.
What is split between ranks goes into one file for each, in the folder `STAGE.shards`. The main
file names those files and is written last, so a checkpoint is replaced whole or not at all.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from miralib import ranks
from miralib.errors import MiraError
from miralib.formats import CHECKPOINT
from miralib.store import TensorFile, write_tensors
from miralib.training.identity import as_in_version_1
from miralib.training.parallel import is_sharded, local

History = list[dict[str, float]]


@dataclass
class State:
    """All that training changes."""

    weights: dict[str, Tensor]
    average: dict[str, Tensor]
    solvers: list[torch.optim.Optimizer]
    split: Mapping[str, int]  # buffers of which each rank has a share, and the axis that is shared

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": tensor for name, tensor in self.weights.items()}
        tensors |= {f"average/{name}": tensor for name, tensor in self.average.items()}
        for number, solver in enumerate(self.solvers):
            for index, state in solver.state_dict()["state"].items():
                tensors |= {f"solver{number}/{index}/{key}": value for key, value in state.items()}
        return tensors

    def axis(self, name: str, tensor: Tensor) -> int | None:
        """The axis along which one of `tensors` is split between the ranks, if it is."""
        return 0 if is_sharded(tensor) else self.split.get(name.removeprefix("weights/"))


@torch.no_grad()
def save(path: Path, run: dict[str, Any], history: History, state: State) -> None:
    """Every rank must call this. `run` is the settings that a later run has to match."""
    tensors, folder = state.tensors(), path.with_suffix(".shards")
    axes = {n: a for n, t in tensors.items() if (a := state.axis(n, t)) is not None}
    tensors = {name: local(tensor) for name, tensor in tensors.items()}
    files = []
    if axes and ranks.world_size() > 1:
        files = [
            f"{len(history)}-{r}-of-{ranks.world_size()}.safetensors"
            for r in range(ranks.world_size())
        ]
        write_tensors(folder / files[ranks.rank()], {name: tensors.pop(name) for name in axes})
        tensors["shards"] = _as_tensor({"files": files, "axes": axes})
        ranks.barrier()

    def commit() -> None:
        if not all((folder / name).exists() for name in files):
            raise MiraError(f"All processes must see the same folder {path.parent}.")
        write_tensors(path, tensors | {"history": _as_tensor(history)}, run, CHECKPOINT)
        for old in folder.glob("*"):
            if old.name not in files:
                old.unlink()
        if not files and folder.exists():
            folder.rmdir()

    ranks.on_rank_zero(commit)


@torch.no_grad()
def restore(path: Path, run: dict[str, Any], state: State) -> History:
    """Fill `state` from the checkpoint. Each rank reads only the parts that it holds."""
    stored = _Stored(path)
    # A file that names no code was trained with none of a reader's.
    if differences := _differences({"code": None} | stored.run, run):
        raise MiraError(
            f"{path} was trained with other settings ({'; '.join(differences)}). "
            "Train into another folder, or delete that file to start its stage again."
        )

    def fill(name: str, tensor: Tensor) -> Tensor:
        part = stored.read(name, state.axis(name, tensor))
        if part.shape != local(tensor).shape:
            raise MiraError(f"{name} in {path} does not have the shape that the model needs.")
        local(tensor).copy_(part)
        return tensor

    for kind, tensors in (("weights", state.weights), ("average", state.average)):
        for name, tensor in tensors.items():
            fill(f"{kind}/{name}", tensor)
    for number, solver in enumerate(state.solvers):
        parameters = [p for group in solver.param_groups for p in group["params"]]
        found: dict[int, dict[str, Tensor]] = {}
        for name in stored.files:
            if name.startswith(f"solver{number}/"):
                _, index, key = name.split("/")
                p = parameters[int(index)]
                piece = stored.files[name][0].unchecked[name]
                rows = is_sharded(p) and piece.ndim  # not a step count
                value = fill(name, torch.empty_like(p)) if rows else stored.read(name).clone()
                found.setdefault(int(index), {})[key] = value
        solver.load_state_dict(solver.state_dict() | {"state": found})
    return _from_tensor(stored.read("history"))


class _Stored:
    """A checkpoint's files, mapped. Each tensor is one piece, or several that join on an axis."""

    def __init__(self, path: Path) -> None:
        self.path, main = path, TensorFile(path, CHECKPOINT)
        self.run = main.header
        self.files = {name: [main] for name in main.unchecked}  # that hold each tensor's pieces
        self.axes: dict[str, int] = {}
        if "shards" in self.files:
            shards = _from_tensor(self.read("shards"))
            self.axes = shards["axes"]
            files = [TensorFile(path.with_suffix(".shards") / name) for name in shards["files"]]
            self.files |= dict.fromkeys(self.axes, files)

    def read(self, name: str, axis: int | None = None) -> Tensor:
        """The whole tensor, or this rank's share of it along `axis`."""
        if name not in self.files:
            raise MiraError(f"{self.path} is not a checkpoint of this model: it has no {name}.")
        files = self.files[name]
        if axis is None:
            parts = [file.read(name) for file in files]
            return torch.cat(parts, self.axes[name]) if name in self.axes else parts[0]
        mine, kept = ranks.share(sum(file.unchecked[name].shape[axis] for file in files)), []
        start, stop = mine.start, mine.stop
        for file in files:
            length = file.unchecked[name].shape[axis]
            part = file.read(name) if start < length and stop > 0 else file.unchecked[name]
            kept.append(part.movedim(axis, 0)[max(start, 0) : max(stop, 0)])
            start, stop = start - length, stop - length
        return torch.cat(kept).movedim(0, axis)


def _as_tensor(content: Any) -> Tensor:
    """JSON as bytes in a tensor, because the header's size is limited."""
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def _from_tensor(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Settings that only `new` has were added to miralib later, and do not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [d for key in old for d in _differences(old[key], new.get(key), f"{name}.{key}")]
    same = old in (new, as_in_version_1(new))
    return [] if same else [f"{name[1:]} was {old}, and is now {new}"]
