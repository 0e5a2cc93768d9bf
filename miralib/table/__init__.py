"""Two-a-side air hockey: a game that is small enough to learn from pixels and keys alone."""

from miralib.table.finder import find_bodies
from miralib.table.layout import FPS, KEYS, TEAMS, VIEW_SIZE, WORLD_VERSION
from miralib.table.match import Match

__all__ = ["FPS", "KEYS", "TEAMS", "VIEW_SIZE", "WORLD_VERSION", "Match", "find_bodies"]
