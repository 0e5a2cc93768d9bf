"""The scoreboard's forest plot: every claim's effect against its threshold, beside the paper's."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.lines import Line2D

from miralib.book.canvas import GREY, PALETTE, panels, show
from miralib.experiments.evidence import AGREES, DISAGREES, UNSURE
from miralib.experiments.scoreboard import Effect

COLOURS = {AGREES: PALETTE[0], UNSURE: GREY, DISAGREES: PALETTE[5]}
TICKS = (-100, -30, -10, -5, 0, 5, 10, 30, 100)  # per cent
LINEAR = 10  # per cent, within which the axis is linear. Beyond that it is logarithmic.
AXIS = "the effect less its threshold\n(points of a share, or % of any other score)"
MARK: dict[str, Any] = {"color": "black", "linestyle": "", "markersize": 5}
NO_DIFFERENCE: dict[str, Any] = MARK | {"marker": "x"}
PAPER: dict[str, Any] = MARK | {"marker": "D", "fillstyle": "none"}


def forest(groups: Mapping[str, Sequence[Effect]], caption: str) -> None:
    """A heading for each group, and under it a row for each of its effects."""
    rows: list[str | Effect] = []
    for title, effects in groups.items():
        rows += [title, *effects] if effects else []
    figure, (ax,) = panels(height=1.7 + 0.3 * len(rows))
    for y, row in enumerate(rows):
        if isinstance(row, str):
            ax.axhline(y - 0.5, color="#dddddd", linewidth=0.8)
            continue
        colour, centre, margin = COLOURS[row.verdict], 100 * row.ours, 100 * row.margin
        face = "white" if row.aside else colour
        ax.errorbar(centre, y, xerr=margin, fmt="o", color=colour, mfc=face, ms=5, capsize=2)
        if row.no_difference is not None:
            ax.plot(100 * row.no_difference, y, **NO_DIFFERENCE)
        if row.paper is not None:
            ax.plot(100 * row.paper, y, **PAPER)
    names = [x if isinstance(x, str) else textwrap.fill(x.says, 42) for x in rows]
    ax.set_yticks(range(len(rows)), names, fontsize=8)
    for label, row in zip(ax.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if isinstance(row, str) else "normal")
    beside = ax.secondary_yaxis("right")
    units = ["" if isinstance(x, str) else x.in_units.replace("; ", "\n") for x in rows]
    beside.set_ticks(range(len(rows)), units, fontsize=7)
    beside.tick_params(length=0)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xscale("symlog", linthresh=LINEAR)
    reach = 1.3 * max(LINEAR, *abs(ax.dataLim.intervalx))
    ax.set_xticks(TICKS, [f"{tick:g}".replace("-", "−") for tick in TICKS], fontsize=8)
    ax.set(xlim=(-reach, reach), ylim=(len(rows) - 0.5, -0.5), xlabel=AXIS)
    ax.tick_params(top=True, labeltop=True, left=False)
    key = {name: Line2D([], [], color=colour, marker="o") for name, colour in COLOURS.items()}
    key["not the main claim"] = Line2D([], [], color=GREY, marker="o", markerfacecolor="white")
    key["no difference"] = Line2D([], [], **NO_DIFFERENCE)
    key["the paper's effect"] = Line2D([], [], **PAPER)
    figure.legend(key.values(), key, loc="outside upper center", ncols=3, frameon=False)
    show(figure, f"{caption} Bars are 95% intervals.")
