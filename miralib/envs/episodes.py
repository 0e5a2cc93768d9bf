"""What all the environments share: their spaces, and where and in what an episode begins."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from gymnasium import spaces

from miralib.data import record
from miralib.envs.simulator import SimulatedStream
from miralib.errors import MiraError
from miralib.game import TABLE, Match, check_learned, game_of
from miralib.loading import load
from miralib.model import Model
from miralib.stream import Stream
from miralib.stream.stream import Streams
from miralib.table.referee import Referee

Starts = Literal["opening", "varied"]
SEEDS = 2**63
FIRST_MATCH = 2**40  # far beyond the seeds of datasets and of test matches
LATEST = 20  # seconds into its match by which a varied start is drawn
CONTEXT = 8  # frames of it that a model is shown


@dataclass(frozen=True)
class Episodes:
    """For one seed, the model and the simulator begin at the same moment of the same match."""

    model: Model
    starts: Starts
    simulator: bool

    @classmethod
    def of(
        cls, model: Model | None, game: str | None, starts: Starts, simulator: bool
    ) -> "Episodes":
        model = model or load(game=game)
        check_learned(model.game, game, "This model")
        if starts not in get_args(Starts):
            raise MiraError(f"starts is 'opening' or 'varied', not {starts!r}.")
        if not isinstance(simulator, bool):
            raise MiraError(f"simulator is True or False, not {simulator!r}.")
        if simulator or starts == "varied":
            game_of(model, "simulator=True" if simulator else "A varied start")
        return cls(model, starts, simulator)

    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 255, (*self.model.size, 3), np.uint8)

    def action_space(self) -> spaces.MultiBinary:
        return spaces.MultiBinary(len(self.model.key_names))

    def referee(self) -> Referee:
        if self.model.game != TABLE:
            raise MiraError("reward='goals' reads the table's pictures. Give game='table'.")
        return Referee(self.model.fps // self.model.codec.cfg.time_stride)

    def stream(self, seed: int) -> Stream | SimulatedStream:
        if self.simulator:
            return self.simulated(seed)
        if self.starts == "opening":
            return self.model.start(seed)
        return self.model.stream(*self._varied_clip(seed), seed)

    def streams(self, seeds: list[int]) -> Streams:
        """The model's, in one batch."""
        if self.starts == "opening":
            z, keys = (torch.stack([x] * len(seeds)) for x in self.model.opening[:2])
            return self.model.streams(z, keys, seeds)
        clips = [self._varied_clip(seed) for seed in seeds]
        encoded = [self.model.encode(*clip) for clip in clips]
        z, keys = (torch.stack(part) for part in zip(*encoded, strict=True))
        return self.model.streams(z, keys, seeds, np.stack([frames for frames, _ in clips]))

    def simulated(self, seed: int) -> SimulatedStream:
        if self.starts == "opening":
            rules, opening = game_of(self.model, "A start"), self.model.opening
            match = rules.after_opening(opening.match_seed, opening.frames)
        else:
            match = self._varied(seed)
            for _ in range(CONTEXT - 1):
                match.step()
        return SimulatedStream(self.model, match)

    def _varied_clip(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The frames and the keys that prime a varied start."""
        model, clip = self.model, record(self._varied(seed), CONTEXT, self.model.size)
        return clip.frames[: model.players], clip.keys[: model.key_streams]

    def _varied(self, seed: int) -> Match:
        """The bots' match, on the first frame of a latent, with `CONTEXT` frames of play ahead."""
        rng, stride = np.random.default_rng(seed), self.model.codec.cfg.time_stride
        match = game_of(self.model, "A start").match(int(rng.integers(FIRST_MATCH, SEEDS)), True)
        wait = int(rng.integers(LATEST * self.model.fps))
        while match.frame < wait or match.frame % stride or not _stays_in_play(match):
            match.step()
        return match


def _stays_in_play(match: Match) -> bool:
    ahead = match.branch()
    for _ in range(CONTEXT):
        if ahead.phase != "play":
            return False
        ahead.step()
    return True
