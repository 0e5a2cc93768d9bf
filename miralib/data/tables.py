"""A user's CSV or JSON Lines file, as rows of named values."""

import json
import re
from collections.abc import Callable
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import clevercsv
from clevercsv.encoding import get_encoding

from miralib.errors import MiraError

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
SUFFIXES = ".csv", ".tsv", ".txt", *JSON_SUFFIXES
MAX_BYTES = 2**28
SNIFFED = 2**14  # characters, from which the dialect is told


class Line(NamedTuple):
    number: int  # from 1, as an editor shows it
    values: dict[str, Any]  # empty for a blank line


def plain(name: str) -> str:
    """A column's name, such as "time_ms" for "Time (ms)"."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_")


def read_table(path: Path, header_of: Callable[[list[list[str]]], int | None]) -> list[Line]:
    """`header_of` finds the header among a CSV file's rows. All above it is a title."""
    if path.stat().st_size > MAX_BYTES:
        raise MiraError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a log.")
    try:
        text = path.read_text(encoding=get_encoding(path) or "utf-8").removeprefix("\ufeff")
        if path.suffix.lower() in JSON_SUFFIXES:
            lines = text.removesuffix("\n").split("\n")
            return [_object(path, number, line) for number, line in enumerate(lines, 1)]
        dialect = clevercsv.Detector().detect(text[:SNIFFED], delimiters=list(",;\t|"))
        rows = [
            [x.strip() for x in row] for row in clevercsv.reader(StringIO(text), dialect or "excel")
        ]
    except (UnicodeError, clevercsv.Error) as error:
        raise MiraError(f"{path} cannot be read as text: {error}") from error
    if (place := header_of(rows)) is None:
        raise MiraError(f"{path} has no header that names its columns, such as time, key, event.")
    names, found = rows[place], []
    if twice := [
        x for n, x in enumerate(names) if x and x.casefold() in map(str.casefold, names[:n])
    ]:
        raise MiraError(f"{path} has two columns called {twice[0]!r}.")
    for number, row in enumerate(rows[place + 1 :], place + 2):
        if any(row[len(names) :]):
            raise MiraError(
                f"Line {number} of {path} has more cells than its header. If commas part both its "
                "columns and its decimals or keys, put quotes round those cells."
            )
        named = {name: x for name, x in zip(names, row + [""] * len(names), strict=False) if name}
        found.append(Line(number, named if any(row) else {}))
    return found


def _object(path: Path, number: int, line: str) -> Line:
    try:
        values = json.loads(line) if line.strip() else None
    except (ValueError, RecursionError) as error:
        raise MiraError(f"Line {number} of {path} is not JSON: {error}") from error
    if not isinstance(values, dict | None):
        raise MiraError(f'Line {number} of {path} is not an object such as {{"keys": ["W"]}}.')
    return Line(number, {} if not line.strip() else values or {"keys": None})
