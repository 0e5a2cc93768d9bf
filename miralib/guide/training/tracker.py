"""Train the guide's tracker. The reader is fixed by then, so it reads each latent only once."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from miralib import bodies as B
from miralib import ranks
from miralib.errors import MiraError
from miralib.guide import Guide
from miralib.guide.reader import Reading
from miralib.guide.sketch import BODIES
from miralib.guide.training.constants import constant
from miralib.guide.training.reader import ReaderStage
from miralib.store import TensorFile
from miralib.training.clips import send
from miralib.training.latents import PIECE
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit

# What an error in each field costs. One in speed grows as the match is played on.
COSTS = (1, 1, 4, *[1] * 3, *[0.1] * 3, *[1] * 6, 2, 2, 0.3, 0.5, 0.1, 0.3, 0.3)
ABSENT = 0.1  # the share of clips whose keys are not known


class Read(NamedTuple):
    """Latents that have been read. Each tensor begins with [latents], or for clips with [B, T]."""

    reading: Reading  # of the four views
    keys: Tensor  # bool [..., 4, rows, 9]
    truth: Tensor  # [..., 5, FIELDS]

    def at(self, times: Tensor) -> "Read":
        return Read(Reading(*(x[times] for x in self.reading)), self.keys[times], self.truth[times])


@torch.no_grad()
def read_latents(guide: Guide, files: list[Path], stage: ReaderStage) -> tuple[Read, Tensor]:
    """All the latents in `files`, and the numbers of those that begin a clip with no replay."""
    device, readings, rest, starts, done = guide.reader.places.device, [], [], [], 0
    for path in tqdm(files, "reading", unit="file", disable=ranks.rank() > 0):
        z, keys, state, replay = map(TensorFile(path).read, ("z", "keys", "state", "replay"))
        rng = torch.Generator().manual_seed(done)  # the same on each rank, and after a restart
        for some in z.float().split(PIECE):
            level = stage.noise * torch.rand((), generator=rng)
            some = some + level * torch.randn(some.shape, generator=rng)
            readings.append([x[0] for x in guide.reader(some[None].to(device))])
        rest.append((keys, state[:, 0, BODIES].float()))
        if len(z) >= stage.latents:
            starts.append(done + (~replay).unfold(0, stage.latents, 1).all(1).nonzero()[:, 0])
        done += len(z)
    if not sum(map(len, starts)):
        raise MiraError(f"No match is long enough for a clip of {stage.latents} latents.")
    reading = Reading(*(torch.cat(part) for part in zip(*readings, strict=True)))
    keys, truth = (torch.cat(part).to(device) for part in zip(*rest, strict=True))
    return Read(reading, keys, truth), torch.cat(starts)


def tracker_loss(guide: Guide, clips: Read) -> tuple[Tensor, Report]:
    truth = clips.truth
    absent = ranks.rand(len(truth), 1, 1, device=truth.device) < ABSENT
    found, _ = guide.estimates(clips.reading, clips.keys, absent.expand(clips.keys.shape[:3]))
    error, shown = found - truth, truth[:, :, :1, B.AWAY] == 0
    # Whether a car will hit the ball depends on where each is as seen from the other.
    gap = (truth[:, :, 1:] - truth[:, :, :1])[..., B.POSITION].norm(dim=-1, keepdim=True)
    apart = (error[:, :, 1:] - error[:, :, :1])[..., :6].abs() * (-gap).exp()
    report = {
        "car": (error[:, :, 1:].abs() * constant(COSTS, truth.device)).sum(-1).mean(),
        "ball": (error[:, :, :1, :6].abs() * shown).sum(-1).mean() / 2,
        "near": (apart * shown).sum(-1).mean(),
    }
    loss = torch.stack(list(report.values())).sum()
    return loss, {name: x.detach() for name, x in (report | {"loss": loss}).items()}


def train_tracker(
    guide: Guide,
    files: list[Path],
    stage: ReaderStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """In place. What the reader makes of `files` is held on the device, at 1.2 MB a minute."""
    pool, starts = read_latents(guide, files, stage)

    def feed(step: int) -> Tensor:
        first = starts[torch.randint(len(starts), (stage.fit.batch,))][ranks.share(stage.fit.batch)]
        return send(first[:, None] + torch.arange(stage.latents), pool.keys.device)

    def loss(times: Tensor) -> tuple[Tensor, Report]:
        return tracker_loss(guide, pool.at(times))

    net, cfg = guide.tracker, stage.fit
    return fit(net, loss, cfg, checkpoint, settings, monitor=monitor, feed=feed, uniform=True)
