"""Gradient guidance: while a video is denoised, push it towards less surprise."""

from bisect import bisect
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.codec import to_uint8
from miralib.config import Amount, Count, config
from miralib.errors import MiraError
from miralib.model import Model, encode_clip
from miralib.reward.surprise import Predictor, Windows, surprise
from miralib.stream.inputs import as_frames, as_future_keys
from miralib.stream.stream import seeded_generator
from miralib.world import flow
from miralib.world.conditioning import keys_by_latent


@config
class Steering:
    whole: bool = False  # denoise all the future together, and not latent by latent
    scale: Amount = 0.1  # the size of the gradient that is taken off the velocity
    every: Count = 1  # sampling steps from one gradient to the next
    context: Amount = 1.0  # above 1, go further from what would be drawn with no past
    windows: Windows = Windows()  # latent by latent, only their context counts


def steer(
    model: Model,
    frames: Any,
    keys: Any,
    predictor: Predictor,
    cfg: Steering | None = None,
    view: int = 0,
    seed: int = 0,
) -> np.ndarray:
    """Uint8 [P, n, H, W, 3] after `frames` [P, T, H, W, 3], for `keys` [P, T + n, 9].

    The reward sees one `view`. The transformer works alone, without any guide.
    """
    cfg, stride = cfg or Steering(), model.codec.cfg.time_stride
    frames = as_frames(frames, model.players, model.size)
    rows = as_future_keys(
        np.asarray(keys)[None],
        model.key_streams,
        frames.shape[1],
        stride,
        len(model.key_names),
    )[0]
    if cfg.whole and model.world.cfg.previous:
        raise MiraError("A whole clip needs a model that does not read the previous clean latent.")
    if view not in range(model.players):
        raise MiraError(f"view must be from 0 to {model.players - 1}, not {view!r}.")
    lead, ahead = cfg.windows.context // stride, (rows.shape[1] - frames.shape[1]) // stride
    fewest = max(lead + 1, model.world.cfg.stack.window)
    z, causes = encode_clip(model.codec, frames, rows[:, : frames.shape[1]], fewest)
    if len(z) < fewest:
        raise MiraError(f"{frames.shape[1]} frames are too few: this needs {fewest * stride}.")
    assert causes is not None
    causes = torch.cat([causes, keys_by_latent(rows[:, -ahead * stride - stride :], stride)[1:]])
    z, rng = z[None], seeded_generator(seed)
    for count in [ahead] if cfg.whole else [1] * ahead:
        pressed = causes[None, : z.shape[1] + count].to(z.device)
        z = torch.cat([z, _denoise(model, z, pressed, predictor, cfg, view, rng)], 1)
    with torch.no_grad():
        return (
            to_uint8(model.codec.decode(z[0].transpose(0, 1))[:, -ahead * stride :]).cpu().numpy()
        )


def _denoise(
    model: Model,
    past: Tensor,
    keys: Tensor,
    predictor: Predictor,
    cfg: Steering,
    view: int,
    rng: torch.Generator,
) -> Tensor:
    """The latents [1, n, P, ...] after `past` [1, T, P, ...], for `keys` [1, T + n, P, 2, 9]."""
    world, sampling, stride = model.world, model.sampling, model.codec.cfg.time_stride
    count, seen = keys.shape[1] - past.shape[1], world.cfg.stack.window - 1
    z, blur, static = (
        torch.randn(1, n, *past.shape[2:], generator=rng).to(past) for n in (count, seen, seen + 1)
    )
    keys = keys[:, -seen - count :]
    absent = keys.new_zeros(keys.shape[:3])

    def velocity(z: Tensor, tau: Tensor, delta: Tensor, remembering: bool) -> Tensor:
        """With no past, the context is pure noise, as diffusion forcing has taught it."""
        then = (1 - sampling.context_noise) * remembering
        clip = torch.cat([torch.lerp(blur, past[:, past.shape[1] - seen :], then), z], 1)
        previous = past[:, -seen - 1 :] + sampling.previous_noise * static
        if not remembering:
            previous = world.shifted(previous[:, :1]).expand_as(previous)
        tau, delta = F.pad(tau, (seen, 0), value=then), F.pad(delta, (seen, 0))
        return world(clip, tau, delta, previous=previous, keys=keys, absent=absent)[:, seen:]

    def cost(clean: Tensor) -> Tensor:
        context = cfg.windows.context
        latents = torch.cat([past[:, -context // stride - 1 :], clean], 1)[:, :, view]
        pixels = model.codec.decode(latents)[:, stride:]
        chunk = Windows(window=context + stride, context=context)
        return surprise(predictor, pixels, cfg.windows if cfg.whole else chunk).mean()

    def steered(z: Tensor, tau: Tensor, delta: Tensor) -> Tensor:
        step = bisect(tau.new_tensor(times).tolist(), tau[0, 0].item()) - 1
        guiding = cfg.scale > 0 and step % cfg.every == 0
        with torch.set_grad_enabled(guiding):
            z = z.detach().requires_grad_(guiding)
            v = velocity(z, tau, delta, True)
            if cfg.context != 1:
                v = torch.lerp(velocity(z, tau, delta, False), v, cfg.context)
            if guiding:  # scaled to unit size, so that one `scale` suits any reward
                (slope,) = torch.autograd.grad(cost(z + flow.broadcast(1 - tau, z) * v), z)
                v = v - cfg.scale * slope / (slope[:, :, view].square().mean().sqrt() + 1e-12)
        return v.detach()

    times = flow.linear_quadratic(sampling.steps, sampling.knee)
    return (model.sampler or flow.integrate)(steered, z, times, z.shape[:2])
