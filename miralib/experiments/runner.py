"""Run an experiment: score each job or find it in the cache, then pair the scores and judge."""

import math
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from miralib.data.checks import whole
from miralib.device import choose
from miralib.errors import MiraError
from miralib.experiments import report, rules, staleness
from miralib.experiments.cache import ExperimentCache, Machine, Scored
from miralib.experiments.definition import Claim, Experiment
from miralib.experiments.evidence import over_seeds_and_clips
from miralib.experiments.hashing import digest, essentials, model_hash
from miralib.experiments.plan import Job, claimed, every, jobs, outline
from miralib.experiments.progress import Progress, Watch
from miralib.experiments.results import Finding, Result, Row, own_path, recorded_path, save_samples
from miralib.files import PACKAGE, atomic
from miralib.game import get_game
from miralib.loading import load
from miralib.model import Model
from miralib.patches import settle

Scores = Mapping[str, Mapping[str, np.ndarray]]  # by arm and score, [seeds, clips]


def run(
    experiment: Experiment,
    model: Model | None = None,
    seed: int = 0,
    watch: Watch | None = None,
    *,
    rerun: bool = False,
) -> Result:
    """Train and score what the cache lacks, and keep the result among the reader's own.

    `model` is the given model, by default the one that ships for the experiment's game. Everything
    runs on its device and with its runtime. Trained arms get the seeds from `seed` on. `watch` is
    called with the `News` that a line of progress would otherwise show. With `rerun`, every arm is
    trained and scored again, whatever the cache holds.
    """
    cache = ExperimentCache(model or load(game=experiment.game))
    planned = prepare(experiment, cache.model, seed)
    if rerun:
        cache.forget(every(planned))
    return finish(experiment, planned, cache, watch)


def arm_model(experiment: Experiment, arm: str, model: Model | None = None, seed: int = 0) -> Model:
    """The model of one seed of that arm, to save or to drive. It is trained if need be.

    It has the arm's block, sampler and sampling. `model` is the given one, as in `run`.
    """
    if arm not in experiment.arms or experiment.arms[arm].control:
        raise MiraError(f"Choose one of the arms {list(experiment.arms)}, not {arm!r}.")
    if not experiment.arms[arm].world:
        raise MiraError(f"The arm {arm!r} trains a codec alone, so it has no model to drive.")
    cache = ExperimentCache(model or load(game=experiment.game))
    return cache.subject(prepare(experiment.only([arm]), cache.model, seed)[arm][0])


def prepare(experiment: Experiment, model: Model, seed: int) -> dict[str, list[Job]]:
    """Its jobs, once all that can be refused beforehand has been checked."""
    settle([experiment, model, ExperimentCache])
    planned = jobs(experiment, model, whole("seed", seed, 0))
    rules.check(experiment, planned, model)
    return planned


def given_model(
    weights: Model | str | Path | None, game: str, device: str, precision: str = "auto"
) -> Model:
    """The model at that path, the one that was sent, or that `game`'s own, on `device`."""
    if weights is None:
        return load(None, device, precision, game=game)
    if not isinstance(weights, Model):
        return load(weights, device, precision)
    for part in vars(weights).values():
        if isinstance(part, nn.Module):
            part.to(choose(device))
    return weights


def finish(
    experiment: Experiment,
    planned: Mapping[str, list[Job]],
    cache: ExperimentCache,
    watch: Watch | None = None,
) -> Result:
    """`judged`, with its rehearsal and its samples, among the reader's own results."""
    result = judged(experiment, planned, cache, _commit(), watch)
    return keep(result, experiment, cache.model, samples(planned, cache))


def samples(planned: Mapping[str, list[Job]], cache: ExperimentCache) -> list[np.ndarray]:
    """A video [T, H, W, 3] of each finished arm, or none unless all have one."""
    videos = [video for seeds in planned.values() if (video := cache.sample(seeds[0])) is not None]
    return videos if len(videos) == len(planned) else []


def keep(
    result: Result, experiment: Experiment, model: Model, videos: Sequence[np.ndarray]
) -> Result:
    """Rehearse the code, which must be the same that made `result`, and save that as one's own."""
    planned = outline(experiment, model, result.seed)
    result = replace(result, rehearsal=staleness.rehearsed(experiment, planned, model))
    if videos:
        save_samples(own_path(result), videos)
    result.save(own_path(result))
    return result


def judged(
    experiment: Experiment,
    planned: Mapping[str, list[Job]],
    cache: ExperimentCache,
    commit: str | None,
    watch: Watch | None = None,
) -> Result:
    """Do those `planned` jobs that the cache lacks, and judge the claims."""
    model = cache.model
    settings = staleness.settings(experiment, planned, model)
    units = {name: score.unit for name, score in experiment.columns.items()}
    scores, rows = {}, {}
    seconds: dict[str, float] = {}
    with _line(experiment.name, watch) as tell:
        progress = Progress(every(planned), cache, tell)
        made = {arm: [progress.scores(arm, job) for job in seeds] for arm, seeds in planned.items()}
    for name, seeds in planned.items():
        found = {s: [each.scores[s] for each in made[name] if s in each.scores] for s in units}
        scores[name] = {s: np.stack(values) for s, values in found.items() if values}
        spent = {key: value for each in made[name] for key, value in each.seconds.items()}
        seconds |= spent
        rows[name] = Row(
            hashes=tuple(job.hash for job in seeds),
            seeds=tuple(sorted({job.seed for job in seeds})),
            config={k: v for k, v in essentials(seeds[0].arm).items() if v != {} or k == "recipe"},
            budget=rules.budget(seeds[0]),
            seconds=round(sum(spent.values()), 1),
            scores={
                s: over_seeds_and_clips(x, units[s] == "share") for s, x in scores[name].items()
            },
            values={s: _stored(x) for s, x in scores[name].items()},
            losses=tuple(
                {j.seed: {**x.losses} for j, x in zip(seeds, made[name], strict=True)}.values()
            ),
        )
    machine, elsewhere = _machines(planned, made)
    recipes = any(arm.recipe is not None for arm in experiment.arms.values())
    return Result(
        name=experiment.name,
        paper=experiment.paper,
        game=experiment.game,
        scale=experiment.scale,
        seed=planned["real"][0].seed,
        hash=digest({name: row.hashes for name, row in rows.items()}, claimed(experiment)),
        commit=commit,
        machine=machine,
        seconds=round(sum(seconds.values()), 1),
        config={
            "world_version": get_game(experiment.game).version,
            "clips": experiment.clips,
            "first_clip": experiment.first_clip,
            "measure": essentials(experiment.measure),
            "baseline": essentials(experiment.baseline) if recipes else None,
            "model": {"hash": model_hash(model), "sampling": asdict(model.sampling)},
        },
        scores={name: (s.about, s.unit) for name, s in experiment.columns.items()},
        arms=rows,
        findings=tuple(_finding(claim, scores, units) for claim in experiment.claims),
        notes=(*_notes(experiment, model), *elsewhere),
        settings=settings,
        better={name: s.better for name, s in experiment.columns.items() if s.better},
    )


def _stored(values: np.ndarray) -> tuple[tuple[float | None, ...], ...]:
    """[seeds, clips] to six digits, which is one more than an estimate has."""
    return tuple(tuple(None if np.isnan(x) else float(f"{x:.6g}") for x in row) for row in values)


def _notes(experiment: Experiment, model: Model) -> list[str]:
    trained = {name: arm for name, arm in experiment.arms.items() if arm.trained}
    notes = list(experiment.notes)
    if experiment.budget != 1:
        notes.append(f"Every stage had {experiment.budget:g} times its usual updates.")
    if sharing := [name for name, arm in trained.items() if arm.codec != "own"]:
        notes.append(f"The seeds of an arm share one codec in: {'; '.join(sharing)}.")
    if given := [n for n, arm in experiment.arms.items() if not (arm.trained or arm.control)]:
        notes.append(f"One trained model, with intervals over clips alone, in: {', '.join(given)}.")
    if not model.guide and (asking := [name for name in given if experiment.arms[name].guide]):
        notes.append(f"The model has no guide, so it is the plain one in: {', '.join(asking)}.")
    return notes


def _machines(
    planned: Mapping[str, list[Job]], made: Mapping[str, list[Scored]]
) -> tuple[Machine, list[str]]:
    """The machine that did most of the work, and a note for each other one."""
    seconds: dict[tuple, dict[str, float]] = defaultdict(dict)
    done: dict[tuple, dict[str, None]] = defaultdict(dict)
    for arm, seeds in planned.items():
        for job, scored in zip(seeds, made[arm], strict=True):
            for key, machine in scored.machines.items():
                seconds[(*machine.items(),)][key] = scored.seconds[key]
                done[(*machine.items(),)][f"{arm} (seed {job.seed})"] = None
    main, *others = sorted(seconds, key=lambda machine: -sum(seconds[machine].values()))
    return dict(main), [
        f"Made wholly or in part with {report.machine(dict(other))}, which may round otherwise and "
        f"play other matches: {'; '.join(done[other])}."
        for other in others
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


def check_checked_out(commit: str | None) -> None:
    """Refuse unless the package here is that of `commit`."""
    if not commit or _git("diff", "--quiet", commit, "--", "miralib") is None:
        raise MiraError(f"The package here is not that of the commit {commit}. Check that out.")


def publish(result: Result) -> Result:
    """Make one of the reader's own results the book's."""
    path = recorded_path(result.name, result.scale, result.game)
    if (samples := own_path(result).with_suffix(".mp4")).exists():
        with atomic(path.with_suffix(".mp4")) as partial:
            shutil.copyfile(samples, partial)
    result.save(path)
    return result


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
