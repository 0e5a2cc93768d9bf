"""What one latent of one view shows: where its own car is, and where the ball is."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import bodies as B
from miralib.codec import CodecConfig
from miralib.guide.camera import picture_points
from miralib.guide.network import Network
from miralib.world.transformer import neighbours

VECTORS = (B.VELOCITY, B.SPIN, B.FORWARD, B.UP)  # read as the camera sees them
CELL_FEATURES = 24


class Reading(NamedTuple):
    car: Tensor  # [..., FIELDS]
    car_doubt: Tensor  # [..., FIELDS]: the logarithm of the error to expect
    ball: Tensor  # [..., 3]: its point in the picture, and the logarithm of its depth
    ball_doubt: Tensor  # [..., 3]. A lens adds three more values to both, for the ball's spin.
    cells: Tensor  # [..., rows * columns]: the logit that each cell shows the ball


class Reader(nn.Module):
    def __init__(
        self, codec: CodecConfig, width: int, layers: int, cell_width: int, cell_layers: int
    ) -> None:
        super().__init__()
        count = codec.grid[0] * codec.grid[1]
        self.cell = Network(9 * codec.channels, 7 + CELL_FEATURES, cell_width, cell_layers)
        nn.init.normal_(self.cell.head.weight[7:], std=cell_width**-0.5)
        self.places = nn.Parameter(torch.zeros(count, 9 * codec.channels))
        centres = picture_points(codec.size, *codec.grid).flatten(0, 1)
        self.offsets = nn.Parameter(F.pad(centres, (0, 5)))
        self.car = Network(count * CELL_FEATURES, 2 * B.FIELDS, width, layers)

    def forward(self, z: Tensor) -> Reading:
        """`z` is [B, T, P, rows, columns, channels], and each part of the answer [B, T, P, ...]."""
        cells = self.cell(neighbours(z, 3).flatten(3, 4) + self.places)
        votes = cells[..., :7] + self.offsets
        logits = 4 * votes[..., 6]
        ball = (logits.softmax(-1)[..., None] * votes[..., :6]).sum(-2)
        car, doubt = self.car(cells[..., 7:].flatten(-2)).chunk(2, -1)
        return Reading(car, 2 * doubt - 1, ball[..., :3], 2 * ball[..., 3:] - 2, logits)
