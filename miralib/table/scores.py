"""Every instrument's figure for a predictor, on moments of matches that no dataset holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from random import Random

import numpy as np

from miralib.errors import MiraError
from miralib.table import instruments
from miralib.table.finder import find_bodies
from miralib.table.instruments import PLACED, errors
from miralib.table.layout import FPS
from miralib.table.match import CELEBRATION, Match

CONTEXT = 16  # frames that a predictor is shown
HORIZONS = (FPS // 2, FPS, 2 * FPS, 4 * FPS)  # in frames
GOAL_LEAD = 4  # the frames, or one more, by which a goal's moment comes before it


@dataclass(frozen=True, eq=False)
class Moment:
    """A match, stopped just before an even frame, as a stream is after a whole latent frame."""

    video: np.ndarray  # uint8 [4, CONTEXT, H, W, 3], of which the last frame shows `match`
    keys: np.ndarray  # bool [4, CONTEXT - 1, 6], which led from each of those frames to the next
    match: Match  # for references alone: a model must not look at it


# A moment and bool keys [4, T, 6] -> the T frames that those cause, uint8 [4, T, H, W, 3].
Predictor = Callable[[Moment, np.ndarray], np.ndarray]


def simulated(moment: Moment, keys: np.ndarray) -> np.ndarray:
    """The truth."""
    return np.stack([match.render() for match in _played(moment.match.branch(), keys)], 1)


def nudged(moment: Moment, keys: np.ndarray) -> np.ndarray:
    """The ceiling: perfect physics, from places that are half a pixel out."""
    start = moment.match.nudged(moment.match.seed)
    return np.stack([match.render() for match in _played(start, keys)], 1)


def frozen(moment: Moment, keys: np.ndarray) -> np.ndarray:
    """The floor: the last frame, for ever."""
    return moment.video[:, -1:].repeat(keys.shape[1], 1)


def moment_at(seed: int, frame: int) -> Moment:
    """The bots' match of that `seed`, at `frame`."""
    if frame < CONTEXT - 1 or frame % 2 == 0:
        raise MiraError(f"A moment is at an odd frame, {CONTEXT - 1} or later, not at {frame}.")
    match, views, keys = Match(seed), [], []
    for _ in range(frame - CONTEXT + 1):
        match.step()
    for _ in range(CONTEXT - 1):
        views.append(match.render())
        keys.append(match.bot_keys())
        match.step()
    return Moment(np.stack([*views, match.render()], 1), np.stack(keys, 1), match)


def score(
    predictors: Mapping[str, Predictor], seeds: Iterable[int]
) -> dict[str, dict[str, list[float]]]:
    """Predictor -> figure -> its value in each match that has one.

    A match gives one moment at random, and one just before its first goal. Shares are of views and
    bodies, and a distance is the mean over those that are there. No dataset has a seed under a
    million.
    """
    values: dict[str, dict[str, list[float]]] = {name: {} for name in predictors}
    for seed in seeds:
        moment = moment_at(seed, Random(seed).randrange(CONTEXT - 1, 30 * FPS, 2))
        goal = _before_goal(seed)
        for name, predict in predictors.items():
            for figure, value in chain(_figures(predict, moment), _goal_figure(predict, goal)):
                if len(finite := value[np.isfinite(value)]):
                    values[name].setdefault(figure, []).append(float(finite.mean()))
    return values


def _goal_figure(predict: Predictor, moment: Moment | None) -> Iterator[tuple[str, np.ndarray]]:
    if moment is not None:
        keys = _bot_keys(moment.match, GOAL_LEAD + CELEBRATION + 6)
        shown = instruments.goal_shown(_predicted(predict, moment, keys))
        yield "A goal shows in all views, and play restarts", np.array([shown])


def _figures(predict: Predictor, moment: Moment) -> Iterator[tuple[str, np.ndarray]]:
    keys = _bot_keys(moment.match, HORIZONS[-1])
    video, now = _predicted(predict, moment, keys), moment.match.places()
    truth = np.array([match.places() for match in _played(moment.match.branch(), keys)])
    straight = instruments.constant_velocity(find_bodies(moment.video[:, -2:]), len(truth))
    for frames in HORIZONS:
        t, when = frames - 1, f"{frames / FPS:g} s"
        found = find_bodies(video[:, t])
        error, baseline = errors(found, truth[t]), errors(straight[:, t], truth[t])
        yield f"Players' error in pixels, {when}", error[:, 1:]
        yield f"Puck's error in pixels, {when}", error[:, 0]
        yield f"Players placed, {when}", error[:, 1:] < PLACED
        yield f"Players placed by constant velocity, {when}", baseline[:, 1:] < PLACED
        yield f"Puck placed, {when}", error[:, 0] < PLACED
        if errors(now, truth[t])[0] >= PLACED:
            yield f"Moved puck placed, {when}", error[:, 0] < PLACED
            yield f"Moved puck placed by constant velocity, {when}", baseline[:, 0] < PLACED
        yield f"All five there once, {when}", instruments.present(found).min(-1)
        apart = instruments.disagreement(found)
        yield f"Views' disagreement in pixels, {when}", apart
        yield f"Views agree on the puck, {when}", apart[:1] < PLACED

    second = find_bodies(video[:, :FPS])
    if (frame := instruments.first_hit(truth[:FPS])) is not None:
        yield "A hit's error in degrees", instruments.hit_error(second, truth, frame)
    # Wrong keys are those of three seconds later, so they are as likely as the right ones.
    wrong = find_bodies(_predicted(predict, moment, keys[:, -FPS:])[:, -1])
    right, other = (errors(x, truth[FPS - 1])[:, 1:] for x in (second[:, -1], wrong))
    both = np.isfinite(right + other)
    yield "Pixels that wrong keys add to the players' error, 1 s", other[both] - right[both]


def _predicted(predict: Predictor, moment: Moment, keys: np.ndarray) -> np.ndarray:
    video, shape = predict(moment, keys), (*keys.shape[:2], *moment.video.shape[2:])
    if video.shape != shape:
        raise MiraError(f"The predictor gave video of shape {[*video.shape]}, not {[*shape]}.")
    return video


def _before_goal(seed: int) -> Moment | None:
    """None if the first minute has no goal."""
    match = Match(seed)
    while match.frame < 60 * FPS:
        match.step()
        if match.phase == "goal":
            frame = (match.frame - GOAL_LEAD - 1) | 1
            return moment_at(seed, frame) if frame >= CONTEXT - 1 else None
    return None


def _bot_keys(match: Match, frames: int) -> np.ndarray:
    match, keys = match.branch(), []
    for _ in range(frames):
        keys.append(match.bot_keys())
        match.step()
    return np.stack(keys, 1)


def _played(match: Match, keys: np.ndarray) -> Iterator[Match]:
    for held in keys.swapaxes(0, 1):
        match.step(held)
        yield match
