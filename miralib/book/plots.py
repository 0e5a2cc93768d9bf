"""Figures of numbers. Each takes its axis labels and its caption."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from miralib.book.canvas import GREY, PALETTE, SHADES, WIDTH, array, panels, show


def lines(
    series: Mapping[str, tuple[Any, Any]], x: str, y: str, caption: str, log: bool = False
) -> None:
    """A line for each named pair of x and y values."""
    figure, (ax,) = panels()
    for name, (xs, ys) in series.items():
        ax.plot(array(xs), array(ys), marker="o" if len(xs) <= 16 else "", label=name)
    ax.set(xlabel=x, ylabel=y, yscale="log" if log else "linear")
    if len(series) > 1:
        figure.legend(loc="outside right upper", frameon=False)
    show(figure, caption)


def grids(
    values: Mapping[str, Any],
    x: str,
    y: str,
    caption: str,
    rows: Sequence[str] = (),
    unit: str = "",
) -> None:
    """Matrices side by side, each shaded from 0 to its own largest value. `rows` names the rows.

    With a `unit`, each has a colour scale.
    """
    figure, axes = panels(1, len(values))
    for ax, (name, matrix) in zip(axes, values.items(), strict=True):
        image = ax.imshow(array(matrix), SHADES, vmin=0, aspect="auto", interpolation="nearest")
        if unit:
            figure.colorbar(image, ax=ax, label=unit)
        ax.set(title=name, xlabel=x, ylabel=y)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if rows:
            ax.set_yticks(range(len(rows)), rows)
    show(figure, caption)


def clouds(points: Mapping[str, Any], behind: Any, caption: str, reach: float = 2.6) -> None:
    """A panel for each set of points [N, 2] or of paths [steps, N, 2], over grey points `behind`.

    A path ends in a dot. The axes go `reach` each way, and a title counts the dots beyond that.
    """
    side = min(3.2, WIDTH / len(points))
    figure, axes = panels(1, len(points), side + 0.4, side * len(points))
    for ax, (name, values) in zip(axes, points.items(), strict=True):
        dots = array(values)
        ax.scatter(
            array(behind)[:, 0], array(behind)[:, 1], s=3, color=GREY, alpha=0.4, linewidths=0
        )
        if dots.ndim == 3:
            ax.plot(dots[..., 0], dots[..., 1], color=PALETTE[1], linewidth=0.6)
            dots = dots[-1]
        ax.scatter(dots[:, 0], dots[:, 1], s=5, color=PALETTE[0], linewidths=0, zorder=3)
        lost = int((~(abs(dots) <= reach).all(1)).sum())
        ax.set_title(f"{name} ({lost} outside)" if lost else name, fontsize=10)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        ax.set_xlabel("first coordinate")
    axes[0].set_ylabel("second coordinate")
    show(figure, caption)


def chain(stages: Sequence[str], caption: str, back: tuple[int, int, str] | None = None) -> None:
    """Boxes joined by arrows. `back` adds a labelled arrow from one box to an earlier one."""
    figure, (ax,) = panels(height=1.9 if back else 1.1)
    ax.set(xlim=(-0.5, len(stages) - 0.5), ylim=(-1.5 if back else -0.5, 0.5))
    ax.axis("off")
    box = {"boxstyle": "round,pad=0.5", "facecolor": PALETTE[4] + "40", "edgecolor": PALETTE[0]}
    boxes = [ax.text(i, 0, s, ha="center", va="center", bbox=box) for i, s in enumerate(stages)]

    def join(start: int, end: int, **style: Any) -> None:
        ends = {"patchA": boxes[start].get_bbox_patch(), "patchB": boxes[end].get_bbox_patch()}
        ax.annotate("", (end, 0), (start, 0), arrowprops={"arrowstyle": "-|>", **ends, **style})

    for i in range(len(stages) - 1):
        join(i, i + 1, color="black")
    if back:
        start, end, label = back
        join(
            start,
            end,
            color=PALETTE[5],
            connectionstyle="arc,angleA=-90,angleB=-90,armA=70,armB=70",
        )
        ax.text((start + end) / 2, -1.1, label, ha="center", va="center", color=PALETTE[5])
    show(figure, caption)
