"""The 95% intervals that every instrument, experiment and study reports."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def student(freedom: float = math.inf) -> float:
    """The standard errors in half of a 95% interval, at so many degrees of freedom."""
    return float(stats.t.ppf(0.975, freedom))


def margin_of_mean(values: np.ndarray) -> float:
    """The half-width of the interval for the mean of two or more independent `values` [N]."""
    return student(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))


def wilson(mean: float, trials: float, freedom: float = math.inf) -> tuple[float, float]:
    """Wilson's interval for a share. `trials` is how many independent ones the data is worth."""
    pull = student(freedom) ** 2 / trials
    middle = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return max(0.0, middle - half), min(1.0, middle + half)


def leaving_out(count: int, groups: int) -> list[np.ndarray]:
    """The jackknife's samples: the numbers up to `count`, without each of the groups in turn.

    A bootstrap would repeat samples, which by itself raises a Fréchet distance.
    """
    numbers, groups = np.arange(count), min(groups, count)
    return [numbers[numbers % groups != group] for group in range(groups)]


def summary(values: ArrayLike) -> dict[str, float] | None:
    """The mean over matches and the half-width of its interval, or None with too few."""
    known = np.asarray(values, float)[~np.isnan(values)]
    if len(known) < 2:
        return None
    mean, margin = float(known.mean()), margin_of_mean(known)
    return {"mean": round(mean, 4), "margin": round(margin, 4), "n": len(known)}


def jackknife(
    statistics: Callable[[np.ndarray], Mapping[str, float]], matches: int, groups: int = 8
) -> dict[str, dict[str, float] | None]:
    """As `summary`, for figures that are no means. `statistics` takes the numbers of some matches.

    A figure that is NaN gives None, and one that is NaN without some group has no margin.
    """
    parts = [statistics(some) for some in leaving_out(matches, groups)]
    found: dict[str, dict[str, float] | None] = {}
    for name, value in statistics(np.arange(matches)).items():
        score = {"mean": round(value, 4), "n": matches}
        interval = summary([(len(parts) - 1) * part[name] for part in parts])
        if interval and interval["n"] == len(parts):
            score["margin"] = interval["margin"]
        found[name] = None if np.isnan(value) else score
    return found


def share(trials: np.ndarray, few: bool = False) -> dict[str, float] | None:
    """How many of `trials` [matches, ...] are 1 and not 0. NaN is no trial, and none gives None.

    `low` and `high` are Wilson's 95% interval, and `margin` is its longer side. Trials of one match
    are alike, so they count for as many as the variance between matches allows. With `few`,
    it allows for that variance being only an estimate, which matters below about ten matches.
    """
    rows = np.asarray(trials, float).reshape(len(trials), -1)
    tried, passed = (~np.isnan(rows)).sum(1), np.nansum(rows, 1)
    if not (count := int(tried.sum())):
        return None
    mean, matches = passed.sum() / count, int((tried > 0).sum())
    variance = np.square(passed - mean * tried).sum() / count**2
    if few and matches > 1:
        variance *= matches / (matches - 1) * (student(matches - 1) / student()) ** 2
    worth = min(count, mean * (1 - mean) / variance) if variance > 1e-12 else matches
    low, high = wilson(mean, worth)
    if few:  # or one failed trial would give a narrower interval than none does
        low, high = min(low, wilson(1, matches)[0]), max(high, wilson(0, matches)[1])
    found = {"mean": mean, "margin": max(mean - low, high - mean), "low": low, "high": high}
    rounded = {name: round(float(value), 4) for name, value in found.items()}
    return rounded | {"n": matches, "count": count}
