"""Draw places over views of the table: those that a probe reads, or that the finder finds."""

import numpy as np
from PIL import Image, ImageDraw

from miralib.data.video import tile
from miralib.table.finder import RADIUS
from miralib.table.layout import COLOURS, MIRRORS, ROLES

ZOOM = 3
AHEAD = 0.5  # seconds: a velocity is drawn as the way that it covers in this time


def ringed(
    views: np.ndarray, places: np.ndarray, velocities: np.ndarray | None = None
) -> np.ndarray:
    """Uint8 `views` [P, H, W, 3], enlarged, with a ring of each body's colour round its place.

    `places` are [5, 2], or [P, 5, 2] if each view has its own. NaN gets no ring.
    """
    drawn = []
    for player, points in enumerate(np.broadcast_to(places, (len(views), 5, 2))):
        picture = Image.fromarray(views[player].repeat(ZOOM, 0).repeat(ZOOM, 1))
        pen, scale = ImageDraw.Draw(picture), ZOOM * np.array(MIRRORS[player])
        for body in np.flatnonzero(np.isfinite(points).all(-1)):
            centre = (np.array(picture.size) - 1) / 2 + scale * points[body]
            radius, colour = ZOOM * float(RADIUS[body] + 2), COLOURS[ROLES[player][body]]
            pen.circle(centre.tolist(), radius + 1, outline="black", width=4)
            pen.circle(centre.tolist(), radius, outline=colour, width=2)
            if velocities is not None:
                line = [*centre, *centre + scale * AHEAD * velocities[body]]
                pen.line(line, "black", 4)
                pen.line(line, colour, 2)
        drawn.append(np.array(picture))
    return np.stack(drawn)


def annotated(frames: np.ndarray, read: np.ndarray) -> np.ndarray:
    """A picture of the `ringed` views for each of the states [N, 5, 4].

    `frames` [P, T, H, W, 3] are those of the N latents, and each latent's last one is shown.
    """
    stride = frames.shape[1] // len(read)
    lasts = frames[:, stride - 1 :: stride].swapaxes(0, 1)
    marked = [ringed(views, x[:, :2], x[:, 2:]) for views, x in zip(lasts, read, strict=True)]
    return tile(np.stack(marked, 1))
