"""Kernels work on memory behind PyTorch's back. They start here, so that a recording sees them."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

# From a kernel's arguments to a call that can be made again and again on the same memory.
Prepare = Callable[..., Callable[[], object]]


class _Listener(threading.local):
    launch: Callable[[Prepare, tuple[Any, ...], tuple[Tensor, ...]], None] | None = None


listener = _Listener()


def launch(prepare: Prepare, *arguments: Any, writes: tuple[Tensor, ...]) -> None:
    """Run a kernel that changes the tensors `writes`, and only reads its other `arguments`."""
    if listener.launch:
        listener.launch(prepare, arguments, writes)
    else:
        prepare(*arguments)()
