"""The loss curves that were kept when a model was trained."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from miralib.book.plots import lines
from miralib.book.text import say
from miralib.formats import RECIPE
from miralib.model import CONFIG, SHIPPED
from miralib.store import read_json

Curve = tuple[list[float], list[float]]


def _folder(weights: str | Path | None) -> Path:
    folder = SHIPPED if weights is None else Path(weights).expanduser()
    return folder.parent if folder.name == CONFIG else folder


def world_stages(weights: str | Path | None) -> dict[str, int]:
    """The world model's stages in order, each with its number of views, from recipe.json."""
    path = _folder(weights) / "recipe.json"
    recipe = read_json(path, versioned=False, format=RECIPE) if path.exists() else {}
    return {row["name"]: row["players"] for row in recipe.get("stages", [])}


def around_warm_start(weights: str | Path | None) -> list[str]:
    """The stages before and after the number of views first grows, if it does."""
    views = world_stages(weights)
    return next(([a, b] for a, b in pairwise(views) if views[a] < views[b]), [])


def losses(weights: str | Path | None, stages: Sequence[str]) -> dict[str, Curve]:
    """Steps and losses of those `stages` that the model's folder has. Steps run on across them."""
    folder = _folder(weights)
    curves, done = {}, 0.0
    for stage in stages:
        if (path := folder / "history" / f"{stage}.json").exists():
            rows = [row for row in read_json(path, versioned=False)["steps"] if "step" in row]
            if scored := [row for row in rows if "loss" in row]:
                curves[stage] = (
                    [done + row["step"] for row in scored],
                    [row["loss"] for row in scored],
                )
            done += rows[-1]["step"] if rows else 0
    return curves


def history(weights: str | Path | None, stages: Sequence[str], loss: str, caption: str) -> None:
    """Plot the stages of the model in the folder `weights`, and name any that left no record."""
    if not stages:
        say("This model's folder records no such training.")
    if curves := losses(weights, stages):
        lines(curves, "training step", f"{loss} (log scale)", caption, log=True)
    if missing := [stage for stage in stages if stage not in curves]:
        say(f"This model's folder has no loss history for: {', '.join(missing)}.")
