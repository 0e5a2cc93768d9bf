"""The folder that a dataset is written into: a shard for each match, and then the index."""

import json
from pathlib import Path

from miralib.data.clip import Row
from miralib.errors import MiraError
from miralib.files import atomic

RECIPE = "recipe.json"


def shard_path(out: Path, number: int) -> Path:
    return out / f"dataset_{number:05d}.tar"


def write_json(path: Path, content: Row) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(content) + "\n")


def claim(out: Path, recipe: Row) -> None:
    """Make sure that `out` is empty, or holds only shards that were made to this `recipe`."""
    out.mkdir(parents=True, exist_ok=True)
    wanted = json.loads(json.dumps(recipe))
    if not (out / RECIPE).exists():
        if any(not path.name.startswith(".") for path in out.iterdir()):
            raise MiraError(f"{out} already holds other files. Choose a new or empty folder.")
        write_json(out / RECIPE, wanted)
    try:
        found = dict(json.loads((out / RECIPE).read_bytes()))
    except (ValueError, TypeError) as error:
        raise MiraError(f"{out / RECIPE} is damaged or is not a dataset's: {error}") from error
    if other := [f"{k} {found.get(k)}, not {v}" for k, v in wanted.items() if found.get(k) != v]:
        raise MiraError(f"{out} holds other data ({'; '.join(other)}). Choose another folder.")
    for leftover in out.glob(".dataset_*.tar.*.partial"):  # of a run that was killed
        leftover.unlink()
