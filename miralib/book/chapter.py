"""The start of a chapter: check its parameters, and say where and for how long it will run.

A chapter is a Jupytext percent script in `notebooks/`. It needs no header; `make sync` writes the
`.ipynb` beside it. Its first cells are:

    # %% [markdown]
    # # The codec
    #
    # The question, and what the reader will be able to do afterwards.

    # %% tags=["parameters"]
    scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
    device = "auto"  # "auto", "cpu", "cuda" or "mps"
    seed = 0

    # %%
    from miralib.book import begin

    chapter = begin("03_codec", scale, device, minutes={"smoke": 0.3, "cpu": 4})

Later cells use `chapter.device`, `chapter.scale`, and `chapter.folder` for the files they write.
The `parameters` cell holds only `name = literal` lines.
"""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from miralib.book.downloads import announcement
from miralib.device import choose
from miralib.errors import MiraError
from miralib.files import home

SCALES = ("smoke", "cpu", "gpu", "paper")
STYLE = Path(__file__).with_suffix(".css")
INJECTED = "# Parameters\n"  # how the cell that papermill adds after the tagged one starts


@dataclass(frozen=True)
class Chapter:
    """One run of a chapter. `folder` exists, and is for the videos and weights that it writes."""

    scale: str
    device: torch.device
    folder: Path

    def pick(self, *, smoke: int, cpu: int, gpu: int) -> int:
        """A budget for this scale. "paper" takes the largest, which is that of "gpu"."""
        return {"smoke": smoke, "cpu": cpu, "gpu": gpu, "paper": gpu}[self.scale]


def begin(name: str, scale: str, device: str, *, minutes: Mapping[str, float]) -> Chapter:
    """Check the parameters of the chapter `name`, and print its device, scale, time and downloads.

    `minutes` is the expected run time by scale. Leave out a scale that nobody has timed.
    A `MiraError` stops the run if papermill was given a parameter that the chapter lacks, or a
    value of another type than the default's. In any notebook, `rerun` must be True or False.
    """
    rerun: object = False
    if shell := get_ipython():
        _adapt(shell)
        _check_injected(shell.user_ns["In"])
        # The other parameters are checked where they are used. Here "False" would count as true.
        if not isinstance(rerun := shell.user_ns.get("rerun", False), bool):
            raise MiraError(f"Parameter 'rerun' must be True or False, not {rerun!r}.")
    for asked in (scale, *minutes):
        if asked not in SCALES:
            raise MiraError(f"Unknown scale {asked!r}. Choose one of: {', '.join(SCALES)}.")
    chapter = Chapter(scale, choose(device), home().absolute() / "chapters" / name / scale)
    try:
        chapter.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MiraError(
            f"Cannot make {chapter.folder}: {error.strerror}. Set MIRALIB_HOME to another folder."
        ) from error
    print(f"Device: {chapter.device}. Scale: {scale}. Run time: {_duration(minutes.get(scale))}.")
    if needed := announcement(name, bool(rerun)):
        print(needed)
    return chapter


def _adapt(shell: InteractiveShell) -> None:
    """Make the notebook fit the chapters' listings and tables, and keep their errors short."""

    def briefly(shell: InteractiveShell, *error: Any, tb_offset: int | None = None) -> None:
        shell.showtraceback(exception_only=True)  # as the command line does. %tb has the rest.

    if not shell.custom_exceptions:  # a shell has one such handler, which may be the reader's
        shell.set_custom_exc((MiraError,), briefly)
    display({"text/html": f"<style>{STYLE.read_text(encoding='utf-8')}</style>"}, raw=True)


def _duration(minutes: float | None) -> str:
    if minutes is None:
        return "not measured at this scale"
    return f"about {minutes * 60:.0f} s" if minutes < 1.5 else f"about {minutes:.0f} min"


def _check_injected(cells: Sequence[str]) -> None:
    """Compare papermill's cell with the one that ran before it; papermill itself only warns."""
    for before, cell in pairwise(cells):
        if not cell.startswith(INJECTED) or "scale" not in (defaults := _literals(before)):
            continue
        for name, value in _literals(cell).items():
            if name not in defaults:
                known = ", ".join(defaults)
                raise MiraError(f"Unknown parameter {name!r}. This chapter has: {known}.")
            default = defaults[name]
            kinds: tuple[type, ...] = (int, float) if type(default) is float else (type(default),)
            if isinstance(default, tuple):  # papermill has no way to pass a tuple
                kinds = (list, tuple)
            if default is not None and type(value) not in kinds:
                raise MiraError(f"Parameter {name!r} must be like {default!r}, not {value!r}.")


def _literals(cell: str) -> dict[str, object]:
    """What a cell assigns to plain names. A value that is no literal reads as None."""
    values: dict[str, object] = {}
    for node in ast.parse(cell).body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.expr() as value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                try:
                    values[name] = ast.literal_eval(value)
                except ValueError:
                    values[name] = None
    return values
