"""Trained stages and finished scores, kept under their hashes for every experiment to find.

An entry is made under a lock, and is finished once its `done.json` exists. A second run waits for
it. A run that was stopped leaves checkpoints, from which the next goes on. A hash covers
code, so changed code has another folder, and meets neither an old entry nor an old checkpoint.
"""

import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from miralib.codec import Codec
from miralib.device import describe
from miralib.errors import MiraError
from miralib.experiments.definition import Further
from miralib.experiments.plan import Job, sampled
from miralib.experiments.results import Curve
from miralib.experiments.scores import SAMPLE
from miralib.experiments.training import CODEC, train_link
from miralib.files import home
from miralib.loading import load
from miralib.locks import locked
from miralib.model import Model, load_weights, save_weights
from miralib.store import read_json, read_tensors, write_json, write_tensors
from miralib.training import Recipe
from miralib.training.loop import UNWATCHED, Monitor
from miralib.training.stages import CHECKPOINTS

DONE, FILM = "done.json", "sample.safetensors"
CURVE_POINTS = 32  # of a stage's loss, in a result


Machine = dict[str, str | int]  # as `describe` gives it


class Scored(NamedTuple):
    """A finished job."""

    scores: dict[str, np.ndarray]  # each [clips]
    seconds: dict[str, float]  # that went into each entry behind them, by its hash
    machines: dict[str, Machine]  # that made each of those entries
    losses: Mapping[str, Curve] = {}  # of each stage that trained its model


@dataclass(frozen=True)
class ExperimentCache:
    """Its entries are made on the device and in the precision of the given `model`."""

    model: Model  # whose runtime every trained arm gets too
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

    @property
    def machine(self) -> Machine:
        return describe(self.device, self.model.runtime.precision)

    def scores(self, job: Job) -> Scored:
        def measure(out: Path) -> dict[str, Any]:
            subject, began = self.subject(job), time.monotonic()
            found = dict(job.measure(subject, job.clips, job.seed))
            if SAMPLE in found.keys() - job.measure.scores.keys():
                write_tensors(out / FILM, {SAMPLE: torch.from_numpy(found.pop(SAMPLE))})
            entries = {link: read_json(self.root / "models" / link / DONE) for link in job.links}
            entries[job.hash] = {"seconds": time.monotonic() - began, "machine": self.machine}
            return {
                "scores": {name: _plain(name, values) for name, values in found.items()},
                "seconds": {key: entry["seconds"] for key, entry in entries.items()},
                "machines": {key: entry["machine"] for key, entry in entries.items()},
                "losses": _losses(self.root / "models" / link for link in job.links),
            }

        entry = self._once("scores", job.hash, measure)
        scores = {name: np.array(values, float) for name, values in entry["scores"].items()}
        return Scored(scores, entry["seconds"], entry["machines"], entry.get("losses", {}))

    def forget(self, jobs: Iterable[Job]) -> None:
        """Delete their scores, models and checkpoints, so that all are made again."""
        for job in jobs:
            for folder in (self.entry(job), *(self.root / "models" / link for link in job.links)):
                with locked(folder.with_suffix(".lock")):
                    (folder / DONE).unlink(missing_ok=True)
                    if folder.exists():
                        shutil.rmtree(folder)

    def sample(self, job: Job) -> np.ndarray | None:
        """The video [T, H, W, 3] that came with a finished job's scores, if one did."""
        path = self.entry(job) / FILM
        return read_tensors(path)[0][SAMPLE].numpy() if path.exists() else None

    def entry(self, job: Job) -> Path:
        return self.root / "scores" / job.hash

    def spent(self, key: str) -> float | None:
        """The seconds that a job's link or its hash took, or None if that is not finished."""
        if (path := self.root / "models" / key / DONE).exists():
            return read_json(path)["seconds"]
        path = self.root / "scores" / key / DONE
        return read_json(path)["seconds"][key] if path.exists() else None

    def subject(self, job: Job) -> Any:
        """What the job scores: a control, a model or a codec. It is trained first if need be."""
        if job.arm.control:
            return job.arm.control
        assert job.sampling is not None
        model, cut = self.model, len(job.links) - len(job.further)
        if job.recipe:
            folder = self._trained(job, job.recipe, *job.links[:cut])
            if not job.arm.world:
                load_weights(codec := Codec(job.recipe.codec), folder / CODEC)
                return codec.to(self.device)
            trained = load(folder, self.device, block=job.arm.block, sampler=job.arm.sampler)
            model = replace(trained, runtime=model.runtime)
        subject = sampled(model, job.arm, job.sampling)
        for stage, link in zip(job.further, job.links[cut:], strict=True):
            self._model(link, partial(_train_further, stage, subject, self.monitor))
            subject = stage(subject, self.root / "models" / link, self.monitor)
        return subject

    def _trained(self, job: Job, recipe: Recipe, codec: str, *stages: str) -> Path:
        trainer = partial(train_link, arm=job.arm, given=self.model, monitor=self.monitor)
        if job.arm.codec == "given":
            folder = self._model(codec, self._keep_codec)
        else:
            folder = self._model(codec, partial(trainer, recipe=recipe, before=None))
        for part, link in zip(job.parts, stages, strict=True):
            folder = self._model(link, partial(trainer, recipe=part, before=folder))
        return folder

    def _keep_codec(self, out: Path) -> float:
        save_weights(self.model.codec, out / CODEC)
        return 0.0

    def _model(self, link: str, make: Callable[[Path], float]) -> Path:
        """The link's folder. `make` fills it, and returns the seconds that it took."""
        self._once("models", link, lambda out: {"seconds": make(out), "machine": self.machine})
        return self.root / "models" / link

    def _once(self, kind: str, key: str, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        folder = self.root / kind / key
        if not (folder / DONE).exists():
            with locked(folder.with_suffix(".lock"), self.wait):
                if not (folder / DONE).exists():
                    write_json(folder / DONE, make(folder))
        return read_json(folder / DONE)


def _train_further(stage: Further, before: Any, monitor: Monitor, out: Path) -> float:
    """The clock misses what a stopped run did, and the histories miss all but the updates."""
    began = time.monotonic()
    stage(before, out, monitor)
    shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
    rows = [row for path in out.glob("history/*.json") for row in read_json(path)["steps"]]
    return max(time.monotonic() - began, sum(row["seconds"] for row in rows))


def _losses(folders: Iterable[Path]) -> dict[str, Curve]:
    """Each stage's loss, as means over runs of updates. A name that comes again gets a prime."""
    curves: dict[str, Curve] = {}
    for path in (path for folder in folders for path in sorted(folder.glob("history/*.json"))):
        if rows := [(r["step"], r["loss"]) for r in read_json(path)["steps"] if "loss" in r]:
            name, runs = path.stem, np.array_split(np.array(rows), min(len(rows), CURVE_POINTS))
            while name in curves:
                name += "'"
            means = (float(f"{run[:, 1].mean():.4g}") for run in runs)
            curves[name] = tuple(int(run[-1, 0]) for run in runs), tuple(means)
    return curves


def _plain(name: str, values: Any) -> list[float | None]:
    numbers = np.asarray(values)
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1 or np.isinf(numbers).any():
        raise MiraError(f"The score {name!r} must be one finite number, or NaN, for each clip.")
    numbers = numbers.astype(float)
    return [None if np.isnan(x) else x for x in numbers.tolist()]
