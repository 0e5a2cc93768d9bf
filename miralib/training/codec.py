"""Train the codec's bottleneck and decoder."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from miralib.codec import Codec
from miralib.codec.losses import CodecLoss, CodecLossConfig
from miralib.config import Count, config
from miralib.data import Dataset
from miralib.training.clips import Clips
from miralib.training.identity import data_identity, weights_identity
from miralib.training.loop import History, fit
from miralib.training.optimiser import FitConfig

CALIBRATION_BATCHES = 8


@config
class CodecStage:
    fit: FitConfig
    loss: CodecLossConfig
    latents: Count  # in a clip


def train_codec(
    codec: Codec,
    data: Dataset,
    stage: CodecStage,
    checkpoint: Path | None = None,
    dtype: torch.dtype = torch.float32,
) -> History:
    """Train `codec` in place, and standardise its latents."""
    device, cfg = codec.latent_std.device, stage.fit
    frames = stage.latents * codec.cfg.time_stride
    clips = Clips(data, codec.cfg, frames, cfg.batch, max(cfg.steps, CALIBRATION_BATCHES), cfg.seed)
    settings = asdict(stage) | {"codec": asdict(codec.cfg), "data": data_identity(data)}
    trained = bool(codec.feature_mean.any())
    settings["start"] = weights_identity(codec) if trained else None
    sample = torch.cat([codec.features(clips(i)[0].to(device)) for i in range(CALIBRATION_BATCHES)])
    if not trained:  # a codec that is trained further keeps its statistics
        codec.feature_mean.copy_(sample.flatten(0, -2).mean(0))
        codec.feature_std.copy_(sample.flatten(0, -2).std(0) + 1e-6)
    criterion = CodecLoss(stage.loss, codec)

    def loss(step: int) -> tuple[Tensor, dict[str, float]]:
        pixels, masks = clips(step)
        return criterion(pixels.to(device), None if masks is None else masks.to(device))

    history = fit(codec, loss, cfg, checkpoint, settings, dtype)
    with torch.no_grad():
        z = codec.compress(sample).flatten(0, -2)
        codec.latent_mean += z.mean(0) * codec.latent_std
        # One scale for all channels, so that those which matter more to the picture stay larger.
        codec.latent_std *= z.var(0).mean().sqrt()
    return history
