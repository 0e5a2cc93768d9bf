"""The scoreboard's forest plot: every claim's effect, ours beside the paper's."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.lines import Line2D

from miralib.book.canvas import GREY, PALETTE, panels, show
from miralib.experiments.evidence import AGREES, DISAGREES, UNSURE
from miralib.experiments.scoreboard import Effect

COLOURS = {AGREES: PALETTE[0], UNSURE: GREY, DISAGREES: PALETTE[5]}
TICKS = (-300, -100, -30, -10, 0, 10, 30, 100, 300)  # per cent
LINEAR = 10  # per cent, within which the axis is linear. Beyond that it is logarithmic.


def forest(groups: Mapping[str, Sequence[Effect]], caption: str) -> None:
    """A heading for each group, and under it a row for each of its effects."""
    rows: list[str | Effect] = []
    for title, effects in groups.items():
        rows += [title, *effects] if effects else []
    figure, (ax,) = panels(height=1.4 + 0.21 * len(rows))
    for y, row in enumerate(rows):
        if isinstance(row, str):
            ax.axhline(y - 0.5, color="#dddddd", linewidth=0.8)
            continue
        colour, centre, margin = COLOURS[row.verdict], 100 * row.ours, 100 * row.margin
        ax.errorbar(centre, y, xerr=margin, fmt="o", color=colour, markersize=4, capsize=2)
        if row.paper is not None:
            ax.plot(100 * row.paper, y, "D", color="black", markersize=4, fillstyle="none")
    names = [x if isinstance(x, str) else textwrap.shorten(x.says, 72) for x in rows]
    ax.set_yticks(range(len(rows)), names, fontsize=8)
    for label, row in zip(ax.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if isinstance(row, str) else "normal")
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xscale("symlog", linthresh=LINEAR)
    ax.set_xticks(TICKS, [f"{tick:g}".replace("-", "−") for tick in TICKS])
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel="room to spare (% of the scores that are compared)")
    ax.tick_params(top=True, labeltop=True, left=False)
    key = {name: Line2D([], [], color=colour, marker="o") for name, colour in COLOURS.items()}
    key["the paper"] = Line2D([], [], color="black", marker="D", fillstyle="none", linestyle="")
    figure.legend(key.values(), key, loc="outside upper right", ncols=4, frameon=False)
    show(figure, f"{caption} Bars are 95% intervals.")
