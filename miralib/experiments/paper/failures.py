"""`failures`: does our model slip where the paper's does? "Agrees" means that it does."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from miralib.arena import FPS
from miralib.arena.field import BALL_RADIUS
from miralib.config import Positive, config
from miralib.experiments.definition import Claim, Experiment
from miralib.experiments.paper import situations
from miralib.experiments.paper.common import (
    NOTE,
    PLAIN_AND_GUIDED,
    each_clip,
    with_guided,
)
from miralib.experiments.paper.hud import read_clock, read_goals, read_replay
from miralib.experiments.paper.situations import GLANCE, PLAYERS, go_on, length, truth, view_size
from miralib.experiments.scores import Score, Subject, higher, lower
from miralib.files import file_hash
from miralib.keys import BOOST, JUMP
from miralib.metrics import action_probe, spotter
from miralib.metrics.counterfactuals import drawn_ball
from miralib.metrics.objects_rule import is_there, should_show
from miralib.metrics.spotter_geometry import sightings
from miralib.training import load_recipe

Test = Literal["resting", "kickoff", "play", "goal"]
Scores = dict[str, np.ndarray]
AWAY = FPS // GLANCE  # glances: a car that comes back has been out of view for a second


@config
class Failures:
    """Rollouts of `seconds`. A kickoff's is half as long, and a goal's three quarters."""

    seconds: Positive = 4.0
    tests: tuple[Test, ...] = get_args(Test)  # those to run

    scores: ClassVar[Mapping[str, Score]] = {
        "ball_move": lower("How far an untouched ball goes, if it is still seen", "units"),
        "ball_kept": higher("Rollouts that still show an untouched ball", "share"),
        "boost": lower("Time with a boost that nobody asked for", "share"),
        "jump": lower("Time with a jump that nobody asked for", "share"),
        "clock_first": lower("Clocks over a second off, after 0.2 s", "share"),
        "clock_last": lower("Clocks over a second off, at the end", "share"),
        "score_in_play": lower("Wrong scores after 1 s of play", "share"),
        "score_after_goal": lower("Wrong scores 1 s after a goal", "share"),
        "replay": higher("Frames of a replay with its banner, and the ball as it was", "share"),
        "cars_stay": higher("Cars shown, of those that should never have left", "share"),
        "cars_return": higher("Cars shown, of those due back after 1 s away", "share"),
    }

    def identity(self) -> Any:
        return 1, file_hash(spotter.WEIGHTS), file_hash(action_probe.WEIGHTS)

    def __call__(self, subject: Subject, clips: range, seed: int) -> Scores:
        found: Scores = {}
        for test in self.tests:
            found |= getattr(self, test)(subject, clips, seed)
        return found

    def resting(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.standstill(each, length(self.seconds)) for each in clips]
        ends = go_on(subject, cases, GLANCE, seed)[:, :, [0, -1]]
        first, last = drawn_ball(ends.swapaxes(1, 2)).swapaxes(0, 1)
        kept = np.where(np.isnan(first[:, 0]), np.nan, ~np.isnan(last[:, 0]))
        return {"ball_move": np.linalg.norm(last - first, axis=-1), "ball_kept": kept}

    def kickoff(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.kickoff(each, length(self.seconds / 2)) for each in clips]
        read = action_probe.shipped_probe().read(go_on(subject, cases, 1, seed)) > 0
        return {"boost": each_clip(read[..., BOOST]), "jump": each_clip(read[..., JUMP])}

    def play(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.in_play(each, length(self.seconds)) for each in clips]
        drawn = go_on(subject, cases, GLANCE, seed)
        real, masks = truth(cases, GLANCE, view_size(subject))
        off = abs(read_clock(drawn) - read_clock(real)) > 1
        true = sightings(masks)
        stay, back = comings(should_show(true)[..., 1:], true.patches[..., 1:])
        shown = sightings(spotter.load_spotter().labels(drawn)).patches[..., 1:] > 0
        return {
            "clock_first": each_clip(off[:, :, 0]),
            "clock_last": each_clip(off[:, :, -1]),
            "score_in_play": _wrong_score(drawn, real),
            "cars_stay": each_clip(np.where(stay, shown, np.nan)),
            "cars_return": each_clip(np.where(back, shown, np.nan)),
        }

    def goal(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.goal(each, length(0.75 * self.seconds)) for each in clips]
        drawn = go_on(subject, cases, GLANCE, seed)
        real, masks = truth(cases, GLANCE, view_size(subject))
        true, seen = sightings(masks), sightings(spotter.load_spotter().labels(drawn))
        right = read_replay(drawn) & is_there(seen, true)[..., 0]
        due = read_replay(real) & should_show(true)[..., 0]
        return {
            "score_after_goal": _wrong_score(drawn, real),
            "replay": each_clip(np.where(due, right, np.nan)),
        }


def comings(due: np.ndarray, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the other cars that are `due` in a view never left it, and which are back.

    `patches` counts what the true view shows of each. All are [B, P, glances, cars].
    """
    others, there = ~np.eye(PLAYERS, dtype=bool)[:, None], patches > 0
    gone, returned = np.zeros_like(there[:, :, 0], int), np.zeros_like(there)
    for t in range(1, there.shape[2]):
        gone = np.where(there[:, :, t - 1], 0, gone + 1)
        seen_before = there[:, :, :t].any(2)
        returned[:, :, t] = returned[:, :, t - 1] | (there[:, :, t] & seen_before & (gone >= AWAY))
    return due & others & np.logical_and.accumulate(there, 2), due & others & returned


def _wrong_score(drawn: np.ndarray, real: np.ndarray) -> np.ndarray:
    second = min(FPS // GLANCE, drawn.shape[2]) - 1
    return each_clip((read_goals(drawn[:, :, second]) != read_goals(real[:, :, second])).any(-1))


def _more(says: str, score: str, than: tuple[str, str], by: float = 0.0) -> Claim:
    return Claim(says, {("plain", score): 1, than: -1}, above=by)


def failures(scale: str) -> Experiment:
    return Experiment(
        name="failures",
        paper="section 6.9, Figures 19 and 20",
        scale=scale,
        baseline=load_recipe(scale),
        arms=PLAIN_AND_GUIDED,
        measure=Failures(seconds=0.4 if scale == "smoke" else 4.0),
        clips={"smoke": 2, "cpu": 32, "gpu": 128}[scale],
        claims=with_guided(
            _more(
                "A ball that is left alone moves, here by over its own width.",
                "ball_move",
                ("real", "ball_move"),
                by=2 * BALL_RADIUS,
            ),
            _more("A car boosts unasked at the kickoff.", "boost", ("real", "boost")),
            Claim(
                "It sometimes jumps unasked.",
                {("plain", "jump"): 1, ("real", "jump"): -1},
                aside=True,
            ),
            _more("The clock loses track.", "clock_last", ("plain", "clock_first")),
            _more("The score slips at a goal.", "score_after_goal", ("plain", "score_in_play")),
            Claim(
                "A replay does not show the goal that was scored.",
                {("real", "replay"): 0.5, ("plain", "replay"): -1},
                aside=True,
            ),
            Claim(
                "With four views, cars that leave a view are mostly not lost.",
                {("plain", "cars_return"): 1, ("real", "cars_return"): -0.5},
            ),
        ),
        notes=(
            NOTE,
            "Two claims have no say. The paper's unasked jumps, 30 in 40 minutes, are too rare for "
            "these clips to show. And the book's recipes cut replays out of the training data.",
            "The action probe learnt from real video, so some of what it reads in a rollout may be "
            "its own error. No model of one view is tested, so neither are cars that merge with "
            "the ball.",
        ),
    )
