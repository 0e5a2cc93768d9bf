"""Read a long match from its pictures alone: the bodies, the goals, the kickoffs and the touches.

It needs no truth, so it can judge a match that a model plays by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from miralib.table import layout
from miralib.table.finder import find_bodies, find_goals
from miralib.table.instruments import PLACED, RESTARTED, TOUCH, disagreement, errors, present
from miralib.table.layout import FPS, KICKOFF, PIXEL
from miralib.table.moments import Moment, Predictor, checked
from miralib.table.scores import BATCH, MOVING, Trials

EVERY = 2  # it looks at the even frames, since a kickoff cuts in on one
RATE = FPS // EVERY  # looks a second
MOUTH = (layout.HALF_LENGTH - layout.PUCK_RADIUS - layout.PIXEL) / PIXEL - RESTARTED


@dataclass(frozen=True, eq=False)
class Watched:
    """M matches, at T looks."""

    found: np.ndarray  # [M, views, T, 5, 2]
    lit: np.ndarray  # bool [M, views, T]: a goal lights the floor

    def between(self, start: float, stop: float) -> "Watched":
        """From and to so many seconds."""
        part = slice(round(max(start, 0) * RATE), round(stop * RATE))
        return Watched(self.found[:, :, part], self.lit[:, :, part])

    def state(self) -> Trials:
        """Shares of pictures, or of looks, as in `scores`."""
        there, puck = present(self.found), self.found[..., 0, :]
        half = min(RATE // 2, puck.shape[2] - 1)
        travel = np.linalg.norm(puck[:, :, half:] - puck[:, :, : puck.shape[2] - half], axis=-1)
        figures = {
            "five_there": there.all(-1),
            "puck_there": there[..., 0],
            "players_there": there[..., 1:],
            "views_agree": np.stack([disagreement(x)[:, 0] < PLACED for x in self.found]),
            "puck_moving": travel >= MOVING,
        }
        return {name: trials.astype(float) for name, trials in figures.items()}

    def play(self) -> Trials:
        """Each [M]: events a minute, and "nearest", the pixels from the puck to the nearest disc.

        A goal is a light in every view. It is "scored" if the first view then has the puck at a
        goal's mouth. Bodies are read from the first view too.
        """
        places, minutes = self.found[:, 0], self.lit.shape[-1] / RATE / 60
        puck, lit = places[:, :, :1], self.lit.min(1)
        goals = lit & ~_recently(lit, RATE)
        x, y = abs(puck[:, :, 0]).transpose(2, 0, 1)
        at_mouth = (x > MOUTH) & (y < layout.GOAL_HALF_WIDTH / PIXEL + RESTARTED)
        from_spots = np.linalg.norm(places - np.array(KICKOFF) / PIXEL, axis=-1)
        nearest = errors(places[:, :, 1:], puck).min(-1)
        known = np.isfinite(nearest)
        counts = {
            "goals": goals.sum(1),
            "scored": (goals & at_mouth).sum(1),
            "kickoffs": _arrivals((from_spots < RESTARTED).all(-1), (from_spots > PLACED).any(-1)),
            "touches": _arrivals(nearest < TOUCH, known & (nearest > TOUCH + 1)),
        }
        mean = np.ma.masked_invalid(nearest).mean(1).filled(np.nan)
        return {name: count / minutes for name, count in counts.items()} | {"nearest": mean}


def watch(predict: Predictor, moments: Sequence[Moment], seconds: float) -> Watched:
    """What follows the `moments`. No video is kept, so it may be long."""
    return watch_frames(predict, moments, range(0, max(round(seconds * FPS), 1), EVERY))


def watch_frames(predict: Predictor, moments: Sequence[Moment], frames: Sequence[int]) -> Watched:
    """With a look at each of those rising `frames` alone."""
    found, lit = [], []
    for start in range(0, len(moments), BATCH):
        pictures = (x.swapaxes(0, 1) for x in checked(predict, moments[start:][:BATCH], frames))
        places, lights = zip(*((find_bodies(x), find_goals(x)) for x in pictures), strict=True)
        found.append(np.stack(places, 2).swapaxes(0, 1).astype(np.float32))
        lit.append(np.stack(lights, 2).swapaxes(0, 1))
    return Watched(np.concatenate(found), np.concatenate(lit))


def _recently(seen: np.ndarray, looks: int) -> np.ndarray:
    """Bool [M, T]: whether `seen` held in any of so many looks before."""
    padded = np.pad(seen, ((0, 0), (looks, 0)))[:, :-1]
    return np.lib.stride_tricks.sliding_window_view(padded, looks, 1).max(-1)


def _arrivals(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """[M]: how often `inside` follows `outside`, both [M, T]. Looks that are neither are skipped.

    So a body that trembles at the border, or goes missing for a moment, is not counted again.
    """
    sides = (a[a | b].astype(int) for a, b in zip(inside, outside, strict=True))
    return np.array([(np.diff(side) == 1).sum() for side in sides])
