"""Show an experiment's results. At smoke scale none is shown, because none means anything."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from miralib.book.canvas import GREY, PALETTE, array, panels, show
from miralib.book.chapter import Chapter
from miralib.book.text import say, table
from miralib.experiments import report
from miralib.experiments.evidence import estimate

WITHHELD = '*Smoke scale only proves that the code runs. Set `scale` to `"cpu"` for this result.*'


def finding(chapter: Chapter, text: str) -> None:
    """Say something that was measured."""
    say(WITHHELD if chapter.scale == "smoke" else text)


def scores(chapter: Chapter, arms: Mapping[str, Any], measure: str, caption: str) -> None:
    """A row for each arm: its trials [N] as grey dots, and their mean with its 95% interval."""
    figure, (ax,) = panels(height=0.9 + 0.38 * len(arms))
    for row, trials in enumerate(map(array, arms.values())):
        found = estimate(array(trials))
        ax.plot(trials, np.full(len(trials), row + 0.22), ".", color=GREY, markersize=4)
        ax.errorbar(found.mean, row, xerr=found.margin, fmt="o", color=PALETTE[0], capsize=3)
    ax.set_yticks(range(len(arms)), list(arms))
    ax.set(xlabel=measure, ylim=(len(arms) - 0.4, -0.5))
    _show(chapter, figure, f"{caption} Bars are 95% intervals of the mean.")


def trends(
    chapter: Chapter,
    xs: Any,
    arms: Mapping[str, Any],
    x: str,
    y: str,
    caption: str,
    within: tuple[float, float] = (-math.inf, math.inf),
) -> None:
    """A line for each arm, from its trials [N, len(xs)], in the band of its 95% interval.

    A band is cut off at `within`, the least and the most that a trial can be.
    """
    figure, (ax,) = panels()
    for name, trials in arms.items():
        found = [estimate(column) for column in array(trials).T]
        mean, margin = np.array([(each.mean, each.margin) for each in found]).T
        (line,) = ax.plot(xs, mean, label=name)
        low, high = np.clip([mean - margin, mean + margin], *within)
        ax.fill_between(xs, low, high, color=line.get_color(), alpha=0.15, lw=0)
    ax.set(xlabel=x, ylabel=y)
    figure.legend(loc="outside right upper", frameon=False)
    _show(chapter, figure, f"{caption} Bands are 95% intervals of the mean.")


def ranges(
    charts: Mapping[str, Mapping[str, Sequence[float]]],
    caption: str,
    marks: Mapping[str, float] | None = None,
) -> None:
    """A chart for each axis label, with a row for each named (value, low, high).

    `marks` puts a cross in the rows that it names. This draws at any scale.
    """
    tallest, lines = max(map(len, charts.values())), max(label.count("\n") for label in charts)
    figure, axes = panels(1, len(charts), 0.9 + 0.34 * tallest + 0.17 * lines)
    for ax, (measure, rows) in zip(axes, charts.items(), strict=True):
        for row, (name, (value, low, high)) in enumerate(rows.items()):
            ax.plot([low, high], [row, row], color=PALETTE[0], marker="|")
            ax.plot(value, row, "o", color=PALETTE[0])
            if marks and name in marks:
                ax.plot(marks[name], row, "x", color=PALETTE[5], markersize=9, markeredgewidth=2)
        ax.set_yticks(range(len(rows)), list(rows))
        ax.set(xlabel=measure, ylim=(len(rows) - 0.5, -0.5))
    show(figure, f"{caption} Bars are 95% intervals.")


def verdict(
    chapter: Chapter,
    trials: Any,
    *,
    paper: str,
    ours: str,
    unit: str,
    over: str = "matches",
    above: float = 0.0,
    below: float = math.inf,
) -> None:
    """Put the `paper`'s finding beside the mean of `trials`, which `ours` describes.

    The paper's claim, in our measure, is that this mean lies between `above` and `below`.
    """
    found = estimate(array(trials))
    claim = f"above {above:g}" if below == math.inf else f"between {above:g} and {below:g}"
    rows = [("Our test", f"{ours}. The claim holds here if that is {claim} {unit}.")]
    if chapter.scale == "smoke":
        rows += [("Verdict", WITHHELD)]
    else:
        where = f"95% interval over {found.n} {over}; {chapter.device.type}, fp32"
        rows += [("Our result", f"{report.figure(found)} {unit} ({where})")]
        rows += [("Verdict", f"**{found.judge(above, below)}**")]
    table(["Source", "Statement"], [("The paper's finding", paper), *rows])


def _show(chapter: Chapter, figure: Figure, caption: str) -> None:
    if chapter.scale == "smoke":
        say(WITHHELD)
    else:
        show(figure, caption)
