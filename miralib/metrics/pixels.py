"""Measures that need nothing but pixels and masks."""

import numpy as np
import torch
import torch.nn.functional as F

from miralib.labels import BALL_LABEL

SMALLEST_BALL = 6  # pixels
PERFECT = 100.0  # dB, for identical frames


def psnr(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In dB for each frame: uint8 [..., H, W, 3] twice, to [...]."""
    error = np.square((a.astype(np.float32) - b) / 255).mean((-3, -2, -1))
    return -10 * np.log10(np.maximum(error, 10 ** (-PERFECT / 10)))


def ball_kept(shown: np.ndarray, truth: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """1 where `shown` has the ball of `truth`, 0 where not, and NaN where that is under 6 pixels.

    The ball is kept when more than half of its pixels are nearer in colour to the truth than to
    the mean of a two-pixel ring around it. Frames are uint8 [..., H, W, 3] and masks [..., H, W].
    """
    ball = masks == BALL_LABEL
    grown = F.max_pool2d(torch.from_numpy(ball.reshape(-1, *ball.shape[-2:])).float(), 5, 1, 2)
    ring = (grown.numpy().reshape(ball.shape) > 0) & ~ball
    around = (truth * ring[..., None]).sum((-3, -2)) / np.maximum(ring.sum((-2, -1)), 1)[..., None]
    shown = shown.astype(np.float32)
    to_ring = np.square(shown - around[..., None, None, :]).sum(-1)
    kept = ((np.square(shown - truth).sum(-1) < to_ring) & ball).sum((-2, -1))
    area = ball.sum((-2, -1))
    return np.where(area >= SMALLEST_BALL, 2 * kept > area, np.nan)


def motion(frames: np.ndarray) -> float:
    """The mean change of a pixel from one frame to the next, in levels of 255: [P, T, H, W, 3]."""
    return float(np.abs(np.diff(frames.astype(np.int16), axis=1)).mean())


def detail(frames: np.ndarray) -> float:
    """The mean difference between neighbouring pixels, in levels of 255. Blur lowers it."""
    pixels = frames.astype(np.int16)
    return float(np.mean([np.abs(np.diff(pixels, axis=axis)).mean() for axis in (-3, -2)]))
