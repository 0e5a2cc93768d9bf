"""The stream's fast path. It computes what `Reference` does, in fewer and larger operations.

A finished latent is written into the cache in the same batch as the next latent's first pass. What
no pass changes is worked out once a step: the keys, the previous latent and every AdaLN.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.codec import Codec, to_uint8
from miralib.stream.cuda import launcher
from miralib.stream.runtime import Runtime
from miralib.stream.sampling import Sampling, StepInputs
from miralib.stream.stack import StreamedStack
from miralib.world import WorldModel, flow

PRIMED_TOKENS = 2048  # at a time, which bounds the memory that priming takes


class Fast:
    def __init__(
        self, codec: Codec, world: WorldModel, sampling: Sampling, batch: int, runtime: Runtime
    ) -> None:
        self.codec, self.world, self.sampling = codec, world, sampling
        self.stack = StreamedStack(world.stack, batch, runtime)
        passes = [
            (s, t - s) for s, t in pairwise(flow.linear_quadratic(sampling.steps, sampling.knee))
        ]
        self.deltas = [delta for _, delta in passes]
        times = world.head.weight.new_tensor([*passes, (1 - sampling.context_noise, 0)])
        self.taus = times[:, 0]
        self.times = world.time(times[:, :1], times[:, 1:])  # [steps + 1, 1, 1, width]
        self.sample = launcher(self._sample, self.stack.cache.rings, runtime.compile)
        if not codec.raw:
            self.decoder = StreamedStack(codec.stack, batch * world.cfg.players, runtime)
            self.show = launcher(self._show, self.decoder.cache.rings, runtime.compile)

    def prime(self, z: Tensor, given: StepInputs) -> Tensor:
        """Remember real latents `z` [B, T, P, ...], and return the last one's frames."""
        previous = self.world.shifted(z) + self.sampling.previous_noise * given.previous_noise
        x = self._tokens(self._noised(z, given), self.world.known(previous) + given.extra)
        c = self.times[-1] + self.world.keys(given.keys, given.absent).transpose(0, 1)
        mods = self.stack.modulate(F.silu(c))
        length = max(1, PRIMED_TOKENS // z[:, 0, ..., 0].numel())
        for start in range(0, len(x), length):
            part = slice(start, start + length)
            if written := len(x[:-1][part]):  # the last one waits for the first step
                clock = (t.to(z.device) for t in self.stack.clock(0, written))
                self.stack(x[:-1][part], mods[:-1][part], *clock)
            frames = self.decode(z[:, part], priming=True)
            self.stack.cache.position += len(x[part])
        self.state = z[:, -1:].contiguous(), x[-1:].clone(), mods[-1:].clone()
        return frames

    def draw(self, noise: Tensor, given: StepInputs) -> Tensor:
        """Turn `noise` [B, 1, P, rows, columns, channels] into the next latent."""
        self.state = self.sample(noise, *self.state, *self.stack.clock(1, 2), *given)
        self.stack.cache.advance()
        return self.state[0]

    def decode(self, z: Tensor, priming: bool = False) -> Tensor:
        """[B, 1, P, ...] to uint8 [B * P, 2, H, W, 3]. `priming` takes many, and shows the last."""
        if self.codec.raw:
            return to_uint8(self.codec.decode(z[:, -1].flatten(0, 1)[:, None]))
        count = z.shape[1] * self.codec.cfg.time_fold
        clock = self.decoder.clock(0, count)
        frames = (
            self._show(z, *(t.to(z.device) for t in clock)) if priming else self.show(z, *clock)
        )
        self.decoder.cache.position += count
        return frames

    # These two are all that runs on the device in a step. No shape or branch depends on a value.

    def _sample(
        self,
        z: Tensor,
        previous: Tensor,
        waiting: Tensor,
        waiting_mods: Tensor,
        positions: Tensor,
        turns: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new latent, and the tokens and modulations with which it will be remembered."""
        world, given = self.world, StepInputs(*inputs)
        previous = previous + self.sampling.previous_noise * given.previous_noise
        known = world.known(previous) + given.extra
        mods = self.stack.modulate(F.silu(self.times + world.keys(given.keys, given.absent)[:, 0]))
        for i, delta in enumerate(self.deltas):
            x, now = self._tokens(z, known), mods[i : i + 1]
            if i == 0:
                x, now = torch.cat([waiting, x]), torch.cat([waiting_mods, now])
            out = self.stack(x, now, positions[-len(x) :], turns[-len(x) :])
            z = z + delta * world.velocity(out, z, self.taus[i])
        return z, self._tokens(self._noised(z, given), known), mods[-1:]

    def _show(self, z: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        x = self.codec.tokens(z.transpose(1, 2).flatten(0, 1)).transpose(0, 1)
        # The stack answers for the last step that it is given, so folded steps go one by one.
        ends = range(len(x) - self.codec.cfg.time_fold + 1, len(x) + 1)
        parts = [slice(start, end) for start, end in pairwise([0, *ends])]
        steps = (self.decoder(x[part], None, positions[part], turns[part]) for part in parts)
        return to_uint8(torch.cat([self.codec.paint(step[:, None]) for step in steps], 1))

    def _noised(self, z: Tensor, given: StepInputs) -> Tensor:
        return torch.lerp(given.context_noise, z, 1 - self.sampling.context_noise)

    def _tokens(self, z: Tensor, known: Tensor) -> Tensor:
        """[B, T, P, rows, columns, channels] to [T, B, P, N, width]."""
        return (self.world.embed(z) + known).flatten(3, 4).transpose(0, 1)
