"""Where the camera will be next, read from the last two latents by the state probe's network."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies
from miralib.codec import Codec
from miralib.config import Count, config
from miralib.extras import WEIGHTS, load_network
from miralib.metrics.state_probe import POSITION, StateProbe

PATH = WEIGHTS / "pose.safetensors"
FACING = slice(3, 5)  # the camera's cosine and sine take the place of the car's rotation


@config
class PoseConfig:
    features: Count  # the values in two latents
    hidden: Count = 256  # the width of its layers


class PoseProbe(nn.Module):
    def __init__(self, cfg: PoseConfig) -> None:
        super().__init__()
        self.cfg, self.net = cfg, StateProbe(cfg.features, 1, cfg.hidden)

    def forward(self, z: Tensor) -> Tensor:
        """Latents [B, T, ...] to the pose that follows each of them, [B, T, FIELDS]."""
        state = self.net(latent_pairs(z))[..., 0, :]
        poses = state.new_zeros(*state.shape[:2], bodies.FIELDS)
        poses[..., bodies.POSITION] = state[..., POSITION]
        poses[..., bodies.CAMERA] = F.normalize(state[..., FACING], dim=-1)
        return poses


def latent_pairs(z: Tensor) -> Tensor:
    flat = z.flatten(2).float()
    return torch.cat([torch.cat([flat[:, :1], flat[:, :-1]], 1), flat], -1)


def load_probe(codec: Codec, path: str | Path = PATH) -> PoseProbe:
    return load_network(PoseProbe, PoseConfig, path, codec)
