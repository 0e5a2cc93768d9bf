"""Count goals from the pictures alone, as they come."""

import numpy as np

from miralib.table.finder import find_goal_ends

DARK = 0.5  # seconds without a goal's light before the next counts, since a drawn one may flicker


class Referee:
    """It is shown the same views again and again, `rate` times a second."""

    def __init__(self, rate: int) -> None:
        self._wait = round(DARK * rate)
        self._left: np.ndarray | int = 0  # for each view, the dark looks that must still pass

    def look(self, views: np.ndarray) -> np.ndarray:
        """uint8 [4, ..., 48, 80, 3] -> [4, ...]: 1 for a goal of that view's team, or -1, or 0.

        A goal counts once, when its light has crossed half of the floor, which takes about 0.5 s.
        """
        ends = find_goal_ends(views)
        goals = np.where(self._left == 0, ends, 0)
        self._left = np.where(ends != 0, self._wait, np.maximum(self._left - 1, 0))
        return goals
