"""Experiments on what the table's recipe adds to the paper's. Their claims are this book's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from miralib.experiments.definition import Arm, Budget, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.ablation import BASELINE, LEARNED, NO_PREVIOUS, better, training
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.paper.table import AGREE, LASTS, PLACED

UNSPOILED = {"stages": {"multi": {"objective": {"spoiled_views": 0}}}}


def spoiled_views(scale: str) -> Experiment:
    recipe = table.recipe(scale)
    share = next(s.objective.spoiled_views for s in recipe.stages if s.name == "multi")
    later = {stage.name: None for stage in recipe.stages[2:]}
    arms = {
        "spoiled": Arm(recipe={"stages": later}),
        "unspoiled": Arm(recipe={"stages": UNSPOILED["stages"] | later}),
    }
    claims = [
        better("Spoiling makes the views agree on the puck.", "spoiled", "unspoiled", AGREE),
        table.within_margin("It costs little accuracy.", "spoiled", "unspoiled", aside=True),
    ]
    note = (
        "Both arms of a seed begin from one model of one view, and then train on four views for "
        f"as long. One has {share:.0%} of its views spoiled, and the other none, as in the paper."
    )
    return table.experiment(
        "spoiled-views", "", scale, recipe, arms, AgainstSimulator(), claims, note
    )


class Departure(NamedTuple):
    """One way in which the table's recipe differs from the paper's."""

    off: Mapping[str, Any]  # the changes that undo it, as in an arm's `recipe`
    score: str = PLACED  # that it is there to improve
    budget: Budget = "steps"  # "varied" if undoing it drops a stage


DEPARTURES = {
    "the least-squares bottleneck": Departure(LEARNED),
    "the previous latent": Departure(NO_PREVIOUS),
    "each view's order of keys": Departure({"world": {"key_order": None}}),
    "predicting the clean latent": Departure(
        {"world": {"predict": "velocity"}} | training(objective={"loss_on": "velocity"})
    ),
    "its own past": Departure(training(own_past=0), LASTS),
    "the noise shift": Departure(training(objective={"noise_shift": 1})),
    "noise on the previous latent": Departure(training(objective={"previous_noise": 0}), LASTS),
    "spoiled views": Departure(training(objective={"spoiled_views": 0}), AGREE),
    "the critic": Departure({"stages": {"polish": None}}, LASTS, "varied"),
    "Muon": Departure(  # at a third of the rates
        {
            "stages": {
                "single": {"fit": {"muon": False, "learning_rate": 0.003}},
                "multi": {"fit": {"muon": False, "learning_rate": 0.0013}},
                "polish": {"fit": {"muon": False, "learning_rate": 0.0003}},
            }
        }
    ),
    "the place embedding": Departure({"world": {"place_embedding": False}}),
}
LATE = {"smoke": 2, "cpu": 60}  # seconds


def departures(scale: str) -> Experiment:
    arms, claims = {"the recipe": BASELINE}, list[Claim]()
    for name, each in DEPARTURES.items():
        arms[arm := f"without {name}"] = Arm(recipe=each.off)
        says = f"The recipe is better with {name}."
        claims.append(better(says, "the recipe", arm, each.score, each.budget))
    note = (
        "Each arm undoes one departure from the paper, and is not tuned again. Without the "
        "previous latent there is no own past either, and less context noise."
    )
    recipe, measure = table.recipe(scale), AgainstSimulator(late=LATE[scale])
    return table.experiment("departures", "", scale, recipe, arms, measure, claims, note)
