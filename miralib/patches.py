"""A patch that is made in a notebook's cell takes effect everywhere, or is refused by name.

A patch replaces a function, a class, a method or a constant of a module, as in
`objective.world_loss = mine`. Three things would lose it in silence: another process imports the
module afresh, another module has imported the original, or a memo holds what the original made.
"""

import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle

from miralib.errors import MiraError
from miralib.fingerprint import Place, Survey, fingerprint, import_name

T = TypeVar("T")
_memos: dict[str, str] = {}  # the code that filled each one


class Parcel(Generic[T]):
    """`contents` for another process, with the code that they and the `roots` reach here.

    It can be pickled. What a cell defines travels by value.
    """

    def __init__(self, contents: T, *roots: Any) -> None:
        survey = Survey([contents, *roots])
        try:
            self._contents = cloudpickle.dumps((contents, roots))
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise MiraError(f"Your code cannot be sent to another process: {error}") from error
        self._paths, self._hashes = list(sys.path), survey.hashes
        self._places: dict[Place, tuple[str, bytes]] = {}
        for place, (value, name) in survey.places.items():
            if place.module != "__main__" and place.value() is value:
                with suppress(Exception):  # if it is a patch, `open` names it
                    self._places[place] = survey.hashes.get(name, name), _pickled(place, value)

    def open(self) -> T:
        """Apply the sender's patches to this process, and return the contents."""
        sys.path += [path for path in self._paths if path not in sys.path]
        # The second round is for names that refer to what the first has patched.
        for last in (False, False, True):
            contents, roots = pickle.loads(self._contents)
            hashes = Survey([contents, *roots]).hashes
            if hashes == self._hashes:
                return contents
            if not last:
                self._patch()
        names = [name for name, own in self._hashes.items() if hashes.get(name, own) != own]
        raise MiraError(
            f"Another process would run other code for {', '.join(sorted(names)[:5])}. If you have "
            "edited its file, restart Python. If you have patched it, the patch cannot be carried "
            "over, so run it in this process."
        )

    def _patch(self) -> None:
        here = Survey(place.value() for place in self._places)
        patches = {}
        for place, (wanted, pickled) in self._places.items():
            if here.hashes.get(name := here.describe(place.value()), name) != wanted:
                with suppress(AttributeError):  # a name that an edit has removed from its file
                    patches[place] = pickle.loads(pickled)
        for place, value in patches.items():
            setattr(place.holder(), place.name, value)


def _pickled(place: Place, value: Any) -> bytes:
    """`functools.wraps` gives a patch the original's name. A copy of it travels by value."""
    if isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__":
        if (value.__module__, value.__qualname__) == (
            place.module,
            ".".join(filter(None, place[1:])),
        ):
            copy = FunctionType(
                value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
            )
            for name in ("__module__", "__name__", "__qualname__", "__dict__", "__kwdefaults__"):
                setattr(copy, name, getattr(value, name))
            copy.__annotations__, value = value.__annotations__, copy
    return cloudpickle.dumps(value)


def settle(roots: Iterable[Any]) -> None:
    """Before `roots` run: refuse a patch that they would bypass, and empty outdated memos."""
    survey = Survey(roots)
    held = [(str(place), value) for place, (value, _) in survey.places.items() if not place.owner]
    held += [(f"a default of {name}", x) for name, xs in survey.defaults.items() for x in xs]
    for user, value in held:
        if "miralib." in user and (home := _replaced(value)):
            raise MiraError(
                f"You have replaced {home}, but {user} still is the original, so the patch would "
                "not take effect there. Replace that too, or patch a method of the class."
            )
    for place, (value, _) in survey.places.items():
        if hasattr(value, "cache_clear") and not isinstance(value, type):
            code = fingerprint(value)
            if _memos.setdefault(name := import_name(value) or str(place), code) != code:
                value.cache_clear()
                _memos[name] = code


def _replaced(value: Any) -> str | None:
    """The name of a function or class of the package, if a reader's has taken its place."""
    if not isinstance(value, FunctionType | type) or not value.__module__.startswith("miralib."):
        return None
    now = vars(sys.modules[value.__module__]).get(value.__qualname__, value)
    source = getattr(now, "__globals__", {}).get("__name__", getattr(now, "__module__", ""))
    if now is value or source.startswith("miralib."):  # or the module has been reloaded
        return None
    return f"{value.__module__}.{value.__qualname__}"
