"""From video to examples: cut it into clips, drop the still and the broken, caption the rest."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from miralib.arena import FPS, VIEW_SIZE
from miralib.data.video import read_video
from miralib.intentions import drone
from miralib.intentions.drone import FAMILIES, FRAMES
from miralib.intentions.words import expand, intend
from miralib.metrics.vlm import VLM

STILL = 3.0  # levels of 255: a pixel's mean change from a still clip's first frame to its last
ABRUPT = 4.0, 5.0  # at a cut, the change is more than so many times the usual, plus so many levels
FLIGHTS = 24  # over each match
# The paper's chain of thought: first the action, then where it ends.
QUESTIONS = (
    "In a few words, how does the camera move?",
    "In a few words, what does it end up facing?",
)


class Example(NamedTuple):
    frames: np.ndarray  # uint8 [FRAMES, H, W, 3]
    captions: list[str]  # ways to ask for it


def cut(video: np.ndarray) -> list[slice]:
    """The clips of `video` [T, H, W, 3] that move, and have no cut in them."""
    spans = (slice(at, at + FRAMES) for at in range(0, len(video) - FRAMES + 1, FRAMES))
    return [span for span in spans if usable(video[span])]


def usable(clip: np.ndarray) -> bool:
    levels = clip.astype(np.int16)
    steps, (times, more) = abs(np.diff(levels, axis=0)).mean((1, 2, 3)), ABRUPT
    moves = abs(levels[-1] - levels[0]).mean() > STILL
    return bool(moves and steps.max() < times * np.median(steps) + more)


def flown(seed: int, size: tuple[int, int] = VIEW_SIZE) -> Iterator[Example]:
    """Flights over one match, captioned from their true motion: twice plainly, once at length."""
    rng, match = np.random.default_rng([seed, 4]), drone.under_way(seed)
    poses = np.concatenate([drone.random_path(rng, kind) for kind in [*FAMILIES] * (FLIGHTS // 3)])
    video = drone.film(match, poses, size)
    for span in cut(video):
        first, second = (intend(drone.motion_of(poses[span]), rng) for _ in "ab")
        yield Example(video[span], [first.text, second.text, expand(first, rng)])


def from_videos(
    paths: Iterable[str | Path], vlm: VLM, size: tuple[int, int] = VIEW_SIZE
) -> Iterator[Example]:
    """Your own videos, captioned by `vlm`. Read its captions before you train on them."""
    for path in paths:
        video = read_video(path, size=size, fps=FPS)
        for span in cut(video):
            yield Example(
                video[span], [" ".join(vlm.answer(video[span], q, 20) for q in QUESTIONS)]
            )
