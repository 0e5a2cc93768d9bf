"""The Fréchet distance between two sets of feature vectors, and its floor.

Two samples of the very same play are some way apart, and more so the smaller they are. So a
distance means something only beside others that have the same sample count.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from miralib.errors import MiraError


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """Between the Gaussians fitted to the vectors `a` [..., D] and `b` [..., D].

    With roots R of the covariances, R'R = cov, the trace of sqrt(cov_a cov_b) is the sum of the
    singular values of R_a R_b'. No matrix's square root is taken, so the result is real and
    finite with fewer samples than dimensions too.
    """
    (mean_a, root_a), (mean_b, root_b) = _gaussian(a), _gaussian(b)
    if len(mean_a) != len(mean_b):
        raise MiraError(f"Features of {len(mean_a)} and of {len(mean_b)} values do not compare.")
    shared = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    trace = np.square(root_a).sum() + np.square(root_b).sum() - 2 * shared
    return float(np.square(mean_a - mean_b).sum() + max(trace, 0))


def _gaussian(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean [D], and a root [min(N, D), D] of the covariance."""
    x = np.asarray(samples, np.float64)
    if x.ndim < 2 or not x.size or x.size < 2 * x.shape[-1] or not np.isfinite(x).all():
        raise MiraError("A Fréchet distance needs two or more finite feature vectors a side.")
    x = x.reshape(-1, x.shape[-1])
    root = (x - x.mean(0)) / (len(x) - 1) ** 0.5
    return x.mean(0), np.asarray(np.linalg.qr(root, "r")) if len(x) > x.shape[1] else root


def unpaired(made: np.ndarray, reals: Sequence[np.ndarray]) -> float:
    """The mean distance from `made` [..., D] to each set of `reals`, which are of its size."""
    if not len(reals) or any(real.shape != made.shape for real in reals):
        raise MiraError("Distances compare only at equal sample counts: give sets of one shape.")
    return float(np.mean([frechet(made, real) for real in reals]))


def floor(reals: Sequence[np.ndarray]) -> float:
    """The mean distance between two of the sets `reals`, which differ by chance alone."""
    if len(reals) < 2:
        raise MiraError("A floor needs two or more sets of real samples.")
    return float(np.mean([unpaired(a, [b]) for a, b in combinations(reals, 2)]))


def ratio(above: float, below: float, floor: float = 0.0) -> float:
    """Of two distances, each less the `floor`. NaN where the second does not exceed that."""
    return (above - floor) / (below - floor) if below > floor + 1e-9 else np.nan
