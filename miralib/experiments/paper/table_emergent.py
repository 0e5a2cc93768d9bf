"""`emergent` on the table: the model plays on, agrees with itself, holds still, and recovers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from miralib.config import Positive, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.simulator import described
from miralib.experiments.paper.table import AGREE, PLACED
from miralib.experiments.scores import Score, Subject, higher
from miralib.experiments.videos import table_moments, table_predictor
from miralib.table.layout import FPS, RIGHT, TEAMS
from miralib.table.moments import AHEAD, Moment, Predictor, aimless_keys, idle_kickoff, no_keys
from miralib.table.scores import Trials, by_match, prediction
from miralib.table.watching import watch

Test = Literal["withheld", "together", "idle", "slow"]
SLOW = 10, 40  # frames for which a slow player holds a choice of keys


@config
class TableEmergent:
    seconds: Positive = 12.0  # of play with all keys withheld
    tests: tuple[Test, ...] = get_args(Test)  # those to run

    scores: ClassVar[Mapping[str, Score]] = {
        "touches": higher("Touches of the puck, with all keys withheld", "a minute"),
        "goals": higher("Goals, with all keys withheld", "a minute"),
        **described([PLACED, AGREE]),
        "mended": higher("Players placed at 1 s, in a view whose context was noise", "share"),
        "slow": higher("Players placed at 1 s, with slow, uneven keys", "share"),
        "one_moves": higher("One player moves as told, and three idle ones stay, at 2 s", "share"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        predict, trials = table_predictor(subject, seed), Trials()
        for test in self.tests:
            trials |= getattr(self, test)(predict, table_moments(clips))
        return {name: by_match(each) for name, each in trials.items()}

    def withheld(self, predict: Predictor, moments: list[Moment]) -> Trials:
        play = watch(predict, [x.given(None) for x in moments], self.seconds).play()
        return {name: play[name] for name in ("touches", "goals")}

    def together(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """With every player's true keys: once as it was, and once with the first view spoilt."""
        found = prediction(predict, moments)
        mended = prediction(predict, [_first_view_to_noise(x) for x in moments], [1])[PLACED]
        return {PLACED: found[PLACED], AGREE: found[AGREE], "mended": mended[:, 0]}

    def idle(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """One player must move, or a frozen frame would pass."""
        starts = [_one_moves(x.match.seed) for x in moments]
        return {"one_moves": prediction(predict, starts, [2])["players_placed_2s"].min(-1)}

    def slow(self, predict: Predictor, moments: list[Moment]) -> Trials:
        slowly = [x.given(aimless_keys(x.match.seed, AHEAD, SLOW)) for x in moments]
        return {"slow": prediction(predict, slowly, [1])[PLACED]}


def _first_view_to_noise(moment: Moment) -> Moment:
    video = moment.video.copy()
    video[0] = np.random.default_rng(moment.match.seed).integers(256, size=video[0].shape)
    return replace(moment, video=video)


def _one_moves(seed: int) -> Moment:
    keys = no_keys(2 * FPS)
    keys[seed % len(TEAMS), :FPS, RIGHT] = True
    return idle_kickoff(seed, 2 * FPS).given(keys)


def _half_way(says: str, arm: str, score: str, aside: bool = False) -> Claim:
    """The arm is nearer to the simulator than to the frozen frame."""
    terms = {(arm, score): 1, ("real", score): -0.5, ("frozen", score): -0.5}
    return Claim(says, terms, aside=aside)


def emergent(scale: str) -> Experiment:
    clean = Arm(recipe={"data": {"noise": False}}, codec="given", prompt={"tests": ["idle"]})
    claims = [
        _half_way("Players whose keys are withheld keep after the puck.", "plain", "touches"),
        _half_way("The views agree on where the puck is.", "plain", AGREE),
        _half_way("It obeys slow, uneven keys.", "plain", "slow"),
        _half_way("A view that has turned to noise is pulled back.", "plain", "mended"),
        _half_way("A standing player moves only when acted on.", "clean", "one_moves"),
        _half_way("The same, trained with action noise.", "plain", "one_moves", aside=True),
    ]
    note = (
        "The paper trains on clean matches, and spoils no views. The given model was trained with "
        "action noise, which includes idling and slow keys, and with spoiled views, so it shows "
        "less than the paper does. The arm 'clean' has neither, one view and far less training."
    )
    arms, paper = {"plain": Arm(), "clean": clean}, "section 6.8, Figures 18 and 29"
    baseline, measure = table.baseline(scale), TableEmergent(seconds=1 if scale == "smoke" else 12)
    return table.experiment("emergent", paper, scale, baseline, arms, measure, claims, note)
