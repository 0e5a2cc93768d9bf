"""Spread experiments over several processes, GPUs or Slurm nodes, through submitit.

All workers are alike. Each takes the first job that nobody else is at, and they meet only in the
cache, so they must all see the same `$MIRALIB_HOME`.
"""

import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import psutil
import torch
from tqdm.auto import tqdm

from miralib.data.checks import MAX_PROCESSES, whole
from miralib.data.workers import exit_with
from miralib.device import choose
from miralib.errors import MiraError
from miralib.experiments import runner
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.definition import Experiment
from miralib.experiments.plan import Job, every
from miralib.experiments.progress import News, Progress
from miralib.experiments.results import Result, own_path, read
from miralib.files import atomic, home
from miralib.locks import Busy, locked
from miralib.model import Model
from miralib.patches import Parcel

Key = TypeVar("Key")
POLL_SECONDS = 1
LOCAL_MINUTES = 60 * 24 * 365  # submitit's local executor insists on a time limit
SLURM_MINUTES = 60 * 4  # after which a worker is queued again, up to REQUEUES times
REQUEUES = 20


@dataclass(frozen=True)
class Worker:
    """What submitit runs."""

    order: Parcel[tuple[Sequence[Experiment], Model | Path | None]]  # and the given model
    seed: int  # as in `run`
    device: str  # its own
    precision: str  # as in `load`
    threads: int | None  # of torch, or None for as many as it likes
    environment: Mapping[str, str]  # variables to set
    team: int  # how many workers there are
    folder: Path  # for its news, and a note of where each result is
    caller: int | None  # the process that it must not outlive, if that is on the same machine
    rerun: bool  # the first worker to start empties the cache of their jobs

    def __call__(self, number: int) -> str | None:
        """Work until every experiment has its result. Returns what was wrong, if anything."""
        if self.caller:
            exit_with(self.caller)  # submitit's jobs ignore SIGTERM
        os.environ.update(self.environment)
        if self.threads:
            torch.set_num_threads(self.threads)
        try:
            self._work(self.folder / f"news-{number}")
        except MiraError as error:
            return str(error)
        return None

    def checkpoint(self, number: int) -> Any:
        """What submitit queues again when Slurm takes the node away."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, number)

    def _work(self, news_file: Path) -> None:
        experiments, weights = self.order.open()
        model = runner.given_model(weights, experiments[0].game, self.device, self.precision)
        cache = ExperimentCache(model, wait=False)
        plans = {n: runner.prepare(each, model, self.seed) for n, each in enumerate(experiments)}

        name = ""  # of the experiment in hand

        def tell(news: News) -> None:
            _write(news_file, f"{name}: {news}")

        everything = [job for plan in plans.values() for job in every(plan)]
        with locked(self.folder / "rerun.lock"):
            if self.rerun and not (self.folder / "emptied").exists():
                cache.forget(everything)
                (self.folder / "emptied").touch()
        progress = Progress(everything, cache, tell, self.team)

        def score(index: int, arm: str, job: Job) -> None:
            nonlocal name
            name = experiments[index].name
            progress.scores(arm, job)

        waiting = partial(_write, news_file, "waiting for the others")
        for index in completed(plans, cache, score, waiting):
            result = runner.finish(experiments[index], plans[index], cache)
            _write(self.folder / f"result-{index}", str(own_path(result)))


def completed(
    plans: Mapping[Key, Mapping[str, list[Job]]],
    cache: ExperimentCache,
    score: Callable[[Key, str, Job], object],
    waiting: Callable[[], object] = lambda: None,
) -> Iterator[Key]:
    """Always do the first job that no other process is at, and yield each plan that is complete.

    `score` does a plan's job of an arm, or raises `Busy`. `waiting` is called while all are taken.
    """

    def made(key: Key, arm: str, job: Job) -> bool:
        try:
            score(key, arm, job)
        except Busy:
            return False
        return True

    unfinished = dict(plans)
    while unfinished:
        for key, plan in unfinished.items():
            owed = [(a, j) for a in plan for j in plan[a] if cache.spent(j.hash) is None]
            if not owed:
                yield key
                del unfinished[key]
                break
            if any(made(key, arm, job) for arm, job in owed):
                break
        else:
            waiting()
            time.sleep(POLL_SECONDS)


def _write(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def run_in_workers(
    experiments: Sequence[Experiment],
    workers: int,
    weights: Model | str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    partition: str | None = None,
    rerun: bool = False,
) -> Generator[Result, None, None]:
    """Yield each experiment's result as it is finished. Leaving the loop cancels the workers.

    They run on this machine, where they take its GPUs in turn or share its cores. With a Slurm
    `partition`, each is a job with one GPU, or with none if `device` is "cpu". `weights` is the
    given model or its folder, so the experiments are of one game. What a cell has defined or
    patched travels to them.
    """
    if os.name == "nt":
        raise MiraError("submitit does not run on Windows. Start a run in each of two terminals.")
    import submitit
    from submitit.core.utils import FailedJobError

    workers, seed = whole("workers", workers, 1, MAX_PROCESSES), whole("seed", seed, 0)
    given = Path(weights).expanduser().absolute() if isinstance(weights, str | Path) else weights
    if not experiments:
        return
    model = (
        given if isinstance(given, Model) else runner.given_model(given, experiments[0].game, "cpu")
    )
    for experiment in experiments:
        runner.prepare(experiment, model, seed)
    order = Parcel((experiments, given), runner.run)
    (root := home().absolute() / "experiments" / "workers").mkdir(parents=True, exist_ok=True)
    folder, threads = Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M-"), dir=root)), None
    environment = {"MIRALIB_HOME": str(home().absolute())}
    executor: submitit.Executor
    if partition:
        try:
            executor = submitit.SlurmExecutor(folder, REQUEUES)
        except RuntimeError as error:
            raise MiraError(f"Slurm is not at hand: {error}") from error
        gpus = {} if device == "cpu" else {"gpus_per_node": 1}
        executor.update_parameters(partition=partition, time=SLURM_MINUTES, cpus_per_task=8, **gpus)
        devices = ["cpu" if device == "cpu" else "cuda"] * workers
    else:
        executor, devices = submitit.LocalExecutor(folder), _devices(device, workers)
        threads = max(1, (psutil.cpu_count(logical=False) or 1) // workers)
        executor.update_parameters(timeout_min=LOCAL_MINUTES)
        # It hides the GPUs. Their numbers mean here what they meant to the caller.
        every = ",".join(map(str, range(torch.cuda.device_count())))
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", every)

    with ExitStack() as stack:
        running, lines = [], []
        for number, where in enumerate(devices):
            worker = Worker(
                order=order,
                seed=seed,
                device=where,
                precision=precision,
                threads=threads,
                environment=environment,
                team=workers,
                folder=folder,
                caller=None if partition else os.getpid(),
                rerun=rerun,
            )
            try:
                running.append(executor.submit(worker, number))
            except FailedJobError as error:
                raise MiraError(f"Slurm refused the job: {error}") from error
            stack.callback(running[-1].cancel, check=False)
            lines.append(stack.enter_context(tqdm(desc="starting", bar_format="{desc}")))
        owed = list(range(len(experiments)))
        while owed:
            time.sleep(POLL_SECONDS)
            for number, (job, line) in enumerate(zip(running, lines, strict=True)):
                if (news := folder / f"news-{number}").exists():
                    if (text := news.read_text(encoding="utf-8")) != line.desc:
                        line.set_description_str(text)
                if job.done():
                    _check(job)
            for index in [i for i in owed if (folder / f"result-{i}").exists()]:
                owed.remove(index)
                yield read(Path((folder / f"result-{index}").read_text(encoding="utf-8")))


def _devices(device: str, workers: int) -> list[str]:
    where = choose(device)
    if where.type == "cuda" and ":" not in device:
        return [f"cuda:{number % torch.cuda.device_count()}" for number in range(workers)]
    return [str(where)] * workers


def _check(job: Any) -> None:
    from submitit.core.utils import UncompletedJobError

    try:
        fault = job.result()
    except UncompletedJobError as error:
        raise MiraError(f"A worker failed. Its log is {job.paths.stderr}\n{error}") from error
    if fault:
        raise MiraError(fault)
