"""The world model, or the simulator that it learned from, as an environment for an agent.

An observation is a player's latest frame, and an action is the keys that are held for one latent.
"""

import os

import gymnasium
import torch

from miralib.envs.batched import BatchedWorldEnv
from miralib.envs.single import ParallelWorldEnv, WorldEnv

__all__ = ["BatchedWorldEnv", "ParallelWorldEnv", "WorldEnv"]

# Gymnasium's async vector environment makes one environment, and then forks its workers. OpenMP's
# threads do not survive a fork, and a child that waited for them would hang. On one thread neither
# PyTorch nor our kernels use them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

gymnasium.register("MIRA-v0", f"{__name__}:WorldEnv")
