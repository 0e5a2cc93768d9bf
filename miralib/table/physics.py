"""One frame of motion, in whole numbers.

Every contact is a spring, and all act at once. So motion is smooth, the order of the bodies does
not matter, and mirrored keys give an exactly mirrored match. Speeds are lengths a frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import isqrt

from miralib.table import layout
from miralib.table.layout import BLOW, DOWN, LEFT, MIRRORS, PIXEL, RADII, RIGHT, SPRINT, UP

TICKS = 4  # in a frame
WALK_SPEED, SPRINT_SPEED = PIXEL, 3 * PIXEL // 2
CRUISE_SPEED, TOP_SPEED = PIXEL, 7 * PIXEL // 4  # of the puck. Once it moves, it tends to cruise.
DISC_LAG, PUCK_LAG = 12, 96  # the ticks that each takes to get most of the way to its speed
CUSHION, RAIL_CUSHION = 5 * PIXEL // 2, PIXEL  # a spring starts this far out, which keeps a gap
PINCH = PIXEL  # the puck pushes a disc only from this deep in its cushion
DISC_DAMPING, PUCK_DAMPING = 2, 24  # a contact takes one part in so many of its speed each tick
BLOW_REACH = 24 * PIXEL  # between centres


@dataclass(slots=True)
class Body:
    x: int
    y: int
    vx: int = 0
    vy: int = 0


def divide(a: int, b: int) -> int:
    """Rounds towards zero. `//` rounds down, which would tell left from right."""
    return a // b if a >= 0 else -(-a // b)


def length(x: int, y: int) -> int:
    return isqrt(x * x + y * y)


def resized(x: int, y: int, size: int) -> tuple[int, int]:
    """The vector of that `size` along (x, y), or zero if that is zero."""
    norm = length(x, y) or 1
    return divide(x * size, norm), divide(y * size, norm)


def advance(bodies: Sequence[Body], keys: Sequence[Sequence[bool]], puck_held: bool) -> None:
    """Move the five `bodies` on by a frame. Each player's `keys` point as in that player's view."""
    puck, *discs = bodies
    wishes = [_wish(held, mirror) for held, mirror in zip(keys, MIRRORS, strict=True)]
    blowing = [disc for disc, held in zip(discs, keys, strict=True) if held[BLOW]]
    for _ in range(TICKS):
        for body, x, y in _contacts(bodies):
            body.vx, body.vy = body.vx + x, body.vy + y
        for disc, (x, y) in zip(discs, wishes, strict=True):
            disc.vx += divide(x - disc.vx, DISC_LAG)
            disc.vy += divide(y - disc.vy, DISC_LAG)
        for disc in blowing:
            x, y = puck.x - disc.x, puck.y - disc.y
            x, y = resized(x, y, max(BLOW_REACH - length(x, y), 0) // 32)
            puck.vx, puck.vy = puck.vx + x, puck.vy + y
        speed = length(puck.vx, puck.vy)
        speed += divide(speed * (CRUISE_SPEED - speed), CRUISE_SPEED * PUCK_LAG)
        puck.vx, puck.vy = resized(puck.vx, puck.vy, 0 if puck_held else min(speed, TOP_SPEED))
        for body in bodies:
            body.x += divide(body.vx, TICKS)
            body.y += divide(body.vy, TICKS)


def in_goal(puck: Body) -> bool:
    """Whether it is on a goal's cushion. A bounce lasts over a frame, so none is missed."""
    reach = abs(puck.x) + layout.PUCK_RADIUS + RAIL_CUSHION
    return reach > layout.HALF_LENGTH and abs(puck.y) < layout.GOAL_HALF_WIDTH


def _wish(held: Sequence[bool], mirror: tuple[int, int]) -> tuple[int, int]:
    """The velocity that a player's keys ask for."""
    x, y = mirror[0] * (held[RIGHT] - held[LEFT]), mirror[1] * (held[DOWN] - held[UP])
    return resized(x * PIXEL, y * PIXEL, SPRINT_SPEED if held[SPRINT] else WALK_SPEED)


def _contacts(bodies: Sequence[Body]) -> list[tuple[Body, int, int]]:
    """The changes of velocity that the rail and the other bodies cause in this tick."""
    pushes = []
    inner_x, inner_y = layout.HALF_LENGTH - layout.CORNER, layout.HALF_WIDTH - layout.CORNER
    for body, radius in zip(bodies, RADII, strict=True):
        # The rail is all that lies CORNER away from an inner rectangle.
        x = min(max(body.x, -inner_x), inner_x) - body.x
        y = min(max(body.y, -inner_y), inner_y) - body.y
        if (depth := length(x, y) + radius + RAIL_CUSHION - layout.CORNER) > 0:
            damping = PUCK_DAMPING if body is bodies[0] else DISC_DAMPING
            pushes.append((body, *_spring(x, y, body.vx, body.vy, depth, damping)))
    for (a, a_radius), (b, b_radius) in combinations(zip(bodies, RADII, strict=True), 2):
        x, y = a.x - b.x, a.y - b.y
        if (depth := a_radius + b_radius + CUSHION - length(x, y)) <= 0:
            continue
        vx, vy = a.vx - b.vx, a.vy - b.vy
        if a is bodies[0]:
            # A plain hit leaves the disc on its way, so an error in the puck does not spread.
            pushes.append((a, *_spring(x, y, vx, vy, depth, PUCK_DAMPING)))
            if depth > PINCH:
                pushes.append((b, *_spring(-x, -y, b.vx, b.vy, depth - PINCH, DISC_DAMPING)))
        else:
            x, y = _spring(x, y, vx, vy, depth // 2, 2 * DISC_DAMPING)
            pushes += [(a, x, y), (b, -x, -y)]
    return pushes


def _spring(x: int, y: int, vx: int, vy: int, depth: int, damping: int) -> tuple[int, int]:
    """The push along (x, y) on a body that moves at (vx, vy). It never pulls."""
    parting = divide(x * vx + y * vy, length(x, y) or 1)
    return resized(x, y, max(depth - divide(parting, damping), 0))
