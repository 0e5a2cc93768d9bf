"""Commands that list and run experiments."""

import json as json_module
from contextlib import closing
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from miralib.errors import MiraError


def experiments(json: bool = False, scale: Literal["smoke", "cpu", "gpu"] = "cpu") -> None:
    """List the paper's experiments, each with its verdict, and whether that is stale.

    Args:
        json: Print JSON, not a table.
        scale: Whose results to list.
    """
    from miralib.experiments.paper import statuses
    from miralib.experiments.report import listing

    found = statuses(scale)
    print(json_module.dumps(found, indent=1) if json else listing(found))


def experiment(
    name: Positional[str],
    scale: Literal["smoke", "cpu", "gpu"] = "cpu",
    seed: int = 0,
    model: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    record: bool = False,
    workers: int | None = None,
    slurm: str | None = None,
    rerun: bool = False,
) -> None:
    """Run experiments. Finished arms are kept, so run it again to resume.

    Args:
        name: As `miralib experiments` lists it. Several go between commas, and "all" is all.
        scale: The size of the data, the models and the budgets.
        seed: Of the sampling noise, and the first of a trained arm's three.
        model: A model's folder, for the arms that are not trained. The default is the shipped one.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto is bf16 where the hardware has it.
        record: For the book's authors: replace its recorded results. With "all", only those that
            are missing or stale.
        workers: Spread the arms over this many processes, which take the GPUs in turn.
        slurm: A Slurm partition, in which each worker is a job.
        rerun: Train and score every arm again, whatever the cache holds.
    """
    from miralib.experiments import report, results, runner
    from miralib.experiments.cache import ExperimentCache
    from miralib.experiments.paper import NAMES, define, unrecorded
    from miralib.experiments.plan import every
    from miralib.experiments.workers import run_in_workers
    from miralib.loading import load

    if record and (model or seed):
        raise MiraError("A recorded result is of the shipped model, with seed 0.")
    names = [part.strip() for part in name.split(",")]
    if name == "all":
        names = unrecorded(scale) if record else list(NAMES)
    defined = [define(each, scale) for each in names]
    if record:
        runner.check_recordable(defined)
    if not defined:
        print("Every recorded result is up to date.")
        return
    if workers is None and not slurm:
        given = load(model, device, precision)
        for each in defined if rerun else ():  # all at first, since experiments share arms
            ExperimentCache(given).forget(every(runner.prepare(each, given, seed)))
        made = (runner.run(each, given, seed) for each in defined)
    else:
        count = 1 if workers is None else workers
        made = run_in_workers(defined, count, model, seed, device, precision, slurm, rerun)
    with closing(made):
        for result in made:
            path = results.own_path(result)
            if record:
                path = results.recorded_path(runner.publish(result).name, scale)
            print(f"{report.markdown(result)}\n\nThe result is in {path}\n", flush=True)
