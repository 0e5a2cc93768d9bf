"""The ablations of budgets: between one view and four, of data, and of the model's size."""

import math
from dataclasses import asdict
from typing import Any

from miralib.config import changed
from miralib.experiments.definition import Arm, Experiment
from miralib.experiments.paper.ablation import (
    GIVEN,
    Setting,
    ablation,
    about_as_good,
    better,
    generates_better,
    resized,
    training,
)
from miralib.experiments.paper.table import AGREE, OBEYS, PROBE, QUALITY, wins, within_margin
from miralib.game import TABLE

MATCHES = {"smoke": (1, 2, 3, 4), "cpu": (1, 3, 10, 30)}  # of `data-scaling` on the table


def split(on: Setting, single: float, budget: int = 1, small: bool = False) -> dict[str, Any]:
    """A recipe that spends the share `single` of its views alone, and the rest four at a time.

    Those come in a quarter as many updates, or with `small` in batches of a quarter as many clips.
    """
    (stage,), steps = on.baseline.stages, budget * on.steps
    batch = max(1, stage.fit.batch // 4) if small else stage.fit.batch
    alone = round(single * steps)
    together = round((1 - single) * steps * stage.fit.batch / (4 * batch))
    stages = [changed(stage, {"fit": {"steps": alone}})] if alone else []
    if together:
        fit = {"steps": together, "batch": batch, "seed": 1}
        stages.append(changed(stage, {"name": "multi", "players": 4, "fit": fit}))
    return {"world": {"players": stages[-1].players}, "stages": [asdict(s) for s in stages]}


def multiplayer_budget(on: Setting) -> Experiment:
    shares, small = (0, 0.25, 0.5, 0.75, 1), on.game == TABLE
    arms = {
        f"{share:.0%}" + (budget > 1) * ", double": Arm(recipe=split(on, share, budget, small))
        for budget, some in {1: shares, 2: on.pick(shares, shares[:2])}.items()
        for share in some
    }
    arms |= on.pick(  # the table's baseline reads all four players' keys, and the arena's does not
        {"100%, all keys": Arm(recipe={"world": {"other_keys": 3}})},
        {"100%, own keys": Arm(recipe={"world": {"key_order": None}})},
    )
    arena = [
        *generates_better("A warm start beats four views from scratch.", "25%", "0%", "flops"),
        about_as_good(
            "With twice the budget, scratch catches up.",
            "0%, double",
            "25%, double",
            budget="flops",
        ),
    ]
    table = [
        wins("A warm start beats four views from scratch.", "25%", "0%", QUALITY, "flops"),
        within_margin("With twice the budget, scratch catches up.", "0%, double", "25%, double"),
        wins("Views that are drawn together agree better.", "25%", "100%", AGREE, "flops"),
    ]
    note = (
        "An arm is named for the share of its views that it trains on alone. An update on four "
        "views counts as four. "
    ) + on.pick(
        "'100%, all keys' is one view that reads all four players' keys.",
        "Its batch has a quarter of the clips, so arms of one budget have as many updates. "
        "'100%, own keys' is one view that reads its own player's keys alone.",
    )
    return ablation(
        "multiplayer-budget", "Figures 14 and 22", on, arms, on.pick(arena, table), note
    )


def data_scaling(on: Setting) -> Experiment:
    if on.game == TABLE:
        return _data_scaling_on_table(on)
    amounts = {"smoke": (1, 2, 3, 4), "cpu": (10, 30, 120, 1800), "gpu": (540, 1560, 6120, 92_160)}
    arms = {}
    for seconds in amounts[on.scale]:
        data = {"matches": math.ceil(seconds / 60), "seconds": min(seconds, 60), "render": True}
        arms[f"{seconds} s"] = Arm(recipe={"data": data} | training(matches=None), codec="given")
    least, _, ample, most = arms
    arena = [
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
    return ablation("data-scaling", "Figure 15", on, arms, arena, note, GIVEN)


def _data_scaling_on_table(on: Setting) -> Experiment:
    counts, seconds = MATCHES[on.scale], on.baseline.data.seconds if on.baseline.data else 0
    arms = {f"{n * seconds:g} s": Arm(recipe=training(matches=n)) for n in counts}
    least, _, ample, most = arms
    claims = [
        wins("With too little data, generation collapses.", most, least),
        wins("With enough, obedience to the keys still climbs.", most, ample, OBEYS),
    ]
    note = (
        "An arm is named for the play that its world model sees, in four views. Each has the "
        "baseline's codec, which has seen more."
    )
    return ablation("data-scaling", "Figure 15", on, arms, claims, note)


def model_scaling(on: Setting) -> Experiment:
    stack, recipe = on.baseline.world.stack, split(on, 0.25, small=True)
    arms = {}
    for name, factor in {"tiny": 0.5, "small": 0.75, "medium": 1, "large": 1.5}.items():
        world = recipe["world"] | {"stack": resized(stack, factor)}
        arms[name] = Arm(
            recipe=recipe | {"world": world}, codec="shared" if on.game == TABLE else "given"
        )
    arena = [
        *generates_better("A larger model generates better.", "large", "tiny"),
        better("Its features hold the ball's position better.", "large", "tiny", "ball_error"),
    ]
    table = [
        wins("A larger model generates better.", "large", "tiny"),
        wins("Its features hold the puck's place better.", "large", "tiny", PROBE),
    ]
    note = (
        "The models have four views, after a warm start, and see as many views in each update as "
        "the baseline. The probe reads real clips."
    )
    probe = 2 if on.scale == "smoke" else 48
    notes = note, *on.pick([GIVEN], [])
    return ablation(
        "model-scaling", "Figure 16", on, arms, on.pick(arena, table), *notes, probe=probe
    )
