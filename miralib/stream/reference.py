"""One latent at a time, as plainly as can be: denoise it, remember it, decode it."""

from functools import partial

from torch import Tensor

from miralib.codec import Codec, to_uint8
from miralib.stream.sampling import Sampling, StepInputs
from miralib.world import WorldModel, flow


class Reference:
    """The stream as the paper has it. `Fast` has the same methods, and is tested against this."""

    def __init__(
        self,
        codec: Codec,
        world: WorldModel,
        sampling: Sampling,
        batch: int,
        sampler: flow.Sampler | None = None,
    ) -> None:
        self.sampler = sampler
        self.codec, self.world, self.sampling = codec, world, sampling
        self.times = flow.linear_quadratic(sampling.steps, sampling.knee)
        self.world_cache = world.stack.new_cache(batch)
        self.decoder_cache = None if codec.raw else codec.stack.new_cache(batch * world.cfg.players)

    def prime(self, z: Tensor, given: StepInputs) -> Tensor:
        """Remember real latents `z` [B, T, P, ...], and return the last one's frames."""
        self.previous = self.world.shifted(z[:, :1])
        for t in range(z.shape[1]):
            now = StepInputs(*(part[:, t : t + 1] for part in given))
            self.keep(z[:, t : t + 1], self.velocity(now), now)
            frames = self.decode(z[:, t : t + 1])
        return frames

    def draw(self, noise: Tensor, given: StepInputs) -> Tensor:
        """Turn `noise` [B, 1, P, rows, columns, channels] into the next latent."""
        v = self.velocity(given)
        z = (self.sampler or flow.integrate)(v, noise, self.times, noise.shape[:2])
        self.keep(z, v, given)
        return z

    def velocity(self, given: StepInputs) -> flow.Velocity:
        previous = self.previous + self.sampling.previous_noise * given.previous_noise
        return partial(
            self.world,
            previous=previous,
            keys=given.keys,
            absent=given.absent,
            cache=self.world_cache,
            extra=given.extra,
        )

    def keep(self, z: Tensor, v: flow.Velocity, given: StepInputs) -> None:
        """Make the finished latent `z` part of the past."""
        tau = z.new_full(z.shape[:2], 1 - self.sampling.context_noise)
        v(flow.interpolate(given.context_noise, z, tau), tau, 0 * tau)  # for its keys and values
        self.world_cache.advance()
        self.previous = z

    def decode(self, z: Tensor) -> Tensor:
        """[B, 1, P, ...] to uint8 [B * P, 2, H, W, 3]."""
        pixels = self.codec.decode(z.flatten(0, 2)[:, None], self.decoder_cache)
        if self.decoder_cache:
            self.decoder_cache.advance()
        return to_uint8(pixels)
