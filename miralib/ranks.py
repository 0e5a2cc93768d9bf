"""The processes of a training run, and the few things that they tell each other.

Each process, or rank, holds an equal share of the batch. Outside torchrun there is one, and every
function here is the plain operation.
"""

import atexit
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from miralib.device import choose
from miralib.errors import MiraError

PATIENCE = timedelta(days=1)  # for the first rank, which may be generating a dataset


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def initialise(device: str | torch.device = "auto") -> torch.device:
    """Meet the other processes, if torchrun started this one, and return its device."""
    where = choose(device)
    if not all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        return where
    if not re.fullmatch("auto|cpu|cuda", str(device)):
        raise MiraError(f"Under torchrun the device is auto, cpu or cuda, not {str(device)!r}.")
    if where.type == "cuda":
        where = choose(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(where)
    if not is_distributed():
        dist.init_process_group("nccl" if where.type == "cuda" else "gloo")
        atexit.register(_leave)
    return where


def _leave() -> None:
    _hosts.cache_clear()
    if is_distributed():
        dist.destroy_process_group()


@cache
def _hosts(world: Any) -> Any:
    """A group of the same ranks for messages between CPUs, which wait for no GPU."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def all_reduce_max(*values: float) -> list[float]:
    """The largest of each value on any rank. For a flag: whether any rank has raised it."""
    if world_size() == 1:
        return list(values)
    message = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(message, dist.ReduceOp.MAX, _hosts(dist.group.WORLD))
    return message.tolist()


def barrier() -> None:
    """Return when every rank has come this far."""
    all_reduce_max(0)


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do, so that they find the files that it makes."""
    if rank():
        barrier()
    yield
    if not rank():
        barrier()


def on_rank_zero(action: Callable[..., object], *args: Any) -> None:
    """Rank 0 alone calls `action`, such as writing a file, and the others wait for it."""
    if not rank():
        action(*args)
    barrier()


def per_rank(total: int, what: str = "A batch") -> int:
    """The size of one rank's share of `total` things."""
    if total % world_size():
        raise MiraError(
            f"{what} of {total} cannot be shared equally between {world_size()} processes. "
            "Change it with --recipe, or start another number of processes."
        )
    return total // world_size()


def share(total: int) -> slice:
    """This rank's part of `total` things. As in `torch.chunk`, the last parts may be short."""
    size = -(-total // world_size())
    return slice(min(rank() * size, total), min((rank() + 1) * size, total))


def all_gather(part: Tensor, total: int, axis: int = 0) -> Tensor:
    """The whole, `total` long on `axis`, of which each rank has its `share`."""
    part = part.movedim(axis, 0)
    whole = part.new_zeros(world_size(), -(-total // world_size()), *part.shape[1:])
    whole[rank(), : len(part)] = part
    dist.all_gather(list(whole), whole[rank()].clone())
    return whole.flatten(0, 1)[:total].movedim(0, axis)


def rand(rows: int, *rest: int, device: torch.device) -> Tensor:
    """[rows, *rest]: this rank's rows of the draw that one process would make for the batch."""
    return torch.rand(rows * world_size(), *rest, device=device)[share(rows * world_size())]


def randn_like(x: Tensor) -> Tensor:
    """Normal noise for `x` [B, ...], drawn for the whole batch as in `rand`."""
    rows = len(x) * world_size()
    return torch.randn_like(x[:1].expand(rows, *x.shape[1:]))[share(rows)]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / world_size()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return mean(gradient)


def mean(x: Tensor) -> Tensor:
    """The mean of every rank's `x`. Gradients pass through it."""
    return x if world_size() == 1 else _Mean.apply(x)


def var(x: Tensor) -> Tensor:
    """[N, D] to [D]: the variance over the rows of all ranks."""
    if world_size() == 1:
        return x.var(0)
    rows = len(x) * world_size()
    return mean((x - mean(x.mean(0))).square().mean(0)) * rows / (rows - 1)
