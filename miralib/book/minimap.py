"""Draw the state probe's states [5, 10] over the views and on a map of the field."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw

from miralib import bodies
from miralib.arena import CAR_COLOURS, field
from miralib.book.pictures import beside
from miralib.data.video import tile
from miralib.guide.camera import Camera
from miralib.metrics.state_probe import POSITION, ROTATION, VELOCITY

COLOURS = ((255, 255, 255), *CAR_COLOURS)
RADII = (field.BALL_RADIUS, *[0.65 * field.CAR_SIZE[0]] * 4)  # in Unreal units
ZOOM = 3
AHEAD = 0.5  # seconds: a velocity is drawn as the way that it covers in this time


def headings(states: np.ndarray) -> np.ndarray:
    """[..., 10] to the direction of the nose on the floor, a unit vector [..., 2]."""
    x, y, z, w = np.moveaxis(states[..., ROTATION], -1, 0)
    angle = np.arctan2(2 * (x * y + z * w), w * w + x * x - y * y - z * z)
    return np.stack([np.cos(angle), np.sin(angle)], -1)


def pitch(height: int) -> tuple[Image.Image, Callable[..., list[float]], float]:
    """The field at twice that height, a function from its points to pixels, and their scale."""
    x, y, cut = field.HALF_WIDTH, field.HALF_LENGTH, field.CORNER
    reach = np.array([x + 300, y + field.GOAL_DEPTH + 150])
    scale = height / reach[1]  # it is drawn at twice the size, which smooths its lines
    width = 2 * round(scale * reach[0] / 2)
    picture = Image.new("RGB", (2 * width, 2 * height), (24, 28, 36))
    pen = ImageDraw.Draw(picture)

    def at(*points: object) -> list[float]:
        return (scale * (np.array(points) + reach)).ravel().tolist()

    side = np.array([(x - cut, -y), (x, cut - y), (x, y - cut), (x - cut, y)])
    pen.polygon(at(*side, *-side), (40, 62, 50), "grey", 2)
    pen.line(at((-x, 0), (x, 0)), "grey", 2)
    for end, colour in zip((-1, 1), field.TEAM_COLOURS, strict=True):
        pen.line(at((-field.GOAL_HALF_WIDTH, end * y), (field.GOAL_HALF_WIDTH, end * y)), colour, 8)
    return picture, at, scale


def minimap(read: np.ndarray, truth: np.ndarray, height: int) -> np.ndarray:
    """Uint8 [height, W, 3]. What was `read` is a disc with its velocity, and the `truth` a ring."""
    picture, at, scale = pitch(height)
    pen = ImageDraw.Draw(picture)
    for guess, true, colour, radius in zip(read, truth, COLOURS, RADII, strict=True):
        here = guess[:2]
        pen.circle(at(true[:2]), 1.3 * scale * radius, outline=colour, width=3)
        pen.line(at(here, here + AHEAD * guess[VELOCITY][:2]), colour, 4)
        pen.circle(at(here), 0.8 * scale * radius, colour)
    return np.array(picture.reduce(2))


def ringed(views: np.ndarray, state: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Uint8 `views` [P, H, W, 3], enlarged, with a ring where `state` would show each other body.

    The cameras come from the state too. One lags its car by about a latent, so it points where
    the car did `before`.
    """
    places = torch.from_numpy(state[:, POSITION] / bodies.UNIT).float()
    cars, camera = torch.zeros(4, 1, bodies.FIELDS), Camera()
    cars[:, 0, bodies.POSITION] = places[1:]
    cars[:, 0, bodies.CAMERA] = torch.from_numpy(headings(before[1:])).float()
    points, depths = (part.numpy() for part in camera.project(cars, places))
    drawn = []
    for player, view in enumerate(views):
        picture = Image.fromarray(view.repeat(ZOOM, 0).repeat(ZOOM, 1))
        pen = ImageDraw.Draw(picture)
        for body, depth in enumerate(bodies.UNIT * depths[player, :, 0]):
            if body != 1 + player and depth > RADII[body]:
                centre = np.array(picture.size) / 2 + picture.width * points[player, body]
                radius = picture.width * camera.focal * RADII[body] / depth
                pen.circle(centre.tolist(), radius + 3, outline="black", width=4)
                pen.circle(centre.tolist(), radius + 2, outline=COLOURS[body], width=2)
        drawn.append(np.array(picture))
    return np.stack(drawn)


def annotated(frames: np.ndarray, read: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """A picture for each of the states [N, 5, 10]: the `ringed` views beside the `minimap`.

    `frames` [P, T, H, W, 3] are those of the N latents, and each latent's last one is shown.
    """
    stride, pictures = frames.shape[1] // len(read), []
    for n, state in enumerate(read):
        views = ringed(frames[:, stride * (n + 1) - 1], state, read[max(n - 1, 0)])
        tiled = tile(views[:, None])[0]
        pictures.append(beside(tiled, minimap(state, truth[n], len(tiled))))
    return np.stack(pictures)
