"""The true world: two-a-side car soccer with bots and a renderer, an exact function of a seed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from miralib.arena.field import CAR_COLOURS, CAR_NAMES, FPS, TEAMS, VIEW_SIZE, WORLD_VERSION

if TYPE_CHECKING:
    from miralib.arena.match import Event, Match

__all__ = [
    "CAR_COLOURS",
    "CAR_NAMES",
    "FPS",
    "TEAMS",
    "VIEW_SIZE",
    "WORLD_VERSION",
    "Event",
    "Match",
]


def __getattr__(name: str) -> Any:
    """Import the simulator on first use, so that a model can play without ever loading it."""
    if name not in ("Event", "Match"):
        raise AttributeError(f"module 'miralib.arena' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.match"), name)
