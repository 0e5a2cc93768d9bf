"""The small network that each part of the guide is made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.config import Layers, Width, config
from miralib.layers.stack import SwiGLU
from miralib.limits import MAX_WEIGHTS, at_most


@config
class NetworkConfig:
    width: Width  # of its residual stream
    layers: Layers  # SwiGLU layers

    def __post_init__(self) -> None:
        at_most("its weights", 3 * self.layers * self.width**2, MAX_WEIGHTS)


class Network(nn.Module):
    """Residual SwiGLU layers, from [..., inputs] to [..., outputs]."""

    def __init__(self, inputs: int, outputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.layers = nn.ModuleList(SwiGLU(width, width) for _ in range(layers))
        self.head = nn.Linear(width, outputs)
        nn.init.normal_(self.head.weight, std=0.01 / width**0.5)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        # Under autocast only the inner layers are rounded: bf16 is too coarse for a position.
        with torch.autocast(x.device.type, enabled=False):
            x = self.embed(x)
        for layer in self.layers:
            x = x + layer(F.rms_norm(x, x.shape[-1:]))
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x).float()
