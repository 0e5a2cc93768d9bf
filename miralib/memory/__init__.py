"""WorldMem (Xiao et al., 2025): a world model that looks up what it saw from here before."""

from miralib.memory.drive import Drive, Memory, load
from miralib.memory.gallery import Gallery, tour

__all__ = ["Drive", "Gallery", "Memory", "load", "tour"]
