"""The three arenas' looks, painted once into textures for the ray caster."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from miralib.arena import field

TEXEL = 12.0  # units
FLOOR_HALF = 5400.0  # the floor's texture reaches this far from the centre spot
WALL_TOP = 2700.0
WIDE, TALL = int(2 * FLOOR_HALF / TEXEL), int(WALL_TOP / TEXEL)  # a panel's texels
# The panels that stand around the floor. All but the sky are pairs: at negative y or x, then not.
ENDS, SIDES, CORNERS, NET_BACKS, NET_SIDES, SKY = range(0, 12, 2)
Colour = tuple[int, int, int]
Textures = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Look:
    floor: Colour
    stripe: Colour
    line: Colour
    stands: Colour
    skyline: Colour
    horizon: Colour
    zenith: Colour
    roofs: str  # the shape of the skyline


LOOKS = {
    "Meadow Park": Look(
        (48, 118, 56), (62, 138, 66), (150, 200, 150), (62, 72, 92), (52, 104, 92),
        (140, 185, 225), (70, 125, 205), "hills",
    ),
    "Midnight Docks": Look(
        (38, 42, 70), (52, 57, 90), (105, 135, 175), (40, 34, 66), (30, 24, 54),
        (120, 72, 135), (22, 18, 58), "towers",
    ),
    "Ember Canyon": Look(
        (106, 78, 58), (126, 95, 68), (190, 165, 125), (78, 56, 54), (138, 80, 62),
        (225, 170, 125), (110, 120, 170), "mesas",
    ),
}  # fmt: skip


def _paint(canvas: np.ndarray, colour: Colour | np.ndarray, cover: np.ndarray | float) -> None:
    """Blend `colour` into `canvas` [H, W, 3] by `cover` [H, W]."""
    canvas += (np.asarray(colour, np.float32) - canvas) * np.asarray(cover, np.float32)[..., None]


def _floor(look: Look) -> np.ndarray:
    """[y, x, 3]: mown squares that show speed, the markings, and each goal area in its colour."""
    axis = np.arange(-FLOOR_HALF, FLOOR_HALF, TEXEL) + TEXEL / 2
    x, y = np.meshgrid(axis, axis)
    canvas = np.full((*x.shape, 3), look.floor, np.float32)
    _paint(canvas, look.stripe, 0.7 * (y // 650 % 2) + 0.3 * ((x + 362) // 725 % 2))
    area = np.maximum(abs(x) - 1500, field.HALF_LENGTH - 1150 - abs(y))
    for side, colour in zip((y < 0, y > 0), field.TEAM_COLOURS, strict=True):
        _paint(canvas, colour, 0.22 * (side & (area < 0)))
    radius = np.hypot(x, y)
    lines = (abs(y) < 35) | (abs(radius - 900) < 35) | (abs(area) < 30) | (radius < 110)
    _paint(canvas, look.line, lines)
    corner = abs(x) + abs(y) - (field.HALF_WIDTH + field.HALF_LENGTH - field.CORNER)
    outside = (abs(x) > field.HALF_WIDTH) | (abs(y) > field.HALF_LENGTH) | (corner > 0)
    _paint(canvas, look.stands, 0.6 * outside)
    return canvas


def _wall(look: Look, wall: int) -> np.ndarray:
    """[z, u, 4] with opacity last. Walls 0 and 1 are the ends (u is x), 2 and 3 the sides."""
    u, z = np.meshgrid(
        np.arange(-FLOOR_HALF, FLOOR_HALF, TEXEL) + TEXEL / 2, np.arange(0, WALL_TOP, TEXEL)
    )
    canvas = np.full((*u.shape, 3), look.skyline, np.float32)
    wave = np.sin(u / 520 + 2.1 * wall) + 0.6 * np.sin(u / 290 + 4.0 * wall)
    roof = {
        "hills": 1500 + 190 * wave,
        "towers": 1550 + 420 * np.sin(u // 480 * 2.4 + wall),
        "mesas": 1550 + 380 * np.clip(2 * wave, -0.8, 1),
    }[look.roofs]
    _paint(canvas, look.horizon, 0.25 * np.clip((z - 1000) / 1200, 0, 1))
    _paint(canvas, look.stands, z < 1050)
    _paint(canvas, look.line, 0.22 * ((z > 400) & (z < 1050) & ((u + 500) % 1000 > 200)))
    blue = np.full(u.shape, wall == 0) if wall < 2 else u < 0
    for side, colour in zip((blue, ~blue), field.TEAM_COLOURS, strict=True):
        # The boards are darker than any car, and the two sides differ, so a view has a bearing.
        _paint(canvas, 0.5 * np.array(colour) + 10, side & (z < 330))
        _paint(canvas, colour, 0.7 * (side & (z > 960) & (z < 1050) & (wall != 3)))
        if wall < 2:
            posts = (abs(u) < field.GOAL_HALF_WIDTH + 110) & (z < field.GOAL_HEIGHT + 110)
            _paint(canvas, 0.75 * np.array(colour) + 60, side & posts)
    return np.dstack([canvas, 255 * (z < roof)])


@cache
def textures(arena: str) -> Textures:
    """The atlas, its float palette [N, 3], and the sky's colours [2, 3]: horizon and zenith.

    The atlas is flat: the floor [WIDE, WIDE], then each panel [TALL, WIDE]. A texel is a row of the
    palette, and 0 is the sky. One byte a texel keeps what a view reads in the cache.
    """
    look = LOOKS[arena]
    floor = np.dstack([_floor(look), np.ones((WIDE, WIDE))])
    rgba = np.vstack([floor, *(_wall(look, wall) for wall in range(4))]).astype(np.uint8)
    packed = rgba.view(np.uint32)[..., 0] * (rgba[..., 3] > 0)
    found = np.unique(packed)
    plain, count = np.searchsorted(found, packed), len(found)
    sides = plain[-2 * TALL :]
    corners = np.where(sides > 0, sides + count, 0)
    nets_and_sky = np.repeat([*range(2 * count, 2 * count + 4), 0], TALL * WIDE)
    paints = found.view(np.uint8).reshape(-1, 4)[:, :3]
    nets = np.float32(0.3 * np.array(field.TEAM_COLOURS) + 8).astype(float)
    palette = np.vstack([paints, 0.85 * paints, nets, 1.35 * nets]).astype(np.float32)
    atlas = np.concatenate([plain, corners, nets_and_sky], axis=None)
    sky = np.array([look.horizon, look.zenith], np.float32)
    return atlas.astype(np.min_scalar_type(len(palette))), palette, sky
