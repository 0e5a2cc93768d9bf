"""What the experiments on the table share: their baseline, their matches and their margin."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict

from miralib.config import changed
from miralib.errors import MiraError
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.scores import Measure
from miralib.game import TABLE
from miralib.training import Recipe, load_recipe

CLIPS = {"smoke": 2, "cpu": 128}
FIRST_CLIP = 500_000  # no recipe was tuned on the matches from this seed on
STEPS = {"smoke": 16, "cpu": 3200}  # multiples of 16, so that budgets split evenly

# The scores that decide claims. A frozen frame does badly in each.
PLACED, OBEYS, LASTS = "players_placed_1s", "wrong_keys_cost", "playing_late"
QUALITY = "bodies_placed"
AGREE = "views_agree_moving_4s"
MARGIN = 0.05  # of the players placed, within which two arms count as alike


def recipe(scale: str) -> Recipe:
    """That of `miralib train --game table`."""
    if scale not in CLIPS:
        raise MiraError(f"Experiments on the table run at {' or '.join(CLIPS)} scale, not {scale}.")
    return load_recipe(scale, game=TABLE)


def baseline(scale: str) -> Recipe:
    """The ablations' model: the table's codec, and its stage of one view trained to an end."""
    whole = recipe(scale)
    fit = {"steps": STEPS[scale], "decay": 0.7, "final_rate": 0.05}
    stage = changed(whole.stages[0], {"fit": fit, "objective": {"spoiled_views": 0}})
    changes = {"decoder_stage": None, "world": {"players": 1}, "stages": [asdict(stage)]}
    return changed(whole, changes)


def experiment(
    name: str,
    paper: str,
    scale: str,
    baseline: Recipe,
    arms: Mapping[str, Arm],
    measure: Measure,
    claims: Iterable[Claim],
    *notes: str,
) -> Experiment:
    return Experiment(
        name=name,
        paper=paper,
        game=TABLE,
        scale=scale,
        baseline=baseline,
        arms=arms,
        measure=measure,
        clips=CLIPS[scale],
        first_clip=FIRST_CLIP,
        claims=tuple(claims),
        notes=notes,
    )


def within_margin(says: str, arm: str, other: str, aside: bool = False) -> Claim:
    """`arm` places about as many players as `other`, or more."""
    return Claim(says, {(arm, PLACED): 1, (other, PLACED): -1}, above=-MARGIN, aside=aside)
