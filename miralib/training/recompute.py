"""Activation checkpointing: keep only each block's input, and run it again on the way back."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from miralib.layers.stack import Context


class Wrapped(nn.Module):
    """Stands in for a block during training. FSDP shards this, and so leaves the block reusable."""

    def __init__(self, block: nn.Module, recompute: bool) -> None:
        super().__init__()
        self.block, self.recompute = block, recompute

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("block"), name)

    def forward(self, x: Tensor, c: Tensor | None, context: Context) -> Tensor:
        # A pass with a cache has no mask. It cannot be run again, since the cache moves on.
        if not self.recompute or context.mask is None or not torch.is_grad_enabled():
            return self.block(x, c, context)
        # A block of the reader's own may draw random numbers, so the generator is rewound too.
        return checkpoint(self.block, x, c, context, use_reentrant=False)
