"""Motions in words. Some wordings are kept from training, to test on."""

from typing import NamedTuple

import numpy as np

from miralib.intentions.drone import AXES

NOTICED = 0.3  # a slower rate is not mentioned


class Wording(NamedTuple):
    taught: str  # phrases, between commas
    unseen: str
    outcome: str  # what the picture will do


def _sideways(side: str, other: str) -> tuple[Wording, Wording, Wording]:
    hand = "clockwise" if side == "right" else "counterclockwise"
    return (
        Wording(
            f"move {side}, fly {side}, go {side}, slide to the {side}, strafe {side}, "
            f"drift {side}, move sideways to the {side}, shift {side}ward, glide {side}, "
            f"travel to the {side}",
            f"fly to the {side}, slide {side}, move {side}ward, edge sideways to the {side}",
            f"near things slip away to the {other}",
        ),
        Wording(
            f"turn {side}, rotate {side}, yaw {side}, pan to the {side}, look {side}, spin {side}, "
            f"turn to face {side}, swivel {side}ward, turn the camera {side}, pivot to the {side}",
            f"rotate to the {side}, pan {side}, turn {side}ward, swing the camera to the {side}",
            f"the whole view sweeps to the {other}",
        ),
        Wording(
            f"roll {side}, bank {side}, lean to the {side}, roll {hand}, tilt {side}, tip {side}, "
            f"dip the {side} wing, bank {side}ward, roll the camera {side}, "
            f"tilt over to the {side}",
            f"bank to the {side}, lean {side}, roll {side}ward, cant the camera to the {side}",
            "the horizon tips over",
        ),
    )


def _looking(way: str, at: str) -> Wording:
    return Wording(
        f"look {way}, tilt {way}, pitch {way}, point the camera {way}, tilt the gimbal {way}ward, "
        f"look at the {at}, aim {way}ward, angle the camera {way}, pan {way}, face the {at}",
        f"tilt the camera {way}, look {way}ward, pitch the gimbal {way}, gaze at the {at}",
        f"more of the {at} comes into view",
    )


_BACK = Wording(
    "move backward, fly back, go back, reverse, back away, retreat, pull back, glide backwards, "
    "travel in reverse, move away",
    "fly backward, move back, go backwards, withdraw",
    "everything grows smaller",
)
_FORWARD = Wording(
    "move forward, fly ahead, go straight, advance, push in, head onward, get closer, "
    "glide forwards, travel straight ahead, approach",
    "fly forward, move ahead, go forwards, proceed straight on",
    "everything grows larger",
)
_DOWN = Wording(
    "descend, sink, go down, fly down, move downward, lose height, drop, get lower, "
    "reduce altitude, come down",
    "move down, fly lower, lose altitude, dive",
    "the ground comes nearer",
)
_UP = Wording(
    "rise, climb, go up, fly up, move upward, gain height, lift, get higher, "
    "increase altitude, come up",
    "move up, fly higher, gain altitude, ascend",
    "the ground falls away",
)
_MOVE, _TURN, _ROLL = zip(_sideways("left", "right"), _sideways("right", "left"), strict=True)
_LOOK = _looking("down", "ground"), _looking("up", "sky")
# For each of `AXES`: against it, and along it.
WORDINGS = (_BACK, _FORWARD), _MOVE, (_DOWN, _UP), _TURN, _LOOK, _ROLL
JOINS = " and ", " and ", ", and also ", " while you ", " as you ", ", "
FRAMES = "{}", "{}", "{}", "{}.", "please {}", "the drone should {}", "now {}", "make the drone {}."


class Intention(NamedTuple):
    text: str
    motion: np.ndarray  # [6], of -1, 0 and 1


def intend(motion: np.ndarray, rng: np.random.Generator, unseen: bool = False) -> Intention:
    """One of the ways to ask for `motion` [6], such as "rise and turn left"."""
    signs = np.sign(motion) * (abs(motion) > NOTICED)
    phrases = [rng.choice((w.unseen if unseen else w.taught).split(", ")) for w in _of(signs)]
    text = rng.choice(JOINS).join(rng.permutation(phrases)) or "hover"
    return Intention(rng.choice(FRAMES).format(text), signs)


def expand(intention: Intention, rng: np.random.Generator) -> str:
    """The same intention in other words, with what will be seen."""
    outcomes = " and ".join(wording.outcome for wording in _of(intention.motion))
    return f"{intend(intention.motion, rng).text.rstrip('.')}, so that {outcomes}"


def _of(signs: np.ndarray) -> list[Wording]:
    return [WORDINGS[axis][int(signs[axis] > 0)] for axis in range(len(AXES)) if signs[axis]]
