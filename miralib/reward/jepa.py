"""A small JEPA, trained on the arena's play. It stands in for V-JEPA 2, and is not that model."""

from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib.arena import FPS, VIEW_SIZE
from miralib.codec import to_pixels
from miralib.config import Count, config
from miralib.data.generate import match_seed
from miralib.disk_cache import cached, concatenated
from miralib.extras import WEIGHTS, train_stage
from miralib.layers import Stack, StackConfig
from miralib.metrics.clips import unseen_clip
from miralib.reward.surprise import TUBELET
from miralib.training.loop import Loss, Report
from miralib.training.optimiser import FitConfig

PATH = WEIGHTS / "small-jepa.safetensors"
DATA_SEED, FRAMES = 24, 64  # of each match
PATCH = 16
WINDOWS = 8, 16, 16, 24  # it learns on these, with any context
MOMENTUM = 0.99  # of the encoder that gives the targets


@config
class JepaConfig:
    width: Count = 96
    size: tuple[Count, Count] = VIEW_SIZE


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
        return guess, _future(self.encoder, pixels, context)


def _future(encoder: nn.Module, pixels: Tensor, context: int) -> Tensor:
    return encoder(pixels)[:, context // TUBELET :].flatten(1, 3)


def train_jepa(out: Path, cfg: FitConfig, matches: int) -> SmallJepa:
    torch.manual_seed(cfg.seed)
    net, settings = SmallJepa(JepaConfig()), {"fit": asdict(cfg), "matches": matches}
    both = nn.ModuleDict({"net": net, "teacher": deepcopy(net.encoder).requires_grad_(False)})
    loss = partial(_loss, net, both["teacher"], cfg.batch, matches)
    train_stage(both, loss, cfg, out, "jepa", settings)
    return net


def _loss(net: SmallJepa, teacher: nn.Module, batch: int, matches: int) -> Loss:
    size = net.cfg.size

    def make(seed: int) -> dict[str, Tensor]:
        return {"views": torch.from_numpy(unseen_clip(seed, FRAMES, size).frames)}

    seeds = (match_seed(DATA_SEED, number) for number in range(matches))
    views = concatenated(cached("views", make, seeds))["views"]

    def loss(step: int) -> tuple[Tensor, Report]:
        window = WINDOWS[step % len(WINDOWS)]
        context = TUBELET * int(torch.randint(window // 8, window // TUBELET, ()))
        times = torch.randint(FRAMES - window + 1, (batch, 1)) + torch.arange(window)
        pixels = to_pixels(views[torch.randint(len(views), (batch, 1)), times])
        with torch.no_grad():
            torch._foreach_lerp_([*teacher.parameters()], [*net.encoder.parameters()], 1 - MOMENTUM)
            target = _future(teacher, pixels, context)
        error = F.l1_loss(net.guess(pixels[:, :context], window - context), target)
        return error, {"loss": error.detach(), "spread": target.std(0).mean()}  # 0 is a collapse

    return loss
