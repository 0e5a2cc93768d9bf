"""AirScape (Zhao et al., 2025): a world model of a drone's view, steered by a sentence."""

from miralib.intentions.pilot import Pilot, load

__all__ = ["Pilot", "load"]
