"""Train a small JEPA to predict what a moving average of its own encoder makes of the future."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.codec import to_pixels
from miralib.data.generate import match_seed
from miralib.disk_cache import cached, concatenated
from miralib.extras import train_stage
from miralib.reward.jepa import WINDOWS, JepaConfig, SmallJepa, future_tokens
from miralib.reward.surprise import TUBELET
from miralib.training.loop import UNWATCHED, Loss, Monitor, Report
from miralib.training.optimiser import FitConfig

DATA_SEED = 24  # of its matches
MOMENTUM = 0.99  # of the encoder that gives its targets
Views = Callable[[int], np.ndarray]  # from a match's seed to some of its video, [P, T, H, W, 3]


def train_jepa(
    out: Path,
    cfg: JepaConfig,
    fit: FitConfig,
    views: Views,
    matches: int,
    device: str | torch.device = "cpu",
    monitor: Monitor = UNWATCHED,
) -> SmallJepa:
    """On the `views` of so many `matches`. It makes whatever steps the folder `out` still lacks."""
    torch.manual_seed(fit.seed)
    net, settings = SmallJepa(cfg).to(device), {"fit": asdict(fit), "matches": matches}
    both = nn.ModuleDict({"net": net, "teacher": deepcopy(net.encoder).requires_grad_(False)})
    loss = partial(_loss, net, both["teacher"], fit.batch, views, matches)
    train_stage(both, loss, fit, out, "jepa", settings, monitor=monitor)
    return net


def _loss(net: SmallJepa, teacher: nn.Module, batch: int, views: Views, matches: int) -> Loss:
    seeds = (match_seed(DATA_SEED, number) for number in range(matches))
    videos = concatenated(cached("views", partial(_stored, views), seeds))["views"]

    def loss(step: int) -> tuple[Tensor, Report]:
        window = WINDOWS[step % len(WINDOWS)]
        context = TUBELET * int(torch.randint(window // 8, window // TUBELET, ()))
        times = torch.randint(videos.shape[1] - window + 1, (batch, 1)) + torch.arange(window)
        chosen = videos[torch.randint(len(videos), (batch, 1)), times]
        pixels = to_pixels(chosen.to(net.mask.device))
        with torch.no_grad():
            torch._foreach_lerp_([*teacher.parameters()], [*net.encoder.parameters()], 1 - MOMENTUM)
            target = future_tokens(teacher, pixels, context)
        error = F.l1_loss(net.guess(pixels[:, :context], window - context), target)
        return error, {"loss": error.detach(), "deviation": target.std(0).mean()}  # 0 is a collapse

    return loss


def _stored(views: Views, seed: int) -> dict[str, Tensor]:
    return {"views": torch.from_numpy(views(seed))}
