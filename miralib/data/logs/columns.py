"""What each column of a log is for."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from miralib.data.keynames import key_name
from miralib.data.logs.cells import SEPARATORS, blank, level, number, plain
from miralib.data.logs.options import LogOptions
from miralib.data.logs.tables import UNNAMED, Grid, Line
from miralib.errors import MiraError

UNITS = dict.fromkeys(("", "s", "sec", "secs", "seconds", "utc"), 1.0)
UNITS |= dict.fromkeys(("ms", "millis", "milliseconds"), 1e-3) | {"us": 1e-6, "ns": 1e-9}
CLOCKS = {
    stem + unit: seconds
    for stem in ("time", "timestamp", "datetime", "elapsed", "elapsedtime", "t", "ts")
    for unit, seconds in UNITS.items()
} | {unit: UNITS[unit] for unit in ("sec", "secs", "seconds", "ms", "millis", "milliseconds")}
LISTS = "keys", "keysdown", "keyspressed", "keysheld", "pressedkeys", "heldkeys", "keyboardkeys"
ROLES = {
    **dict.fromkeys(CLOCKS, "clock"),
    **dict.fromkeys(("frame", "frameindex", "frameidx", "frameid", "framenumber"), "frame"),
    **dict.fromkeys(("index", "step", "tick"), "counter"),
    **dict.fromkeys(("key", "keyname", "code", "keycode", "button", "axis"), "key"),
    **dict.fromkeys((*LISTS, "actions", "inputs", "buttons", "mousebuttons"), "list"),
    **dict.fromkeys(("event", "eventtype"), "event"),
}
# These say what happened to a key that another column names. With no such column they are keys.
STATES = "action", "state", "type", "down", "pressed", "value", "status", "isdown", "ispressed"
HEADER_ROWS = 50  # among which the header is looked for


@dataclass(frozen=True)
class Columns:
    """A log's columns by their job, each under its name in the file."""

    clock: str | None  # the time
    unit: float  # of its numbers, in seconds
    frame: str | None  # the number of the video's frame
    keys: list[str]  # each names a key that goes down or up
    lists: dict[str, bool]  # each lists keys; and whether it parts them with more than spaces
    events: list[str]  # down, up, start or sync
    flags: list[str]  # each is a key or an axis, and holds its state


def role(name: str) -> str | None:
    if name.startswith(UNNAMED):
        return "counter"
    return None if name.strip() == "KeyS" else ROLES.get(plain(name))  # a browser's S


def header_row(rows: Grid) -> int | None:
    """The first row that names the most known columns, or else the one above the first states."""
    filled = {n: [x for x in row if not blank(x)] for n, row in enumerate(rows[:HEADER_ROWS])}
    filled = {n: row for n, row in filled.items() if row}
    known = {n: sum(bool(role(x)) and plain(x) != "t" for x in row) for n, row in filled.items()}
    if any(known.values()):
        return max(filled, key=lambda n: (known[n] > 0, len(filled[n]) > 1, known[n]))
    states = {n: all(level(x) is not None for x in row) for n, row in filled.items()}
    pairs = zip(filled, list(filled)[1:], strict=False)
    return next((n for n, below in pairs if states[below] and _names(filled[n])), None)


def _names(row: list[str]) -> bool:
    """Whether the row could name keys, as "x" and "2" can, and is not their states."""
    fractions = any(number(x) is not None and not x.strip().isdigit() for x in row)
    return not fractions and any(level(x) not in (0, 1) or x.strip() in "xX" for x in row)


def find_columns(path: Path, lines: list[Line], options: LogOptions) -> Columns:
    cells: dict[str, list[object]] = defaultdict(list)
    for line in lines:
        for name, cell in line.cells.items():
            cells[name] += [] if blank(cell) else [cell]
    found: dict[str | None, list[str]] = defaultdict(list)
    for name, values in cells.items():
        if not options.ignores(name) and (values or not name.startswith(UNNAMED)):
            found[role(name)].append(name)
    _settle_doubts(found, cells)

    def refuse(name: str, cause: str) -> MiraError:
        option = f'"{name}"' if " " in name else name
        return MiraError(
            f"{path} has the column {name!r}, {cause}. To leave it out, give --ignore {option}."
        )

    for name in found["counter"]:
        if len({*map(number, cells[name])} - {None}) < len(cells[name]):
            raise refuse(name, "which neither numbers the rows nor has a key's name")
    for job in ("clock", "frame"):
        if len(found[job]) > 1:
            raise refuse(found[job][1], f"and {found[job][0]!r} says the same")
    if found["key"] and (extra := found["list"] + found[None]):
        raise refuse(extra[0], "which has no meaning in a log of presses and releases")
    if found["key"] and not (found["event"] and (found["clock"] or found["frame"])):
        raise MiraError(
            f"{path} has a column {found['key'][0]}, and so needs a time or frame, and an event. "
            "If it lists all that is down, call it keys."
        )
    if cells and not any(found[job] for job in ("key", "list", "event", None)):
        raise MiraError(f"{path} has no column of keys, only {', '.join(cells)}.")
    names = [*map(key_name, found[None])]
    if twice := [x for n, x in enumerate(found[None]) if names[n] in names[:n]]:
        raise MiraError(f"{path} has two columns for the key {key_name(twice[0])}. Rename one.")
    clock, frame = (next(iter(found[job]), None) for job in ("clock", "frame"))
    lists = {x: any(re.search(SEPARATORS, str(cell)) for cell in cells[x]) for x in found["list"]}
    unit = CLOCKS[plain(clock)] if clock else 1.0
    if clock and unit < 1 and (grouped := _in_thousands(cells[clock])):
        raise MiraError(
            f"In {clock!r} of {path}, {grouped} may have either decimals or thousands. "
            "Save it with no separator."
        )
    return Columns(clock, unit, frame, found["key"], lists, found["event"], found[None])


def _in_thousands(values: list[object]) -> str | None:
    """A number such as 1.250 or 1,250, unless others beside it show that those are decimals."""
    texts = [str(value).strip() for value in values]
    if not all(re.fullmatch(r"0|[1-9]\d{0,2}([.,]\d{3})*", text) for text in texts):
        return None
    return next((text for text in texts if not text.isdigit()), None)


def _settle_doubts(found: dict[str | None, list[str]], cells: dict[str, list[object]]) -> None:
    """Some names have a job only beside certain others."""

    def move(names: list[str], old: str | None, new: str | None) -> None:
        for name in names:
            found[old].remove(name)
            found[new].append(name)

    def on_or_off(name: str) -> bool:
        return all(level(cell) in (0, 1) for cell in cells[name])

    if not found["event"] and not any(plain(x) in STATES for x in found[None]):
        move([x for x in found["key"] if plain(x) == "button" and on_or_off(x)], "key", None)
    if found["key"] or found["list"]:
        move([x for x in found[None] if plain(x) in STATES], None, "event")
    if len(found["clock"]) > 1 or not (found["key"] or found["list"]):
        move([x for x in found["clock"] if plain(x) == "t" and on_or_off(x)], "clock", None)
    # A browser gives a key three times over. Its code is the one that Shift does not change.
    if any(plain(x) == "code" and None in map(number, cells[x]) for x in found["key"]):
        move([x for x in found["key"] if plain(x) in ("key", "keycode")], "key", "redundant")
    elif any(plain(x) in ("key", "keyname") for x in found["key"]):
        move([x for x in found["key"] if plain(x) in ("code", "keycode")], "key", "redundant")
    if found["key"]:
        move([x for x in found[None] if plain(x) == "repeat"], None, "redundant")
