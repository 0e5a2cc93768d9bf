"""Rollouts that run on from one update to the next, for a critic to judge."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from miralib import ranks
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

    All their state is in float buffers, so that a checkpoint holds it as it holds weights. Each
    rank runs its share of them. Of them, the share `conditioned` is also given its clip's states.
    """

    latest: Tensor
    primer: Tensor
    keys: Tensor
    absent: Tensor
    rings: Tensor
    states: Tensor

    def __init__(
        self,
        model: WorldModel,
        clips: Latents,
        count: int,
        sampling: Sampling,
        conditioned: float = 0,
        sampler: flow.Sampler | None = None,
    ) -> None:
        super().__init__()
        self.clips, self.sampling, self.count, self.sampler = clips, sampling, count, sampler
        mine = ranks.per_rank(count, "A number of rollouts")
        codec, players = model.codec_cfg, model.cfg.players
        # A new rollout shows real latents until the last one's have left the window.
        self.primed = min(max(1, model.cfg.stack.window - 1), clips.length - 1)
        self.cache = model.stack.new_cache(mine)
        self.register_buffer("rings", self.cache.rings)
        shapes = {
            "latest": (1, players, *codec.grid, codec.channels),
            "primer": (self.primed, players, *codec.grid, codec.channels),
            "keys": (clips.length, players, codec.time_stride, len(model.cfg.key_names)),
            "absent": (1, players),
        }
        # Spread evenly over the ages.
        flags = [int((n + 1) * conditioned) > int(n * conditioned) for n in range(count)]
        self.conditioned = flags[ranks.share(count)]
        if conditioned:
            shapes["states"] = (clips.length, players, *clips.parts["state"])
        self.batch_axes = dict.fromkeys(shapes, 0) | {"rings": 2}
        for name, shape in shapes.items():
            self.register_buffer(name, self.rings.new_zeros(mine, *shape))

    def real(self) -> Move:
        """As many moves of real play as there are rollouts."""
        device = self.latest.device
        clips = self.clips.sample(self.count, device, length=1)
        absent = ranks.rand(*self.absent.shape, device=device) < ABSENT
        return Move(clips.before, clips.z, clips.keys, absent)

    def _begin(self, number: int) -> None:
        """Start rollout `number` anew. Every rank makes the draws, so that all stay in step."""
        place, absent = self.clips.draw(1), torch.rand_like(self.absent[0]) < ABSENT
        owner, slot = divmod(number, len(self.latest))
        if owner == ranks.rank():
            clip = self.clips.read(place, self.latest.device)
            self.latest[slot], self.primer[slot] = clip.before[0], clip.z[0, : self.primed]
            self.keys[slot], self.absent[slot] = clip.keys[0], absent
            if self.conditioned[slot] and clip.state is not None:
                self.states[slot] = clip.state[0]

    def _extra(self, model: WorldModel, ages: list[int]) -> Tensor | None:
        """[B, 1, P, rows, columns, width], with zeros for the rollouts that are not conditioned."""
        if model.conditioning is None or "states" not in self.batch_axes:
            return None
        states = torch.stack([self.states[slot, age, None] for slot, age in enumerate(ages)])
        extra = model.conditioning(states)
        return torch.stack([one * flag for one, flag in zip(extra, self.conditioned, strict=True)])

    def advance(self, model: WorldModel, step: int) -> Move:
        """Generate latent number `step` of every rollout, with gradients through its sampling."""
        count, life = len(self.latest), self.clips.length
        # Plain numbers: a GPU would stop to fetch an index that is a tensor.
        ages = [(step + number * life // self.count) % life for number in range(self.count)]
        for number, age in enumerate(ages):
            if age == 0 or step == 0:
                self._begin(number)
        ages = ages[ranks.share(self.count)]

        before, noise = self.latest.clone(), partial(ranks.randn_like, self.latest)
        keys = torch.stack([self.keys[slot, age, None] for slot, age in enumerate(ages)]).bool()
        absent = self.absent.bool()
        levels = map(self.sampling.noise_on_previous, self.conditioned)
        previous = before + torch.stack([n * x for n, x in zip(levels, noise(), strict=True)])
        self.cache.position = step
        given = {"previous": previous, "keys": keys, "absent": absent}
        v = partial(model, **given, cache=self.cache, extra=self._extra(model, ages))
        times = flow.linear_quadratic(self.sampling.steps, self.sampling.knee)
        # Eager, because each position would be compiled anew.
        with torch.compiler.set_stance("force_eager"):
            z = (self.sampler or flow.integrate)(v, noise(), times, (count, 1))
            with torch.no_grad():
                self.latest.copy_(z)
                for slot, age in enumerate(ages):
                    if age < self.primed:
                        self.latest[slot, 0] = self.primer[slot, age]
                tau = z.new_full((count, 1), 1 - self.sampling.context_noise)
                v(flow.interpolate(noise(), self.latest, tau), tau, 0 * tau)
        return Move(before, z, keys, absent)
