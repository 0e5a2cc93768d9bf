"""Arithmetic on single values for the Numba kernels, in forms that the compiler can vectorise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, njit, types
from torch import Tensor

OPTIONS: dict[str, Any] = {"cache": True, "fastmath": True, "nogil": True, "error_model": "numpy"}
loops = njit(**OPTIONS)
# Only kernels call these. Making them callable from Python would double the time to compile.
UNWRAPPED: dict[str, Any] = {"cache": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner: Callable[..., Any] = njit(**OPTIONS | UNWRAPPED)
f32: Any = np.float32
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


def array(x: Tensor) -> np.ndarray:
    """The memory of `x`. Numba has no bf16, so that comes as its bits."""
    x = x.detach()
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def _same_lanes(value: Any, element: Any) -> Any:
    """LLVM's type for as many of `element` as `value` has numbers."""
    many = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if many else element


def _constant(kind: Any, number: int) -> Any:
    return kind([number] * kind.count if isinstance(kind, ir.VectorType) else number)


def widened(builder: Any, value: Any, stored: Any) -> Any:
    """Code that makes float32 of what an `array` has `stored`. A bf16 is the upper half of one."""
    if stored == types.float32:
        return value
    int32 = _same_lanes(value, ir.IntType(32))
    bits = builder.shl(builder.zext(value, int32), _constant(int32, 16))
    return builder.bitcast(bits, _same_lanes(value, ir.FloatType()))


def narrowed(builder: Any, value: Any, stored: Any) -> Any:
    """The inverse of `widened`, which rounds to the nearest."""
    if stored == types.float32:
        return value
    int32, int16 = _same_lanes(value, ir.IntType(32)), _same_lanes(value, ir.IntType(16))
    bits = builder.add(builder.bitcast(value, int32), _constant(int32, 0x8000))
    rounded = builder.trunc(builder.lshr(bits, _constant(int32, 16)), int16)
    nan = builder.fcmp_unordered("uno", value, value)  # its bits might round to a number
    return builder.select(nan, _constant(int16, 0x7FC0), rounded)


@intrinsic
def load(context: Any, value: Any) -> Any:
    """An element of an `array` as a float32."""
    return types.float32(value), lambda _, builder, __, args: widened(builder, args[0], value)


@intrinsic
def like(context: Any, target: Any, value: Any) -> Any:
    """A float32 as an element of the `array` `target`."""
    signature = target.dtype(target, types.float32)
    return signature, lambda _, builder, __, args: narrowed(builder, args[1], target.dtype)


@inner
def sigmoid(x: np.float32) -> np.float32:
    """To within 2e-6. The library's exp takes one value at a time, and so is far slower."""
    t = min(max(x, f32(-20)), f32(20)) * f32(-1 / 64)
    e = f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720))
    e = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * (f32(1 / 6) + t * e)))
    for _ in range(6):  # exp(-x) = exp(-x / 64) ** 64
        e *= e
    return f32(1) / (f32(1) + e)
