"""Copy a trained model into the package: `python scripts/ship.py FOLDER`."""

from pathlib import Path
from statistics import fmean

import tyro

import miralib
from miralib.formats import RECIPE
from miralib.game import game_of
from miralib.loading import shipped
from miralib.store import read_json, write_json
from miralib.training.loop import History

RUN, ROWS = 50, 100  # a row is of at least so many steps, and a stage has at most so many rows


def thinned(steps: History) -> History:
    """One row for each run of steps: its last step's number, and the mean of all else."""
    rows, size = [], max(RUN, -(-len(steps) // ROWS))
    for start in range(0, len(steps), size):
        run = steps[start : start + size]
        names = sorted({name for row in run for name in row})
        means = {name: round(fmean(row[name] for row in run if name in row), 5) for name in names}
        rows.append(means | {"step": run[-1]["step"]})
    return rows


def main(folder: Path, /) -> None:
    """Replace the shipped model of its game, with its recipe and a shortened history."""
    model = miralib.load(folder, "cpu")
    target = shipped(game_of(model, "Shipping a model").name)
    model.save(target)
    write_json(target / "recipe.json", read_json(folder / "recipe.json", format=RECIPE), RECIPE)
    histories = {path.name: read_json(path)["steps"] for path in folder.glob("history/*.json")}
    for name, steps in histories.items():
        write_json(target / "history" / name, {"steps": thinned(steps)})


if __name__ == "__main__":
    tyro.cli(main)
