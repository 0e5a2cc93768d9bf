"""Hold the spotter against the simulator's truth, on matches that it has not seen."""

from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from miralib.arena import VIEW_SIZE, Match
from miralib.arena.scene import CAMERA_ABOVE
from miralib.labels import BALL_LABEL
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.intervals import share
from miralib.metrics.objects import object_trials, unseen_seeds
from miralib.metrics.spotter import load_spotter
from miralib.metrics.spotter_geometry import ball_places, car_places, wrapped

FIRST, GAP = 100, 30  # frames: to the first moment, since all kickoffs look alike, and between two


class Moments(NamedTuple):
    """K moments of play from each of B matches."""

    frames: np.ndarray  # uint8 [B, K, P, H, W, 3]
    before: np.ndarray  # the frames just before those, which a codec needs
    masks: np.ndarray  # uint8 [B, K, P, H, W]
    poses: np.ndarray  # [B, K, P, 4], as `true_poses` gives them
    balls: np.ndarray  # [B, K, 3]


def true_poses(match: Match) -> np.ndarray:
    """[4, 4]: each car's x and y, and its camera's z and yaw."""
    cars = match.state.position[1:]
    return np.column_stack([cars[:, :2], 0.7 * cars[:, 2] + CAMERA_ABOVE, match.cameras])


def moments(count: int, each: int, seed: int = TEST_SEED) -> Moments:
    rows = []
    for match in map(Match, unseen_seeds(count, seed, VIEW_SIZE)[:count]):
        for number in range(each):
            due = match.frame + (GAP if number else FIRST)
            while match.frame < due or match.phase != "play":
                match.step()
            before = match.render()
            match.step()
            frames, masks = match.render_with_masks()
            rows.append((frames, before, masks, true_poses(match), match.state.position[0]))
    parts = (np.stack(part) for part in zip(*rows, strict=True))
    return Moments(*(part.reshape(count, each, *part.shape[1:]) for part in parts))


def paint_out(frame: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Uint8 `frame` [H, W, 3] with the pixels `where` [H, W], and a rim, filled from the sides."""
    hole = ndimage.binary_dilation(where, np.ones((3, 3), bool))
    frame = frame.copy()
    for row in np.flatnonzero(hole.any(1) & ~hole.all(1)):
        gone, whole = np.flatnonzero(hole[row]), np.flatnonzero(~hole[row])
        frame[row, gone] = frame[row, whole[abs(gone[:, None] - whole).argmin(1)]]
    return frame


def without_ball(truth: Moments) -> np.ndarray:
    """The frames with the ball painted out. Its shadow stays."""
    frames = truth.frames.copy()
    for view in np.ndindex(frames.shape[:3]):
        frames[view] = paint_out(frames[view], truth.masks[view] == BALL_LABEL)
    return frames


def check(truth: Moments, frames: np.ndarray) -> dict[str, Any]:
    """Read `frames`, some version of `truth.frames`: the object shares, and errors of place.

    An error is its `median` and its `p90`, in degrees or units, or None if nothing was found.
    """
    flat = (x.reshape(-1, *x.shape[2:]) for x in (frames, truth.masks))
    trials = object_trials(*flat)
    seen, poses = load_spotter()(frames)
    errors = {
        "yaw_error": np.degrees(abs(wrapped(poses[..., 3] - truth.poses[..., 3]))),
        "car_error": np.linalg.norm(car_places(poses) - truth.poses[..., :2], axis=-1),
        "ball_error": np.linalg.norm(ball_places(seen, poses) - truth.balls[:, :, None], axis=-1),
    }
    shares = {name: share(values.reshape(len(frames), -1)) for name, values in trials.items()}
    return shares | {name: _quantiles(values[~np.isnan(values)]) for name, values in errors.items()}


def _quantiles(errors: np.ndarray) -> dict[str, float] | None:
    if not len(errors):
        return None
    median, p90 = np.percentile(errors, [50, 90]).round(1).tolist()
    return {"median": median, "p90": p90, "count": len(errors)}
