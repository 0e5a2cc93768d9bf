"""Run a step from its recording for as long as that is the same as running it.

A step with a hook, or with any code of a reader's, is simply run. After any other change, such as
to a weight, it is recorded again.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from miralib.stream.changes import Snapshot, is_stock, weights_of
from miralib.stream.cuda import captured
from miralib.stream.recording import Unrecordable, record

# `step(network, rings, *inputs)`. It changes nothing but `rings`, and its shapes are fixed.
Step = Callable[..., Tensor]
REMEMBERED = 3  # replays of a network, beside those that streams are using
_replays: WeakKeyDictionary[nn.Module, dict[Hashable, "Replay"]] = WeakKeyDictionary()


class Replay:
    """Of one step. It holds nothing of a match, so any number of streams can share it."""

    def __init__(self, compile: bool) -> None:
        self._compile, self._lock = compile, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._layout: list[object] = []  # the inputs' shapes and dtypes
        self._refused = False

    @classmethod
    def shared(cls, network: nn.Module, settings: Hashable, compile: bool) -> "Replay":
        """For a new stream. `settings` are all that decides the step, beside the network."""
        known = _replays.setdefault(network, {})
        replay = known[settings] = known.pop(settings) if settings in known else cls(compile)
        for oldest in list(known)[:-REMEMBERED]:
            known.pop(oldest, None)
        with replay._lock:
            replay._refused = False  # the edit may have been taken back
            if replay._snapshot and not replay._snapshot.holds(thorough=True):
                replay._snapshot = None
        return replay

    def __call__(self, step: Step, network: nn.Module, rings: Tensor, *inputs: Tensor) -> Tensor:
        with self._lock:
            if self._is_ready(step, network, (rings, *inputs)):
                for fixed, new in zip(self._inputs, (rings, *inputs), strict=True):
                    fixed.copy_(new, non_blocking=fixed.is_cuda)
                result = self._run(network).clone()
                rings.copy_(self._inputs[0])
                return result
        return step(network, rings, *inputs)

    def _is_ready(self, step: Step, network: nn.Module, inputs: Sequence[Tensor]) -> bool:
        layout: list[object] = [(x.shape, x.dtype) for x in inputs]
        if self._snapshot and self._snapshot.holds() and layout == self._layout:
            return True
        if self._refused or not is_stock(network):
            return False
        self._snapshot, self._layout = None, layout
        try:
            self._record(step, network, inputs)
        except Unrecordable as reason:
            self._refused = True
            name = type(network).__name__
            warnings.warn(f"{name} is run, which is slower than a replay: {reason}.", stacklevel=1)
        return not self._refused

    def _record(self, step: Step, network: nn.Module, inputs: Sequence[Tensor]) -> None:
        device, snapshot = inputs[0].device, Snapshot(network)
        with torch.inference_mode(False):
            fixed = [x.to(device, copy=True, memory_format=torch.contiguous_format) for x in inputs]
        run: Callable[[nn.Module], Tensor]
        if self._compile:
            run = partial(_call, torch.compile(step, fullgraph=True, dynamic=False), fixed)
        else:
            program = record(partial(step, network), fixed, weights_of(network))
            if not snapshot.holds():
                raise Unrecordable("it changes its own modules")
            run = lambda _: program.run()  # noqa: E731
        self._run = captured(run, network, device) if device.type == "cuda" else run
        self._inputs, self._snapshot = fixed, Snapshot(network) if self._compile else snapshot


def _call(step: Step, inputs: Sequence[Tensor], network: nn.Module) -> Tensor:
    return step(network, *inputs)
