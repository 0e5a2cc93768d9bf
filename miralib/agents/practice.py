"""The task that an agent practises: a batch of the table's matches, as features and rewards."""

from typing import Any

from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from miralib.agents.policy import CHOICES, keys_of
from miralib.agents.rewards import Reward
from miralib.agents.sight import FEATURES, Sight
from miralib.envs import BatchedWorldEnv


class Practice(VectorWrapper):
    """Pictures become features, actions become keys, and `reward` says what a step is worth."""

    def __init__(self, envs: BatchedWorldEnv, reward: Reward) -> None:
        super().__init__(envs)
        self._reward = reward
        self.single_observation_space = spaces.Box(-5, 5, (FEATURES,))
        self.single_action_space = spaces.MultiDiscrete([*CHOICES])
        self.observation_space = batch_space(self.single_observation_space, envs.num_envs)
        self.action_space = batch_space(self.single_action_space, envs.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        views, info = self.env.reset(seed=seed, options=options)
        self._sight, self._over = Sight(views), False
        return self._sight.features(), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        views, goals, ended, truncated, info = self.env.step(keys_of(actions))
        if self._over:  # so that step began new episodes
            self._sight = Sight(views)
        else:
            self._sight.look(views)
        self._over = truncated.all()
        return self._sight.features(), self._reward(self._sight, goals), ended, truncated, info
