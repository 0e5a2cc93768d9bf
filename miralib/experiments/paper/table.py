"""What the experiments on the table share: their baseline, their matches and their margin."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from miralib.config import parse
from miralib.errors import MiraError
from miralib.experiments.definition import Arm, Budget, Claim, Experiment
from miralib.experiments.scores import Measure
from miralib.formats import RECIPE
from miralib.game import TABLE
from miralib.recipes.recipe import changed_recipe
from miralib.store import read_json
from miralib.training import Recipe, load_recipe

CLIPS = {"smoke": 2, "cpu": 128}
FIRST_CLIP = 600_000  # no recipe was tuned on the matches from this seed on
SMOKE = {
    "data": {"matches": 4, "seconds": 1},
    "codec": {"decoder": {"width": 32, "layers": 1, "heads": 2}},
    "codec_stage": {"fit": {"steps": 6, "batch": 2}},
    "world": {"stack": {"width": 32, "layers": 2, "heads": 2, "kv_heads": 1}},
    "stages": {"*": {"fit": {"steps": 16, "batch": 4}}},  # 16, so that budgets split evenly
}

# The scores that decide claims. A frozen frame does badly in each.
PLACED, OBEYS, LASTS = "players_placed_1s", "wrong_keys_cost", "playing_late"
QUALITY, KEPT = "bodies_placed", "bodies_kept"
AGREE = "views_agree_moving_4s"
PROBE = "puck_probe_error"
# One threshold divides a win from "about as good", so that no gap counts as both.
MARGIN = 0.05  # of a share
MARGINS = {OBEYS: 0.5, PROBE: -0.5}  # in pixels, and below 0 where less is better


def recipe(scale: str) -> Recipe:
    """That of `miralib train --game table`."""
    _check(scale)
    return load_recipe(scale, game=TABLE)


def baseline(scale: str) -> Recipe:
    """The ablations' model of one view. It has a file of its own, so that it stays as it is."""
    _check(scale)
    path = Path(__file__).with_name("table-baseline.json")
    whole = parse(Recipe, read_json(path, format=RECIPE), path)
    return changed_recipe(whole, SMOKE) if scale == "smoke" else whole


def _check(scale: str) -> None:
    if scale not in CLIPS:
        raise MiraError(f"Experiments on the table run at {' or '.join(CLIPS)} scale, not {scale}.")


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


def wins(
    says: str, winner: str, loser: str, score: str = QUALITY, budget: Budget = "steps"
) -> Claim:
    """`winner` leads by the score's margin or more. So a lead that is surely less disagrees."""
    margin = MARGINS.get(score, MARGIN)
    sign = 1 if margin > 0 else -1
    terms = {(winner, score): sign, (loser, score): -sign}
    return Claim(says, terms, above=abs(margin), budget=budget)


def within_margin(says: str, arm: str, other: str, aside: bool = False) -> Claim:
    """`arm` places about as many bodies as `other`, or more."""
    return Claim(says, {(arm, QUALITY): 1, (other, QUALITY): -1}, above=-MARGIN, aside=aside)
