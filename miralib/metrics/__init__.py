"""Measurements of a model on matches that it has not seen."""

from miralib.metrics.evaluate import evaluate
from miralib.metrics.pixels import ball_kept, psnr

__all__ = ["ball_kept", "evaluate", "psnr"]
