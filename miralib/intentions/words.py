"""Motions in words. Some wordings are kept from training, to test on."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np

from miralib.intentions.drone import AXES

NOTICED = 0.3  # a slower rate is not mentioned


class Wording(NamedTuple):
    taught: list[str]
    unseen: list[str]
    outcome: str  # what the picture will do


def _wording(verbs: str, ways: str, others: str, unseen: str, outcome: str) -> Wording:
    """Each verb is taught with each way, and so are the `others`, unless the test has the phrase.

    All of those are lists, between commas.
    """
    pairs = map(" ".join, product(verbs.split(", "), ways.split(", ")))
    held_out = unseen.split(", ")
    return Wording(
        [x for x in (*pairs, *others.split(", ")) if x not in held_out], held_out, outcome
    )


_GO = "move, fly, go, glide, travel, drift, head"


def _sideways(side: str, other: str) -> tuple[Wording, Wording, Wording]:
    hand = "clockwise" if side == "right" else "counterclockwise"
    ways = f"{side}, to the {side}, {side}ward"
    return (
        _wording(
            f"{_GO}, slide, strafe, shift, slip, move sideways, step sideways",
            ways,
            f"dodge {side}",
            f"fly to the {side}, slide {side}, move {side}ward, edge sideways to the {side}",
            f"near things slip away to the {other}",
        ),
        _wording(
            "turn, rotate, yaw, pan, look, spin, swivel, pivot, whirl, turn the camera, "
            "sweep the camera, point the camera",
            ways,
            f"turn to face {side}",
            f"rotate to the {side}, pan {side}, turn {side}ward, swing the camera to the {side}",
            f"the whole view sweeps to the {other}",
        ),
        _wording(
            "roll, bank, lean, tilt, tip, heel, tilt over, roll the camera, tilt the camera, "
            "incline the camera",
            ways,
            f"roll {hand}, dip the {side} wing",
            f"bank to the {side}, lean {side}, roll {side}ward, cant the camera to the {side}",
            "the horizon tips over",
        ),
    )


def _looking(way: str, at: str) -> Wording:
    return _wording(
        "look, tilt, pitch, aim, pan, peer, point the camera, angle the camera, tilt the gimbal",
        f"{way}, {way}ward, toward the {at}",
        f"look at the {at}, aim at the {at}, face the {at}",
        f"tilt the camera {way}, look {way}ward, pitch the gimbal {way}, gaze at the {at}",
        f"more of the {at} comes into view",
    )


_BACK = _wording(
    _GO,
    "back, backward, backwards",
    "reverse, back away, retreat, pull back, pull out, travel in reverse, move away, retire",
    "fly backward, move back, go backwards, withdraw",
    "everything grows smaller",
)
_FORWARD = _wording(
    _GO,
    "forward, forwards, ahead",
    "go straight, advance, push in, head onward, get closer, travel straight ahead, approach",
    "fly forward, move ahead, go forwards, proceed straight on",
    "everything grows larger",
)
_DOWN = _wording(
    _GO,
    "down, downward, lower",
    "descend, sink, drop, fall, plummet, lose height, reduce altitude, get lower, come down",
    "move down, fly lower, lose altitude, dive",
    "the ground comes nearer",
)
_UP = _wording(
    _GO,
    "up, upward, higher",
    "rise, climb, lift, soar, elevate, gain height, increase altitude, get higher, come up",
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
    phrases = [rng.choice(w.unseen if unseen else w.taught) for w in _of(signs)]
    text = rng.choice(JOINS).join(rng.permutation(phrases)) or "hover"
    return Intention(rng.choice(FRAMES).format(text), signs)


def expand(intention: Intention, rng: np.random.Generator) -> str:
    """The same intention in other words, with what will be seen."""
    outcomes = " and ".join(wording.outcome for wording in _of(intention.motion))
    return f"{intend(intention.motion, rng).text.rstrip('.')}, so that {outcomes}"


def remark(text: str) -> str:
    """A warning if the drone was never taught some of the words of `text`. Otherwise nothing."""
    wordings = [wording for pair in WORDINGS for wording in pair]
    motions = _words("hover", *(phrase for wording in wordings for phrase in wording.taught))
    padding = _words("a an so that then", *JOINS, *FRAMES)
    known = motions | padding | _words(*(wording.outcome for wording in wordings))
    if not _words(text) & (motions - padding):
        return "No caption in training had a motion in those words, so this flight is a guess."
    if new := sorted(_words(text) - known):
        return (
            f"No caption in training had these words, so the drone may miss them: {', '.join(new)}."
        )
    return ""


def _words(*texts: str) -> set[str]:
    return {*re.findall(r"\w+", " ".join(texts).lower())}


def _of(signs: np.ndarray) -> list[Wording]:
    return [WORDINGS[axis][int(signs[axis] > 0)] for axis in range(len(AXES)) if signs[axis]]
