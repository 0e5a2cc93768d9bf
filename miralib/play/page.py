"""What a page must know of a model's game: its seats, its keys, and the shape of its picture."""

import re
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from miralib.arena import CAR_COLOURS, CAR_NAMES, TEAMS
from miralib.data.keynames import browser_code
from miralib.data.video import layout
from miralib.errors import MiraError
from miralib.game import ARENA, TABLE
from miralib.keys import KEYS
from miralib.play.game import Frame
from miralib.table.layout import COLOURS, ROLES

if TYPE_CHECKING:
    from miralib.model import Model

# Codes are positions on the keyboard, so the hand lies the same way on every layout.
_SHIFTS = ["ShiftLeft", "ShiftRight"]
# The player picks a seat by a digit and leaves on Esc. The rest are the browser's.
_RESERVED = re.compile(r"Digit\d|Escape|Tab|F\d+|(Control|Alt|Meta).*")
_SPARE = [f"Key{x}" for x in "WASDQEZXCFRGTVBHYUJNMKILO"]
# Powerslide is not on Ctrl, as it is in the game, because Ctrl+W closes the tab.
_ARENA = {
    "W": (["KeyW", "ArrowUp"], "forward"),
    "A": (["KeyA", "ArrowLeft"], "left"),
    "S": (["KeyS", "ArrowDown"], "back"),
    "D": (["KeyD", "ArrowRight"], "right"),
    "Q": (["KeyQ"], "roll left"),
    "E": (["KeyE"], "roll right"),
    "Space": (["Space"], "jump"),
    "LShiftKey": (_SHIFTS, "boost"),
    "LControlKey": (["KeyC"], "slide"),
}
_TABLE = {
    "W": (["KeyW", "ArrowUp"], "up"),
    "A": (["KeyA", "ArrowLeft"], "left"),
    "S": (["KeyS", "ArrowDown"], "down"),
    "D": (["KeyD", "ArrowRight"], "right"),
    "LShiftKey": (_SHIFTS, "sprint"),
    "Space": (["Space"], "blow"),
}


class Seats(NamedTuple):
    """The players, as one of them or a watcher is told of them."""

    title: str
    names: Sequence[str]
    colours: Sequence[tuple[int, int, int]]
    hint: str  # who plays whom, and which way


def _arena_seats(car: int | None) -> Seats:
    hint = "Blue and Cyan play against Orange and Pink."
    if car is not None:
        mate, goal = CAR_NAMES[car ^ 1], ("orange", "blue")[TEAMS[car]]
        hint = f"You are {CAR_NAMES[car]}, with {mate}. Hit the ball into the {goal} goal."
    return Seats("Car soccer", CAR_NAMES, CAR_COLOURS, hint)


def _table_seats(car: int | None) -> Seats:
    """Colours go by role, so each seat has that of its disc in one's own view, or in the first."""
    hint = "In your view you are blue, and your team-mate is green. Score on the right."
    if car is None:
        hint = "Home plays against Away. Each player is blue in their own view, and attacks right."
    colours = [COLOURS[role] for role in ROLES[car or 0][1:]]
    return Seats("Air hockey", ("Home 1", "Home 2", "Away 3", "Away 4"), colours, hint)


def seats(model: "Model", car: int | None) -> Seats:
    if model.players == len(TEAMS) and model.game:
        return _arena_seats(car) if model.game == ARENA else _table_seats(car)
    numbers = range(model.players)
    hues = (hsv_to_rgb(0.6 + n / model.players, 0.7, 255) for n in numbers)
    colours = [(int(r), int(g), int(b)) for r, g, b in hues]
    return Seats("A world model", [f"Player {n + 1}" for n in numbers], colours, "")


def bindings(names: tuple[str, ...], game: str | None = None) -> list[dict[str, Any]]:
    """A key that is named for a place on the keyboard lies there. The others get free letters."""
    places = {x: browser_code(x) for x in names}
    own = {x: [] if not code or _RESERVED.fullmatch(code) else [code] for x, code in places.items()}
    if _SHIFTS[1] not in places.values():
        own |= {x: _SHIFTS for x, code in places.items() if code == _SHIFTS[0]}
    spare = ([code] for code in _SPARE if [code] not in own.values())
    guessed = {x: (own[x] or next(spare, []), x.lower()) for x in names}
    found = _ARENA if names == KEYS else _TABLE if game == TABLE else guessed
    return [
        {"name": name, "codes": codes, "cap": _cap(codes), "does": does}
        for name, (codes, does) in found.items()
    ]


def _cap(codes: list[str]) -> str:
    code = codes[0] if codes else "none"
    return "Shift" if codes == _SHIFTS else code.removeprefix("Key").removeprefix("Arrow")


def describe(model: "Model", car: int | None) -> dict[str, Any]:
    """The part of the `state` message that follows from the model, and from one's seat."""
    told = seats(model, car)
    cars = zip(told.names, told.colours, strict=True)
    return {
        "type": "state",
        "game": model.game,
        "title": told.title,
        "hint": told.hint,
        "car": car,
        "cars": [{"name": name, "colour": list(colour)} for name, colour in cars],
        "keys": bindings(model.key_names, model.game),
        "size": list(model.size),
        "columns": layout(model.players)[1],
        "fps": model.fps,
    }


def announce(frame: Frame, number: int | None, car: int | None, names: tuple[str, ...]) -> Any:
    """The `frame` message, with the keys of `car` that caused it."""
    keys = [] if car is None else [*compress(names, frame.keys[car])]
    return {"type": "frame", "number": number, "index": frame.index, "keys": keys}


def check_car(car: object, players: int) -> int | None:
    if car is None:
        return None
    if isinstance(car, bool) or not isinstance(car, int | np.integer) or not 0 <= car < players:
        raise MiraError(
            f"`car` must be from 0 to {players - 1}, or None to watch; found {car!r:.80}."
        )
    return int(car)
