"""A camera that flies over a match with six degrees of freedom.

A motion is six rates in the drone's own frame, in the order of `AXES`. A rate of 1 is full speed.
"""

import math

import numpy as np
from PIL import Image

from miralib.arena import FPS, VIEW_SIZE, Match, hud, scene
from miralib.arena.match import MATCH_SECONDS

AXES = ("forward", "right", "up", "turn right", "look up", "roll right")
FAMILIES = {"translation": (1, 0), "rotation": (0, 1), "compound": (1, 1)}  # moves and turns
FRAMES = 17  # of a clip: what the drone sees at first, and 0.8 s more
SPEEDS = np.array([1100, 1100, 600, 0.8, 0.4, 0.45])  # units or radians a second
# Its pose is x, y, z, yaw, pitch and roll. It keeps within these.
LOW = np.array([-2300, -3200, 350, -np.inf, -0.95, -0.7])
HIGH = np.array([2300, 3200, 2000, np.inf, 0.15, 0.7])


def advance(pose: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """The pose one frame later. Like a real drone's, its flight stays level as its camera tips."""
    change = SPEEDS * motion / FPS
    way = complex(*change[:2]) * np.exp(1j * pose[3])
    return pose + [way.real, way.imag, *change[2:]]


def motion_of(poses: np.ndarray) -> np.ndarray:
    """The mean motion [6] along `poses` [T, 6]."""
    change = np.diff(poses, axis=0)
    way = (change[:, :2] @ [1, 1j]) * np.exp(-1j * poses[:-1, 3])
    return np.column_stack([way.real, way.imag, change[:, 2:]]).mean(0) * FPS / SPEEDS


def path(pose: np.ndarray, motion: np.ndarray, frames: int) -> np.ndarray | None:
    """The poses [frames, 6] from `pose` on, or None if they would leave the drone's bounds."""
    poses = [pose]
    while len(poses) < frames:
        poses.append(advance(poses[-1], motion))
    return np.array(poses) if ((LOW <= poses) & (poses <= HIGH)).all() else None


def random_pose(rng: np.random.Generator) -> np.ndarray:
    low, high = [*LOW[:3], -math.pi, -0.8, -0.15], [*HIGH[:3], math.pi, 0, 0.15]
    return rng.uniform(low, high)


def random_motion(rng: np.random.Generator, moves: int, turns: int) -> np.ndarray:
    """Along that many of the three lines and about that many of the three axes, [6]."""
    chosen = [*rng.permutation(3)[:moves], *3 + rng.permutation(3)[:turns]]
    motion = np.zeros(len(AXES))
    motion[chosen] = rng.choice([-1, 1], len(chosen)) * rng.uniform(0.7, 1, len(chosen))
    return motion


def view(match: Match, pose: np.ndarray, size: tuple[int, int] = VIEW_SIZE) -> np.ndarray:
    """Uint8 [H, W, 3]. The ray caster cannot roll, so a larger picture is turned and cropped."""
    (height, width), side = size, 2 * math.ceil(math.hypot(*size) / 2)
    where = pose[None, :3], pose[3:4], -pose[4]
    (square,), _ = scene.shoot(match._shown(), match._textures(), *where, (side, side))
    turned = Image.fromarray(square).rotate(math.degrees(pose[5]), Image.Resampling.BILINEAR)
    top, left = (side - height) // 2, (side - width) // 2
    views = np.array(turned)[None, top : top + height, left : left + width].repeat(4, 0)
    # The shipped decoder would paint a scoreboard and a gauge in any case.
    hud.draw(views, views[..., 0].copy(), [0, 0], MATCH_SECONDS, np.ones(4), False)
    return views[0]


def film(match: Match, poses: np.ndarray, size: tuple[int, int] = VIEW_SIZE) -> np.ndarray:
    """Uint8 [T, H, W, 3]. The bots play on below while the drone passes through `poses` [T, 6]."""
    frames = []
    for pose in poses:
        frames.append(view(match, pose, size))
        match.step()
    return np.stack(frames)


def random_path(rng: np.random.Generator, family: str) -> np.ndarray:
    """The poses [FRAMES, 6] of one steady motion of that family, from a random place."""
    motion = random_motion(rng, *FAMILIES[family])
    while (poses := path(random_pose(rng), motion, FRAMES)) is None:
        pass
    return poses


def under_way(seed: int) -> Match:
    """`Match(seed)`, some seconds in."""
    match = Match(seed)
    for _ in range(np.random.default_rng(seed).integers(20, 200)):
        match.step()
    return match
