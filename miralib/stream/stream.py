"""Running matches: keys go in, and frames come out."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miralib.codec import Codec
from miralib.errors import MiraError
from miralib.stream.conditioner import Conditioner, Unreadable
from miralib.stream.engine import Engine
from miralib.stream.inputs import as_absent, as_keys
from miralib.stream.runtime import Runtime
from miralib.stream.sampling import Sampling, StepInputs
from miralib.world import WorldModel, flow


def seeded_generator(seed: int) -> torch.Generator:
    """On the CPU, so that a seed means the same on any device."""
    return torch.Generator().manual_seed(_folded(seed))


def seeds_from(seed: int, count: int) -> range:
    """For a batch of streams that has one `seed`. The next seed's batch is not this one shifted."""
    first = _folded(seed) << 32
    return range(first, first + count)


def _folded(seed: int) -> int:
    """All 64 bits mixed into the low 32, which are all that torch reads."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise MiraError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    high, low = divmod(int(seed), 2**32)
    return (low + high * 0x9E3779B9) % 2**32


class Streams:
    """B matches in one batch. Each is the match that a `Stream` with its seed would be.

    They are primed on latents `z` [B, T, P, rows, columns, channels], with the bool key rows that
    caused them, [B, T, P, 2, 9], or None where those are unknown. A conditioner is also shown the
    `frames` [B, P, F, H, W, 3] that they were made from.
    """

    frames: np.ndarray  # the latest, uint8 [B, P, 2, H, W, 3]
    conditioner_state: Any = None  # the memory of its conditioner, if it has one
    _states: Tensor | None = None  # what that gave for the latent that was drawn last

    @torch.inference_mode()
    def __init__(
        self,
        codec: Codec,
        world: WorldModel,
        sampling: Sampling,
        z: Tensor,
        keys: Tensor | None,
        seeds: Sequence[int],
        runtime: Runtime,
        conditioner: Conditioner | None = None,
        sampler: flow.Sampler | None = None,
        frames: np.ndarray | None = None,
    ) -> None:
        self._rngs = [seeded_generator(seed) for seed in seeds]
        z = z.to(world.head.weight)
        self._shape, self._device = z.shape[2:], z.device
        self.runtime = runtime.on(z.device)
        self._conditioning = world.conditioning
        self.conditioner = conditioner if self._conditioning else None
        absent = torch.full((*z.shape[:2], world.cfg.key_streams), keys is None)
        if keys is None:
            keys = absent.new_zeros(*absent.shape, codec.cfg.time_stride, len(world.cfg.key_names))
        noise = self._noise(2 * z.shape[1])
        keys, absent = keys.to(z.device), absent.to(z.device)
        extra = z.new_zeros(*z.shape[:2], 1, 1, 1, 1)
        if self.conditioner and self._conditioning:
            try:
                states, self.conditioner_state = self.conditioner.prime(z, keys, absent, frames)
            except Unreadable as reason:
                self.conditioner = None
                warnings.warn(str(reason), stacklevel=1)
            else:
                extra, level = self._conditioning(states), sampling.noise_on_previous(True)
                sampling = replace(sampling, previous_noise=level)
        conditioned = self.conditioner is not None
        self.engine = Engine(codec, world, sampling, len(z), self.runtime, sampler, conditioned)
        inputs = StepInputs(keys, absent, noise[:, 0::2], noise[:, 1::2], extra)
        self._fetch(self.engine.prime(z, inputs))

    @torch.inference_mode()
    def draw(self, keys: Tensor, absent: Tensor) -> Tensor:
        """The next latent [B, 1, P, ...], for bool `keys` [B, P, 2, 9] and `absent` [B, P]."""
        previous, noise, context = self._noise(3).split(1, 1)
        keys, absent = (x[:, None].to(self._device).contiguous() for x in (keys, absent))
        extra = noise.new_zeros(len(noise), 1, 1, 1, 1, 1)
        if self.conditioner and self._conditioning:
            states, self.conditioner_state = self.conditioner.advance(
                self.conditioner_state, keys, absent, self._rngs
            )
            extra, self._states = self._conditioning(states), states
        return self.engine.draw(noise, StepInputs(keys, absent, previous, context, extra))

    @torch.inference_mode()
    def show(self, z: Tensor) -> np.ndarray:
        """The frames of the latent that was drawn last. They build on those shown before it."""
        if not self.conditioner or self._states is None:
            return self._fetch(self.engine.decode(z))
        frames = self._fetch(self.engine.decode(z, self.conditioner.for_decoder(self._states)))
        self.conditioner.overlay(frames, self._states)
        return frames

    def fork(self, seeds: Sequence[int] | None = None) -> "Streams":
        """The same matches, to go on by themselves: with the same noise, or with new `seeds`."""
        other = copy.copy(self)
        other.engine, other.frames = self.engine.fork(), self.frames.copy()
        other.conditioner_state = copy.deepcopy(self.conditioner_state)
        other._rngs = [torch.Generator().set_state(rng.get_state()) for rng in self._rngs]
        if seeds is not None:
            other._rngs = [seeded_generator(x) for x, _ in zip(seeds, self._rngs, strict=True)]
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Streams":
        return self.fork()

    def _fetch(self, frames: Tensor) -> np.ndarray:
        self.frames = frames.unflatten(0, (len(self._rngs), -1)).cpu().numpy()
        return self.frames

    def _noise(self, count: int) -> Tensor:
        """[B, count, P, rows, columns, channels]."""
        draws = [torch.randn(self._shape, generator=g) for g in self._rngs for _ in range(count)]
        return torch.stack(draws).unflatten(0, (-1, count)).to(self._device)


class Stream:
    """A running match. `frames` holds the latest two frames, uint8 [P, 2, H, W, 3].

    It is primed on latents `z` [T, P, rows, columns, channels], with the bool key rows that
    caused them, [T, P, 2, 9], or None where those are unknown.
    """

    def __init__(
        self,
        codec: Codec,
        world: WorldModel,
        sampling: Sampling,
        z: Tensor,
        keys: Tensor | None,
        seed: int,
        runtime: Runtime | None = None,
        conditioner: Conditioner | None = None,
        sampler: flow.Sampler | None = None,
        frames: np.ndarray | None = None,
    ) -> None:
        rows, runtime = None if keys is None else keys[None], runtime or Runtime()
        clips = None if frames is None else frames[None]
        self._batch = Streams(
            codec, world, sampling, z[None], rows, [seed], runtime, conditioner, sampler, clips
        )
        self._key_shape = (world.cfg.key_streams, codec.cfg.time_stride, len(world.cfg.key_names))
        self.frames: np.ndarray = self._batch.frames[0]

    def step(self, keys: Any, absent: Iterable[int] = ()) -> np.ndarray:
        """Frames T and T + 1, uint8 [P, 2, H, W, 3].

        `keys` is [P, 2, 9], the rows T - 1 and T that cause them, or [P, 9] to hold keys over
        both. The model drives the players listed in `absent`, whose keys are ignored.
        """
        players, rows, count = self._key_shape
        held = as_keys(keys, self._key_shape, (players, count)).view(1, players, -1, count)
        z = self._batch.draw(held.expand(-1, -1, rows, -1), as_absent(absent, players)[None])
        self.frames = self._batch.show(z)[0]
        return self.frames

    @torch.inference_mode()
    def remember_latest(self) -> None:
        """Make the pass that writes the latest latent into the cache now, not in the next step."""
        self._batch.engine.remember_latest()

    def fork(self, seed: int | None = None) -> "Stream":
        """A stream that goes on from this moment by itself. `copy.deepcopy` makes one too.

        For the same keys it gives exactly the same frames, unless it gets a new `seed` for its
        noise. The two share the model, so a fork costs only a copy of the caches.
        """
        other = copy.copy(self)
        other._batch = self._batch.fork(None if seed is None else [seed])
        other.frames = other._batch.frames[0]
        return other

    @property
    def conditioner_state(self) -> Any:
        """The whole memory of its conditioner, as a batch of one. None if it has none."""
        return self._batch.conditioner_state

    @property
    def state(self) -> np.ndarray:
        """What its conditioner holds of the match. Set it to change the match."""
        return self._conditioner().get_state(self._batch.conditioner_state)

    @state.setter
    def state(self, values: Any) -> None:
        batch = self._batch
        batch.conditioner_state = self._conditioner().set_state(batch.conditioner_state, values)

    def _conditioner(self) -> Conditioner:
        if self._batch.conditioner is None:
            raise MiraError("This stream has no guide, and so no state.")
        return self._batch.conditioner
