"""Unseen matches and a model's rollouts of them, made once and shared by the instruments."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from tqdm.auto import trange

from miralib.data import Clip
from miralib.data.checks import MAX_ROLLOUT_SECONDS, positive, whole
from miralib.data.generate import MAX_MATCHES
from miralib.errors import MiraError
from miralib.game import check_arena
from miralib.limits import check_memory
from miralib.metrics.clips import CONTEXT, TEST_SEED, reconstruct, unseen_clip, unseen_clips
from miralib.metrics.drift import EARLY, TAIL, LongRollout, drive
from miralib.metrics.held_out import HeldOut
from miralib.model import Model

BATCH = 4  # rollouts at once
MAX_CLIPS, MAX_MOMENTS = 10_000, 100


def check_seeds(seed: int, count: int) -> None:
    """Refuse `count` matches from `seed` on, if a dataset could hold one of them."""
    if whole("seed", seed, 0) + count > MAX_MATCHES:
        raise MiraError(f"Seeds from {MAX_MATCHES:,} on belong to datasets. Choose a smaller seed.")


@dataclass(frozen=True, eq=False)
class Bank:
    """Of the matches `seed`, `seed + 1`... Each part is made when it is first read.

    Videos are uint8 [matches, P, 80, H, W, 3]: the 4 s that follow a clip's first CONTEXT frames.
    A model of another game needs `held_out`, whose stretches then stand in for matches.
    """

    model: Model
    matches: int = 12
    rollouts: int = 0  # long ones
    seconds: float = 60  # of each
    seed: int = TEST_SEED
    moments: int = 2  # other seconds of each match, to stand for real play
    held_out: HeldOut | None = None

    def __post_init__(self) -> None:
        whole("matches", self.matches, 2, MAX_CLIPS)
        whole("rollouts", self.rollouts, 0, MAX_CLIPS)
        check_seeds(self.seed, max(self.matches, self.rollouts))
        positive("seconds", self.seconds, MAX_ROLLOUT_SECONDS)
        whole("moments", self.moments, 2, MAX_MOMENTS)
        if not self.held_out:
            check_arena(self.model, "A bank without held-out matches")

    def fitted(self) -> "Bank":
        """With no more matches and rollouts than its held-out matches have room for."""
        if not self.held_out:
            return self
        most = self.held_out.count(self._lengths)
        rollouts = min(self.rollouts, most if most >= 2 else self.held_out.count([self._start]))
        return replace(self, matches=max(2, min(self.matches, most)), rollouts=rollouts)

    def check_memory(self, instruments: bool) -> None:
        """Refuse more videos than fit: the long rollouts, and those that `instruments` read."""
        frames = self.rollouts * (self._start + TAIL)
        if instruments:
            frames += self.matches * (sum(self._lengths) + EARLY * self.model.fps)
        height, width = self.model.size
        least = frames * self.model.players * height * width * 3
        check_memory("A card of so many matches and rollouts", least, torch.device("cpu"))

    @property
    def unit(self) -> str:
        """What its figures are means over."""
        return "stretches" if self.held_out else "matches"

    @property
    def device(self) -> torch.device:
        return self.model.codec.latent_std.device

    def clip(self, number: int, frames: int) -> Clip:
        if self.held_out:
            return self.held_out.clips(number, [frames])[0]
        return unseen_clip(self.seed + number, frames, self.model.size, self.model.players)

    @property
    def _lengths(self) -> list[int]:
        return [CONTEXT + EARLY * self.model.fps] + [self.model.fps] * self.moments

    @property
    def _start(self) -> int:
        """The real frames beside a long rollout."""
        return min(TAIL, self._lengths[0]) if self.held_out else TAIL

    @cached_property
    def _played(self) -> list[list[Clip]]:
        model, lengths = self.model, self._lengths
        numbers = trange(max(self.matches, self.rollouts), desc="matches", leave=False)
        if self.held_out:
            return [self.held_out.clips(n, lengths) for n in numbers]
        return [unseen_clips(self.seed + n, lengths, model.size, model.players) for n in numbers]

    @property
    def clips(self) -> list[Clip]:
        return [clips[0] for clips in self._played[: self.matches]]

    @cached_property
    def reconstructed(self) -> np.ndarray:
        clips, numbers = self.clips, trange(self.matches, desc="reconstructions", leave=False)
        return np.stack([reconstruct(self.model, clips[n].frames)[:, CONTEXT:] for n in numbers])

    @cached_property
    def generated(self) -> np.ndarray:
        """With every player's true keys."""
        return self._generate(self.model)

    def sampled(self, steps: int) -> np.ndarray:
        """`generated`, from the same noise, with this many sampling steps."""
        sampling = replace(self.model.sampling, steps=whole("steps", steps, 1))
        same = sampling == self.model.sampling
        return self.generated if same else self._generate(replace(self.model, sampling=sampling))

    def _generate(self, model: Model) -> np.ndarray:
        clips, drawn = self.clips, []
        for at in trange(0, self.matches, BATCH, desc="rollouts of 4 s", leave=False):
            some = clips[at : at + BATCH]
            frames, keys = [c.frames[:, :CONTEXT] for c in some], [c.keys for c in some]
            drawn.append(model.rollouts(frames, keys, range(at, at + len(some))))
        return np.concatenate(drawn)

    @cached_property
    def drives(self) -> list[LongRollout]:
        numbers = trange(
            self.rollouts, desc="long rollouts", leave=False, disable=not self.rollouts
        )
        return [drive(self.model, self.clip(n, self._start), self.seconds, n) for n in numbers]

    @cached_property
    def others(self) -> np.ndarray:
        """[moments, max(matches, rollouts), P, 20, H, W, 3]: later seconds of the same matches.

        So each set has the arenas of `clips`, and shares no moment with them or with another set.
        """
        return np.stack([[clip.frames for clip in clips[1:]] for clips in self._played], 1)
