"""Markdown tables, for the terminal and for the chapters."""

import re
from collections.abc import Iterable, Sequence

BREAKS_OUT = re.compile(r"\||<(?=[A-Za-z/!?])")  # would end the cell, or begin an HTML tag


def table_row(cells: Iterable[object]) -> str:
    """A cell may hold emphasis or code. Bars, line breaks and HTML in it stay text."""
    texts = (BREAKS_OUT.sub(r"\\\g<0>", " ".join(str(cell).split())) for cell in cells)
    return f"| {' | '.join(texts)} |"


def markdown_table(header: Sequence[object], rows: Iterable[Iterable[object]] = ()) -> str:
    return "\n".join(map(table_row, [header, ["---"] * len(header), *rows]))
