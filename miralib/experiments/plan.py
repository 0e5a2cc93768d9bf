"""From an experiment to its jobs: one seed of one arm each, named by a hash of all that it does."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from miralib import arena
from miralib.config import changed
from miralib.errors import MiraError
from miralib.experiments.definition import SEEDS, Arm, Experiment, Further, Measure
from miralib.experiments.hashing import digest, model_hash, network_hash
from miralib.metrics.clips import TEST_SEED
from miralib.model import Model
from miralib.stream import Sampling
from miralib.training import Recipe

SEED_STEP = 1000  # a recipe's stages have small seeds of their own, which must stay apart
CODEC_FIELDS = ("codec_stage", "decoder_stage")  # of a recipe


@dataclass(frozen=True)
class Job:
    arm: Arm
    seed: int
    recipe: Recipe | None
    # The hash of a trained arm's codec, then that of its model after each stage. Arms that begin
    # alike share their first links.
    links: tuple[str, ...]
    sampling: Sampling | None
    measure: Measure
    clips: range
    hash: str
    further: tuple[Further, ...] = ()  # the last of the `links` are theirs


def jobs(experiment: Experiment, model: Model, seed: int) -> dict[str, list[Job]]:
    """For each arm, its three seeds if it is trained, and otherwise one."""
    clips = range(TEST_SEED, TEST_SEED + experiment.clips)
    found: dict[str, list[Job]] = {}
    seeds = 1 if experiment.scale == "smoke" else SEEDS
    for name, arm in experiment.rows.items():
        source = f"the arm {name!r}"
        measure = changed(experiment.measure, arm.prompt, source)
        scoring = type(measure).__name__, measure, measure.identity(), clips.start, len(clips)
        found[name] = []
        for own in range(seed, seed + (seeds if arm.trained else 1)):
            recipe, sampling, links = None, None, tuple[str, ...]()
            if arm.recipe is not None:
                recipe = _recipe(experiment, arm, model, own, source)
                links = _links(recipe, network_hash(model.codec) if arm.codec == "given" else None)
                sampling = changed(recipe.sampling, arm.sampling, source)
                subject = digest(links[-1], arm.guide and recipe.guide is not None)
            elif arm.control:
                subject = digest(arm.control, model.size, model.players)
            else:
                sampling = changed(model.sampling, arm.sampling, source)
                subject = model_hash(sampled(model, arm, sampling))
            further = tuple(_seeded(scaled(x, experiment.budget), own) for x in arm.further)
            for stage in further:
                kind = type(stage).__name__, stage.identity()
                subject = digest(arena.WORLD_VERSION, subject, kind, stage)
                links += (subject,)
            key = digest(arena.WORLD_VERSION, subject, sampling, scoring, own)
            found[name].append(Job(arm, own, recipe, links, sampling, measure, clips, key, further))
    return found


def experiment_hash(experiment: Experiment, planned: Mapping[str, list[Job]]) -> str:
    """Of every job and every claim. The wording of claims and notes is left out."""
    claims = [
        (
            sorted((*term, float(w)) for term, w in c.terms.items()),
            c.above + 0.0,
            c.below + 0.0,
            c.aside,
        )
        for c in experiment.claims
    ]
    return digest({name: [job.hash for job in seeds] for name, seeds in planned.items()}, claims)


def sampled(model: Model, arm: Arm, sampling: Sampling) -> Model:
    """`model` as the arm draws from it."""
    return replace(model, sampling=sampling, guide=model.guide if arm.guide else None)


def _recipe(experiment: Experiment, arm: Arm, model: Model, seed: int, source: str) -> Recipe:
    baseline, changes = experiment.baseline, dict(arm.recipe or {})
    if isinstance(edits := changes.get("stages"), Mapping):
        if unknown := edits.keys() - {"*", *(stage.name for stage in baseline.stages)}:
            names = [stage.name for stage in baseline.stages]
            raise MiraError(f"The baseline has no stage {min(unknown)!r} for {source}: {names}.")
        changes["stages"] = [
            asdict(changed(changed(stage, edits.get("*", {}), source), own, source))
            for stage in baseline.stages
            if (own := edits.get(stage.name, {})) is not None
        ]
    if arm.codec == "given" and changes.keys() & {"codec", *CODEC_FIELDS}:
        raise MiraError(f"With the given model's codec, {source} cannot change the codec.")
    recipe = scaled(changed(baseline, changes, source), experiment.budget)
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


def _links(recipe: Recipe, given_codec: str | None) -> tuple[str, ...]:
    codec = arena.WORLD_VERSION, recipe.data, recipe.codec, *recipe.codec_stages.values()
    links = [given_codec or digest(codec)]
    for part in parts(recipe):
        # All of the recipe, whatever it comes to hold, but for what does not touch the weights.
        links.append(digest(arena.WORLD_VERSION, links[-1], replace(part, sampling=Sampling())))
    return tuple(links)


def parts(recipe: Recipe) -> list[Recipe]:
    """A recipe for each stage, which starts from the one before. A guide's stages stay together."""
    found: list[Recipe] = []
    for number, stage in enumerate(recipe.stages):
        if recipe.guide and stage.objective.guided:
            return [*found, replace(recipe, stages=recipe.stages[number:])]
        world = replace(recipe.world, players=stage.players)
        found.append(replace(recipe, world=world, stages=(stage,), guide=None))
    return found
