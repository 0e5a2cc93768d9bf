"""Read the arena's scoreboard from pictures, by comparing them with the game's own lettering."""

from functools import cache
from itertools import product

import numpy as np

from miralib.arena import hud
from miralib.arena.field import TEAM_COLOURS, VIEW_SIZE
from miralib.errors import MiraError

LEGIBLE = 25  # levels of 255: the most by which a character's pixels may be off on average
ILLEGIBLE = -1


@cache
def _digits(background: tuple[int, int, int]) -> np.ndarray:
    """[10, 7, 5, 3]."""
    return np.stack([hud.text(str(digit), background) for digit in range(10)]).astype(np.float32)


def _check(frames: np.ndarray) -> None:
    if np.shape(frames)[-3:] != (*VIEW_SIZE, 3):
        raise MiraError(f"A scoreboard is read from views of {VIEW_SIZE}, not {np.shape(frames)}.")


def read_scoreboard(frames: np.ndarray) -> np.ndarray:
    """Uint8 [..., H, W, 3] to [..., 3]: Blue's goals, the clock's seconds and Orange's goals.

    All three are ILLEGIBLE unless every digit is legible.
    """
    _check(frames)
    found = np.full((*frames.shape[:-3], 3), ILLEGIBLE)
    # A score has one digit or two. A wider board contains a narrower one, so it is read last.
    for blue, orange in product((1, 2), repeat=2):
        left = (VIEW_SIZE[1] - 4 * (blue + orange) - 19) // 2
        clock = left + 4 * blue + 1
        fields = (
            (TEAM_COLOURS[0], [left + 4 * n for n in range(blue)], [10, 1][-blue:]),
            (hud.PANEL, [clock, clock + 8, clock + 12], [60, 10, 1]),
            (TEAM_COLOURS[1], [clock + 17 + 4 * n for n in range(orange)], [10, 1][-orange:]),
        )
        values, legible = np.zeros_like(found), np.ones(found.shape[:-1], bool)
        for field, (background, columns, units) in enumerate(fields):
            for column, unit in zip(columns, units, strict=True):
                cell = frames[..., None, :7, column : column + 5, :]
                errors = np.abs(cell - _digits(background)).mean((-3, -2, -1))
                values[..., field] += unit * errors.argmin(-1)
                legible &= errors.min(-1) < LEGIBLE
        found[legible] = values[legible]
    return found


def shows_replay(frames: np.ndarray) -> np.ndarray:
    """Uint8 [..., H, W, 3] to bool [...]: the replay's banner is legible."""
    _check(frames)
    banner = hud.text("REPLAY", hud.BANNER).astype(np.float32)
    (height, width), left = banner.shape[:2], (VIEW_SIZE[1] - banner.shape[1]) // 2
    place = frames[..., -height - 2 : -2, left : left + width, :]
    return np.abs(place - banner).mean((-3, -2, -1)) < LEGIBLE
