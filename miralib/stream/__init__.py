"""Generate frames for as long as keys arrive, at a constant cost."""

from miralib.stream.stream import Sampling, Stream

__all__ = ["Sampling", "Stream"]
