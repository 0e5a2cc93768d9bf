"""Read the scoreboard and the replay's banner from pictures, by the game's own lettering."""

from functools import cache
from itertools import product

import numpy as np

from miralib.arena import hud
from miralib.arena.field import TEAM_COLOURS

LEGIBLE = 25  # levels of 255: the most by which a character's pixels may be off on average
ILLEGIBLE = -1
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@cache
def _digits(background: tuple[int, int, int]) -> np.ndarray:
    """[10, 7, 5, 3]."""
    return np.stack([hud.text(str(digit), background) for digit in range(10)]).astype(np.float32)


def _read_digit(
    cell: np.ndarray, background: tuple[int, int, int], compressed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The digit that is nearest to `cell` [..., 7, 5, 3], and its pixels' mean error."""
    off = cell[..., None, :, :, :] - _digits(background)
    if not compressed:
        errors = np.abs(off).mean((-3, -2, -1))
        return errors.argmin(-1), errors.min(-1)
    luma = off @ LUMA
    off = luma + (off - luma).mean((-3, -2), keepdims=True)
    return luma.var((-3, -2, -1)).argmin(-1), np.abs(off).mean((-3, -2, -1)).min(-1)


def _strokes(frames: np.ndarray, panel: np.ndarray, down: float, margin: int) -> np.ndarray | None:
    """What stands in the place of a centred `panel`, at its size. None if it does not fit."""
    rows, columns = hud.place(frames.shape[-3:-1], panel.shape[:2], down, 0.5, margin)
    if rows.stop == 0:
        return None
    (height, width), times = panel.shape[:2], hud.zoom(frames.shape[-3:-1])
    shape = *frames.shape[:-3], height, times, width, times, 3
    return frames[..., rows, columns, :].reshape(shape).mean((-4, -2), dtype=np.float32)


def read_scoreboard(
    frames: np.ndarray, tolerance: float = LEGIBLE, compressed: bool = False
) -> np.ndarray:
    """[..., H, W, 3], from 0 to 255, to [..., 3]: Blue's goals, the clock's seconds and Orange's.

    All three are ILLEGIBLE unless every digit is within `tolerance` of the game's. An ordinary
    video keeps little detail of colour, so if `compressed`, only a digit's mean colour counts.
    """
    found = np.full((*frames.shape[:-3], 3), ILLEGIBLE)
    # A score has one digit or two. A wider board contains a narrower one, so it is read last.
    for blue, orange in product((1, 2), repeat=2):
        board = _strokes(frames, hud.scoreboard([10 ** (blue - 1), 10 ** (orange - 1)], 0), 0, 0)
        if board is None:
            continue
        clock = 4 * blue + 1
        fields = (
            (TEAM_COLOURS[0], [4 * n for n in range(blue)], [10, 1][-blue:]),
            (hud.PANEL, [clock, clock + 8, clock + 12], [60, 10, 1]),
            (TEAM_COLOURS[1], [clock + 17 + 4 * n for n in range(orange)], [10, 1][-orange:]),
        )
        values, legible = np.zeros_like(found), np.ones(found.shape[:-1], bool)
        for field, (background, columns, units) in enumerate(fields):
            for column, unit in zip(columns, units, strict=True):
                cell = board[..., column : column + 5, :]
                digit, error = _read_digit(cell, background, compressed)
                values[..., field] += unit * digit
                legible &= error < tolerance
        found[legible] = values[legible]
    return found


def shows_replay(frames: np.ndarray) -> np.ndarray:
    """[..., H, W, 3], from 0 to 255, to bool [...]: the replay's banner is legible."""
    banner = hud.text("REPLAY", hud.BANNER)
    if (shown := _strokes(frames, banner, 1, 2)) is None:
        return np.zeros(frames.shape[:-3], bool)
    return np.abs(shown - banner).mean((-3, -2, -1)) < LEGIBLE
