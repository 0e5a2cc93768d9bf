"""Compare a student's values with the library's, and say what differs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Wrong(Exception):
    """A step's result is not the right one. The message is for the student."""


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise Wrong(fault)


def shaped(found: Any, shape: tuple[int, ...], what: str = "The result") -> Tensor:
    """`found`, once it is known to be a tensor of that shape."""
    require(isinstance(found, Tensor), f"{what} is a {type(found).__name__}, and not a tensor.")
    require(found.shape == shape, f"{what} has shape {list(found.shape)}, and not {list(shape)}.")
    return found.detach()


def pair(found: Any) -> tuple[Any, Any]:
    require(isinstance(found, tuple | list) and len(found) == 2, "Return two tensors.")
    return found[0], found[1]


def same(
    found: Any,
    wanted: Tensor,
    what: str = "The result",
    within: float = 1e-4,
    mistakes: Mapping[str, Tensor] | None = None,
) -> None:
    """`mistakes` has a hint for each usual wrong result. It is given only for that result."""
    found = shaped(found, wanted.shape, what)
    require(found.dtype == wanted.dtype, f"{what} is {found.dtype}, and not {wanted.dtype}.")

    def gap(other: Tensor) -> Tensor:
        return (found.double() - other.double()).abs().nan_to_num(torch.inf)

    if gap(wanted).max() <= within:
        return
    worst = tuple(int(x) for x in torch.unravel_index(gap(wanted).argmax(), wanted.shape))
    where = f" at {list(worst)}" if worst else ""
    values = f"{found[worst].item():.4g}{where}, and should be {wanted[worst].item():.4g}"
    hints = [hint for hint, result in (mistakes or {}).items() if gap(result).max() <= within]
    raise Wrong(" ".join([f"{what} is {values}.", *hints[:1]]))
