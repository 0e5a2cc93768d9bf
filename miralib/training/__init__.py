"""Training: one loop, and the stages of the codec and the world model that use it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from miralib.recipes import Recipe, load_recipe, train

__all__ = ["Recipe", "load_recipe", "train"]


def __getattr__(name: str) -> Any:
    """These public names choose a game, so they lie above the core, and load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'miralib.training' has no attribute {name!r}")
    return getattr(import_module("miralib.recipes"), name)
