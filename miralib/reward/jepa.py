"""A small JEPA that stands in for V-JEPA 2, and is not that model. The arena's is shipped."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib.arena import FPS, VIEW_SIZE
from miralib.config import Count, config
from miralib.extras import WEIGHTS
from miralib.layers import Stack, StackConfig
from miralib.reward.surprise import TUBELET

PATH = WEIGHTS / "small-jepa.safetensors"
PATCH = 16
WINDOWS = 8, 16, 16, 24  # it learns on these, with any context


@config
class JepaConfig:
    width: Count = 96  # the values in a token
    size: tuple[Count, Count] = VIEW_SIZE  # the height and width of a frame


def _stack(cfg: JepaConfig, layers: int, window: int) -> Stack:
    stack = StackConfig(width=cfg.width, layers=layers, heads=4, kv_heads=2, window=window, mlp=2)
    return Stack(stack, 1, (cfg.size[0] // PATCH, cfg.size[1] // PATCH), FPS / TUBELET, False)


class Encoder(nn.Module):
    """It is causal in time, so a context's tokens know nothing of the future."""

    def __init__(self, cfg: JepaConfig) -> None:
        super().__init__()
        self.fine = nn.Linear(TUBELET * 3 * (PATCH // 2) ** 2, cfg.width // 2)
        self.coarse, self.stack = nn.Linear(2 * cfg.width, cfg.width), _stack(cfg, 1, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        """[N, T, H, W, 3] to [N, T / 2, 1, tokens, width]."""
        pattern = "n (t k) (h a i) (w b j) c -> n t 1 (h w) (a b) (k i j c)"
        x = rearrange(pixels, pattern, k=TUBELET, a=2, b=2, i=PATCH // 2, j=PATCH // 2)
        return self.stack(self.coarse(F.gelu(self.fine(x)).flatten(-2)))


class SmallJepa(nn.Module):
    def __init__(self, cfg: JepaConfig) -> None:
        super().__init__()
        self.cfg, self.encoder = cfg, Encoder(cfg)
        self.mask = nn.Parameter(
            0.2 * torch.randn(cfg.size[0] * cfg.size[1] // PATCH**2, cfg.width)
        )
        self.predictor = _stack(cfg, 2, max(WINDOWS) // TUBELET)
        self.head = nn.Linear(cfg.width, cfg.width)

    def guess(self, context: Tensor, frames: int) -> Tensor:
        """The tokens [N, K, width] of so many `frames` after the pixels `context`."""
        past = self.encoder(context)
        masks = self.mask.expand(len(past), frames // TUBELET, 1, -1, -1)
        x = self.predictor(torch.cat([past + self.mask, masks], 1))[:, past.shape[1] :]
        return self.head(x).flatten(1, 3)

    def forward(self, pixels: Tensor, context: int) -> tuple[Tensor, Tensor]:
        """It is a `Predictor`."""
        guess = self.guess(pixels[:, :context], pixels.shape[1] - context)
        return guess, future_tokens(self.encoder, pixels, context)


def future_tokens(encoder: nn.Module, pixels: Tensor, context: int) -> Tensor:
    return encoder(pixels)[:, context // TUBELET :].flatten(1, 3)
