"""The table's report card: what a model does, beside the true game and beside its targets."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from miralib.data.checks import positive, whole
from miralib.device import describe
from miralib.metrics.bank import check_seeds
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.rows import check_sections, judged, run_sections
from miralib.metrics.table import sections
from miralib.metrics.table.predictors import check_table
from miralib.metrics.table.sections import TablePlan, Trial
from miralib.metrics.targets import ABOVE_ZERO, LONG, Target
from miralib.model import Model

QUICK = TablePlan(full=False, matches=16, rollouts=2, seconds=30)
FULL = TablePlan(full=True, matches=48, rollouts=4, seconds=LONG)
MAX_MATCHES, MAX_ROLLOUTS, MAX_SECONDS = 2000, 100, 3600  # each takes under a gigabyte
SECTIONS = {
    "prediction": sections.prediction,
    "keys": sections.keys,
    "goals": sections.goals,
    "idle": sections.idle,
    "self-play": sections.self_play,
}

PLAYERS = Target("prediction", "Players within a radius of the truth, at 1 s", 0.95, percent=True)
AGREE = Target("prediction", "Views agree on the puck, at 4 s", 0.98, percent=True)
TARGETS = {
    "players_placed_1s": PLAYERS,
    "moved_puck_placed_1s": Target(
        "prediction", "A puck that has moved, likewise", 0.75, percent=True
    ),
    "views_agree_4s": AGREE,
    f"self_play_five_there_{LONG}s": Target(
        "self-play",
        "All five bodies there, once each, in the last 30 s of five minutes of self-play",
        0.98,
        percent=True,
        needs=f"It needs --full or --seconds {LONG}.",
    ),
    "goal_shown": Target(
        "goals", "A goal shows in all views, and play restarts", 0.9, percent=True
    ),
    "arr": Target("keys", "ARR (colour probe)", 0.91),
    "scored_ratio": Target("self-play", "Goals of absent players, over the bots'", 0.5),
}
READER_TARGETS = {
    "players_placed_1s": PLAYERS._replace(least=0.8),
    "moved_puck_gain_1s": Target(
        "prediction", "A puck that has moved, less constant velocity's share", ABOVE_ZERO
    ),
    "views_agree_4s": AGREE._replace(least=0.9),
    "five_there_4s": Target(
        "prediction", "All five bodies there, once each, at 4 s", 0.9, percent=True
    ),
}


def table_card(
    model: Model,
    full: bool = False,
    *,
    matches: int | None = None,
    rollouts: int | None = None,
    seconds: float | None = None,
    seed: int = TEST_SEED,
    only: Sequence[str] = (),
    baselines: bool = True,
) -> dict[str, Any]:
    """Under "card", the "targets", the "reader_targets" and the "sections", as in `report_card`.

    What is not given is as in QUICK or FULL. `only` names the sections to run. Without `baselines`
    it measures only those that a target needs, which takes about half as long.
    """
    check_table(model)
    check_sections(only, [*SECTIONS])
    counts = {"matches": matches, "rollouts": rollouts, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in counts.items() if value is not None}
    plan = replace(FULL if full else QUICK, **given)
    plan = replace(
        plan,
        matches=whole("matches", plan.matches, 2, MAX_MATCHES),
        rollouts=whole("rollouts", plan.rollouts, 0, MAX_ROLLOUTS),
        seconds=positive("seconds", plan.seconds, MAX_SECONDS),
    )
    check_seeds(seed, max(plan.matches, plan.rollouts))
    if not model.codec.raw:
        _ = model.codec.extractor  # a failed download stops the card

    trial = Trial(model, plan, int(seed), baselines)
    found = run_sections(
        [*SECTIONS], only or [*SECTIONS], lambda name: SECTIONS[name](trial), bool(only)
    )
    targets = {"targets": judged(TARGETS, found), "reader_targets": judged(READER_TARGETS, found)}
    return {
        "settings": {"game": model.game, "seed": trial.seed},
        "sampling": asdict(model.sampling),
        "machine": describe(model.codec.latent_std.device, model.runtime.precision),
        "card": asdict(plan) | targets | {"sections": found},
    }


def figures(result: dict[str, Any]) -> dict[str, float]:
    """A card's values by name, without intervals and baselines."""
    rows = (row for section in result["card"]["sections"].values() for row in section["rows"])
    return {row["name"]: row["score"]["mean"] for row in rows if row["score"]}
