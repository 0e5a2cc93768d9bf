"""Whether a video does what was asked, judged by the simulator and by no network.

The simulator films the intended motion, and each rival to it, from the same pose. A video is
aligned if the intended one is the nearest. A rival has one part left out, or swapped for another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from miralib.intentions import drone
from miralib.intentions.drone import AXES, FRAMES
from miralib.intentions.words import Intention, intend

SPEEDS = 0.5, 0.7, 0.9  # each motion is given its best of these
MOMENTS = 4, 8, FRAMES - 1
LOWEST = 50  # units: a rival does not fly through the floor


class Trial(NamedTuple):
    intention: Intention
    video: np.ndarray  # the true one, uint8 [FRAMES, H, W, 3]
    options: np.ndarray  # [1 + rivals, speeds, moments, H / 4, W / 4, 3], the intended one first

    def aligned(self, video: np.ndarray) -> bool:
        errors = np.square(self.options - _coarse(video[list(MOMENTS)])).mean((2, 3, 4, 5))
        return errors.min(1).argmin() == 0


def rivals(signs: np.ndarray) -> Iterator[np.ndarray]:
    """Of a motion [6]. A part of a compound is swapped for a move or a turn, as it is itself."""
    parts = np.flatnonzero(signs)
    for part in parts:
        yield (rest := np.where(np.arange(len(AXES)) == part, 0, signs))
        for axis in range(len(AXES)):
            if len(parts) == 1 or axis // 3 == part // 3:
                others = (rest + sign * np.eye(len(AXES))[axis] for sign in (-1, 1))
                yield from (other for other in others if (other != signs).any())


def trials(seed: int, families: list[str]) -> list[Trial]:
    """A flight of each of those families over `Match(seed)`, asked for in unseen wordings."""
    rng, match, found = np.random.default_rng([seed, 6]), drone.under_way(seed), []
    for number, family in enumerate(families):
        poses = drone.random_path(rng, family)
        intention = intend(drone.motion_of(poses), np.random.default_rng([seed, number]), True)
        motions = np.array([intention.motion, *rivals(intention.motion)])
        flying = [(poses[0], speed * motion) for motion in motions for speed in SPEEDS]
        video, pictures = [], []
        for frame, pose in enumerate(poses):
            if frame in MOMENTS:
                above = (
                    np.maximum(at, [-np.inf] * 2 + [LOWEST] + [-np.inf] * 3) for at, _ in flying
                )
                pictures.append([_coarse(drone.view(match, at)) for at in above])
            video.append(drone.film(match, pose[None])[0])
            flying = [(drone.advance(at, motion), motion) for at, motion in flying]
        options = np.stack(pictures, 1).reshape(
            len(motions), len(SPEEDS), len(MOMENTS), *pictures[0][0].shape
        )
        found.append(Trial(intention, np.stack(video), options))
    return found


def _coarse(frames: np.ndarray) -> np.ndarray:
    """At a quarter of the size, so that neither blur nor a small offset counts for much."""
    *rest, height, width, _ = frames.shape
    return frames.reshape(*rest, height // 4, 4, width // 4, 4, 3).mean((-4, -2), np.float32)
