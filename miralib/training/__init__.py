"""Training: one loop, the stages that use it, and a recipe for each scale."""

from miralib.training.recipes import Recipe, load_recipe
from miralib.training.run import train

__all__ = ["Recipe", "load_recipe", "train"]
