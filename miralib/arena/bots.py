"""Who presses the keys: scripted bots, and the random keys of action noise."""

import cmath
import math
from random import Random

import numpy as np

from miralib.arena import field
from miralib.arena.physics import Snapshot, heading
from miralib.keys import BOOST, JUMP, KEYS, SLIDE, A, D, E, Q, S, W


def _flat(vector: np.ndarray) -> complex:
    return complex(vector[0], vector[1])


class Bot:
    """Drives one car. The team-mate nearer the ball attacks; the other covers, refuels or rams."""

    def __init__(self, car: int, rng: Random) -> None:
        self.car, self.rng = car, rng
        self.forward = 1 - 2 * field.TEAMS[car]  # the sign of y at the goal it attacks
        self.plan: list[tuple[int, ...]] = []  # keys for the next frames, which override the rest
        self.stuck = 0
        self.ramming = 0

    def keys(self, now: Snapshot) -> np.ndarray:
        """Bool [9] for this frame. Call it once a frame."""
        if self.plan:
            down = self.plan.pop(0)
        else:
            down = self._drive(now) if now.on_ground[self.car] else self._land(now)
        keys = np.zeros(len(KEYS), bool)
        keys[list(down)] = True
        return keys

    def _target(self, now: Snapshot) -> complex:
        """Where the car's role sends it. Points are x + iy, which is far quicker than arrays."""
        ball, *cars = (complex(x, y) for x, y, _ in now.position.tolist())
        me, mate, wrecked = cars[self.car], cars[self.car ^ 1], now.attacker.tolist()
        mine = abs(me - ball) + 1e5 * (wrecked[self.car] >= 0)
        theirs = abs(mate - ball) + 1e5 * (wrecked[self.car ^ 1] >= 0)
        ball += _flat(now.velocity[0]) * min(mine / 2500, 0.8)
        # A car on the wrong side of the ball counts as further away.
        mine += 1200 * (self.forward * (me - ball).imag > 0)
        theirs += 1200 * (self.forward * (mate - ball).imag > 0)
        self.ramming = max(self.ramming - 1, 0)
        if mine <= theirs:
            shot = 1j * self.forward * (field.HALF_LENGTH + 300) - ball
            return ball - shot / (abs(shot) + 1) * min(0.45 * abs(ball - me), 900)
        if now.boost[self.car] < 0.2 and now.pads.any():
            pads = (complex(*pad) for pad, full in zip(field.PADS, now.pads, strict=True) if full)
            return min(pads, key=lambda pad: abs(pad - me))
        if now.boost[self.car] > 0.5 and self.rng.random() < 0.01:
            self.ramming = 50
        if self.ramming:
            return cars[self.car ^ 2] + 0.3 * _flat(now.velocity[1 + (self.car ^ 2)])
        return 0.45 * ball - 0.55j * self.forward * field.HALF_LENGTH

    def _drive(self, now: Snapshot) -> tuple[int, ...]:
        body, rng = 1 + self.car, self.rng
        me, speed, target = now.position[body], abs(_flat(now.velocity[body])), self._target(now)
        x, y = field.HALF_WIDTH - 250, field.HALF_LENGTH - 250
        way = complex(min(max(target.real, -x), x), min(max(target.imag, -y), y)) - _flat(me)
        turn = cmath.phase(way) - heading(now.axes[body]) - 0.12 * now.spin[body, 2]
        turn = math.remainder(turn, math.tau)
        self.stuck = self.stuck + 1 if speed < 150 else 0
        ball = now.axes[body] @ (now.position[0] - me)  # ahead, to the right, above
        if now.axes[body, 2, 2] < 0.5:
            return (JUMP,) if rng.random() < 0.5 else (S,)  # it has run up a wall
        if self.stuck > 7:
            self.plan, self.stuck = [(S, A if turn > 0 else D)] * rng.randint(10, 16), 0
        elif 0 < ball[0] < 650 and abs(ball[1]) < 250 and 330 < ball[2] < 700:
            flip = [(), (JUMP, W)] if rng.random() < 0.4 else []
            self.plan = [(JUMP,)] * 4 + flip
        elif rng.random() < 0.025:
            # A whim. Without these the picture would give the keys away, and a model that is
            # trained on the data would not need to read them.
            whim = rng.choice([(W, A), (W, D), (W, A), (W, D), (W,), (W, BOOST), (), (S,)])
            self.plan = [whim] * rng.randint(4, 14)
        down = [W]
        if abs(turn) > 0.12:
            down.append(D if turn > 0 else A)
        if abs(turn) > 1.7 and speed > 700:
            down.append(SLIDE)
        if abs(turn) < 0.35 and (self.ramming or abs(way) > 1300):
            down.append(BOOST)
        return tuple(down)

    def _land(self, now: Snapshot) -> tuple[int, ...]:
        """Turn the wheels towards the floor."""
        body = 1 + self.car
        (forward, right, up), spin = now.axes[body], now.spin[body]
        if up[2] < 0.3 and now.position[body, 2] < 150 and self.rng.random() < 0.3:
            return (JUMP,)  # on its roof, a jump rights the car
        pitch = math.asin(min(max(forward[2], -1), 1)) - 0.3 * spin @ right
        roll = math.atan2(right[2], up[2]) + 0.2 * spin @ forward
        down = [W if pitch > 0 else S] if abs(pitch) > 0.15 else []
        return (*down, E if roll > 0 else Q) if abs(roll) > 0.15 else tuple(down)


def random_keys(rng: Random) -> np.ndarray:
    """Bool [9]: what action noise holds down."""
    keys = np.zeros(len(KEYS), bool)
    for options in ((W, W, W, S, None), (A, D, None), (Q, E, None, None, None, None)):
        if (key := rng.choice(options)) is not None:
            keys[key] = True
    keys[[JUMP, BOOST, SLIDE]] = [rng.random() < p for p in (0.15, 0.3, 0.12)]
    return keys
