"""Prose, tables and library source, written by a cell so that they cannot go stale."""

import inspect
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import display

from miralib.markdown import markdown_table


def say(text: str) -> None:
    """Show Markdown."""
    display({"text/markdown": text, "text/plain": text}, raw=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    say(markdown_table(header, rows))


def source(*things: Any) -> None:
    """Show the code of functions or classes, each under the name of its file."""
    for thing in things:
        code = textwrap.dedent(inspect.getsource(thing))
        path = thing.__module__.replace(".", "/")
        say(f"`{thing.__qualname__}` in `{path}.py`:\n\n```python\n{code}```")
