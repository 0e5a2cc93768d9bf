"""What an agent is paid for a step. Like all that it knows, this is read from its pictures."""

from collections.abc import Callable

import numpy as np

from miralib.agents.sight import OWN, PUCK, Sight

# What N players see after a step, and their goals in it (1, -1 or 0), to their rewards [N].
Reward = Callable[[Sight, np.ndarray], np.ndarray]


def attack(sight: Sight, goals: np.ndarray) -> np.ndarray:
    """Goals are rare, so each pixel by which the puck goes right, or comes nearer, pays too."""
    after = sight.places[:, PUCK] - sight.places[:, OWN]
    before = after - sight.moves[:, PUCK] + sight.moves[:, OWN]
    nearer = np.linalg.norm(before, axis=-1) - np.linalg.norm(after, axis=-1)
    return goals + 0.03 * sight.moves[:, PUCK, 0] + 0.01 * nearer


def clear(sight: Sight, goals: np.ndarray) -> np.ndarray:
    """It pays for every step on which the player sees no puck in its own half."""
    return 0.1 * ~(sight.seen[:, PUCK] & (sight.places[:, PUCK, 0] <= 0))
