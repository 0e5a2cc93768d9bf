"""The formats that have changed since version 1, and how their older files are brought up to date.

An upgrade edits plain JSON values, and leaves whatever is malformed to the parser that follows.
"""

from typing import Any

from miralib.store import Format


def _with_raw_blocks(settings: dict[str, Any]) -> dict[str, Any]:
    """A codec of version 1 mixed its extractor's blocks without the final LayerNorm."""
    if not isinstance(settings, dict) or not isinstance(codec := settings.get("codec"), dict):
        return settings
    return settings | {"codec": {"normalise_blocks": False} | codec}


def _model_1_to_2(model: dict[str, Any]) -> dict[str, Any]:
    return _with_raw_blocks(model)


def _recipe_1_to_2(recipe: dict[str, Any]) -> dict[str, Any]:
    return _with_raw_blocks(recipe)


def _checkpoint_1_to_2(settings: dict[str, Any]) -> dict[str, Any]:
    """The header of a checkpoint, or of a stage's file, is the settings of its run."""
    return _with_raw_blocks(settings)


MODEL = Format((_model_1_to_2,))
RECIPE = Format((_recipe_1_to_2,))
CHECKPOINT = Format((_checkpoint_1_to_2,))
