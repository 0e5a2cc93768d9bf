"""Train the guide's lens on frames and their true states. It needs no other network."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B
from miralib import ranks
from miralib.config import Count, config
from miralib.errors import MiraError
from miralib.guide.atlas import Atlas
from miralib.guide.camera import unturned
from miralib.guide.lens import Lens, last_two, planes
from miralib.guide.loupe import Loupe
from miralib.guide.training.pool import Pool
from miralib.guide.training.reader import NEAREST, surprise
from miralib.labels import BALL_LABEL
from miralib.training.clips import send
from miralib.training.loop import UNWATCHED, History, Monitor, Report, fit
from miralib.training.optimiser import FitConfig

ASTRAY = 0.15  # the most that the loupe is put off the ball by, as a standard deviation
WHOLE = 8  # the atlas learns from one whole view for this many of the loupe's cut-outs


@config
class LensStage:
    fit: FitConfig  # its batch counts views that show the ball
    matches: Count  # the data's first, whose frames are all held on the device


def atlas_loss(atlas: Atlas, frames: Tensor, car: Tensor) -> Tensor:
    """For uint8 `frames` [N, H, W, 3], as filmed from `car` [N, FIELDS]."""
    small, palette = atlas.shrunk(planes(frames))
    colours, spread, depth = atlas(car, palette)
    misfit = ((small - colours).square().sum(1) + 1e-3).sqrt()
    # The spread and the colours are fitted apart, or a thin line would be given up as noise.
    fitted = misfit / (spread.detach() + 0.1) + 0.3 * (misfit.detach() / spread + spread.log())
    return (fitted * (depth > 0)).mean()


def loupe_losses(loupe: Loupe, frames: Tensor, state: Tensor) -> dict[str, Tensor]:
    """For uint8 `frames` [N, F, H, W, 3] that show the ball, and `state` [N, 2, FIELDS]."""
    (car, ball), camera = state.unbind(1), loupe.camera
    before, last = last_two(frames)
    point, depth = camera.project(car, ball[:, B.POSITION])
    truth = torch.cat([point, depth.log()], -1)
    # In the picture, an error of a given length shrinks with the distance.
    scale = F.pad((camera.focal / depth).expand(-1, 2), (0, 1), value=1)
    level = ASTRAY * ranks.rand(len(truth), 1, device=truth.device) ** 2
    found, doubt = loupe.look(last, truth + level * scale * ranks.randn_like(truth))
    miss = (found - truth).abs()

    # The markings turn with the ball, and against a camera that turns.
    spin = unturned(ball[:, B.SPIN], car[:, B.CAMERA]) - F.pad(car[:, B.TURN], (2, 0))
    told, spin_doubt = loupe.spin(last, truth, before)
    wrong = (told - spin).abs()
    return {
        # A root, so that the many small errors count beside the few large ones.
        "place": ((miss / scale).sum(-1) + 0.01).sqrt().mean(),
        "spin": 0.1 * wrong.sum(-1).mean(),
        "doubt": (surprise(miss, doubt) + surprise(wrong, spin_doubt)).mean(),
    }


def train_lens(
    lens: Lens,
    pool: Pool,
    stage: LensStage,
    checkpoint: Path | None = None,
    settings: dict[str, Any] | None = None,
    monitor: Monitor = UNWATCHED,
) -> History:
    """Train it in place, in fp32."""
    frames, state = pool.frames.flatten(0, 1), pool.state.flatten(0, 1)[:, :2].float()
    _, depth = lens.loupe.camera.project(state[:, 0], state[:, 1, B.POSITION])
    masks = pool.masks.flatten(0, 1)[:, -1].split(1024)
    shown = torch.cat([(some == BALL_LABEL).flatten(1).any(1) for some in masks])
    balls = (shown & (depth[:, 0] > NEAREST)).nonzero()[:, 0].cpu()
    if not len(balls):
        raise MiraError("No view shows the ball in the lens's matches. Make them longer.")

    def feed(step: int) -> tuple[Tensor, Tensor]:
        batch = stage.fit.batch
        anywhere = torch.randint(len(frames), (batch,))[ranks.share(batch)][::WHOLE]
        close = balls[torch.randint(len(balls), (batch,))][ranks.share(batch)]
        return send(anywhere, frames.device), send(close, frames.device)

    def loss(views: tuple[Tensor, Tensor]) -> tuple[Tensor, Report]:
        anywhere, close = views
        report = loupe_losses(lens.loupe, frames[close], state[close])
        report["atlas"] = atlas_loss(lens.atlas, frames[anywhere, -1], state[anywhere, 0])
        total = torch.stack(list(report.values())).sum()
        return total, {name: x.detach() for name, x in (report | {"loss": total}).items()}

    return fit(lens, loss, stage.fit, checkpoint, settings, monitor=monitor, feed=feed)
