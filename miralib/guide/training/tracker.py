"""Train the guide's tracker, on what its reader and its lens make of the data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from miralib import bodies as B
from miralib import ranks
from miralib.codec import Codec
from miralib.data import Dataset
from miralib.errors import MiraError
from miralib.guide import Guide
from miralib.guide.reader import Reading
from miralib.guide.sketch import BODIES
from miralib.guide.training.constants import constant
from miralib.guide.training.pool import hold
from miralib.guide.training.reader import ReaderStage
from miralib.store import read_tensors
from miralib.training.clips import send
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.world import flow

# What an error in each field costs. Those in speed grow as the match is played on.
COSTS = (1, 1, 4, *[1] * 3, *[0.1] * 3, *[1] * 6, 2, 2, 0.3, 0.5, 0.1, 0.3, 0.3)
BALL_COSTS = (0.5,) * 6 + (0.05,) * 3
ABSENT = 0.1  # the share of the tracker's clips whose keys are not known
UNSEEN = 0.05  # and of those that a lens has no frames for, as in an opening
TOGETHER = 16  # latents that are read at a time


class Readings(NamedTuple):
    """Latents that follow each other, but for goals' replays. Every part is [latents, ...]."""

    keys: Tensor
    truth: Tensor  # [latents, 5, FIELDS]
    parts: list[Tensor]  # of a `Reading`, each [latents, 2, 4, ...]: with the frames, and without


@torch.no_grad()
def read_span(guide: Guide, codec: Codec, data: Dataset, path: Path, noise: float) -> Readings:
    """One file of the cached latents of `data`. Each latent has up to `noise` added."""
    device, tensors = codec.latent_std.device, read_tensors(path)[0]
    frames = hold(codec, data, [path], "tracker").frames if guide.lens else None
    played, rng, found = (~tensors["replay"]).nonzero()[:, 0], torch.Generator().manual_seed(0), []
    for times in played.split(TOGETHER):
        z = tensors["z"][times, None].float()
        level = flow.broadcast(noise * torch.rand(len(z), generator=rng), z)
        z = (z + level * torch.randn(z.shape, generator=rng)).to(device)
        plain = guide.reader(z)
        plain = plain._replace(cells=plain.cells.amax(-1, keepdim=True))  # all that is used of them
        both = [plain, plain]
        if guide.lens and frames is not None:
            both = [guide.lens(plain, frames[times, None]), guide.lens(plain, None)]
        found.append([torch.cat(part, 1) for part in zip(*both, strict=True)])
    keys, truth = tensors["keys"][played], tensors["state"][played, 0, BODIES].float()
    parts = [torch.cat(part) for part in zip(*found, strict=True)]
    return Readings(keys.to(device), truth.to(device), parts)


def tracker_loss(
    guide: Guide, reading: Reading, keys: Tensor, truth: Tensor
) -> tuple[Tensor, Report]:
    """For clips [B, T, ...], whose states are `truth` [B, T, 5, FIELDS]."""
    absent = ranks.rand(len(truth), 1, 1, device=truth.device) < ABSENT
    found, _ = guide.estimates(reading, keys, absent.expand(keys.shape[:3]))
    error, shown = found - truth, truth[:, :, :1, B.AWAY] == 0
    # Whether a car will hit the ball depends on where each is as seen from the other.
    gap = (truth[:, :, 1:] - truth[:, :, :1])[..., B.POSITION].norm(dim=-1, keepdim=True)
    apart = (error[:, :, 1:] - error[:, :, :1])[..., :6].abs() * (-gap).exp()
    errors = {
        "car": error[:, :, 1:].abs() * constant(COSTS, truth.device),
        "ball": error[:, :, :1, :9].abs() * constant(BALL_COSTS, truth.device) * shown,
        "near": apart * shown,
    }
    # Play goes on from the last estimate, and the first few cannot know a speed.
    late = torch.arange(1, truth.shape[1] + 1, device=truth.device)[:, None].float() ** 2
    report = {name: (x.sum(-1) * late).mean() / late.mean() for name, x in errors.items()}
    loss = torch.stack(list(report.values())).sum()
    return loss, {name: x.detach() for name, x in (report | {"loss": loss}).items()}


def train_tracker(
    guide: Guide,
    codec: Codec,
    data: Dataset,
    files: Iterable[Path],
    stage: ReaderStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train it in place. `files` are cached latents of `data`, which are read once beforehand."""
    guide.requires_grad_(False).tracker.requires_grad_(True)
    paths = tqdm(files, "readings", unit="file", disable=ranks.rank() > 0)
    spans = [read_span(guide, codec, data, path, stage.noise) for path in paths]
    keys, truth = torch.cat([x.keys for x in spans]), torch.cat([x.truth for x in spans])
    parts = [torch.cat(part) for part in zip(*(x.parts for x in spans), strict=True)]
    # A stream is never primed across a goal: the guide reads from the next kickoff on.
    number = torch.cat([torch.full((len(x.keys),), n) for n, x in enumerate(spans)])
    number[truth[:, 0, B.AWAY.start].cpu() > 0] = -1
    windows = number.unfold(0, min(stage.latents, len(number)), 1)
    starts = ((windows == windows[:, :1]) & (windows >= 0)).all(1).nonzero()[:, 0]
    if not len(starts) or len(number) < stage.latents:
        raise MiraError(f"No match has the tracker's {stage.latents} latents of play in a row.")

    def feed(step: int) -> tuple[Tensor, Tensor]:
        batch = stage.fit.batch
        times = starts[torch.randint(len(starts), (batch, 1))] + torch.arange(stage.latents)
        unseen, mine = (torch.rand(batch, 1) < UNSEEN).long(), ranks.share(batch)
        return send(times[mine], keys.device), send(unseen[mine], keys.device)

    def loss(clips: tuple[Tensor, Tensor]) -> tuple[Tensor, Report]:
        times, unseen = clips
        reading = Reading(*(part[times, unseen] for part in parts))
        return tracker_loss(guide, reading, keys[times], truth[times])

    net = guide.tracker
    return fit(net, loss, stage.fit, checkpoint, settings, monitor=monitor, feed=feed, uniform=True)
