"""Tell whether a network runs any code of a reader's, and whether it has changed since a moment."""

import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

# The modules whose functions a step can call, beside those of the network's own classes.
STEP_CODE = (
    *("miralib.layers.", "miralib.world.", "miralib.codec.codec", "miralib.codec.pixels"),
    *("miralib.kernels.plain", "miralib.kernels.ops", "miralib.stream.engine"),
)
LIBRARIES = {"miralib", "torch", "einops", *sys.stdlib_module_names}
SAMPLES = 31  # values of each weight that are compared at every step


def is_stock(network: nn.Module) -> bool:
    """Whether it has no hook, and no class or function from outside the libraries."""
    if any(_hooks(network)) or any(_is_foreign(type(module)) for module in network.modules()):
        return False
    # Other libraries add methods to `nn.Module` that no step calls. A named tuple's `__new__` is
    # generated, and has no home.
    owners = [owner for owner in _owners(network) if owner is not nn.Module]
    values = [x for owner in owners for name, x in vars(owner).items() if name != "__new__"]
    return not any(_is_foreign(x) for x in (nn.Module.__call__, *values) if callable(x))


def weights_of(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


class Snapshot:
    """Of a network's weights, attributes and hooks, and of the code that they can reach."""

    def __init__(self, network: nn.Module) -> None:
        parts: list[Mapping[Any, Any]] = [
            x for m in network.modules() for x in (m._modules, m._parameters, m._buffers)
        ]
        parts += [*map(vars, _owners(network)), *_hooks(network)]
        self._live = [names.values() for names in parts]
        self._functions = [x for x in chain(*self._live) if isinstance(x, FunctionType)]
        self._modules = [weakref.ref(module) for module in network.modules()]
        self._objects = self._objects_now()
        self._weights = weights_of(network)
        flat = [x.detach().reshape(-1) for x in self._weights if x.is_floating_point()]
        self._sampled = [x[:: len(x) // SAMPLES | 1] for x in flat]
        self._versions, self._samples = self._versions_now(), self._samples_now()
        self._sums = self._sums_now()

    def holds(self, thorough: bool = False) -> bool:
        """Whether all is as it was.

        PyTorch counts the writes to a weight, but not those through `.data`. The samples show any
        large one of those. A `thorough` look, which reads every weight, shows the rest.
        """
        objects = self._objects_now()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and self._versions_now() == self._versions
            and self._samples_now().equal(self._samples)
            and (not thorough or self._sums_now().equal(self._sums))
        )

    def _objects_now(self) -> list[Any]:
        """IPython's autoreload keeps a function, and replaces its code."""
        code = [function.__code__ for function in self._functions]
        return [*chain(*self._live), *code, *[type(module()) for module in self._modules]]

    def _versions_now(self) -> list[tuple[int, int]]:
        return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in self._weights]

    def _samples_now(self) -> Tensor:
        return torch.cat(self._sampled).nan_to_num()

    def _sums_now(self) -> Tensor:
        return torch.stack([x.detach().sum().float() for x in self._weights]).nan_to_num()


def _hooks(network: nn.Module) -> Iterator[Mapping[int, Any]]:
    yield from (
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_pre_hooks,
    )
    for module in network.modules():
        yield from (module._forward_hooks, module._forward_pre_hooks)


def _owners(network: nn.Module) -> list[Any]:
    """The objects, classes and Python modules in which a step looks names up."""
    classes = {kind for module in network.modules() for kind in type(module).__mro__[:-1]}
    homes = {kind.__module__ for kind in classes if kind.__module__.startswith("miralib.")}
    homes |= {name for name in list(sys.modules) if name.startswith(STEP_CODE)}
    modules = [sys.modules[name] for name in homes]
    everything = chain(*(vars(module).values() for module in modules))
    classes |= {x for x in everything if isinstance(x, type) and x.__module__ in homes}
    return [*network.modules(), *classes, *modules, nn.functional]


def _is_foreign(value: Any) -> bool:
    if isinstance(value, partial | MethodType | staticmethod):
        return _is_foreign(value.func if isinstance(value, partial) else value.__func__)
    if isinstance(value, FunctionType):  # `functools.wraps` copies `__module__`, but not these
        home = value.__globals__.get("__name__", "")
    else:
        home = (value if isinstance(value, type) else type(value)).__module__
    return home.partition(".")[0] not in LIBRARIES and not home.startswith("pydantic")
