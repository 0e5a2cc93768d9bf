"""The bottlenecks that are set once from data, and then never trained."""

import torch
from torch import Tensor

from miralib import ranks
from miralib.codec.codec import Codec
from miralib.codec.pixels import patches

# Of the least-squares bottleneck. It keeps coarse shapes and their motion before fine edges.
BLUR = 1.0  # pixels
MOTION = 2.5  # the weight of a frame's difference from the mean of its latent's frames
RIDGE = 1e-3
WHITENING = 0.3  # 0 leaves each channel the variance that it explains, and 1 makes all alike


@torch.no_grad()
def set_bottleneck(codec: Codec, features: Tensor, pixels: Tensor) -> None:
    """From `pixels` [B, T, H, W, 3] and their standardised `features` [B, T, rows, columns, width].

    A random bottleneck stays as drawn.
    """
    weight, width = codec.bottleneck.weight, codec.cfg.extractor_width
    count = weight.shape[1] // width  # of a token's patches
    if codec.cfg.bottleneck == "pool":
        weight.copy_(torch.eye(width).repeat(1, count) / count)
    elif codec.cfg.bottleneck == "pca":
        pooled = codec.cells(features).flatten(0, -2).unflatten(1, (count, width)).mean(1)
        variances, axes = torch.linalg.eigh(ranks.mean(pooled.T @ pooled / len(pooled)))
        kept = slice(-len(weight), None)
        scale = count * variances[kept].mean().sqrt()
        weight.copy_(axes[:, kept].flip(1).T.repeat(1, count) / scale)
    elif codec.cfg.bottleneck == "least_squares":
        weight.copy_(least_squares(codec, features, pixels))


def least_squares(codec: Codec, features: Tensor, pixels: Tensor) -> Tensor:
    """The weights [channels, patches * width] from which a linear decoder would do best.

    This is reduced-rank regression: predict a token's pixels from its features, and keep the
    principal components of that prediction. Such latents change smoothly as things move.
    """
    rows, columns = (_blur(side, pixels.device) for side in codec.cfg.size)
    frames = torch.einsum("ih,jw,bthwc->btijc", rows, columns, pixels)
    frames = frames.unflatten(1, (-1, codec.cfg.time_stride))
    target = torch.lerp(frames.mean(2, keepdim=True), frames, MOTION).flatten(1, 2)
    # What is always at a place, such as scenery, takes no channel.
    x, y = (
        (each - ranks.mean(each.mean((0, 1)))).flatten(0, -2)
        for each in (codec.cells(features), patches(target, codec.cfg))
    )
    xx, xy = (ranks.mean(x.T @ each / len(x)).double().cpu() for each in (x, y))
    regression = torch.linalg.solve(xx + RIDGE * torch.eye(len(xx)), xy)
    variances, axes = torch.linalg.eigh(regression.T @ xx @ regression)
    kept = slice(-codec.cfg.channels, None)
    variances = variances[kept].clamp(min=1e-6)
    scales = variances ** (-WHITENING / 2)
    scales /= (variances * scales**2).mean().sqrt()
    signs = axes[:, kept].gather(0, axes[:, kept].abs().argmax(0, keepdim=True)).sign()
    return (regression @ axes[:, kept] * signs * scales).flip(1).T


def _blur(side: int, device: torch.device) -> Tensor:
    """[side, side]: a Gaussian blur along one axis."""
    at = torch.arange(side, device=device)
    return (-((at[:, None] - at) ** 2) / (2 * BLUR**2)).softmax(1)
