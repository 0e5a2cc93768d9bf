"""Run an experiment: score each job or find it in the cache, then pair the scores and judge."""

import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
from tqdm.auto import tqdm

from miralib import arena
from miralib.data.checks import whole
from miralib.device import describe
from miralib.errors import MiraError
from miralib.experiments import rules
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.definition import Claim, Experiment
from miralib.experiments.evidence import over_seeds_and_clips
from miralib.experiments.hashing import essentials, model_hash
from miralib.experiments.plan import Job, experiment_hash, jobs
from miralib.experiments.progress import Progress, Watch
from miralib.experiments.results import Finding, Result, Row, own_path, recorded_path, save_samples
from miralib.files import PACKAGE, atomic
from miralib.loading import load
from miralib.model import Model

Scores = Mapping[str, Mapping[str, np.ndarray]]  # by arm and score, [seeds, clips]


def run(
    experiment: Experiment, model: Model | None = None, seed: int = 0, watch: Watch | None = None
) -> Result:
    """Train and score what the cache lacks, and keep the result among the reader's own.

    `model` is the given model, by default the shipped one. Everything runs on its device and in
    its precision. Trained arms get the seeds `seed`, `seed + 1` and `seed + 2`. `watch` is called
    with the `News` that a line of progress would otherwise show.
    """
    seed, model = whole("seed", seed, 0), model or load()
    planned, cache = jobs(experiment, model, seed), ExperimentCache(model)
    rules.check(experiment, planned, model)
    commit, units = _commit(), {name: s.unit for name, s in experiment.measure.scores.items()}
    scores, rows = {}, {}
    seconds: dict[str, float] = {}
    with _line(experiment.name, watch) as tell:
        progress = Progress((job for seeds in planned.values() for job in seeds), cache, tell)
        made = {arm: [progress.scores(arm, job) for job in seeds] for arm, seeds in planned.items()}
    for name, seeds in planned.items():
        found, costs = zip(*made[name], strict=True)
        scores[name] = {s: np.stack([each[s] for each in found]) for s in units if s in found[0]}
        spent = {key: value for cost in costs for key, value in cost.items()}
        seconds |= spent
        rows[name] = Row(
            hashes=tuple(job.hash for job in seeds),
            seeds=tuple(job.seed for job in seeds),
            config={k: v for k, v in essentials(seeds[0].arm).items() if v != {} or k == "recipe"},
            budget=rules.budget(seeds[0]),
            seconds=round(sum(spent.values()), 1),
            scores={
                s: over_seeds_and_clips(x, units[s] == "share") for s, x in scores[name].items()
            },
        )

    trained = {name: arm for name, arm in experiment.arms.items() if arm.trained}
    notes, recipes = list(experiment.notes), any(arm.recipe is not None for arm in trained.values())
    if experiment.budget != 1:
        notes.append(f"Every stage had {experiment.budget:g} times its usual updates.")
    if sharing := [name for name, arm in trained.items() if arm.codec != "own"]:
        notes.append(f"The seeds of an arm share one codec in: {'; '.join(sharing)}.")
    if given := [n for n, arm in experiment.arms.items() if not (arm.trained or arm.control)]:
        notes.append(f"One trained model, with intervals over clips alone, in: {', '.join(given)}.")
    if not model.guide and (asking := [name for name in given if experiment.arms[name].guide]):
        notes.append(f"The model has no guide, so it is the plain one in: {', '.join(asking)}.")
    notes += _handed_over(planned, cache)
    result = Result(
        name=experiment.name,
        paper=experiment.paper,
        scale=experiment.scale,
        seed=seed,
        hash=experiment_hash(experiment, planned),
        commit=commit,
        machine=describe(cache.device, model.runtime.precision),
        seconds=round(sum(seconds.values()), 1),
        config={
            "world_version": arena.WORLD_VERSION,
            "clips": experiment.clips,
            "measure": essentials(experiment.measure),
            "baseline": essentials(experiment.baseline) if recipes else None,
            "model": {"hash": model_hash(model), "sampling": asdict(model.sampling)},
        },
        scores={name: (s.about, s.unit) for name, s in experiment.measure.scores.items()},
        arms=rows,
        findings=tuple(_finding(claim, scores, units) for claim in experiment.claims),
        notes=tuple(notes),
    )
    samples = [cache.sample(seeds[0]) for seeds in planned.values()]
    if len(videos := [video for video in samples if video is not None]) == len(samples):
        save_samples(own_path(result), videos)
    result.save(own_path(result))
    return result


def _handed_over(planned: Mapping[str, list[Job]], cache: ExperimentCache) -> list[str]:
    """A note for each other machine that did some of the jobs."""
    machines: dict[str, list[str]] = {}
    for arm, seeds in planned.items():
        for job in seeds:
            if machine := cache.made_on(job):
                machines.setdefault(machine, []).append(f"{arm} (seed {job.seed})")
    return [
        f"Run apart, where the matches and any shared codec may differ ({machine}): "
        f"{'; '.join(done)}."
        for machine, done in machines.items()
    ]


@contextmanager
def _line(name: str, watch: Watch | None) -> Iterator[Watch]:
    if watch:
        yield watch
        return
    with tqdm(desc=name, bar_format="{desc}", leave=False) as line:
        yield lambda news: line.set_description_str(f"{name}: {news}")


def check_recordable(experiments: Iterable[Experiment]) -> None:
    if any(experiment.scale == "smoke" for experiment in experiments):
        raise MiraError("Smoke scale only proves that the code runs, so it is never recorded.")
    if (changes := _git("status", "--porcelain", "--", "miralib/experiments")) is None:
        raise MiraError("Results are recorded in a git checkout of the book, and this is none.")
    if changes:
        raise MiraError(f"Claims are committed before they are tested. Commit first:\n{changes}")


def publish(result: Result) -> Result:
    """Make one of the reader's own results the book's."""
    path = recorded_path(result.name, result.scale)
    if (samples := own_path(result).with_suffix(".mp4")).exists():
        with atomic(path.with_suffix(".mp4")) as partial:
            shutil.copyfile(samples, partial)
    result.save(path)
    return result


def stale(result: Result, experiment: Experiment, model: Model | None = None) -> bool:
    """Whether the arms, claims, measure, world or model have changed since `result` was made."""
    return result.hash != experiment_hash(
        experiment, jobs(experiment, model or load(), result.seed)
    )


def _finding(claim: Claim, scores: Scores, units: Mapping[str, str]) -> Finding:
    """The sum is taken for each seed and clip, so what the arms have in common cancels."""
    for arm, score in claim.terms:
        if score not in scores[arm]:
            raise MiraError(f"The arm {arm!r} has no score {score!r}, which {claim.says!r} needs.")
    parts = [weight * scores[arm][score] for (arm, score), weight in claim.terms.items()]
    if len({part.shape[1] for part in parts}) > 1:
        raise MiraError(f"The scores of {claim.says!r} differ in length, and cannot be paired.")
    total = np.sum(np.broadcast_arrays(*parts), 0)
    found = over_seeds_and_clips(total, all(units[score] == "share" for _, score in claim.terms))
    by_seed = total[:, ~np.isnan(total).any(0)].mean(1) if found else []
    return Finding(
        says=claim.says,
        terms=tuple((arm, score, weight) for (arm, score), weight in claim.terms.items()),
        above=claim.above if math.isfinite(claim.above) else None,
        below=claim.below if math.isfinite(claim.below) else None,
        aside=claim.aside,
        found=found,
        by_seed=tuple(float(f"{mean:.5g}") for mean in by_seed),
    )


def _commit() -> str | None:
    """It ends in "+" if the package has changes that are not committed."""
    head = _git("rev-parse", "HEAD")
    return head and head + ("+" if _git("status", "--porcelain", "--", "miralib") else "")


def _git(*arguments: str) -> str | None:
    """None for an installed package, which has no checkout, and where git cannot read it."""
    if not (PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
