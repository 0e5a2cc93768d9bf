"""`emergent`: the model plays on, keeps its views in agreement, holds still, and recovers."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from miralib.config import Positive, changed, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import situations
from miralib.experiments.paper.common import (
    NOTE,
    PLAIN_AND_GUIDED,
    each_clip,
    with_guided,
)
from miralib.experiments.paper.situations import GLANCE, PLAYERS, Situation, go_on, length, truth
from miralib.experiments.scores import Score, Subject, higher, lower
from miralib.files import file_hash
from miralib.metrics import spotter
from miralib.metrics.objects import driving_trials, object_trials
from miralib.metrics.spotter_geometry import car_places, wrapped
from miralib.training import load_recipe

Test = Literal["withheld", "together", "idle", "slow"]
Scores = dict[str, np.ndarray]
CHANCE = 90.0  # degrees between two headings that have nothing to do with each other


@config
class Emergent:
    """Rollouts of `seconds`, judged on their second half. Driving gets half as long again."""

    seconds: Positive = 2.0
    tests: tuple[Test, ...] = get_args(Test)  # those to run

    scores: ClassVar[Mapping[str, Score]] = {
        "speed": higher("Speed of cars whose keys are withheld", "units a second"),
        "ball_in_view": higher("Time for which such cars see the ball", "share"),
        "agree": higher("Pairs of views that put the ball in one place", "share"),
        "agree_by_chance": Score("Such pairs from different matches", "share"),
        "idle_move": lower("How far a standing car goes with no key", "units"),
        "driven_move": higher("How far it goes with the forward key", "units"),
        "heading": lower("Error in heading, with the bots' keys", "degrees"),
        "slow_heading": lower("Error in heading, with slow, uneven keys", "degrees"),
        "spoilt_heading": lower("Error in heading, after a context of noise", "degrees"),
    }

    def identity(self) -> Any:
        return 1, file_hash(spotter.WEIGHTS)

    def __call__(self, subject: Subject, clips: range, seed: int) -> Scores:
        found: Scores = {}
        for test in self.tests:
            found |= getattr(self, test)(subject, clips, seed)
        return found

    def withheld(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.in_play(each, length(1.5 * self.seconds)) for each in clips]
        drawn = go_on(subject, cases, 1, seed, absent=range(PLAYERS))
        found = driving_trials(drawn[:, :, drawn.shape[2] // 3 :])  # at first, a car only coasts
        return {name: found[name] for name in ("speed", "ball_in_view")}

    def together(self, subject: Subject, clips: range, seed: int) -> Scores:
        """With every player's true keys: once as it was, and once with the first view spoilt."""
        cases = [situations.in_play(each, length(self.seconds)) for each in clips]
        drawn = _late(go_on(subject, cases, GLANCE, seed))
        spoilt = _late(go_on(subject, cases, GLANCE, seed, spoil=situations.first_view_to_noise))
        real, masks = _late_truth(subject, cases)
        strangers = np.stack([np.roll(drawn[:, view], view, 0) for view in range(PLAYERS)], 1)
        return {
            "agree": _agreement(drawn, masks),
            "agree_by_chance": _agreement(strangers, masks),
            "heading": _heading_error(drawn, real),
            "spoilt_heading": _heading_error(spoilt[:, :1], real[:, :1]),
        }

    def idle(self, subject: Subject, clips: range, seed: int) -> Scores:
        found = {}
        for name, driven in {"idle_move": False, "driven_move": True}.items():
            cases = [situations.standstill(each, length(self.seconds), driven) for each in clips]
            ends = go_on(subject, cases, 2, seed)[:, :, [0, -1]]
            places = car_places(spotter.load_spotter().poses(ends))
            found[name] = each_clip(np.linalg.norm(places[:, :, 1] - places[:, :, 0], axis=-1))
        return found

    def slow(self, subject: Subject, clips: range, seed: int) -> Scores:
        cases = [situations.in_play(each, length(self.seconds), slow=True) for each in clips]
        drawn = _late(go_on(subject, cases, GLANCE, seed))
        return {"slow_heading": _heading_error(drawn, _late_truth(subject, cases)[0])}


def _late(video: np.ndarray) -> np.ndarray:
    return video[:, :, video.shape[2] // 2 :]


def _late_truth(subject: Subject, cases: list[Situation]) -> tuple[np.ndarray, np.ndarray]:
    views, masks = truth(cases, GLANCE, situations.view_size(subject))
    return _late(views), _late(masks)


def _agreement(video: np.ndarray, masks: np.ndarray) -> np.ndarray:
    moments = [object_trials(video[:, :, t], masks[:, :, t]) for t in range(video.shape[2])]
    return each_clip(np.stack([moment["views_agree"] for moment in moments], 1))


def _heading_error(video: np.ndarray, real: np.ndarray) -> np.ndarray:
    shown, true = (spotter.load_spotter().poses(frames)[..., 3] for frames in (video, real))
    return each_clip(np.degrees(abs(wrapped(shown - true))))


def _holds_still(arm: str, says: str, aside: bool = False) -> Claim:
    """A model that moves nothing, whatever the keys, does not pass."""
    return Claim(says, {(arm, "driven_move"): 0.25, (arm, "idle_move"): -1}, aside=aside)


def emergent(scale: str) -> Experiment:
    """Most bounds lie half way from a control to the simulator."""
    baseline = load_recipe(scale)
    matches, steps = {"smoke": (1, 2), "cpu": (6, 800), "gpu": (200, 20_000)}[scale]
    alone = {"players": 1, "matches": None, "objective": {"guided": 0}}
    stage = changed(baseline.stages[0], alone | {"fit": {"steps": steps, "decay": 0.5}})
    clean = {
        "data": {"matches": matches, "noise": False, "render": True},
        "world": {"players": 1},
        "stages": [asdict(stage)],
        "guide": None,
    }
    idling = Arm(recipe=clean, codec="given", sampling={"steps": 4}, prompt={"tests": ["idle"]})
    return Experiment(
        name="emergent",
        paper="section 6.8, Figures 18 and 29",
        scale=scale,
        baseline=baseline,
        arms=PLAIN_AND_GUIDED | {"clean": idling},
        measure=Emergent(seconds=0.4 if scale == "smoke" else 2.0),
        clips={"smoke": 2, "cpu": 24, "gpu": 128}[scale],
        claims=(
            *with_guided(
                Claim(
                    "A car whose keys are withheld keeps moving.",
                    {("plain", "speed"): 1, ("real", "speed"): -0.5},
                ),
                Claim(
                    "It keeps after the ball.",
                    {("plain", "ball_in_view"): 1, ("real", "ball_in_view"): -0.5},
                ),
                Claim(
                    "The views agree on where the ball is.",
                    {
                        ("plain", "agree"): 1,
                        ("real", "agree"): -0.5,
                        ("plain", "agree_by_chance"): -0.5,
                    },
                ),
                Claim(
                    "It obeys slow, uneven keys.",
                    {("frozen", "slow_heading"): 0.5, ("plain", "slow_heading"): -1},
                ),
                Claim(
                    "It obeys them about as well as the bots' keys.",
                    {("plain", "slow_heading"): 1, ("plain", "heading"): -1},
                    above=-math.inf,
                    below=15,
                ),
                Claim(
                    "A view that has turned to noise is pulled back.",
                    {("plain", "spoilt_heading"): 1, ("plain", "heading"): -0.5},
                    above=-math.inf,
                    below=CHANCE / 2,
                ),
            ),
            _holds_still("clean", "A standing car moves only when acted on."),
            *with_guided(_holds_still("plain", "The same, trained with action noise.", True)),
        ),
        notes=(
            NOTE,
            "The paper trains on clean matches. Both of those arms were trained with action noise, "
            "which includes idling and slow keys, so they show less than the paper does. The arm "
            "'clean' was trained without it, on one view and for far less long.",
        ),
    )
