"""What the reader made of a latent, sharpened against the frames that the latent was made from.

A latent places a car or the ball to about a pixel, and a second later that decides whether they
meet. The frames place them to a fraction of one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies as B
from miralib.codec import CodecConfig, to_pixels
from miralib.config import config
from miralib.guide.atlas import Atlas, AtlasConfig
from miralib.guide.camera import Camera
from miralib.guide.loupe import Loupe
from miralib.guide.network import NetworkConfig
from miralib.guide.reader import Reading

UNSEEN_SPIN = 1.0  # the doubt of a spin that no frame was looked at for


@config
class LensConfig(NetworkConfig):
    """Its width and layers are those of the loupe's two networks."""

    atlas: AtlasConfig = AtlasConfig()  # of the scenery


def planes(frames: Tensor) -> Tensor:
    """Uint8 [..., H, W, 3] to pixels [..., 3, H, W]."""
    return to_pixels(frames.movedim(-1, -3).contiguous())


def last_two(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Uint8 [N, F, H, W, 3] to the pixels [N, 3, H, W] of the last frame but one, and the last."""
    return planes(frames[:, max(frames.shape[1] - 2, 0)]), planes(frames[:, -1])


class Lens(nn.Module):
    def __init__(self, cfg: LensConfig, codec: CodecConfig, camera: Camera) -> None:
        super().__init__()
        self.atlas = Atlas(cfg.atlas, codec.size, camera)
        self.loupe = Loupe(camera, cfg.width, cfg.layers)

    def forward(self, reading: Reading, frames: Tensor | None) -> Reading:
        """`reading` [...], whose ball gains its spin. With no frames it is otherwise as it was.

        `frames` are uint8 [..., F, H, W, 3], and end with the one that was read.
        """
        if frames is None:
            doubt = F.pad(reading.ball_doubt, (0, 3), value=UNSEEN_SPIN)
            return reading._replace(ball=F.pad(reading.ball, (0, 3)), ball_doubt=doubt)
        flat = Reading(*(part.flatten(0, -2).float() for part in reading))
        before, last = last_two(frames.flatten(0, -5))
        with torch.autocast(frames.device.type, enabled=False):
            parts = *self._car(flat, last), *self._ball(flat, last, before), flat.cells
        return Reading(*(part.unflatten(0, frames.shape[:-4]) for part in parts))

    def _car(self, reading: Reading, frames: Tensor) -> tuple[Tensor, Tensor]:
        car, doubt = reading.car.clone(), reading.car_doubt.clone()
        car[:, B.CAMERA] = F.normalize(car[:, B.CAMERA], dim=-1)
        along, up, angle = doubt[:, :2].amax(1), doubt[:, 2], doubt[:, B.CAMERA].amax(1)
        leeway = torch.stack([along, along, up, angle], -1).exp()
        car, spread = self.atlas.align(frames, car, leeway)
        doubt[:, B.POSITION], doubt[:, B.CAMERA] = spread.log().split(3, -1)
        return car, doubt

    def _ball(self, reading: Reading, frames: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        ball, doubt = self.loupe.find(frames, reading.ball)
        better = doubt.sum(-1, keepdim=True) < reading.ball_doubt.sum(-1, keepdim=True)
        ball, doubt = ball.where(better, reading.ball), doubt.where(better, reading.ball_doubt)
        spin, spin_doubt = self.loupe.spin(frames, ball, before)
        return torch.cat([ball, spin], -1), torch.cat([doubt, spin_doubt], -1)
