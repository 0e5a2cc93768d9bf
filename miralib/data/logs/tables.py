"""A user's CSV, JSON or Excel file, as rows of named cells."""

import csv
import json
from collections.abc import Callable
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import clevercsv
import openpyxl
from clevercsv.encoding import get_encoding

from miralib.errors import MiraError

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
SUFFIXES = ".csv", ".tsv", ".txt", ".log", *JSON_SUFFIXES, ".xlsx"
MAX_BYTES = 2**28
SNIFFED = 2**14  # characters, from which the delimiter is told
UNNAMED = "Unnamed: "  # and its position, as pandas calls such a column
Grid = list[list[str]]


class Line(NamedTuple):
    place: str  # such as "Line 3", counted as an editor does
    cells: dict[str, Any]  # empty for a blank line


def read_table(
    path: Path, header_of: Callable[[Grid], int | None], ignores: Callable[[str], bool]
) -> list[Line]:
    """`header_of` finds the header among a sheet's rows. All above it is a title."""
    if path.stat().st_size > MAX_BYTES:
        raise MiraError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a log.")
    try:
        if path.suffix.lower() == ".xlsx":
            return _named(path, _sheet(path, ignores), header_of, "Row")
        text = path.read_text(encoding=get_encoding(path) or "utf-8").removeprefix("\ufeff")
        if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith(('{"', "[{")):
            return _objects(path, text, ignores)
        dialect = clevercsv.Detector().detect(text[:SNIFFED], delimiters=list(",;\t|"))
        rows = csv.reader(StringIO(text), delimiter=dialect and dialect.delimiter or ",")
        return _named(path, list(rows), header_of, "Line")
    except (UnicodeError, csv.Error, clevercsv.Error) as error:
        raise MiraError(f"{path} cannot be read as text: {error}") from error


def _sheet(path: Path, ignores: Callable[[str], bool]) -> Grid:
    try:
        with path.open("rb") as file:
            sheets = openpyxl.load_workbook(file, data_only=True).worksheets
    except (BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise MiraError(f"{path} cannot be read as an Excel workbook: {error}") from error
    grids = {x.title: [["" if v is None else str(v) for v in r] for r in x.values] for x in sheets}
    filled = [name for name, grid in grids.items() if any(map(any, grid)) and not ignores(name)]
    if len(filled) > 1:
        raise MiraError(f"{path} has the sheets {filled}. Give --ignore with all but the log's.")
    return grids[filled[0]] if filled else []


def _named(
    path: Path, rows: Grid, header_of: Callable[[Grid], int | None], unit: str
) -> list[Line]:
    if (top := header_of(rows)) is None:
        raise MiraError(f"{path} has no header that names its columns, such as time, key, event.")
    header = rows[top]
    # A browser calls the space bar " ". That can be told from padding only where there is none.
    padded = any(name.strip() not in ("", name) for name in header)
    names = [(x.strip() if padded else x) or f"{UNNAMED}{n}" for n, x in enumerate(header)]
    if twice := [x for n, x in enumerate(names) if x in names[:n]]:
        raise MiraError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    lines = []
    for number, row in enumerate(rows[top + 1 :], top + 2):
        if "".join(row[len(names) :]).strip():
            raise MiraError(
                f"{unit} {number} of {path} has more cells than its header. If commas part both "
                "its columns and its decimals or keys, put quotes round those cells."
            )
        cells = [x.strip() if padded else x for x in row] + [""] * len(names)
        named = dict(zip(names, cells, strict=False)) if "".join(row).strip() else {}
        if row != header:  # which a recorder writes again when it goes on with a file
            lines.append(Line(f"{unit} {number}", named))
    return lines


def _objects(path: Path, text: str, ignores: Callable[[str], bool]) -> list[Line]:
    """JSON Lines, or one array, which may be a field of one object."""
    found, position, number, decoder = [], 0, 1, json.JSONDecoder()
    while position < len(text):
        end = text.find("\n", position) + 1 or len(text)
        if not (line := text[position:end]).strip():
            found.append((number, ...))
        else:
            try:  # from the text and not the line, since a value may go on over several
                value, stop = decoder.raw_decode(text, end - len(line.lstrip()))
            except (ValueError, RecursionError) as error:
                raise MiraError(f"Line {number} of {path} is not JSON: {error}") from error
            found.append((number, value))
            end = text.find("\n", stop) + 1 or len(text)
            end = stop if text[stop:end].strip() else end
        number, position = number + text.count("\n", position, end), end
    values = [value for _, value in found if value is not ...]
    if not values:
        raise MiraError(f"{path} is empty. If no key was pressed, write [] in it.")
    if len(values) == 1 and (array := _array(path, values[0], ignores)) is not None:
        return [_line(path, f"Item {n}", value) for n, value in enumerate(array, 1)]
    return [_line(path, f"Line {n}", value) for n, value in found]


def _array(path: Path, value: Any, ignores: Callable[[str], bool]) -> list[Any] | None:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    fields = [name for name in value if not ignores(name)]
    for name in fields:
        if isinstance(array := value[name], list) and array and isinstance(array[0], dict | list):
            if others := [other for other in fields if other != name]:
                raise MiraError(
                    f"{path} has the field {others[0]!r} beside its rows. To leave it out, give "
                    f"--ignore {others[0]}."
                )
            return array
    return None


def _line(path: Path, place: str, value: Any) -> Line:
    if value is ...:
        return Line(place, {})
    if not isinstance(value, dict | list | None):
        raise MiraError(f'{place} of {path} is not an object such as {{"keys": ["W"]}}.')
    cells: dict[str, Any] = {}
    for name, cell in (value if value and isinstance(value, dict) else {"keys": value}).items():
        if isinstance(cell, dict) and cell and name.casefold() != "keys":
            cells |= {f"{name}.{inner}": x for inner, x in cell.items()}
        else:
            cells[name] = cell
    return Line(place, cells)
