"""The folder that a dataset is written into: a shard for each match, and then the index."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from miralib.data.clip import Row
from miralib.data.index import INDEX, read_index
from miralib.data.shard import Shard
from miralib.errors import MiraError
from miralib.files import atomic
from miralib.game import ARENA
from miralib.locks import locked

RECIPE, LOCK = "recipe.json", ".lock"


def shard_path(out: Path, number: int) -> Path:
    return out / f"dataset_{number:05d}.tar"


class Folder:
    """A folder that this process alone is writing. `writing` gives one."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._listed: dict[str, str | None] = {}  # the checksums that an earlier run left
        self._checked: dict[str, str] = {}
        with suppress(MiraError):  # an index that is absent or damaged is written again
            self._listed = {x.shard: x.sha256 for x in read_index(out / INDEX).entries}

    def indexed(self) -> int:
        """How many matches an earlier run finished."""
        return len(self._listed)

    def has(self, number: int, last_member: str) -> bool:
        """Whether an earlier run left that shard, and it is still whole."""
        if not (path := shard_path(self.out, number)).exists():
            return False
        with suppress(MiraError):
            checksum = _checksum(path)
            if last_member in Shard(path).members and self._listed.get(path.name) in (
                None,
                checksum,
            ):
                self._checked[path.name] = checksum
                return True
        print(f"{path} is damaged, and is written again.")
        return False

    def write_index(self, about: Row, entries: list[Row]) -> None:
        for entry in entries:
            name = entry["shard"]
            entry["sha256"] = self._checked.get(name) or _checksum(self.out / name)
        _write_json(self.out / INDEX, about | {"total_samples": len(entries), "entries": entries})


@contextmanager
def writing(out: Path, recipe: Row) -> Iterator[Folder]:
    """Take `out`, which is empty or holds shards of this `recipe`. A second writer waits."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in out.iterdir() if not path.name.startswith(".")]
        if names and RECIPE not in names:
            raise MiraError(f"{out} already holds other files. Choose a new or empty folder.")
        with locked(out / LOCK):
            _claim(out, json.loads(json.dumps(recipe)))
            for leftover in out.glob(".*.partial"):  # of a run that was killed
                leftover.unlink(missing_ok=True)
            yield Folder(out)
    except OSError as error:
        raise MiraError(f"cannot write the dataset at {out}: {error}") from error


def _claim(out: Path, recipe: Row) -> None:
    if not (out / RECIPE).exists():
        _write_json(out / RECIPE, recipe)
    try:
        found = dict(json.loads((out / RECIPE).read_bytes()))
    except (ValueError, TypeError) as error:
        raise MiraError(f"{out / RECIPE} is damaged or is not a dataset's: {error}") from error
    found.setdefault("videos", recipe.get("videos"))  # which 0.1.0 knew only by their sizes
    found.setdefault("game", ARENA)  # the only one that 0.1.0 generated
    if other := [f"{k} {found.get(k)}, not {v}" for k, v in recipe.items() if found.get(k) != v]:
        raise MiraError(f"{out} holds other data ({'; '.join(other)}). Choose another folder.")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, content: Row) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(content) + "\n")
