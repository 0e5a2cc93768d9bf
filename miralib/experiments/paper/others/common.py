"""What these four share."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from miralib.experiments.evidence import pseudo_values
from miralib.experiments.scores import Score, lower
from miralib.metrics.frechet import frechet
from miralib.metrics.networks import RESNET
from miralib.training import load_recipe
from miralib.training.optimiser import FitConfig
from miralib.world import WorldConfig

CPU = torch.device("cpu")


def distance_score(about: str, network: str) -> Score:
    return lower(about, f"Fréchet, {network}", RESNET)


def one_view(scale: str, **changes: Any) -> WorldConfig:
    """The scale's world model, for one view."""
    return replace(load_recipe(scale).world, players=1, predict="velocity", **changes)


def schedule(scale: str, steps: int, batch: int, learning_rate: float, **more: Any) -> FitConfig:
    """`steps` and `batch` are those of `cpu` scale."""
    steps, batch = {"smoke": (2, 2), "cpu": (steps, batch), "gpu": (4 * steps, 4 * batch)}[scale]
    usual: dict[str, Any] = {"warmup": min(50, steps // 10), "decay": 0.7, "final_rate": 0.05}
    usual |= {"ema": 0.99, "betas": (0.9, 0.95), "weight_decay": 0.02}
    return FitConfig(steps=steps, batch=batch, learning_rate=learning_rate, **usual | more)


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between features [M, ..., D] of the same M matches, as pseudo-values."""
    return pseudo_values(lambda some: frechet(a[some], b[some]), len(a))
