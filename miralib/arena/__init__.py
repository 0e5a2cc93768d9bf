"""The true world: two-a-side car soccer with bots and a renderer, an exact function of a seed."""

from miralib.arena.field import CAR_COLOURS, CAR_NAMES, FPS, TEAMS, VIEW_SIZE, WORLD_VERSION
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
