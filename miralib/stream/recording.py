"""Record the tensor operations that a step makes, and turn them into a list of calls.

This is a CUDA graph's idea, for any device. A replay skips Python, makes no views and allocates
nothing. It also leaves out what nothing reads, what was computed before in the same step, and what
depends on the weights alone. Nothing here knows what a transformer is.
"""

import gc
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from miralib.kernels import launches

aten = torch.ops.aten
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
PRODUCTS = {aten.mm.default, aten.addmm.default}
LEAVES_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__}


class Unrecordable(Exception):
    """The step does something that a replay would not do again. The message says what."""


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

    def tensor(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        return empty.set_(self.memory.storage, self.offset, self.shape, self.stride)  # type: ignore[arg-type]


class Call(NamedTuple):
    prepare: launches.Prepare
    arguments: tuple[Any, ...]  # with a `View` for each tensor
    writes: set[Memory]
    results: tuple[View | None, ...] = ()  # its last arguments, with None for an unused one


class Program(NamedTuple):
    """Each `run` reads the memory of the recorded inputs, and overwrites `result`."""

    calls: list[Callable[[], object]]
    result: Tensor

    def run(self) -> Tensor:
        for call in self.calls:
            call()
        return self.result


def record(
    step: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Iterable[Tensor]
) -> Program:
    """Run `step(*inputs)` once. It may change its `inputs`, and read `weights`, which must stay."""
    recorder, chance = _Recorder(inputs, weights), _python_chance()
    launches.listener.launch = recorder.launch
    try:
        # In inference mode the recorder would see whole composites, and not their parts.
        with torch.inference_mode(False), torch.no_grad(), _StayingInTorch(), recorder:
            result = recorder.view(step(*inputs))
    finally:
        launches.listener.launch = None
    if _python_chance() != chance:
        raise Unrecordable("it draws random numbers outside PyTorch")
    if recorder.leaked():
        gc.collect()
    if recorder.leaked():
        raise Unrecordable("it keeps one of its tensors")
    calls = _needed(recorder.calls, {result.memory, *recorder.inputs})
    _allocate(calls, result.memory)
    tensor = cache(View.tensor)
    bound = [call.prepare(*_each(tensor, call.arguments + call.results, View)) for call in calls]
    return Program(bound, result.tensor())


def _python_chance() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


class _StayingInTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LEAVES_TORCH and launches.listener.launch:
            raise Unrecordable("it reads a tensor's values in Python")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.memories: WeakKeyDictionary[torch.UntypedStorage, Memory] = WeakKeyDictionary()
        self.computed: dict[object, list[Memory]] = {}  # the results of each operation so far
        self.inputs = [self._add(x, held=True) for x in inputs]
        for weight in weights:
            memory = self._add(weight, held=True)
            memory.constant = memory.settled = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first step would wait seconds for the compiler to be imported

    def _add(self, x: Tensor, held: bool) -> Memory:
        storage = x.untyped_storage()
        self.memories[storage] = Memory(storage.nbytes(), x.device, storage if held else None)
        return self.memories[storage]

    def view(self, x: Tensor) -> View:
        if (memory := self.memories.get(x.untyped_storage())) is None:
            raise Unrecordable("it reads a tensor that is neither an input nor a weight")
        return View(memory, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride())

    def leaked(self) -> bool:
        return any(memory.storage is None for memory in self.memories.values())

    def launch(self, prepare: launches.Prepare, arguments: Any, writes: Iterable[Tensor]) -> None:
        """A kernel of our own. What it does with PyTorch on the way is not part of the step."""
        self._keep(prepare, _each(self.view, arguments), self._changed(writes, constant=False))
        launches.listener.launch = None
        prepare(*arguments)()
        launches.listener.launch = self.launch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not launches.listener.launch:
            return func(*args, **kwargs)
        if func in PRODUCTS and self._is_transposed_weight(args[-1]):
            with self:  # a constant, and so copied only now
                args = (*args[:-1], args[-1].contiguous())
        views = _each(self.view, (args, kwargs))
        read = [view.memory for view in _all(views, View)]
        name, chancy = func.__name__.split(".")[0], torch.Tag.nondeterministic_seeded in func.tags
        shape_only = name.startswith("new_") or name.endswith("_like")
        constant = not chancy and (shape_only or all(memory.constant for memory in read))
        if not constant and READS_VALUES.intersection(func.tags):
            raise Unrecordable(f"what it does depends on a tensor's values, in {name}")
        found = func(*args, **kwargs)

        if func._schema.is_mutable:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            targets = [given.get(a.name) for a in func._schema.arguments if a.is_write]
            changed = self._changed(_all(targets), constant)
            if not constant:
                self._keep(partial(_in_place, func), views, changed)
            return found
        results = list(_all(found))
        if all(x.untyped_storage() in self.memories for x in results):
            return found  # a view
        key = func, repr(_each(_identity, views, View))
        earlier = self.computed.get(key, [])
        if earlier and not any(memory.writes for memory in earlier):
            for x, memory in zip(results, earlier, strict=True):
                self.memories[x.untyped_storage()], memory.settled = memory, True
        elif "empty" in name:
            self._add(found, held=False)
        else:
            made = [self._add(x, held=constant) for x in results]
            for memory in made:
                memory.constant = constant
            if not chancy:
                self.computed[key] = made
            if not constant:
                self._keep(partial(_into, func), views, set(made), _each(self.view, results))
        return found

    def _is_transposed_weight(self, x: Tensor) -> bool:
        """A CPU multiplies a few rows by such a matrix faster once it is laid out afresh."""
        return x.is_cpu and x.dtype == torch.float32 and self.view(x).memory.constant

    def _changed(self, targets: Iterable[Tensor], constant: bool) -> set[Memory]:
        memories = {self.view(x).memory for x in targets}
        for memory in memories:
            if memory.settled or memory.constant != constant:
                raise Unrecordable("it changes a weight, a constant or a shared result in place")
            memory.writes += 1
        return memories

    def _keep(
        self, prepare: launches.Prepare, arguments: Any, writes: set[Memory], results: Any = ()
    ) -> None:
        for view in _all(arguments, View):
            view.memory.settled |= view.memory.constant
        self.calls.append(Call(prepare, arguments, writes, results))


def _identity(view: View) -> object:
    return id(view.memory), view.memory.writes, view.dtype, view.offset, view.shape, view.stride


def _each(function: Callable[[Any], Any], nest: Any, kind: type = Tensor) -> Any:
    """`nest`, with `function` applied to all that is of that `kind` in it."""
    if isinstance(nest, dict):
        return {name: _each(function, x, kind) for name, x in nest.items()}
    if isinstance(nest, list | tuple):
        return tuple(_each(function, x, kind) for x in nest)
    return function(nest) if isinstance(nest, kind) else nest


def _all(nest: Any, kind: type = Tensor) -> Iterator[Any]:
    found: list[Any] = []
    _each(found.append, nest, kind)
    return iter(found)


def _needed(calls: list[Call], wanted: set[Memory]) -> list[Call]:
    """Those that the `wanted` memory depends on."""
    needed = []
    for call in reversed(calls):
        if call.writes & wanted:
            used = tuple(x if x and x.memory in wanted else None for x in call.results)
            needed.append(call._replace(results=used))
            wanted |= {view.memory for view in _all(call.arguments, View)}
    return needed[::-1]


def _allocate(calls: list[Call], result: Memory) -> None:
    """Give out scratch, and take it back after its last use, so that it stays in the cache."""
    uses = [
        list(dict.fromkeys(v.memory for v in _all(call.arguments + call.results, View)))
        for call in calls
    ]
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


def _in_place(func: Any, args: Any, kwargs: Any) -> Callable[[], object]:
    return partial(func, *args, **kwargs)


def _into(func: Any, args: Any, kwargs: Any, *results: Any) -> Callable[[], object]:
    """The operation `func`, writing its `results` where they were recorded."""
    if func in (aten.clone.default, aten._to_copy.default):
        return partial(results[0].copy_, args[0])
    if (variant := _with_out(func)) and not any(x is None for x in results):
        return partial(variant[0], *args, **kwargs, **dict(zip(variant[1], results, strict=True)))

    def call() -> None:
        """Fused attention also returns seeds, which a CUDA graph could not copy to the CPU."""
        for target, found in zip(results, _all(func(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(found)

    return call


@cache
def _with_out(func: Any) -> tuple[Any, list[str]] | None:
    """The form of `func` that is handed its results' tensors, and their names, if there is one."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for other in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        outs = [a for a in other._schema.arguments if a.is_out]
        if outs and inputs(other) == inputs(func) and all(str(a.type) == "Tensor" for a in outs):
            return other, [a.name for a in outs]
    return None
