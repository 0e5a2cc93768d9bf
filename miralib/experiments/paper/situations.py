"""Moments of unseen matches, with the keys that follow, for a model and the simulator to play."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from miralib.arena import FPS, TEAMS, VIEW_SIZE, Match
from miralib.arena.match import COUNTDOWN
from miralib.data.checks import Size
from miralib.experiments.scores import Subject
from miralib.keys import BOOST, KEYS, A, D, S, W
from miralib.metrics.clips import CONTEXT
from miralib.metrics.objects import in_batches

PLAYERS = len(TEAMS)
GLANCE = 4  # frames between the pictures that are judged
NUDGE, COAST = 12, 40  # frames: a car leaves its kickoff spot, and rolls to a stop
GOAL_LEAD = 2  # frames drawn before the ball crosses the line, too few to miss it
# Every arm needs the same situations and films, and each is played from the match's first frame.
# At cpu scale the films take about 0.6 GB.
remembered = lru_cache(maxsize=256)
HOLDS = ((W,), (W,), (W, A), (W, D), (W, BOOST), (S,), ())


@dataclass(frozen=True, eq=False)
class Situation:
    """`Match(seed)` with bool `keys` [P, T, 9]. A model is shown frames `start` to `fork` - 1."""

    seed: int
    keys: np.ndarray
    start: int
    fork: int


@remembered
def in_play(seed: int, frames: int, slow: bool = False) -> Situation:
    """The bots play on with no goal. With `slow`, keys are held as a hesitant person might."""
    match, rng = Match(seed), np.random.default_rng(seed)
    rows = _play(match, int(rng.integers(20, 200)))
    while True:
        start, events = match.frame, len(match.events)
        began = match.phase == "play"
        rows += _play(match, CONTEXT - 1)
        rows += _play(match, frames + 1, _slow_keys(rng, frames + 1) if slow else None)
        if began and all(event.name == "Demolition" for event in match.events[events:]):
            return Situation(seed, np.stack(rows, 1), start, start + CONTEXT)


@remembered
def standstill(seed: int, frames: int, driven: bool = False) -> Situation:
    """The cars have stopped, away from their spots, and the ball is untouched.

    Nobody presses a key, or with `driven` everybody drives forward.
    """
    start, rng = COUNTDOWN + NUDGE + COAST, np.random.default_rng(seed)
    keys = np.zeros((PLAYERS, start + CONTEXT + frames, len(KEYS)), bool)
    for car in range(PLAYERS):
        keys[car, COUNTDOWN : COUNTDOWN + NUDGE, [W, rng.choice([W, A, D])]] = True
    keys[:, start + CONTEXT - 1 :, W] = driven
    return Situation(seed, keys, start, start + CONTEXT)


@remembered
def kickoff(seed: int, frames: int) -> Situation:
    """The countdown ends, and everybody drives forward without a boost or a jump."""
    keys = np.zeros((PLAYERS, COUNTDOWN + frames, len(KEYS)), bool)
    keys[:, COUNTDOWN:, W] = True
    return Situation(seed, keys, 0, COUNTDOWN)


@remembered
def goal(seed: int, frames: int) -> Situation:
    """The ball is about to cross the line for the match's first goal."""
    match, rows = Match(seed), []
    while match.phase != "goal":
        rows += _play(match, 1)
    fork = match.frame - GOAL_LEAD
    rows += _play(match, frames - GOAL_LEAD)
    return Situation(seed, np.stack(rows, 1), fork - CONTEXT, fork)


@remembered
def film(situation: Situation, frames: range, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The simulator's views [P, n, H, W, 3] and masks [P, n, H, W] at those frames of the match."""
    match, shots = Match(situation.seed), []
    for frame in frames:
        while match.frame < frame:
            match.step(situation.keys[:, match.frame])
        shots.append(match.render_with_masks(size))
    views, masks = (np.stack(part, 1) for part in zip(*shots, strict=True))
    return views, masks


def truth(situations: Sequence[Situation], every: int, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Views [B, P, n, H, W, 3] and their masks: each `every`-th frame that truly follows."""
    films = [film(s, range(s.fork + every - 1, s.keys.shape[1], every), size) for s in situations]
    views, masks = (np.stack(part) for part in zip(*films, strict=True))
    return views, masks


def go_on(
    subject: Subject,
    situations: Sequence[Situation],
    every: int = 1,
    seed: int = 0,
    absent: Sequence[int] = (),
    spoil: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """[B, P, n, H, W, 3]: each `every`-th frame of what `subject` makes of the situations.

    `spoil` changes each context [P, T, H, W, 3] first. A model of one view plays each view alone.
    """
    size = view_size(subject)
    if subject == "real":
        return truth(situations, every, size)[0]
    contexts = [film(s, range(s.start, s.fork), size)[0] for s in situations]
    contexts = list(map(spoil, contexts)) if spoil else contexts
    if isinstance(subject, str):
        count = (situations[0].keys.shape[1] - situations[0].fork) // every
        return np.stack([context[:, -1:] for context in contexts]).repeat(count, 2)
    keys = [s.keys[:, s.start :] for s in situations]
    if subject.players == 1:
        contexts, keys = ([view[None] for x in part for view in x] for part in (contexts, keys))
    noise = [(seed << 32) + number for number in range(len(keys))]
    drawn = in_batches(subject, contexts, keys, noise, absent)[:, :, every - 1 :: every]
    return drawn.reshape(len(situations), PLAYERS, *drawn.shape[2:]).copy()


def view_size(subject: Subject) -> Size:
    """A control is drawn at the size that the instruments read."""
    return VIEW_SIZE if isinstance(subject, str) else subject.size


def length(seconds: float) -> int:
    """In frames: a whole number of glances, and so of latents."""
    return GLANCE * max(2, round(seconds * FPS / GLANCE))


def first_view_to_noise(context: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(0).integers(256, size=context[:1].shape, dtype=np.uint8)
    return np.concatenate([noise, context[1:]])


def _play(match: Match, frames: int, keys: np.ndarray | None = None) -> list[np.ndarray]:
    """Go on with `keys` [P, frames, 9], or with the bots'. Returns the rows [P, 9]."""
    rows = []
    for frame in range(frames):
        rows.append(match.bot_keys() if keys is None else keys[:, frame])
        match.step(rows[-1])
    return rows


def _slow_keys(rng: np.random.Generator, frames: int) -> np.ndarray:
    """[P, frames, 9]: each choice is held for 0.25 to 2 s."""
    keys = np.zeros((PLAYERS, frames, len(KEYS)), bool)
    for car in range(PLAYERS):
        frame = 0
        while frame < frames:
            end = frame + int(rng.integers(5, 41))
            keys[car, frame:end] = np.isin(range(len(KEYS)), HOLDS[rng.integers(len(HOLDS))])
            frame = end
    return keys
