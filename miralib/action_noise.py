"""The paper's action noise, which every game puts on top of its bots' keys."""

from collections.abc import Callable
from random import Random

import numpy as np


def noise_kinds(rng: Random, players: int, wanted: bool) -> tuple[str, ...]:
    """Each player's kind of noise for a match. It draws as many numbers if none is `wanted`."""
    kinds = tuple(rng.choice(["none", "none", "noop", "random"]) for _ in range(players))
    return kinds if wanted else ("none",) * players


class Noise:
    """Takes a player's keys away for spans of a match: to press nothing, or to press at random."""

    def __init__(self, kind: str, rng: Random, random_keys: Callable[[Random], np.ndarray]) -> None:
        self.kind, self.rng, self.random_keys = kind, rng, random_keys
        self.held: np.ndarray | None = None
        self.hold = 0
        self.restart()

    def restart(self) -> None:
        """Every round begins with the bot in charge."""
        self.active, self.left = False, self.rng.randint(20, 100)

    def apply(self, keys: np.ndarray) -> np.ndarray:
        """The bot's `keys` [K], or the noise that replaces them. Call it once a frame."""
        rng = self.rng
        self.left -= 1
        if self.left <= 0 and self.kind != "none":
            self.active = not self.active
            longest = 40 if self.active and self.kind == "noop" else 120
            self.left = rng.randint(15, longest)
        self.hold -= 1
        if self.hold <= 0 and self.kind == "random":
            self.hold = rng.choice([2, 4, 6, 10, 14, 20, 36])
            self.held = self.random_keys(rng)
        if not self.active:
            return keys
        return np.zeros_like(keys) if self.held is None else self.held
