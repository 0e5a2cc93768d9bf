"""Refuse a recipe that is too large for any machine, or for this one, before it begins."""

from typing import TYPE_CHECKING

import torch

from miralib import limits, ranks
from miralib.codec import CodecConfig
from miralib.training.codec import CodecStage
from miralib.training.world import WorldStage
from miralib.world import WorldConfig

if TYPE_CHECKING:
    from miralib.recipes.recipe import Recipe

# The fewest bytes that training keeps: for a weight (itself, its gradient, a moment and the
# average), for a pixel (the true one, the decoded one and their gradient), and for each unit of a
# token's width in each layer.
WEIGHT_BYTES, PIXEL_BYTES = 16, 36
ACTIVATION_BYTES, RECOMPUTED_BYTES = 16, 2


def _pixels(stage: CodecStage, codec: CodecConfig) -> int:
    return stage.fit.batch * stage.latents * codec.time_stride * codec.size[0] * codec.size[1]


def _tokens(stage: WorldStage, codec: CodecConfig) -> int:
    latents = max(stage.fit.batch * stage.latents, stage.critic.rollouts if stage.critic else 0)
    return latents * limits.tokens(codec, stage.players)


def check_limits(recipe: "Recipe") -> None:
    codec = recipe.codec
    limits.check_model(codec, recipe.world)
    for name, plan in recipe.codec_stages.items():
        pixels = _pixels(plan, codec)
        limits.at_most(f"the pixels of a batch in {name!r}", pixels, limits.MAX_BATCH_PIXELS)
    batches = {stage.name: _tokens(stage, codec) for stage in recipe.stages}
    if guide := recipe.guide:
        for name, part, views in (("reader", guide.reader, 1), ("tracker", guide.tracker, 4)):
            batches[name] = part.fit.batch * part.latents * limits.tokens(codec, views)
        for name, motion in (("dynamics", guide.dynamics), ("driver", guide.driver)):
            batches[name] = motion.fit.batch * motion.latents
        if guide.lens:
            batches["lens"] = guide.lens.fit.batch * limits.tokens(codec, 1)
    for name, count in batches.items():
        limits.at_most(f"the tokens of a batch in {name!r}", count, limits.MAX_BATCH_TOKENS)


def check_memory(
    codec: CodecConfig,
    world: WorldConfig,
    codec_stages: dict[str, CodecStage],
    stages: list[WorldStage],
    device: torch.device,
    sharded: bool,
    recompute: bool,
) -> None:
    """By what one process is sure to need for each stage. `sharded` ranks share the weights."""
    processes, activation = ranks.world_size(), RECOMPUTED_BYTES if recompute else ACTIVATION_BYTES
    weight = max(4, WEIGHT_BYTES / processes) if sharded else WEIGHT_BYTES
    needs = {}
    for name, plan in codec_stages.items():
        drawn = plan.fit.batch * plan.latents * codec.decoder_grid[0] * codec.decoder_grid[1]
        kept = activation * drawn * codec.decoder.width * codec.decoder.layers
        batch = PIXEL_BYTES * _pixels(plan, codec) + kept
        needs[name] = weight * limits.codec_weights(codec) + batch / processes
    for stage in stages:
        batch = activation * _tokens(stage, codec) * world.stack.width * world.stack.layers
        needs[stage.name] = weight * limits.world_weights(world, codec) + batch / processes
    for name, least in needs.items():
        limits.check_memory(f"With this batch and these sizes, stage {name!r}", least, device)
