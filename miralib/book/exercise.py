"""Exercises that check themselves."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from miralib.book.canvas import array
from miralib.book.text import say


class Exercise:
    """A function is called with `given`, and must return `expect`.

    `expect` is a number or an array, or a function that says whether a result is right.
    """

    def __init__(self, *given: Any, expect: Any, hint: str) -> None:
        self._given, self._expect, self._hint = given, expect, hint

    def check(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the reader's function, and say how it did. A wrong result stops nothing."""
        result = answer(*deepcopy(self._given))
        if result is None or result is ...:
            say("*Not answered yet. Replace the `...`, and run the cell again.*")
        elif fault := self._fault(result):
            say(f"**Not yet.** {fault} Hint: {self._hint}")
        else:
            say("**Correct.**")
        return answer

    def solution(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate the book's own function. If that is wrong, the chapter stops."""
        if fault := self._fault(answer(*deepcopy(self._given))):
            raise AssertionError(f"The book's solution fails its exercise. {fault}")
        return answer

    def _fault(self, result: Any) -> str:
        if callable(self._expect):
            return "" if self._expect(result) else "That does not do what was asked."
        found, wanted = array(result), array(self._expect)
        if found.dtype.kind not in "biuf":
            return f"The result must be made of numbers, not {type(result).__name__}."
        if found.shape != wanted.shape:
            return f"The shape is {list(found.shape)}, and should be {list(wanted.shape)}."
        close = np.allclose(found.astype(float), wanted.astype(float), rtol=1e-4, atol=1e-4)
        return "" if close else "The values differ from the expected ones."
