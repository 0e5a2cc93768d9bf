"""The instruments' figures for any predictor, against the true match.

A function gives figure -> trials [M, ...], with a row for each moment, in order. A trial is a view,
or a body in a view. NaN is no trial: a distance is that of a body which is there, and a share
counts a missing body as a failure. `by_match` takes each row's mean.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from miralib.errors import MiraError
from miralib.table import instruments
from miralib.table.finder import find_bodies
from miralib.table.instruments import PLACED, errors
from miralib.table.layout import FPS
from miralib.table.moments import GOAL_FRAMES, Moment, Predictor, no_keys, video_of

HORIZONS = (0.5, 1, 2, 4)  # seconds
BATCH = 16  # moments that a predictor gets at once
MOVING = 3.0  # pixels that a moving puck goes in half a second
Trials = dict[str, np.ndarray]


class Figure(NamedTuple):
    words: str
    unit: Literal["share", "pixels", "degrees"]
    higher_is_better: bool = True


# `prediction` gives these at each horizon, under names such as "players_placed_0.5s".
BY_HORIZON = {
    "players_placed": Figure("Players placed", "share"),
    "players_error": Figure("Players' error", "pixels", False),
    "puck_placed": Figure("Puck placed", "share"),
    "moved_puck_placed": Figure("A puck that has moved, placed", "share"),
    "puck_error": Figure("Puck's error", "pixels", False),
    "five_there": Figure("All five bodies there, once each", "share"),
    "five_there_moving": Figure("All five bodies there, and the puck moving", "share"),
    "views_agree": Figure("Views agree on the puck", "share"),
    "views_agree_moving": Figure("Views agree on a puck that is moving", "share"),
    "disagreement": Figure("Views' disagreement on a body", "pixels", False),
}
FIGURES = {
    f"{name}_{seconds:g}s": figure._replace(words=f"{figure.words}, at {seconds:g} s")
    for name, figure in BY_HORIZON.items()
    for seconds in HORIZONS
} | {
    "hit_error": Figure("Error in the puck's way after a hit", "degrees", False),
    "wrong_keys_cost": Figure("Error that wrong keys add to the players', at 1 s", "pixels"),
    "goal_shown": Figure("A goal shows in all views, and play restarts", "share"),
    "released_placed": Figure("Players placed, 2 s after all keys are let go", "share"),
    "released_error": Figure("Players' error, 2 s after all keys are let go", "pixels", False),
    "idle_players": Figure("Players still on their spots at an idle kickoff", "share"),
    "idle_puck": Figure("Puck still on its spot at an idle kickoff", "share"),
}


def prediction(
    predict: Predictor, moments: Sequence[Moment], horizons: Sequence[float] = HORIZONS
) -> Trials:
    """BY_HORIZON with the true keys. If they reach 1 s, "hit_error" and "wrong_keys_cost" too."""
    frames = _frames(horizons)
    found = _found(predict, moments, frames)
    trials = _judged(found, moments, frames, horizons)
    if FPS - 1 in frames:
        # Wrong keys are the moment's own last second, so they are as likely as the right ones.
        wrong = _found(predict, [x.given(_other_keys(x)) for x in moments], [FPS - 1])[:, :, 0]
        truth = np.stack([x.truth[None, FPS - 1] for x in moments])
        other, right = (_known(errors(x, truth)) for x in (wrong, found[:, :, FPS - 1]))
        trials["wrong_keys_cost"] = (other - right)[..., 1:]
    return trials


def constant_velocity(moments: Sequence[Moment], horizons: Sequence[float] = HORIZONS) -> Trials:
    """`prediction` for that baseline, which gives places and draws no pictures."""
    frames = _frames(horizons)
    lasts = (find_bodies(x.video[:, -2:]) for x in moments)
    found = np.stack([instruments.constant_velocity(x, frames[-1] + 1)[:, frames] for x in lasts])
    return _judged(found, moments, frames, horizons)


def goals(predict: Predictor, moments: Sequence[Moment | None]) -> Trials:
    """For the moments that `before_goal` gives."""
    shown = np.full(len(moments), np.nan)
    usable = {number: moment for number, moment in enumerate(moments) if moment}
    drawn = videos(predict, [*usable.values()], range(GOAL_FRAMES))
    shown[[*usable]] = [instruments.goal_shown(video) for video in drawn]
    return {"goal_shown": shown}


def released(predict: Predictor, moments: Sequence[Moment]) -> Trials:
    """All four players let go of their keys in the midst of play."""
    idle = [x.given(no_keys(2 * FPS)) for x in moments]
    error = _last_errors(predict, idle)[..., 1:]
    return {"released_placed": 1.0 * (error < PLACED), "released_error": _known(error)}


def idle(predict: Predictor, moments: Sequence[Moment]) -> Trials:
    """Whether bodies are within half a radius of their spots, at the end of an `idle_kickoff`."""
    stays = 1.0 * (_last_errors(predict, moments) < instruments.RESTARTED)
    return {"idle_players": stays[..., 1:], "idle_puck": stays[..., 0]}


def body_errors(predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]) -> np.ndarray:
    """[M, 4, len(frames), 5]: pixels from the true places, or infinity for a body that is lost."""
    truth = np.stack([x.truth[None, frames] for x in moments])
    return errors(_found(predict, moments, frames), truth)


def by_match(trials: np.ndarray) -> np.ndarray:
    """[M, ...] -> [M]: the mean of each match's trials, or NaN if it has none."""
    return np.ma.masked_invalid(trials.reshape(len(trials), -1)).mean(1).filled(np.nan)


def _frames(horizons: Sequence[float]) -> list[int]:
    """Those that are scored: each horizon's, the one half a second before, and a hit's second."""
    ends = [round(seconds * FPS) - 1 for seconds in horizons]
    hits = range(FPS if max(horizons) >= 1 else 0)
    return sorted({*ends, *(max(end - FPS // 2, 0) for end in ends), *hits})


def _judged(
    found: np.ndarray, moments: Sequence[Moment], frames: list[int], horizons: Sequence[float]
) -> Trials:
    """Of places [M, 4, len(frames), 5, 2]."""
    each = [dict(_figures(*pair, frames, horizons)) for pair in zip(found, moments, strict=True)]
    return {name: np.array([figures[name] for figures in each], float) for name in each[0]}


def _figures(
    found: np.ndarray, moment: Moment, frames: list[int], horizons: Sequence[float]
) -> Iterator[tuple[str, np.ndarray]]:
    truth = moment.truth
    for seconds in horizons:
        t = round(seconds * FPS) - 1
        now, before = (found[:, frames.index(x)] for x in (t, max(t - FPS // 2, 0)))
        error, apart = errors(now, truth[t]), instruments.disagreement(now)
        moved = errors(moment.match.places(), truth[t])[0] >= PLACED
        moving, five = _known(errors(now, before))[:, 0] >= MOVING, instruments.present(now).all(-1)
        figures = {
            "players_placed": error[:, 1:] < PLACED,
            "players_error": _known(error[:, 1:]),
            "puck_placed": error[:, 0] < PLACED,
            "moved_puck_placed": np.where(moved, error[:, 0] < PLACED, np.nan),
            "puck_error": _known(error[:, 0]),
            "five_there": five,
            "five_there_moving": five & moving,
            "views_agree": apart[0] < PLACED,
            "views_agree_moving": (apart[0] < PLACED) & moving.all(),
            "disagreement": _known(apart),
        }
        yield from ((f"{name}_{seconds:g}s", value) for name, value in figures.items())
    if FPS - 1 in frames:
        hit, none = instruments.first_hit(truth[:FPS]), np.full(len(found), np.nan)
        yield "hit_error", none if hit is None else instruments.hit_error(found, truth, hit)


def _other_keys(moment: Moment) -> np.ndarray:
    if (keys := moment.pressed).shape[1] < 2 * FPS:
        raise MiraError(f"Wrong keys need a moment with 2 s of keys, not {keys.shape[1]} frames.")
    return keys[:, -FPS:]


def videos(
    predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]
) -> Iterator[np.ndarray]:
    for start in range(0, len(moments), BATCH):
        yield from video_of(predict, moments[start : start + BATCH], frames)


def _found(predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]) -> np.ndarray:
    """[M, 4, len(frames), 5, 2]."""
    return np.stack([find_bodies(video) for video in videos(predict, moments, frames)])


def _last_errors(predict: Predictor, moments: Sequence[Moment]) -> np.ndarray:
    """[M, 4, 5], when the moments' keys run out."""
    return body_errors(predict, moments, [len(moments[0].truth) - 1])[:, :, 0]


def _known(distances: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(distances), distances, np.nan)
