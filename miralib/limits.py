"""Limits on the products of sizes, each of which `miralib.config` limits alone.

They lie well above the paper's model, and are checked before anything is allocated. What is within
them may still be too large for one machine, which `check_memory` tells.
"""

from typing import TYPE_CHECKING

import psutil
import torch

from miralib.errors import MiraError

if TYPE_CHECKING:
    from miralib.codec import CodecConfig
    from miralib.layers import StackConfig
    from miralib.world import WorldConfig

MAX_WEIGHTS = 20 * 10**9  # of one network
MAX_TOKENS = 2**14  # of one latent, in all its views
MAX_CACHE = 2**33  # values that a stream remembers
MAX_BATCH_TOKENS = 2**25
MAX_BATCH_PIXELS = 2**33


def at_most(what: str, count: float, limit: int) -> None:
    if count > limit:
        raise MiraError(f"{what} come to {count:,.0f}, over the limit of {limit:,}")


def stack_weights(cfg: "StackConfig") -> float:
    """Those of the matrices that every block has, so a little less than all."""
    return cfg.layers * cfg.width**2 * (2 + 2 * cfg.kv_heads / cfg.heads + 3 * cfg.mlp)


def cache_values(cfg: "StackConfig", tokens: int) -> int:
    """The keys and values of the window, in the layers that attend over time."""
    timed = len(range(0, cfg.layers, cfg.time_every))
    return 2 * timed * cfg.window * tokens * cfg.width * cfg.kv_heads // cfg.heads


def codec_weights(cfg: "CodecConfig") -> float:
    """Of its large matrices: the bottleneck, the decoder's blocks, and the layers around those."""
    if cfg.features == "pixels":
        return 0
    cell = cfg.time_stride * cfg.space_stride**2 * cfg.extractor_width / cfg.folds
    ends = (cfg.channels + cfg.token_values / 4) / cfg.folds * cfg.decoder.width
    return cell * cfg.channels / cfg.folds + stack_weights(cfg.decoder) + ends


def world_weights(cfg: "WorldConfig", codec: "CodecConfig") -> float:
    """Of its large matrices: the blocks, and the layers that read and write latents."""
    inputs = (1 + cfg.previous**2) * codec.channels * (cfg.input_rank or cfg.stack.width)
    return inputs + stack_weights(cfg.stack) + codec.channels * cfg.stack.width


def tokens(codec: "CodecConfig", views: int) -> int:
    """In one latent."""
    return views * codec.grid[0] * codec.grid[1]


def check_model(codec: "CodecConfig", world: "WorldConfig") -> None:
    count, drawn = tokens(codec, world.players), codec.decoder_grid[0] * codec.decoder_grid[1]
    at_most("the codec's weights", codec_weights(codec), MAX_WEIGHTS)
    at_most("the world model's weights", world_weights(world, codec), MAX_WEIGHTS)
    at_most("the tokens of a latent", max(count, drawn), MAX_TOKENS)
    remembered = cache_values(world.stack, count) + cache_values(
        codec.decoder, world.players * drawn
    )
    at_most("the values in a stream's windows", remembered, MAX_CACHE)


def memory(device: torch.device) -> int:
    """The bytes that `device` has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def check_memory(what: str, least: float, device: torch.device) -> None:
    """Refuse what needs more bytes than there are, which the system would answer with a kill."""
    if least > (have := memory(device)):
        raise MiraError(
            f"{what} needs {least / 1e9:,.1f} GB or more, and the device {device} has "
            f"{have / 1e9:,.1f} GB."
        )
