"""What the decoder is told of a state, at the resolution of pixels.

A latent has too little room for a distant car, and the transformer for an exact digit. So each body
is a cloud of soft spots where the camera would show it, and each digit a learned pattern at its
place on the scoreboard. What the spots and the patterns hold is learned with the decoder.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib import bodies as B
from miralib.codec import CodecConfig
from miralib.config import Few, Layers, config
from miralib.guide.axes import frame
from miralib.guide.camera import Camera, picture_points, unturned
from miralib.guide.network import Network
from miralib.guide.scoreboard import BLANK, DIGITS, digits, one_hot
from miralib.guide.sketch import BOARD, BODIES, rewound

GLYPH = (7, 5)  # pixels. Digits stand 4 apart, and so share their margins.
COLUMNS = (-4, 0, 5, 13, 17, 22, 22)  # at which each digit begins, in a scoreboard 27 pixels wide
SOLID = (0.24, 0.12, 0.12, 0.12, 0.12)  # the radius within which each body hides what is behind it
NEAR = 0.1  # nothing nearer to the camera is marked


@config
class MarksConfig:
    spots: Layers = 16  # for each body. The last is on the floor, for its shadow.
    channels: Few = 6  # for each pixel
    lettering: bool = False  # the scoreboard and the replay's banner get weights of their own


class Lettering(nn.Module):
    """A vector for each digit at each of its places, and for the panel and the replay's banner."""

    def __init__(self, codec: CodecConfig) -> None:
        super().__init__()
        (self.rows, columns), width = codec.decoder_grid, codec.decoder.width
        self.patch = codec.size[1] // columns
        self.digits = nn.Parameter(torch.zeros(DIGITS * (BLANK + 1), 2 * width))
        self.panel = nn.Parameter(torch.zeros(columns, width))
        self.banner = nn.Parameter(torch.zeros(min(2, self.rows) * columns, width))

    def forward(self, read: Tensor, left: Tensor, replaying: Tensor) -> Tensor:
        """What to add to the decoder's tokens, [N, places, width].

        The digits `read` [N, DIGITS] begin at the pixels `left` [DIGITS]. `replaying` is [N, 1].
        """
        (columns, width), slots = self.panel.shape, torch.arange(DIGITS, device=read.device)
        vectors = F.embedding(slots * (BLANK + 1) + read, self.digits).view(len(read), -1, width)
        tokens = left[:, None] // self.patch + slots[:2]  # a digit may straddle two
        top = one_hot(tokens.flatten(), columns).T @ vectors + self.panel
        bottom, places = replaying[..., None] * self.banner, self.rows * columns
        top = F.pad(top, (0, 0, 0, places - columns))
        return top + F.pad(bottom, (0, 0, places - len(self.banner), 0))


class Marks(nn.Module):
    across: Tensor
    down: Tensor
    ago: Tensor
    solid: Tensor
    lifted: Tensor
    left: Tensor

    def __init__(self, cfg: MarksConfig, codec: CodecConfig, camera: Camera) -> None:
        super().__init__()
        self.cfg, self.camera, self.codec_cfg = cfg, camera, codec
        self.body = Network(19, cfg.spots * (5 + cfg.channels), 64, 2)
        self.spots = nn.Parameter(0.5 * torch.randn(5, cfg.spots, 5 + cfg.channels))
        self.glyphs = nn.Parameter(0.3 * torch.randn(BLANK, cfg.channels, *GLYPH))
        self.panels = nn.Parameter(0.3 * torch.randn(DIGITS, cfg.channels, *GLYPH))
        values = codec.time_stride * codec.size[0] * codec.size[1] * cfg.channels
        places = codec.decoder_grid[0] * codec.decoder_grid[1] * codec.time_fold
        self.embed = nn.Linear(values // places, codec.decoder.width, bias=False)
        self.shared = nn.Linear(2, codec.decoder.width)
        for parameter in (self.embed.weight, *self.shared.parameters()):
            nn.init.zeros_(parameter)  # until it is trained, the decoder sees nothing of it
        self.lettering = Lettering(codec) if cfg.lettering else None
        points = picture_points(codec.size, *codec.size)
        constants = {
            "across": points[0, :, 0].clone(),
            "down": points[:, 0, 1].clone(),
            "ago": torch.arange(codec.time_stride).flip(0)[:, None, None] / codec.fps,
            "solid": torch.tensor(SOLID),
            "lifted": torch.tensor([[1.0, 1, 1]] * (cfg.spots - 1) + [[1, 1, 0]]),
            "left": (codec.size[1] - 27) // 2 + torch.tensor(COLUMNS),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, view: Tensor) -> Tensor:
        """`view` [N, T, 7, FIELDS], as `shown` gives it, to the `extra` of `Codec.decode`."""
        flat, codec = view.flatten(0, 1).float(), self.codec_cfg
        with torch.autocast(view.device.type, enabled=False):
            frames = rewound(flat[:, :BOARD], self.ago).flatten(0, 1)
            rows, columns, values = self._bodies(frames)
            read = self.read(flat)
            board, covered = self._board(read)
        # A spot is a row's profile times a column's, so all of them are one matrix product.
        layer = (values.mT[:, :, None] * rows.mT[:, None]).flatten(1, 2) @ columns
        layer = layer.unflatten(1, (self.cfg.channels, -1))
        top, rest = layer[:, :, : GLYPH[0]], layer[:, :, GLYPH[0] :]
        top = torch.where(covered, board[:, :, : top.shape[2]].to(top.dtype), top)
        layer = torch.cat([top, rest], 2)
        pattern, (h, w) = "(n t f k) c (h i) (w j) -> n (t f) 1 (h w) (k c i j)", codec.decoder_grid
        cells = rearrange(layer, pattern, n=len(view), t=view.shape[1], f=codec.time_fold, h=h, w=w)
        shared = self.shared(torch.cat([view[..., 0, B.TANK], view[..., BOARD, B.REPLAYING]], -1))
        extra = self.embed(cells) + shared.repeat_interleave(codec.time_fold, 1)[:, :, None, None]
        if self.lettering is None:
            return extra
        frames_each = codec.time_stride // codec.time_fold
        last = slice(frames_each - 1, None, frames_each)  # of each token's frames
        replaying = flat[:, BOARD, B.REPLAYING].repeat_interleave(codec.time_fold, 0)
        return extra + self.lettering(read[last], self.left, replaying).view_as(extra)

    def read(self, view: Tensor) -> Tensor:
        """[N, 7, FIELDS] to what the scoreboard reads in each frame, [N * frames, DIGITS].

        Of a score only the last digit is marked. `Guide.overlay` sees to the rest.
        """
        board = view[:, BOARD, None].repeat(1, len(self.ago), 1)
        board[..., B.SCORE] %= 10
        running = (view[:, 1, None, B.AWAY] == 0) & (board[..., B.REPLAYING] == 0)
        board[..., B.PLAYED] -= (self.ago[..., 0] * self.codec_cfg.fps).round() * running
        return digits(board.flatten(0, 1))

    def _bodies(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The profiles of S spots, [N, S, H] and [N, S, W], and their values [N, S, channels]."""
        own, bodies, camera = view[:, :1], view[:, BODIES], self.camera
        place, away = bodies[..., B.POSITION], bodies[..., B.AWAY]
        middle, distance = camera.project(own, place)
        poses = [unturned(bodies[..., part], own[..., B.CAMERA]) for part in (B.FORWARD, B.UP)]
        who = torch.eye(5, device=view.device).expand(len(view), -1, -1)
        mine = (place == own[..., B.POSITION]).all(-1, keepdim=True)
        flags = [mine, bodies[..., B.BOOSTING], away.sign(), 2 * away, place[..., 1:2].tanh()]
        where = [2 * middle.clamp(-1, 1), distance.clamp(NEAR, 9).log()]
        told = torch.cat([who, *poses, *flags, *where], -1)
        spots = self.spots + self.body(told).unflatten(-1, (self.cfg.spots, -1))
        offset, spread, values = spots.split([3, 2, self.cfg.channels], -1)

        places = (place[:, :, None] + 0.15 * offset @ frame(bodies)) * self.lifted
        centre, depth = camera.project(own[:, None], places)
        radius = 0.5 * self.solid[:, None] * (1 + 8 * away.clamp(min=0).sqrt())  # a blast grows
        size = camera.focal * radius[:, :, None] * spread.clamp(max=2).exp() / depth.clamp(min=NEAR)
        size = size.square() + (0.5 / len(self.across)) ** 2

        with torch.no_grad():  # [N, 5, spots, 5]: how much each nearer body hides of a spot
            gaps = (centre[..., None, :] - middle[:, None, None]).norm(dim=-1)
            reach = camera.focal * self.solid / distance[..., 0].clamp(min=NEAR)
            nearer = (distance.mT < distance) & ((distance > NEAR) & (away == 0)).mT
            hidden = (-(gaps / reach[:, None, None]).pow(4).clamp(max=30)).exp() * nearer[
                :, :, None
            ]
            visible = (1 - hidden.amax(-1, keepdim=True)) * (depth > NEAR)
        centre, size = centre.flatten(1, 2), size.flatten(1, 2)
        columns, rows = (
            (-(points - centre[..., n, None]).square() / size[..., n, None]).clamp(min=-30).exp()
            for n, points in enumerate((self.across, self.down))
        )
        return rows, columns, (values * visible).flatten(1, 2)

    def _board(self, read: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's top rows, [N * frames, channels, 7, W], and their mask."""
        columns = self.left[:, None] + torch.arange(GLYPH[1], device=read.device)
        at = one_hot(columns, len(self.across)) * (read != BLANK)[..., None, None]
        patterns = (one_hot(read, BLANK) @ self.glyphs.flatten(1)).view(-1, *self.panels.shape)
        rows = 3 * torch.einsum("ndchj,ndjw->nchw", patterns + self.panels, at)
        return rows, at.sum((1, 2))[:, None, None] > 0
