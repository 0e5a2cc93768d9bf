"""Blocks of space attention, causal time attention and a feed-forward layer."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Literal, NamedTuple

import pydantic
import torch
from einops import rearrange
from torch import Tensor, nn

from miralib.config import Count, Layers, Length, Positive, Whole, Width, config
from miralib.kernels import ops
from miralib.layers.attention import Attention
from miralib.layers.cache import Cache, Ring
from miralib.layers.rope import grid_angles, positions, time_angles

Expansion = Annotated[Positive, pydantic.Field(le=64)]
Registers = Annotated[Whole, pydantic.Field(le=256)]


@config
class StackConfig:
    width: Width  # the values in a token
    layers: Layers  # how many blocks
    heads: Layers  # of queries
    kv_heads: Layers  # of keys and values, each of which serves a group of query heads
    window: Length  # a latent attends to this many latents, itself included
    time_every: Count = 1  # layers 0, time_every, 2 * time_every... attend over time
    time_last: bool = False  # and so does the last one
    mlp: Expansion = 4.0  # the feed-forward layer's width, in model widths
    registers: Registers = 0  # extra tokens for each view, and extra slots in time
    modulate_attention: bool = False  # AdaLN before attention too
    # How the blocks' matrices begin: as PyTorch draws them, with a deviation of 0.02 as in the
    # authors' code, or with every branch's output at zero.
    init: Literal["uniform", "normal", "zero"] = "uniform"

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads) or self.heads % self.kv_heads:
            raise ValueError("width must be a multiple of 4 * heads, and heads of kv_heads")


class AdaLN(nn.Module):
    """(1 + gamma(c)) LN(x) + beta(c), or plain LN(x) when there is no condition."""

    def __init__(self, width: int, conditioned: bool) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 2 * width) if conditioned else None
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, c: Tensor | None) -> Tensor:
        """`x` [B, T, P, N, width] and `c` [B, T, P or 1, width]."""
        tokens, scale, shift = x.reshape(-1, *x.shape[-2:]), None, None
        if self.modulation is not None:
            each = self.modulation(c).float().expand(*x.shape[:-2], -1).reshape(len(tokens), -1)
            gamma, shift = each.chunk(2, -1)
            scale = 1 + gamma
        return ops.adaln(tokens, scale, shift).view(x.shape)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] to the same: silu(gate) * value, between two products."""
        h = self.up(x)
        return self.out(ops.swiglu(h.reshape(-1, h.shape[-1]))).view(x.shape)


class Context(NamedTuple):
    """Where a block's tokens are, in space and in time."""

    grid: tuple[int, int]  # a view's first rows * columns tokens; its registers follow
    space: tuple[Tensor, Tensor]  # RoPE's cos and sin for a latent's tokens, [P * N, head / 2]
    time: tuple[Tensor, Tensor]  # and for the latents, [T, head / 2]
    mask: Tensor | None  # bool [T, T]: which latents each may see, in a pass without a cache
    ring: Ring | None  # the block's part of the cache, in a pass with one


class Block(nn.Module):
    def __init__(self, cfg: StackConfig, timed: bool, conditioned: bool) -> None:
        super().__init__()
        attention = partial(Attention, cfg.width, cfg.heads, cfg.kv_heads)
        norm = partial(AdaLN, cfg.width, conditioned and cfg.modulate_attention)
        self.space_norm, self.space = norm(), attention()
        self.timed = timed
        if timed:
            self.time_norm, self.time = norm(), attention(cfg.registers)
        self.mlp_norm = AdaLN(cfg.width, conditioned)
        self.mlp = SwiGLU(cfg.width, round(cfg.mlp * cfg.width))

    def forward(self, x: Tensor, c: Tensor | None, context: Context) -> Tensor:
        """[B, T, P, N, width] to the same."""
        b, _, p, _, _ = x.shape
        # Every token of a latent sees every other, in all views.
        y = rearrange(self.space_norm(x, c), "b t p n d -> (b t) (p n) d")
        x = x + self.space(y, context.space).view(x.shape)
        if self.timed:  # every token sees its own place in earlier latents
            y = rearrange(self.time_norm(x, c), "b t p n d -> (b p n) t d")
            y = self.time(y, context.time, context.mask, context.ring)
            x = x + rearrange(y, "(b p n) t d -> b t p n d", b=b, p=p)
        return x + self.mlp(self.mlp_norm(x, c))


class Stack(nn.Module):
    """A transformer over `views` grids of tokens, at `rate` latents a second."""

    def __init__(
        self,
        cfg: StackConfig,
        views: int,
        grid: tuple[int, int],
        rate: float,
        conditioned: bool,
        block: type[Block] = Block,
    ) -> None:
        super().__init__()
        self.cfg, self.rate, self.head = cfg, rate, cfg.width // cfg.heads
        self.grid = grid
        last = cfg.layers - 1 if cfg.time_last else 0
        self.timed = [i for i in range(cfg.layers) if i % cfg.time_every == 0 or i == last]
        self.blocks = nn.ModuleList(
            block(cfg, i in self.timed, conditioned) for i in range(cfg.layers)
        )
        for name, weight in self.blocks.named_parameters():
            if cfg.init == "normal" and name.endswith(
                ("project.weight", "up.weight", "out.weight")
            ):
                nn.init.normal_(weight, std=0.02)
            elif cfg.init == "zero" and name.endswith("out.weight"):
                nn.init.zeros_(weight)
        self.registers = nn.Parameter(0.02 * torch.randn(cfg.registers, cfg.width))
        self.norm = AdaLN(cfg.width, conditioned)
        angles = grid_angles(views, *grid, cfg.registers, self.head)
        self.space: Tensor
        self.register_buffer("space", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def new_cache(self, batch: int, dtype: torch.dtype = torch.float32) -> Cache:
        """With a cache of bf16, the blocks' matrix products are in bf16 too."""
        shape = (batch * self.space.shape[1], self.cfg.kv_heads, self.cfg.window, self.head)
        return Cache(self.space.new_zeros(len(self.timed), 2, *shape, dtype=dtype))

    def forward(self, x: Tensor, c: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """[B, T, P, N, width] to the same. With a `cache`, these latents follow those in it."""
        steps, tokens, start = x.shape[1], x.shape[3], cache.position if cache else 0
        x = torch.cat([x, self.registers.expand(*x.shape[:3], -1, -1)], 3)
        if x.is_cuda and isinstance(start, int):  # a CUDA graph can hold no copy from the CPU
            start = torch.full((), start, device=x.device)
        send = partial(Tensor.to, device=x.device, non_blocking=x.is_cuda)  # not waiting for a GPU
        angles, at = (
            send(time_angles(start, steps, self.rate, self.head)),
            send(positions(start, steps)),
        )
        space, time = (self.space[0], self.space[1]), (angles.cos(), angles.sin())
        mask = None if cache else window_mask(steps, self.cfg.window, x.device)
        rings = {i: Ring(cache.rings[n], at) for n, i in enumerate(self.timed)} if cache else {}
        half = cache and cache.rings.dtype == torch.bfloat16
        with torch.autocast(x.device.type, torch.bfloat16) if half else nullcontext():
            for i, block in enumerate(self.blocks):
                x = block(x, c, Context(self.grid, space, time, mask, rings.get(i)))
        return self.norm(x[..., :tokens, :], c)


def window_mask(steps: int, window: int, device: torch.device | None = None) -> Tensor:
    """Bool [steps, steps]: row t is true for the latents that latent t may see."""
    times = torch.arange(steps, device=device)
    age = times[:, None] - times
    return (age >= 0) & (age < window)


def compile_each(modules: Iterable[nn.Module]) -> None:
    """In place and apart, so that a stack's blocks share their compiled code."""
    for module in modules:
        module.compile(dynamic=False)
