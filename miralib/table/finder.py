"""Find the bodies, a goal's light and halos in pictures of the table by their colours alone."""

import numpy as np
from numba import njit

from miralib.errors import MiraError
from miralib.labels import BALL_LABEL
from miralib.table import layout
from miralib.table.drawing import CLOCK, HALO_RADIUS, RAIL
from miralib.table.layout import COLOURS, FLOOR, MIRRORS, NEON, PIXEL, RADII, ROLES, VIEW_SIZE

HEIGHT, WIDTH = VIEW_SIZE
X, Y = (np.arange(side, dtype=np.float32) + (1 - side) / 2 for side in (WIDTH, HEIGHT))
RADIUS = np.array(RADII, np.float32) / PIXEL
AREA = np.pi * RADIUS**2
DARK = np.array(FLOOR, np.float32)
SHADES = np.array([*COLOURS, NEON], np.float32) - DARK
TOLERANCE = 80  # how far a pixel may be, in RGB levels, from a mix of the floor and its colour
# As shares of a body's area: the least that is a body, and the most of its colour elsewhere.
WHOLE, STRAY = 0.6, 0.25
LIT = 0.5  # of the floor that the bodies leave free. Four halos light less.
FAINT = 0.25  # a pixel with less cover than this has no colour
SPREAD = 6  # pixels over which a body's colour is gathered, to find the spot that has most
INSIDE = (abs(Y[:, None]) < layout.HALF_WIDTH / PIXEL) & (abs(X) < layout.HALF_LENGTH / PIXEL)


def find_bodies(video: np.ndarray) -> np.ndarray:
    """uint8 [4, ..., 48, 80, 3] -> [4, ..., 5, 2]: where each view shows the puck and each player.

    Places are those of `Match.places`, whatever the view's mirror and colours. A body that is not
    there exactly once is NaN. The first views alone will do.
    """
    found = [_find(*_shades(picture)) for picture in _pictures(video)]
    by_role = np.reshape(found, (*video.shape[:-3], 5, 2))
    return np.stack([x[..., ROLES[view], :] * MIRRORS[view] for view, x in enumerate(by_role)])


def find_labels(video: np.ndarray) -> np.ndarray:
    """uint8 [4, ..., 48, 80, 3] -> uint8 [4, ..., 48, 80]: masks, as `Match` draws them."""
    pairs = map(_shades, _pictures(video))
    roles = np.reshape(
        [np.where(cover >= 0.5, shade, -1) for shade, cover in pairs], video.shape[:-1]
    )
    # Neon, and the -1 of no colour, are scenery.
    labels = np.pad(BALL_LABEL + np.argsort(ROLES), ((0, 0), (0, 2))).astype(np.uint8)
    return np.stack([labels[view][x] for view, x in enumerate(roles)])


def find_goals(video: np.ndarray) -> np.ndarray:
    """uint8 [4, ..., 48, 80, 3] -> bool [4, ...]: whether a goal lights most of the floor."""
    return find_goal_ends(video) != 0


def find_goal_ends(video: np.ndarray) -> np.ndarray:
    """As `find_goals`, with 1 where more of the light is on the picture's right, and else -1.

    The light spreads from the goal. So when it is first found, that is the end that was scored in.
    """
    lit = (((_shades(picture)[0] == len(COLOURS)) & INSIDE).sum(0) for picture in _pictures(video))
    columns = np.reshape([*lit], (*video.shape[:-3], WIDTH))
    found = columns.sum(-1) > LIT * (INSIDE.sum() - AREA.sum())
    return found * np.where(columns @ X > 0, 1, -1)


def find_clock(pictures: np.ndarray) -> np.ndarray:
    """uint8 [..., 48, 80, 3] -> [...]: the share of a round that is left, by the rail's light."""
    light = np.subtract(CLOCK, RAIL, dtype=np.float32)
    lit = (pictures[..., [0, -1], :, :] - np.array(RAIL, np.float32)) @ light / (light @ light)
    return (lit > 0.5).mean((-2, -1))


def find_halos(pictures: np.ndarray, places: np.ndarray) -> np.ndarray:
    """uint8 [..., 48, 80, 3] -> [...]: how plainly a halo ends round each of the `places` [..., 2].

    It is the step in neon across that edge, in RGB levels. The median over directions ignores
    bodies in the way and others' halos. Places are in the picture's own directions.
    """
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    ring = np.stack([np.cos(angles), np.sin(angles)], -1)
    radii = HALO_RADIUS / PIXEL + np.array([-1.5, 1.5])[:, None, None]
    points = np.nan_to_num(places).reshape(-1, 1, 1, 2) + radii * ring - (X[0], Y[0])
    x, y = np.moveaxis(points.round().astype(int), -1, 0)  # [N, 2, 16]
    flat, inside = (
        pictures.reshape(-1, *VIEW_SIZE, 3),
        (x.clip(0, WIDTH - 1), y.clip(0, HEIGHT - 1)),
    )
    colours = flat[np.arange(len(flat))[:, None, None], inside[1], inside[0]].astype(np.float32)
    neon = colours[..., [0, 2]].min(-1) - colours[..., 1]
    seen = ((x == inside[0]) & (y == inside[1])).all(1)
    steps = np.ma.masked_where(~seen, neon[:, 0] - neon[:, 1])
    return np.ma.median(steps, -1).filled(0).reshape(places.shape[:-1])


def _pictures(video: np.ndarray) -> np.ndarray:
    fits = video.ndim > 3 and video.shape[-3:] == (*VIEW_SIZE, 3) and len(video) <= len(MIRRORS)
    if not fits or not video.size or video.dtype != np.uint8:
        raise MiraError(
            f"Video of the table is uint8 [views, ..., {HEIGHT}, {WIDTH}, 3] with 1 to 4 views, "
            f"not {video.dtype} {[*video.shape]}."
        )
    return video.reshape(-1, *VIEW_SIZE, 3)


@njit(cache=True, nogil=True)
def _shades(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the SHADES each pixel has, or -1, and how much of the pixel it covers: [H, W]."""
    shades, covers = np.full(VIEW_SIZE, -1, np.int8), np.zeros(VIEW_SIZE, np.float32)
    full = (SHADES**2).sum(1)
    faintest = FAINT**2 * full.min()
    for row, column in np.ndindex(HEIGHT, WIDTH):
        r = picture[row, column, 0] - DARK[0]
        g = picture[row, column, 1] - DARK[1]
        b = picture[row, column, 2] - DARK[2]
        light, least = r * r + g * g + b * b, float(TOLERANCE**2)
        if light < faintest:
            continue
        for shade in range(len(SHADES)):
            along = r * SHADES[shade, 0] + g * SHADES[shade, 1] + b * SHADES[shade, 2]
            cover = min(max(along / full[shade], 0.0), 1.0)
            miss = light - 2 * cover * along + cover**2 * full[shade]
            if miss <= least:
                least, covers[row, column] = miss, cover
                shades[row, column] = shade if cover > FAINT else -1
    return shades, covers


@njit(cache=True, nogil=True)
def _find(shades: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """[5, 2], by role and in the picture's own directions."""
    found = np.full((len(COLOURS), 2), np.nan, np.float32)
    for role in range(len(COLOURS)):
        rows, columns = np.nonzero(shades == role)
        weights, gathered = np.empty(len(rows)), np.zeros(VIEW_SIZE, np.float32)
        for n in range(len(rows)):
            row, column = int(rows[n]), int(columns[n])
            # An edge is where a colour is at half strength, which blur and a lit floor barely move.
            weights[n] = min(max((covers[row, column] - 0.4) / 0.3, 0.0), 1.0)
            for y in range(max(row - SPREAD + 1, 0), min(row + SPREAD, HEIGHT)):
                for x in range(max(column - SPREAD + 1, 0), min(column + SPREAD, WIDTH)):
                    nearness = (SPREAD - abs(y - row)) * (SPREAD - abs(x - column))
                    gathered[y, x] += weights[n] * nearness
        y, x = divmod(int(gathered.argmax()), WIDTH)
        near = weights * ((rows - y) ** 2 + (columns - x) ** 2 < (RADIUS[role] + 2) ** 2)
        mass = near.sum()
        if mass > WHOLE * AREA[role] and weights.sum() - mass < STRAY * AREA[role]:
            found[role] = (near * X[columns]).sum() / mass, (near * Y[rows]).sum() / mass
    return found
