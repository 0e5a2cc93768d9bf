"""Whether a stored result would come out the same today: its settings, and its code's behaviour."""

import sys
from collections.abc import Mapping
from dataclasses import fields

import torch

from miralib.experiments import rehearsal
from miralib.experiments.definition import Experiment
from miralib.experiments.hashing import digest, essentials
from miralib.experiments.plan import CODEC_FIELDS, Job, claimed, outline
from miralib.experiments.results import Result
from miralib.fingerprint import fingerprint
from miralib.game import get_game
from miralib.loading import load
from miralib.model import Model
from miralib.training.identity import weights_identity


def stale(result: Result, experiment: Experiment, model: Model | None = None) -> bool:
    """Whether `why_stale` has a reason."""
    return bool(why_stale(result, experiment, model))


def why_stale(
    result: Result,
    experiment: Experiment,
    model: Model | None = None,
    today: dict[str, rehearsal.Numbers] | None = None,
) -> list[str]:
    """What has changed since `result` was made: "its settings", or scenes of the rehearsal.

    Calls on one model may share a dict `today`, so that each scene is looked up once.
    """
    if result.settings is None:
        return ["miralib, which could not yet rehearse"]
    model = model or load(game=experiment.game)
    planned = outline(experiment, model, result.seed)
    reasons = [] if result.settings == settings(experiment, planned, model) else ["its settings"]
    return reasons + [
        name
        for name, numbers in rehearsed(experiment, planned, model, today).items()
        if not (numbers and rehearsal.alike(numbers, result.rehearsal.get(name, ())))
    ]


def rehearsed(
    experiment: Experiment,
    planned: Mapping[str, list[Job]],
    model: Model,
    today: dict[str, rehearsal.Numbers] | None = None,
) -> dict[str, rehearsal.Numbers]:
    """Each scene's numbers. Smoke scale has no finding that could go stale, and so no scenes."""
    if experiment.scale == "smoke":
        return {}
    today = {} if today is None else today
    scenes = rehearsal.scenes((jobs[0] for jobs in planned.values()), model, experiment.game)
    for name in (name for name in scenes if name not in today):
        try:
            today[name] = rehearsal.rehearse(scenes[name])
        except Exception as error:  # a reader's patch may fit only the real shapes
            print(
                f"Cannot rehearse {name}, so the result counts as stale: {error!r}", file=sys.stderr
            )
            today[name] = ()
    return {name: today[name] for name in scenes}


def settings(experiment: Experiment, planned: Mapping[str, list[Job]], model: Model) -> str:
    """A hash of the arms, the measure, the claims and the given weights, with none of our code."""
    parts = [getattr(model, field.name) for field in fields(model)]
    weights = [weights_identity(part) for part in parts if isinstance(part, torch.nn.Module)]
    arms = {name: [_settings(job, weights) for job in jobs] for name, jobs in planned.items()}
    return digest(get_game(experiment.game).version, arms, claimed(experiment))


def _settings(job: Job, weights: list[str]) -> str:
    arm, recipe = job.arm, essentials(job.recipe)
    if arm.codec == "given":
        recipe = {name: x for name, x in recipe.items() if name not in ("codec", *CODEC_FIELDS)}
        given = weights[:1]  # the codec's
    else:
        given = [] if arm.control or job.recipe else weights
    ideas = [fingerprint(code) for code in (arm.block, arm.loss, arm.sampler) if code]
    stages = [*((x, x.identity()) for x in job.further), (job.measure, job.measure.identity())]
    clips = job.clips.start, len(job.clips)
    return digest(
        arm.control, arm.guide, recipe, given, ideas, job.sampling, stages, clips, job.seed
    )
