"""`generalisation` on the table: each kind of play, judged against the simulator."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from miralib.config import Count, config
from miralib.experiments.definition import Arm, Budget, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.others.common import schedule
from miralib.experiments.paper.others.generalisation import SETS
from miralib.experiments.scores import SAMPLE, Score, Subject, higher
from miralib.experiments.videos import table_predictor
from miralib.generalisation.table import TableRepeats, TableWalk
from miralib.generalisation.tuning import FineTune
from miralib.table import FPS, Match
from miralib.table.instruments import PLACED
from miralib.table.moments import Moment, moment_of, video_of
from miralib.table.scores import HORIZONS, body_errors, by_match

KINDS: dict[str, type[Match]] = {"bots": Match, "walker": TableWalk, "repeats": TableRepeats}


@lru_cache(maxsize=len(SETS))
def held_out(kind: str, clips: range, frames: int) -> list[Moment]:
    """One of each match of that kind, with its players' keys for so many `frames`."""
    return [moment_of(seed, frames, KINDS[kind]) for seed in clips]


@config
class TableTransfer:
    seconds: Count = 4  # of a rollout with the true keys

    scores: ClassVar[Mapping[str, Score]] = {
        **{
            kind: higher(f"Players and puck placed on {about}, mean of the times", "share")
            for kind, about in SETS.items()
        },
        **{
            f"{kind}_{t:g}s": higher(f"Players and puck placed on {about}, at {t:g} s", "share")
            for kind, about in SETS.items()
            for t in HORIZONS
        },
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        predict, times = table_predictor(subject, seed), [t for t in HORIZONS if t <= self.seconds]
        found, samples = {}, []
        for kind in SETS:
            moments = held_out(kind, clips, self.seconds * FPS)
            off = body_errors(predict, moments, [round(t * FPS) - 1 for t in times])
            placed = 1.0 * (off < PLACED)
            found[kind] = by_match(placed)
            found |= {f"{kind}_{t:g}s": by_match(placed[:, :, n]) for n, t in enumerate(times)}
            samples.append(video_of(predict, moments[:1], range(self.seconds * FPS))[0, 0])
        return found | {SAMPLE: np.concatenate(samples)}


def generalisation(scale: str) -> Experiment:
    smoke, baseline, margin = scale == "smoke", table.recipe(scale), table.MARGIN
    last = baseline.stages[-1]

    def tuned(*kinds: Any) -> Arm:
        stage = FineTune(
            on=kinds,
            fit=schedule(scale, 500, 24, 0.003, muon=True, momentum=0.9),
            matches=1 if smoke else 32,
            seconds=1 if smoke else 20,
            objective=last.objective,
            own_past=last.own_past,
        )
        return Arm(further=(stage,))

    def lead(
        says: str, arm: str, other: str, score: str, by: float = margin, aside: bool = True
    ) -> Claim:
        budget: Budget = "varied" if "base" in (arm, other) else "steps"
        return Claim(says, {(arm, score): 1, (other, score): -1}, by, budget=budget, aside=aside)

    def worse_on(kind: str) -> Claim:
        """Each kind of play has its own ceiling, which is taken off."""
        terms = {("base", "bots"): 1, ("base", kind): -1}
        ceilings = {("nudged", "bots"): -1, ("nudged", kind): 1}
        return Claim(f"A model does worse on {SETS[kind]}.", terms | ceilings, margin, aside=True)

    claims = (
        lead("Tuning on the walker forgets the bots' play.", "bots", "walker", "bots", aside=False),
        worse_on("walker"),
        worse_on("repeats"),
        lead("Tuning on the walker helps there.", "walker", "base", "walker"),
        lead("But it does worse on cycles and reverses.", "base", "walker", "repeats"),
        lead("Tuning on both forgets less.", "both", "walker", "bots"),
        lead("And does about as well on the walker.", "both", "walker", "walker", -margin),
    )
    arms = {"base": Arm(), "walker": tuned("walker"), "both": tuned("bots", "walker")}
    arms["bots"] = tuned("bots")
    notes = (
        "An arm is named for what it was tuned on. Forgetting is judged beside 'bots', which is "
        "tuned for as long, so that what tuning itself costs is not counted. The paper recommends "
        "'both' and does not test it.",
        "The walker never sprints or blows. The given model learned from bots with whims and "
        "action noise, so random keys are less new to it than the paper's walker is to Oasis.",
    )
    measure, paper = TableTransfer(seconds=1 if smoke else 4), "Table 1 (Savva)"
    return table.experiment("generalisation", paper, scale, baseline, arms, measure, claims, *notes)
