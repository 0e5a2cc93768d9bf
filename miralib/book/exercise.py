"""Exercises that check themselves."""

import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from miralib.book.canvas import array
from miralib.book.text import say

SHOWN = 300  # characters of a reader's value


class Exercise:
    """A function is called with `given`, and must return `expect`.

    `expect` is a number or an array, or a function that says whether a result is right. `hint`
    says where to begin, and is shown while there is no answer. `mistakes` maps advice to the wrong
    result that it fits, in the same forms as `expect`.
    """

    def __init__(
        self, *given: Any, expect: Any, hint: str = "", mistakes: Mapping[str, Any] | None = None
    ) -> None:
        self._given, self._expect, self._hint, self._mistakes = given, expect, hint, mistakes or {}

    def check(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the reader's function, and say how it did. A wrong answer stops nothing."""
        say(self._feedback(answer))
        return answer

    def solution(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the book's own function. If that is wrong, the chapter stops."""
        result = answer(*deepcopy(self._given))
        if fault := _fault(result, self._expect):
            raise AssertionError(f"The book's solution fails its exercise. {fault}")
        if advice := self._advice(result):
            raise AssertionError(f"The book's solution counts as the mistake {advice!r}.")
        return answer

    def _feedback(self, answer: Callable[..., Any]) -> str:
        try:
            result = answer(*deepcopy(self._given))
        except Exception as error:
            return f"**Not yet.** Your function raised an error:\n\n{_code(_where(error))}"
        if result is None or result is ...:
            hint = f" Hint: {self._hint}" if self._hint else ""
            return f"*Not answered yet. Replace the `...`, and run the cell again.*{hint}"
        if not (fault := _fault(result, self._expect)):
            return "**Correct.**"
        with np.printoptions(precision=4, threshold=24, edgeitems=2):
            value = repr(result)
        value = value if len(value) <= SHOWN else value[:SHOWN] + " ..."
        advice = f"\n\nHint: {advice}" if (advice := self._advice(result)) else ""
        return f"**Not yet.** {fault} Your function returned:\n\n{_code(value)}{advice}"

    def _advice(self, result: Any) -> str:
        return next((say for say, wrong in self._mistakes.items() if not _fault(result, wrong)), "")


def _fault(result: Any, expect: Any) -> str:
    """Why `result` is not what `expect` asks for. Nothing if it is."""
    try:
        if callable(expect):
            return "" if expect(result) else "That does not do what was asked."
        found, wanted = array(result), array(expect)
    except Exception:  # a reader may return anything
        return f"The exercise cannot use this {type(result).__name__}. See what it asks for."
    if found.dtype.kind not in "biuf":
        return f"The result must be made of numbers, not {type(result).__name__}."
    if found.shape != wanted.shape:
        return f"The shape is {list(found.shape)}, and should be {list(wanted.shape)}."
    close = np.allclose(found.astype(float), wanted.astype(float), rtol=1e-4, atol=1e-4)
    return "" if close else "The values differ from the expected ones."


def _where(error: Exception) -> str:
    """The reader's own line, and the error. The first frame is the checker's."""
    own = traceback.extract_tb(error.__traceback__)[1:2]
    lines = [f"line {frame.lineno}: {frame.line}" for frame in own]
    return "\n".join([*lines, f"{type(error).__name__}: {error}"[:SHOWN]])


def _code(text: str) -> str:
    """Indented, so that Markdown shows any text as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())
