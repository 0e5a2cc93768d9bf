"""What this machine can do at best: arithmetic a second, and bytes a second."""

import sys
import time
from collections.abc import Callable

import psutil
import torch


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time that `work` takes, which on an accelerator includes all that it has queued."""
    began = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - began


def _best(work: Callable[[], object], device: torch.device, budget: float = 0.3) -> float:
    times = [seconds(work, device) for _ in range(3)]
    while sum(times[1:]) < budget:
        times.append(seconds(work, device))
    return min(times)


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP a second: the best of many products of two square matrices, of two sizes."""
    rates = []
    for side in (512, 1024) if device.type == "cpu" else (4096, 8192):
        a, b, out = torch.ones(3, side, side, device=device, dtype=dtype)
        a.normal_(generator=torch.Generator(device))  # a GPU multiplies constants faster
        b.copy_(a.T)
        rates.append(2 * side**3 / _best(lambda: torch.mm(a, b, out=out), device))  # noqa: B023
    return max(rates)


def bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by a copy that is too large for any cache."""
    source, target = torch.ones(2, 2**25, device=device)
    return 2 * source.nbytes / _best(lambda: target.copy_(source), device)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on `device`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
