"""From an experiment to its jobs: one seed of one arm each, named by a hash of all that it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from miralib.config import changed
from miralib.errors import MiraError
from miralib.experiments.definition import Arm, Experiment, Further
from miralib.experiments.hashing import digest
from miralib.experiments.scores import Measure
from miralib.experiments.training import draws, not_run, train_link
from miralib.fingerprint import fingerprint
from miralib.loading import load
from miralib.model import Model
from miralib.recipes.recipe import changed_recipe
from miralib.stream import Sampling
from miralib.training import Recipe

SEED_STEP = 1000  # a recipe's stages have small seeds of their own, which must stay apart
CODEC_FIELDS = ("codec_stage", "decoder_stage")  # of a recipe


@dataclass(frozen=True)
class Job:
    """One measure of one seed of one arm."""

    arm: Arm
    seed: int
    recipe: Recipe | None  # scaled and seeded, if the arm has one
    further: tuple[Further, ...]  # likewise
    sampling: Sampling | None  # None for a control
    measure: Measure
    clips: range  # the seeds of the unseen matches
    # The hash of a trained arm's codec, then that of its model after each stage, the `further` ones
    # last. Arms that begin alike share their first links.
    links: tuple[str, ...] = ()
    hash: str = ""  # of its scores

    @property
    def parts(self) -> list[Recipe]:
        """A recipe for each stage of its world model, which starts from the one before.

        A guide's stages stay together.
        """
        if not (recipe := self.recipe) or not self.arm.world:
            return []
        found: list[Recipe] = []
        for number, stage in enumerate(recipe.stages):
            if recipe.guide and stage.objective.guided:
                return [*found, replace(recipe, stages=recipe.stages[number:])]
            world = replace(recipe.world, players=stage.players)
            found.append(replace(recipe, world=world, stages=(stage,), guide=None))
        return found


def outline(experiment: Experiment, model: Model, seed: int) -> dict[str, list[Job]]:
    """The `jobs` without their hashes."""
    clips = experiment.matches
    found: dict[str, list[Job]] = {}
    seeds = 1 if experiment.scale == "smoke" else experiment.seeds
    for name, arm in experiment.rows.items():
        source = f"the arm {name!r}"
        measure = experiment.measure
        measure = changed(measure, arm.prompt, source) if arm.prompt else measure
        found[name] = []
        for own in range(seed, seed + (seeds if arm.trained else 1)):
            recipe = None if arm.recipe is None else _recipe(experiment, arm, model, own, source)
            sampling = changed((recipe or model).sampling, arm.sampling, source)
            further = tuple(_seeded(scaled(x, experiment.budget), own) for x in arm.further)
            job = Job(arm, own, recipe, further, None if arm.control else sampling, measure, clips)
            found[name].append(job)
        if own_measure := experiment.own_measure:  # apart, so that an edit costs no other score
            found[name] += [replace(job, measure=own_measure) for job in found[name]]
    return found


def jobs(experiment: Experiment, model: Model, seed: int) -> dict[str, list[Job]]:
    """For each arm, its seeds if it is trained, and otherwise one.

    Their hashes cover their settings, and their code as it is now in this process.
    """
    hasher, planned = _Hasher(model), outline(experiment, model, seed)
    return {name: [hasher.named(job) for job in seeds] for name, seeds in planned.items()}


def every(planned: Mapping[str, list[Job]]) -> list[Job]:
    return [job for seeds in planned.values() for job in seeds]


class _Hasher:
    """It takes each fingerprint once, and so serves one plan."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[Any, tuple[str, Any]] = {}

    def named(self, job: Job) -> Job:
        arm, model, links = job.arm, self._model, list[str]()
        if arm.control:
            subject = digest(arm.control, model.size, model.players)
        elif job.recipe:
            links = self._links(job, job.recipe)
            drawing = self._code(Model, load, sampled, arm.sampler, model.runtime)
            subject = digest(links[-1], drawing, arm.guide and job.recipe.guide is not None)
        else:
            subject = digest(
                self._code(model, sampled, arm.sampler), arm.guide and bool(model.guide)
            )
        for stage in job.further:
            subject = digest(subject, job.sampling, self._settings_and_code(stage))
            links.append(subject)
        scoring = self._settings_and_code(job.measure), job.clips.start, len(job.clips), job.seed
        return replace(job, links=tuple(links), hash=digest(subject, job.sampling, scoring))

    def _links(self, job: Job, recipe: Recipe) -> list[str]:
        if (arm := job.arm).codec == "given":
            links = [self._code(self._model.codec)]
        else:
            code = self._code(train_link, without=not_run(world=False, drawing=False))
            links = [digest(code, recipe.data, recipe.codec, *recipe.codec_stages.values())]
        for part in job.parts:
            idea = arm.block, arm.loss, arm.sampler if draws(part) else None
            code = self._code(train_link, *idea, without=not_run(world=True, drawing=draws(part)))
            # All of the recipe, whatever it comes to hold, but for what does not touch the weights.
            links.append(digest(code, links[-1], replace(part, sampling=Sampling())))
        return links

    def _settings_and_code(self, part: Further | Measure) -> str:
        if (key := repr(part)) not in self._known or self._known[key][1] != part:
            self._known[key] = digest(fingerprint(part, torch.__version__), part.identity()), part
        return self._known[key][0]

    def _code(self, *roots: Any, without: Sequence[Any] = ()) -> str:
        key = tuple(map(id, roots)), tuple(map(id, without))
        if key not in self._known:  # the roots are kept, so that their ids stay theirs
            self._known[key] = fingerprint(*roots, torch.__version__, without=without), roots
        return self._known[key][0]


def claimed(experiment: Experiment) -> list[Any]:
    """Every claim's terms and bounds, without its wording."""
    return [
        (
            sorted((*term, float(w)) for term, w in c.terms.items()),
            c.above + 0.0,
            c.below + 0.0,
            c.aside,
        )
        for c in experiment.claims
    ]


def sampled(model: Model, arm: Arm, sampling: Sampling) -> Model:
    """`model` as the arm draws from it."""
    guide, sampler = model.guide if arm.guide else None, arm.sampler or model.sampler
    return replace(model, sampling=sampling, guide=guide, sampler=sampler)


def _recipe(experiment: Experiment, arm: Arm, model: Model, seed: int, source: str) -> Recipe:
    baseline, changes = experiment.baseline, dict(arm.recipe or {})
    if arm.codec == "given" and changes.keys() & {"codec", *CODEC_FIELDS}:
        raise MiraError(f"With the given model's codec, {source} cannot change the codec.")
    recipe = scaled(changed_recipe(baseline, changes, source), experiment.budget)
    seeded = asdict(_seeded(recipe, seed))
    if arm.codec != "own":
        seeded = {key: x for key, x in seeded.items() if key not in CODEC_FIELDS}
    if arm.codec == "given":
        seeded["codec"] = asdict(model.codec.cfg)
    return changed(recipe, seeded, source)


def scaled(plan: Any, budget: float) -> Any:
    return changed(plan, _each_fit(asdict(plan), "steps", lambda n: max(1, round(budget * n))))


def _seeded(plan: Any, seed: int) -> Any:
    """The data's seeds stay."""
    return changed(plan, _each_fit(asdict(plan), "seed", lambda own: own + SEED_STEP * seed))


def _each_fit(settings: Any, field: str, change: Callable[[int], int], name: str = "") -> Any:
    """A recipe's plain `settings`, with that field of every `fit` changed."""
    if isinstance(settings, dict):
        new = {field: change(settings[field])} if name == "fit" else {}
        return {key: _each_fit(x, field, change, key) for key, x in settings.items()} | new
    if isinstance(settings, list | tuple):
        return [_each_fit(x, field, change) for x in settings]
    return settings
