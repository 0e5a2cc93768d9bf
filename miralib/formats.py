"""The formats that have changed since version 1, and how their older files are brought up to date.

An upgrade edits plain JSON values, and leaves whatever is malformed to the parser that follows.
"""

from typing import Any

from miralib.store import Format

# The hashes of the codec that 0.1.0 shipped, and of its encoder, which is still shipped.
FIRST_CODEC, FIRST_ENCODER = "892b69cf46e11931", "762b061ce5fb82d3"


def _with_raw_blocks(settings: dict[str, Any]) -> dict[str, Any]:
    """A codec of version 1 mixed its extractor's blocks without the final LayerNorm."""
    if not isinstance(settings, dict) or not isinstance(codec := settings.get("codec"), dict):
        return settings
    return settings | {"codec": {"normalise_blocks": False} | codec}


def _without_sketch(settings: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Version 1 had the sketch in the world model's own config. Only a model's was ever set."""
    if not isinstance(world := settings.get("world"), dict):
        return settings, None
    rest = {name: value for name, value in world.items() if name != "sketch"}
    return settings | {"world": rest}, world.get("sketch")


def _model_1_to_2(model: dict[str, Any]) -> dict[str, Any]:
    model, sketch = _without_sketch(model)
    return _with_raw_blocks(model) | {"sketch": sketch}


def _model_2_to_3(model: dict[str, Any]) -> dict[str, Any]:
    """Only the arena's models had a game. `load` tells the others by their opening."""
    return model | {"game": "arena"}


def _recipe_1_to_2(recipe: dict[str, Any]) -> dict[str, Any]:
    """It is read on top of one of today's, whose guide may have more parts."""
    if isinstance(guide := recipe.get("guide"), dict):
        networks = {"cell": {"width": 64, "layers": 2}, "referee": None, "marks": None}
        lacking = {
            "networks": networks | {"lens": None, "contacts": None, "mirror": False},
            "dynamics": {"near_car": 0.0},
            "sketch": {"scoreboard": False},
        }
        parts = {n: x | guide[n] for n, x in lacking.items() if isinstance(guide.get(n), dict)}
        if len(parts) == len(lacking):  # a whole recipe, as `train` wrote it
            added = dict.fromkeys(("lens", "referee", "drawing", "lettering"))
            stages = added | {"shipped_encoder": False}
            recipe = recipe | {"guide": stages | guide | parts}
    return _with_raw_blocks(_without_sketch(recipe)[0])


def _checkpoint_1_to_2(settings: dict[str, Any]) -> dict[str, Any]:
    """The header of a checkpoint, or of a stage's file, is the settings of its run."""
    return _with_raw_blocks(settings)


def _network_1_to_2(header: Any) -> Any:
    """Another paper's network may have a world model's config within its own."""
    if not isinstance(header, dict) or not isinstance(header.get("config"), dict):
        return header
    if header.get("codec") == FIRST_CODEC:
        header = header | {"codec": FIRST_ENCODER}
    return header | {"config": _without_sketch(header["config"])[0]}


def _result_1_to_2(result: dict[str, Any]) -> dict[str, Any]:
    """Every experiment ran in the arena. A score's words made sense only after its name."""
    scores = result.get("scores")
    if isinstance(scores, dict) and all(isinstance(x, list) and x for x in scores.values()):
        result = result | {"scores": {k: [f"{k}: {x[0]}", *x[1:]] for k, x in scores.items()}}
    return result | {"game": "arena"}


MODEL = Format((_model_1_to_2, _model_2_to_3))
RECIPE = Format((_recipe_1_to_2,))
CHECKPOINT = Format((_checkpoint_1_to_2,))
NETWORK = Format((_network_1_to_2,))
RESULT = Format((_result_1_to_2,))
