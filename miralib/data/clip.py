"""A stretch of one match, in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Clip:
    """T frames as P players saw them.

    frames:  uint8 [P, T, H, W, 3]
    keys:    bool [P, T, K]; row t causes frame t + 1
    masks:   uint8 [P, T, H, W] (0 scenery, 1 ball, 2..5 cars, 6 HUD), or None
    physics: T rows, one a frame for all players, with the cars in player order; or None
    """

    frames: np.ndarray
    keys: np.ndarray
    masks: np.ndarray | None
    physics: Sequence[Row] | None
    fps: float

    def __repr__(self) -> str:
        players, frames, height, width, _ = self.frames.shape
        views = f"{players} view{'s' * (players != 1)}"
        return f"Clip({views}, {frames} frames of {height}x{width} at {self.fps:.4g} fps)"
