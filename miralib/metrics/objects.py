"""Object scores: are the ball and the cars where they should be, and how do absent players drive?

Every score is read from pixels by the spotter. Shares are as `intervals.share` gives them.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, Protocol

import numpy as np

from miralib.arena import CAR_NAMES, FPS, VIEW_SIZE
from miralib.data import Clip
from miralib.data.checks import Size, positive, whole
from miralib.data.generate import MAX_MATCHES, MAX_SECONDS
from miralib.errors import MiraError
from miralib.game import check_arena
from miralib.metrics.bank import check_seeds
from miralib.metrics.clips import CONTEXT, TEST_SEED, unseen_clip
from miralib.metrics.intervals import jackknife, share, summary
from miralib.metrics.objects_rule import SMALLEST, is_there, should_show
from miralib.metrics.spotter import check_size, load_spotter
from miralib.metrics.spotter_geometry import ball_places, car_places, heading, sightings
from miralib.model import Model

AGREEMENT = 960.0  # units: two widths of the ball
SETTLE, EVERY = 20, 4  # frames: driving is judged after the first second, five times a second
JUMP = 1200.0  # units in EVERY frames. The fastest car goes 460, and the rest is for the spotter.
BATCH = 8  # rollouts at once


class Imagines(Protocol):
    """A `Model`, or anything else that goes on from frames as it does."""

    def rollouts(
        self, frames: Any, keys: Any, seeds: Sequence[int], absent: Iterable[int] = ()
    ) -> np.ndarray: ...


def object_trials(frames: np.ndarray, masks: np.ndarray) -> dict[str, np.ndarray]:
    """Judge one moment, uint8 `frames` [B, P, H, W, 3], by the true `masks` [B, P, H, W].

    Each result is [B, ...]: 1 for yes, 0 for no, and NaN where the question does not arise.
    """
    if np.ndim(frames) != 5 or np.shape(frames)[:-1] != np.shape(masks):
        found = f"{list(np.shape(frames))} and {list(np.shape(masks))}"
        raise MiraError(f"Give frames [B, P, H, W, 3] and their masks [B, P, H, W], not {found}.")
    (seen, poses), truth = load_spotter()(frames), sightings(masks)
    due = should_show(truth)
    there = np.where(due, is_there(seen, truth), np.nan)
    anywhere = np.where(due, seen.patches > 0, np.nan)
    own = np.eye(frames.shape[1], len(CAR_NAMES), dtype=bool)
    others = np.where(own, np.nan, there[..., 1:])
    balls, pairs = ball_places(seen, poses), list(combinations(range(len(own)), 2))
    gaps = np.linalg.norm(balls[:, [a for a, _ in pairs]] - balls[:, [b for _, b in pairs]], axis=2)
    return {
        "ball_there": there[..., 0],
        "ball_anywhere": anywhere[..., 0],
        "ball_doubled": np.where(seen.patches[..., 0] > 0, seen.patches[..., 0] > 1, np.nan),
        "ball_invented": np.where(truth.patches[..., 0], np.nan, seen.pixels[..., 0] >= SMALLEST),
        "views_agree": np.where(np.isnan(gaps), np.nan, gaps < AGREEMENT),
        "own_car_there": there[..., 1:][:, own],
        "cars_there": others,
        "cars_anywhere": np.where(own, np.nan, anywhere[..., 1:]),
        **{f"{name.lower()}_there": others[..., car] for car, name in enumerate(CAR_NAMES)},
    }


def object_scores(frames: np.ndarray, masks: np.ndarray) -> dict[str, Any]:
    """The share of each of `object_trials`, with one moment from each of B matches."""
    return {name: share(trials) for name, trials in object_trials(frames, masks).items()}


def score_rollouts(
    clips: Sequence[Clip], drawn: np.ndarray, seconds: Sequence[float] = (1, 4)
) -> dict[str, Any]:
    """Score `drawn` [B, P, n, H, W, 3], which follow the first CONTEXT frames of `clips`.

    Under "1 s" and so on are the `object_scores` of "model", "real", "frozen" and "other_clip".
    """
    if len(clips) != len(drawn) or len(clips) < 2:
        raise MiraError("Object scores need two or more clips, and a rollout for each.")
    frozen, found = np.stack([clip.frames[:, CONTEXT - 1] for clip in clips]), {}
    length = min(drawn.shape[2], *(clip.frames.shape[1] - CONTEXT for clip in clips))
    for time in seconds:
        if (frame := _frames(time) - 1) >= length:
            raise MiraError(f"Cannot score at {time:g} s: the rollouts end at {length / FPS:g} s.")
        masks = [clip.masks[:, CONTEXT + frame] for clip in clips if clip.masks is not None]
        if len(masks) < len(clips):
            raise MiraError("Object scores need clips with masks, such as the arena records.")
        real = np.stack([clip.frames[:, CONTEXT + frame] for clip in clips])
        arms = {"model": drawn[:, :, frame], "real": real, "frozen": frozen}
        arms["other_clip"] = np.roll(real, 1, 0)
        found[f"{time:g} s"] = {arm: object_scores(x, np.stack(masks)) for arm, x in arms.items()}
    return found


def objects(
    model: Imagines,
    count: int,
    seed: int = TEST_SEED,
    seconds: Sequence[float] = (1, 4),
    size: Size = VIEW_SIZE,
) -> dict[str, Any]:
    """`score_rollouts` on a clip from each of `count` matches, with every player's true keys."""
    if not len(seconds):
        raise MiraError("seconds must list at least one time to score at.")
    clips = _clips(count, seed, max(map(_frames, seconds)), size)
    return score_rollouts(clips, go_on(model, clips), seconds)


def driving_trials(frames: np.ndarray) -> dict[str, np.ndarray]:
    """Read how the cars behind uint8 `frames` [B, P, T, H, W, 3] drive. Each result is [B].

    `speed` counts motion along the view's heading, in units a second, so that a picture which only
    trembles has none. A move that no car could make is left out of it, and counted in `jumps`.
    """
    if np.ndim(frames) != 6 or frames.shape[2] <= EVERY:
        wanted = f"[B, P, T, H, W, 3] with T over {EVERY}"
        raise MiraError(f"Driving is read from frames {wanted}, not {list(np.shape(frames))}.")
    seen, poses = load_spotter()(frames[:, :, ::EVERY])
    moves, facing = np.diff(car_places(poses), axis=2), heading(poses)
    facing = facing[:, :, 1:] + facing[:, :, :-1]
    ahead = (moves * facing).sum(-1) / np.linalg.norm(facing, axis=-1).clip(1e-6)
    possible = np.linalg.norm(moves, axis=-1) < JUMP
    return {
        "speed": (ahead * possible).sum((1, 2)) / possible.sum((1, 2)).clip(1) * FPS / EVERY,
        "ball_in_view": (seen.pixels[..., 0] >= SMALLEST).mean((1, 2)),
        "jumps": 1 - possible.mean((1, 2)),
    }


def score_driving(drawn: np.ndarray, real: np.ndarray) -> dict[str, Any]:
    """The driving in `drawn` and in `real`, both [B, P, T, H, W, 3], and the `ratio` of the two."""
    if len(drawn) != len(real) or len(real) < 2:
        raise MiraError("Driving scores need two or more rollouts, and a real clip for each.")
    ours, bots = driving_trials(drawn), driving_trials(real)

    def ratios(some: np.ndarray) -> dict[str, float]:
        sums = {name: (ours[name][some].sum(), bots[name][some].sum()) for name in ours}
        return {name: float(a / b) if b > 0 else np.nan for name, (a, b) in sums.items()}

    ratio = jackknife(ratios, len(real), len(real))
    return {
        "model": {name: summary(values) for name, values in ours.items()},
        "bots": {name: summary(values) for name, values in bots.items()},
        "ratio": {name: ratio[name] for name in ("speed", "ball_in_view")},
    }


def driving(
    model: Imagines,
    count: int,
    seed: int = TEST_SEED,
    seconds: float = 6,
    absent: Sequence[int] = (0, 1, 2, 3),
    size: Size = VIEW_SIZE,
) -> dict[str, Any]:
    """Hand the `absent` cars to the model in `count` matches, and compare it with their bots.

    The first second is left out: in it, a car mostly keeps the speed that it had.
    """
    if (frames := _frames(seconds)) < 2 * SETTLE or not len(absent):
        raise MiraError(f"Driving needs an absent player and {2 * SETTLE / FPS:g} s or more.")
    clips, cars = _clips(count, seed, frames, size), list(absent)
    drawn = go_on(model, clips, absent)[:, cars, SETTLE:]
    return score_driving(drawn, np.stack([clip.frames[cars, CONTEXT + SETTLE :] for clip in clips]))


def go_on(model: Imagines, clips: Sequence[Clip], absent: Sequence[int] = ()) -> np.ndarray:
    """[B, P, n, H, W, 3]: the model's version of all but the first CONTEXT frames of `clips`."""
    contexts, keys = [clip.frames[:, :CONTEXT] for clip in clips], [clip.keys for clip in clips]
    return in_batches(model, contexts, keys, range(len(clips)), absent)


def in_batches(
    model: Imagines,
    frames: Sequence[np.ndarray],
    keys: Sequence[np.ndarray],
    seeds: Sequence[int],
    absent: Sequence[int] = (),
) -> np.ndarray:
    """`model.rollouts`, a few at a time."""
    if isinstance(model, Model):
        check_arena(model, "This instrument")
    parts = [slice(at, at + BATCH) for at in range(0, len(frames), BATCH)]
    return np.concatenate(
        [model.rollouts(np.stack(frames[p]), np.stack(keys[p]), seeds[p], absent) for p in parts]
    )


def unseen_seeds(count: int, seed: int, size: Size) -> range:
    """Check an instrument's arguments, and give the seeds from `seed` on that no dataset has."""
    check_size(size)
    check_seeds(seed, whole("count", count, 1))
    return range(seed, MAX_MATCHES)


def _frames(seconds: float) -> int:
    return max(1, round(positive("seconds", seconds, MAX_SECONDS) * FPS))


def _clips(count: int, seed: int, frames: int, size: Size) -> list[Clip]:
    if frames > 20 * FPS:
        raise MiraError("Choose 20 s or less: the bots seldom play for longer without a goal.")
    length, count = CONTEXT + frames + frames % 2, whole("count", count, 2)
    return [unseen_clip(each, length, size) for each in unseen_seeds(count, seed, size)[:count]]
