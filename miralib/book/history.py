"""The loss curves that were kept when a model was trained."""

from collections.abc import Sequence
from pathlib import Path

from miralib.book.plots import lines
from miralib.book.text import say
from miralib.model import CONFIG, SHIPPED
from miralib.store import read_json

Curve = tuple[list[float], list[float]]


def losses(weights: str | Path | None, stages: Sequence[str]) -> dict[str, Curve]:
    """Steps and losses of those `stages` that the model's folder has. Steps run on across them."""
    folder = SHIPPED if weights is None else Path(weights).expanduser()
    folder = folder.parent if folder.name == CONFIG else folder
    curves, done = {}, 0.0
    for stage in stages:
        if (path := folder / "history" / f"{stage}.json").exists():
            rows = [row for row in read_json(path, versioned=False)["steps"] if "step" in row]
            if kept := [row for row in rows if "loss" in row]:
                curves[stage] = [done + row["step"] for row in kept], [row["loss"] for row in kept]
            done += rows[-1]["step"] if rows else 0
    return curves


def history(weights: str | Path | None, stages: Sequence[str], loss: str, caption: str) -> None:
    """Plot the stages of the model in the folder `weights`, and name any that left no record."""
    if curves := losses(weights, stages):
        lines(curves, "training step", f"{loss} (log scale)", caption, log=True)
    if missing := [stage for stage in stages if stage not in curves]:
        say(f"This model's folder has no loss history for: {', '.join(missing)}.")
