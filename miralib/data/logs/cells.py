"""One cell of a log as a number, a time, an on or off, or a list of keys.

Each function raises a ValueError that says what is wrong, and the caller adds the file and line.
"""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from miralib.data.keynames import keyboard_key

PRESSES = {"down", "press", "pressed", "keydown", "keypress", "mousedown", "buttondown"}
PRESSES |= {"mousebuttondown", "joybuttondown", "pointerdown", "onpress", "repeat", "hold", "held"}
RELEASES = {"up", "release", "released", "keyup", "keyrelease", "mouseup", "buttonup"}
RELEASES |= {"mousebuttonup", "joybuttonup", "pointerup", "onrelease"}
LEVELS = dict.fromkeys((*PRESSES, "true", "yes", "on", "x", "wahr", "vrai"), 1.0)
LEVELS |= dict.fromkeys((*RELEASES, "false", "no", "off", "none", "falsch", "faux"), 0.0)
NO_KEYS = {"", "none", "null", "nan", "na", "n/a", "#n/a", "noop", "set()", "frozenset()"}
SEPARATORS = r"[,;+|]"


def plain(name: Any) -> str:
    """A word without case or punctuation, such as "timems" for "Time (ms)"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def blank(cell: Any) -> bool:
    return cell is None or not str(cell).strip()


def number(cell: Any) -> float | None:
    """With a decimal point or comma. None if it is no finite number."""
    with suppress(ValueError):
        if math.isfinite(value := float(str(cell).replace(",", ".").replace("−", "-"))):
            return value
    return None


def level(cell: Any) -> float | None:
    """1 for on, 0 for off, or the number that it is. None if it is none of those."""
    return value if (value := number(cell)) is not None else LEVELS.get(plain(cell))


def seconds(cell: Any, unit: float) -> float:
    """A number of `unit` seconds, [hours:]minutes:seconds, or an ISO date and time."""
    text = "" if cell is None else str(cell).strip()
    if (value := number(text)) is not None:
        return value * unit
    if clock := re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)", text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.replace("/", "-"))
        if ":" in text:  # a day alone is no time
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(
        f"{text!r:.40} is not a time. Write it as 1.25, 00:00:01.25 or 2026-05-03T14:00:01.25"
    )


def collection(cell: Any, separated: bool) -> list[Any] | dict[Any, Any]:
    """The keys that a cell lists, or the dictionary in it.

    `separated` is whether its column parts keys with something other than spaces.
    """
    if isinstance(cell, list | dict):
        return cell
    raw = "" if cell is None else str(cell)
    text = re.sub(r"<((?:Key|Button)\.\w+): [^>]*>+", r"'\1'", raw.strip())  # pynput's, in a set
    if not keyboard_key(text) and re.fullmatch(r"\[.*\]|\{.*\}|\(.*\)", text):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(text), list | tuple | set | dict):
                    return value if isinstance(value, dict) else list(value)
        return _split(text[1:-1].strip(), "," in text)
    if re.fullmatch(r"\[\d\]", text):  # a list, although pygame calls the keypad's digits so
        return [int(text[1])]
    return _split(text if text == "," else raw.replace(raw.strip(), text), separated)


def _split(text: str, separated: bool) -> list[str]:
    if text.strip() == "-":
        raise ValueError("'-' may be a key or stand for none. Write Minus, or leave the cell empty")
    if re.fullmatch(SEPARATORS, text.strip()):
        return [text.strip()]
    names: list[str] = []
    for piece in filter(None, re.split(SEPARATORS, text)):
        if not (words := piece.split()):
            raise ValueError(f"{text!r} may hold the space bar. Write Space, or remove the blank")
        each_a_key = all(map(keyboard_key, words))
        joined = (keyboard_key(" ".join(pair)) for pair in zip(words, words[1:], strict=False))
        if any(joined) and (len(words) > 2 or (each_a_key and not separated)):
            raise ValueError(f"{piece!r} can be read in two ways. Part the keys with + or |")
        is_one = keyboard_key(piece) or (separated and not each_a_key)
        names += [piece.strip()] if is_one else words
    return [name for name in names if name.casefold() not in NO_KEYS]
