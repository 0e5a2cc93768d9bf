"""Savva's study: does a world model hold up on other kinds of play, and what does tuning cost?"""

from miralib.generalisation.repeats import Cycle, Reverse, partners
from miralib.generalisation.walker import Walk, to_actions, to_keys

__all__ = ["Cycle", "Reverse", "Walk", "partners", "to_actions", "to_keys"]
