"""Argument checks that the readers and writers share."""

import math
from numbers import Integral, Real
from typing import Any

from miralib.errors import MiraError

Size = tuple[int, int]
MAX_SIDE = 8192
MAX_BYTES = 2 << 30
MAX_ROLLOUT_SECONDS = 24 * 3600
MAX_PROCESSES = 1024


def whole(name: str, value: Any, least: int, most: int = 2**64 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MiraError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise MiraError(f"{name} may be {most:,} at most, not {value}")
    return int(value)


def positive(name: str, value: Any, most: float = math.inf) -> float:
    """`value` as a float, if it is a finite number above zero, and `most` at most."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise MiraError(f"{name} must be a number above 0, not {value!r}")
    if float(value) > most:
        raise MiraError(f"{name} may be {most:,g} at most, not {value:g}")
    return float(value)


def image_size(size: Any) -> Size:
    """`size` as (height, width)."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise MiraError(f"size must be (height, width), not {size!r}")
    height, width = whole("height", size[0], 1), whole("width", size[1], 1)
    if max(height, width) > MAX_SIDE:
        raise MiraError(f"size {height}x{width} is over the limit of {MAX_SIDE} pixels a side")
    return height, width


def fits_memory(nbytes: int) -> None:
    """Refuse to return more pixels at once than a laptop can be expected to hold."""
    if nbytes > MAX_BYTES:
        raise MiraError(
            f"these frames need more than the limit of {MAX_BYTES / 2**30:g} GiB. "
            "Ask for fewer frames or a smaller size."
        )
