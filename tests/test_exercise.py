"""What an exercise tells its reader."""

import numpy as np
import pytest
import torch

from miralib.book import exercise
from miralib.book.exercise import Exercise

MEAN = Exercise(np.array([1.0, 5.0]), expect=3, hint="add them up.", mistakes={"divide.": 6})


@pytest.fixture
def feedback(monkeypatch):
    said = []
    monkeypatch.setattr(exercise, "say", said.append)
    return lambda task, answer: task.check(answer) and said.pop()


def test_a_hint_is_given_only_for_the_mistake_that_it_fits(feedback):
    assert feedback(MEAN, np.mean) == "**Correct.**"
    assert feedback(MEAN, lambda x: ...).endswith("Hint: add them up.")
    assert feedback(MEAN, lambda x: float(x.sum())).endswith("    6.0\n\nHint: divide.")
    assert feedback(MEAN, lambda x: float(x.max())).endswith("returned:\n\n    5.0")


@pytest.mark.parametrize("result", ["three", [1, [2, 3]], {"a": 1}, torch.ones(99, 99), print])
@pytest.mark.parametrize("expect", [3, lambda found: found.mean() == 3 and found[7, 7, 7]])
def test_no_result_ends_in_the_checkers_traceback(feedback, result, expect):
    said = feedback(Exercise(expect=expect, mistakes={"no.": lambda x: x.nothing}), lambda: result)
    assert said.startswith("**Not yet.**") and "Hint" not in said and len(said) < 600


def test_an_error_is_shown_with_the_readers_own_line(feedback):
    def answer(values):
        return np.reshape(values, (3, 3))

    said = feedback(MEAN, answer)
    assert "return np.reshape(values, (3, 3))" in said and "ValueError: cannot reshape" in said
    assert "TypeError" in feedback(MEAN, lambda: 3)


def test_the_books_own_solution_must_be_right_and_no_mistake():
    with pytest.raises(AssertionError, match="fails"):
        MEAN.solution(np.sum)
    with pytest.raises(AssertionError, match="mistake"):
        Exercise(expect=1, mistakes={"no.": 1}).solution(lambda: 1)
