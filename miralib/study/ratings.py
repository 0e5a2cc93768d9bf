"""From votes to win rates and Bayesian Elo, each with a 95% interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from miralib.errors import MiraError
from miralib.metrics.intervals import student, wilson
from miralib.study.votes import Vote

POINTS = 400 / math.log(10)  # Elo for one unit of log odds: 400 points are odds of ten to one
PRIOR = 400.0  # the deviation of a rating before any vote, in points
SCORE = {"left": 1.0, "neutral": 0.5, "right": 0.0}  # of the left arm


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


class WinRate(NamedTuple):
    wins: int
    neutral: int
    losses: int
    rate: Interval  # wins / (wins + losses), or NaN with neither
    score: Interval  # a neutral vote is half a win


def win_rates(votes: Sequence[Vote], criterion: str) -> dict[tuple[str, str], WinRate]:
    """How the first arm of each pair did against the second. Both orders are there."""
    left, found = _scores(votes, criterion), {}
    pairs = {pair for v in votes for pair in ((v.left, v.right), (v.right, v.left))}
    for a, b in sorted(pairs):
        among = [n for n, vote in enumerate(votes) if {vote.left, vote.right} == {a, b}]
        won = np.array([left[n] if votes[n].left == a else 1 - left[n] for n in among])
        decided = [votes[n] for n in among if left[n] != 0.5]
        wins, neutral, losses = (int((won == score).sum()) for score in SCORE.values())
        shares = _share(won[won != 0.5], decided), _share(won, [votes[n] for n in among])
        found[a, b] = WinRate(wins, neutral, losses, *shares)
    return found


def elo(votes: Sequence[Vote], criterion: str, anchor: str | None = None) -> dict[str, Interval]:
    """Each arm's rating, best first: above the arm `anchor`, or else above the mean of all.

    An arm that is d points ahead scores 1 / (1 + 10 ** (-d / 400)) on average. The ratings are
    the most probable ones, and the posterior around them is taken to be normal.
    """
    won = _scores(votes, criterion)
    arms = sorted({arm for vote in votes for arm in (vote.left, vote.right)})
    if anchor is not None and anchor not in arms:
        raise MiraError(f"No vote is on {anchor!r}. The arms are: {', '.join(arms)}.")
    sides = np.array([[(v.left == arm) - (v.right == arm) for arm in arms] for v in votes], float)
    prior = np.eye(len(arms)) * (POINTS / PRIOR) ** 2

    def slope(strengths: np.ndarray) -> np.ndarray:  # of minus the log posterior
        return sides.T @ (special.expit(sides @ strengths) - won) + prior @ strengths

    def curvature(strengths: np.ndarray) -> np.ndarray:
        chance = special.expit(sides @ strengths)
        return sides.T * (chance * (1 - chance)) @ sides + prior

    best = optimize.root(slope, np.zeros(len(arms)), jac=curvature).x
    covariance = np.linalg.inv(curvature(best))
    pulls = (won - special.expit(sides @ best))[:, None] * sides @ covariance  # [votes, arms]
    zero = np.full(len(arms), 1 / len(arms)) if anchor is None else np.array(arms) == anchor
    ratings = {}
    for arm, weights in zip(arms, np.eye(len(arms)) - zero, strict=True):
        variance, freedom = _widened(weights @ covariance @ weights, pulls @ weights, votes)
        value = POINTS * float(weights @ best)
        margin = POINTS * student(freedom) * math.sqrt(variance)
        ratings[arm] = Interval(value, value - margin, value + margin)
    return dict(sorted(ratings.items(), key=lambda item: -item[1].value))


def _scores(votes: Sequence[Vote], criterion: str) -> np.ndarray:
    if not votes:
        raise MiraError("There are no votes yet.")
    if len({vote.simulated for vote in votes}) > 1:
        raise MiraError("Simulated votes and people's votes cannot be counted together.")
    if len({vote.study for vote in votes}) > 1:
        raise MiraError("The votes of different studies cannot be counted together.")
    if any(criterion not in vote.choices for vote in votes):
        raise MiraError(f"Unknown criterion {criterion!r}. Choose from {list(votes[0].choices)}.")
    return np.array([SCORE[vote.choices[criterion]] for vote in votes])


def _share(won: np.ndarray, votes: Sequence[Vote]) -> Interval:
    """Wilson's interval, for as many independent votes as these are worth."""
    if not len(won):
        return Interval(math.nan, 0.0, 1.0)
    share, count = float(won.mean()), len(won)
    of_one = share * (1 - share)  # the variance of one vote
    variance, freedom = _widened(of_one / count, (won - share) / count, votes)
    # Where all agree, nothing shows how far votes move together: count each scene once.
    worth = of_one / variance if of_one else len({vote.scene for vote in votes})
    return Interval(share, *wilson(share, worth, freedom))


def _widened(variance: float, pulls: np.ndarray, votes: Sequence[Vote]) -> tuple[float, float]:
    """The variance of an estimate, and its degrees of freedom.

    `variance` is what independent votes would give, and `pulls` [N] is how far each one moves the
    estimate. But votes on one scene, or by one rater, pull together. What they add is known only
    as well as the number of scenes or raters allows, which Satterthwaite's rule accounts for.
    """
    total, doubt = variance, 0.0
    for labels in ([vote.scene for vote in votes], [vote.rater for vote in votes]):
        sums = np.bincount(np.unique(labels, return_inverse=True)[1], pulls)
        if len(sums) > 1:
            excess = max(0.0, len(sums) * sums.var(ddof=1) - variance)
            total, doubt = total + excess, doubt + excess**2 / (len(sums) - 1)
    return total, total**2 / doubt if doubt else math.inf
