"""A learned picture of the floor and the walls, and the camera's place as found against it.

The reader puts a camera within about a pixel. Direct image alignment (Lucas and Kanade, 1981) then
moves it until the atlas, as that camera would see it, lies on the frame.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies as B
from miralib.config import Amount, Few, Positive, config
from miralib.guide.camera import Camera, direction, picture_points, turned
from miralib.guide.network import Network
from miralib.guide.sketch import Texels

SHRINK = 2  # frames are compared at this fraction of their size
SUMMARY = (2, 4)  # the grid of mean colours from which a frame's palette is told
SPLAY, TOP = 0.25, 2.0  # the walls are folded outwards by this share for each unit of height
# For each Gauss-Newton step, the difference in colour that does not yet count as an outlier.
SLACK = (0.2, 0.1, 0.1, 0.05, 0.05, 0.03)
STRIDE = 1.4  # times each step, since outliers' small weights make the plain one fall short


@config
class AtlasConfig:
    field: tuple[Positive, Positive] = (2.9, 3.9)  # half its width, and half its length
    corner: Amount = 0.9  # each is cut off this far along both walls
    texels: Texels = 160  # each way
    channels: Few = 6  # of a texel. A frame's palette turns them into a colour.


class Atlas(nn.Module):
    points: Tensor
    normals: Tensor
    limits: Tensor

    def __init__(self, cfg: AtlasConfig, size: tuple[int, int], camera: Camera) -> None:
        super().__init__()
        self.cfg, self.camera = cfg, camera
        rows, columns = (side // SHRINK for side in size)
        # The last channel is the logarithm of the error to expect, which `blind` adds to: each
        # view has its own car and the gauges in the same places.
        self.texels = nn.Parameter(torch.zeros(1, cfg.channels + 1, cfg.texels, cfg.texels))
        self.blind = nn.Parameter(torch.zeros(rows, columns))
        self.palette = Network(3 * math.prod(SUMMARY), 3 * (cfg.channels + 1), 32, 2)
        nn.init.normal_(self.palette.head.bias, std=0.1)
        normals = torch.tensor([[1.0, 0], [0, 1], [1, 1], [1, -1]])
        limits = torch.tensor([*cfg.field, *[sum(cfg.field) - cfg.corner] * 2])
        constants = {"points": picture_points(size, rows, columns), "normals": normals}
        for name, value in (constants | {"limits": limits}).items():
            self.register_buffer(name, value, persistent=False)

    def shrunk(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Pixels [N, 3, H, W] to their small picture, and its palette [N, 3, channels + 1]."""
        small = F.adaptive_avg_pool2d(frames, (self.blind.shape[0], self.blind.shape[1]))
        palette = self.palette(4 * F.adaptive_avg_pool2d(small, SUMMARY).flatten(1) + 2)
        return small, palette.unflatten(-1, (3, -1))

    def forward(self, car: Tensor, palette: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the camera of `car` [N, FIELDS] should see.

        That is the colours [N, 3, h, w], the error to expect in them [N, h, w], and the depth
        [N, h, w], which is 0 where the atlas shows nothing: outside the field.
        """
        car = car[:, None, None]
        eye, ray = self.camera.eye(car), self.camera.ray(car, self.points)
        closing, out = ray[..., :2] @ self.normals.T, eye[..., :2] @ self.normals.T
        walls = ((self.limits - closing.sign() * out) / (closing.abs() + 1e-6)).amin(-1)
        depth = walls.minimum(eye[..., 2] / (-ray[..., 2]).clamp(min=1e-6))
        hit = eye + depth[..., None] * ray
        inside = ((hit[..., :2] @ self.normals.T).abs() - self.limits).amax(-1) < 0.01
        splay = (1 + SPLAY * hit[..., 2:].clamp(0, TOP)) / (1 + SPLAY * TOP)
        places = hit[..., :2] / self.limits[:2] * splay
        found = F.grid_sample(self.texels, places.flatten(0, 1)[None], align_corners=True)
        # A texel is rarely visited, so it is scaled up to learn as fast as the other weights.
        found = 10 * found[0].unflatten(1, places.shape[:2]).transpose(0, 1)
        colours = palette[..., :-1] @ found[:, :-1].flatten(2) + palette[..., -1:]
        spread = (found[:, -1] + 10 * self.blind - 2).clamp(-4.5, 1).exp()
        return colours.unflatten(2, depth.shape[1:]), spread, depth * (inside & (depth > 0.05))

    def align(self, frames: Tensor, car: Tensor, doubt: Tensor) -> tuple[Tensor, Tensor]:
        """`car` [N, FIELDS], placed by `frames` [N, 3, H, W], and how far off it may now be.

        Both that and `doubt`, which is how far off it may have been, are [N, 4]: ahead, right and
        up as its camera sees them, and that camera's angle.
        """
        (small, palette), car = self.shrunk(frames), car.clone()
        prior, moved = torch.diag_embed(doubt**-2), torch.zeros_like(doubt)[..., None]
        for slack in SLACK:
            colours, spread, depth = self(car, palette)
            error = small - colours
            # Cauchy's weights, so that the bodies in front of the scenery count for little.
            weight = (depth > 0) / (spread.square() + error.square().sum(1) + slack**2)
            down, right = torch.gradient(colours, spacing=1 / depth.shape[2], dim=(2, 3))
            across, along = self._flow(depth)
            slopes = -(right[:, None] * across + down[:, None] * along).flatten(2)
            weighted = slopes * weight[:, None].expand_as(error).flatten(1)[:, None]
            covariance = torch.linalg.inv_ex(weighted @ slopes.mT + prior).inverse
            step = STRIDE * covariance @ (weighted @ error.flatten(1)[..., None] - prior @ moved)
            moved = moved + step
            car[:, B.POSITION] += turned(step[:, :3, 0], car[:, B.CAMERA])
            car[:, B.CAMERA] = turned(car[:, B.CAMERA], direction(step[:, 3]))
        return car, covariance.diagonal(dim1=1, dim2=2).sqrt()

    def _flow(self, depth: Tensor) -> tuple[Tensor, Tensor]:
        """How the scenery at each pixel moves right, and down, with each of the car's four moves.

        Both are [N, 4, 1, h, w].
        """
        camera, near = self.camera, 1 / depth.clamp(min=0.05)
        x, y = (self.points / camera.focal).unbind(-1)
        cos, sin = math.cos(camera.tilt), math.sin(camera.tilt)
        across = [x * cos * near, -near, -camera.rise * sin * x * near]
        along = [(y * cos + sin) * near, 0 * near, camera.rise * (cos - y * sin) * near]
        # A camera that turns swings about its car.
        across.append(y * sin - cos * (1 + x * x) + camera.behind * near)
        along.append((-x * (sin + y * cos)).expand_as(near))
        right, down = (torch.stack(moves, 1)[:, :, None] for moves in (across, along))
        return camera.focal * right, camera.focal * down
