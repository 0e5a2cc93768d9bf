"""Train the codec's decoder together with the marks that it is shown. No latent changes."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from miralib import ranks
from miralib.codec import Codec, to_pixels
from miralib.config import Amount, Count, Length, Positive, Share, config
from miralib.data import Dataset
from miralib.guide.marks import Marks
from miralib.guide.training.lettering import with_random_boards
from miralib.guide.training.pool import Pool, hold
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL, HUD_LABEL
from miralib.training.clips import send
from miralib.training.latents import first_matches
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig
from miralib.world import flow


@config
class DrawingStage:
    fit: FitConfig  # its batch counts clips of one view
    matches: Count  # the data's first, whose frames are all held on the device
    latents: Length = 3  # in a clip
    guided: Share = 0.5  # the share of clips with marks. The rest keep it a plain decoder too.
    noise: Amount = 0.1  # the most that is added to a latent
    guided_noise: Amount = 0.6  # and to one with marks, so that they count
    l2_weight: Amount = 8.0  # of the squared error of pixels, beside the absolute one
    ball_weight: Positive = 2.0  # of the ball's pixels
    car_weight: Positive = 5.0  # of the other players' cars


def drawing_loss(
    codec: Codec, marks: Marks, clips: Pool, views: Tensor, stage: DrawingStage
) -> tuple[Tensor, Report]:
    """For `clips` [B, T, ...], each from the view of that number in `views` [B]."""
    z, count = clips.z.float(), len(views)
    told = (ranks.rand(count, 1, device=z.device) < stage.guided).repeat(1, z.shape[1])
    told[:, 0] &= ranks.rand(count, device=z.device) > 0.1  # primed latents have no marks
    most = torch.where(told, stage.guided_noise, stage.noise)
    level = most * ranks.rand(count, 1, device=z.device) ** 2
    z = z + flow.broadcast(level, z) * ranks.randn_like(z)
    extra = marks(clips.state)
    extra = extra * flow.broadcast(told.repeat_interleave(codec.cfg.time_fold, 1), extra)

    error = codec.decode(z, extra=extra).float() - to_pixels(clips.frames.flatten(1, 2))
    masks, own = clips.masks.flatten(1, 2), (FIRST_CAR_LABEL + views)[:, None, None, None]
    cars = (masks >= FIRST_CAR_LABEL) & (masks < HUD_LABEL) & (masks != own)
    weights = 1 + (stage.ball_weight - 1) * (masks == BALL_LABEL) + (stage.car_weight - 1) * cars
    squared = error.square().mean(-1)
    loss = (weights * (error.abs().mean(-1) + stage.l2_weight * squared)).mean()
    each, marked = squared.detach().mean((1, 2, 3)), told[:, -1]
    report = {"loss": loss.detach()}
    for name, which in (("mse", ~marked), ("marked mse", marked)):
        report[name] = (each * which).sum() / which.sum().clamp(min=1)
    return loss, report


def train_drawing(
    codec: Codec,
    marks: Marks,
    data: Dataset,
    files: list[Path],
    stage: DrawingStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    monitor: Monitor = UNWATCHED,
    lettering: bool = False,
) -> History:
    """Train both in place. `files` are the cached latents of `data`.

    `lettering` trains that part of the marks alone, on random scoreboards. Otherwise it rests.
    """
    pool, batch = hold(codec, data, first_matches(files, stage.matches), "drawing"), stage.fit.batch
    (latents, views), device = pool.z.shape[:2], pool.z.device

    def feed(step: int) -> tuple[Tensor, Tensor]:
        """A clip may cross from one match to the next, as play does from a replay to a kickoff."""
        times = torch.randint(latents, (batch, 1)) + torch.arange(stage.latents)
        mine = ranks.share(batch)
        return send(times[mine] % latents, device), send(
            torch.randint(views, (batch,))[mine], device
        )

    def loss(places: tuple[Tensor, Tensor]) -> tuple[Tensor, Report]:
        times, view = places
        clips = Pool(*(part[times, view[:, None]] for part in pool))
        if lettering:
            state, frames = with_random_boards(marks, clips.state, clips.frames, clips.masks)
            clips = clips._replace(state=state, frames=frames)
        return drawing_loss(codec, marks, clips, view, stage)

    both = nn.ModuleDict({"codec": codec, "marks": marks}).requires_grad_(not lettering)
    if marks.lettering is not None:
        marks.lettering.requires_grad_(lettering)
    codec.bottleneck.requires_grad_(False)
    if codec.cfg.features != "frozen":
        codec.encoder.requires_grad_(False)
    return fit(
        both,
        loss,
        stage.fit,
        checkpoint,
        settings,
        dtype,
        monitor=monitor,
        feed=feed,
        uniform=not lettering,
    )
