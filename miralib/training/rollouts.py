"""Rollouts that run on from one update to the next, for a critic to judge."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from miralib.keys import KEYS
from miralib.stream import Sampling
from miralib.training.latents import Latents
from miralib.world import WorldModel, flow

ABSENT = 0.5  # the share of players that the model drives


class Move(NamedTuple):
    """From one latent to the next."""

    before: Tensor  # [B, 1, P, rows, columns, channels]
    z: Tensor  # the same
    keys: Tensor  # bool [B, 1, P, 2, 9]
    absent: Tensor  # bool [B, 1, P]


class Rollouts(nn.Module):
    """`count` rollouts of staggered ages. Each takes its start and its keys from one of `clips`.

    All their state is in float buffers, so that a checkpoint holds it as it holds weights.
    """

    latest: Tensor
    primer: Tensor
    keys: Tensor
    absent: Tensor
    rings: Tensor

    def __init__(self, model: WorldModel, clips: Latents, count: int, sampling: Sampling) -> None:
        super().__init__()
        self.clips, self.sampling = clips, sampling
        codec, players = model.codec_cfg, model.cfg.players
        # A new rollout shows real latents until the last one's have left the window.
        self.primed = min(max(1, model.cfg.stack.window - 1), clips.length - 1)
        self.cache = model.stack.new_cache(count)
        self.register_buffer("rings", self.cache.rings)
        shapes = {
            "latest": (1, players, *codec.grid, codec.channels),
            "primer": (self.primed, players, *codec.grid, codec.channels),
            "keys": (clips.length, players, codec.time_stride, len(KEYS)),
            "absent": (1, players),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, self.rings.new_zeros(count, *shape))

    def real(self) -> Move:
        """As many moves of real play as there are rollouts."""
        clips = self.clips.sample(len(self.latest), self.latest.device, length=1)
        return Move(clips.before, clips.z, clips.keys, torch.rand_like(self.absent) < ABSENT)

    def advance(self, model: WorldModel, step: int) -> Move:
        """Generate latent number `step` of every rollout, with gradients through its sampling."""
        count, life = len(self.latest), self.clips.length
        slots = torch.arange(count)
        ages = (step + slots * life // count) % life
        for slot in slots[(ages == 0) | (step == 0)].tolist():
            clip = self.clips.sample(1, self.latest.device)
            self.latest[slot], self.primer[slot] = clip.before[0], clip.z[0, : self.primed]
            self.keys[slot] = clip.keys[0]
            self.absent[slot] = torch.rand_like(self.absent[slot]) < ABSENT

        before, noise = self.latest.clone(), partial(torch.randn_like, self.latest)
        keys, absent = self.keys[slots, ages, None].bool(), self.absent.bool()
        previous = before + self.sampling.previous_noise * noise()
        self.cache.position = step
        v = partial(model, previous=previous, keys=keys, absent=absent, cache=self.cache)
        times = flow.linear_quadratic(self.sampling.steps, self.sampling.knee)
        with torch.compiler.set_stance("force_eager"):  # each position would be compiled anew
            z = flow.integrate(v, noise(), times, (count, 1))
            with torch.no_grad():
                young = ages < self.primed
                self.latest.copy_(z)
                self.latest[young, 0] = self.primer[young, ages[young]]
                tau = z.new_full((count, 1), 1 - self.sampling.context_noise)
                v(flow.interpolate(noise(), self.latest, tau), tau, 0 * tau)
        return Move(before, z, keys, absent)
