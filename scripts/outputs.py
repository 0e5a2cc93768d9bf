"""Refresh the outputs that the committed notebooks carry, by running them in real JupyterLab.

It needs Chromium, which photographs the widgets. Some chapters time things, so keep the machine
otherwise idle.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import book
import nbformat
import tyro
from browser import Lab, chromium, jupyterlab
from nbformat import NotebookNode
from playwright.sync_api import Locator

from miralib.book.stored import stored_outputs
from miralib.errors import MiraError
from miralib.files import atomic, home

RUN_ALL = "jupyterapp.commands.execute('notebook:run-all-cells')"
CONTENT = "JSON.stringify(jupyterapp.shell.currentWidget.content.model.toJSON())"
SETTLE = 1500  # milliseconds in which a widget draws itself


def refresh(chapters: tuple[str, ...] = (), /) -> None:
    """Run chapters with their default parameters. The site can then be built from these runs too.

    Args:
        chapters: Names such as 03_codec. The default is every chapter.
    """
    book.sync(chapters)
    for script in book.scripts(chapters):
        start = time.monotonic()
        executed, stored = run_in_lab(book.notebook_of(script))
        with atomic(book.executed_path(script)) as partial_file:
            nbformat.write(executed, partial_file)
        if not book.finished(executed):
            raise MiraError(f"{script.stem} failed. See {book.executed_path(script)}.")
        text = nbformat.writes(stored) + "\n"
        if str(book.ROOT) in text or str(home().absolute()) in text:
            raise MiraError(f"An output of {script.stem} names a folder of this machine.")
        with atomic(path := script.with_suffix(".ipynb")) as partial_file:
            partial_file.write_text(text, encoding="utf-8")
        os.utime(path, ns=(script.stat().st_mtime_ns,) * 2)
        print(f"Ran {script.stem} in {time.monotonic() - start:.0f} s: {len(text) // 1000} kB")


def run_in_lab(notebook: NotebookNode) -> tuple[NotebookNode, NotebookNode]:
    """The notebook with all its outputs, and with the stored form of them."""
    with (
        TemporaryDirectory() as folder,
        jupyterlab(Path(folder), notebook, whole=True) as (address, _),
        chromium() as browser,
    ):
        lab = Lab(browser, address)
        lab.page.evaluate(RUN_ALL)
        executed, stored = (nbformat.reads(nbformat.writes(notebook), 4) for _ in range(2))
        ran = nbformat.reads(lab.page.evaluate(CONTENT), 4).cells
        for number, (cell, whole, light) in enumerate(
            zip(ran, executed.cells, stored.cells, strict=True)
        ):
            if cell.cell_type == "code":
                whole.outputs, whole.execution_count = cell.outputs, cell.execution_count
                light.outputs = stored_outputs(cell, partial(_photograph, lab.cells.nth(number)))
    return executed, stored


def _photograph(cell: Locator, number: int) -> bytes:
    output = cell.locator(".jp-Cell-outputArea > .jp-OutputArea-child > .jp-OutputArea-output")
    output.nth(number).evaluate("it => it.scrollIntoView({block: 'center'})")  # clear of the bars
    cell.page.wait_for_timeout(SETTLE)
    return output.nth(number).screenshot()


if __name__ == "__main__":
    try:
        tyro.cli(refresh)
    except MiraError as error:
        sys.exit(str(error))
