"""Record the tensor operations that a step makes, and turn them into a list of calls.

This is a CUDA graph's idea, for any device. The list has no views, nothing that was computed before
in the same step, and nothing that depends on the weights alone. Nothing here knows a transformer.
"""

import gc
import pickle
import random
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from miralib.kernels import launches
from miralib.stream.calls import PRODUCTS, Call, Memory, View, find_nested, map_nested
from miralib.stream.program import Program, build

aten = torch.ops.aten
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LEAVES_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__}


class Unrecordable(Exception):
    """The step does something that a replay would not do again. The message says what."""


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
    return build(recorder.calls, recorder.inputs, result)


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
        changed = self._changed(writes, constant=False)
        self._keep(Call(prepare, map_nested(self.view, arguments), changed))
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
        views = map_nested(self.view, (args, kwargs))
        read = [view.memory for view in find_nested(views, View)]
        name, chancy = func.__name__.split(".")[0], torch.Tag.nondeterministic_seeded in func.tags
        shape_only = name.startswith("new_") or name.endswith("_like")
        constant = not chancy and (shape_only or all(memory.constant for memory in read))
        if not constant and READS_VALUES.intersection(func.tags):
            raise Unrecordable(f"what it does depends on a tensor's values, in {name}")
        found = func(*args, **kwargs)

        if func._schema.is_mutable:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            targets = [given.get(a.name) for a in func._schema.arguments if a.is_write]
            changed = self._changed(find_nested(targets), constant)
            if not constant:
                self._keep(Call(partial(_in_place, func), views, changed))
            return found
        results = list(find_nested(found))
        if all(x.untyped_storage() in self.memories for x in results):
            return found  # a view
        key = func, repr(map_nested(_identity, views, View))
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
                outputs = map_nested(self.view, results)
                self._keep(Call(partial(_into, func), views, set(made), outputs, func))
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

    def _keep(self, call: Call) -> None:
        for view in call.views():
            view.memory.settled |= view.memory.constant
        self.calls.append(call)


def _identity(view: View) -> object:
    return id(view.memory), view.memory.writes, view.dtype, view.offset, view.shape, view.stride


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
        for target, found in zip(results, find_nested(func(*args, **kwargs)), strict=True):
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
