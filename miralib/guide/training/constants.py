"""Tables of numbers that a loss needs on its device."""

from functools import cache

import torch
from torch import Tensor


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied there only once, since a CUDA graph cannot hold such a copy."""
    return torch.tensor(values, dtype=torch.float32, device=device)
