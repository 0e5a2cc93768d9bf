"""What a recording is made of: calls, on views of blocks of memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from miralib.kernels import launches

PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}  # of ([bias,] rows, weight)


@dataclass(eq=False)
class Memory:
    """A block of memory that the step uses. One with no `storage` yet is scratch."""

    size: int
    device: torch.device
    storage: torch.UntypedStorage | None = None
    constant: bool = False  # its values are the same at every step
    writes: int = 0  # how often it was changed in place
    settled: bool = False  # something counts on its values staying as they are


@dataclass(frozen=True)
class View:
    """Stands for a tensor."""

    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def span(self) -> range:
        """The bytes of its memory from its first value to its last."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        size = self.dtype.itemsize
        return range(self.offset * size, (self.offset + reach + 1) * size)

    def tensor(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        return empty.set_(self.memory.storage, self.offset, self.shape, self.stride)  # type: ignore[arg-type]


class Call(NamedTuple):
    prepare: launches.Prepare
    arguments: tuple[Any, ...]  # with a `View` for each tensor
    writes: set[Memory]
    results: tuple[View | None, ...] = ()  # its last arguments, with None for an unused one
    operator: Any = None  # PyTorch's, if it makes the results

    def views(self) -> list[View]:
        return list(find_nested(self.arguments + self.results, View))


def map_nested(function: Callable[[Any], Any], nest: Any, kind: type = Tensor) -> Any:
    """`nest`, with `function` applied to all that is of that `kind` in it."""
    if isinstance(nest, dict):
        return {name: map_nested(function, x, kind) for name, x in nest.items()}
    if isinstance(nest, list | tuple):
        return tuple(map_nested(function, x, kind) for x in nest)
    return function(nest) if isinstance(nest, kind) else nest


def find_nested(nest: Any, kind: type = Tensor) -> Iterator[Any]:
    found: list[Any] = []
    map_nested(found.append, nest, kind)
    return iter(found)
