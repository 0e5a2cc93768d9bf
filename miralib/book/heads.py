"""A figure of one share, from 0 to 1, for each token in each head of attention."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from miralib.book.canvas import PALETTE, array, panels, show


def by_head(
    layers: Mapping[str, Any], y: str, caption: str, marks: Mapping[str, float] | None = None
) -> None:
    """For each named layer's shares [heads, tokens], a column of dots for each head.

    `marks` draws a dashed line across the layers that it names.
    """
    figure, (ax,) = panels()
    for place, (name, shares) in enumerate(layers.items()):
        heads, tokens = shares.shape
        step = 0.8 / heads
        for head, dots in enumerate(array(shares)):
            across = place - 0.4 + step * (head + np.linspace(0.2, 0.8, tokens))
            colour, label = PALETTE[head % len(PALETTE)], "" if place else f"head {head}"
            ax.scatter(across, dots, s=7, color=colour, linewidths=0, label=label)
        if marks and name in marks:
            ax.hlines(marks[name], place - 0.42, place + 0.42, "black", "dashed", linewidth=1)
    ax.set_xticks(range(len(layers)), list(layers))
    ax.set(xlabel="layer", ylabel=y, ylim=(-0.03, 1.03))
    figure.legend(loc="outside right upper", frameon=False, markerscale=2.5)
    show(figure, caption)
