"""How a stream computes: with which kernels, in which precision, and whether it is compiled."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from miralib.config import config
from miralib.errors import MiraError
from miralib.kernels import ops

# In order of choice. cuDNN takes 16-bit heads whose size is a multiple of 8.
CUDA_ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@config
class Runtime:
    # What runs between the blocks' matrix products. "auto" is the best that the machine has.
    # "reference" is "torch", with every step run by Python and never replayed.
    kernels: Literal["auto", "reference", "torch", "numba", "triton"] = "auto"
    precision: Literal["fp32", "bf16"] = "fp32"  # of the blocks' matrix products
    compile: bool = False  # with torch.compile, which takes minutes

    def on(self, device: torch.device) -> "Runtime":
        """This runtime with "auto" settled for `device`."""
        kernels = self.kernels
        if kernels == "auto":
            kernels = "torch"
            if device.type == "cpu" and not self.compile:
                kernels = "numba"
            elif device.type == "cuda" and _has_triton():
                kernels = "triton"
        if kernels == "numba" and (device.type != "cpu" or self.compile):
            raise MiraError("The numba kernels run on a CPU, and cannot be compiled by torch.")
        if kernels == "reference" and (self.precision != "fp32" or self.compile):
            raise MiraError("The reference path runs in fp32, and is not compiled.")
        return replace(self, kernels=kernels)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @contextmanager
    def computing(self, device: torch.device) -> Iterator[None]:
        """Inside this, the modules use its kernels, and no autocast of the caller's."""
        with ExitStack() as stack:
            if self.kernels != "auto":
                backend = "torch" if self.kernels == "reference" else self.kernels
                stack.enter_context(ops.using(backend))
            if device.type != "meta" and torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            if device.type == "cuda":
                stack.enter_context(sdpa_kernel(CUDA_ATTENTION, set_priority=True))
            yield


def _has_triton() -> bool:
    """Triton builds its launcher with a C compiler and Python's headers, and looks for them so."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    header = Path(sysconfig.get_paths(scheme)["include"], "Python.h")
    return bool(find_spec("triton") and compiler and header.exists())
