"""RocketSim, made exactly repeatable: keys in, snapshots out."""

import math
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import RocketSim as rs

from miralib.arena import field
from miralib.keys import BOOST, JUMP, SLIDE, A, D, E, Q, S, W


@dataclass(frozen=True)
class Snapshot:
    """The state at one frame. Body 0 is the ball and bodies 1 to 4 are the cars."""

    position: np.ndarray  # [5, 3]
    velocity: np.ndarray  # [5, 3]
    spin: np.ndarray  # [5, 3], radians a second
    axes: np.ndarray  # [5, 3, 3]: the rows are forward, right and up
    boost: np.ndarray  # [4], 0 to 1
    boosting: np.ndarray  # bool [4]
    on_ground: np.ndarray  # bool [4]
    supersonic: np.ndarray  # bool [4]
    attacker: np.ndarray  # int [4]: who demolished this car, or -1
    pads: np.ndarray  # bool [6]: which boost pads are full


@cache
def _load_mesh() -> None:
    """RocketSim takes its meshes from a folder, once for each process."""
    vertices, triangles = field.mesh()
    counts = np.array([len(triangles), len(vertices)])
    parts = counts.astype("<i4"), triangles.astype("<i4"), (vertices / 50).astype("<f4")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "soccar").mkdir()
        (Path(folder) / "soccar/arena.cmf").write_bytes(b"".join(p.tobytes() for p in parts))
        rs.init(folder)


class Physics:
    """One ball and four cars in the arena."""

    def __init__(self) -> None:
        _load_mesh()
        # RocketSim updates cars in an order that depends on their addresses in memory, and the
        # order matters when they touch. Build arenas until one has its cars in sequence. The
        # rejects stay alive meanwhile, so that their addresses are not handed out again.
        rejects = []
        while not self._build():
            rejects.append((self.arena, self.cars))
        self.attacker = np.full(4, -1)
        self.arena.set_car_demo_callback(_on_demolition, self.attacker)

    def _build(self) -> bool:
        """Make the arena, and tell whether its cars are updated in sequence."""
        config = rs.ArenaConfig()
        config.max_aabb_len = 4 * field.BALL_RADIUS
        config.no_ball_rot = False
        config.custom_boost_pads = [_pad(x, y) for x, y in field.PADS]
        self.arena = rs.Arena(rs.GameMode.SOCCAR, tick_rate=120, config=config)
        rules = self.arena.get_mutator_config()
        rules.ball_radius, rules.ball_max_speed, rules.ball_drag = field.BALL_RADIUS, 2800, 0.08
        rules.ball_hit_extra_force_scale, rules.boost_used_per_second = 1.2, 20
        rules.respawn_delay = 1e9  # its own respawns are random, so the match places cars itself
        self.arena.set_mutator_config(rules)
        body = rs.CarConfig(  # a size that is assigned afterwards is silently ignored
            hitbox_size=rs.Vec(*field.CAR_SIZE), hitbox_pos_offset=rs.Vec(*field.CAR_CENTRE)
        )
        self.cars = [self.arena.add_car(team, body) for team in field.TEAMS]
        self.pads = sorted(self.arena.get_boost_pads(), key=lambda pad: pad.get_pos().as_tuple())

        # Of two empty cars on one pad, the one that is updated last gets the boost.
        self.attacker = np.full(4, -1)
        winners = set()
        for first in range(3):
            for car in range(4):
                self.place_car(car, 500.0 * car - 750, -3000, 0, boost=0)
            x, y = field.PADS[first]
            self.place_car(first, x, y - 130, 0, boost=0)
            self.place_car(first + 1, x, y + 130, 0, boost=0)
            self.arena.step(1)
            winners.add(self.cars[first].get_state().boost > 0)
        return len(winners) == 1

    def place_car(self, car: int, x: float, y: float, yaw: float, boost: float = 0.6) -> None:
        """Stand a car on the floor, whole and at rest."""
        state = rs.CarState()
        state.pos, state.boost = rs.Vec(x, y, 17), 100 * boost
        state.rot_mat = rs.Angle(yaw=yaw).as_rot_mat()
        self.cars[car].set_state(state)
        self.attacker[car] = -1

    def place_ball(self, x: float, y: float) -> None:
        """Stand the ball on the floor, and fill the pads."""
        state = rs.BallState()
        state.pos = rs.Vec(x, y, field.BALL_RADIUS + 2)
        self.arena.ball.set_state(state)
        for pad in self.pads:
            pad.set_state(rs.BoostPadState())

    def nudge(self, position: np.ndarray, velocity: np.ndarray) -> None:
        """Add to each body's position and velocity, [5, 3]."""
        for body, way, push in zip([self.arena.ball, *self.cars], position, velocity, strict=True):
            state = body.get_state()
            state.pos = rs.Vec(*(way + state.pos.as_tuple()).tolist())
            state.vel = rs.Vec(*(push + state.vel.as_tuple()).tolist())
            body.set_state(state)

    def step(self, keys: np.ndarray) -> None:
        """Hold bool `keys` [4, 9] for one frame."""
        for car, down in zip(self.cars, keys.astype(int).tolist(), strict=True):
            controls = rs.CarControls()
            controls.throttle, controls.pitch = down[W] - down[S], down[S] - down[W]
            controls.steer = controls.yaw = down[D] - down[A]
            controls.roll = down[E] - down[Q]
            controls.jump, controls.boost = bool(down[JUMP]), bool(down[BOOST])
            controls.handbrake = bool(down[SLIDE])
            car.set_controls(controls)
        self.arena.step(field.TICKS_PER_FRAME)

    def snapshot(self) -> Snapshot:
        cars = [car.get_state() for car in self.cars]
        bodies = [self.arena.ball.get_state(), *cars]
        return Snapshot(
            position=np.array([b.pos.as_tuple() for b in bodies]),
            velocity=np.array([b.vel.as_tuple() for b in bodies]),
            spin=np.array([b.ang_vel.as_tuple() for b in bodies]),
            axes=np.array([b.rot_mat.as_numpy() for b in bodies], dtype=float),
            boost=np.array([c.boost / 100 for c in cars]),
            boosting=np.array([c.last_controls.boost and c.boost > 0 for c in cars]),
            on_ground=np.array([c.is_on_ground for c in cars]),
            supersonic=np.array([c.is_supersonic for c in cars]),
            attacker=self.attacker.copy(),
            pads=np.array([pad.get_state().is_active for pad in self.pads]),
        )


def heading(axes: np.ndarray) -> float:
    """The compass direction of a body's nose, in radians, from its `axes` [3, 3]."""
    return math.atan2(axes[0, 1], axes[0, 0])


def _pad(x: float, y: float) -> Any:
    pad = rs.BoostPadConfig()
    pad.pos, pad.is_big = rs.Vec(x, y, 73), True
    return pad


def _on_demolition(arena: Any, bumper: Any, victim: Any, data: np.ndarray) -> None:
    data[victim.id - 1] = bumper.id - 1
