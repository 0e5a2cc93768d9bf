"""Playing a world model: live in a notebook, or into a video file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from miralib.play.own import OwnModel
    from miralib.play.widget import Player

__all__ = ["OwnModel", "Player"]
_HOMES = {"OwnModel": "own", "Player": "widget"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that what needs no notebook never loads IPython."""
    if name not in _HOMES:
        raise AttributeError(f"module 'miralib.play' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
