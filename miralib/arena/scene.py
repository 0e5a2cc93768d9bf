"""What the ray caster is shown: cameras, cars, the ball, shadows, flames and blasts."""

from functools import cache
from typing import NamedTuple

import numpy as np

from miralib.arena import field, hud
from miralib.arena.looks import Colour, Textures, textures
from miralib.arena.physics import Snapshot
from miralib.arena.raycast import BALL, BOX, GLOW, cast
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL

BLAST_FRAMES = 18
MAX_SIDE = 4096  # pixels
CAMERA_BEHIND, CAMERA_ABOVE, CAMERA_TILT = 680.0, 440.0, 0.25
UPRIGHT = (1, 0, 0, 0, 1, 0, 0, 0, 1)
Triple = tuple[float, float, float]


class Blast(NamedTuple):
    centre: np.ndarray
    radius: float
    colour: Colour
    frame: int


class Scene(NamedTuple):
    state: Snapshot
    yaw: np.ndarray  # [4]: where each chase camera points
    ball: bool  # it is gone after a goal
    blasts: tuple[Blast, ...]
    frame: int


def _glow(centre: Triple | np.ndarray, size: Triple, colour: Colour, opacity: float) -> list[float]:
    return [GLOW, 0, opacity, *colour, *size, *centre, *UPRIGHT]


@cache
def _car(car: int) -> np.ndarray:
    """A car's shapes [N, 21] in its own frame. The last two are its flame."""
    paint, glass, tyre = field.CAR_COLOURS[car], (28, 36, 52), (20, 20, 24)
    boxes = [
        ((10, 0, 52), (145, 92, 38), paint),
        ((-5, 0, 108), (68, 70, 20), glass),
        ((-5, 0, 133), (62, 72, 6), paint),
        ((-128, 0, 104), (16, 100, 6), paint),
        *[((x, y, 22), (40, 20, 39), tyre) for x in (-85, 100) for y in (-92, 92)],
    ]
    label = FIRST_CAR_LABEL + car
    rows: list[list[float]]
    rows = [[BOX, label, 1, *colour, *size, *centre, *UPRIGHT] for centre, size, colour in boxes]
    rows.append(_glow((-245, 0, 52), (135, 62, 52), (255, 150, 30), 0.9))
    rows.append(_glow((-205, 0, 52), (80, 36, 32), (255, 235, 110), 1.0))
    return np.array(rows, float)


def _shapes(scene: Scene) -> np.ndarray:
    now, radius = scene.state, field.BALL_RADIUS
    solids, glows = [], []
    for full, (x, y) in zip(now.pads, field.PADS, strict=True):
        glows.append(_glow((x, y, 0), (210, 210, 24), (240, 205, 70), 0.85 if full else 0.2))
    if scene.ball:
        x, y, z = now.position[0]
        pose = (x, y, z, *now.axes[0].ravel())
        solids.append([BALL, BALL_LABEL, 1, 255, 255, 250, radius, radius, radius, *pose])
        glows.append(_glow((x, y, 0), (radius, radius, 4), (0, 0, 0), 0.45))
    flames: list[list[float]] = []
    for car in np.flatnonzero(now.attacker < 0):
        parts, position, axes = _car(car).copy(), now.position[1 + car], now.axes[1 + car]
        parts[:, 9:12], parts[:, 12:] = position + parts[:, 9:12] @ axes, axes.ravel()
        solids += parts[:-2].tolist()
        flames += parts[-2:].tolist() if now.boosting[car] else []
        glows.append(_glow((position[0], position[1], 0), (185, 185, 4), (0, 0, 0), 0.4))
    for blast in scene.blasts:
        age = (scene.frame - blast.frame + 1) / BLAST_FRAMES
        for share, colour in ((1.0, blast.colour), (0.5, (255, 240, 170))):
            size = share * blast.radius * age**0.4
            flames.append(_glow(blast.centre, (size, size, size), colour, 0.95 * (1 - age**2)))
    return np.array(solids + glows + flames, float)


def _cameras(eye: np.ndarray, yaw: np.ndarray, tilt: float) -> np.ndarray:
    """[P, 4, 3]: each camera's eye, forward, right and up. `tilt` is downwards."""
    cos, sin, zero = np.cos(yaw), np.sin(yaw), np.zeros_like(yaw)
    level, sky = np.stack([cos, sin, zero], 1), np.array([0, 0, 1.0])
    forward = np.cos(tilt) * level - np.sin(tilt) * sky
    up = np.sin(tilt) * level + np.cos(tilt) * sky
    return np.stack([eye, forward, np.stack([-sin, cos, zero], 1), up], 1)


def shoot(
    scene: Scene,
    paint: Textures,
    eye: np.ndarray,
    yaw: np.ndarray,
    tilt: float,
    size: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Views [P, H, W, 3] and labels [P, H, W] with no HUD, from `eye` [P, 3] and `yaw` [P]."""
    return cast(_cameras(eye, yaw, tilt), _shapes(scene), *paint, *size)


def draw(
    scene: Scene,
    arena: str | Textures,
    size: tuple[int, int],
    score: list[int],
    clock: int,
    replay: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The four views, uint8 [4, H, W, 3], and their labels [4, H, W]."""
    sides = list(size) if np.iterable(size) else []
    whole = all(isinstance(side, int | np.integer) and 1 <= side <= MAX_SIDE for side in sides)
    if len(sides) != 2 or not whole:
        raise MiraError(f"A view's size is (height, width), each 1 to {MAX_SIDE}, not {size}.")
    now, yaw = scene.state, scene.yaw
    if replay:  # everybody watches the ball from above the centre spot
        x, y, _ = now.position[0]
        eye = np.tile([0.3 * x, 0.3 * y, 800.0], (4, 1))
        yaw = np.full(4, np.arctan2(y, x))
    else:
        back = np.stack([np.cos(yaw), np.sin(yaw), np.zeros(4)], 1) * CAMERA_BEHIND
        eye = now.position[1:] * [1, 1, 0.7] - back + [0, 0, CAMERA_ABOVE]
    paint = textures(arena) if isinstance(arena, str) else arena
    views, labels = shoot(scene, paint, eye, yaw, CAMERA_TILT, size)
    hud.draw(views, labels, score, clock, now.boost, replay)
    return views, labels
