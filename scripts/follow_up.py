"""Test the main claim of `latent-vs-pixels` again, with enough seeds and matches for a verdict.

The arms, the claim and its threshold are the recorded experiment's. The seeds and the matches are
new. Start this once for each core: the processes share the work through `$MIRALIB_HOME`.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import tyro

from miralib.errors import MiraError
from miralib.experiments import report, runner
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.definition import Experiment
from miralib.experiments.paper import define
from miralib.experiments.workers import completed
from miralib.game import TABLE
from miralib.loading import load
from miralib.training.loop import Monitor

FIRST_SEED, SEEDS = 3, 6
FIRST_CLIP, CLIPS = 610_000, 1000


def follow_up(scale: str) -> Experiment:
    recorded = define("latent-vs-pixels", scale, TABLE).only(["latent", "jit"])
    clips = recorded.clips if scale == "smoke" else CLIPS
    return replace(recorded, name="follow-up", seeds=SEEDS, clips=clips, first_clip=FIRST_CLIP)


def main(
    out: Path,
    /,
    scale: Literal["smoke", "cpu"] = "cpu",
    commit: str | None = None,
    device: str = "auto",
) -> None:
    """Train and score both arms, and print the verdict.

    Args:
        out: A JSON file for the result, with each seed's and each clip's scores.
        scale: `smoke` proves the path.
        commit: The hash of the commit that this code is, for the result to record.
        device: auto, cpu, cuda or cuda:N.
    """
    cache = ExperimentCache(load(None, device, game=TABLE), False, Monitor(bar=False))
    experiment = follow_up(scale)
    planned = runner.prepare(experiment, cache.model, FIRST_SEED)
    for _ in completed({out: planned}, cache, lambda _, arm, job: cache.scores(job)):
        result = runner.judged(experiment, planned, cache, commit, lambda news: None)
        result.save(out)
        print(report.markdown(result))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except MiraError as error:
        sys.exit(str(error))
