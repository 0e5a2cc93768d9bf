"""What the transformer is told of a state: where each token's rays land, and what they meet.

Only the geometry is given. How anything looks is learned.
"""

from typing import Annotated

import pydantic
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib import bodies as B
from miralib.codec import CodecConfig
from miralib.config import Few, Positive, config
from miralib.guide.camera import Camera, direction, picture_points, turned, unturned
from miralib.guide.scoreboard import BLANK, DIGITS, digits, one_hot
from miralib.world.transformer import WorldModel, without_conditioning

Texels = Annotated[int, pydantic.Field(gt=0, le=1024)]
BODIES, BOARD = slice(1, 6), 6  # among the rows of a view, after its own car


@config
class SketchConfig:
    camera: Camera = Camera()  # the one that the views were filmed with
    box: tuple[Positive, Positive, Positive] = (2.9, 3.9, 2.7)  # half width, half length, height
    radius: Positive = 0.2  # of a body, roughly
    rays: Few = 4  # for each token and frame, each way
    texels: Texels = 80  # each way, on each face of the box
    channels: Few = 6  # of a texel
    scoreboard: bool = False  # it also tells the clock, the score and whether a replay is on


def seen(state: Tensor) -> Tensor:
    """[..., 5, FIELDS] to [..., 4, 6, FIELDS]: for each view, its own car and then all bodies."""
    everyone = state.unsqueeze(-3).expand(*state.shape[:-2], 4, -1, -1)
    return torch.cat([state[..., 1:, None, :], everyone], -2)


def shown(state: Tensor, board: Tensor, camera: Camera) -> Tensor:
    """What is `seen`, and then the `board` [..., FIELDS]: [..., 4, 7, FIELDS].

    In a replay every view has the same camera, which stands in for its own car.
    """
    views, board = seen(state), board[..., None, None, :]
    watcher = camera.watching(views[..., 1:2, :])
    own = torch.where(board[..., B.REPLAYING] > 0, watcher, views[..., :1, :])
    return torch.cat([own, views[..., BODIES, :], board.expand_as(own)], -2)


def rewound(view: Tensor, ago: Tensor) -> Tensor:
    """[N, 6, FIELDS] to [N, frames, 6, FIELDS], as it was `ago` [frames, 1, 1] seconds before."""
    view = view[:, None]
    frames = view.repeat(1, len(ago), 1, 1)
    frames[..., B.POSITION] -= ago * view[..., B.VELOCITY]
    frames[..., B.CAMERA] = turned(view[..., B.CAMERA], direction(-ago * view[..., B.TURN]))
    return frames


class Sketch(nn.Module):
    OWN, EACH = 22, 10  # features of the view's own car, and of any body
    points: Tensor
    centres: Tensor
    ago: Tensor
    reach: Tensor
    middle: Tensor

    def __init__(self, cfg: SketchConfig, codec: CodecConfig, width: int) -> None:
        super().__init__()
        self.cfg, (rows, columns) = cfg, codec.grid
        # A learned picture on the inside of a box around the field. The faces lie end to end.
        self.faces = nn.Parameter(0.02 * torch.randn(1, cfg.channels, 6 * cfg.texels, cfg.texels))
        fine = codec.time_stride * cfg.rays**2 * (cfg.channels + 5)
        self.embed = nn.Linear(fine + 2 * self.EACH + self.OWN, width)
        self.board = nn.Linear(DIGITS * BLANK + 1, width, bias=False) if cfg.scoreboard else None
        self.blur = 0.5 / (columns * cfg.rays)  # no body slips between two rays
        constants = {
            "points": picture_points(codec.size, rows * cfg.rays, columns * cfg.rays),
            "centres": picture_points(codec.size, rows, columns),
            "ago": torch.arange(codec.time_stride).flip(0)[:, None, None] / codec.fps,
            "reach": torch.tensor(cfg.box) * torch.tensor([1, 1, 0.5]),
            "middle": torch.tensor([0, 0, cfg.box[2] / 2]),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, view: Tensor) -> Tensor:
        """`view` [..., 7, FIELDS], as `shown` gives it, to [..., rows, columns, width].

        Without a scoreboard, the 6 rows that are `seen` will do.
        """
        whole = view.flatten(0, -3).float()
        flat = whole[:, :BOARD]
        with torch.autocast(view.device.type, enabled=False):
            frames = rewound(flat, self.ago).flatten(0, 1)
            spots = self._spots(frames, self.points, 1)
            fine = torch.cat([self._scenery(frames[:, 0]), 4 * spots], -1)
            pattern, rays = "(n k) (h i) (w j) c -> n h w (k i j c)", self.cfg.rays
            fine = rearrange(fine, pattern, n=len(flat), i=rays, j=rays)
            features = torch.cat([fine, self._details(flat)], -1)
        tokens = self.embed(features)
        if self.board:
            board = whole[:, BOARD]
            told = [one_hot(digits(board), BLANK).flatten(1), 2 * board[:, B.REPLAYING]]
            tokens = tokens + self.board(torch.cat(told, -1))[:, None, None]
        return tokens.unflatten(0, view.shape[:-2])

    def _scenery(self, car: Tensor) -> Tensor:
        """[N, FIELDS] to the texel at which each ray leaves the box, [N, H, W, channels]."""
        camera, reach, car = self.cfg.camera, self.reach, car[:, None, None]
        eye = (camera.eye(car) - self.middle) / reach
        ray = camera.ray(car, self.points) / reach
        sign = torch.where(ray < 0, -1.0, 1.0)
        far, axis = ((1 - sign * eye).clamp(min=0) / (ray.abs() + 1e-6)).min(-1, keepdim=True)
        hit = (eye + far * ray).clamp(-1, 1) * (1 - 1 / self.cfg.texels)
        face = 2 * axis + (sign.gather(-1, axis) > 0)
        u, v = hit.gather(-1, (axis + 1) % 3), hit.gather(-1, (axis + 2) % 3)
        places = torch.cat([u, (face + (v + 1) / 2) / 3 - 1], -1)
        found = F.grid_sample(self.faces, places.flatten(0, 1)[None], align_corners=False)
        # A texel is rarely visited, so it is scaled up to learn as fast as the other weights.
        return 10 * found[0].permute(1, 2, 0).unflatten(0, places.shape[:2])

    def _spots(self, view: Tensor, points: Tensor, spread: float) -> Tensor:
        """[N, H, W, 5]: a Gaussian at each body, as wide as it looks, times `spread`."""
        cfg = self.cfg
        centre, depth = cfg.camera.project(view[:, :1], view[:, 1:, B.POSITION])
        size = cfg.camera.focal * cfg.radius / depth.clamp(min=0.05)
        size = (spread**2 * (size.square() + 2 * self.blur**2))[:, None, None, :, 0]
        gaps = (points[:, :, None] - centre[:, None, None]).square().sum(-1)
        there = (depth > 0.1) & ((view[:, 1:, B.AWAY] == 0) | (spread > 1))
        return (-gaps / size).clamp(min=-30).exp() * there[:, None, None, :, 0]

    def _details(self, view: Tensor) -> Tensor:
        """[N, rows, columns, D]: how the bodies near each token stand, and how the own car does."""
        own, everyone = view[:, 0], view[:, 1:]
        facing = own[:, None, B.CAMERA]
        _, depth = self.cfg.camera.project(view[:, :1], everyone[..., B.POSITION])
        away = view[..., B.AWAY]
        poses = [unturned(view[..., part], facing) for part in (B.FORWARD, B.UP)]
        each = torch.cat([*poses, view[..., B.BOOSTING], away.sign(), away], -1)
        table = torch.cat([each[:, 1:], depth.clamp(0.1, 9).log()], -1)
        near = self._spots(view, self.centres, 4)
        ball = near[..., :1] * table[:, None, None, 0]
        others = (everyone[:, 1:] != own[:, None]).any(-1, keepdim=True)
        cars = near[..., 1:] @ (table[:, 1:] * others)[:, None]
        moves = [unturned(own[:, part], facing[:, 0]) for part in (B.VELOCITY, B.SPIN)]
        mine = [each[:, 0], moves[0], moves[1] / 3, own[:, B.POSITION], own[:, B.CAMERA]]
        mine += [own[:, B.TURN] / 2, 4 * own[:, B.TANK] - 2]
        shared = torch.cat(mine, -1)[:, None, None].expand(*near.shape[:3], -1)
        return torch.cat([2 * ball, 2 * cars, shared], -1)


def with_sketch(source: WorldModel, cfg: SketchConfig | None) -> WorldModel:
    """The same model with a new sketch, which it begins by ignoring, or with none."""
    model = without_conditioning(source)
    if cfg:
        sketch = Sketch(cfg, model.codec_cfg, model.cfg.stack.width)
        for layer in sketch.children():
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        model.attach("sketch", sketch)
    return model
