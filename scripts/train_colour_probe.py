"""Train the head of the table's action probe, on the true places of players who press at random."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from miralib.data.checks import whole
from miralib.data.generate import match_seed
from miralib.errors import MiraError
from miralib.metrics.action_probe import WINDOW, pressed
from miralib.metrics.table.probe import ColourProbe, motion
from miralib.model import save_weights
from miralib.table import FPS, Match
from miralib.table.layout import BLOW, MIRRORS, ROLES
from miralib.table.moments import aimless_keys
from miralib.training.loop import Report, fit
from miralib.training.optimiser import FitConfig

DATA_SEED = 8  # the world model trains on dataset 0
FRAMES = 60 * FPS  # of a match
NOISE = 0.2  # pixels. A window's places are blurred by up to this, as a codec's pictures are.


def play(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The bodies by role as each view shows them, [4, T, 5, 2], and the keys, [4, T, 6]."""
    match, keys, places = Match(seed), aimless_keys(seed, FRAMES, holds=(2, 12)), []
    for held in keys.swapaxes(0, 1):
        places.append(match.places())
        match.step(held)
    pairs = zip(ROLES, MIRRORS, strict=True)
    return np.stack([np.array(places)[:, roles] * mirror for roles, mirror in pairs]), keys


def train(out: Path, steps: int = 4000, matches: int = 40) -> None:
    """Train a colour probe.

    Args:
        out: The safetensors file to write.
        steps: The number of updates.
        matches: The number of matches to learn from, of a minute each.
    """
    played = [play(match_seed(DATA_SEED, n)) for n in range(whole("matches", matches, 1))]
    places, keys = (np.concatenate(part) for part in zip(*played, strict=True))
    labels = torch.from_numpy(pressed(keys)[..., :BLOW]).float()
    cfg = FitConfig(
        steps=whole("steps", steps, 1), batch=256, learning_rate=5e-3, warmup=50, decay=0.7, ema=0
    )
    torch.manual_seed(cfg.seed)
    probe, rng = ColourProbe(), np.random.default_rng(cfg.seed)

    def loss(step: int) -> tuple[Tensor, Report]:
        views, starts = (rng.integers(count, size=cfg.batch) for count in labels.shape[:2])
        windows = places[views[:, None], starts[:, None] + np.arange(WINDOW)]
        windows += rng.uniform(0, NOISE, (cfg.batch, 1, 1, 1)) * rng.normal(size=windows.shape)
        logits = probe(torch.from_numpy(motion(windows)))
        value = F.binary_cross_entropy_with_logits(logits, labels[views, starts])
        return value, {"loss": value.detach()}

    fit(probe, loss, cfg)
    save_weights(probe, out)


if __name__ == "__main__":
    try:
        tyro.cli(train)
    except MiraError as error:
        sys.exit(str(error))
