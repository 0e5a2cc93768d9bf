"""The look that all figures share. They bypass pyplot, which would keep each one alive."""

import io
from typing import Any

import numpy as np
import torch
from IPython.display import Image, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from miralib.book.text import say

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
GREY = "#999999"
SHADES = "cividis"  # for amounts: dark blue is little, and yellow is much
WIDTH = 9.0  # inches


def array(values: Any) -> np.ndarray:
    """A NumPy array from a sequence, an array, or a tensor on any device."""
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def panels(
    rows: int = 1, columns: int = 1, height: float = 3.2, width: float = WIDTH
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, in reading order."""
    figure = Figure((width, height), dpi=100, layout="constrained", facecolor="white")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.set_prop_cycle(color=PALETTE)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")  # or a fixed aspect may cut a label
    return file.getvalue()


def show(figure: Figure, caption: str) -> None:
    """Show a figure above the caption that says what to see in it."""
    display(Image(png(figure), alt=caption))
    say(f"*{caption}*")
