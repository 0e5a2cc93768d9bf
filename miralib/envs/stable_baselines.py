"""A batch of environments in the form that Stable-Baselines3 trains on."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from miralib.errors import MiraError, needs

with needs("stable_baselines3"):
    from stable_baselines3.common.vec_env import VecEnv


class StableBaselinesEnv(VecEnv):
    """`envs` is a `BatchedWorldEnv`, with any of Gymnasium's vector wrappers around it.

    Gymnasium begins new episodes on the step after the old ones end. Stable-Baselines3 expects
    their first observations at once, and the old ones' last in `infos`.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        seed = self._seeds[0]
        self._reset_seeds()
        return self.envs.reset(seed=seed)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        seen, rewards, ended, truncated, _ = self.envs.step(self._actions)
        done = ended | truncated
        if not done.any():
            return seen, rewards, done, [{} for _ in done]
        if not done.all():
            raise MiraError("The episodes of a batch must all end on the same step.")
        infos = [
            {"terminal_observation": last, "TimeLimit.truncated": not over}
            for last, over in zip(seen, ended, strict=True)
        ]
        return self.reset(), rewards, done, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise MiraError("The environments of a batch are one object, which is `.envs`.")

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise MiraError("The environments of a batch are one object, which is `.envs`.")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
