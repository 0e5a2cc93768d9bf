"""Judge video of the table against the true match, with no network.

`found` is what `find_bodies` gives, [views, T, 5, 2]. `truth` is `Match.places` at the same frames,
[T, 5, 2]. Distances are in pixels, and are infinite for a body that is not there exactly once.
"""

import numpy as np

from miralib.table import layout
from miralib.table.finder import RADIUS, find_bodies, find_goals
from miralib.table.layout import KICKOFF, PIXEL
from miralib.table.match import CELEBRATION
from miralib.table.physics import CUSHION

PLACED = layout.DISC_RADIUS / PIXEL  # a body this near to a place counts as being there
TOUCH = (layout.PUCK_RADIUS + layout.DISC_RADIUS + CUSHION) / PIXEL  # between the two centres
HIT_FRAMES = 4  # over which the puck's way is measured, from the first touch
HIT_TRAVEL, HIT_TURN = 2.0, 60.0  # the least pixels and degrees of a hit that can be judged
RESTARTED = 3.0  # pixels from the kickoff's places, which allows for two frames of play


def errors(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[..., 5]: how far each body is from its true place."""
    return np.nan_to_num(np.linalg.norm(found - truth, axis=-1), nan=np.inf)


def present(found: np.ndarray) -> np.ndarray:
    """Bool [..., 5]: whether each body is there exactly once."""
    return ~np.isnan(found).any(-1)


def disagreement(found: np.ndarray) -> np.ndarray:
    """[T, 5]: the furthest apart that two views put each body. It needs no truth."""
    return errors(found[:, None], found).max((0, 1))


def constant_velocity(found: np.ndarray, frames: int) -> np.ndarray:
    """[views, frames, 5, 2]: each body goes on as in the last two frames, and stops at the rail."""
    last, velocity = found[:, -1:], found[:, -1:] - found[:, -2:-1]
    reach = np.array([layout.HALF_LENGTH, layout.HALF_WIDTH]) / PIXEL - RADIUS[:, None]
    return np.clip(last + np.arange(1, frames + 1)[:, None, None] * velocity, -reach, reach)


def first_hit(truth: np.ndarray) -> int | None:
    """The first frame on which a disc touches the puck and sends it a new way, if any does."""
    puck, discs = truth[:, 0], truth[:, 1:]
    touching = (np.linalg.norm(discs - puck[:, None], axis=-1) < TOUCH).any(-1)
    for frame in range(2, len(truth) - HIT_FRAMES):
        before, after = puck[frame - 1] - puck[frame - 2], puck[frame + HIT_FRAMES] - puck[frame]
        cut = (truth[frame : frame + HIT_FRAMES + 1] * PIXEL == KICKOFF).all((1, 2))[1:].any()
        if touching[frame] and not touching[frame - 1] and not cut:
            if np.linalg.norm(after) >= HIT_TRAVEL and _angle(before, after) >= HIT_TURN:
                return frame
    return None


def hit_error(found: np.ndarray, truth: np.ndarray, frame: int) -> np.ndarray:
    """[views]: degrees between the puck's way after the hit at `frame` and its true way.

    It is 180 where the puck is missing, or goes less than half as far as it should.
    """
    shown, true = (x[..., frame + HIT_FRAMES, 0, :] - x[..., frame, 0, :] for x in (found, truth))
    moves = np.linalg.norm(shown, axis=-1) >= np.linalg.norm(true) / 2
    return np.where(moves, _angle(shown, true), 180.0)


def goal_shown(video: np.ndarray) -> bool:
    """Whether all views of `video` [views, T, H, W, 3] show a goal at once, and then a kickoff."""
    lit = np.flatnonzero(find_goals(video).all(0))
    if not len(lit):
        return False
    found = find_bodies(video[:, lit[0] : lit[0] + CELEBRATION])
    return bool((errors(found, np.array(KICKOFF) / PIXEL) < RESTARTED).all((0, 2)).any())


def _angle(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Degrees between vectors [..., 2]. One of no length has no direction, and gives 180."""
    sizes = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    cosine = np.divide((a * b).sum(-1), sizes, out=np.full_like(sizes, -1), where=sizes > 0)
    return np.degrees(np.arccos(np.clip(cosine, -1, 1)))
