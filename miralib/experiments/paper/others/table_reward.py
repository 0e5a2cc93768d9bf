"""`reward` on the table: has the least surprising future got the puck where physics has it?"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from miralib.config import Count, config
from miralib.data import record
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.others.common import schedule
from miralib.experiments.paper.others.reward import COUNTS, fault_scores, faults_noticed
from miralib.experiments.scores import SAMPLE, Control, Score, higher
from miralib.experiments.videos import table_moments, table_predictor
from miralib.model import Model
from miralib.reward import Reward, Windows, rate
from miralib.reward.jepa import JepaConfig
from miralib.reward.rewards import mean_surprise
from miralib.reward.search import expected_best, with_lead
from miralib.reward.table import FAULTS, stage
from miralib.reward.training import train_jepa
from miralib.table import FPS, VIEW_SIZE, Match, find_bodies
from miralib.table.instruments import PLACED, errors
from miralib.table.moments import Moment, Predictor
from miralib.table.scores import by_match, videos
from miralib.training.loop import UNWATCHED, Monitor
from miralib.training.optimiser import FitConfig

LOOK = 4  # frames from one look at the bodies to the next


class Rewarded(NamedTuple):
    """A model, and the cost that chooses among its futures."""

    model: Model
    cost: Reward


@config
class LearnReward:
    """A small JEPA learns from the bots' matches. The model stays as it is."""

    fit: FitConfig  # its updates and optimiser
    matches: Count  # that it learns from
    seconds: Count  # of each

    @property
    def steps(self) -> int:
        return self.fit.steps

    def identity(self) -> Any:
        return 1

    def __call__(self, before: Model, out: Path, monitor: Monitor = UNWATCHED) -> Rewarded:
        cfg, device = JepaConfig(width=128, size=VIEW_SIZE), before.codec.latent_std.device
        views = partial(_first_view, self.seconds)
        net = train_jepa(out, cfg, self.fit, views, self.matches, device, monitor)
        return Rewarded(before, mean_surprise(net.requires_grad_(False), Windows(), device))


def _first_view(seconds: int, seed: int) -> np.ndarray:
    return record(Match(seed), seconds * FPS).frames[:1]


@config
class TableSelection:
    """Futures with the true keys. The first view of each is rated, and judged by the simulator."""

    frames: Count = 2 * FPS  # of a future
    count: Count = COUNTS[-1]  # futures that are drawn for each clip

    scores: ClassVar[Mapping[str, Score]] = {
        **fault_scores(FAULTS),
        "random": higher("Puck placed, in a future that nothing chose", "share"),
        **{
            f"best_of_{n}": higher(f"Puck placed, in the least surprising of {n} futures", "share")
            for n in COUNTS[1:]
        },
        "oracle": higher("Puck placed, in the future that the simulator would choose", "share"),
        "random_kept": higher("All five bodies there, in a future that nothing chose", "share"),
        "best_kept": higher("All five bodies there, in the least surprising future", "share"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(
        self, subject: Rewarded | Control, clips: range, seed: int
    ) -> dict[str, np.ndarray]:
        moments = table_moments(clips, self.frames)
        if isinstance(subject, str):
            drawn, placed, kept = self._futures(table_predictor(subject, seed), moments)
            return {"random": placed, "random_kept": kept, SAMPLE: np.concatenate(drawn[:4])}
        costs, placed, kept = np.zeros((3, len(clips), self.count))
        shown = []
        for n in range(self.count):
            predict = table_predictor(subject.model, seed * self.count + n)
            drawn, placed[:, n], kept[:, n] = self._futures(predict, moments)
            led = (with_lead(x.video[0], one[None]) for x, one in zip(moments, drawn, strict=True))
            costs[:, n] = rate(subject.cost, np.concatenate(list(led)))
            shown.append(drawn[:4].copy())
        found = {"random": placed.mean(1), "oracle": placed.max(1), "random_kept": kept.mean(1)}
        for n in (n for n in COUNTS[1:] if n <= self.count):
            pairs = zip(costs, placed, strict=True)
            found[f"best_of_{n}"] = np.array([expected_best(*pair, n) for pair in pairs])
        best = costs.argmin(1)
        found["best_kept"] = kept[np.arange(len(clips)), best]
        found[SAMPLE] = np.concatenate([shown[n][clip] for clip, n in enumerate(best[:4])])
        return found | faults_noticed(subject.cost, [stage(each) for each in clips], FAULTS)

    def _futures(
        self, predict: Predictor, moments: Sequence[Moment]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One of each moment [M, T, H, W, 3], and its shares [M] of looks that are placed and kept.

        A look counts as placed only once the true puck has moved, so standing still earns nothing.
        """
        drawn = np.stack([x[0].copy() for x in videos(predict, moments, range(self.frames))])
        looks = slice(LOOK - 1, None, LOOK)
        truth = np.stack([x.truth[looks] for x in moments])
        off = errors(find_bodies(drawn[None, :, looks])[0], truth)
        starts = np.stack([x.match.places()[:1] for x in moments])
        moved = errors(truth[:, :, 0], starts) >= PLACED
        placed = by_match(np.where(moved, off[..., 0] < PLACED, np.nan))
        return drawn, placed, np.isfinite(off).all(-1).mean(1)


def rewards(scale: str) -> Experiment:
    smoke, arm = scale == "smoke", "small-jepa"
    baseline = table.recipe(scale)
    learn = LearnReward(
        fit=schedule(scale, 1500, 8, 0.001), matches=1 if smoke else 64, seconds=2 if smoke else 15
    )
    measure = TableSelection(frames=12, count=2) if smoke else TableSelection()

    def gains(says: str, score: str, over: str = "random", aside: bool = True) -> Claim:
        return Claim(says, {(arm, score): 1, (arm, over): -1}, above=table.MARGIN, aside=aside)

    best, least = f"best_of_{measure.count}", f"The least surprising of {measure.count} futures"
    claims = (
        gains(f"{least} has truer physics than a random pick.", best, aside=False),
        gains("It loses fewer bodies.", "best_kept", "random_kept"),
        gains("There is a truer future to be picked.", "oracle"),
        Claim(
            "The JEPA is surprised by broken physics.",
            {(arm, "faults"): 1},
            above=0.5 + table.MARGIN,
            aside=True,
        ),
        Claim("It is not taken in by a frozen clip.", {(arm, "frozen"): -1}, -0.5, aside=True),
    )
    note = (
        "The reward is a small JEPA that each seed trains on the bots' matches, and not V-JEPA 2. "
        f"Futures of {measure.frames / FPS:g} s come from the given model. The puck counts once "
        "the true one has moved. V-JEPA 2, the vision-language model and guidance by the gradient "
        "are arms of this experiment on the arena. Where the small JEPA misses the staged faults, "
        "a poor pick is its own failure, and says nothing against the paper."
    )
    arms, paper = {arm: Arm(further=(learn,))}, "Appendices A and B (WMReward)"
    return table.experiment("reward", paper, scale, baseline, arms, measure, claims, note)
