"""Run a step's checker on a student's function or class."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from miralib.assignments import codec, flow, players, transformer
from miralib.assignments.comparing import Wrong
from miralib.errors import MiraError

PASSED, BLANK = "Correct.", "Not written yet."
# By each assignment's file and each step's name: a function that raises `Wrong` if the step is.
STEPS: dict[str, dict[str, Callable[[Any], None]]] = {
    "a1_codec": codec.STEPS,
    "a2_flow": flow.STEPS,
    "a3_transformer": transformer.STEPS,
    "a4_players": players.STEPS,
}
_CHECKERS = {name: checker for steps in STEPS.values() for name, checker in steps.items()}


def check(*answers: Any) -> None:
    """Print how each of those functions or classes did. A wrong one stops nothing.

    It is silent while one assignment imports another.
    """
    for answer in answers:
        if (name := getattr(answer, "__name__", None)) not in _CHECKERS:
            raise MiraError(f"No step is called {name!r}. Keep the assignment's names.")
        if answer.__module__ == "__main__":
            print(f"{name}: {verdict(name, answer)}")


def verdict(name: str, answer: Any) -> str:
    """`PASSED`, `BLANK`, or what is wrong. The student's random numbers are left alone."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _CHECKERS[name](answer)
    except Wrong as fault:
        return f"Not yet. {fault}"
    except NotImplementedError as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        return f"{BLANK} `{last.name}` is blank."
    except Exception as error:  # whatever the student's code raises is their result
        return f"Not yet. {_place(error)}{type(error).__name__}: {error}"
    return PASSED


def _place(error: Exception) -> str:
    """The last of the student's own lines on the way to `error`."""
    own = [
        f"In `{frame.f_code.co_name}`, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in ("__main__", *STEPS)
    ]
    return own[-1] if own else ""
