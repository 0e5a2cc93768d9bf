"""Broken physics, staged in the simulator. A car follows a ball that rolls at a wall."""

import math
from dataclasses import replace

import numpy as np
import RocketSim as rs

from miralib.arena import VIEW_SIZE, field, scene
from miralib.arena.looks import LOOKS
from miralib.arena.match import MATCH_SECONDS
from miralib.arena.physics import Physics, Snapshot
from miralib.keys import KEYS, W

FAULTS = "teleport", "vanish", "wall"
FRAMES = 24
BOUNCES = 10, 14  # the ball meets the wall between these frames, and each fault begins there
LEAP = 700.0  # units


def stage(seed: int, size: tuple[int, int] = VIEW_SIZE) -> dict[str, np.ndarray]:
    """Uint8 [FRAMES, H, W, 3] for "real", each of `FAULTS`, and "frozen". All begin alike."""
    rng = np.random.default_rng([seed, 7])
    arena, side, bounce = rng.choice(list(LOOKS)), rng.choice([-1, 1]), int(rng.integers(*BOUNCES))
    states, yaw = _roll(rng, side, bounce)
    real = np.array([state.position[0] for state in states])
    after = (np.arange(FRAMES) - bounce).clip(0)[:, None]
    paths = {
        "real": real,
        "teleport": real + (after > 0) * [0, rng.choice([-1, 1]) * LEAP, 0],
        "vanish": real,
        "wall": np.where(
            after > 0, real[bounce] + after * (real[bounce - 1] - real[bounce - 2]), real
        ),
    }

    def picture(kind: str, frame: int) -> np.ndarray:
        state = states[frame]
        state = replace(state, position=np.vstack([paths[kind][frame], state.position[1:]]))
        moment = scene.Scene(state, np.full(4, yaw), kind != "vanish" or frame <= bounce, (), frame)
        return scene.draw(moment, arena, size, [0, 0], MATCH_SECONDS, False)[0][0]

    videos = {kind: np.stack([picture(kind, n) for n in range(FRAMES)]) for kind in paths}
    return videos | {"frozen": videos["real"][np.arange(FRAMES).clip(max=bounce)]}


def _roll(rng: np.random.Generator, side: int, bounce: int) -> tuple[list[Snapshot], float]:
    physics, speed = Physics(), rng.uniform(1200, 1700)
    yaw = math.pi * (side < 0) + rng.uniform(-0.4, 0.4)
    way = np.array([math.cos(yaw), math.sin(yaw)])
    touch = np.array([side * (field.HALF_WIDTH - field.BALL_RADIUS), rng.uniform(-1500, 1500)])
    ball = touch - way * speed * (bounce + 0.5) / field.FPS
    for car in range(1, 4):
        physics.place_car(car, -side * 2000.0, 1000.0 * car - 2000, 0)
    x, y = ball - 1100 * way
    physics.place_car(0, x, y, yaw)
    physics.place_ball(*ball)
    rolling = physics.arena.ball.get_state()
    rolling.vel = rs.Vec(*speed * way, 0)
    rolling.ang_vel = rs.Vec(*speed / field.BALL_RADIUS * way[::-1] * [-1, 1], 0)
    physics.arena.ball.set_state(rolling)
    keys, states = np.zeros((4, len(KEYS)), bool), []
    keys[0, W] = True
    for _ in range(FRAMES):
        states.append(physics.snapshot())
        physics.step(keys)
    return states, yaw
