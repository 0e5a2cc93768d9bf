"""What one row of a log says about the keys."""

from typing import Any, NamedTuple

from miralib.data.keynames import key_name, keyboard_key
from miralib.data.logs import cells
from miralib.data.logs.cells import blank, plain
from miralib.data.logs.columns import Columns
from miralib.data.logs.options import LogOptions

START = "start"  # the event at the video's first frame, for a log on another clock
ENDS = "stop", "end"
DEVICES = "key", "keyboard", "mouse", "click", "button", "axis", "gamepad"  # beside the true event
NEGATIVE = "-"  # after an axis's name


class Change(NamedTuple):
    levels: dict[str, int]  # a key or an axis -> -1, 0 or 1
    complete: bool  # all other keys are up
    release: bool = False  # it says "up" and not merely 0, so a press must have come before
    mark: str | None = None  # `START`, or the event that all players share


def read_row(row: dict[str, Any], columns: Columns, options: LogOptions) -> Change:
    """It raises a ValueError for whatever it does not understand."""
    events = [(x, row[x]) for x in columns.events if not blank(row.get(x))]
    events = [(x, cell) for x, cell in events if plain(cell) not in DEVICES]
    if any(cells.level(cell) is None and options.ignores(str(cell)) for _, cell in events):
        return Change({}, False)
    marks = START, plain(options.sync), *ENDS
    mark = next((plain(cell) for _, cell in events if plain(cell) in marks), None)
    states = [(x, cell) for x, cell in events if plain(cell) not in marks]
    for column, cell in states:
        if cells.level(cell) is None:
            raise ValueError(
                f"{cell!r:.40} in {column!r} is neither down nor up. To leave out such rows, give "
                f"--ignore {cell!s:.40}"
            )
    if len({cells.level(cell) for _, cell in states}) > 1:
        raise ValueError(f"{states[0][0]!r} and {states[1][0]!r} disagree. Give --ignore with one")

    levels: dict[str, int] = {}
    for column, separated in columns.lists.items():
        levels |= _listed(column, cells.collection(row.get(column), separated), options)
    flags = {key_name(x): _sign(x, row[x], options) for x in columns.flags if not blank(row.get(x))}
    if not states:
        if not mark and any(not blank(row.get(x)) for x in columns.keys):
            raise ValueError("it names a key, but no event. Write down or up")
        complete = not columns.keys and not (mark and not levels and not flags)
        return Change(levels | flags, complete, mark=mark)

    names = [_named(x, row[x], options) for x in columns.keys if row.get(x) not in (None, "")]
    if not names and not levels:
        raise ValueError(
            f"it has the event {states[0][1]!r}, but no key. If each row has all that is down, "
            f"give --ignore {states[0][0]}"
        )
    names = [name for name in (*names, *levels) if name]
    levels = {name: _sign(name, states[0][1], options) for name in names}
    release = not flags and any(plain(cell) in cells.RELEASES for _, cell in states)
    return Change(levels | flags, False, release, mark)


def _named(column: str, cell: Any, options: LogOptions) -> str:
    """The key in a cell of that column, or "" if it is to be left out."""
    text = str(cell)
    garbled = not (keyboard_key(text) or text.strip().isprintable())
    if garbled or isinstance(cell, list | dict) or text.casefold() in cells.NO_KEYS:
        raise ValueError(f"{cell!r:.40} in {column!r} is not the name of a key")
    name = key_name(text)
    if "button" in plain(column) and not name.startswith(("MOUSE_", "BUTTON")):
        # Here "left" is not the arrow, and "A" is not the keyboard's.
        name = keyboard_key(f"button {text.strip()}") or f"BUTTON_{text.strip().upper()}"
    return "" if options.ignores(name) else name


def _listed(column: str, items: list[Any] | dict[Any, Any], options: LogOptions) -> dict[str, int]:
    if isinstance(items, dict):
        named = ((_named(column, key, options), cell) for key, cell in items.items())
        return {name: _sign(name, cell, options) for name, cell in named if name}
    texts = [str(item) for item in items]
    if texts and all(cells.number(x) is not None or x in ("True", "False") for x in texts):
        if len(texts) == len(options.keys) and not {*texts} <= {*options.keys}:
            pairs = zip(options.keys, texts, strict=True)
            return {key_name(key): _sign(key, cell, options) for key, cell in pairs}
        if len({*texts}) < len(texts) or not all(map(str.isdigit, texts)):
            raise ValueError(
                f"{column!r} holds {len(texts)} states and no names. Give --keys with a name for "
                "each, in their order"
            )
    return dict.fromkeys(filter(None, (_named(column, item, options) for item in items)), 1)


def _sign(name: str, cell: Any, options: LogOptions) -> int:
    """1 if a key is down or an axis is pushed one way, -1 for the other way, and else 0."""
    level, threshold = cells.level(cell), options.threshold(name)
    if level is None:
        raise ValueError(
            f"{name!r} is {cell!r:.40}, which is neither down nor up. If it lists keys, call it "
            f"keys. To leave it out, give --ignore {name}"
        )
    if threshold is None and level not in (-1, 0, 1):
        raise ValueError(
            f"{name!r} is {cell}, and not just on or off. To make two keys of it that are down "
            f"beyond a threshold, give --axes {name} 0.5. To leave it out, give --ignore {name}"
        )
    return 0 if abs(level) < (threshold or 1) else 1 if level > 0 else -1
