"""Spread a model over the ranks with DDP or FSDP2 for one stage, and put it together again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from miralib import ranks
from miralib.errors import MiraError
from miralib.layers import Stack
from miralib.training.recompute import Wrapped

Parallel = Literal["ddp", "fsdp"] | None  # None is DDP under torchrun, and one process elsewhere


def check_parallel(parallel: Parallel) -> None:
    if parallel not in (None, "ddp", "fsdp"):
        raise MiraError(f"Unknown parallel {parallel!r}. Choose ddp or fsdp.")
    if parallel and not ranks.is_distributed():
        raise MiraError(
            f"--parallel {parallel} needs a launch by torchrun, such as: "
            f"torchrun --nproc-per-node 8 -m miralib train --parallel {parallel}"
        )


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is FSDP's DTensor, of which this rank holds its `ranks.share` of the rows."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


class Update(nn.Module):
    """DDP and FSDP expect one forward pass of one module. A loss may run many, so it is that."""

    def __init__(self, model: nn.Module, loss: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, given: Any) -> Any:
        return self.loss(given)


@contextmanager
def distributed(
    model: nn.Module,
    loss: Callable[[Any], Any],
    solvers: list[torch.optim.Optimizer],
    parallel: Parallel,
    recompute: bool,
) -> Iterator[tuple[Callable[[Any], Any], dict[str, Tensor]]]:
    """Yield a `loss` whose gradients are averaged over the ranks, and the model's state by name.

    Under FSDP the state's parameters are shards, and `solvers` are pointed at them. Afterwards the
    model is a plain one again, with those weights.
    """
    check_parallel(parallel)
    whole = model.state_dict(keep_vars=True)
    if not recompute and not ranks.is_distributed():
        yield loss, whole
        return
    device = next(model.parameters()).device
    # A weight of no size, such as that of no registers, gets no gradient, and DDP would await one.
    empty = {
        p
        for p in model.parameters()
        if not p.numel() and p.requires_grad and ranks.is_distributed()
    }
    with _restoring(model):
        for p in empty:
            p.requires_grad_(False)
        if recompute or parallel == "fsdp":
            for stack in [m for m in model.modules() if isinstance(m, Stack)]:
                stack.blocks = nn.ModuleList(Wrapped(block, recompute) for block in stack.blocks)
        if parallel == "fsdp":
            loss = _shard(Update(model, loss), device, empty)
        elif ranks.is_distributed():
            loss = _replicate(Update(model, loss))
        state = dict(zip(whole, model.state_dict(keep_vars=True).values(), strict=True))
        shards = {whole[name]: tensor for name, tensor in state.items() if is_sharded(tensor)}
        for group in (group for solver in solvers for group in solver.param_groups):
            group["params"] = [shards.get(p, p) for p in group["params"]]
        try:
            for p in shards:
                p.data = p.data.cpu()
            yield loss, state
            for p, shard in shards.items():
                p.data = ranks.all_gather(local(shard.detach()), len(p))
        finally:  # after an error the other ranks may be gone, so the first weights come back
            for p in shards:
                p.data = p.data.to(device)
            for p in empty:
                p.requires_grad_()


def _replicate(update: Update) -> nn.Module:
    # DDP is shown no buffers, which it would copy from rank 0: each rank's rollouts are its own.
    update._ddp_params_and_buffers_to_ignore = [n for n, _ in update.named_buffers()]  # type: ignore[assignment]
    return nn.parallel.DistributedDataParallel(update, gradient_as_bucket_view=True)


def _shard(update: Update, device: torch.device, ignored: set[nn.Parameter]) -> nn.Module:
    """Each block is gathered only while it runs. The rest is gathered for the whole update."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    for module in [*(m for m in update.modules() if isinstance(m, Wrapped)), update]:
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    return update


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Give every module back its own children, parameters and hooks. FSDP has no undo."""
    before = {
        module: {k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()}
        for module in model.modules()
    }
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
