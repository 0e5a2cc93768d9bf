"""The score, clock and boost gauge, drawn in whole pixels so that they stay legible."""

from functools import lru_cache

import numpy as np

from miralib.arena.field import TEAM_COLOURS, VIEW_SIZE
from miralib.labels import HUD_LABEL

# Five rows of three pixels, one octal digit for each row.
FONT = dict(zip("0123456789:REPLAY", (
    "75557 26227 71747 71717 55711 74717 74757 71111 75757 75717 02020 "
    "65655 74647 75744 44447 25755 55222"
).split(), strict=True))  # fmt: skip
INK, PANEL, GAUGE = (215, 220, 225), (30, 34, 46), (250, 195, 60)
BANNER = (170, 30, 40)


@lru_cache(maxsize=512)
def text(letters: str, background: tuple[int, int, int]) -> np.ndarray:
    """Uint8 [7, 4 * len(letters) + 1, 3]."""
    ink = np.zeros((7, 4 * len(letters) + 1), bool)
    for place, letter in enumerate(letters):
        rows = np.array([int(row) for row in FONT[letter]])
        ink[1:6, 4 * place + 1 : 4 * place + 4] = rows[:, None] & [4, 2, 1]
    return np.where(ink[..., None], INK, background).astype(np.uint8)


def scoreboard(score: list[int], clock: int) -> np.ndarray:
    """Uint8 [7, width, 3], for the two teams' goals and the clock's seconds."""
    blue, orange = (text(str(n), colour) for n, colour in zip(score, TEAM_COLOURS, strict=True))
    return np.hstack([blue, text(f"{clock // 60}:{clock % 60:02}", PANEL), orange])


def zoom(size: tuple[int, ...]) -> int:
    """How many pixels wide a stroke is, in views of `size`."""
    return max(1, min(size[0] // VIEW_SIZE[0], size[1] // VIEW_SIZE[1]))


def place(
    size: tuple[int, ...], panel: tuple[int, ...], down: float, across: float, margin: int
) -> tuple[slice, slice]:
    """The rows and columns of a view that a `panel` of that size covers, if it fits."""
    (height, width), times = size, zoom(size)
    h, w, gap = times * panel[0], times * panel[1], times * margin
    if h + 2 * gap > height or w + 2 * gap > width:
        return slice(0), slice(0)
    top = gap + int(down * (height - h - 2 * gap))
    left = gap + int(across * (width - w - 2 * gap))
    return slice(top, top + h), slice(left, left + w)


def _paste(
    views: np.ndarray, panel: np.ndarray, down: float, across: float, margin: int
) -> tuple[slice, slice]:
    """Over `views` [..., H, W, 3], if it fits. Gives its `place`."""
    rows, columns = place(views.shape[-3:-1], panel.shape[-3:-1], down, across, margin)
    if rows.stop:
        times = zoom(views.shape[-3:-1])
        views[..., rows, columns, :] = panel.repeat(times, -3).repeat(times, -2)
    return rows, columns


def paste_scoreboard(views: np.ndarray, score: list[int], clock: int) -> tuple[slice, slice]:
    return _paste(views, scoreboard(score, clock), 0, 0.5, 0)


def paste_banner(views: np.ndarray) -> tuple[slice, slice]:
    return _paste(views, text("REPLAY", BANNER), 1, 0.5, 2)


def _paste_gauges(views: np.ndarray, boost: np.ndarray) -> tuple[slice, slice]:
    gauge = np.full((4, 4, 20, 3), PANEL, np.uint8)
    full = (18 * boost[:, None] - np.arange(18)).clip(0, 1)[:, None, :, None]
    gauge[:, 1:3, 1:19] = full * GAUGE + (1 - full) * PANEL
    return _paste(views, gauge, 1, 1, 2)


def draw(
    views: np.ndarray,
    labels: np.ndarray,
    score: list[int],
    clock: int,
    boost: np.ndarray,
    replay: bool,
) -> None:
    """Draw over `views` [4, H, W, 3] and `labels` [4, H, W]. What does not fit is left out."""
    top = paste_scoreboard(views, score, clock)
    for rows, columns in (top, paste_banner(views) if replay else _paste_gauges(views, boost)):
        labels[:, rows, columns] = HUD_LABEL
