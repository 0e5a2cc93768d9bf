"""A hash of code as it is live in this process, so that a cache can tell when it has changed.

From the given functions, classes, objects or modules it follows all that they name: globals and
the attributes of modules, closures, defaults, annotations, base classes and methods. So it sees an
edit to a file that was then imported, and a patch in a notebook's cell. It reads bytecode, and is
blind to comments, docstrings, line numbers and cell numbers.

Installed libraries count by their names alone. It does not read the files that code opens.
"""

import dis
import hashlib
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from miralib.files import PACKAGE

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def fingerprint(*roots: Any, without: Iterable[Any] = ()) -> str:
    """16 hex digits, the same in every process that has the same code and version of Python.

    The functions and classes in `without` are not followed: name those that the roots mention, and
    that are known not to run. Objects count with their state, and networks with weights and hooks.
    """
    return Survey(roots, without).fingerprint


class Place(NamedTuple):
    """Where a patch can be made: an attribute of a module, or of its class `owner`."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def holder(self) -> Any:
        module = import_module(self.module)
        return getattr(module, self.owner, None) if self.owner else module

    def value(self) -> Any:
        return getattr(self.holder(), "__dict__", {}).get(self.name)


class Survey:
    """All that `roots` reach.

    hashes: of each function and class that can be imported, by its full name.
    places: the value and the hash of each global and class attribute that was read on the way.
    defaults: of the package's functions, by the function's full name.
    """

    def __init__(self, roots: Iterable[Any] = (), without: Iterable[Any] = ()) -> None:
        self.hashes: dict[str, str] = {}
        self.places: dict[Place, tuple[Any, str]] = {}
        self.defaults: dict[str, list[Any]] = {}
        self._without = {id(each): each for each in without}
        self._waiting: dict[str, Any] = {}
        self._open: list[int] = []  # the values that are being described, outermost first
        given = [self.describe(root) for root in roots]
        while self._waiting:
            name, value = self._waiting.popitem()
            self.hashes[name] = ""  # it may name itself
            self.hashes[name] = _hash(self._contents(value))
        self.fingerprint = _hash([given, sorted(self.hashes.items())])

    def describe(self, value: Any) -> str:
        """What can be imported is described by its name, and is surveyed in its turn."""
        if type(value) in PLAIN:
            return repr(value)
        if isinstance(value, FunctionType) and vars(value).get("hooked"):
            value = vars(value)["__wrapped__"]  # torch wraps an optimiser's step at its first use
        if isinstance(value, type) and value.__module__.startswith("tqdm."):
            return "a progress bar"  # `tqdm.auto` gives another class in a notebook
        if id(value) in self._without:
            return "left out"
        if name := import_name(value):
            if name not in self.hashes:
                self._waiting[name] = value
            return name
        if id(value) in self._open:
            return f"{self._open[::-1].index(id(value))} levels up"
        self._open.append(id(value))
        found = _hash(self._contents(value))
        self._open.pop()
        return found

    def _each(self, values: Iterable[Any]) -> list[str]:
        return [self.describe(value) for value in values]

    def _contents(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # the processes that only generate data never load it
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if get_origin(value):  # such as `list[Clip]` or `Codec | None`
            return self._each(get_args(value))
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Path):
            return str(value.relative_to(PACKAGE) if value.is_relative_to(PACKAGE) else value)
        if torch and isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(raw).hexdigest()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if type(value) in (set, frozenset):
            return sorted(self._each(value))
        if type(value) in (list, tuple):
            return self._each(value)
        if type(value) is dict:
            return self._each(value), self._each(value.values())
        if torch and isinstance(value, torch.nn.Module):
            return self._each([type(value), *_network_parts(value)])
        return self._each([type(value), *_object_parts(value)])

    def _module(self, module: ModuleType) -> Any:
        if _is_library(module.__name__) or module.__name__ == "__main__":
            return module.__name__
        return [
            (name, self._read(Place(module.__name__, "", name), value))
            for name, value in sorted(vars(module).items())
            if not name.startswith("__") and not isinstance(value, ModuleType)
        ]

    def _function(self, function: FunctionType) -> Any:
        module = function.__globals__.get("__name__", "__main__")
        if _is_library(module):  # a library's decorator may have wrapped code of ours
            wrapped = vars(function).get("__wrapped__")
            return module, function.__code__.co_qualname, self.describe(wrapped)
        code = _read_code(function.__code__)
        cells = _closure(function)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if module.startswith("miralib."):
            self.defaults[f"{module}.{function.__qualname__}"] = defaults
        held = [cells, defaults, vars(function), *function.__annotations__.values()]
        read = [
            self._follow(Place(module, "", name), function.__globals__[name], attributes)
            for name, *attributes in code.globals
            if name in function.__globals__
        ]
        read += [self._imported(*names) for names in code.imports]
        return code.hash, read, self._each(held)

    def _class(self, cls: type) -> Any:
        library, members = _is_library(cls.__module__), []
        for name, value in sorted(vars(cls).items()):
            # Python, pydantic and abc keep their own notes in a class.
            notes = name.startswith(("__", "_abc_")) and not isinstance(value, _METHODS)
            if _is_ours(value) if library else not notes:
                members.append(
                    (name, self._read(Place(cls.__module__, cls.__qualname__, name), value))
                )
        if cls.__module__ == "torch.nn.modules.module":  # the hooks that apply to all networks
            for name in (f"_global{kind}" for kind in HOOKS):
                hooks = getattr(sys.modules[cls.__module__], name)
                members.append((name, self._read(Place(cls.__module__, "", name), hooks)))
        if library:
            return cls.__module__, cls.__qualname__, members
        types = [field.type for field in fields(cls)] if is_dataclass(cls) else []
        return members, self._each([*cls.__bases__, *types])

    def _follow(self, place: Place, value: Any, attributes: list[str]) -> str:
        """Of a module, only the attribute that the code goes on to read."""
        if not (isinstance(value, ModuleType) and attributes):
            return self._read(place, value)
        inner = Place(value.__name__, "", attributes[0])
        if not _is_library(value.__name__):
            return self._follow(inner, getattr(value, inner.name, None), attributes[1:])
        found = vars(value).get(inner.name)
        if isinstance(found, ModuleType) and attributes[1:]:
            return self._follow(inner, found, attributes[1:])
        patched = _is_ours(found) or (isinstance(found, type) and _is_patched(found))
        return self._read(inner, found) if patched else ".".join([value.__name__, *attributes])

    def _imported(self, module: str, name: str) -> str:
        """What an import inside a function would give. With no `name`, the whole module."""
        if _is_library(module):
            return module
        try:
            found = __import__(module, fromlist=[name]) if name else import_module(module)
        except ImportError:  # such as Triton's kernels, where there is no Triton
            return "cannot be imported"
        if not name:
            return self.describe(found)
        return self._read(Place(module, "", name), getattr(found, name, None))

    def _read(self, place: Place, value: Any) -> str:
        private = place.module.startswith("miralib.") and place.name.startswith("_")
        if private and not (callable(value) or place.name.isupper() or place.owner):
            return "state"  # the package's own memos, which change as it runs
        found = self.describe(value)
        self.places[place] = value, found
        return found


_METHODS = (FunctionType, classmethod, staticmethod, property)


def _closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values


def _network_parts(network: Any) -> list[Any]:
    """Its weights, parts, hooks and public attributes, except those worked out on demand."""
    public = {
        name: value
        for name, value in sorted(vars(network).items())
        if not name.startswith("_")
        and not isinstance(getattr(type(network), name, None), cached_property)
    }
    held = (dict(getattr(network, name)) for name in ("_parameters", "_buffers", "_modules"))
    return [public, *held, *(list(getattr(network, name).values()) for name in HOOKS)]


def _object_parts(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # by lru_cache or Numba
        return [wrapped]
    # The compilers' objects fill up with what they have compiled. Only their source counts.
    libraries = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    if "triton" in libraries and hasattr(value, "fn"):
        return [value.fn]
    if "torch" in libraries and hasattr(value, "_init_fn"):
        return [value._init_fn]
    if type(value).__module__ == "torch._ops":
        return [str(value)]  # an operator, with which a compiler registers its own versions
    if "llvmlite" in libraries or ("numba" in libraries and hasattr(value, "is_precise")):
        return [str(value)]  # a type
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    try:
        recipe = value.__reduce_ex__(4)  # what pickle would keep of it
    except Exception:  # a lock, a file or a connection counts by its type alone
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]


class _Code(NamedTuple):
    hash: str
    globals: list[tuple[str, ...]]  # each with the attributes that are then read from it
    imports: list[tuple[str, str]]  # a module, and a name in it or ""


_read_codes: dict[int, tuple[CodeType, _Code]] = {}


def _read_code(code: CodeType) -> _Code:
    if id(code) not in _read_codes:
        _read_codes[id(code)] = code, _disassemble(code)
    return _read_codes[id(code)][1]


def _disassemble(code: CodeType) -> _Code:
    """Constants count by value and jumps by where they land, which a docstring does not move."""
    bytecode = dis.Bytecode(code)
    steps = [step for step in bytecode if step.opname not in ("NOP", "EXTENDED_ARG")]
    number = partial(bisect_left, [step.offset for step in steps])
    text: list[Any] = [code.co_argcount, code.co_kwonlyargcount, code.co_varnames]
    names, imports, module = [], [], ""
    for index, step in enumerate(steps):
        argument = step.argval
        if step.opcode in dis.hasconst:
            argument = code.co_consts[step.arg or 0]
        elif step.opcode in dis.hasjrel:
            argument = number(argument)
        if isinstance(argument, CodeType):
            argument, more_names, more_imports = _read_code(argument)
            names += more_names
            imports += more_imports
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reads = takewhile(
                lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[index + 1 :]
            )
            names.append((argument, *(read.argval for read in reads)))
        elif step.opname == "IMPORT_NAME":
            module = argument
            if steps[index + 1].opname != "IMPORT_FROM":
                imports.append((module, ""))
        elif step.opname == "IMPORT_FROM":
            imports.append((module, argument))
        text.append((step.opname, argument))
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        text.append((number(entry.start), number(entry.end), number(entry.target)))
    return _Code(_hash(text), list(dict.fromkeys(names)), imports)


def import_name(value: Any) -> str | None:
    """The full name of a function or class, if importing that name gives it. A cell's has none."""
    if not callable(value) or not isinstance(name := getattr(value, "__qualname__", None), str):
        return None
    module = getattr(value, "__module__", None)
    if module in sys.modules and module != "__main__":
        if vars(sys.modules[module]).get(name) is value:
            return f"{module}.{name}"
    return None


def _is_ours(value: Any) -> bool:
    """Whether it is a function that the package or its user wrote."""
    if not isinstance(value, FunctionType) or value.__code__.co_filename == "<string>":
        return False
    return not _is_library(value.__globals__.get("__name__", "__main__"))


def _is_patched(cls: type) -> bool:
    return any(map(_is_ours, vars(cls).values()))


@cache
def _is_library(module: str) -> bool:
    """Whether it belongs to Python, or to an installed package other than this one."""
    top = module.partition(".")[0]
    if top in ("miralib", "__main__"):
        return False
    if not top or top in sys.stdlib_module_names:
        return True
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if spec is None:
        return top not in sys.modules
    where = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    if {"site-packages", "dist-packages"} & {*where.parts}:
        return True
    return where.name in _installed_in(where.parent)


@cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders there that a wheel brought, as `pip install --target` leaves them."""
    records = folder.glob("*.dist-info/RECORD")
    lines = (x for path in records for x in path.read_text("utf-8", "replace").splitlines())
    return {re.split("[/,]", line)[0] for line in lines}


def _hash(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
