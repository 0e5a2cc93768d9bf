"""From scores to an interval, and from an interval to a verdict."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from miralib.errors import MiraError
from miralib.metrics.intervals import leaving_out, margin_of_mean, student

AGREES, DISAGREES, UNSURE = "agrees", "disagrees", "can't tell at this scale"


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` trials, and the half-width of its 95% interval."""

    mean: float
    margin: float
    n: int

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        return f"{self.mean:{spec}} ± {self.margin:{spec.replace('+', '')}}"

    def judge(self, above: float, below: float = math.inf) -> str:
        """Whether the interval bears out a claim that the mean lies between two bounds."""
        low, high = self.mean - self.margin, self.mean + self.margin
        if above < low and high < below:
            return AGREES
        return DISAGREES if high < above or low > below else UNSURE


def overall(verdicts: Iterable[str]) -> str:
    """Several claims hold if each does, and fail if one does."""
    found = set(verdicts)
    return AGREES if found == {AGREES} else DISAGREES if DISAGREES in found else UNSURE


def over_seeds_and_clips(values: np.ndarray, share: bool = False) -> Estimate | None:
    """The mean of `values` [seeds, clips], with an interval that covers both. None with too few.

    A clip that is NaN for any seed is left out. The clips' means give one margin. The seeds' means
    give another, less the noise that the first has counted, and the two add in squares.

    What n clips never showed may still happen in 3 of n, so a `share` gets at least that margin.
    """
    values = values[:, ~np.isnan(values).any(0)]
    seeds, clips = values.shape
    if clips < 2:
        return None
    square = margin_of_mean(values.mean(0)) ** 2
    if seeds > 1:
        rest = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
        noise = np.square(rest).sum() / ((seeds - 1) * (clips - 1)) / clips
        between = max(0.0, values.mean(1).var(ddof=1) - noise)
        square += student(seeds - 1) ** 2 * between / seeds
    margin = max(math.sqrt(square), 3 / clips if share else 0.0)
    return Estimate(float(f"{values.mean():.5g}"), float(f"{margin:.5g}"), clips)


def estimate(trials: ArrayLike) -> Estimate:
    """From one value for each independent trial. A NaN is a trial that had nothing to measure."""
    if (found := over_seeds_and_clips(np.asarray(trials, float).reshape(1, -1))) is None:
        raise MiraError("An interval needs at least two trials with a result.")
    return found


def pseudo_values(
    statistic: Callable[[np.ndarray], float], clips: int, groups: int = 16
) -> np.ndarray:
    """Stand-ins [groups] for the clips' scores, where only a set of clips has a score.

    `statistic`, such as a Fréchet distance or ARR, takes the numbers of some clips. The stand-ins
    have its value as their mean and the jackknife's variance. They pair up as scores do.
    """
    without = np.array([statistic(some) for some in leaving_out(clips, groups)])
    return statistic(np.arange(clips)) + (len(without) - 1) * (without.mean() - without)
