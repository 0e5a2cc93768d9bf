"""The one pixel range: inside every network's interface, pixels are floats from -1 to 1."""

import torch
from einops import rearrange
from torch import Tensor

from miralib.codec.config import CodecConfig

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def to_pixels(frames: Tensor) -> Tensor:
    """Uint8 to float, of any shape."""
    return frames.float() / 127.5 - 1


def to_uint8(pixels: Tensor) -> Tensor:
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def for_imagenet(pixels: Tensor) -> Tensor:
    """[N, H, W, 3] to [N, 3, H, W], standardised as DINO and ResNet were trained."""
    # A channel at a time, since a CUDA graph can hold no copy of a tensor from the CPU.
    channels = zip(((pixels + 1) / 2).unbind(-1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(x - mean) / std for x, mean, std in channels], -1).permute(0, 3, 1, 2)


def patches(pixels: Tensor, cfg: CodecConfig) -> Tensor:
    """[B, T, H, W, 3], cut into the cells of a latent: [B, T / 2, rows, columns, values]."""
    pattern, (rows, columns) = "b (t k) (h i) (w j) c -> b t h w (k i j c)", cfg.grid
    return rearrange(pixels, pattern, k=cfg.time_stride, h=rows, w=columns)


def pictures(cells: Tensor, cfg: CodecConfig) -> Tensor:
    """The inverse of `patches`."""
    pattern = "b t h w (k i j c) -> b (t k) (h i) (w j) c"
    return rearrange(cells, pattern, k=cfg.time_stride, i=cfg.size[0] // cfg.grid[0], c=3)
