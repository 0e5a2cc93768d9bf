"""A fair try for a losing arm: the better of two learning rates on tuning matches.

`scripts/tune_ablations.py rates` scores one seed of each arm that a claim names. An arm that
trails another of its claim is then trained again at half the rate. `tries.json` keeps the scores.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from miralib.experiments.definition import Arm, Experiment
from miralib.recipes.recipe import changed_recipe
from miralib.store import read_json
from miralib.training import Recipe

TRIES = Path(__file__).with_name("tries.json")


def halved(arm: Arm, baseline: Recipe) -> Arm:
    """With half the world model's rates. A codec's too, if it is alone or trains an extractor."""
    changes = dict(arm.recipe or {})
    recipe = changed_recipe(baseline, changes)

    def slower(given: Mapping[str, Any], stage: Any) -> dict[str, Any]:
        fit = {**given.get("fit", {}), "learning_rate": stage.fit.learning_rate / 2}
        return {**given, "fit": fit}

    if not arm.world or recipe.codec.features in ("scratch", "distilled"):
        changes["codec_stage"] = slower(changes.get("codec_stage", {}), recipe.codec_stage)
    if arm.world and isinstance(stages := changes.get("stages", {}), Mapping):
        changes["stages"] = {**stages} | {
            x.name: slower(stages.get(x.name, {}), x) for x in recipe.stages
        }
    elif arm.world:
        changes["stages"] = [slower(*pair) for pair in zip(stages, recipe.stages, strict=True)]
    return replace(arm, recipe=changes)


def tried(experiment: Experiment) -> Experiment:
    """With each arm at its better rate. Arms of one recipe, which share a model, get the same."""
    if experiment.scale != "cpu":
        return experiment
    known = read_json(TRIES)[experiment.game].get(experiment.name, {})
    if not (scores := {name: x for name, x in known.items() if "halved" in x}):
        return experiment
    slow = [experiment.arms[name].recipe for name, x in scores.items() if x["halved"] > x["usual"]]
    names = [name for name, arm in experiment.arms.items() if arm.recipe in slow]
    arms = {name: halved(experiment.arms[name], experiment.baseline) for name in names}
    note = f"Half the learning rate was tried on tuning matches for: {'; '.join(scores)}. "
    note += f"It is used for: {'; '.join(names)}." if names else "It was better for none."
    return replace(experiment, arms={**experiment.arms, **arms}, notes=(*experiment.notes, note))
