"""Record experiments on a machine that has no git, network or PyAV, such as a node with a bundle.

There, start `work` once for each core. The processes share `$MIRALIB_HOME`, and write each result
into a folder as soon as it is whole. Here, at the same commit, `collect` makes those the book's.
"""

import sys
import time
import traceback
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from PIL import Image, ImageSequence

from miralib.errors import MiraError
from miralib.experiments import report, results, runner, staleness
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import define
from miralib.experiments.plan import Job, outline
from miralib.experiments.workers import completed
from miralib.files import atomic
from miralib.game import ARENA, GameName
from miralib.loading import load
from miralib.locks import locked
from miralib.training.loop import Monitor

# A sample travels in the one video format that Pillow writes. No score is read from it.
AVIF = {"quality": 78, "subsampling": "4:4:4", "speed": 7, "max_threads": 1}


def work(
    names: list[str],
    /,
    out: Path,
    commit: str,
    game: GameName = ARENA,
    scale: Literal["smoke", "cpu", "gpu"] = "cpu",
    seed: int = 0,
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    models: tuple[str, ...] = (),
) -> None:
    """Train and score experiments, beside any other process that is doing the same.

    Args:
        names: The experiments. The first is finished first.
        out: The folder to bring back.
        commit: The hash of the commit that this code is.
        game: As for `miralib experiment`, like the next four.
        models: Of these experiments, also save the first seed of each arm.
    """
    cache = ExperimentCache(load(None, device, precision, game=game), False, Monitor(bar=False))
    experiments = {name: define(name, scale, game) for name in names}
    plans = {name: runner.prepare(each, cache.model, seed) for name, each in experiments.items()}

    failed = set()

    def score(name: str, arm: str, job: Job) -> None:
        began = time.monotonic()
        try:
            cache.scores(job)
        except (MiraError, RuntimeError):  # such as a run that diverges, or lacks memory
            traceback.print_exc()
            failed.add(name)
            plans[name].clear()  # so that the other experiments go on
        print(f"{name}, {arm}, seed {job.seed}: {time.monotonic() - began:.0f} s", flush=True)

    for name in (name for name in completed(plans, cache, score) if name not in failed):
        folder, planned = out / name, plans[name]
        with locked(cache.root / f"{name}.lock"):
            if (folder / "result.json").exists():
                continue
            for number, video in enumerate(runner.samples(planned, cache)):
                _write_sample(folder / f"sample-{number:03}.avif", video)
            for arm in experiments[name].arms if name in models else ():
                cache.subject(planned[arm][0]).save(folder / arm)
            result = runner.judged(experiments[name], planned, cache, commit, lambda news: None)
            result.save(folder / "result.json")
            print(report.headline(result), flush=True)
    if failed:
        raise MiraError(f"These failed, as shown above: {', '.join(sorted(failed))}.")


def collect(folder: Path, /) -> None:
    """Record the results that `work` has finished, with their rehearsals and their videos.

    Args:
        folder: Its `--out`.
    """
    if not (paths := sorted(folder.glob("*/result.json"))):
        raise MiraError(f"{folder} holds no finished result.")
    for path in paths:
        result = results.read(path)
        experiment = define(result.name, result.scale, result.game)
        runner.check_recordable([experiment])
        runner.check_checked_out(result.commit)
        model = load(device="cpu", game=result.game)
        planned = outline(experiment, model, 0)
        if result.settings != staleness.settings(experiment, planned, model):
            raise MiraError(f"{path} has other settings or seeds than {result.name} has here.")
        videos = [_read_sample(x) for x in sorted(path.parent.glob("sample-*.avif"))]
        print(report.headline(runner.publish(runner.keep(result, experiment, model, videos))))


def _write_sample(path: Path, video: np.ndarray) -> None:
    """Uint8 [T, H, W, 3]."""
    first, *rest = map(Image.fromarray, video)
    with atomic(path) as partial:
        first.save(partial, "AVIF", save_all=True, append_images=rest, **AVIF)


def _read_sample(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.stack([np.asarray(x.convert("RGB")) for x in ImageSequence.Iterator(image)])


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"work": work, "collect": collect})
    except MiraError as error:
        sys.exit(str(error))
