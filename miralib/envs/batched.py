"""Many matches as one Gymnasium vector environment, with one pass of the model for all of them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from miralib.data.checks import whole
from miralib.envs.episodes import SEEDS, Episodes, Starts
from miralib.errors import MiraError
from miralib.model import Model
from miralib.stream.inputs import as_absent, as_keys

MOST_MATCHES = 4096


class BatchedWorldEnv(VectorEnv):
    """Each of the `players` in each of the `matches` is one environment, match by match.

    So with all four, one policy plays against itself. All episodes end together, and the step after
    that begins new ones and ignores its actions. The other options are those of `WorldEnv`.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        matches: int,
        model: Model | None = None,
        players: Sequence[int] = (0,),
        steps: int = 600,
        reward: Literal["goals"] | None = None,
        game: str | None = None,
        *,
        starts: Starts = "opening",
        simulator: bool = False,
    ) -> None:
        self._matches = whole("matches", matches, 1, MOST_MATCHES)
        self._steps, self._left = whole("steps", steps, 1), -1
        episodes = self._episodes = Episodes.of(model, game, starts, simulator)
        self.model, self._players = episodes.model, _checked(players, episodes.model.players)
        if reward not in (None, "goals"):
            raise MiraError(f"A batch's reward is 'goals' or None, not {reward!r}.")
        self._referee = episodes.referee() if reward else None
        self._absent = [n for n in range(self.model.key_streams) if n not in self._players]
        self.num_envs = self._matches * len(self._players)
        self.single_observation_space = episodes.observation_space()
        self.single_action_space = episodes.action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        seeds = self.np_random.integers(SEEDS, size=self._matches).tolist()
        if self._episodes.simulator:
            self._simulated = [self._episodes.simulated(each) for each in seeds]
            frames = np.stack([stream.frames for stream in self._simulated])
        else:
            self._streams = self._episodes.streams(seeds)
            frames = self._streams.frames
        self._referee, self._left = self._referee and self._episodes.referee(), self._steps
        return self._seen(frames), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        if self._left < 0:
            raise MiraError("No episode has begun. Call reset().")
        count, rewards = len(self.model.key_names), np.zeros(self.num_envs)
        held = as_keys(actions, (self.num_envs, count))
        if self._left:
            keys = held.new_zeros(self._matches, self.model.key_streams, count)
            keys[:, self._players] = held.unflatten(0, (self._matches, -1))
            seen, self._left = self._seen(self._advance(keys)), self._left - 1
            if self._referee:
                rewards += self._referee.look(seen[None])[0]
        else:
            seen, _ = self.reset()
        return (
            seen,
            rewards,
            np.zeros(self.num_envs, bool),
            np.full(self.num_envs, not self._left),
            {},
        )

    def _advance(self, keys: torch.Tensor) -> np.ndarray:
        """Bool [B, P, K] to the frames that they cause, uint8 [B, P, 2, H, W, 3]."""
        if self._episodes.simulator:
            pairs = zip(self._simulated, keys, strict=True)
            return np.stack([stream.step(held, self._absent) for stream, held in pairs])
        rows = keys[:, :, None].expand(-1, -1, self.model.codec.cfg.time_stride, -1)
        absent = as_absent(self._absent, keys.shape[1]).expand(len(keys), -1)
        return self._streams.show(self._streams.draw(rows, absent))

    def _seen(self, frames: np.ndarray) -> np.ndarray:
        return frames[:, self._players, -1].reshape(-1, *frames.shape[-3:])


def _checked(players: Sequence[int], views: int) -> list[int]:
    chosen = [whole("A player", n, 0, views - 1) for n in players] if np.iterable(players) else []
    if not chosen or len({*chosen}) < len(chosen):
        raise MiraError(f"players must list one or more players, each once, not {players!r}.")
    return chosen
