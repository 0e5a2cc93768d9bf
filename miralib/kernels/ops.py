"""The operations that the modules call. Each goes to a kernel that can do it, or else to `plain`.

The kernels compute `plain` as it was written. So once that is edited, or any of its functions
replaced, all work goes to it, and the change takes effect.
"""

import hashlib
import inspect
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from miralib.kernels import plain

Backend = Literal["torch", "numba", "triton"]
# Of plain.py. Set it to `plain_digest()` once the kernels agree with a new one.
PLAIN_DIGEST = "e7048a44fde6e3af"
FEWEST = 2**15  # values. With fewer, a kernel saves less than it costs to call.


class _Choice(threading.local):
    backend: Backend | None = None  # None is Numba for large tensors on a CPU, and else PyTorch


_choice = _Choice()


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Inside this, this thread's operations go to that back end wherever it can do them."""
    before, _choice.backend = _choice.backend, backend
    try:
        yield
    finally:
        _choice.backend = before


def adaln(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """`plain.adaln`, in the precision of the matrix product that will read it."""
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casting else x.dtype
    return _run("adaln", x, None, scale, shift, dtype)


def swiglu(h: Tensor) -> Tensor:
    """`plain.swiglu`."""
    return _run("swiglu", h)


def attention(packed: Tensor, *rest: Tensor | None) -> Tensor:
    """`plain.attention`."""
    return _run("attention", packed, *rest)


def ring_attention(packed: Tensor, *rest: Tensor) -> Tensor:
    """`plain.ring_attention`."""
    return _run("ring_attention", packed, *rest)


def _run(name: str, x: Tensor, *rest: Any) -> Tensor:
    kernels = _kernels(x)
    if kernels and kernels.can_run(name, x, *rest):
        return kernels.run(name, x, *rest)
    return getattr(plain, name)(x, *rest)


def _kernels(x: Tensor) -> Any:
    """The module of the back end, if any. Each is slow to import, and Triton may be absent."""
    backend, compiling = _choice.backend, torch.compiler.is_compiling()
    if backend is None and not compiling and x.is_cpu and x.numel() >= FEWEST:
        backend = "numba"
    if backend == "numba" and not compiling and _plain_is_unchanged():
        from miralib.kernels import cpu

        return cpu
    if backend == "triton" and (not _EDITED if compiling else _plain_is_unchanged()):
        from miralib.kernels import gpu

        return gpu
    return None


def plain_digest() -> str:
    return hashlib.sha256("".join(inspect.getsource(plain).split()).encode()).hexdigest()[:16]


_ORIGINALS = {name: x.__code__ for name, x in vars(plain).items() if inspect.isfunction(x)}
_EDITED = plain_digest() != PLAIN_DIGEST


def _plain_is_unchanged() -> bool:
    found = vars(plain)
    same = all(getattr(found[name], "__code__", None) is code for name, code in _ORIGINALS.items())
    if _EDITED or not same:
        warnings.warn("kernels/plain.py has changed, so it runs, and no kernel does.", stacklevel=1)
    return same and not _EDITED
