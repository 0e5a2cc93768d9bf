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


def draw(
    views: np.ndarray,
    labels: np.ndarray,
    score: list[int],
    clock: int,
    boost: np.ndarray,
    replay: bool,
) -> None:
    """Draw over `views` [4, H, W, 3] and `labels` [4, H, W]. What does not fit is left out."""
    height, width = labels.shape[1:]
    zoom = max(1, min(height // VIEW_SIZE[0], width // VIEW_SIZE[1]))

    def paste(panel: np.ndarray, down: float, across: float, margin: int) -> None:
        panel = panel.repeat(zoom, -3).repeat(zoom, -2) if zoom > 1 else panel
        (h, w), gap = panel.shape[-3:-1], margin * zoom
        if h + 2 * gap <= height and w + 2 * gap <= width:
            top = gap + int(down * (height - h - 2 * gap))
            left = gap + int(across * (width - w - 2 * gap))
            views[:, top : top + h, left : left + w] = panel
            labels[:, top : top + h, left : left + w] = HUD_LABEL

    paste(scoreboard(score, clock), 0, 0.5, 0)
    if replay:
        paste(text("REPLAY", BANNER), 1, 0.5, 2)
    else:
        gauge = np.full((4, 4, 20, 3), PANEL, np.uint8)
        full = (18 * boost[:, None] - np.arange(18)).clip(0, 1)[:, None, :, None]
        gauge[:, 1:3, 1:19] = full * GAUGE + (1 - full) * PANEL
        paste(gauge, 1, 1, 2)
