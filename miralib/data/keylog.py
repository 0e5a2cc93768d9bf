"""What a log says was held down, and when. docs/own-data.md has the forms that it may take."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from miralib.data.tables import Line, plain, read_table
from miralib.data.video import CLOCK_SLACK
from miralib.errors import MiraError
from miralib.keys import KEYS

SECONDS = dict.fromkeys(("time", "timestamp", "seconds", "time_s", "timestamp_s", "t"), 1.0)
SECONDS |= dict.fromkeys(("ms", "time_ms", "timestamp_ms", "milliseconds"), 0.001)
EVENTS = "event", "action", "state", "type", "down", "pressed"
DOWN = {"down", "press", "pressed", "keydown", "key_down", "1", "1_0", "true", "yes", "x"}
UP = {"up", "release", "released", "keyup", "key_up", "0", "0_0", "false", "no", "none", ""}
START = "start"  # the event at the video's first frame, for a log on another clock
LATEST = 60  # seconds by which a log may outlast its video
_NINE = {name.upper(): name for name in KEYS}


class Log(NamedTuple):
    times: np.ndarray  # [N], in seconds from the video's first frame, in order
    held: list[frozenset[str]]  # from each of those times on
    by_frame: bool  # it has a row for each frame
    sync: float | None  # the time of the event that all players share

    def sample(self, times: np.ndarray, period: float, keys: Sequence[str]) -> np.ndarray:
        """Bool [T, K], at `times` [T]. Of rows for frames, any within the `period` counts too."""
        rows = np.array([[key in held for key in keys] for held in [(), *self.held]])
        first = np.searchsorted(self.times, times + CLOCK_SLACK, "right")
        if not self.by_frame:
            return rows[first]
        last = np.searchsorted(self.times, times + period - CLOCK_SLACK).clip(first)
        counts = np.cumsum(rows, 0)
        return rows[first] | (counts[last] > counts[first])


def key_name(name: str) -> str:
    """The one spelling of a key: that of the nine if it is one of them, and otherwise capitals."""
    upper = "SPACE" if name == " " else name.strip().upper()
    return _NINE.get(upper, upper)


def read_log(path: Path, frames: np.ndarray, sync: str) -> Log:
    """`frames` [F] are the times of its video's frames."""
    lines = read_table(path, _header)
    columns = {plain(name): name for line in lines for name in line.values}
    listed = bool(columns.keys() & {"key", "keys"})
    clock = next((x for x in SECONDS if x in columns and (listed or x != "t")), None)
    event = next((x for x in EVENTS[: 6 if listed else 1] if x in columns), None)
    by_frame = "key" not in columns and ("frame" in columns or not clock)
    if "key" in columns and not (event and (clock or "frame" in columns)):
        raise MiraError(f"{path} has a column key, and so needs a time or frame, and an event.")
    flags = (
        [] if listed else [x for x in columns.values() if plain(x) not in (clock, event, "frame")]
    )
    lines = _each_frame(path, lines, len(frames)) if by_frame else [x for x in lines if x.values]

    rows: list[tuple[float, str | None, Any]] = []  # a key and its state, or all that are down
    marks: dict[str, float] = {}
    for place, line in enumerate(lines):
        cells = {plain(name): value for name, value in line.values.items()}
        try:
            if by_frame:
                time = float(frames[place])
                if "frame" in columns and _number(cells.get("frame")) - place not in (0, 1):
                    raise ValueError(f"it has frame {cells['frame']} where {place} should be")
            elif clock:
                time = SECONDS[clock] * _number(cells.get(clock), SECONDS[clock] < 1)
            elif 0 <= (frame := int(_number(cells.get("frame")))) < len(frames):
                time = float(frames[frame])
            else:
                raise ValueError(f"the video has no frame {frame}")
            what = plain(str(cells.get(event or "", "")))
            if what in (plain(sync), START):
                marks.setdefault(what, time)
            if "key" in columns:
                if cells.get("key") not in (None, "") and what not in marks:
                    rows.append((time, key_name(str(cells["key"])), _is_down(what)))
            elif by_frame or what not in marks:
                down = (name for name in flags if _is_down(line.values.get(name)))
                rows.append(
                    (time, None, frozenset(map(key_name, (*down, *_names(cells.get("keys"))))))
                )
        except ValueError as error:
            raise MiraError(f"Line {line.number} of {path}: {error}.") from error

    rows.sort(key=lambda row: row[0])
    origin = marks.get(START, 0.0) if clock and not by_frame else 0.0
    times, held = np.array([row[0] for row in rows]) - origin, [frozenset[str]()]
    if len(times) and times[-1] > frames[-1] + LATEST:
        raise MiraError(
            f"{path} goes on to {times[-1]:g} s, and its video ends at {frames[-1]:.1f} s. Call a "
            f"column of milliseconds time_ms, and give a log on another clock an event {START!r}."
        )
    for _, key, state in rows:
        held.append(state if key is None else held[-1] | {key} if state else held[-1] - {key})
    shared = marks.get(plain(sync))
    return Log(times, held[1:], by_frame, None if shared is None else shared - origin)


def _header(rows: list[list[str]]) -> int | None:
    """The last of the first rows that names a column, or the one above the first row of flags."""
    known = {*SECONDS, "frame", "key", "keys"} - {"t"}
    filled = [(n, {*map(plain, row)}) for n, row in enumerate(rows[:20]) if any(row)]
    if named := [n for n, cells in filled if cells & known]:
        return named[-1]
    pairs = zip(filled, filled[1:], strict=False)
    return next((n for (n, above), (_, cells) in pairs if cells <= DOWN | UP and above - UP), None)


def _each_frame(path: Path, lines: list[Line], frames: int) -> list[Line]:
    """A blank line is nothing, or a frame with no key down: whichever makes the count come out."""
    filled = [line for line in lines if line.values]
    if len(filled) == frames:
        return filled
    if len(lines) >= frames and not any(line.values for line in lines[frames:]):
        return lines[:frames]
    raise MiraError(f"{path} has {len(filled)} rows, and its video has {frames} frames.")


def _number(value: Any, large: bool = False) -> float:
    text = str(value)
    if large and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {text!r} may mark either decimals or thousands")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not a plain number")
    return number


def _is_down(value: Any) -> bool:
    if (word := plain(str(value))) not in DOWN | UP:
        raise ValueError(f"{value!r} is neither down nor up, and neither 1 nor 0")
    return word in DOWN


def _names(value: Any) -> list[str]:
    if isinstance(value, list):
        return [str(name) for name in value]
    return re.findall(r"[^\s,;+|\[\]'\"]+", "" if value is None else str(value))
