"""One latent at a time: denoise it against the cache, remember it, decode it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miralib.codec import Codec, to_uint8
from miralib.config import Amount, Count, Share, config
from miralib.errors import MiraError
from miralib.keys import KEYS
from miralib.stream.inputs import as_absent, as_keys
from miralib.world import WorldModel, flow


@config
class Sampling:
    steps: Count = 8
    knee: Share = 0.025  # the flow time at which the schedule turns from linear to quadratic
    context_noise: Share = 0.0  # latents are remembered at flow time 1 - context_noise
    previous_noise: Amount = 0.0  # added to the previous latent, for a model that reads it


class Stream:
    """A running match. `frames` holds the latest two frames, uint8 [P, 2, H, W, 3].

    It is primed on latents `z` [T, P, rows, columns, channels], with the bool key rows that
    caused them, [T, P, 2, 9], or None where those are unknown.
    """

    frames: np.ndarray

    @torch.inference_mode()
    def __init__(
        self,
        codec: Codec,
        world: WorldModel,
        sampling: Sampling,
        z: Tensor,
        keys: Tensor | None,
        seed: int,
    ) -> None:
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise MiraError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
        self._codec, self._world, self._sampling = codec, world, sampling
        self._times = flow.linear_quadratic(sampling.steps, sampling.knee)
        self._rng = torch.Generator().manual_seed(int(seed))  # on the CPU: one seed, any device
        self._key_shape = (world.cfg.players, codec.cfg.time_stride, len(KEYS))
        self._world_cache = world.stack.new_cache(1)
        self._decoder_cache = codec.stack.new_cache(world.cfg.players)
        z = z.to(world.head.weight)[:, None, None]
        self._previous = world.shifted(z[0])
        absent = torch.full((world.cfg.players,), keys is None)
        if keys is None:
            keys = torch.zeros(len(z), *self._key_shape, dtype=torch.bool)
        for latent, rows in zip(z, keys, strict=True):
            self._keep(latent, self._velocity(rows, absent))

    @torch.inference_mode()
    def step(self, keys: Any, absent: Iterable[int] = ()) -> np.ndarray:
        """Frames T and T + 1, uint8 [P, 2, H, W, 3].

        `keys` is [P, 2, 9], the rows T - 1 and T that cause them, or [P, 9] to hold keys over
        both. The model drives the players listed in `absent`, whose keys are ignored.
        """
        players, rows, count = self._key_shape
        held = as_keys(keys, self._key_shape, (players, count)).view(players, -1, count)
        v = self._velocity(held.expand(-1, rows, -1), as_absent(absent, players))
        self._keep(flow.integrate(v, self._noise(), self._times, (1, 1)), v)
        return self.frames

    def _noise(self) -> Tensor:
        return torch.randn(self._previous.shape, generator=self._rng).to(self._previous)

    def _velocity(self, keys: Tensor, absent: Tensor) -> flow.Velocity:
        """The velocity field of the next latent."""
        previous = self._previous + self._sampling.previous_noise * self._noise()
        keys, absent = (x[None, None].to(previous.device) for x in (keys, absent))
        cache = self._world_cache
        return partial(self._world, previous=previous, keys=keys, absent=absent, cache=cache)

    def _keep(self, z: Tensor, v: flow.Velocity) -> None:
        """Make the finished latent `z` [1, 1, P, ...] part of the past, and show it."""
        tau = z.new_full((1, 1), 1 - self._sampling.context_noise)
        v(flow.interpolate(self._noise(), z, tau), tau, 0 * tau)  # for its keys and values alone
        self._world_cache.advance()
        self._previous = z
        pixels = self._codec.decode(z[0].transpose(0, 1), self._decoder_cache)
        self._decoder_cache.advance()
        self.frames = to_uint8(pixels).cpu().numpy()
