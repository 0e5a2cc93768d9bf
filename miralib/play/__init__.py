"""Playing a world model: live in a notebook, or into a video file."""

from miralib.play.widget import Player

__all__ = ["Player"]
