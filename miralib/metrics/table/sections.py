"""The sections of the table's card. Each runs instruments, and words their results as rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from miralib.errors import MiraError
from miralib.metrics.arr import accuracy, arr
from miralib.metrics.intervals import jackknife, share, summary
from miralib.metrics.rows import Row, Score, rows_by_key
from miralib.metrics.table.predictors import reconstructions, rollouts
from miralib.metrics.targets import LONG
from miralib.model import Model
from miralib.table import moments, scores
from miralib.table.layout import FPS
from miralib.table.moments import Moment, Predictor
from miralib.table.scores import FIGURES, Figure, Trials, by_match
from miralib.table.watching import watch

IDLE_SECONDS = 10  # which is within one round
WINDOW = 30  # seconds of self-play in each figure of its state: more than two rounds
WINDOW_ENDS = (5, 10, 30, 60, 120, 180, 240, LONG)
AIMLESS_SECONDS = 60  # at most, for the players who do not play
STATE = {
    "puck_there": Figure("The puck is there once", "share"),
    "players_there": Figure("A player is there once", "share"),
    "views_agree": Figure("Views agree on the puck", "share"),
    "puck_moving": Figure("The puck is moving", "share"),
}
PLAY = {
    "kickoffs": "Kickoffs a minute",
    "goals": "Goals a minute that light all views",
    "scored": "... with the puck at a goal's mouth",
    "touches": "Touches of the puck a minute",
    "nearest": "Pixels from the puck to the nearest player",
}


@dataclass(frozen=True)
class TablePlan:
    """How much the table's card measures."""

    full: bool
    matches: int  # each gives one moment at random, and one just before a goal
    rollouts: int  # of self-play, and of an idle kickoff
    seconds: float  # of each self-play


@dataclass(frozen=True, eq=False)
class Trial:
    """A model, and the matches from `seed` on that it is tried on."""

    model: Model
    plan: TablePlan
    seed: int
    baselines: bool = True

    @cached_property
    def moments(self) -> list[Moment]:
        return [moments.moment_of(self.seed + n) for n in range(self.plan.matches)]

    @cached_property
    def arms(self) -> dict[str, Predictor]:
        beside: dict[str, Predictor] = {
            "real": moments.simulated,
            "reconstructed": reconstructions(self.model),
            "nudged": moments.nudged,
            "frozen": moments.frozen,
        }
        return {"model": rollouts(self.model)} | (beside if self.baselines else {})


def prediction(trial: Trial) -> Iterator[Row]:
    arms = {name: scores.prediction(arm, trial.moments) for name, arm in trial.arms.items()}
    straight = scores.constant_velocity(trial.moments)
    # Its bodies are points, which cannot vanish or disagree.
    places = ("placed", "error")
    arms["constant velocity"] = {k: x for k, x in straight.items() if any(w in k for w in places)}
    yield from _rows(arms)
    name = "moved_puck_placed_1s"
    gain = summary(by_match(arms["model"][name]) - by_match(straight[name]))
    beside = {arm: share(arms[arm][name], few=True) for arm in ("model", "constant velocity")}
    measure = "A puck that has moved, placed at 1 s, less constant velocity's share"
    yield Row("moved_puck_gain_1s", measure, gain, _over(gain), beside, True)


def keys(trial: Trial) -> Iterator[Row]:
    """ARR over rollouts of 4 s. All of their frames are coded, so it takes fewer matches."""
    some, frames = trial.moments[: max(2, trial.plan.matches // 3)], range(moments.AHEAD)
    pressed, over = [x.causes() for x in some], f"{len(some)} matches"
    controls = {"shuffled_keys": "another match's keys", "frozen": "frozen"}
    if trial.baselines:
        real = accuracy(scores.videos(moments.simulated, some, frames), pressed)
        beside = {words: real[arm] for arm, words in controls.items()}
        yield Row("probe_map", "The colour probe's mAP on real video", real["map"], over, beside)
    arms = trial.arms["model"], reconstructions(trial.model)
    drawn, copied = (scores.videos(arm, some, frames) for arm in arms)
    found = arr(drawn, copied, pressed)
    # If the codec loses the keys, any rollout does as well as a reconstruction, and ARR is 1.
    ceiling = found["map_reconstructed"]["mean"]
    chance = np.mean([key["rate"] for key in found["keys"].values() if key["rate"]])
    if ceiling < (1 + chance) / 2:
        raise MiraError(
            f"The probe cannot read this codec's reconstructions: their mAP is {ceiling:.2f}, "
            f"and a guess gets {chance:.2f}."
        )
    beside = {words: found[arm] for arm, words in controls.items()}
    yield Row("arr", "ARR (colour probe), the mean over keys", found["arr"], over, beside)
    maps = {"reconstructed": found["map_reconstructed"]}
    yield Row("map_generated", "... the mAP on rollouts", found["map_generated"], over, maps)
    yield from rows_by_key(found)


def goals(trial: Trial) -> Iterator[Row]:
    before = [moments.before_goal(trial.seed + n) for n in range(trial.plan.matches)]
    return _rows({name: scores.goals(arm, before) for name, arm in trial.arms.items()})


def idle(trial: Trial) -> Iterator[Row]:
    arms = {name: arm for name, arm in trial.arms.items() if name != "nudged"}
    yield from _rows({name: scores.released(arm, trial.moments) for name, arm in arms.items()})
    if count := trial.plan.rollouts:
        still = [moments.idle_kickoff(trial.seed + n, IDLE_SECONDS * FPS) for n in range(count)]
        yield from _rows({name: scores.idle(arm, still) for name, arm in arms.items()})


def self_play(trial: Trial) -> Iterator[Row]:
    count, seconds = trial.plan.rollouts, trial.plan.seconds
    if not count:
        raise MiraError("It needs --rollouts 1 or more.")
    starts = [moments.moment_of(trial.seed + n, ahead=0).given(None) for n in range(count)]
    arms = {
        "model": watch(trial.arms["model"], starts, seconds),
        "bots": watch(moments.simulated, starts, seconds),
    }
    for end in [*(end for end in WINDOW_ENDS if end < seconds), seconds]:
        start = max(end - WINDOW, 0)
        states = {name: watched.between(start, end).state() for name, watched in arms.items()}
        figures = {"five_there": scores.BY_HORIZON["five_there"]}
        for key, figure in (figures | (STATE if end == seconds else {})).items():
            timed = figure._replace(words=f"{figure.words}, from {start:g} to {end:g} s")
            yield _row(f"self_play_{key}_{end:g}s", timed, {k: x[key] for k, x in states.items()})

    plays = {name: watched.play() for name, watched in arms.items()}
    if trial.baselines:
        short = min(seconds, AIMLESS_SECONDS)
        frames = round(short * FPS) + 1
        for name, given in {
            "random keys": [x.given(moments.aimless_keys(x.match.seed, frames)) for x in starts],
            "no keys": [x.given(moments.no_keys(frames)) for x in starts],
        }.items():
            plays[name] = watch(moments.simulated, given, short).play()
    over = f"{count} rollouts of {seconds:g} s"
    for key, words in PLAY.items():
        beside = {name: _mean(play[key]) for name, play in plays.items()}
        yield Row(key, words, beside.pop("model"), over, beside)
    for key, words in {"scored": "Goals at a goal's mouth", "touches": "Touches"}.items():
        ratios = {name: _ratio(play[key], plays["bots"][key]) for name, play in plays.items()}
        ratio, _ = ratios.pop("model"), ratios.pop("bots")
        yield Row(f"{key}_ratio", f"{words}, over the bots'", ratio, over, ratios)


def _rows(arms: Mapping[str, Trials]) -> Iterator[Row]:
    for name, figure in FIGURES.items():
        if name in arms["model"]:
            yield _row(name, figure, {arm: x[name] for arm, x in arms.items() if name in x})


def _row(name: str, figure: Figure, arms: Mapping[str, np.ndarray]) -> Row:
    """The "model" arm's trials, beside the others'."""
    percent = figure.unit == "share"
    beside = {arm: share(x, few=True) if percent else _mean(by_match(x)) for arm, x in arms.items()}
    score, words = beside.pop("model"), figure.words + ("" if percent else f" ({figure.unit})")
    return Row(name, words, score, _over(score), beside, percent)


def _mean(values: np.ndarray) -> Score:
    """Over matches. One alone has no interval."""
    known = values[~np.isnan(values)]
    return {"mean": round(float(known[0]), 4), "n": 1} if len(known) == 1 else summary(known)


def _ratio(counts: np.ndarray, bots: np.ndarray) -> Score:
    return jackknife(partial(_quotient, counts, bots), len(bots))["ratio"]


def _quotient(counts: np.ndarray, bots: np.ndarray, some: np.ndarray) -> dict[str, float]:
    return {"ratio": float(counts[some].sum() / bots[some].sum()) if bots[some].any() else np.nan}


def _over(score: Score) -> str:
    return f"{score['n']} match{'es' * (score['n'] != 1)}" if score else "too few matches"
