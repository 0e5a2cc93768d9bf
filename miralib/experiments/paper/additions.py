"""Experiments on what the table's recipe adds to the paper's. Their claims are this book's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from miralib.experiments.definition import Arm, Budget, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.ablation import (
    LEARNED,
    NO_PREVIOUS,
    PAPER_LOSSES,
    better,
    training,
)
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.paper.table import AGREE, KEPT, QUALITY
from miralib.experiments.plan import CODEC_FIELDS
from miralib.recipes.recipe import changed_recipe
from miralib.training import Recipe

# The reader's recipe, cut down so that its dozens of runs take hours and not days. A model this
# small needs more of its own past and an earlier bend in its loss, or it loses the puck.
SHORT = {
    "world": {"stack": {"width": 96, "layers": 3, "heads": 3, "kv_heads": 1, "time_every": 3}},
    "stages": {
        "*": {"matches": 20, "own_past": 0.75, "fit": {"ema": 0.98}, "objective": {"huber": 0.05}},
        "single": {"fit": {"steps": 800, "batch": 32, "learning_rate": 0.012}},
        "hard": {"fit": {"steps": 800, "batch": 32, "learning_rate": 0.011, "final_rate": 0.05}},
        "multi": {
            "fit": {"steps": 2000, "batch": 12, "learning_rate": 0.007},
            "objective": {"spoiled_views": 0.2},
        },
    },
    "sampling": {"knee": 0.3},
}
ONE_VIEW = {"world": {"players": 1}, "stages": {"multi": None}}
CLIPS = 48  # of `departures`, whose scoring would else take as long as its training
FIRST_CLIP = 500_000  # the ablations have other matches, since these results shaped their baseline


def short_recipe(scale: str) -> Recipe:
    recipe = table.recipe(scale)
    return recipe if scale == "smoke" else changed_recipe(recipe, SHORT)


def _arm(changes: Mapping[str, Any]) -> Arm:
    """With the given model's codec, unless the changes are to the codec."""
    of_codec = changes.keys() & {"codec", *CODEC_FIELDS}
    return Arm(recipe=changes, codec="shared" if of_codec else "given")


def spoiled_views(scale: str) -> Experiment:
    recipe = short_recipe(scale)
    arms = {"spoiled": _arm({}), "unspoiled": _arm(training(objective={"spoiled_views": 0}))}
    claims = [
        better("Spoiling makes the views agree on the puck.", "spoiled", "unspoiled", AGREE),
        table.within_margin("It costs little accuracy.", "spoiled", "unspoiled", aside=True),
    ]
    note = (
        "Both arms of a seed begin from one small model of one view, and then train on four views "
        f"for as long. One spoils {recipe.stages[-1].objective.spoiled_views:.0%} of the views. "
        "The other spoils none, as in the paper."
    )
    measure = AgainstSimulator(tiled=True)
    whole = table.experiment("spoiled-views", "", scale, recipe, arms, measure, claims, note)
    return replace(whole, first_clip=FIRST_CLIP)


class Departure(NamedTuple):
    """One way in which the table's recipe differs from the paper's."""

    off: Mapping[str, Any]  # the changes that undo it, as in an arm's `recipe`
    score: str = QUALITY  # that it is there to improve


def departures_of(recipe: Recipe) -> dict[str, Departure]:
    """Those that a `recipe` of one view makes, whatever its stages."""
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
        "the previous latent": Departure(NO_PREVIOUS),
        "each view's order of keys": Departure({"world": {"key_order": None}}),
        "predicting the clean latent": Departure(
            {"world": {"predict": "velocity"}} | training(objective={"loss_on": "velocity"})
        ),
        "its own past": Departure(training(own_past=0), KEPT),
        "the noise shift": Departure(training(objective={"noise_shift": 1})),
        "noise on the previous latent": Departure(training(objective={"previous_noise": 0}), KEPT),
        "hard clips": Departure(training(hard_clips=0), KEPT),
        "the Huber loss": Departure(training(objective={"huber": 0}), KEPT),
        "Muon": Departure({"stages": adam}),
        "the place embedding": Departure({"world": {"place_embedding": False}}),
        "the short window": Departure({"world": {"stack": stack}, "stages": longer}),
        "AdaLN before attention": Departure({"world": {"stack": {"modulate_attention": False}}}),
        "withholding keys by the clip": Departure(
            training(objective={"absent_steps": 0.1, "absent_clips": 0})
        ),
        "the least-squares bottleneck": Departure(LEARNED),
        "the codec's own losses": Departure({"codec_stage": {"loss": codec_loss}}),
    }
    return {name: x for name, x in known.items() if changed_recipe(recipe, x.off) != recipe}


def departures(scale: str) -> Experiment:
    recipe = changed_recipe(short_recipe(scale), ONE_VIEW)
    arms, claims = {"the recipe": _arm({})}, list[Claim]()
    for name, each in departures_of(recipe).items():
        arms[arm := f"without {name}"] = _arm(each.off)
        # The given codec's updates are not counted, though it had as many.
        budget: Budget = "steps" if arms[arm].codec == "given" else "varied"
        says = f"The recipe is better with {name}."
        claims.append(better(says, "the recipe", arm, each.score, budget))
    note = (
        "Each arm undoes one departure from the paper in a small model of one view, and is not "
        "tuned again. Without the previous latent there is no own past either, and less context "
        "noise. Without the order of keys a view has its own player's alone, as in the paper. "
        "AdamW has a third of Muon's rates. Without the short window, clips and the window are "
        "twice as long, batches half as large, and a view has a register. The last two arms train "
        "a codec for as long as the shipped one, which all others have."
    )
    whole = table.experiment(
        "departures", "", scale, recipe, arms, AgainstSimulator(), claims, note
    )
    return replace(whole, clips=min(whole.clips, CLIPS), first_clip=FIRST_CLIP)
