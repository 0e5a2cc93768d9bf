"""The report card: every instrument on one bank of rollouts, and the targets beside the results."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from miralib.data import Dataset
from miralib.data.checks import whole
from miralib.errors import MiraError
from miralib.game import TABLE, check_arena
from miralib.metrics import sections
from miralib.metrics.bank import MAX_CLIPS, Bank, check_seeds
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.evaluate import about, basics
from miralib.metrics.held_out import held_out
from miralib.metrics.networks import network
from miralib.metrics.perceptual import measure
from miralib.metrics.rows import Row, check_sections, judged, run_sections
from miralib.metrics.sections import CardPlan
from miralib.metrics.table.card import table_card
from miralib.metrics.targets import LONG, TARGETS
from miralib.model import Model

QUICK = CardPlan(
    full=False,
    clips=16,
    matches=10,
    rollouts=3,
    seconds=10,
    networks=("dinov2-small", "resnet50-motion"),
    perceptual=("resnet18", "dinov2-small"),
    every=10,
    moments=2,
)
FULL = CardPlan(
    full=True,
    clips=64,
    matches=48,
    rollouts=8,
    seconds=LONG,
    networks=("dinov2-small", "resnet50", "resnet50-motion"),
    perceptual=QUICK.perceptual,
    every=5,
    moments=3,
)
INSTRUMENTS = {
    "reconstruction": sections.reconstruction,
    "distances": sections.distances,
    "drift": sections.drifting,
    "keys": sections.keys,
    "objects": sections.objects,
    "steering": sections.steering,
    "hits": sections.hits,
    "driving": sections.driven,
    "state": sections.state,
}
SECTIONS = ("basics", *INSTRUMENTS)
ANY_GAME = ("basics", "reconstruction", "distances", "drift")  # the others need the simulator
FULL_ONLY = "state"  # its probe must first be fitted to the model


def report_card(
    model: Model,
    full: bool = False,
    *,
    clips: int | None = None,
    matches: int | None = None,
    rollouts: int | None = None,
    seconds: float | None = None,
    seed: int = TEST_SEED,
    networks: Sequence[str] = (),
    perceptual: Sequence[str] = (),
    only: Sequence[str] = (),
    data: str | Path | Dataset | None = None,
) -> dict[str, Any]:
    """What `evaluate` returns, and under "card" the "targets" and the instruments' "sections".

    What is not given is as in QUICK or FULL. `only` names the sections to run. An instrument that
    cannot judge the model leaves a "note" that says why, and the others go on.

    A model of another game is scored as `evaluate` says. Its card has the sections ANY_GAME, and
    no targets, which were set for the arena. A model of the table gets `table_card`.
    """
    if model.game == TABLE:
        unused = {"clips": clips is not None, "networks": networks, "perceptual": perceptual}
        for name, value in (unused | {"data": data is not None}).items():
            if value:
                raise MiraError(
                    f"The table's card takes no --{name}. It reads new matches by their colours."
                )
        return table_card(
            model, full, matches=matches, rollouts=rollouts, seconds=seconds, seed=seed, only=only
        )
    counts = {"clips": clips, "matches": matches, "rollouts": rollouts, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in counts.items() if value is not None}
    names = {"networks": networks, "perceptual": perceptual}
    given |= {name: tuple(dict.fromkeys(value)) for name, value in names.items() if value}
    plan = replace(FULL if full else QUICK, **given)
    if clips is not None and matches is None:  # fewer clips ask for a smaller card
        plan = replace(plan, matches=min(plan.matches, whole("clips", clips, 2)))
    unseen = held_out(model, data, seed)
    bank = Bank(model, plan.matches, plan.rollouts, plan.seconds, seed, plan.moments, unseen)
    bank = bank.fitted()
    plan = replace(plan, matches=bank.matches, rollouts=bank.rollouts)
    if unseen:  # about as many samples of each stretch as four views at 20 fps give
        plan = replace(plan, every=max(1, plan.every * model.players * model.fps // (4 * 20)))
    offered = ANY_GAME if unseen else SECTIONS
    chosen = only or [name for name in offered if full or name != FULL_ONLY]
    _check(plan, bank, chosen)

    result = about(bank, plan.clips)

    def run(name: str) -> Iterable[Row]:
        if name != "basics":
            return INSTRUMENTS[name](bank, plan)
        result.update(basics(bank, plan.clips))
        return sections.basic_rows(result, bank.unit)

    found = run_sections(offered, chosen, run, bool(only), vital=["basics"])
    plan = replace(plan, clips=result["settings"]["clips"])
    targets = judged({} if unseen else TARGETS, found)
    return result | {"card": asdict(plan) | {"targets": targets, "sections": found}}


def _check(plan: CardPlan, bank: Bank, chosen: Sequence[str]) -> None:
    """Stop now for what would spoil the card an hour later: a bad name, or a failed download."""
    check_seeds(bank.seed, whole("clips", plan.clips, 2, MAX_CLIPS))
    check_sections(chosen, SECTIONS)
    for name in chosen:
        if name not in ANY_GAME:
            check_arena(bank.model, f"The section {name!r}")
    for name in plan.networks if {"distances", "drift"} & set(chosen) else ():
        network(name, bank.device)
    for name in plan.perceptual if "reconstruction" in chosen else ():
        measure(name, bank.device)
    bank.check_memory(instruments=set(chosen) != {"basics"})
    _ = bank.model.codec.extractor
