"""Find the bodies, and a goal's light, in pictures of the table by their colours alone."""

import numpy as np

from miralib.errors import MiraError
from miralib.table import layout
from miralib.table.layout import COLOURS, FLOOR, MIRRORS, NEON, PIXEL, RADII, ROLES, VIEW_SIZE

HEIGHT, WIDTH = VIEW_SIZE
X, Y = (np.arange(side, dtype=np.float32) + (1 - side) / 2 for side in (WIDTH, HEIGHT))
RADIUS = np.array(RADII, np.float32) / PIXEL
AREA = np.pi * RADIUS**2
SHADES = np.array([*COLOURS, NEON], np.float32) - np.array(FLOOR, np.float32)
TOLERANCE = 80  # how far a pixel may be, in RGB levels, from a mix of the floor and its colour
# As shares of a body's area: the least that is a body, and the most of its colour elsewhere.
WHOLE, STRAY = 0.6, 0.25
LIT = 0.5  # of the floor that the bodies leave free. Four halos light less.
BATCH = 64  # pictures


def find_bodies(video: np.ndarray) -> np.ndarray:
    """uint8 [4, ..., 48, 80, 3] -> [4, ..., 5, 2]: where each view shows the puck and each player.

    Places are those of `Match.places`, whatever the view's mirror and colours. A body that is not
    there exactly once is NaN. The first views alone will do.
    """
    pictures = _pictures(video)
    found = [_find(pictures[start : start + BATCH]) for start in range(0, len(pictures), BATCH)]
    by_role = np.concatenate(found).reshape(*video.shape[:-3], 5, 2)
    return np.stack([x[..., ROLES[view], :] * MIRRORS[view] for view, x in enumerate(by_role)])


def find_goals(video: np.ndarray) -> np.ndarray:
    """uint8 [4, ..., 48, 80, 3] -> bool [4, ...]: whether a goal lights most of the floor."""
    inside = (abs(Y[:, None]) < layout.HALF_WIDTH / PIXEL) & (abs(X) < layout.HALF_LENGTH / PIXEL)
    shares = []
    for picture in _pictures(video):
        cover = _cover(picture[inside])
        shares.append((cover[-1] > 0.25).sum() / (inside.sum() - AREA.sum()))
    return np.reshape(shares, video.shape[:-3]) > LIT


def _pictures(video: np.ndarray) -> np.ndarray:
    fits = video.ndim > 3 and video.shape[-3:] == (*VIEW_SIZE, 3) and len(video) <= len(MIRRORS)
    if not fits or not video.size or video.dtype != np.uint8:
        raise MiraError(
            f"Video of the table is uint8 [views, ..., {HEIGHT}, {WIDTH}, 3] with 1 to 4 views, "
            f"not {video.dtype} {[*video.shape]}."
        )
    return video.reshape(-1, *VIEW_SIZE, 3)


def _cover(pixels: np.ndarray) -> np.ndarray:
    """[..., 3] -> [6, ...]: how much of each pixel has each of the SHADES. At most one has any."""
    light = (pixels.reshape(-1, 3) - np.array(FLOOR, np.float32)).T
    along, full = SHADES @ light, (SHADES**2).sum(1, keepdims=True)
    cover = np.clip(along / full, 0, 1)
    miss = (light**2).sum(0) - 2 * cover * along + cover**2 * full
    cover *= miss <= np.minimum(miss.min(0), TOLERANCE**2)
    return cover.reshape(-1, *pixels.shape[:-1])


def _find(pictures: np.ndarray) -> np.ndarray:
    """[N, H, W, 3] -> [N, 5, 2], by role and in the picture's own directions."""
    # An edge is where a colour is at about half strength, which blur and a lit floor barely move.
    weight = np.clip((_cover(pictures)[:5] - 0.4) / 0.3, 0, 1).swapaxes(0, 1)  # [N, 5, H, W]
    rows, columns = (np.maximum(6 - abs(axis[:, None] - axis), 0) for axis in (Y, X))
    peak = (rows @ weight @ columns).reshape(len(pictures), 5, -1).argmax(-1)[..., None, None]
    distance = (Y[:, None] - Y[peak // WIDTH]) ** 2 + (X - X[peak % WIDTH]) ** 2
    near = weight * (distance < (RADIUS[:, None, None] + 2) ** 2)
    mass = near.sum((2, 3))
    once = (mass > WHOLE * AREA) & (weight.sum((2, 3)) - mass < STRAY * AREA)
    moments = np.stack([near.sum(2) @ X, near.sum(3) @ Y], -1)
    return moments / np.where(once, mass, np.nan)[..., None]
