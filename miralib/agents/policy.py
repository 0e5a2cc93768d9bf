"""A policy for the table: a small network from what a player sees to the keys that it holds."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from miralib.agents.sight import FEATURES
from miralib.config import Count, config
from miralib.errors import MiraError
from miralib.extras import load_network, save_network
from miralib.game import TABLE
from miralib.loading import shipped

# An action is one of: up, neither or down; left, neither or right; sprint or not; blow or not.
CHOICES = 3, 3, 2, 2
# Features [N, 30] and a source of randomness, to actions [N, 4].
Actor = Callable[[np.ndarray, np.random.Generator], np.ndarray]
SHIPPED = {
    name: shipped(TABLE) / "agents" / f"{name}.safetensors"
    for name in ("dream", "simulator", "clearer")
}


def keys_of(actions: np.ndarray) -> np.ndarray:
    """Whole numbers [N, 4] to the table's keys, bool [N, 6]."""
    vertical, horizontal, sprint, blow = actions.T
    held = vertical == 0, horizontal == 0, vertical == 2, horizontal == 2, sprint == 1, blow == 1
    return np.stack(held, -1)


def at_random(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The actor that has learned nothing: every action is as likely as any other."""
    return rng.integers(CHOICES, size=(len(features), len(CHOICES)))


@config
class PolicyConfig:
    width: Count = 64  # of each of its two hidden layers


class Policy(nn.Module):
    """The actor that PPO trains, which plays without Stable-Baselines3."""

    def __init__(self, cfg: PolicyConfig) -> None:
        super().__init__()
        self.cfg, width = cfg, cfg.width
        self.hidden = nn.Sequential(
            nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        )
        self.logits = nn.Linear(width, sum(CHOICES))

    @torch.no_grad()
    def act(self, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[N, 30] to actions [N, 4], each drawn with the policy's probabilities."""
        logits = self.logits(self.hidden(torch.from_numpy(features))).numpy()
        noisy = np.split(logits + rng.gumbel(size=logits.shape), np.cumsum(CHOICES)[:-1], 1)
        return np.stack([part.argmax(1) for part in noisy], 1)


def save_policy(policy: Policy, path: str | Path) -> None:
    save_network(policy, path)


def load_policy(path: str | Path) -> Policy:
    return load_network(Policy, PolicyConfig, path)


def shipped_policy(arm: str) -> Policy:
    """The one that was scored as seed 0 of that arm of the experiment `agent`."""
    if arm not in SHIPPED:
        raise MiraError(f"The shipped policies are {', '.join(SHIPPED)}, not {arm!r}.")
    return load_policy(SHIPPED[arm])
