"""Who presses the keys: scripted bots, and the random keys of action noise."""

from collections.abc import Sequence
from random import Random

import numpy as np

from miralib.table import layout
from miralib.table.layout import BLOW, DOWN, KEYS, LEFT, MIRRORS, PIXEL, RIGHT, SPRINT, UP
from miralib.table.physics import BLOW_REACH, Body, length, resized

WHIMS = 0.3  # of its choices. Without them the picture would give the keys away.
STRIKE = layout.PUCK_RADIUS + layout.DISC_RADIUS + 2 * PIXEL  # between centres, in a hit


def random_keys(rng: Random) -> np.ndarray:
    """Bool [6]: what a whim or action noise holds down."""
    keys = np.zeros(len(KEYS), bool)
    for options in ((UP, DOWN, None), (LEFT, RIGHT, None)):
        if (key := rng.choice(options)) is not None:
            keys[key] = True
    keys[SPRINT], keys[BLOW] = rng.random() < 0.25, rng.random() < 0.02
    return keys


class Bot:
    """Plays one disc. Whoever is best placed attacks, and the others defend or make room."""

    def __init__(self, player: int, rng: Random) -> None:
        self.player, self.rng = player, rng
        self.held, self.hold = np.zeros(len(KEYS), bool), 0

    def keys(self, bodies: Sequence[Body]) -> np.ndarray:
        """Bool [6] for this frame. Call it once a frame. A choice lasts a few, as a hand's does."""
        self.hold -= 1
        if self.hold <= 0 and self.rng.random() < WHIMS:
            self.held, self.hold = random_keys(self.rng), self.rng.randint(3, 10)
        elif self.hold <= 0:
            self.held, self.hold = self._choose(bodies), self.rng.randint(2, 5)
        return self.held

    def _choose(self, bodies: Sequence[Body]) -> np.ndarray:
        """It thinks in its own view, where it attacks to the right."""
        sx, sy = MIRRORS[self.player]
        puck, me, mate, *rivals = (
            Body(sx * body.x, sy * body.y, sx * body.vx, sy * body.vy)
            for body in (bodies[0], *(bodies[1 + (self.player ^ role)] for role in range(4)))
        )
        distance = length(puck.x - me.x, puck.y - me.y)
        clear_shot = distance < BLOW_REACH * 3 // 4 and puck.x - me.x > abs(puck.y - me.y)
        ahead = min(distance // (4 * PIXEL), 6)  # frames
        puck.x, puck.y = puck.x + ahead * puck.vx, puck.y + ahead * puck.vy
        # It leaves the puck to whoever is better placed, unless that player stands still.
        sides = (mate, 1), *((rival, -1) for rival in rivals)
        others = [_effort(x, puck, side) for x, side in sides if length(x.vx, x.vy) > PIXEL // 16]
        sprint = False
        if distance < STRIKE + PIXEL:  # back off after a hit, since leaning on the puck traps it
            x, y = 2 * me.x - puck.x, 2 * me.y - puck.y
        elif all(_effort(me, puck, 1) <= effort + PIXEL for effort in others):
            x, y, sprint = _attack(me, puck)
        elif me.x < mate.x:  # follow the puck from in front of the goal
            x, y = (puck.x - 3 * layout.HALF_LENGTH) // 4, puck.y
        else:  # wait for a rebound by the rail, out of the way
            x, y = puck.x - 2 * STRIKE, layout.HALF_WIDTH * (1 if me.y > puck.y else -1)
        x, y = x - me.x - 2 * me.vx, y - me.y - 2 * me.vy
        keys = np.zeros(len(KEYS), bool)
        least = max(2 * PIXEL, abs(x) * 2 // 5, abs(y) * 2 // 5)  # the nearest of eight directions
        keys[[UP, LEFT, DOWN, RIGHT]] = y < -least, x < -least, y > least, x > least
        keys[SPRINT], keys[BLOW] = sprint, clear_shot and self.rng.random() < 0.05
        return keys


def _effort(disc: Body, puck: Body, forward: int) -> int:
    """How far it is from the place behind the puck."""
    return length(puck.x - forward * STRIKE - disc.x, puck.y - disc.y)


def _attack(me: Body, puck: Body) -> tuple[int, int, bool]:
    """Where to go, and whether to sprint: round the puck, behind it, and through it at the goal."""
    if me.x > puck.x:
        side = 1 if me.y > puck.y else -1
        if side * puck.y > layout.HALF_WIDTH - STRIKE - layout.DISC_RADIUS:
            side = -side  # there is no room by the rail
        return puck.x - STRIKE // 2, puck.y + side * (STRIKE + 2 * PIXEL), False
    x, y = resized(layout.HALF_LENGTH - puck.x, -puck.y, STRIKE)
    way_x, way_y = resized(puck.x - me.x, puck.y - me.y, STRIKE)
    if length(way_x - x, way_y - y) < STRIKE * 3 // 4:  # the goal is within 45 degrees of its way
        return puck.x - x // 3, puck.y - y // 3, True
    return puck.x - x, puck.y - y, False
