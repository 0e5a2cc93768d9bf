"""Figures that put results side by side: the recorded one, the reader's and the paper's."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from matplotlib.axes import Axes

from miralib.book.canvas import GREY, PALETTE, panels, show
from miralib.book.text import say
from miralib.experiments import Result, report
from miralib.experiments.evidence import Estimate
from miralib.experiments.paper.published import MEASURES, Published, label

BARS = "Bars are 95% intervals over seeds and clips."
CONTROL_LINES = {"real": "-", "nudged": "--", "frozen": ":"}
DASHES = {"-": "solid", "--": "dash", ":": "dot"}  # as plotly names them
TICK_GAP = 0.04  # the share of an axis that a tick's label needs


class Point(NamedTuple):
    line: str
    x: float
    arm: str
    score: str


def arms(
    results: Mapping[str, Result],
    paper: Mapping[str, Published],
    scores: Sequence[str],
    caption: str,
) -> None:
    """A column for each score: our arms with their intervals, and below them the paper's."""
    names = list(dict.fromkeys(a for result in results.values() for a in result.contenders))
    theirs = {a: row for a, row in paper.items() if row.scores.keys() & {*scores}}
    heights = [room + 0.3 * len(rows) for room, rows in ((1.3, names), (0.9, theirs)) if rows]
    figure, axes = panels(len(heights), len(scores), sum(heights) + 0.3)
    if len(heights) > 1:
        axes[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    for column, score in enumerate(scores):
        if names:
            _ours(axes[column], results, names, score, len(scores))
            _rows(axes[column], names, not column)
        if theirs:
            ax = axes[column - len(scores)]
            if not any(score in row.scores for row in theirs.values()):
                ax.axis("off")
                continue
            values = [row.scores.get(score, np.nan) for row in theirs.values()]
            ax.plot(values, range(len(theirs)), "D", color=PALETTE[6], markersize=5)
            ax.set_xlabel(wrapped(f"the paper's {label(score)}", len(scores)))
            if MEASURES[score].endswith(("FID", "FVD")):  # or a hair's lead would fill the panel
                ax.set_xlim(0, 1.08 * np.nanmax(values))
            _rows(ax, [row.label for row in theirs.values()], not column)
    if names:
        marks = {k: v for ax in axes for v, k in zip(*ax.get_legend_handles_labels(), strict=True)}
        figure.legend(marks.values(), marks, loc="outside upper right", ncols=4, frameon=False)
    alone = "The paper's values. There is no result of ours to put beside them yet."
    show(figure, f"{caption} {BARS}" if names else alone)


def _ours(
    ax: Axes, results: Mapping[str, Result], names: list[str], score: str, columns: int
) -> None:
    for number, (source, result) in enumerate(results.items()):
        shift = 0.3 * (number - (len(results) - 1) / 2)
        for arm, row in result.arms.items():
            if not (found := row.scores.get(score)):
                continue
            if arm in names:
                style = {"fmt": "o", "color": PALETTE[number], "capsize": 3, "label": source}
                bars = _bar(result, score, found)[:, None]
                ax.errorbar(found.mean, names.index(arm) + shift, xerr=bars, **style)  # type: ignore[arg-type]
            elif not number:
                ax.axvline(
                    found.mean,
                    color=GREY,
                    linestyle=CONTROL_LINES[row.config["control"]],
                    label=arm,
                )
        ax.set_xlabel(wrapped(result.label(score), columns))
        if result.scores[score][1] == "share":
            ax.set_xlim(-0.04, 1.04)


def interval(result: Result, score: str, found: Estimate) -> tuple[float, float]:
    """Its ends, which for a share are kept between 0 and 1."""
    low, high = found.mean - found.margin, found.mean + found.margin
    return (max(low, 0), min(high, 1)) if result.scores[score][1] == "share" else (low, high)


def _bar(result: Result, score: str, found: Estimate) -> np.ndarray:
    """[2]: how far the interval reaches below the mean, and above it."""
    return np.abs(np.subtract(interval(result, score, found), found.mean))


def wrapped(words: str, columns: int) -> str:
    """To fit under one of so many panels in a row."""
    return textwrap.fill(words, 90 // columns)


def _rows(ax: Axes, names: Sequence[str], labelled: bool) -> None:
    ax.set_yticks(range(len(names)), names if labelled else [""] * len(names))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(axis="y", color="#eeeeee")


def lines(
    placed: Mapping[str, tuple[Result, Sequence[Point]]],
    like: str,
    x: str,
    caption: str,
    log: bool,
    y: str = "",
) -> None:
    """It names the point under the pointer, and hides a line that is clicked in its key."""
    figure, order, ticks = go.Figure(), dict[str, int](), set()
    heights: list[float] = []  # of all that is drawn, since plotly's own range ignores the controls
    for number, (source, (result, points)) in enumerate(placed.items()):
        for line in dict.fromkeys(point.line for point in points):
            own = sorted(point for point in points if point.line == line)
            found = [(p, e) for p in own if (e := result.arms[p.arm].scores.get(p.score))]
            if not found:
                continue
            ticks |= {p.x for p, _ in found}
            symbol, colour = divmod(order.setdefault(line, len(order)), len(PALETTE))
            below, above = np.transpose([_bar(result, p.score, e) for p, e in found]).tolist()
            heights += [end for p, e in found for end in interval(result, p.score, e)]
            figure.add_scatter(
                x=[p.x for p, _ in found],
                y=[e.mean for _, e in found],
                error_y={"array": above, "arrayminus": below, "thickness": 1},
                hovertext=[f"{p.arm}: {report.figure(e)}" for p, e in found],
                hoverinfo="text",
                mode="lines+markers",
                name=f"{line}, {source}" if len(placed) > 1 else line,
                line={"color": PALETTE[colour], "dash": "dash" if number else "solid"},
                marker={"symbol": symbol, "size": 10 if symbol else 6},  # once the colours run out
            )
        if not number:
            heights += [] if result.scores[like][1] == "dB" else [0]
            mixed = len({point.score for point in points}) > 1
            title = f"{y} ({result.label(like, bare=True)})" if y else result.label(like, mixed)
            figure.update_yaxes(title="<br>".join(textwrap.wrap(title, 40)))
            for arm, row in result.arms.items():
                drawn = any(point.arm == arm for point in points)
                if arm not in result.contenders and not drawn and (level := row.scores.get(like)):
                    dash = DASHES[CONTROL_LINES[row.config["control"]]]
                    grey = {"color": GREY, "width": 1.5, "dash": dash}
                    figure.add_hline(level.mean, line=grey, opacity=1, name=arm, showlegend=True)
                    heights.append(level.mean)
    if heights and (room := 0.05 * np.ptp(heights)):
        figure.update_yaxes(range=[min(heights) - room, max(heights) + room])
    kind = "log" if log else "linear"
    figure.update_xaxes(title=x, type=kind, tickvals=_apart(sorted(ticks), log), tickformat=".3~r")
    margin = {"l": 60, "r": 20, "t": 20, "b": 50}
    figure.update_layout(template="simple_white", height=380, margin=margin, showlegend=True)
    figure.show("plotly_mimetype")
    say(f"*{caption} {BARS}*")


def _apart(ticks: Sequence[float], log: bool) -> list[float]:
    """The sorted `ticks`, less each whose label would run into the one before."""
    places = np.log(ticks) if log else np.array(ticks)
    kept: list[int] = []
    for number, place in enumerate(places):
        if not kept or place - places[kept[-1]] >= TICK_GAP * np.ptp(places):
            kept.append(number)
    return [ticks[number] for number in kept]
