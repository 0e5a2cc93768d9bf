"""What is checked before anything is trained: equal budgets, and judges that are impartial."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from miralib.codec import resnet
from miralib.errors import MiraError
from miralib.experiments.definition import Experiment
from miralib.experiments.plan import Job, outline
from miralib.experiments.training import check_storable
from miralib.game import ARENA, check_arena, game_of
from miralib.layers import Stack
from miralib.model import Model
from miralib.training import Recipe
from miralib.world import WorldModel

FLOPS_SLACK = 0.05  # whole steps cannot make two budgets exactly equal
PERCEPTUAL = {"resnet18": resnet.NAME}


def budget(job: Job) -> dict[str, int] | None:
    """The updates and the arithmetic of one seed, or None if the arm is not trained here.

    FLOPs are 6 for each weight of a transformer and each token that it trains on, those of a
    reader's block too. The frozen networks, attention's own products, the critic and a loss term's
    own passes are not counted. Further training is counted in updates alone.
    """
    found = _budget(job, job.recipe) if job.recipe else None
    if not job.further:
        return found
    steps = sum(stage.steps for stage in job.further) + (found["world_steps"] if found else 0)
    return {"codec_steps": found["codec_steps"] if found else 0, "world_steps": steps}


def _budget(job: Job, recipe: Recipe) -> dict[str, int]:
    cells = recipe.codec.grid[0] * recipe.codec.grid[1]
    plans = [] if job.arm.codec == "given" else list(recipe.codec_stages.values())
    with torch.device("meta"):
        decoder = _weights(Stack(recipe.codec.decoder, 1, (1, 1), 1, False))
        world = _weights(
            WorldModel(replace(recipe.world, players=1), recipe.codec, job.arm.block).stack
        )
    codec_steps = sum(plan.fit.steps for plan in plans)
    places = math.prod(recipe.codec.decoder_grid) * recipe.codec.time_fold
    stages = recipe.stages if job.arm.world else ()
    views = sum(s.fit.steps * s.fit.batch * s.latents * s.players for s in stages)
    work = decoder * places * sum(p.fit.steps * p.fit.batch * p.latents for p in plans)
    work += world * cells * views
    steps = sum(stage.fit.steps for stage in stages)
    return {"codec_steps": codec_steps, "world_steps": steps, "flops": 6 * work}


def check(experiment: Experiment, planned: Mapping[str, list[Job]], model: Model) -> None:
    _check_game(experiment, planned, model)
    if experiment.budget != 1:  # rounding each stage may part equal budgets by a step
        planned = outline(replace(experiment, budget=1), model, 0)
    firsts = {name: seeds[0] for name, seeds in planned.items() if not seeds[0].arm.control}
    if sharing := [name for name, job in firsts.items() if job.arm.codec == "given"]:
        check_storable(model.codec, f"the arm {sharing[0]!r}")
    budgets = {name: budget(job) for name, job in firsts.items()}
    used = set().union(*(_built_on(job.recipe, model) for job in firsts.values()))
    for claim in experiment.claims:
        for _, score in claim.terms:
            if (judge := experiment.columns[score].judge) in used and not claim.aside:
                raise MiraError(
                    f"{score!r} cannot judge {claim.says!r}: an arm was built on, or trained "
                    f"against, its network {judge}."
                )
        spent = {arm: budgets[arm] for arm, _ in claim.terms if arm in budgets}
        if claim.budget != "varied" and not _equal(list(spent.values()), claim.budget):
            raise MiraError(f"The arms of {claim.says!r} need equal {claim.budget}: {spent}.")


def _check_game(experiment: Experiment, planned: Mapping[str, list[Job]], model: Model) -> None:
    name, game = experiment.name, experiment.game
    if game == ARENA and model.game is None:
        check_arena(model, "An experiment")
    if (learned := game_of(model, "An experiment").name) != game:
        raise MiraError(
            f"{name} was set up for the {game}, and the given model learned the {learned}. "
            f'Give `--game {learned}`, or in Python `game="{learned}"`.'
        )
    for arm, (job, *_) in planned.items():
        if job.recipe and job.recipe.data and (other := job.recipe.data.game) != game:
            raise MiraError(f"{name} is scored on the {game}, but {arm!r} trains on the {other}.")


def _equal(budgets: list[dict[str, int] | None], kind: str) -> bool:
    known = [each for each in budgets if each]
    if len(known) < len(budgets) or not known:  # the given model's budget equals only its own
        return not known
    if kind == "steps":
        return len({each["codec_steps"] + each["world_steps"] for each in known}) == 1
    flops = [each.get("flops", 0) for each in known]
    return 0 < max(flops) <= (1 + FLOPS_SLACK) * min(flops)


def _built_on(recipe: Recipe | None, model: Model) -> set[str]:
    """A model's folder need not say which losses trained it, so it is taken to have had all."""
    if recipe is None:
        return {model.codec.cfg.extractor, *PERCEPTUAL.values(), "lpips"}
    losses = (stage.loss.perceptual for stage in recipe.codec_stages.values())
    return {recipe.codec.extractor, *(PERCEPTUAL.get(name, name) for name in losses)}


def _weights(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())
