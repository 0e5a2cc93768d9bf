"""A world with something to remember: the arena, hung with banners that are new in every match."""

import math
from functools import cache, cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from miralib.arena import Match, field, looks
from miralib.arena.match import COUNTDOWN
from miralib.data.checks import whole
from miralib.keys import KEYS, A, D, W

WIDE, BOTTOM, TOP = 1350.0, 340.0, 1600.0  # of a banner, in Unreal units
COLUMNS = math.ceil(2 * looks.FLOOR_HALF / WIDE)
# The arenas' own colours, since the shipped codec has never seen any others.
PAINTS = np.array(
    [c for x in looks.LOOKS.values() for c in (x.stripe, x.skyline, x.horizon, x.zenith)]
    + list(field.TEAM_COLOURS),
    np.float32,
)
PANELS = looks.NET_BACKS  # all that come before the nets: ends, sides and corners
CENTRES = np.array([(x, y) for y in (-1900, 1900) for x in (-1400, 1400)])  # of the cars' loops


@cache
def _hung(arena: str) -> np.ndarray:
    """The arena's atlas, in which each banner reads a row of its own after the palette's last."""
    plain, palette, _ = looks.textures(arena)
    atlas = plain.astype(np.uint16)
    walls = atlas.reshape(-1, looks.WIDE)[looks.WIDE :].reshape(-1, looks.TALL, looks.WIDE)
    along, up = np.meshgrid(*(looks.TEXEL * np.arange(n) for n in (looks.WIDE, looks.TALL)))
    goal = abs(along - looks.FLOOR_HALF) < field.GOAL_HALF_WIDTH + 150
    for panel in range(PANELS):
        art = (up >= BOTTOM) & (up < TOP) & ~(goal & (panel < looks.SIDES))
        walls[panel][art] = (len(palette) + panel * COLUMNS + along // WIDE)[art]
    return atlas


class Gallery(Match):
    """The `Match` of the same seed, but for its walls. Nothing else in it tells their colours."""

    @cached_property
    def art(self) -> np.ndarray:
        """The banners' colours, float32 [N, 3] from 0 to 255."""
        return np.random.default_rng([self.seed, 1]).choice(PAINTS, PANELS * COLUMNS)

    def _textures(self) -> looks.Textures:
        _, palette, sky = super()._textures()
        return _hung(self.arena), np.vstack([palette, self.art]), sky


class Tour(NamedTuple):
    """Each car's laps, from the kickoff."""

    frames: np.ndarray  # uint8 [4, T, H, W, 3]
    keys: np.ndarray  # bool [4, T, 9]
    poses: np.ndarray  # float32 [4, T, FIELDS]: the cars' rows of `miralib.bodies`


def tour(seed: int, frames: int, size: tuple[int, int] = field.VIEW_SIZE) -> Tour:
    """Each car drives round a circle in a quarter of `Gallery(seed)`. A lap takes 3 to 6 s."""
    frames, rngs = (
        whole("frames", frames, 1),
        (np.random.default_rng([seed, 2, n]) for n in count()),
    )
    rows = next(filter(None, (_laps(Match(seed, noise=False), frames, rng) for rng in rngs)))
    match, views, poses = _kicked_off(Gallery(seed, noise=False)), [], []
    for keys in rows:
        views.append(match.render(size))
        poses.append(match.bodies()[1:])
        match.step(keys)
    return Tour(*(np.stack(part, 1) for part in (views, rows, poses)))


def _kicked_off(match: Match) -> Match:
    for _ in range(COUNTDOWN):
        match.step()
    return match


def _laps(match: Match, frames: int, rng: np.random.Generator) -> list[np.ndarray] | None:
    """The keys [4, 9] of each frame, or None if they led to a goal or a demolition."""
    events, rows = len(_kicked_off(match).events), []
    x, y, _ = match.state.position[1:].T
    sides = np.array([x[0] > x[1], x[0] <= x[1], x[2] > x[3], x[2] <= x[3]])
    centres = CENTRES[2 * (y > 0) + sides] + rng.uniform(-150, 150, (4, 2))
    radii, senses = rng.uniform(650, 1100, 4), rng.choice([-1, 1], 4)
    for _ in range(frames):
        out = (match.state.position[1:, :2] - centres) @ [1, 1j]
        aim = radii * np.exp(1j * (np.angle(out) + 0.7 * senses)) - out
        turn = np.angle(aim / (match.state.axes[1:, 0, :2] @ [1, 1j] + 1e-9))
        keys = np.zeros((4, len(KEYS)), bool)
        keys[:, W], keys[:, A], keys[:, D] = True, turn < -0.3, turn > 0.3
        rows.append(keys)
        match.step(keys)
    return rows if len(match.events) == events else None
