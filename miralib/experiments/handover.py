"""Carry a recording that is half done to another machine, as small files that git can hold.

Only finished scores and their samples travel. The models behind them stay where they were trained.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from miralib.arena import FPS
from miralib.data.video import encode_h264, read_video
from miralib.device import describe
from miralib.experiments.cache import DONE, FILM, Cache
from miralib.experiments.definition import SAMPLE, Experiment
from miralib.experiments.plan import Job, jobs
from miralib.experiments.runner import _commit
from miralib.files import atomic
from miralib.store import read_json, write_json, write_tensors


def pack(experiments: Iterable[Experiment], cache: Cache, folder: Path) -> int:
    """Make `folder` hold the finished jobs of these experiments and no others. Counts them."""
    machine = describe(cache.device, cache.model.runtime.precision) | {"commit": _commit()}
    made_on = ", ".join(f"{name} {value}" for name, value in machine.items())
    wanted = set()
    for job, shown in _jobs(experiments, cache):
        wanted.add(job.hash)
        path = folder / f"{job.hash}.json"
        if path.exists() or cache.spent(job.hash) is None:
            continue
        if shown and (video := cache.sample(job)) is not None:
            with atomic(path.with_suffix(".mp4")) as partial:
                encode_h264(partial, video, FPS, "yuv444p", {"crf": "16"})
        write_json(path, {"made_on": made_on} | read_json(cache.entry(job) / DONE))
    for path in [*folder.glob("*.json"), *folder.glob("*.mp4")]:
        if path.stem not in wanted:
            path.unlink()
    return len(list(folder.glob("*.json")))


def unpack(experiments: Iterable[Experiment], cache: Cache, folder: Path) -> int:
    """Give the cache those jobs in `folder` that it lacks. Counts them."""
    count = 0
    for job, _ in _jobs(experiments, cache):
        path = folder / f"{job.hash}.json"
        if not path.exists() or cache.spent(job.hash) is not None:
            continue
        if (sample := path.with_suffix(".mp4")).exists():
            write_tensors(cache.entry(job) / FILM, {SAMPLE: torch.from_numpy(read_video(sample))})
        write_json(cache.entry(job) / DONE, read_json(path))
        count += 1
    return count


def _jobs(experiments: Iterable[Experiment], cache: Cache) -> Iterator[tuple[Job, bool]]:
    """Those of a recorded result, each with whether the result shows its sample."""
    for experiment in experiments:
        for seeds in jobs(experiment, cache.model, 0).values():
            yield from ((job, job is seeds[0]) for job in seeds)
