"""Broken physics, staged on the table. Each fault begins as a disc hits the puck."""

from itertools import count

import numpy as np

from miralib.table import Match
from miralib.table.instruments import first_hit
from miralib.table.layout import HALF_LENGTH, PIXEL
from miralib.table.moments import AHEAD, CONTEXT, moment_at
from miralib.table.physics import Body

FAULTS = "teleport", "vanish", "through"
HALF = 12  # frames before the hit, and from it on
LEAP = 20 * PIXEL


def stage(seed: int) -> dict[str, np.ndarray]:
    """Uint8 [2 HALF, H, W, 3] for "real", each of `FAULTS`, and "frozen". All begin alike."""
    matches = _around_a_hit(seed)
    pucks = [match.bodies[0] for match in matches]
    last, after = pucks[HALF - 1], pucks[HALF:]
    leap = -LEAP if last.x > 0 else LEAP
    paths = {
        "real": after,
        "teleport": [Body(puck.x + leap, puck.y) for puck in after],
        "vanish": [Body(3 * HALF_LENGTH, 0)] * HALF,
        "through": [Body(last.x + n * last.vx, last.y + n * last.vy) for n in range(1, HALF + 1)],
    }
    videos = {}
    for kind, path in paths.items():
        for match, puck in zip(matches[HALF:], path, strict=True):
            match.bodies[0] = puck
        videos[kind] = np.stack([match.render()[0] for match in matches])
    return videos | {"frozen": videos["real"][np.arange(2 * HALF).clip(max=HALF - 1)]}


def _around_a_hit(seed: int) -> list[Match]:
    """The match at each frame of a scene in which the puck moves, is hit, and stays in play."""
    for frame in count(CONTEXT - 1 + AHEAD // 2, AHEAD):
        moment = moment_at(seed, frame, AHEAD + HALF)
        if (hit := first_hit(moment.truth[HALF:AHEAD])) is not None:
            played = moment.played(moment.match.branch(), range(hit, hit + 2 * HALF))
            matches = [match.branch() for match in played]
            if all(match.phase == "play" for match in matches):
                break
    return matches
