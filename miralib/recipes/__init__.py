"""A recipe for each scale, and `train`, which follows one.

This is where the core's stages meet a game's matches and a guide.
"""

from miralib.recipes.recipe import NAMES, Recipe, changed_recipe, load_recipe
from miralib.recipes.run import train

__all__ = ["NAMES", "Recipe", "changed_recipe", "load_recipe", "train"]
