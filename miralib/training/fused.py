"""A block's forward pass for training on a CPU, with Numba kernels between its matrix products.

PyTorch's many small operations each go through memory, forwards and again backwards. On a CPU that
costs about as much as the products do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import torch
from torch import Tensor, nn
from torch.autograd import Function

from miralib.kernels import training as kernels
from miralib.kernels.scalars import array
from miralib.layers.attention import Attention, Remember, attend
from miralib.layers.stack import AdaLN, Block, Context

Turn = tuple[Tensor, Tensor]
NARROWEST = 64  # a narrower block has trained before the kernels are compiled


@contextmanager
def fused(model: nn.Module) -> Iterator[None]:
    """Inside this, those blocks of `model` that are on a CPU use the kernels."""
    blocks = [m for m in model.modules() if type(m) is Block and m.mlp.up.weight.is_cpu]
    blocks = [block for block in blocks if block.mlp.up.in_features >= NARROWEST]
    if blocks:
        count = torch.get_num_threads()
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        torch.set_num_threads(count)  # starting Numba's threads may have reset it
    for block in blocks:
        vars(block)["forward"] = partial(_forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _run(kernel: Callable[..., None], *args: Tensor | int) -> None:
    kernel(*(a if isinstance(a, int) else array(a.detach().contiguous()) for a in args))


class _Norm(Function):
    """`x + branch` [G, N, D], and its AdaLN in the dtype of `branch`, which may be empty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, scale: Tensor, shift: Tensor) -> Turn:
        total, out = x.new_empty(x.shape), branch.new_empty(x.shape)
        _run(kernels.adaln, x, branch, scale, shift, total, out)
        ctx.save_for_backward(total, scale)
        return total, out

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_out: Tensor) -> tuple[Tensor | None, ...]:
        total, scale = ctx.saved_tensors
        d_x, (d_scale, d_shift) = torch.empty_like(total), scale.new_zeros(2, *scale.shape)
        _run(kernels.adaln_gradient, total, scale, d_total, d_out, d_x, d_scale, d_shift)
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_scale, d_shift


class _SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        _run(kernels.swiglu, h, out := h.new_empty(*h.shape[:2], h.shape[2] // 2))
        ctx.save_for_backward(h)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (h,) = ctx.saved_tensors
        _run(kernels.swiglu_gradient, h, d_out, d_h := h.new_empty(h.shape))
        return d_h


class _Split(Function):
    """`packed` [A, N, S, ...] to q, k and v [A, S, H, N, head], and the gates' logits."""

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
    ) -> tuple[Tensor, ...]:
        count, tokens, places, _ = packed.shape
        ctx.firsts, parts = (0, heads, heads + kv_heads), []
        gains = gain, torch.ones_like(gain), gain.new_empty(0)
        for first, number, scale in zip(
            ctx.firsts, (heads, kv_heads, kv_heads), gains, strict=True
        ):
            parts.append(packed.new_empty(count, places, number, tokens, len(gain)))
            _run(kernels.split, packed, first, scale, cos, sin, parts[-1])
        ctx.save_for_backward(packed, cos, sin, *gains)
        return *parts, packed[..., -heads:].to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        packed, cos, sin, *gains = ctx.saved_tensors
        d_packed, d_gains = torch.empty_like(packed), cos.new_zeros(3, len(packed), len(gains[0]))
        for first, gain, d_out, d_gain in zip(ctx.firsts, gains, given[:3], d_gains, strict=True):
            _run(kernels.split_gradient, packed, first, gain, cos, sin, d_out, d_packed, d_gain)
        d_packed[..., -ctx.firsts[1] :] = given[3]
        return d_packed, d_gains[0].sum(0), None, None, None, None


class _Merge(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, gates: Tensor) -> Tensor:
        _run(kernels.merge, y, gates, out := y.new_empty(*gates.shape, y.shape[-1]))
        ctx.save_for_backward(y, gates)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Turn:
        y, gates = ctx.saved_tensors
        d_y, d_gates = y.new_empty(y.shape), gates.new_empty(gates.shape)
        _run(kernels.merge_gradient, y, gates, d_out, d_y, d_gates)
        return d_y, d_gates


def _attention(
    layer: Attention, x: Tensor, turn: Turn, mask: Tensor | None, remember: Remember | None
) -> Tensor:
    """[A, N, S, width] to the same. Tokens attend along N."""
    heads, gain = layer.sizes[3], layer.q_gain * layer.head**-0.5
    *parts, gates = _Split.apply(layer.project(x), gain, *turn, heads, layer.sizes[1] // layer.head)
    q, k, v = (part.flatten(0, 1) for part in parts)
    y = attend(q, *layer.visible(k, v, mask, remember), scaled=True)
    return layer.out(_Merge.apply(y.view(parts[0].shape), gates).flatten(-2))


def _forward(
    block: Block,
    x: Tensor,
    c: Tensor | None,
    context: Context,
) -> Tensor:
    """What `Block.forward` computes, from [B, T, P, N, width] to the same."""
    if torch.compiler.is_compiling():  # it makes kernels of its own
        return Block.forward(block, x, c, context)
    _, space, time, mask, remember = context
    shape, (clips, steps, views, tokens, width) = x.shape, x.shape
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32

    def norm(layer: AdaLN, x: Tensor, branch: Tensor) -> Turn:
        if layer.modulation is None:
            scale, shift = x.new_ones(len(x), width), x.new_zeros(len(x), width)
        else:
            both = layer.modulation(c).float().expand(-1, -1, views, -1).flatten(0, 2)
            scale, shift = 1 + both[:, :width], both[:, width:]
        return _Norm.apply(x, branch.view(len(x), tokens, branch.shape[-1]), scale, shift)

    x = x.flatten(0, 2).float()
    x, h = norm(block.space_norm, x, x.new_empty(len(x), tokens, 0, dtype=dtype))
    y = _attention(block.space, h.view(clips * steps, -1, 1, width), space, None, None)
    if block.timed:
        x, h = norm(block.time_norm, x, y)
        y = _attention(block.time, h.view(clips, steps, -1, width), time, mask, remember)
    x, h = norm(block.mlp_norm, x, y)
    return (x + block.mlp.out(_SwiGLU.apply(block.mlp.up(h)))).view(shape)
