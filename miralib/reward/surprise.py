"""Surprise: how far a JEPA's prediction of a video's future is from its encoding of it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.codec.pixels import for_imagenet
from miralib.config import Count, config
from miralib.device import autocast
from miralib.errors import MiraError
from miralib.hub import pretrained
from miralib.metrics.networks import JUDGES, load

VJEPA2 = JUDGES["vjepa2"].source
TUBELET = 2  # frames in a token
# From pixels [N, T, H, W, 3] and a number of context frames to the future's tokens [N, K, D]: as
# they are predicted from the context, and as they are encoded.
Predictor = Callable[[Tensor, int], tuple[Tensor, Tensor]]


@config
class Windows:
    """In frames."""

    window: Count = 16  # that the predictor is shown at once
    context: Count = 8  # the first of those, from which it predicts the rest
    stride: Count = 8  # from one window's start to the next

    def __post_init__(self) -> None:
        if self.context >= self.window or self.window % TUBELET or self.context % TUBELET:
            raise ValueError("window and context must be even, and the context the shorter")


def surprise(predictor: Predictor, pixels: Tensor, cfg: Windows) -> Tensor:
    """One minus the cosine, over each window's future tokens: [N, T, H, W, 3] to [N, windows]."""
    if pixels.shape[1] < cfg.window:
        raise MiraError(f"A window of {cfg.window} frames does not fit in {pixels.shape[1]}.")
    starts = range(0, pixels.shape[1] - cfg.window + 1, cfg.stride)
    pairs = (predictor(pixels[:, at : at + cfg.window], cfg.context) for at in starts)
    return torch.stack([1 - F.cosine_similarity(a, b, dim=-1).mean(1) for a, b in pairs], 1)


def vjepa2(
    side: int, device: torch.device, source: str = VJEPA2, dtype: torch.dtype = torch.float32
) -> Predictor:
    """It sees each frame stretched to a square of that `side`. It was trained at 256."""
    net = load(_build, source, device)
    if side % net.config.patch_size or not 0 < side <= net.config.crop_size:
        raise MiraError(
            f"side is a multiple of {net.config.patch_size}, up to {net.config.crop_size}."
        )
    grid, full = side // net.config.patch_size, net.config.crop_size // net.config.patch_size

    def encode(video: Tensor, places: Tensor) -> Tensor:
        x = net.encoder.embeddings(video)
        for layer in net.encoder.layer:
            x = layer(x, places[:, : x.shape[1]])[0]
        return net.encoder.layernorm(x)

    def predict(pixels: Tensor, context: int) -> tuple[Tensor, Tensor]:
        images = for_imagenet(pixels.flatten(0, 1))
        video = F.interpolate(images, (side, side), mode="bilinear").unflatten(0, pixels.shape[:2])
        # Each token's number on the full grid, from which the network works out its position.
        numbers = torch.arange(len(video[0]) // TUBELET * full**2, device=device).view(
            -1, full, full
        )
        places = numbers[:, :grid, :grid].flatten().expand(len(video), -1)
        # The library's own forward pass would let the context's tokens see the future.
        with autocast(device, dtype):
            past, whole = encode(video[:, :context], places), encode(video, places)
        known, unknown = places[:, : past.shape[1]], places[:, past.shape[1] :]
        on_grid = past.new_zeros(len(past), numbers.numel(), past.shape[2])
        on_grid = on_grid.index_copy(1, known[0], past)
        with autocast(device, dtype):
            guess = net.predictor(on_grid, [known], [unknown]).last_hidden_state
        guess, future = guess.float(), whole[:, past.shape[1] :].float()
        return guess, F.layer_norm(future, future.shape[-1:])  # as its training's targets were

    return predict


def _build(source: str, device: torch.device) -> Any:
    net = pretrained(source)
    # The library predicts from the second mask token. Only the first was trained: the rest are 0.
    masks = net.requires_grad_(False).predictor.embeddings.mask_tokens
    masks[1:] = masks[0]
    return net.to(device)
