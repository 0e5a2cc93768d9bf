"""Which device to compute on, and in which precision."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from miralib.errors import MiraError


def choose(name: str | torch.device = "auto") -> torch.device:
    """ "auto" is `$MIRALIB_DEVICE`, or else a GPU that PyTorch can use, or else the CPU.

    Apple's "mps" must be asked for.
    """
    if name == "auto":
        name = os.environ.get("MIRALIB_DEVICE") or "auto"
    if name == "auto":
        return _best()
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if not (found := re.fullmatch("(cpu|cuda|mps)(?::(0|[1-9][0-9]*))?", str(name))):
        raise MiraError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(found[2] or 0) >= count[found[1]]:
        raise MiraError(f"The device {name!r} is not available on this machine.")
    device = torch.device(name)
    if device.type == "cuda" and (lack := _lack_of_kernels(device.index)):
        raise MiraError(lack)
    return device


def _best() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if not (lack := _lack_of_kernels(None)):
        return torch.device("cuda")
    for index in range(torch.cuda.device_count()):
        if not _lack_of_kernels(index):
            return torch.device("cuda", index)
    warnings.warn(f"{lack} The CPU is used.", stacklevel=1)
    return torch.device("cpu")


def _lack_of_kernels(index: int | None) -> str:
    """Why this build of PyTorch cannot run on that GPU, if it cannot. None is the current one.

    Machine code ("sm") runs on later cards of the same major version, and PTX ("compute") on all.
    """
    card, names = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(names))  # ROCm has none of these
    if not builds or any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in builds
    ):
        return ""
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{card[0]}{card[1]}), only for {', '.join(names)}. See pytorch.org for another build."
    )


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """ "auto" is bfloat16 where the hardware has instructions for it, and float32 elsewhere."""
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
            native = device.type == "cpu" and wide and torch.cpu._is_avx512_bf16_supported()
        precision = "bf16" if native else "fp32"
    if precision not in ("bf16", "fp32"):
        raise MiraError(f"Unknown precision {precision!r}. Choose auto, bf16 or fp32.")
    return torch.bfloat16 if precision == "bf16" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Inside this, torch computes on no more than `count` threads, and on one at least."""
    before = torch.get_num_threads()
    if before <= max(1, count):
        yield
        return
    torch.set_num_threads(max(1, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def describe(device: torch.device, precision: str) -> dict[str, str | int]:
    """What a result says of the machine that it came from."""
    from llvmlite.binding import get_host_cpu_name

    # A virtual machine may give only a brand, such as "AMD EPYC". LLVM knows the generation.
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({get_host_cpu_name()})"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "precision": precision,
        "torch": torch.__version__,
    }
