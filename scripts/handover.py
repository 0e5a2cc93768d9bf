"""Carry a recording that is half done to another machine, as small files that git can hold.

`pack` and commit here, and `unpack` there, with the same code, Python and torch.

Only finished scores and their samples travel. The models behind them stay where they were trained.
Another processor may play other matches from the same numbers. So a seed travels with all its arms
or not at all, and they are still compared on the same clips. The controls belong to the first.
"""

import gzip
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import torch
import tyro

from miralib.arena import FPS
from miralib.data.video import encode_h264, read_video
from miralib.errors import MiraError
from miralib.experiments.cache import DONE, FILM, ExperimentCache
from miralib.experiments.definition import Experiment
from miralib.experiments.paper import define, unrecorded
from miralib.experiments.plan import Job, jobs
from miralib.experiments.results import recorded_path
from miralib.experiments.scores import SAMPLE
from miralib.files import atomic
from miralib.game import ARENA, GameName
from miralib.loading import load
from miralib.store import read_json, write_json, write_tensors

HANDED_OVER = "handed_over"  # marks a cache entry that came from another machine
SCORES, VIDEO = ".gz", ".mp4"  # the suffixes of a job's files. The first is its entry's JSON.


def pack(experiments: Iterable[Experiment], cache: ExperimentCache, folder: Path) -> int:
    """Make `folder` hold the finished seeds of these experiments and no others. Counts jobs."""
    wanted = set()
    for _, seed, group in _seeds(experiments, cache):
        wanted |= {job.hash for job in group}
        if _packed(group, folder) or any(cache.spent(job.hash) is None for job in group):
            continue
        for job in group:
            path = folder / f"{job.hash}{SCORES}"
            if seed == 0 and (video := cache.sample(job)) is not None:
                with atomic(path.with_suffix(VIDEO)) as partial:
                    encode_h264(partial, video, FPS, "yuv444p", {"crf": "16"})
            with atomic(path) as partial:
                partial.write_bytes(gzip.compress((cache.entry(job) / DONE).read_bytes(), mtime=0))
    for path in [*folder.glob(f"*{SCORES}"), *folder.glob(f"*{VIDEO}")]:
        if path.stem not in wanted:
            path.unlink()
    return len(list(folder.glob(f"*{SCORES}")))


def unpack(experiments: Iterable[Experiment], cache: ExperimentCache, folder: Path) -> int:
    """Give the cache those seeds in `folder` that it lacks. Counts jobs."""
    count = 0
    for name, seed, group in _seeds(experiments, cache):
        lacking = [job for job in group if cache.spent(job.hash) is None]
        if not lacking or not _packed(group, folder):
            continue
        if not all(
            job in lacking or HANDED_OVER in read_json(cache.entry(job) / DONE) for job in group
        ):
            raise MiraError(
                f"Part of seed {seed} of {name} was scored here, perhaps on other matches than "
                "the rest. Unpack with an empty MIRALIB_HOME."
            )
        for job in lacking:
            path = folder / f"{job.hash}{SCORES}"
            if (sample := path.with_suffix(VIDEO)).exists():
                video = torch.from_numpy(read_video(sample))
                write_tensors(cache.entry(job) / FILM, {SAMPLE: video})
            entry = json.loads(gzip.decompress(path.read_bytes()))
            write_json(cache.entry(job) / DONE, entry | {HANDED_OVER: True})
        count += len({job.hash for job in lacking})
    return count


def _packed(group: list[Job], folder: Path) -> bool:
    return all((folder / f"{job.hash}{SCORES}").exists() for job in group)


def _seeds(
    experiments: Iterable[Experiment], cache: ExperimentCache
) -> Iterator[tuple[str, int, list[Job]]]:
    """Each seed of a recorded result, with the experiment's name and the jobs of all its arms."""
    for experiment in experiments:
        planned = [job for seeds in jobs(experiment, cache.model, 0).values() for job in seeds]
        for seed in sorted({job.seed for job in planned}):
            yield experiment.name, seed, [job for job in planned if job.seed == seed]


def main(
    action: Literal["pack", "unpack"],
    /,
    scale: Literal["cpu", "gpu"] = "cpu",
    device: str = "auto",
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    game: GameName = ARENA,
) -> None:
    """Move the finished seeds of all that is not recorded yet. The options are the recording's."""
    folder = recorded_path("unfinished", scale, game).with_suffix("")
    experiments = [define(name, scale, game) for name in unrecorded(scale, game)]
    move = pack if action == "pack" else unpack
    count = move(experiments, ExperimentCache(load(None, device, precision, game=game)), folder)
    print(f"{count} jobs are {action}ed. Their folder is {folder}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except MiraError as error:
        sys.exit(str(error))
