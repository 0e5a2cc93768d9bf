"""Train the codec's bottleneck and decoder."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from miralib import ranks
from miralib.codec import Codec
from miralib.codec.bottlenecks import set_bottleneck
from miralib.codec.losses import CodecLoss, CodecLossConfig
from miralib.config import Count, Length, Positive, config
from miralib.data import Dataset
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL, HUD_LABEL
from miralib.store import read_json, write_json
from miralib.training.clips import Clips, send
from miralib.training.identity import data_identity, weights_identity
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig
from miralib.training.parallel import Parallel

CALIBRATION_BATCHES = 8
SOLVING_BATCHES = 48  # for a least-squares bottleneck, which has far more to estimate


@config
class MaskedLossConfig(CodecLossConfig):
    """The codec's loss, with more weight on objects where the data has masks."""

    ball_weight: Positive = 1.0  # of the pixels that a mask labels as the ball
    car_weight: Positive = 1.0  # and as any car

    def pixel_weights(self, masks: Tensor) -> Tensor:
        """Uint8 `masks` of any shape to floats."""
        weights = torch.ones(256, device=masks.device)
        weights[BALL_LABEL] = self.ball_weight
        weights[FIRST_CAR_LABEL:HUD_LABEL] = self.car_weight
        return weights[masks.long()]


@config
class CodecStage:
    fit: FitConfig  # its batch counts clips of one view
    loss: MaskedLossConfig  # the terms, and their weights
    latents: Length  # in a clip
    uses: Count | None = None  # how often a frame serves. None is 4, or 10 if it is rendered.


def train_codec(
    codec: Codec,
    data: Dataset,
    stage: CodecStage,
    checkpoint: Path | None = None,
    dtype: torch.dtype = torch.float32,
    parallel: Parallel = None,
    recompute: bool = False,
    decoder_only: bool = False,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train `codec` in place, and standardise its latents. `decoder_only` changes no latent."""
    if codec.raw:
        raise MiraError("A codec of pixels has nothing to learn. Train the world model alone.")
    device, cfg = codec.latent_std.device, stage.fit
    ranks.per_rank(cfg.batch)
    frames = stage.latents * codec.cfg.time_stride
    solved = codec.cfg.bottleneck == "least_squares"
    calibration = min(SOLVING_BATCHES, cfg.steps) if solved else CALIBRATION_BATCHES
    steps = max(cfg.steps, calibration)
    clips = Clips(data, codec.cfg, frames, cfg.batch, steps, cfg.seed, device, stage.uses)
    settings = asdict(stage) | {"codec": asdict(codec.cfg), "data": data_identity(data)}
    trained = bool(codec.feature_mean.any())
    settings["start"] = weights_identity(codec) if trained else None

    def batches() -> list[Tensor]:  # made when needed, so that training does not hold them
        return [clips(step)[0].to(device) for step in range(calibration)]

    @torch.no_grad()
    def features() -> Tensor:
        return torch.cat([codec.features(pixels) for pixels in batches()])

    sample = features()
    if not trained:  # a codec that is trained further keeps its statistics
        codec.feature_mean.copy_(ranks.mean(sample.flatten(0, -2).mean(0)))
        codec.feature_std.copy_(ranks.var(sample.flatten(0, -2)).sqrt() + 1e-6)
        set_bottleneck(
            codec, (sample - codec.feature_mean) / codec.feature_std, torch.cat(batches())
        )
    criterion = CodecLoss(stage.loss, codec)

    def feed(step: int) -> tuple[Tensor, Tensor | None]:
        pixels, masks = clips(step)
        weights = None if masks is None else stage.loss.pixel_weights(send(masks, device))
        return send(pixels, device), weights

    def loss(fed: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Report]:
        return criterion(*fed)

    codec.bottleneck.requires_grad_(codec.cfg.bottleneck == "learned" and not decoder_only)
    if decoder_only and codec.cfg.features != "frozen":
        codec.encoder.requires_grad_(False)
    history = fit(
        codec,
        loss,
        cfg,
        checkpoint,
        settings,
        dtype,
        parallel=parallel,
        recompute=recompute,
        monitor=monitor,
        feed=feed,
        uniform=data.rendered and not recompute,  # other data may have masks in some batches only
    )
    if not decoder_only:
        sample = sample if codec.cfg.features == "frozen" else features()
        _standardise(codec, sample, checkpoint.with_suffix(".json") if checkpoint else None)
    return history


@torch.no_grad()
def _standardise(codec: Codec, features: Tensor, record: Path | None) -> None:
    """Give the latents of `features` [B, T, rows, columns, width] zero mean and unit variance.

    The statistics are kept in `record`. Measured again by another number of processes they would
    round differently, and the world model's checkpoints would then belong to another codec.
    """
    z = codec.compress(features).flatten(0, -2)
    found = {
        "weights": weights_identity(codec),
        "mean": (codec.latent_mean + ranks.mean(z.mean(0)) * codec.latent_std).tolist(),
        # One scale for all channels, so that those which matter more to the picture stay larger.
        "std": (codec.latent_std * ranks.var(z).mean().sqrt()).item(),
    }
    if record:
        with ranks.rank_zero_first():
            if record.exists() and (kept := read_json(record)).get("weights") == found["weights"]:
                found = kept
            elif not ranks.rank():
                write_json(record, found)
    codec.latent_mean.copy_(torch.tensor(found["mean"]))
    codec.latent_std.copy_(torch.tensor(found["std"]))
