"""How far a run has come, and how long the rest will take at the pace seen so far."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from miralib.experiments.cache import ExperimentCache, Scored
from miralib.experiments.plan import Job
from miralib.training.loop import History

CODEC, WORLD, SCORING = "codec", "world model", "scoring"


class News(NamedTuple):
    """What a run tells whoever watches it: before each job, and about every second of training."""

    arm: str
    seed: int
    task: str  # the name of the stage that is training, or "scoring"
    step: int  # updates that the stage has made
    steps: int  # of this many, or 0 outside training
    loss: float | None  # the mean of the last steps
    left: str  # in words

    def __str__(self) -> str:
        steps = f" {self.step}/{self.steps}" if self.steps else ""
        return f"{self.arm}, seed {self.seed}: {self.task}{steps}. {self.left}"


Watch = Callable[[News], None]


class Task(NamedTuple):
    kind: str
    size: int  # tasks of one kind take time in proportion to this


def tasks(job: Job) -> dict[str, Task]:
    """The cache entries behind a job, in the order in which they are made."""
    found = []
    if recipe := job.recipe:
        codec = () if job.arm.codec == "given" else recipe.codec_stages.values()
        found.append(Task(CODEC, sum(stage.fit.steps for stage in codec)))
        for part in job.parts:
            found.append(Task(WORLD, sum(s.fit.steps * s.players for s in part.stages)))
    found += [Task(WORLD, stage.steps) for stage in job.further]
    found.append(Task(SCORING, 0 if job.arm.control else 1))
    return dict(zip((*job.links, job.hash), found, strict=True))


class Progress:
    """Of the `planned` jobs, which that many `workers` share."""

    def __init__(
        self, planned: Iterable[Job], cache: ExperimentCache, watch: Watch, workers: int = 1
    ) -> None:
        self._cache, self._watch, self._workers = cache, watch, workers
        planned = list(planned)
        self._tasks = {key: task for job in planned for key, task in tasks(job).items()}
        # A finished score needs its models no more, even if they are gone.
        owed = [job for job in planned if cache.spent(job.hash) is None]
        self._needed = {key for job in owed for key in tasks(job)}
        self._spent: dict[str, float] = {}  # seconds, of the tasks that are finished

    def scores(self, arm: str, job: Job) -> Scored:
        """`ExperimentCache.scores`, with news."""

        def tell(task: str, step: int, steps: int, loss: float | None, left: str) -> None:
            self._watch(News(arm, job.seed, task, step, steps, loss, left))

        def training(name: str, history: History, steps: int) -> None:
            key = next(link for link in job.links if self._cache.spent(link) is None)
            recent = history[-20:]
            whole = steps * float(np.mean([row["seconds"] for row in recent]))
            losses = [row["loss"] for row in recent if "loss" in row]
            left = self.left({key: whole}, whole * len(history) / steps)
            tell(name, len(history), steps, float(np.mean(losses)) if losses else None, left)
            if len(history) == steps:
                tell(SCORING if key == job.links[-1] else "preparing", 0, 0, None, left)

        if self._cache.spent(job.hash) is None:
            ready = all(self._cache.spent(link) is not None for link in job.links)
            tell(SCORING if ready else "preparing", 0, 0, None, self.left())
        monitor = replace(self._cache.monitor, watch=training, bar=False)
        return replace(self._cache, monitor=monitor).scores(job)

    def left(self, running: Mapping[str, float] | None = None, gone: float = 0.0) -> str:
        """`running` has the seconds that a task in hand will take in all, of which some are `gone`.

        A kind of task that has not been timed yet is counted in words, and never guessed.
        """
        for key in self._tasks.keys() - self._spent.keys():
            if (spent := self._cache.spent(key)) is not None:
                self._spent[key] = spent
        timed, seconds, untimed = {**self._spent, **(running or {})}, -gone, Counter[str]()
        for key, (kind, size) in self._tasks.items():
            if key in self._spent or key not in self._needed or not size:
                continue
            alike = [k for k in timed if self._tasks[k].kind == kind and self._tasks[k].size]
            if key in timed:
                seconds += timed[key]
            elif alike:
                # The median, since a process's first scoring also prepares the real clips.
                seconds += size * float(np.median([timed[k] / self._tasks[k].size for k in alike]))
            else:
                untimed[kind] += 1
        words = duration(max(0.0, seconds) / self._workers)
        if not untimed:
            return f"About {words} left."
        rest = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in untimed.items())
        return f"Left: {words}, and {rest} not yet timed." if seconds else f"Left: {rest}."


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
