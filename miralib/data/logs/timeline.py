"""Which keys a log has down, and when."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from miralib.data.decoding import CLOCK_SLACK
from miralib.data.logs import cells
from miralib.data.logs.changes import NEGATIVE, START, Change, read_row
from miralib.data.logs.columns import Columns, find_columns, header_row
from miralib.data.logs.options import LogOptions
from miralib.data.logs.tables import Line, read_table
from miralib.errors import MiraError

POSITIVE = "+"  # after the name of an axis that also goes the other way
LATEST, EARLIEST = 60, 6 * 3600  # seconds by which a log may outlast its video, and precede it
ADVICE = (
    "Call a column of milliseconds time_ms. Give a log on another clock a row with the event "
    f"{START!r} and the time of the video's first frame."
)


class Log(NamedTuple):
    path: Path
    times: np.ndarray  # [N], in seconds from the video's first frame, in order
    held: list[frozenset[str]]  # from each of those times on
    by_frame: bool  # it has a row for each frame
    sync: float | None  # the time of the event that all players share
    note: str = ""  # for the user, about how it was read

    @property
    def pressed(self) -> frozenset[str]:
        return frozenset().union(*self.held)

    def sample(self, times: np.ndarray, period: float, keys: Sequence[str]) -> np.ndarray:
        """Bool [T, K]: the keys that are down at `times` [T], or are tapped within the `period`.

        Of rows for frames, any within the period counts.
        """
        pressed = self.pressed
        names = [key if key in pressed else key.removesuffix(POSITIVE) for key in keys]
        rows = np.array([[name in held for name in names] for held in [(), *self.held]], bool)
        now, later = (
            np.searchsorted(self.times, at + CLOCK_SLACK, "right") for at in (times, times + period)
        )
        counts = np.cumsum(rows, 0)
        if not self.by_frame:
            return rows[now] | ((counts[later] > counts[now]) & ~rows[later])
        last = np.searchsorted(self.times, times + period - CLOCK_SLACK).clip(now)
        return rows[now] | (counts[last] > counts[now])


def read_log(path: Path, frames: np.ndarray, options: LogOptions) -> Log:
    """`frames` [F] are the times of its video's frames."""
    lines = read_table(path, header_row, options.ignores)
    columns = find_columns(path, lines, options)
    filled, note = [line for line in lines if line.cells], ""
    numbered = bool(columns.frame) and abs(len(filled) - len(frames)) <= 1
    by_frame = bool(filled) and not columns.keys and (numbered or not columns.clock)
    if by_frame:
        lines, note = _each_frame(path, lines, columns, len(frames))
    else:
        lines = filled

    times, changes = [], []
    for place, line in enumerate(lines):
        with _blame(path, line):
            times.append(frames[place] if by_frame else _time(line, columns, frames))
            changes.append(read_row(line.cells, columns, options))
            if changes[-1].mark == START and times[-1] and (by_frame or not columns.clock):
                raise ValueError(f"{START!r} marks the first frame, which this is not")
    starts = {time for time, x in zip(times, changes, strict=True) if x.mark == START}
    if len(starts) > 1:
        raise MiraError(f"{path} has {len(starts)} events {START!r}. Keep that of its video.")
    order = np.argsort(times, kind="stable")
    seconds = np.array(times)[order] - next(iter(starts), 0.0)
    rows = [(time, lines[n], changes[n]) for time, n in zip(seconds, order, strict=True)]
    sync = next((time for time, _, x in rows if x.mark == cells.plain(options.sync)), None)
    log = Log(path, seconds, _held(path, rows, columns), by_frame, sync, note)
    _check_clock(log, frames)
    _check_names(log, columns, options)
    return log


@contextmanager
def _blame(path: Path, line: Line) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise MiraError(f"{line.place} of {path}: {error}.") from error


def _time(line: Line, columns: Columns, frames: np.ndarray) -> float:
    if columns.clock:
        return cells.seconds(line.cells.get(columns.clock), columns.unit)
    if (frame := _frame(line, columns)) not in range(len(frames) + 1):
        raise ValueError(f"the video has no frame {frame}. Frames count from 0")
    return float(frames[frame] if frame < len(frames) else frames[-1] + 1)  # a release at the end


def _frame(line: Line, columns: Columns) -> int:
    cell = line.cells.get(columns.frame or "")
    if (frame := cells.number(cell)) is None or frame % 1:
        raise ValueError(f"{cell!r:.40} is not the number of a frame")
    return int(frame)


def _each_frame(
    path: Path, lines: list[Line], columns: Columns, frames: int
) -> tuple[list[Line], str]:
    """A line for each frame, and a note if the log had one too many or too few."""
    filled = [line for line in lines if line.cells]
    if not columns.frame and len(filled) != frames:  # then a blank line is a frame with no key
        last = max(n for n, line in enumerate(lines) if line.cells)
        filled = lines[: max(frames, last + 1)]
    counts = f"{path} has {len(filled)} rows, and its video has {frames} frames."
    if abs(len(filled) - frames) > 1:
        raise MiraError(f"{counts} Give it a row for each frame, or a column time.")
    if columns.frame:
        first = int(cells.number(filled[0].cells.get(columns.frame)) == 1)
        for wanted, line in enumerate(filled, first):
            with _blame(path, line):
                if (frame := _frame(line, columns)) != wanted:
                    raise ValueError(f"it has frame {frame} where {wanted} should be")
    if len(filled) > frames:
        return filled[:frames], f"{counts} Its last row is left out."
    return filled, f"{counts} Its last row counts twice." if len(filled) < frames else ""


def _held(
    path: Path, rows: list[tuple[float, Line, Change]], columns: Columns
) -> list[frozenset[str]]:
    """The keys that are down after each row."""
    sparse = bool(columns.clock and not columns.lists)  # then a blank may also mean "unchanged"
    written_off = {key for *_, x in rows for key, sign in x.levels.items() if not sign}
    signs: dict[str, int] = {}
    held, pressed = [], set[str]()
    for time, line, change in rows:
        with _blame(path, line):
            if change.release and time > 0 and (stray := sorted(change.levels.keys() - pressed)):
                raise ValueError(
                    f"it releases {stray[0]}, which no row has pressed. Add the press, or give "
                    f"--ignore {stray[0]}"
                )
            unsaid = sorted((signs.keys() - change.levels.keys()) & written_off)
            if sparse and change.complete and unsaid:
                raise ValueError(f"it does not say whether {unsaid[0]} is still down. Write 1 or 0")
        signs = change.levels if change.complete else signs | change.levels
        signs = {key: sign for key, sign in signs.items() if sign}
        pressed |= signs.keys()
        held.append(frozenset(key + NEGATIVE * (sign < 0) for key, sign in signs.items()))
    return held


def _check_clock(log: Log, frames: np.ndarray) -> None:
    if not len(log.times):
        return
    first, last, end = log.times[0], log.times[-1], frames[-1] + np.diff(frames).max(initial=0)
    during = slice(max(int(np.sum(log.times <= 0)) - 1, 0), int(np.sum(log.times <= end)))
    missed = log.pressed and not any(log.held[during])
    if missed or last > end + LATEST or first < -EARLIEST:
        raise MiraError(
            f"{log.path} runs from {first:.10g} s to {last:.10g} s"
            f"{', with no key down during its video' if missed else ''}, and the video lasts "
            f"{end:.1f} s. {ADVICE}"
        )


def _check_names(log: Log, columns: Columns, options: LogOptions) -> None:
    """A list that nothing parts, or a number that stands for several keys, reads as one name."""
    pressed = log.pressed
    for name in sorted(pressed - {key.upper() for key in options.keys}) if columns.lists else ():
        run_together = len({*name}) == len(name) > 1 and {*name} <= pressed
        if run_together or all(map(str.isdigit, pressed)):
            raise MiraError(
                f"{log.path} lists {name!r} in {next(iter(columns.lists))!r}, which may stand for "
                "several keys. Write their names with + between them, or name it in --keys."
            )
