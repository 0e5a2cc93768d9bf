"""Print the tables of docs/instruments.md: how the spotter and its scores do on known pictures."""

import sys
from typing import Any

import numpy as np
import tyro

import miralib
from miralib.book.spotted import percent
from miralib.errors import MiraError
from miralib.markdown import table_row
from miralib.metrics.clips import TEST_SEED, reconstruct
from miralib.metrics.counterfactuals import score_hits, score_steering
from miralib.metrics.counterfactuals_cases import hit_cases, steering_cases
from miralib.metrics.damage import blurred, noisy
from miralib.metrics.spotter_check import check, moments, without_ball

SHARES = ("ball_there", "ball_anywhere", "ball_invented", "cars_there", "views_agree")
ERRORS = ("yaw_error", "car_error", "ball_error")


def row(*cells: Any) -> None:
    print(table_row(cells), flush=True)


def main(matches: int = 16, cases: int = 12, seed: int = TEST_SEED) -> None:
    """Try the spotter on four moments from each of `matches`, and on `cases` counterfactuals."""
    truth, model = moments(matches, 4, seed), miralib.load(device="cpu")
    real, pairs = truth.frames, np.stack([truth.before, truth.frames], 3)
    versions = {
        "real": real,
        "reconstructed": np.stack([reconstruct(model, np.concatenate(x))[:, 1] for x in pairs]),
        "blur of 1 pixel": blurred(real, 2),
        "blur of 2 pixels": blurred(real, 8),
        "noise of 16 levels": noisy(real, 16),
        "ball painted out": without_ball(truth),
        "another match": np.roll(real, 1, 0),
        "views of four matches": np.stack([np.roll(real[:, :, p], p, 0) for p in range(4)], 2),
    }
    row("frames", *SHARES, *ERRORS)
    for name, frames in versions.items():
        found = check(truth, frames.reshape(real.shape))
        shares = (x and f"{percent(x)} of {x['count']}" for x in map(found.get, SHARES))
        row(name, *shares, *(x and f"{x['median']}, {x['p90']}" for x in map(found.get, ERRORS)))
    for find, score in ((steering_cases, score_steering), (hit_cases, score_hits)):
        some = find(cases, seed)
        for arm, found in score(some, np.stack([case.endings for case in some])).items():
            if arm not in ("model", "ratio"):
                row(find.__name__, arm, percent(found["right"]))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except MiraError as error:
        sys.exit(str(error))
