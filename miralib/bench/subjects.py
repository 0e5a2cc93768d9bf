"""The models that are timed: trained ones, and random ones of any shape."""

from dataclasses import replace
from typing import Any

import torch

from miralib.codec import Codec, CodecConfig
from miralib.config import changed
from miralib.model import Model, Opening
from miralib.stream import Runtime, Sampling
from miralib.world import WorldConfig, WorldModel


def random_model(
    codec: CodecConfig,
    world: WorldConfig,
    sampling: Sampling,
    runtime: Runtime,
    device: torch.device,
) -> Model:
    """Its opening fills the window, so that its first step costs what all later ones do."""
    window = world.stack.window
    z = torch.randn(window, world.players, *codec.grid, codec.channels)
    keys = torch.rand(window, world.key_streams, codec.time_stride, len(world.key_names)) < 0.3
    opening = Opening(z, keys, None, 0)
    with device:
        return Model(Codec(codec), WorldModel(world, codec), sampling, opening, runtime)


def reshaped(
    model: Model, world: dict[str, Any] | None = None, codec: dict[str, Any] | None = None
) -> Model:
    """A random model like `model`, but for some changes to its configs."""
    return random_model(
        changed(model.codec.cfg, codec or {}),
        changed(model.world.cfg, world or {}),
        model.sampling,
        model.runtime,
        model.codec.latent_std.device,
    )


def running(model: Model, **runtime: Any) -> Model:
    return replace(model, runtime=changed(model.runtime, runtime))


def shape(model: Model) -> dict[str, Any]:
    stack, codec = model.world.cfg.stack, model.codec.cfg
    return {
        **{n: getattr(stack, n) for n in ("width", "layers", "heads", "kv_heads", "time_every")},
        "latent_channels": codec.channels,
        "grid": list(codec.grid),
        "players": model.players,
        "window": stack.window,
        "steps": model.sampling.steps,
        "context_noise": model.sampling.context_noise,
    }
