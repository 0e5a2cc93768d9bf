"""The operations on a CPU, forwards and backwards, in fp32 or bf16.

PyTorch's many small operations each go through memory, which on a CPU costs about as much as the
matrix products do. Numba brings its own compiler, and keeps what it has compiled on disk.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from miralib.kernels import plain
from miralib.kernels.cpu import attention, threads, tokens
from miralib.kernels.launches import launch

LONGEST = 512  # tokens. The scores of a longer sequence would not stay in the processor's cache.
Gradients = tuple[Tensor | None, ...]


def can_run(name: str, x: Tensor, *rest: Any) -> bool:
    """Whether there is a kernel for these arguments of the operation `name`."""
    if type(x) is not Tensor or not x.is_cpu or not x.numel() or _is_transformed():
        return False
    if name == "adaln":
        return x.dtype == torch.float32 and rest[-1] in (torch.float32, torch.bfloat16)
    if x.dtype not in (torch.float32, torch.bfloat16):
        return False
    if name == "swiglu":
        return True
    head = rest[0].shape[-1]
    fits = x.shape[1] <= LONGEST if name == "attention" else not _needs_gradient(x, *rest)
    return fits and head % attention.TILE_COLUMNS == 0


def run(name: str, *arguments: Any) -> Tensor:
    if _needs_gradient(*arguments):
        return _Differentiable.apply(name, *arguments)
    return FORWARD[name](*arguments)


def _is_transformed() -> bool:
    """By `torch.func`, forward-mode differentiation or a tracer, which see only PyTorch's own."""
    wrapped = torch._C._are_functorch_transforms_active()
    return wrapped or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def _needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, *arguments: Any) -> Tensor:
        ctx.name, ctx.others = name, [None if torch.is_tensor(x) else x for x in arguments]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in arguments))
        return FORWARD[name](*arguments)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        arguments, needed = [b if a is None else a for a, b in pairs], ctx.needs_input_grad[1:]
        learned_angles = ctx.name == "attention" and any(needed[3:])
        if not torch.is_grad_enabled() and not learned_angles:
            return None, *BACKWARD[ctx.name](d_out.contiguous(), *arguments)
        # The kernels give no gradient of a gradient, and none for RoPE's angles.
        again = torch.is_grad_enabled()
        with torch.enable_grad():  # on views, so that no gradient goes from one input to another
            views = [x.view_as(x) if torch.is_tensor(x) else x for x in arguments]
            out, inputs = getattr(plain, ctx.name)(*views), list(compress(views, needed))
        found = iter(torch.autograd.grad(out, inputs, d_out, create_graph=again, allow_unused=True))
        return None, *(next(found) if each else None for each in needed)


def _launch(kernel: Any, units: int, *inputs: Tensor, writes: tuple[Tensor, ...]) -> None:
    dense = (x.contiguous() for x in inputs)
    launch(threads.prepare, kernel, units, *dense, *writes, writes=writes)


def _modulation(x: Tensor, part: Tensor | None, default: float) -> Tensor:
    shape = len(x), x.shape[2]
    return x.new_full(shape, default) if part is None else part.float().expand(shape)


def _adaln(x: Tensor, _: None, scale: Tensor | None, shift: Tensor | None, dtype: Any) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    scale, shift = _modulation(x, scale, 1), _modulation(x, shift, 0)
    _launch(tokens.adaln, len(x), x, scale, shift, writes=(out,))
    return out


def _adaln_gradient(
    d_out: Tensor, x: Tensor, _: None, scale: Tensor | None, *rest: Any
) -> Gradients:
    d_x, (d_scale, d_shift) = x.new_empty(x.shape), x.new_zeros(2, len(x), x.shape[2])
    inputs = x, _modulation(x, scale, 1), d_out
    _launch(tokens.adaln_gradient, len(x), *inputs, writes=(d_x, d_scale, d_shift))
    return d_x, None, *((None, None) if scale is None else (d_scale, d_shift)), None


def _swiglu(h: Tensor) -> Tensor:
    out = h.new_empty(len(h), h.shape[1] // 2)
    _launch(tokens.swiglu, len(h), h, writes=(out,))
    return out


def _swiglu_gradient(d_out: Tensor, h: Tensor) -> Gradients:
    d_h = h.new_empty(h.shape)
    _launch(tokens.swiglu_gradient, len(h), h, d_out, writes=(d_h,))
    return (d_h,)


def _attention_inputs(
    packed: Tensor, registers: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """A kernel checks no index, so every shape is made sure of here."""
    count, half = packed.shape[1], registers.shape[3] // 2
    mask = packed.new_zeros(0, 0, dtype=torch.bool) if mask is None else mask.expand(count, count)
    rope = (x.float().expand(count, half) for x in (cos, sin))
    return packed, registers.float(), gain.float().expand(2 * half), *rope, mask


def _answer(packed: Tensor, registers: Tensor) -> Tensor:
    """Empty, [S, ..., heads * head]."""
    _, kv_heads, _, head = registers.shape
    heads, extra = divmod(packed.shape[-1] - 2 * kv_heads * head, head + 1)
    if extra or heads < 1 or heads % kv_heads:
        raise ValueError(f"packed {list(packed.shape)} does not fit {kv_heads} heads of {head}")
    return packed.new_empty(*packed.shape[:-1], heads * head)


def _attention(packed: Tensor, registers: Tensor, *rest: Any) -> Tensor:
    out, units = _answer(packed, registers), len(packed) * registers.shape[1]
    _launch(attention.attention, units, *_attention_inputs(packed, registers, *rest), writes=(out,))
    return out


def _attention_gradient(d_out: Tensor, packed: Tensor, registers: Tensor, *rest: Any) -> Gradients:
    units, head = len(packed) * registers.shape[1], registers.shape[3]
    d_packed, d_gain = packed.new_empty(packed.shape), torch.zeros(units, head)
    d_registers = torch.empty(len(packed), *registers.shape)
    inputs, writes = _attention_inputs(packed, registers, *rest), (d_packed, d_registers, d_gain)
    _launch(attention.attention_gradient, units, *inputs, d_out, writes=writes)
    return d_packed, d_registers.sum(0), d_gain.sum(0) * head**-0.5, None, None, None


def _ring_attention(packed: Tensor, ring: Tensor, registers: Tensor, *rest: Tensor) -> Tensor:
    (gain, cos, sin, position), (_, kv_heads, _, head) = rest, registers.shape
    if ring.shape != (2, len(packed), kv_heads, ring.shape[3], head) or not ring.is_contiguous():
        raise ValueError(f"the ring {list(ring.shape)} does not fit packed {list(packed.shape)}")
    *inputs, _ = _attention_inputs(packed[:, None], registers, gain, cos, sin, None)
    out, units = _answer(packed, registers), len(packed) * kv_heads
    _launch(attention.ring_attention, units, *inputs, position[None], writes=(ring, out))
    return out


FORWARD: dict[str, Callable[..., Tensor]] = {
    "adaln": _adaln,
    "swiglu": _swiglu,
    "attention": _attention,
    "ring_attention": _ring_attention,
}
BACKWARD: dict[str, Callable[..., Gradients]] = {
    "adaln": _adaln_gradient,
    "swiglu": _swiglu_gradient,
    "attention": _attention_gradient,
}
