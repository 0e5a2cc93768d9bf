"""One latent at a time: remember the last, denoise the next, decode it."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from miralib.codec import Codec, to_uint8
from miralib.layers import Cache
from miralib.stream.replay import Replay
from miralib.stream.runtime import Runtime
from miralib.stream.sampling import Sampling, StepInputs
from miralib.world import WorldModel, flow

PRIMED_TOKENS = 2048  # at a time, which bounds the memory that priming takes


def velocity(
    world: WorldModel, cache: Cache, previous: Tensor, inputs: StepInputs, sampling: Sampling
) -> flow.Velocity:
    """The field for the latents after `previous` [B, T, P, rows, columns, channels]."""
    previous = previous + sampling.previous_noise * inputs.previous_noise
    keys, absent, extra = inputs.keys, inputs.absent, inputs.extra
    return partial(world, previous=previous, keys=keys, absent=absent, cache=cache, extra=extra)


def remember(v: flow.Velocity, z: Tensor, noise: Tensor, sampling: Sampling) -> None:
    """Run finished latents `z` once more, for the keys and values that they leave in the cache."""
    tau = z.new_full(z.shape[:2], 1 - sampling.context_noise)
    v(flow.interpolate(noise, z, tau), tau, 0 * tau)


def draw(
    world: WorldModel,
    rings: Tensor,
    position: Tensor,
    noise: Tensor,
    latest: Tensor,
    before: Tensor,
    *inputs: Tensor,
    sampling: Sampling,
    sampler: flow.Sampler | None,
    remembered: bool = False,
) -> Tensor:
    """Remember the `latest` latent, and turn `noise` [B, 1, P, ...] into the one after it.

    `inputs` are the `StepInputs` of the two. The latest is not usually `remembered` in its own
    step, so that a replay can give that pass and the next one matrix product for each weight.
    """
    then, now = StepInputs(*inputs[: len(inputs) // 2]), StepInputs(*inputs[len(inputs) // 2 :])
    if not remembered:
        v = velocity(world, Cache(rings, position - 1), before, then, sampling)
        remember(v, latest, then.context_noise, sampling)

    v = velocity(world, Cache(rings, position), latest, now, sampling)
    times = flow.linear_quadratic(sampling.steps, sampling.knee)
    return (sampler or flow.integrate)(v, noise, times, noise.shape[:2])


def decode(
    codec: Codec, rings: Tensor, position: Tensor, z: Tensor, extra: Tensor | None = None
) -> Tensor:
    """Latents [B, T, P, ...] to the frames of the last one, uint8 [B * P, 2, H, W, 3]."""
    pixels = codec.decode(z.transpose(1, 2).flatten(0, 1), Cache(rings, position), extra)
    return to_uint8(pixels[:, -codec.cfg.time_stride :])


class Engine:
    """The past of `batch` streams, and the steps that go on from it."""

    # The latest latent [B, 1, P, rows, columns, channels], the one before it, and its `StepInputs`.
    latest: tuple[Tensor, ...]
    remembered = False  # `remember_latest` has been called for it

    def __init__(
        self,
        codec: Codec,
        world: WorldModel,
        sampling: Sampling,
        batch: int,
        runtime: Runtime,
        sampler: flow.Sampler | None = None,
        conditioned: bool = False,
    ) -> None:
        self.codec, self.world, self.sampling, self.sampler = codec, world, sampling, sampler
        self.runtime = runtime = runtime.on(world.head.weight.device)
        self.world_cache = world.stack.new_cache(batch, runtime.dtype)
        self.decoder_cache = Cache(torch.zeros(0))  # a codec of pixels has no decoder
        if not codec.raw:
            self.decoder_cache = codec.stack.new_cache(batch * world.cfg.players, runtime.dtype)
        self.replays: dict[nn.Module, Replay] = {}
        if runtime.kernels != "reference" and world.head.weight.device.type in ("cpu", "cuda"):
            if sampler is None:
                settings = runtime, batch, sampling
                self.replays[world] = Replay.shared(world, settings, runtime.compile)
            if not codec.raw:
                decoding = runtime, batch, conditioned
                self.replays[codec] = Replay.shared(codec, decoding, runtime.compile)

    def prime(self, z: Tensor, inputs: StepInputs) -> Tensor:
        """Remember real latents `z` [B, T, P, ...], and return the last one's frames."""
        previous, length = self.world.shifted(z), PRIMED_TOKENS // z[:, 0, ..., 0].numel()
        parts = (x.split(max(1, length), 1) for x in (z, previous, *inputs))
        with self.runtime.computing(z.device):
            for some, before, *rest in zip(*parts, strict=True):
                now = StepInputs(*rest)
                v = velocity(self.world, self.world_cache, before, now, self.sampling)
                remember(v, some, now.context_noise, self.sampling)
                self.world_cache.advance(some.shape[1])
                frames = decode(self.codec, *_state(self.decoder_cache), some)
                self.decoder_cache.advance(some.shape[1] * self.codec.cfg.time_fold)
        self.latest = tuple(x[:, -1:].clone() for x in (z, previous, *inputs))
        return frames

    def draw(self, noise: Tensor, inputs: StepInputs) -> Tensor:
        """The next latent, from `noise` [B, 1, P, rows, columns, channels]."""
        step = partial(draw, sampling=self.sampling, sampler=self.sampler)
        tensors = noise, *self.latest, *inputs
        if self.remembered:  # a replay would remember it again
            with self.runtime.computing(noise.device):
                z = step(self.world, *_state(self.world_cache), *tensors, remembered=True)
        else:
            z = self._run(step, self.world, self.world_cache, *tensors)
        self.world_cache.advance()
        self.remembered = False
        self.latest = z, self.latest[0], *(x.clone() for x in inputs)
        return z

    def remember_latest(self) -> None:
        """Make that pass now and not in the next step, for a hook that belongs to this latent."""
        z, before, *rest = self.latest
        inputs, cache = StepInputs(*rest), self.world_cache
        with self.runtime.computing(z.device):
            past = Cache(cache.rings, cache.position - 1)
            v = velocity(self.world, past, before, inputs, self.sampling)
            remember(v, z, inputs.context_noise, self.sampling)
        self.remembered = True

    def decode(self, z: Tensor, extra: Tensor | None = None) -> Tensor:
        """[B, 1, P, ...] to uint8 [B * P, 2, H, W, 3]. `extra` is as in `Codec.decode`."""
        inputs = (z,) if extra is None else (z, extra)
        frames = self._run(decode, self.codec, self.decoder_cache, *inputs)
        self.decoder_cache.advance(self.codec.cfg.time_fold)
        return frames

    def _run(
        self, step: Callable[..., Tensor], network: nn.Module, cache: Cache, *inputs: Tensor
    ) -> Tensor:
        if replay := self.replays.get(network):
            step = partial(replay, step)
        with self.runtime.computing(inputs[0].device):
            return step(network, *_state(cache), *inputs)

    def fork(self) -> "Engine":
        """With a past of its own, and the same networks."""
        other = copy.copy(self)
        other.world_cache, other.decoder_cache = (
            Cache(cache.rings.clone(), cache.position)
            for cache in (self.world_cache, self.decoder_cache)
        )
        return other


def _state(cache: Cache) -> tuple[Tensor, Tensor]:
    """With the position as a tensor, every step makes the same operations."""
    return cache.rings, torch.as_tensor(cache.position)
