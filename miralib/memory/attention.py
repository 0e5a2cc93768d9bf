"""Memory attention: a latent's tokens query the recalled ones, and match them by their rays."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib import bodies
from miralib.codec import CodecConfig
from miralib.config import Whole, config
from miralib.guide.camera import Camera, picture_points, unturned
from miralib.memory.bank import Retrieval
from miralib.world import WorldConfig, WorldModel

WAVES = 32
RATES = (4, 4, 4, 1, 1, 1, 0.1)  # how finely a ray's direction, its moment and the gap are read


@config
class MemoryConfig:
    world: WorldConfig  # the transformer that memory attention joins
    after: tuple[Whole, ...] = (0, 2)  # the blocks that memory attention follows
    retrieval: Retrieval = Retrieval()  # how memories are chosen

    def __post_init__(self) -> None:
        if self.world.players != 1 or any(n >= self.world.stack.layers for n in self.after):
            raise ValueError("memory needs a world model of one view that has the blocks `after`")


class Recalled(NamedTuple):
    """For each of T latents of B clips, M latents from the bank."""

    own: Tensor  # [B, T, FIELDS]: the pose of the latent itself
    z: Tensor  # [B, T, M, rows, columns, channels]
    poses: Tensor  # [B, T, M, FIELDS]
    gaps: Tensor  # [B, T, M]: how many latents ago each one was, or 0 for an empty place


def plucker(poses: Tensor, own: Tensor, points: Tensor) -> Tensor:
    """The rays through `points` [N, 2] from `poses`, in the frame of the camera at `own`.

    Both are [..., FIELDS]. A ray is its direction and its moment about that camera: [..., N, 6].
    """
    camera, poses, own = Camera(), poses[..., None, :], own[..., None, :]
    facing = own[..., bodies.CAMERA]
    direction = unturned(F.normalize(camera.ray(poses, points), dim=-1), facing)
    origin = unturned(camera.eye(poses) - camera.eye(own), facing).expand_as(direction)
    return torch.cat([direction, torch.linalg.cross(origin, direction)], -1)


class MemoryAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in "qkvo"
        )
        # With queries and keys alike at first, a token begins by looking along its own ray.
        self.key.weight.data.copy_(nn.init.orthogonal_(self.query.weight))

    def forward(
        self, x: Tensor, state: Tensor, memory: Tensor, states: Tensor, at: Tensor
    ) -> Tensor:
        """What `x` [S, N, width] reads from the tokens of `memory` [S, K, width] `at` hand.

        `state` and `states` say where and when each one was seen. The values know nothing of that.
        """
        q = self.query(F.layer_norm(x, x.shape[-1:]) + state)
        k, v = self.key(memory + states), self.value(memory)
        # One more slot, of zeros: a place to look when no memory is any use.
        k, v, at = F.pad(k, (0, 0, 1, 0)), F.pad(v, (0, 0, 1, 0)), F.pad(at, (1, 0), value=True)
        q, k, v = (rearrange(y, "s n (h d) -> s h n d", h=self.heads) for y in (q, k, v))
        read = F.scaled_dot_product_attention(q, k, v, at[:, None, None])
        return self.out(rearrange(read, "s h n d -> s n (h d)"))


class MemoryWorld(nn.Module):
    """A world model of one view, and the layers that join it inside `recalling`."""

    points: Tensor

    def __init__(self, cfg: MemoryConfig, codec: CodecConfig) -> None:
        super().__init__()
        self.cfg, self.world, stack = cfg, WorldModel(cfg.world, codec), cfg.world.stack
        self.embed = nn.Linear(codec.channels, stack.width)
        self.rates = nn.Parameter(torch.tensor(RATES)[:, None] * torch.randn(len(RATES), WAVES))
        self.state = nn.Linear(2 * WAVES, stack.width, False)
        nn.init.normal_(self.state.weight, std=1.5 / WAVES**0.5)
        self.layers = nn.ModuleList(MemoryAttention(stack.width, stack.heads) for _ in cfg.after)
        points = picture_points(codec.size, *codec.grid).flatten(0, 1)
        self.register_buffer("points", points, persistent=False)

    def states(self, poses: Tensor, own: Tensor, gaps: Tensor) -> Tensor:
        """Each token's ray and the gap in time [...], as [..., N, width]."""
        with torch.autocast(own.device.type, enabled=False):
            rays = plucker(poses, own, self.points)
            ago = gaps.log1p()[..., None, None].expand_as(rays[..., :1])
            angles = torch.cat([rays, ago], -1) @ self.rates
        return self.state(torch.cat([angles.sin(), angles.cos()], -1))

    @contextmanager
    def recalling(self, recalled: Recalled) -> Iterator[None]:
        """Inside this, each pass of `world` reads those memories."""
        own, z, poses, gaps = (part.flatten(0, 1).float() for part in recalled)
        state, tokens = self.states(own, own, 0 * gaps[:, 0]), len(self.points)
        states = self.states(poses, own[:, None], gaps).flatten(1, 2)
        memory, at = self.embed(z).flatten(1, 3), (gaps > 0).repeat_interleave(tokens, 1)

        def join(layer: nn.Module, _block: nn.Module, _inputs: object, x: Tensor) -> Tensor:
            read = layer(x.flatten(0, 2)[:, :tokens], state, memory, states, at)
            return x + F.pad(read, (0, 0, 0, x.shape[3] - tokens)).view(x.shape)  # registers last

        with ExitStack() as hooks:
            for number, layer in zip(self.cfg.after, self.layers, strict=True):
                block = self.world.stack.blocks[number]
                hooks.enter_context(block.register_forward_hook(partial(join, layer)))
            yield
