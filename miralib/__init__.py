"""The MIRA book: a four-player video world model of car soccer, at laptop scale."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from miralib.errors import MiraError
from miralib.keys import KEYS

if TYPE_CHECKING:
    from miralib.data import open_dataset
    from miralib.loading import load

__all__ = ["KEYS", "MiraError", "load", "open_dataset"]
_HOMES = {"load": "miralib.loading", "open_dataset": "miralib.data"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the processes which only generate data never load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'miralib' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
