"""What a user says about their logs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from miralib.data.keynames import key_name


@dataclass(frozen=True)
class LogOptions:
    """Names in it go by any case, and keys by any spelling."""

    keys: tuple[str, ...] = ()  # all that there are, in the order of a row such as [0, 1, 0]
    sync: str = "sync"  # the event that happened to all players at once
    axes: Mapping[str, float] = field(default_factory=dict)  # the size from which each is down
    ignore: tuple[str, ...] = ()  # columns, keys, events and files to leave out; * is a wildcard

    def ignores(self, name: str) -> bool:
        return any(
            key_name(name) == key_name(x) or fnmatchcase(name.strip().casefold(), x.casefold())
            for x in self.ignore
        )

    def threshold(self, name: str) -> float | None:
        return next((x for axis, x in self.axes.items() if key_name(axis) == key_name(name)), None)
