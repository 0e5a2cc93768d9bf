"""The four views, drawn in whole numbers. Edges are soft, so that places show within a pixel."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numba import njit

from miralib.errors import MiraError
from miralib.labels import BALL_LABEL
from miralib.table import layout
from miralib.table.layout import COLOURS, FLOOR, MIRRORS, NEON, PIXEL, RADII, ROLES, VIEW_SIZE
from miralib.table.physics import Body

MAX_ZOOM = 16
OPAQUE = 256
HEIGHT, WIDTH = VIEW_SIZE[0] * PIXEL, VIEW_SIZE[1] * PIXEL
LINES, RAIL, CLOCK, CURTAIN = (44, 46, 92), (40, 34, 84), (140, 40, 175), (58, 60, 104)
HALO_RADIUS = 11 * PIXEL  # round a disc that blows


def zoom_of(size: tuple[int, int]) -> int:
    zoom = size[0] // VIEW_SIZE[0]
    if not 1 <= zoom <= MAX_ZOOM or tuple(size) != (zoom * VIEW_SIZE[0], zoom * VIEW_SIZE[1]):
        raise MiraError(
            f"A view of the table is {VIEW_SIZE[0]}x{VIEW_SIZE[1]}, or up to {MAX_ZOOM} whole "
            f"times that, not {size[0]}x{size[1]}."
        )
    return zoom


def draw(
    bodies: Sequence[Body],
    blowing: Sequence[bool],
    clock: int,
    wave: int,
    curtain: int,
    size: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Views uint8 [4, H, W, 3] and labels uint8 [4, H, W].

    `clock` is the length of the light along the rail. `wave` is how far a goal's light has come
    from the puck's end, and `curtain` how far the end of time has come from both sides.
    """
    zoom = zoom_of(size)
    x, y, floor, rail, scenery = _scenery(zoom)
    views, labels = np.empty((4, *size, 3), np.uint8), np.zeros((4, *size), np.uint8)
    views[:] = scenery
    lit = rail * _cover(clock - WIDTH // 2 - x, zoom) // OPAQUE
    for view, (sx, sy) in enumerate(MIRRORS):
        picture = views[view]
        _tint(picture, lit, CLOCK)
        if wave:
            behind = wave - WIDTH // 2 + (x if sx * bodies[0].x > 0 else -x)
            glow = np.maximum(150 - 2 * behind // PIXEL, 80) * _cover(behind, zoom) // OPAQUE
            _tint(picture, floor * glow // OPAQUE, NEON)
        if curtain:
            _tint(picture, floor * _cover(curtain - HEIGHT // 2 + abs(y), zoom) // OPAQUE, CURTAIN)
        places = [(WIDTH // 2 + sx * body.x, HEIGHT // 2 + sy * body.y) for body in bodies]
        for place, blows in zip(places[1:], blowing, strict=True):
            if blows:
                _circle(picture, labels[view], *place, HALO_RADIUS, zoom, NEON, 100, 0)
        for body, place in enumerate(places):
            colour, label = COLOURS[ROLES[view][body]], BALL_LABEL + body
            _circle(picture, labels[view], *place, RADII[body], zoom, colour, OPAQUE, label)
    return views, labels


def _cover(inside: np.ndarray, zoom: int) -> np.ndarray:
    """How much of a pixel a shape covers, up to OPAQUE, if its centre is so far `inside`."""
    return np.minimum(np.maximum(inside * zoom * OPAQUE // PIXEL + OPAQUE // 2, 0), OPAQUE)


@cache
def _scenery(zoom: int) -> tuple[np.ndarray, ...]:
    """The pixels' x [W] and y [H, 1], the cover of the floor and the clock's rail, the picture."""
    x, y = (
        (2 * np.arange(zoom * side, dtype=np.int64) + 1) * PIXEL // (2 * zoom) - side * PIXEL // 2
        for side in VIEW_SIZE[::-1]
    )
    y = y[:, None]

    def length(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.sqrt(a * a + b * b).astype(np.int64)  # IEEE 754 fixes a root's every bit

    beyond_x = np.maximum(abs(x) - layout.HALF_LENGTH + layout.CORNER, 0)
    beyond_y = np.maximum(abs(y) - layout.HALF_WIDTH + layout.CORNER, 0)
    floor = _cover(layout.CORNER - length(beyond_x, beyond_y), zoom)
    to_line = np.minimum(abs(length(x, y) - 9 * PIXEL), np.maximum(abs(x), 9 * PIXEL - abs(y)))
    to_line = np.minimum(to_line, abs(length(abs(x) - WIDTH // 2, y) - 14 * PIXEL))
    mouth = _cover(layout.GOAL_HALF_WIDTH - abs(y), zoom)
    glow = np.maximum(70 - 12 * (layout.HALF_LENGTH - abs(x)) // PIXEL, 0)
    picture = np.full((*floor.shape, 3), FLOOR, np.uint8)
    _tint(picture, _cover(PIXEL // 2 - to_line, zoom), LINES)
    _tint(picture, glow * mouth // OPAQUE, NEON)
    _tint(picture, OPAQUE - floor, RAIL)
    _tint(picture, (OPAQUE - floor) * mouth // OPAQUE, NEON)
    return x, y, floor, _cover(abs(y) - layout.HALF_WIDTH, zoom), picture


@njit(cache=True, nogil=True)
def _blend(picture: np.ndarray, row: int, column: int, colour: tuple[int, ...], cover: int) -> None:
    for channel in range(3):
        old = np.int64(picture[row, column, channel])
        picture[row, column, channel] = old + (colour[channel] - old) * cover // OPAQUE


@njit(cache=True, nogil=True)
def _tint(picture: np.ndarray, cover: np.ndarray, colour: tuple[int, ...]) -> None:
    """Lay `colour` over `picture` [H, W, 3], as thickly as `cover` [H, W] says."""
    for row in range(cover.shape[0]):
        for column in range(cover.shape[1]):
            if cover[row, column]:
                _blend(picture, row, column, colour, cover[row, column])


@njit(cache=True, nogil=True)
def _circle(
    picture: np.ndarray,
    labels: np.ndarray,
    x: int,
    y: int,
    radius: int,
    zoom: int,
    colour: tuple[int, ...],
    opacity: int,
    label: int,
) -> None:
    """A filled circle at (x, y) from the top left. It labels the pixels that it half covers."""
    x, y, radius = x * zoom, y * zoom, radius * zoom
    height, width = labels.shape
    for row in range(max((y - radius) // PIXEL - 1, 0), min((y + radius) // PIXEL + 2, height)):
        for col in range(max((x - radius) // PIXEL - 1, 0), min((x + radius) // PIXEL + 2, width)):
            dx, dy = col * PIXEL + PIXEL // 2 - x, row * PIXEL + PIXEL // 2 - y
            inside = radius - int(math.sqrt(dx * dx + dy * dy))
            cover = min(max(inside * OPAQUE // PIXEL + OPAQUE // 2, 0), OPAQUE)
            _blend(picture, row, col, colour, cover * opacity // OPAQUE)
            if inside >= 0:
                labels[row, col] = label
