"""The world model as a Gymnasium environment, and as a PettingZoo one.

An observation is a player's latest frame, and an action is the keys that are held for one latent.
A world model draws pictures and keeps no score, so the reward is 0 unless you give a function.
"""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from miralib.data.checks import whole
from miralib.data.video import mosaic
from miralib.errors import MiraError
from miralib.game import check_learned
from miralib.loading import load
from miralib.model import Model
from miralib.stream import Stream
from miralib.stream.inputs import as_keys

Reward = Callable[[Stream, int], float]  # of that player, after a step


class ParallelWorldEnv(ParallelEnv):
    """Every player is an agent. The model plays for one that is given no action.

    Without a `model` it is the shipped one of `game`, which is the arena unless it is "table".
    """

    metadata: dict[str, Any] = {"name": "mira_v0", "render_modes": ["rgb_array"]}

    def __init__(
        self,
        model: Model | None = None,
        steps: int = 600,
        reward: Reward | None = None,
        render_mode: str | None = None,
        game: str | None = None,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise MiraError(f"render_mode is None or 'rgb_array', not {render_mode!r}.")
        self.model, self.render_mode = model or load(game=game), render_mode
        check_learned(self.model.game, game, "This model")
        self._steps, self._reward = whole("steps", steps, 1), reward
        self.metadata = self.metadata | {
            "render_fps": self.model.fps / self.model.codec.cfg.time_stride
        }
        names = self.possible_agents = [f"player_{n}" for n in range(self.model.players)]
        self.observation_spaces = {
            x: spaces.Box(0, 255, (*self.model.size, 3), np.uint8) for x in names
        }
        self.action_spaces = {x: spaces.MultiBinary(len(self.model.key_names)) for x in names}
        self.agents: list[str] = []
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.MultiBinary:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Every episode begins at the model's opening. The seed is that of its noise."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.stream = self.model.start(int(self._rng.integers(2**63)))
        self.agents, self._left = list(self.possible_agents), self._steps
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if not self.agents:
            raise MiraError("The episode is over, or has not begun. Call reset().")
        if unknown := actions.keys() - {*self.agents}:
            raise MiraError(f"There is no agent {min(unknown, key=str)!r}: they are {self.agents}.")
        names, count = self.agents, len(self.model.key_names)
        keys = [as_keys(actions.get(agent, [0] * count), (count,)).numpy() for agent in names]
        self.stream.step(keys, [n for n, agent in enumerate(names) if agent not in actions])
        self._left -= 1
        self.agents = names if self._left else []
        pay = self._reward or (lambda stream, player: 0)
        rewards = {agent: float(pay(self.stream, n)) for n, agent in enumerate(names)}
        ended, truncated = dict.fromkeys(names, False), dict.fromkeys(names, not self._left)
        return self._seen(), rewards, ended, truncated, {agent: {} for agent in names}

    def render(self) -> np.ndarray | None:
        return mosaic(self.stream.frames[:, -1]) if self.render_mode else None

    def fork(self) -> "ParallelWorldEnv":
        """An exact copy that goes on by itself, with the same model. So is a `copy.deepcopy`."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelWorldEnv":
        other = memo[id(self)] = copy.copy(self)
        memo[id(self.model)] = self.model
        other.__dict__ = copy.deepcopy(dict(vars(self)), memo)
        return other

    def _seen(self) -> dict[str, np.ndarray]:
        return dict(zip(self.possible_agents, self.stream.frames[:, -1].copy(), strict=True))


class WorldEnv(gymnasium.Env):
    """One `player` is the agent, and the model drives the rest."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self,
        model: Model | None = None,
        player: int = 0,
        steps: int = 600,
        reward: Reward | None = None,
        render_mode: str | None = None,
        game: str | None = None,
    ) -> None:
        match = self._match = ParallelWorldEnv(model, steps, reward, render_mode, game)
        if whole("player", player, 0) >= match.model.players:
            raise MiraError(f"player must be from 0 to {match.model.players - 1}, not {player}.")
        self._agent, self.render_mode = match.possible_agents[player], render_mode
        self.metadata = match.metadata
        self.observation_space = match.observation_space(self._agent)
        self.action_space = match.action_space(self._agent)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        seen, infos = self._match.reset(int(self.np_random.integers(2**63)))
        return seen[self._agent], infos[self._agent]

    def step(self, action: Any) -> Any:
        return tuple(each[self._agent] for each in self._match.step({self._agent: action}))

    def render(self) -> Any:
        return self._match.render()

    def fork(self) -> "WorldEnv":
        """As `ParallelWorldEnv.fork`. `copy.deepcopy` also copies any wrappers around it."""
        return copy.deepcopy(self)


# Gymnasium's async vector environment makes one environment, and then forks its workers. OpenMP's
# threads do not survive a fork, and a child that waited for them would hang. On one thread neither
# PyTorch nor our kernels use them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

gymnasium.register("MIRA-v0", f"{__name__}:WorldEnv")
