"""Experiments on what the table's recipe adds to the paper's. Their claims are this book's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.ablation import (
    BASELINE,
    LEARNED,
    NO_PREVIOUS,
    PAPER_LOSSES,
    better,
    training,
)
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.paper.table import AGREE, LASTS, QUALITY
from miralib.recipes.recipe import changed_recipe
from miralib.training import Recipe

UNSPOILED = training(objective={"spoiled_views": 0})
LATE = {"smoke": 2, "cpu": 60}  # seconds


def spoiled_views(scale: str) -> Experiment:
    recipe = table.recipe(scale)
    arms = {"spoiled": BASELINE, "unspoiled": Arm(recipe=UNSPOILED)}
    claims = [
        better("Spoiling makes the views agree on the puck.", "spoiled", "unspoiled", AGREE),
        table.within_margin("It costs little accuracy.", "spoiled", "unspoiled", aside=True),
    ]
    shares = [f"{x:.0%}" for stage in recipe.stages if (x := stage.objective.spoiled_views)]
    note = (
        "Both arms of a seed begin from one model of one view, and then train on four views for "
        f"as long. One is the reader's recipe, which spoils {', then '.join(shares)} of the views. "
        "The other spoils none, as in the paper."
    )
    measure = AgainstSimulator(late=LATE[scale], tiled=True)
    return table.experiment("spoiled-views", "", scale, recipe, arms, measure, claims, note)


class Departure(NamedTuple):
    """One way in which the table's recipe differs from the paper's."""

    off: Mapping[str, Any]  # the changes that undo it, as in an arm's `recipe`
    score: str = QUALITY  # that it is there to improve


def departures_of(recipe: Recipe) -> dict[str, Departure]:
    """Those that `recipe` makes, whatever its stages."""
    adam = {
        stage.name: {"fit": {"muon": False, "learning_rate": stage.fit.learning_rate / 3}}
        for stage in recipe.stages
    }
    longer = {  # as many latents in an update
        stage.name: {"latents": 2 * stage.latents, "fit": {"batch": max(2, stage.fit.batch // 2)}}
        for stage in recipe.stages
    }
    stack = {"window": 2 * recipe.stages[0].latents, "time_every": 4, "registers": 1}
    codec_loss = PAPER_LOSSES | {"l2_weight": 0, "latent_noise": 0}
    known = {
        "the least-squares bottleneck": Departure(LEARNED),
        "the previous latent": Departure(NO_PREVIOUS),
        "each view's order of keys": Departure({"world": {"key_order": None}}),
        "predicting the clean latent": Departure(
            {"world": {"predict": "velocity"}} | training(objective={"loss_on": "velocity"})
        ),
        "its own past": Departure(training(own_past=0), LASTS),
        "the noise shift": Departure(training(objective={"noise_shift": 1})),
        "noise on the previous latent": Departure(training(objective={"previous_noise": 0}), LASTS),
        "spoiled views": Departure(UNSPOILED, AGREE),
        "hard clips": Departure(training(hard_clips=0), LASTS),
        "the Huber loss": Departure(training(objective={"huber": 0}), LASTS),
        "Muon": Departure({"stages": adam}),
        "the place embedding": Departure({"world": {"place_embedding": False}}),
        "the short window": Departure({"world": {"stack": stack}, "stages": longer}),
        "AdaLN before attention": Departure({"world": {"stack": {"modulate_attention": False}}}),
        "withholding keys by the clip": Departure(
            training(objective={"absent_steps": 0.1, "absent_clips": 0})
        ),
        "the codec's own losses": Departure({"codec_stage": {"loss": codec_loss}}),
    }
    return {name: x for name, x in known.items() if changed_recipe(recipe, x.off) != recipe}


def departures(scale: str) -> Experiment:
    recipe, arms, claims = table.recipe(scale), {"the recipe": BASELINE}, list[Claim]()
    for name, each in departures_of(recipe).items():
        arms[arm := f"without {name}"] = Arm(recipe=each.off)
        says = f"The recipe is better with {name}."
        claims.append(better(says, "the recipe", arm, each.score))
    note = (
        "Each arm undoes one departure from the paper, and is not tuned again. Without the "
        "previous latent there is no own past either, and less context noise. AdamW has a third of "
        "Muon's rates. Without the short window, clips and the window are twice as long, batches "
        "half as large, every fourth layer attends over time, and a view has a register."
    )
    measure = AgainstSimulator(late=LATE[scale])
    return table.experiment("departures", "", scale, recipe, arms, measure, claims, note)
