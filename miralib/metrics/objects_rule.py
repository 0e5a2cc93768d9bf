"""What "an object that should be in view is there" means. docs/instruments.md gives the reasons.

These numbers were fixed on true masks, before any model was scored. Changing one makes every
earlier score incomparable.
"""

import numpy as np

from miralib.arena.field import VIEW_SIZE
from miralib.metrics.spotter_geometry import Sightings, in_picture

SMALLEST = 6  # pixels
MARGIN = 3  # pixels from the picture's edge to the middle of the patch
DEGREES = 15.0
SIZE_FACTOR = 1.5


def should_show(truth: Sightings) -> np.ndarray:
    """Bool [..., 5]: which objects the true view shows plainly enough to demand them."""
    place = in_picture(truth.direction)
    inside = (place >= MARGIN) & (place <= np.array(VIEW_SIZE) - MARGIN)
    return (truth.pixels >= SMALLEST) & inside.all(-1)


def is_there(seen: Sightings, truth: Sightings) -> np.ndarray:
    """Bool [..., 5]: whose largest patch has about the true direction and the true size."""
    aimed = (seen.direction * truth.direction).sum(-1) >= np.cos(np.radians(DEGREES))
    return aimed & (abs(np.log(seen.radius / truth.radius)) <= np.log(SIZE_FACTOR))
