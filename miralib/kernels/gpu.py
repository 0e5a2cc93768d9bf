"""The stream's three fused kernels in Triton. Their twins in `plain.py` say what they compute.

All three do little arithmetic for each byte, so each reads its input once and keeps all that it
derives in float32 registers. They are PyTorch operators, which `torch.compile` can trace.
Nothing is autotuned or read back to the host, so a CUDA graph can capture them.

Without a GPU, set TRITON_INTERPRET=1 before anything imports Triton.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from miralib.errors import MiraError
from miralib.kernels import launches

VECTOR = 8  # 16-bit numbers in the widest load that a thread can make
WARP = 32  # threads


class Launch(NamedTuple):
    """One call of a kernel, which can be run, or compiled for a GPU that is not there."""

    kernel: Any
    programs: int
    warps: int
    out: Tensor  # the kernel's first argument
    arguments: tuple[Tensor | int | None, ...]
    constants: dict[str, int]

    def run(self) -> Tensor:
        # Triton's own functions, such as `sum`, chose their mode when Triton was imported.
        compiled = [isinstance(each, triton.JITFunction) for each in (self.kernel, tl.sum)]
        if any(compiled) and not (all(compiled) and self.out.is_cuda):
            raise MiraError(
                "Triton's kernels need CUDA tensors, or TRITON_INTERPRET=1, which must be set "
                "before anything imports Triton."
            )
        with torch.cuda.device_of(self.out):  # Triton launches on the current device
            call = self.kernel[(self.programs,)]
            call(self.out, *self.arguments, **self.constants, num_warps=self.warps)
        return self.out


@triton.jit
def _indices(COUNT: tl.constexpr) -> tl.tensor:
    """This program's share of the work. In 64 bits, as a large batch has over 2**31 numbers."""
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def _read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def adaln_kernel(
    out: tl.tensor,
    x: tl.tensor,
    branch: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    scale_stride: tl.tensor,
    shift_stride: tl.tensor,
    rows: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes ROWS whole tokens."""
    row, channel = _indices(ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    at, real = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    y = _read(x + at, real)
    if branch is not None:
        y += _read(branch + at, real)
        tl.store(x + at, y, real)
    # The mean comes off first: a residual stream's mean can dwarf its spread.
    y = tl.where(real, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + 1e-5)
    if scale is not None:
        y *= _read(scale + row // TOKENS * scale_stride + channel, real)
        y += _read(shift + row // TOKENS * shift_stride + channel, real)
    tl.store(out + at, y, real)


@triton.jit
def swiglu_kernel(
    out: tl.tensor, h: tl.tensor, count: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program makes BLOCK outputs, across the ends of rows."""
    at = _indices(BLOCK)
    gates = h + at + at // HIDDEN * HIDDEN
    gate, value = _read(gates, at < count), _read(gates + HIDDEN, at < count)
    tl.store(out + at, gate * tl.sigmoid(gate) * value, at < count)


@triton.jit
def _norm_and_turn(
    x: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    channel: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """QK-norm and RoPE: [A, B, channels] for the heads that start at addresses `x` [A, B, 1]."""
    x, channel = tl.broadcast(x, channel)  # so that no value has to move between threads
    real, partner, pair = channel < HEAD, (channel + HEAD // 2) % HEAD, channel % (HEAD // 2)
    own, other = _read(x + channel, real), _read(x + partner, real)
    size = tl.rsqrt(tl.sum(own * own, 2, keep_dims=True) / HEAD + 1e-6)
    if gain is not None:
        own *= _read(gain + channel, real)
        other *= _read(gain + partner, real)
    other = tl.where(channel < HEAD // 2, -other, other)
    return size * (own * _read(cos + pair, real) + other * _read(sin + pair, real))


@triton.jit
def _fold(
    score: tl.tensor, v: tl.tensor, top: tl.tensor, total: tl.tensor, y: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one key to a running softmax in base 2, whose weights are relative to the `top` score."""
    new_top = tl.maximum(top, score)
    fade, weight = tl.exp2(top - new_top), tl.exp2(score - new_top)
    return new_top, total * fade + weight, y * fade + weight * v


@triton.jit
def ring_attention_kernel(
    out: tl.tensor,
    packed: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    registers: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    rings: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    REGISTERS: tl.constexpr,
    RINGS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes RINGS key heads, each with the whole group of queries that share it.

    So a key is fetched once, and no two programs touch the same ring.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # With the group on the first axis, a thread unpacks a key once for several queries.
    member, asked = tl.arange(0, MEMBERS)[:, None, None], _indices(RINGS)[None, :, None]
    channel = tl.arange(0, PADDED)[None, None, :]
    real = channel < HEAD
    # Blocks have sides of a power of two. Spare rows repeat the last real one, and store nothing.
    ring = tl.minimum(asked, rings - 1)
    sequence, kv_head = ring // KV_HEADS, ring % KV_HEADS
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    token = packed + sequence * ((HEADS + 2 * KV_HEADS) * HEAD + HEADS)
    first_slot = ring * (WINDOW * HEAD) + channel
    now = tl.load(position)
    newest, filled = (now % WINDOW).to(tl.int32), tl.minimum(now + 1, WINDOW).to(tl.int32)

    q = _norm_and_turn(token + head * HEAD, gain, cos, sin, channel, HEAD)
    q *= HEAD**-0.5 * 1.4426950408889634  # log2(e): the hardware's exponential is in base 2
    k = _norm_and_turn(token + (HEADS + kv_head) * HEAD, None, cos, sin, channel, HEAD)
    k = k.to(keys.dtype.element_ty)  # this latent sees its key as later ones will
    v = tl.load(token + (HEADS + KV_HEADS + kv_head) * HEAD + channel, real, other=0.0)
    gate = tl.load(token + (HEADS + 2 * KV_HEADS) * HEAD + head).to(tl.float32)
    tl.store(keys + first_slot + newest * HEAD, k, real & (asked < rings))
    tl.store(values + first_slot + newest * HEAD, v, real & (asked < rings))

    # The newest slot is never read back: other threads may not have written their part yet.
    top = tl.sum(q * k.to(tl.float32), 2, keep_dims=True)
    total, y = tl.full(top.shape, 1.0, tl.float32), tl.broadcast_to(v.to(tl.float32), q.shape)
    for register in range(REGISTERS):
        at = registers + (kv_head * REGISTERS + register) * HEAD + channel
        score = tl.sum(q * _read(at, real), 2, keep_dims=True)
        top, total, y = _fold(score, _read(at + KV_HEADS * REGISTERS * HEAD, real), top, total, y)
    for slot in tl.range(WINDOW, num_stages=3):  # the next two slots are already on their way
        seen = (slot < filled) & (slot != newest)
        old_k = _read(keys + first_slot + slot * HEAD, real & seen)
        old_v = _read(values + first_slot + slot * HEAD, real & seen)
        score = tl.where(seen, tl.sum(q * old_k, 2, keep_dims=True), -float("inf"))
        top, total, y = _fold(score, old_v, top, total, y)
    y *= tl.sigmoid(gate) / total
    at = out + (sequence * HEADS + head) * HEAD + channel
    tl.store(at, y, real & (asked < rings) & (member < GROUP))


def plan_adaln(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype
) -> Launch:
    groups, tokens, width = x.shape
    _expect("x", x, x.shape, torch.float32)
    if branch is not None:
        _expect("branch", branch, x.shape)
    strides = [0, 0]
    if scale is not None or shift is not None:
        for index, each in enumerate((scale, shift)):
            if each is None or each.shape != (groups, width) or (each.stride(1) != 1 and width > 1):
                raise ValueError(f"scale and shift must both be {[groups, width]}, with dense rows")
            strides[index] = each.stride(0)
    padded = triton.next_power_of_2(width)
    rows = max(1, 2048 // padded)
    return Launch(
        adaln_kernel,
        programs=triton.cdiv(groups * tokens, rows),
        warps=min(16, rows * padded // (2 * VECTOR * WARP)),
        out=x.new_empty(x.shape, dtype=dtype),
        arguments=(x, branch, scale, shift, *strides, groups * tokens),
        constants={"TOKENS": tokens, "WIDTH": width, "ROWS": rows, "PADDED": padded},
    )


def plan_swiglu(h: Tensor) -> Launch:
    out, warps = h.new_empty(len(h), h.shape[1] // 2), 4
    _expect("h", h, (len(h), 2 * out.shape[1]))
    block = warps * WARP * VECTOR
    return Launch(
        swiglu_kernel,
        programs=triton.cdiv(out.numel(), block),
        warps=warps,
        out=out,
        arguments=(h, out.numel()),
        constants={"HIDDEN": out.shape[1], "BLOCK": block},
    )


def plan_ring_attention(
    packed: Tensor,
    ring: Tensor,
    registers: Tensor,
    gain: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
) -> Launch:
    _, sequences, kv_heads, window, head = ring.shape
    heads, count = _heads(packed, ring), registers.shape[2]
    if heads < 1 or heads % kv_heads or head % 2:
        raise ValueError(f"packed {list(packed.shape)} does not fit the ring {list(ring.shape)}")
    registers, gain, cos, sin = (each.contiguous() for each in (registers, gain, cos, sin))
    _expect("packed", packed, (sequences, (heads + 2 * kv_heads) * head + heads))
    _expect("ring", ring, (2, *ring.shape[1:]), packed.dtype)
    _expect("registers", registers, (2, kv_heads, count, head))
    _expect("gain", gain, (head,))
    _expect("cos", cos, (head // 2,), torch.float32)
    _expect("sin", sin, (head // 2,), torch.float32)
    _expect("position", position, (), torch.int64)
    padded, members = triton.next_power_of_2(head), triton.next_power_of_2(heads // kv_heads)
    warps = 2  # small programs spread evenly over the GPU's multiprocessors
    sharing = max(1, members // 4)  # a thread has registers for a slice of four queries
    rings = max(1, warps * WARP * VECTOR // (padded * sharing))
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD": head, "WINDOW": window}
    return Launch(
        ring_attention_kernel,
        programs=triton.cdiv(sequences * kv_heads, rings),
        warps=warps,
        out=packed.new_empty(sequences, heads * head),
        arguments=(packed, *ring, registers, gain, cos, sin, position, sequences * kv_heads),
        constants=sizes
        | {"REGISTERS": count, "RINGS": rings, "MEMBERS": members, "PADDED": padded},
    )


def _heads(packed: Tensor, ring: Tensor) -> int:
    """Each query head takes `head` columns of `packed`, and one more for its gate."""
    return (packed.shape[1] - 2 * ring.shape[2] * ring.shape[4]) // (ring.shape[4] + 1)


def _expect(name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    """A kernel sees only addresses, so it would read a wrong layout without complaint."""
    if x.shape != shape or x.dtype != (dtype or x.dtype) or not x.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype or x.dtype} {list(shape)}, "
            f"not {x.dtype} {list(x.shape)} with strides {list(x.stride())}"
        )


@torch.library.custom_op("miralib::adaln", mutates_args=["x"])
def adaln(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Add `branch` to float32 `x` [G, N, D] in place. Return LN(x) * `scale` + `shift` [G, D]."""
    return plan_adaln(x, branch, scale, shift, dtype).run()


@torch.library.custom_op("miralib::swiglu", mutates_args=[])
def swiglu(h: Tensor) -> Tensor:
    """[M, 2 H], gates and then values, to [M, H]."""
    return plan_swiglu(h).run()


@torch.library.custom_op("miralib::ring_attention", mutates_args=["ring"])
def ring_attention(
    packed: Tensor,
    ring: Tensor,
    registers: Tensor,
    gain: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
) -> Tensor:
    """Write one latent to `ring` [2, S, kv_heads, window, head], and attend: [S, heads * head].

    `packed` is [S, q + k + v + gates], `registers` [2, kv_heads, R, head], `gain` [head], `cos` and
    `sin` [head / 2]. `position` is an int64 scalar on the device.
    """
    return plan_ring_attention(packed, ring, registers, gain, cos, sin, position).run()


# What tracing sees in place of a launch.
adaln.register_fake(lambda x, branch, scale, shift, dtype: x.new_empty(x.shape, dtype=dtype))
swiglu.register_fake(lambda h: h.new_empty(h.shape[0], h.shape[1] // 2))
ring_attention.register_fake(
    lambda packed, ring, *_: packed.new_empty(ring.shape[1], _heads(packed, ring) * ring.shape[4])
)


PLANS: dict[str, Callable[..., Launch]] = {
    "adaln": plan_adaln,
    "swiglu": plan_swiglu,
    "ring_attention": plan_ring_attention,
}


def can_run(name: str, x: Tensor, *rest: Any) -> bool:
    """Whether there is a kernel for the operation `name`. None has a backward pass."""
    fits = name in PLANS and (name != "adaln" or x.dtype == torch.float32)
    return fits and not (torch.is_grad_enabled() and x.requires_grad)


def run(name: str, x: Tensor, *rest: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return getattr(torch.ops.miralib, name)(x.contiguous(), *rest)
    plan = PLANS[name](x.contiguous(), *rest)
    rings = (rest[0],) if name == "ring_attention" else ()
    prepare = partial(_prepare, plan.kernel, plan.programs, plan.warps, plan.constants)
    launches.launch(prepare, plan.out, *plan.arguments, writes=(plan.out, *rings))
    return plan.out


def _prepare(
    kernel: Any, programs: int, warps: int, constants: dict[str, int], out: Tensor, *arguments: Any
) -> Callable[[], Tensor]:
    return Launch(kernel, programs, warps, out, arguments, constants).run
