"""What a page must know of a model's game: its cars, its keys, and the shape of its picture."""

import re
from colorsys import hsv_to_rgb
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from miralib.arena import CAR_COLOURS, CAR_NAMES, TEAMS
from miralib.data.keynames import browser_code
from miralib.data.video import layout
from miralib.errors import MiraError
from miralib.game import ARENA
from miralib.keys import KEYS
from miralib.play.game import Frame

if TYPE_CHECKING:
    from miralib.model import Model

# Codes are positions on the keyboard, so the hand lies the same way on every layout.
_SHIFTS = ["ShiftLeft", "ShiftRight"]
# The player picks a car by a digit and leaves on Esc. The rest are the browser's.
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


def bindings(names: tuple[str, ...]) -> list[dict[str, Any]]:
    """A key that is named for a place on the keyboard lies there. The others get free letters."""
    places = {x: browser_code(x) for x in names}
    own = {x: [] if not code or _RESERVED.fullmatch(code) else [code] for x, code in places.items()}
    if _SHIFTS[1] not in places.values():
        own |= {x: _SHIFTS for x, code in places.items() if code == _SHIFTS[0]}
    spare = ([code] for code in _SPARE if [code] not in own.values())
    found = _ARENA if names == KEYS else {x: (own[x] or next(spare, []), x.lower()) for x in names}
    return [
        {"name": name, "codes": codes, "cap": _cap(codes), "does": does}
        for name, (codes, does) in found.items()
    ]


def _cap(codes: list[str]) -> str:
    code = codes[0] if codes else "none"
    return "Shift" if codes == _SHIFTS else code.removeprefix("Key").removeprefix("Arrow")


def describe(model: "Model") -> dict[str, Any]:
    """The part of the `state` message that never changes."""
    if model.players == len(TEAMS) and model.game == ARENA:
        cars = list(zip(CAR_NAMES, CAR_COLOURS, strict=True))
    else:
        hues = (hsv_to_rgb(0.6 + n / model.players, 0.7, 255) for n in range(model.players))
        cars = [(f"Player {n + 1}", (int(r), int(g), int(b))) for n, (r, g, b) in enumerate(hues)]
    return {
        "type": "state",
        "cars": [{"name": name, "colour": list(colour)} for name, colour in cars],
        "keys": bindings(model.key_names),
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
