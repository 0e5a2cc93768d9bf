"""From recorded calls to a program: drop those that nothing needs, and give the rest memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from miralib.stream.batching import batched
from miralib.stream.calls import Call, Memory, View, find_nested, map_nested


class Program(NamedTuple):
    """Each `run` reads the memory of the recorded inputs, and overwrites `result`."""

    calls: list[Callable[[], object]]
    result: Tensor

    def run(self) -> Tensor:
        for call in self.calls:
            call()
        return self.result


def build(calls: list[Call], inputs: Iterable[Memory], result: View) -> Program:
    """It gives the same `result` as the `calls`, and leaves the `inputs` as they do."""
    calls, result = batched(_needed(calls, {result.memory, *inputs}), result)
    _allocate(calls, result.memory)
    tensor = cache(View.tensor)
    bound = [
        call.prepare(*map_nested(tensor, call.arguments + call.results, View)) for call in calls
    ]
    return Program(bound, result.tensor())


def _needed(calls: list[Call], wanted: set[Memory]) -> list[Call]:
    """Those that the `wanted` memory depends on."""
    needed = []
    for call in reversed(calls):
        if call.writes & wanted:
            used = tuple(x if x and x.memory in wanted else None for x in call.results)
            needed.append(call._replace(results=used))
            wanted |= {view.memory for view in find_nested(call.arguments, View)}
    return needed[::-1]


def _allocate(calls: list[Call], result: Memory) -> None:
    """Give out scratch, and take it back after its last use, so that it stays in the cache."""
    uses = [list(dict.fromkeys(v.memory for v in call.views())) for call in calls]
    last = {m: n for n, used in enumerate(uses) for m in used if m.storage is None}
    free: dict[object, list[torch.UntypedStorage]] = defaultdict(list)
    for number, used in enumerate(uses):
        for memory in used:
            if memory.storage is None:
                spare = free[memory.size, memory.device]
                new = partial(torch.UntypedStorage, memory.size, device=memory.device)
                memory.storage = spare.pop() if spare else new()
        for memory in used:
            if last.get(memory) == number and memory is not result and memory.storage is not None:
                free[memory.size, memory.device].append(memory.storage)
