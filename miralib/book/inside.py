"""Look inside a model: a clip's latents, the velocity field over them, and where it attends."""

import numpy as np
import torch
from torch import Tensor

from miralib.book.text import say
from miralib.codec import to_uint8
from miralib.data import Clip
from miralib.game import TABLE
from miralib.loading import load
from miralib.metrics.activations import encode, last_noised, velocity
from miralib.metrics.attention import cover as ball_cover
from miralib.metrics.attention import read_attention
from miralib.model import Model

__all__ = [
    "ball_cover",
    "decode",
    "encode",
    "last_error",
    "on_table",
    "space_attention",
    "velocity",
]


def on_table(model: Model) -> Model:
    """`model`, or if it learned another game, the one that ships for the table."""
    if model.game == TABLE:
        return model
    say("*This part needs the table's instruments, so it takes the table's shipped model.*")
    return load(device=model.codec.latent_std.device, game=TABLE)


@torch.no_grad()
def decode(model: Model, z: Tensor) -> np.ndarray:
    """Latents [1, T, P, rows, columns, channels] to uint8 frames [P, 2 T, H, W, 3]."""
    return to_uint8(model.codec.decode(z[0].transpose(0, 1))).cpu().numpy()


@torch.no_grad()
def last_error(model: Model, z: Tensor, previous: Tensor, keys: Tensor) -> np.ndarray:
    """For each view [P], the squared error of the last latent, guessed in one step from noise."""
    noisy, times = last_noised(z, 0.0)
    absent = torch.zeros(z.shape[:3], dtype=torch.bool, device=z.device)
    v = model.world(noisy, times, 0 * times, previous=previous, keys=keys, absent=absent)
    return (noisy + v - z)[0, -1].square().mean((1, 2, 3)).cpu().numpy()


def space_attention(model: Model, clip: Clip, tau: float = 0.5) -> np.ndarray:
    """`read_attention` of the last latent over all heads: [layers, P, rows, columns, P, ...]."""
    return read_attention(model, clip, tau).space[0].mean(1)
