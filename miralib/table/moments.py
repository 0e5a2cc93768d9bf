"""Moments of the bots' matches to predict from, and the predictors that a model is set beside."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

import numpy as np

from miralib.errors import MiraError
from miralib.table.bots import random_keys
from miralib.table.layout import FPS, KEYS, PIXEL, TEAMS
from miralib.table.match import CELEBRATION, Match

CONTEXT = 16  # frames that a predictor is shown
AHEAD = 4 * FPS  # frames of keys that a moment has, unless others are asked for
GOAL_LEAD = 4  # the frames, or one more, by which a goal's moment comes before it
GOAL_FRAMES = GOAL_LEAD + CELEBRATION + 6  # from there until play has restarted


@dataclass(frozen=True, eq=False)
class Moment:
    """A match, stopped just before an even frame, as a stream is after a whole latent frame."""

    video: np.ndarray  # uint8 [4, CONTEXT, H, W, 3], of which the last frame shows `match`
    keys: np.ndarray  # bool [4, CONTEXT - 1, 6], which led from each of those frames to the next
    match: Match  # for references alone: a model must not look at it
    # Bool [4, T, 6], whose row t causes frame t after the context. With None all four players are
    # absent: a model plays them itself, and in the simulator the bots do.
    future: np.ndarray | None

    def given(self, future: np.ndarray | None) -> "Moment":
        """The same past with other keys to come."""
        return replace(self, future=future)

    @property
    def pressed(self) -> np.ndarray:
        """The `future`, which it must have."""
        if self.future is None:
            raise MiraError("This needs a moment with keys, and its players are absent.")
        return self.future

    def causes(self) -> np.ndarray:
        """The `future` as a clip's keys, whose row t causes frame t + 1. The last row is empty."""
        return np.concatenate([self.pressed[:, 1:], no_keys(1)], 1)

    @cached_property
    def truth(self) -> np.ndarray:
        """[T, 5, 2]: the places that the `future` leads to."""
        frames = range(self.pressed.shape[1])
        return np.array([match.places() for match in self.played(self.match.branch(), frames)])

    def played(self, match: Match, frames: Iterable[int]) -> Iterator[Match]:
        """`match` at each of the rising `frames`, with this moment's keys."""
        done = 0
        for frame in frames:
            for t in range(done, frame + 1):
                match.step(None if self.future is None else self.future[:, t])
            done = frame + 1
            yield match


# M moments, and the rising numbers of the frames that are wanted, from 0 for the first after the
# context -> each of those frames in turn, uint8 [M, 4, H, W, 3].
Predictor = Callable[[Sequence[Moment], Sequence[int]], Iterable[np.ndarray]]


def simulated(moments: Sequence[Moment], frames: Sequence[int]) -> Iterator[np.ndarray]:
    """The truth."""
    return _rendered(x.played(x.match.branch(), frames) for x in moments)


def nudged(moments: Sequence[Moment], frames: Sequence[int]) -> Iterator[np.ndarray]:
    """The ceiling: perfect physics, from places that are half a pixel out."""
    return _rendered(x.played(x.match.nudged(x.match.seed), frames) for x in moments)


def frozen(moments: Sequence[Moment], frames: Sequence[int]) -> list[np.ndarray]:
    """What doing nothing earns: the last frame, for ever."""
    return [np.stack([x.video[:, -1] for x in moments])] * len(frames)


def checked(
    predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]
) -> Iterator[np.ndarray]:
    """What `predict` gives, if that is what a predictor should."""
    shape, count = (len(moments), *moments[0].video[:, 0].shape), 0
    for views in predict(moments, frames):
        if np.shape(views) != shape:
            raise MiraError(f"The predictor gave the shape {[*np.shape(views)]}, not {[*shape]}.")
        count += 1
        yield views
    if count != len(frames):
        raise MiraError(f"The predictor gave {count} frames, not {len(frames)}.")


def video_of(predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]) -> np.ndarray:
    """uint8 [M, 4, len(frames), H, W, 3]."""
    return np.stack(list(checked(predict, moments, frames)), 2)


def moment_at(seed: int, frame: int, ahead: int = AHEAD, kind: type[Match] = Match) -> Moment:
    """The bots' match of that `seed` at `frame`, with their keys for the next `ahead` frames.

    Another `kind` of match has other players in the bots' place.
    """
    if frame < CONTEXT - 1 or frame % 2 == 0:
        raise MiraError(f"A moment is at an odd frame, {CONTEXT - 1} or later, not at {frame}.")
    match, views, keys = kind(seed), [], []
    for _ in range(frame - CONTEXT + 1):
        match.step()
    for _ in range(CONTEXT - 1):
        views.append(match.render())
        keys.append(match.bot_keys())
        match.step()
    video = np.stack([*views, match.render()], 1)
    return Moment(video, np.stack(keys, 1), match, bot_keys(match, ahead))


def moment_of(seed: int, ahead: int = AHEAD, kind: type[Match] = Match) -> Moment:
    """At random, in the match's first 30 s. No dataset has a seed under a million."""
    return moment_at(seed, Random(seed).randrange(CONTEXT - 1, 30 * FPS, 2), ahead, kind)


def before_goal(seed: int) -> Moment | None:
    """Just before the match's first goal, or None if its first minute has none."""
    match = Match(seed)
    while match.frame < 60 * FPS:
        match.step()
        if match.phase == "goal":
            frame = (match.frame - GOAL_LEAD - 1) | 1
            return moment_at(seed, frame, GOAL_FRAMES) if frame >= CONTEXT - 1 else None
    return None


def idle_kickoff(seed: int, ahead: int, puck: tuple[int, int] = (0, 0)) -> Moment:
    """A match in which nobody has pressed a key, and nobody will. The `puck` lies at that pixel."""
    match, views = Match(seed), []
    match.bodies[0].x, match.bodies[0].y = (PIXEL * place for place in puck)
    for _ in range(CONTEXT - 1):
        views.append(match.render())
        match.step(no_keys(1)[:, 0])
    video = np.stack([*views, match.render()], 1)
    return Moment(video, no_keys(CONTEXT - 1), match, no_keys(ahead))


def bot_keys(match: Match, frames: int) -> np.ndarray:
    """Bool [4, frames, 6]: what the bots would press from here on."""
    match, keys = match.branch(), no_keys(frames)
    for t in range(frames):
        keys[:, t] = match.bot_keys()
        match.step()
    return keys


def no_keys(frames: int) -> np.ndarray:
    return np.zeros((len(TEAMS), frames, len(KEYS)), bool)


def aimless_keys(seed: int, frames: int, holds: tuple[int, int] = (3, 10)) -> np.ndarray:
    """Bool [4, frames, 6]: random keys, each choice held for between so many frames."""
    rng, keys = Random(seed), no_keys(frames)
    for rows in keys:
        t = 0
        while t < frames:
            hold = rng.randint(*holds)
            rows[t : t + hold] = random_keys(rng)
            t += hold
    return keys


def _rendered(plays: Iterable[Iterator[Match]]) -> Iterator[np.ndarray]:
    for matches in zip(*plays, strict=True):
        yield np.stack([match.render() for match in matches])
