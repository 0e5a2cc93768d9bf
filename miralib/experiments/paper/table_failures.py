"""`failures` on the table. "Agrees" means that our model slips where the paper's does."""

from collections.abc import Mapping
from random import Random
from typing import Any, ClassVar

import numpy as np

from miralib.config import Count, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.scores import SAMPLE, Score, Subject, higher, lower
from miralib.experiments.videos import table_moments, table_predictor
from miralib.table import FPS, Match
from miralib.table.finder import find_bodies, find_clock, find_goals, find_halos
from miralib.table.instruments import PLACED, RESTARTED, TOUCH, errors, present
from miralib.table.layout import BLOW, KICKOFF, PIXEL
from miralib.table.match import ROUND
from miralib.table.moments import (
    Moment,
    Predictor,
    before_goal,
    idle_kickoff,
    moment_at,
    no_keys,
    simulated,
    video_of,
)
from miralib.table.scores import Trials, body_errors, by_match, goals, videos

LOOK = 4  # frames from one look to the next. A goal's light lasts for more.
HALO = 30  # RGB levels, of which a true halo has about 70


@config
class TableFailures:
    seconds: Count = 4  # of a rollout. A kickoff's has 1, and a goal's lasts until play restarts.

    scores: ClassVar[Mapping[str, Score]] = {
        "puck_leaves": lower("Untouched pucks that are seen to leave their place", "share"),
        "puck_kept": higher("Untouched pucks that are still there at the end", "share"),
        "sets_off": lower("Players who set off unasked at a kickoff, within 1 s", "share"),
        "blows": lower("Time with a blow that nobody asked for", "share"),
        "clock_off": lower("Clocks over a second off, at the end", "share"),
        "clock_error": lower("Error of the clock, at the end", "s"),
        "players_kept": higher("Players who are there exactly once, at the end", "share"),
        "goal_shown": higher("A goal shows in all views, and play restarts", "share"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        predict, frames = table_predictor(subject, seed), self.seconds * FPS
        resting = [resting_puck(each, frames) for each in clips]
        off = body_errors(predict, resting, range(LOOK - 1, frames, LOOK))[..., 0]
        unasked = body_errors(predict, [held_back(each) for each in clips], [FPS - 1])[..., 1:]
        trials = {
            "puck_leaves": 1.0 * (np.isfinite(off) & (off >= PLACED)).any(2),
            "puck_kept": 1.0 * np.isfinite(off[:, :, -1]),
            "sets_off": 1.0 * (np.isfinite(unasked) & (unasked >= RESTARTED)),
            **self._play(predict, [_without_blows(x) for x in table_moments(clips, frames)]),
            **goals(predict, [before_goal(each) for each in clips]),
        }
        found = {name: by_match(each) for name, each in trials.items()}
        return found | {SAMPLE: np.concatenate(video_of(predict, resting[:4], range(frames))[:, 0])}

    def _play(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """In the first view. A clock counts if its round goes on, both there and in truth."""
        looks, each = range(LOOK - 1, self.seconds * FPS, LOOK), []
        both = (videos(x, moments, looks) for x in (predict, simulated))
        for moment, drawn, true in zip(moments, *both, strict=True):
            players, left = find_bodies(drawn[:1])[0, :, 1:], find_clock(true[0]) * ROUND / FPS
            halos = [find_halos(drawn[0], places) > HALO for places in players.swapaxes(0, 1)]
            due = find_clock(moment.video[0, -1]) * ROUND / FPS - self.seconds
            goes_on = abs(left[-1] - due) < 0.3 and not find_goals(drawn[:1]).any()
            error = abs(find_clock(drawn[0, -1]) * ROUND / FPS - left[-1])
            clock = (error, error > 1) if goes_on else (np.nan, np.nan)
            each.append((np.mean(halos), *clock, present(players[-1]).mean()))
        names = "blows", "clock_error", "clock_off", "players_kept"
        return dict(zip(names, np.array(each, float).T, strict=True))


def resting_puck(seed: int, frames: int) -> Moment:
    """Nobody moves, and the puck lies at a random place that is clear of the rail and the discs."""
    rng, spots = Random(seed), np.array(KICKOFF[1:]) / PIXEL
    while True:
        place = rng.randint(-26, 26), rng.randint(-14, 14)
        if errors(spots, np.array(place)).min() > TOUCH + 1:
            return idle_kickoff(seed, frames, place)


def held_back(seed: int) -> Moment:
    """The match's second kickoff has just been shown, and for a second nobody presses a key."""
    match = Match(seed)
    match.step()
    while not (match.events[-1].name == "KickoffEnded" and match.events[-1].frame):
        match.step()
    return moment_at(seed, match.frame + 1, 0).given(no_keys(FPS))


def _without_blows(moment: Moment) -> Moment:
    keys = moment.pressed.copy()
    keys[..., BLOW] = False
    return moment.given(keys)


def failures(scale: str) -> Experiment:
    def more(says: str, score: str, sign: int = 1, aside: bool = True) -> Claim:
        terms = {("plain", score): sign, ("real", score): -sign}
        return Claim(says, terms, above=table.MARGIN, aside=aside)

    claims = (
        more("A puck that is left alone moves, by over its radius.", "puck_leaves", aside=False),
        more("A player sets off unasked at the kickoff.", "sets_off"),
        more("A player blows unasked.", "blows"),
        more("The clock loses track.", "clock_off"),
        more("It slips at a goal.", "goal_shown", -1),
    )
    notes = (
        "Setting off stands for the paper's unasked boost, and a blow for its jump. The table "
        "draws no score and no replay, so a goal slips if a view lacks its light or the next "
        "kickoff. Nothing ever leaves a view, so no player can be forgotten.",
        "A frozen frame also loses the time and misses the goal, so those two claims decide "
        "nothing. The given model was trained with action noise, which includes idling.",
    )
    baseline, paper = table.recipe(scale), "section 6.9, Figures 19 and 20"
    arms, measure = {"plain": Arm()}, TableFailures(seconds=1 if scale == "smoke" else 4)
    return table.experiment("failures", paper, scale, baseline, arms, measure, claims, *notes)
