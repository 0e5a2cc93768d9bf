"""Run the world model's own modules over a real clip, so that hooks can watch them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from miralib.data import Clip
from miralib.model import Model, encode_clip
from miralib.stream import Runtime
from miralib.stream.inputs import as_frames
from miralib.world import flow


def plain(model: Model) -> Model:
    """The transformer with no guide to tell it the state, in PyTorch's own fp32.

    A hook then changes nothing, not even the rounding, as it would by stopping a replay.
    """
    return replace(model, guide=None, runtime=Runtime(kernels="reference"))


def encode(model: Model, clip: Clip) -> tuple[Tensor, Tensor]:
    """A batch of one: latents [1, T, P, rows, columns, channels] and keys [1, T, P, 2, 9]."""
    frames = as_frames(clip.frames, model.players, model.size)
    z, keys = encode_clip(model.codec, frames, torch.from_numpy(clip.keys), clip.keys.shape[1])
    assert keys is not None
    return z[None], keys[None].to(z.device)


def velocity(model: Model, z: Tensor, keys: Tensor) -> flow.Velocity:
    """The world model's field over a whole clip, of true latents `z`, with no player absent."""
    absent = torch.zeros(keys.shape[:3], dtype=torch.bool, device=z.device)
    return partial(model.world, previous=model.world.shifted(z), keys=keys, absent=absent)


def last_noised(z: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """`z` with its last latent at flow time `tau`, and all times [1, T]. The noise never varies."""
    times = z.new_ones(z.shape[:2])
    times[:, -1] = tau
    noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
    return flow.interpolate(noise, z, times), times
