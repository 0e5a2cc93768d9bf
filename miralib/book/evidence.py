"""From one number for each independent trial to an interval, and from an interval to a verdict."""

import math
from dataclasses import dataclass
from typing import Any

from miralib.book.canvas import array
from miralib.errors import MiraError
from miralib.metrics.evaluate import summary

NORMAL = 1.96  # standard errors in `summary`'s margin
# Student's t in its place, by degrees of freedom. A gap takes the wider value below it.
STUDENT = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 7: 2.37, 9: 2.27, 11: 2.21}
STUDENT |= {15: 2.14, 23: 2.07, 31: 2.04, 63: 2.00}


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` trials, and the half-width of its 95% interval."""

    mean: float
    margin: float
    n: int

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec or '.2f'}} ± {self.margin:{spec or '.2f'}}"

    def judge(self, above: float, below: float = math.inf) -> str:
        """Whether the interval bears out a claim that the mean lies between two bounds."""
        low, high = self.mean - self.margin, self.mean + self.margin
        if above < low and high < below:
            return "agrees"
        return "disagrees" if high < above or low > below else "can't tell at this scale"


def estimate(trials: Any) -> Estimate:
    """From one value for each trial. A NaN is a trial that had nothing to measure."""
    found = summary(array(trials).astype(float).tolist())
    if found is None:
        raise MiraError("An interval needs at least two trials with a result.")
    n = int(found["n"])
    student = STUDENT[max(freedom for freedom in STUDENT if freedom < n)]
    return Estimate(found["mean"], found["margin"] * student / NORMAL, n)
