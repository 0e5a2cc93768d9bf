"""A close look at the ball in a frame: where exactly it is, and how it spins.

The networks see a small square picture, cut out as if the camera were turned to where the ball is
thought to be. So a ball that is there is always the same circle, and they learn what is left over.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.guide.camera import Camera
from miralib.guide.network import Network

REACH = 0.35  # from the middle of a cut-out to its edge, at the ball's distance
SIDE = 20  # its samples, each way
SHADES = 2  # learned, for each sample
LOOKS = 3  # each begins where the last one ended


class Loupe(nn.Module):
    """A `ball` is [N, 3], as in a `Reading`, and `frames` are pixels [N, 3, H, W]."""

    offsets: Tensor

    def __init__(self, camera: Camera, width: int, layers: int) -> None:
        super().__init__()
        self.camera = camera
        self.shades = nn.Parameter(torch.cat([torch.ones(1, 3), torch.randn(SHADES - 1, 3)]))
        self.levels = nn.Parameter(torch.zeros(SHADES, 1))
        self.place = Network(SHADES * SIDE**2 + 4, 6, width, layers)
        self.turn = Network(2 * (SIDE - 6) ** 2 + 4, 6, width, layers)
        steps = torch.linspace(-REACH, REACH, SIDE)
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        self.register_buffer("offsets", offsets.flatten(0, 1), persistent=False)

    def look(self, frames: Tensor, ball: Tensor) -> tuple[Tensor, Tensor]:
        """A better `ball`, and the logarithm of the error to expect in it."""
        centre, axes = self._facing(ball)
        cut, shown = self._cut(frames, centre, axes)
        shades = ((self.shades @ cut + self.levels).tanh() + 1) * shown - 0.5
        out = self.place(torch.cat([shades.flatten(1), self._where(ball)], -1))
        centre = centre * (0.1 * out[:, 2:3]).exp() + 0.1 * (out[:, None, :2] @ axes[:, :2])[:, 0]
        depth = centre[:, 2:].clamp(min=0.1)
        doubt = 2 * out[:, 3:] - 4 - F.pad(ball[:, 2:].expand(-1, 2), (0, 1))
        return torch.cat([self.camera.focal * centre[:, :2] / depth, depth.log()], -1), doubt

    def find(self, frames: Tensor, ball: Tensor) -> tuple[Tensor, Tensor]:
        """As `look`, several times over."""
        for _ in range(LOOKS):
            ball, doubt = self.look(frames, ball)
        return ball, doubt

    def spin(self, frames: Tensor, ball: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """The ball's spin [N, 3] and its doubt, from how its markings have moved since `before`.

        It is as the camera sees it, ahead, right and up, and so lacks the camera's own turning.
        """
        faces = []
        for picture, place in ((before, self.find(before, ball)[0].detach()), (frames, ball)):
            centre, axes = self._facing(place)
            cut, shown = self._cut(picture, centre, axes)
            grey = (cut.amin(1, keepdim=True).clamp(min=0) - 0.6) * shown
            faces.append(grey.view(-1, SIDE, SIDE)[:, 3:-3, 3:-3].flatten(1))
        told = [faces[0] + faces[1], 4 * (faces[1] - faces[0]), self._where(ball)]
        out = self.turn(torch.cat(told, -1))
        return 3 * self.camera.levelled((out[:, None, :3] @ axes)[:, 0]), out[:, 3:]

    def _facing(self, ball: Tensor) -> tuple[Tensor, Tensor]:
        """Its centre [N, 3] as right, down and ahead, and those axes [N, 3, 3] of its cut-out."""
        depth = ball[:, 2:].clamp(-2, 2.5).exp()
        centre = depth * F.pad(ball[:, :2] / self.camera.focal, (0, 1), value=1)
        ahead = F.normalize(centre, dim=-1)
        right = F.normalize(torch.stack([ahead[:, 2], 0 * ahead[:, 1], -ahead[:, 0]], -1), dim=-1)
        return centre, torch.stack([right, torch.linalg.cross(ahead, right), ahead], 1)

    def _cut(self, frames: Tensor, centre: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
        """The samples [N, 3, SIDE * SIDE], and which are in the picture, [N, 1, SIDE * SIDE]."""
        places = centre[:, None] + self.offsets @ axes[:, :2]
        points = self.camera.focal * places[..., :2] / places[..., 2:].clamp(min=0.05)
        right, down = (2 * points).unbind(-1)
        grid = torch.stack([right, down * frames.shape[3] / frames.shape[2]], -1)[:, None]
        cut = F.grid_sample(frames, grid, padding_mode="border", align_corners=False)
        return cut[:, :, 0], grid.abs().amax(-1) < 1

    def _where(self, ball: Tensor) -> Tensor:
        return torch.cat([6 * ball[:, :2], 2 * ball[:, 2:], 2 * (-ball[:, 2:]).exp()], -1)
