"""One match as a PettingZoo environment, and as a Gymnasium one."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from miralib.data.checks import whole
from miralib.data.video import mosaic
from miralib.envs.episodes import SEEDS, Episodes, Starts
from miralib.errors import MiraError
from miralib.model import Model
from miralib.stream.inputs import as_keys

# The table's goals, or a function of the stream and the player after a step.
Reward = Literal["goals"] | Callable[[Any, int], float]


class ParallelWorldEnv(ParallelEnv):
    """Every player is an agent. The model plays for one that is given no action.

    Without a `model` it is the shipped one of `game`, which is the arena unless it is "table".
    With `simulator`, the true game takes the model's place, and its bots play for the others.
    """

    metadata: dict[str, Any] = {"name": "mira_v0", "render_modes": ["rgb_array"]}

    def __init__(
        self,
        model: Model | None = None,
        steps: int = 600,
        reward: Reward | None = None,
        render_mode: str | None = None,
        game: str | None = None,
        *,
        starts: Starts = "opening",
        simulator: bool = False,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise MiraError(f"render_mode is None or 'rgb_array', not {render_mode!r}.")
        if reward not in (None, "goals") and not callable(reward):
            raise MiraError(f"reward is 'goals', a function or None, not {reward!r}.")
        episodes = self._episodes = Episodes.of(model, game, starts, simulator)
        self.model, self.render_mode = episodes.model, render_mode
        self._referee = episodes.referee() if reward == "goals" else None
        self._steps, self._reward = whole("steps", steps, 1), reward
        self.metadata = self.metadata | {
            "render_fps": self.model.fps / self.model.codec.cfg.time_stride
        }
        names = self.possible_agents = [f"player_{n}" for n in range(self.model.players)]
        self.observation_spaces = {x: episodes.observation_space() for x in names}
        self.action_spaces = {x: episodes.action_space() for x in names}
        self.agents: list[str] = []
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.MultiBinary:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """The seed decides the model's noise, and with varied starts the moment too."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.stream = self._episodes.stream(int(self._rng.integers(SEEDS)))
        self._referee = self._referee and self._episodes.referee()
        self.agents, self._left = list(self.possible_agents), self._steps
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if not self.agents:
            raise MiraError("The episode is over, or has not begun. Call reset().")
        if unknown := actions.keys() - {*self.agents}:
            raise MiraError(f"There is no agent {min(unknown, key=str)!r}: they are {self.agents}.")
        names, count = self.agents, len(self.model.key_names)
        everybody = [f"player_{n}" for n in range(self.model.key_streams)]  # one view may read all
        keys = [as_keys(actions.get(agent, [0] * count), (count,)).numpy() for agent in everybody]
        self.stream.step(keys, [n for n, agent in enumerate(everybody) if agent not in actions])
        self._left -= 1
        self.agents = names if self._left else []
        rewards = {agent: float(paid) for agent, paid in zip(names, self._rewards(), strict=True)}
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

    def _rewards(self) -> list[float]:
        if self._referee:
            return self._referee.look(self.stream.frames[:, -1]).tolist()
        pay = self._reward if callable(self._reward) else lambda stream, player: 0.0
        return [pay(self.stream, player) for player in range(self.model.players)]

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
        *,
        starts: Starts = "opening",
        simulator: bool = False,
    ) -> None:
        match = self._match = ParallelWorldEnv(
            model, steps, reward, render_mode, game, starts=starts, simulator=simulator
        )
        if whole("player", player, 0) >= match.model.players:
            raise MiraError(f"player must be from 0 to {match.model.players - 1}, not {player}.")
        self._agent, self.render_mode = match.possible_agents[player], render_mode
        self.metadata = match.metadata
        self.observation_space = match.observation_space(self._agent)
        self.action_space = match.action_space(self._agent)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        seen, infos = self._match.reset(int(self.np_random.integers(SEEDS)))
        return seen[self._agent], infos[self._agent]

    def step(self, action: Any) -> Any:
        return tuple(each[self._agent] for each in self._match.step({self._agent: action}))

    def render(self) -> Any:
        return self._match.render()

    def fork(self) -> "WorldEnv":
        """As `ParallelWorldEnv.fork`. `copy.deepcopy` also copies any wrappers around it."""
        return copy.deepcopy(self)
