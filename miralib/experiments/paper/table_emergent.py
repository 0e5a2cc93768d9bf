"""`emergent` on the table: the model plays on, agrees with itself, holds still, and recovers."""

from collections.abc import Mapping
from dataclasses import replace
from random import Random
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from miralib.config import Count, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.simulator import described
from miralib.experiments.paper.table import AGREE, PLACED
from miralib.experiments.scores import Score, Subject, higher
from miralib.experiments.videos import table_moments, table_predictor
from miralib.table import instruments
from miralib.table.layout import DOWN, FPS, LEFT, RIGHT, TEAMS
from miralib.table.moments import Moment, Predictor, aimless_keys, idle_kickoff, no_keys
from miralib.table.scores import Trials, body_errors, by_match, prediction
from miralib.table.watching import RATE, Watched, watch

Test = Literal["withheld", "together", "idle", "slow"]
SLOW = 10, 40  # frames for which a slow player holds a choice of keys
IDLE = 2 * FPS  # frames


@config
class TableEmergent:
    seconds: Count = 12  # of play with all keys withheld
    tests: tuple[Test, ...] = get_args(Test)  # those to run

    scores: ClassVar[Mapping[str, Score]] = {
        "touches": higher("Seconds with a new touch of the puck, with all keys withheld", "share"),
        "touches_aimless": Score("Seconds with a new touch of the puck, with random keys", "share"),
        "goals": higher("Goals, with all keys withheld", "a minute"),
        **described([PLACED, AGREE]),
        "mended": higher("Players placed at 1 s, in a view whose context was noise", "share"),
        "slow": higher("Players placed at 1 s, with slow, uneven keys", "share"),
        "one_moves": higher("One player moves as told, and three idle ones stay, at 2 s", "share"),
    }

    def identity(self) -> Any:
        return 2

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        predict, trials = table_predictor(subject, seed), Trials()
        for test in self.tests:
            trials |= getattr(self, test)(predict, table_moments(clips))
        return {name: by_match(each) for name, each in trials.items()}

    def withheld(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """On so small a table random keys touch the puck too, and so they are the control."""
        random = [x.given(aimless_keys(x.match.seed, self.seconds * FPS)) for x in moments]
        absent = [x.given(None) for x in moments]
        alone, aimless = (watch(predict, each, self.seconds) for each in (absent, random))
        return {
            "touches": self._touched(alone),
            "touches_aimless": self._touched(aimless),
            "goals": alone.play()["goals"],
        }

    def _touched(self, watched: Watched) -> np.ndarray:
        """[M, seconds]. A second takes the look before it too, to tell a new touch from an old."""
        seconds = (watched.between(t - 1 / RATE, t + 1) for t in range(self.seconds))
        return np.stack([1.0 * (second.play()["touches"] > 0) for second in seconds], 1)

    def together(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """With every player's true keys: once as it was, and once with the first view spoilt."""
        found = prediction(predict, moments)
        mended = _players_placed(predict, [_first_view_to_noise(x) for x in moments], FPS)
        return {PLACED: found[PLACED], AGREE: found[AGREE], "mended": mended[:, 0]}

    def idle(self, predict: Predictor, moments: list[Moment]) -> Trials:
        """One player must move, or a frozen frame would pass."""
        starts = [_one_moves(x.match.seed) for x in moments]
        return {"one_moves": _players_placed(predict, starts, IDLE).min(-1)}

    def slow(self, predict: Predictor, moments: list[Moment]) -> Trials:
        slowly = [x.given(aimless_keys(x.match.seed, FPS, SLOW)) for x in moments]
        return {"slow": _players_placed(predict, slowly, FPS)}


def _players_placed(predict: Predictor, moments: list[Moment], frames: int) -> np.ndarray:
    """[M, views, players], after so many `frames`."""
    return 1.0 * (body_errors(predict, moments, [frames - 1])[:, :, 0, 1:] < instruments.PLACED)


def _first_view_to_noise(moment: Moment) -> Moment:
    video = moment.video.copy()
    video[0] = np.random.default_rng(moment.match.seed).integers(256, size=video[0].shape)
    return replace(moment, video=video)


def _one_moves(seed: int) -> Moment:
    """Each match has its own player, way, start and distance, so that its trial is its own."""
    rng, keys = Random(seed), no_keys(IDLE)
    way, start = rng.choice([[LEFT], [RIGHT], [DOWN], [LEFT, DOWN]]), rng.randrange(FPS // 2)
    keys[seed % len(TEAMS), start : start + rng.randint(12, FPS), way] = True
    return idle_kickoff(seed, IDLE).given(keys)


def _as_well(says: str, arm: str, score: str, reference: tuple[str, str] | None = None) -> Claim:
    """Within the margin of a `reference`: by default, of true physics from half a pixel out."""
    terms = {(arm, score): 1, reference or ("nudged", score): -1}
    return Claim(says, terms, above=-table.MARGIN, aside=True)


def emergent(scale: str) -> Experiment:
    tests = {"tests": ["idle", "slow"]}
    clean = Arm(recipe={"data": {"noise": False}}, codec="given", prompt=tests)
    claims = [
        Claim(
            "Players whose keys are withheld keep after the puck.",
            {("plain", "touches"): 1, ("plain", "touches_aimless"): -1},
            above=table.MARGIN,
        ),
        _as_well("They touch it about as often as the bots.", "plain", "touches"),
        _as_well("The views agree on where the puck is.", "plain", AGREE),
        _as_well("A view that has turned to noise recovers.", "plain", "mended", ("plain", PLACED)),
        _as_well("A standing player moves only when acted on.", "clean", "one_moves"),
        _as_well("So it does after training with action noise.", "plain", "one_moves"),
        _as_well("It obeys slow, uneven keys.", "clean", "slow"),
        _as_well("It obeys them after training with action noise.", "plain", "slow"),
    ]
    note = (
        "The paper trains on clean matches, and spoils no views. The given model was trained with "
        "action noise, which includes idling and slow keys, and with spoiled views, so it shows "
        "less than the paper does. The arm 'clean' has neither, one view and far less training. "
        "Its bots still have whims, in which they may stand for up to half a second."
    )
    arms, paper = {"plain": Arm(), "clean": clean}, "section 6.8, Figures 18 and 29"
    baseline, measure = table.baseline(scale), TableEmergent(seconds=1 if scale == "smoke" else 12)
    return table.experiment("emergent", paper, scale, baseline, arms, measure, claims, note)
