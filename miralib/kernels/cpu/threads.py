"""Run a kernel on as many threads as PyTorch has.

A thread takes whole units of work, and sums within them alone. So the result is the same for any
number of threads.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import torch
from numba import njit, prange, types

from miralib.kernels.cpu.scalars import OPTIONS, array

_lock = threading.Lock()  # Numba's own pool, which macOS gets, serves one caller at a time


def prepare(kernel: Any, units: int, *tensors: torch.Tensor) -> Callable[[], None]:
    """A call that runs `kernel` over all its `units` of work, on the memory of `tensors`."""
    layout = tuple((x.dtype, x.ndim) for x in tensors)
    return partial(_run, kernel, layout, units, tuple(map(array, tensors)))


def _run(kernel: Any, layout: Any, units: int, arrays: Any) -> None:
    if (threads := torch.get_num_threads()) == 1:
        kernel(0, units, *arrays)
        return
    with _lock:
        shared = _compiled(kernel, layout)
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        shared(min(threads, units), units, arrays)


@njit(parallel=True, **OPTIONS)
def _share_out(kernel: Any, parts: int, units: int, arrays: Any) -> None:
    for i in prange(parts):
        part = numba.int64(i)
        kernel(part * units // parts, (part + 1) * units // parts, *arrays)


@cache
def _compiled(kernel: Any, layout: Any) -> Callable[..., None]:
    """`_share_out` gets the kernel by its address, or it would compile all of it twice more."""
    arrays = [numba.typeof(array(torch.empty([1] * axes, dtype=kind))) for kind, axes in layout]
    signature, threads = types.void(types.int64, types.int64, *arrays), torch.get_num_threads()
    kernel.compile(signature.args)
    address = types.CompileResultWAP(kernel.overloads[signature.args])
    with warnings.catch_warnings(action="ignore", category=numba.NumbaExperimentalFeatureWarning):
        arguments = types.FunctionType(signature), types.int64, types.int64, types.Tuple(arrays)
        compiled = _share_out.compile(arguments)
    numba.get_num_threads()  # starts Numba's threads, which sets OpenMP's count for PyTorch too
    torch.set_num_threads(threads)
    return partial(compiled, address)
