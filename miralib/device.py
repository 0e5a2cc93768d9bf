"""Which device to compute on, and in which precision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from miralib.errors import MiraError


def choose(name: str | torch.device = "auto") -> torch.device:
    """ "auto" is CUDA where there is one and the CPU elsewhere. Apple's "mps" must be asked for."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if not (found := re.fullmatch("(cpu|cuda|mps)(?::(0|[1-9][0-9]*))?", str(name))):
        raise MiraError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(found[2] or 0) >= count[found[1]]:
        raise MiraError(f"The device {name!r} is not available on this machine.")
    return torch.device(name)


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
