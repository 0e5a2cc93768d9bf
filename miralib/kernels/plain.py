"""What each operation computes, in plain PyTorch. The kernels are tested against these.

Edit this file, or replace one of its functions, and the kernels step aside: see `ops`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT = 256  # keys. Up to here, two plain products beat PyTorch's fused kernel on a CPU.


def adaln(
    x: Tensor, branch: Tensor | None, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """LN(x) scale + shift, for `x` [G, N, D]. `scale` and `shift` are [G, D], or both None.

    A `branch` of the same shape is first added to `x`, in place.
    """
    if branch is not None:
        x += branch
    y = F.layer_norm(x, x.shape[-1:])
    if scale is not None and shift is not None:
        y = torch.addcmul(shift[:, None], y, scale[:, None])
    return y.to(dtype)


def swiglu(h: Tensor) -> Tensor:
    """Gates and values [M, 2 H] to [M, H]."""
    gate, value = h.chunk(2, -1)
    return F.silu(gate) * value


def attention(
    packed: Tensor, registers: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None
) -> Tensor:
    """S sequences of N tokens attend within themselves: [S, N, heads * head].

    `packed` is [S, N, q + k + v + gates], `registers` [2, kv_heads, R, head] and `gain` [head].
    RoPE's `cos` and `sin` are [N, head / 2], and `mask` is bool [N, N].
    """
    q, k, v, gates = split_heads(packed, registers.shape[1], gain, cos, sin)
    y = attend(q, *with_registers(k, v, mask, registers))
    return merge_heads(y, gates)


def ring_attention(
    packed: Tensor,
    ring: Tensor,
    registers: Tensor,
    gain: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
) -> Tensor:
    """`attention` over time for one latent, [S, heads * head], which it also writes into the ring.

    `packed` is [S, q + k + v + gates], `ring` [2, S, kv_heads, window, head], and `cos` and `sin`
    [head / 2]. `position` is a tensor, so that no shape and no branch depends on it.
    """
    window = ring.shape[3]
    q, k, v, gates = split_heads(packed[:, None], registers.shape[1], gain, cos, sin)
    if k.requires_grad:  # a pass that is being trained works on a copy, and leaves no trace
        ring = ring.clone()
    ring.index_copy_(3, (position % window)[None], torch.stack([k, v]).to(ring.dtype))
    filled = torch.arange(window, device=ring.device)[None] <= position
    y = attend(q, *with_registers(ring[0].to(q.dtype), ring[1].to(q.dtype), filled, registers))
    return merge_heads(y, gates)[:, 0]


def split_heads(
    packed: Tensor, kv_heads: int, gain: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k and v [S, heads or kv_heads, N, head] after QK-norm and RoPE; gates [S, N, heads]."""
    head = len(gain)
    heads = (packed.shape[-1] - 2 * kv_heads * head) // (head + 1)
    *qkv, gates = packed.split([heads * head, kv_heads * head, kv_heads * head, heads], -1)
    q, k, v = (part.unflatten(-1, (-1, head)).transpose(1, 2) for part in qkv)
    q = rotate(F.rms_norm(q.type_as(cos), (head,), eps=1e-6) * gain, cos, sin)
    k = rotate(F.rms_norm(k.type_as(cos), (head,), eps=1e-6), cos, sin)
    return q.type_as(v), k.type_as(v), v, gates


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn `x` [..., N, head] by angles [N, head / 2]. Channel i pairs with i + head / 2."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def with_registers(
    k: Tensor, v: Tensor, mask: Tensor | None, registers: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keys and values [S, kv_heads, R + M, head] and their mask, with the registers first."""
    if count := registers.shape[2]:
        extra_k, extra_v = registers[:, None].expand(-1, len(k), -1, -1, -1).type_as(v)
        k, v = torch.cat([extra_k, k], 2), torch.cat([extra_v, v], 2)
        mask = None if mask is None else F.pad(mask, (count, 0), value=True)
    return k, v, mask


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k / sqrt(head)) v, for `q` [S, heads, N, head] and `k`, `v` [S, kv_heads, M, head].

    Each key head serves a group of query heads. `mask` is bool [N, M].
    """
    if k.shape[2] > SHORT or (mask is None and not q.is_cpu):
        if not q.is_cpu:  # in the projection its rows are not aligned, and fused kernels misread it
            v = v.clone(memory_format=torch.contiguous_format)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    groups = q.reshape(*k.shape[:2], -1, q.shape[-1])
    scores = (groups * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        scores = scores.masked_fill(~mask.repeat(q.shape[1] // k.shape[1], 1), -torch.inf)
    return (scores.softmax(-1) @ v).view(q.shape)


def merge_heads(y: Tensor, gates: Tensor) -> Tensor:
    """Heads [S, heads, N, head], each times its gate, side by side: [S, N, heads * head]."""
    return (y.transpose(1, 2) * gates.sigmoid()[..., None]).flatten(2)
