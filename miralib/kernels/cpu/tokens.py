"""Numba loops for AdaLN and SwiGLU, and their gradients. Each reads its input once.

Every kernel does the slices `first` to `last` of its first axis. Offsets are unsigned, or Numba
would check each index for wrapping round.
"""

import math

import numpy as np

from miralib.kernels.cpu.scalars import f32, inner, like, load, loops, sigmoid


@inner
def _moments(x: np.ndarray, g: int, n: int) -> tuple[np.float32, np.float32]:
    """The mean of row `x[g, n]`, and one over its deviation."""
    width, mean, variance = x.shape[2], f32(0), f32(0)
    for d in range(width):
        mean += x[g, n, d]
    mean /= f32(width)
    for d in range(width):
        variance += (x[g, n, d] - mean) * (x[g, n, d] - mean)
    return mean, f32(1) / math.sqrt(variance / f32(width) + f32(1e-5))


@loops
def adaln(
    first: int, last: int, x: np.ndarray, scale: np.ndarray, shift: np.ndarray, out: np.ndarray
) -> None:
    """`x` is [G, N, D], and `scale` and `shift` are [G, D]."""
    for g in range(np.uint64(first), np.uint64(last)):
        for n in range(x.shape[1]):
            mean, size = _moments(x, g, n)
            for d in range(x.shape[2]):
                out[g, n, d] = like(out, (x[g, n, d] - mean) * size * scale[g, d] + shift[g, d])


@loops
def adaln_gradient(
    first: int,
    last: int,
    x: np.ndarray,
    scale: np.ndarray,
    d_out: np.ndarray,
    d_x: np.ndarray,
    d_scale: np.ndarray,
    d_shift: np.ndarray,
) -> None:
    _, tokens, width = x.shape
    for g in range(np.uint64(first), np.uint64(last)):
        for n in range(tokens):
            mean, size = _moments(x, g, n)
            level, along = f32(0), f32(0)
            for d in range(width):
                pull = load(d_out[g, n, d]) * scale[g, d]
                level += pull
                along += pull * (x[g, n, d] - mean)
            level, along = level / f32(width), along * size * size / f32(width)
            for d in range(width):
                d_scale[g, d] += load(d_out[g, n, d]) * (x[g, n, d] - mean) * size
                d_shift[g, d] += load(d_out[g, n, d])
            for d in range(width):
                pull = load(d_out[g, n, d]) * scale[g, d]
                d_x[g, n, d] = size * (pull - level - along * (x[g, n, d] - mean))


@loops
def swiglu(first: int, last: int, h: np.ndarray, out: np.ndarray) -> None:
    """[M, 2 H] to [M, H]."""
    hidden = np.uint64(out.shape[1])
    for m in range(np.uint64(first), np.uint64(last)):
        for d in range(hidden):
            gate = load(h[m, d])
            out[m, d] = like(out, gate * sigmoid(gate) * load(h[m, hidden + d]))


@loops
def swiglu_gradient(
    first: int, last: int, h: np.ndarray, d_out: np.ndarray, d_h: np.ndarray
) -> None:
    hidden = np.uint64(d_out.shape[1])
    for m in range(np.uint64(first), np.uint64(last)):
        for d in range(hidden):
            gate, value = load(h[m, d]), load(h[m, hidden + d])
            share = sigmoid(gate)
            passed = load(d_out[m, d]) * share
            d_h[m, d] = like(d_h, passed * value * (f32(1) + gate * (f32(1) - share)))
            d_h[m, hidden + d] = like(d_h, passed * gate)
