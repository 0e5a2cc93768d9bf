"""The ablations of budgets: between one view and four, of data, and of the model's size."""

import math
from dataclasses import asdict
from typing import Any

from miralib.config import changed
from miralib.experiments.definition import Arm, Experiment
from miralib.experiments.paper.ablation import (
    GIVEN,
    STEPS,
    ablation,
    about_as_good,
    baseline,
    better,
    generates_better,
    resized,
)


def split(scale: str, single: float, budget: int = 1, small: bool = False) -> dict[str, Any]:
    """A recipe that spends the share `single` of its views alone, and the rest four at a time.

    Those come in a quarter as many updates, or with `small` in batches of a quarter as many clips.
    """
    (stage,), steps = baseline(scale).stages, budget * STEPS[scale]
    batch = max(1, stage.fit.batch // 4) if small else stage.fit.batch
    alone = round(single * steps)
    together = round((1 - single) * steps * stage.fit.batch / (4 * batch))
    stages = [changed(stage, {"fit": {"steps": alone}})] if alone else []
    if together:
        fit = {"steps": together, "batch": batch, "seed": 1}
        stages.append(changed(stage, {"name": "multi", "players": 4, "fit": fit}))
    return {"world": {"players": stages[-1].players}, "stages": [asdict(s) for s in stages]}


def multiplayer_budget(scale: str) -> Experiment:
    arms = {
        f"{share:.0%}" + (budget > 1) * ", double": Arm(recipe=split(scale, share, budget))
        for budget in (1, 2)
        for share in (0, 0.25, 0.5, 0.75, 1)
    }
    arms["100%, all keys"] = Arm(recipe={"world": {"other_keys": 3}})
    claims = [
        *generates_better("A warm start beats four views from scratch.", "25%", "0%", "flops"),
        about_as_good(
            "With twice the budget, scratch catches up.",
            "0%, double",
            "25%, double",
            budget="flops",
        ),
    ]
    note = (
        "An arm is named for the share of its views that it trains on alone. An update on four "
        "views counts as four. '100%, all keys' is one view that reads all four players' keys."
    )
    return ablation("multiplayer-budget", "Figures 14 and 22", scale, arms, claims, note)


def data_scaling(scale: str) -> Experiment:
    amounts = {"smoke": (1, 2, 3, 4), "cpu": (10, 30, 120, 1800), "gpu": (540, 1560, 6120, 92_160)}
    arms = {}
    for seconds in amounts[scale]:
        data = {"matches": math.ceil(seconds / 60), "seconds": min(seconds, 60), "render": True}
        arms[f"{seconds} s"] = Arm(recipe={"data": data}, codec="given")
    least, _, ample, most = arms
    claims = [
        better("With too little data, generation collapses.", most, least, "frames"),
        better("So does ARR.", most, least, "arr"),
        about_as_good("With enough, more leaves the pictures as they were.", ample, most),
        better("But ARR still climbs.", most, ample, "arr"),
    ]
    note = (
        "An arm is named for the play that its world model sees, in four views. The amounts are "
        "set by how often a run repeats them: the paper collapses beyond about 36 times, which "
        "lies between the second arm and the third, and the last is seen about once."
    )
    return ablation("data-scaling", "Figure 15", scale, arms, claims, note, GIVEN)


def model_scaling(scale: str) -> Experiment:
    stack, recipe = baseline(scale).world.stack, split(scale, 0.25, small=True)
    arms = {}
    for name, factor in {"tiny": 0.5, "small": 0.75, "medium": 1, "large": 1.5}.items():
        world = recipe["world"] | {"stack": resized(stack, factor)}
        arms[name] = Arm(recipe=recipe | {"world": world}, codec="given")
    claims = [
        *generates_better("A larger model generates better.", "large", "tiny"),
        better("Its features hold the ball's position better.", "large", "tiny", "ball_error"),
    ]
    note = (
        "The models have four views, after a warm start, and see as many views in each update as "
        "the baseline. The probe reads real clips."
    )
    probe = 2 if scale == "smoke" else 48
    return ablation("model-scaling", "Figure 16", scale, arms, claims, note, GIVEN, probe=probe)
