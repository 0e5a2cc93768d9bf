"""Trained stages and finished scores, kept under their hashes for every experiment to find.

An entry is made under a lock, and is finished once its `done.json` exists. A second run waits for
it. A run that was stopped leaves checkpoints, from which the next goes on.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from miralib.errors import MiraError
from miralib.experiments.definition import SAMPLE, Further
from miralib.experiments.plan import Job, parts, sampled
from miralib.files import atomic, home
from miralib.loading import load
from miralib.model import Model, save_weights
from miralib.recipes.matches import generated
from miralib.store import read_json, read_tensors, write_json, write_tensors
from miralib.training import Recipe, train
from miralib.training.loop import UNWATCHED, Monitor
from miralib.training.stages import CHECKPOINTS

DONE, CODEC, FILM = "done.json", "codec.safetensors", "sample.safetensors"


class Busy(Exception):
    """Another run is making the entry, and this one was told not to wait."""


@dataclass(frozen=True)
class ExperimentCache:
    """Its entries are made on the device and in the precision of the given `model`."""

    model: Model
    wait: bool = True  # for an entry that another run is making
    monitor: Monitor = UNWATCHED  # of all its training

    @property
    def device(self) -> torch.device:
        return self.model.codec.latent_std.device

    @property
    def root(self) -> Path:
        """Apart for each kind of device and precision, so that a result names its own truly."""
        return (
            home() / "experiments" / "cache" / f"{self.device.type}-{self.model.runtime.precision}"
        )

    def scores(self, job: Job) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """The job's scores, and the seconds that went into each entry behind them."""

        def measure(out: Path) -> dict[str, Any]:
            subject, began = self.subject(job), time.monotonic()
            found = dict(job.measure(subject, job.clips, job.seed))
            if SAMPLE in found.keys() - job.measure.scores.keys():
                write_tensors(out / FILM, {SAMPLE: torch.from_numpy(found.pop(SAMPLE))})
            seconds = {link: self.spent(link) for link in job.links}
            plain = {name: _plain(name, values) for name, values in found.items()}
            return {"scores": plain, "seconds": seconds | {job.hash: time.monotonic() - began}}

        entry = self._once("scores", job.hash, measure)
        return {name: np.array(x, float) for name, x in entry["scores"].items()}, entry["seconds"]

    def sample(self, job: Job) -> np.ndarray | None:
        """The video [T, H, W, 3] that came with a finished job's scores, if one did."""
        path = self.entry(job) / FILM
        return read_tensors(path)[0][SAMPLE].numpy() if path.exists() else None

    def entry(self, job: Job) -> Path:
        return self.root / "scores" / job.hash

    def made_on(self, job: Job) -> str | None:
        """The other machine, if the job's scores were handed over from one."""
        path = self.entry(job) / DONE
        return read_json(path).get("made_on") if path.exists() else None

    def spent(self, key: str) -> float | None:
        """The seconds that a job's link or its hash took, or None if that is not finished."""
        if (path := self.root / "models" / key / DONE).exists():
            return read_json(path)["seconds"]
        path = self.root / "scores" / key / DONE
        return read_json(path)["seconds"][key] if path.exists() else None

    def subject(self, job: Job) -> Any:
        """What the job scores. A model that has not been trained yet is trained first."""
        if job.arm.control:
            return job.arm.control
        assert job.sampling is not None
        model, cut = self.model, len(job.links) - len(job.further)
        if job.recipe:
            folder = self._trained(job, job.recipe, *job.links[:cut])
            model = load(folder, self.device, model.runtime.precision)
        subject = sampled(model, job.arm, job.sampling)
        for stage, link in zip(job.further, job.links[cut:], strict=True):
            self._once("models", link, partial(_train_further, stage, subject, self.monitor))
            subject = stage(subject, self.root / "models" / link, self.monitor)
        return subject

    def _trained(self, job: Job, recipe: Recipe, codec: str, *stages: str) -> Path:
        if job.arm.codec == "given":
            self._once("models", codec, self._keep_codec)
        else:
            self._once("models", codec, partial(self._train, recipe, None))
        before = self.root / "models" / codec
        for part, link in zip(parts(recipe), stages, strict=True):
            self._once("models", link, partial(self._train, part, before))
            before = self.root / "models" / link
        return before

    def _keep_codec(self, out: Path) -> dict[str, Any]:
        save_weights(self.model.codec, out / CODEC)
        return {"seconds": 0.0}

    def _train(self, recipe: Recipe, before: Path | None, out: Path) -> dict[str, Any]:
        """The codec, or one stage on from the codec or the model in the folder `before`."""
        with _locked(home() / "experiments" / "data.lock"):  # two writers would spoil a dataset
            generated(recipe.data, recipe.codec.size)
        start = before if before and (before / "world.safetensors").exists() else None
        if before and not start:
            with atomic(out / CODEC) as copy:
                shutil.copyfile(before / CODEC, copy)
        histories = train(
            recipe,
            out,
            "world" if before else "codec",
            start=start,
            device=self.device,
            precision=self.model.runtime.precision,
            monitor=self.monitor,
        )
        shutil.rmtree(out / CHECKPOINTS)
        return {"seconds": sum(row["seconds"] for rows in histories.values() for row in rows)}

    def _once(self, kind: str, key: str, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        folder = self.root / kind / key
        if not (folder / DONE).exists():
            with _locked(folder.with_suffix(".lock"), self.wait):
                if not (folder / DONE).exists():
                    write_json(folder / DONE, make(folder))
        return read_json(folder / DONE)


def _train_further(stage: Further, before: Any, monitor: Monitor, out: Path) -> dict[str, Any]:
    """The clock misses what a stopped run did, and the histories miss all but the updates."""
    began = time.monotonic()
    stage(before, out, monitor)
    shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
    rows = [row for path in out.glob("history/*.json") for row in read_json(path)["steps"]]
    return {"seconds": max(time.monotonic() - began, sum(row["seconds"] for row in rows))}


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however that happens."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise Busy from None
        print(f"Waiting for another run, which holds {path}", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _plain(name: str, values: Any) -> list[float | None]:
    numbers = np.asarray(values, float)
    if numbers.ndim != 1 or np.isinf(numbers).any():
        raise MiraError(f"The score {name!r} must be a row of finite numbers or NaN.")
    return [None if np.isnan(x) else x for x in numbers.tolist()]
