"""One reader for generated matches and for the released data. It decodes only what is asked for."""

import glob
import json
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from miralib import files, hub
from miralib.data import chunk
from miralib.data.checks import Size, fits_memory, image_size, whole
from miralib.data.clip import Clip, Row
from miralib.data.content import dataset_digest
from miralib.data.cut import Cut, Physics
from miralib.data.index import INDEX, Entry, read_index
from miralib.data.keynames import key_name
from miralib.data.shard import Shard, status
from miralib.errors import MiraError
from miralib.keys import KEYS

Which = int | str | Entry  # a match by position, by id, or as an item of `Dataset.matches`
LONG_CLIP = 400  # pictures, above which one is decoded first to see whether all fit in memory
RELEASED, SPLITS, SHARD_GB = Path("kyutai/rocket-science"), ("train", "dev", "test"), 3


class Piece(NamedTuple):
    """The arguments of one `Dataset.clip`."""

    match: Which
    start: int
    frames: int
    players: Sequence[int] | None = None


class Dataset:
    """The matches of one index.json. `matches` describes them, and `clip` reads from them."""

    key_names: tuple[str, ...] = KEYS  # along the last axis of a clip's keys
    game: str | None = None  # whose simulator made it, if `generate` did
    imported = False  # it is of a game with no simulator, and its index names its keys
    rendered = False  # its frames are made on demand, not decoded

    def __init__(self, index_path: Path, shards: int | None = None) -> None:
        index = read_index(index_path, shards)
        self.game = str(index.game) if index.world_version else None
        self.key_names = index.key_names or KEYS
        self.imported = bool(index.key_names) and not self.game
        self.path = index_path.absolute().parent
        self.matches = tuple(entry.stored_in(self.path) for entry in index.entries)
        self._ignored_keys = index.ignored_keys
        self.world_version = index.world_version
        self._by_id = {entry.match_id: entry for entry in self.matches}

    def __len__(self) -> int:
        return len(self.matches)

    def __repr__(self) -> str:
        minutes = sum(entry.frames / entry.fps for entry in self.matches) / 60
        return f"{type(self).__name__}({len(self)} matches, {minutes:.1f} minutes)"

    def fingerprint(self) -> object:
        """What tells this data from other data, and stays the same when it is moved or copied."""
        return self.world_version, self.key_names, dataset_digest(self.path, self.matches)

    def outline(self) -> object:
        """Its matches and their sizes: all that a checkpoint of 0.1.0 knows of its data."""
        sizes = [(m.match_id, m.frames, status(self.path / m.shard).st_size) for m in self.matches]
        return self.world_version, sizes

    def has_keys(self, names: Sequence[str]) -> bool:
        """Whether those are its keys, in order. A model from 0.1.0 may spell them otherwise."""
        return [*map(key_name, names)] == [*map(key_name, self.key_names)]

    def chunks(self, match: Which) -> list[range]:
        """The frames of each chunk. Reading chunk by chunk decodes no frame twice."""
        return self._entry(match).chunks

    def spans(self, match: Which) -> list[range]:
        """The longest runs of frames with no missing chunk inside. A clip must lie in one."""
        entry = self._entry(match)
        spans: list[range] = []
        previous = None
        for number, frames in zip(entry.chunk_numbers, entry.chunks, strict=True):
            start = spans.pop().start if previous == number - 1 else frames.start
            spans.append(range(start, frames.stop))
            previous = number
        return spans

    def clip(
        self,
        match: Which,
        start: int,
        frames: int,
        *,
        players: Sequence[int] | None = None,
        size: Size | None = None,
    ) -> Clip:
        """Frames `start` to `start + frames - 1`, from the views of `players` (default: all).

        `size` is (height, width); a view of another shape is centre-cropped to it.
        """
        entry, wanted, views = self._locate(Piece(match, start, frames, players))
        size = None if size is None else image_size(size)
        cut = Cut(Shard(self.path / entry.shard), entry, wanted)
        if len(wanted) * len(views) > LONG_CLIP:
            one = self.clip(entry, start, 1, players=views[:1], size=size)
            fits_memory(one.frames.nbytes * len(wanted) * len(views))
        masks = None
        if all(cut.has(chunk.MASKS, view) for view in views):
            masks = cut.stack(chunk.MASKS, views, partial(chunk.decode_masks, size=size))
        witnesses = [view for view in range(entry.n_players) if cut.has(chunk.PHYSICS, view)]
        keys = partial(chunk.decode_keys, names=self.key_names, ignored=self._ignored_keys)
        return Clip(
            frames=cut.stack(chunk.VIDEO, views, partial(chunk.decode_frames, size=size)),
            keys=cut.stack(chunk.KEY_ROWS, views, keys),
            masks=masks,
            physics=Physics(cut, witnesses) if witnesses else None,
            fps=entry.fps,
        )

    def clips(
        self, pieces: Sequence[Piece], size: Size | None = None
    ) -> Generator[Clip, None, None]:
        """The clip of each piece, in order."""
        for match, start, frames, players in pieces:
            yield self.clip(match, start, frames, players=players, size=size)

    def meta(self, match: Which) -> list[Row]:
        """Each chunk's meta.json, in the order of `chunks`."""
        entry = self._entry(match)
        cut = Cut(Shard(self.path / entry.shard), entry, range(entry.frames))
        return cut.read(chunk.META, lambda data, _: json.loads(data))

    def _locate(self, piece: Piece) -> tuple[Entry, range, list[int]]:
        """A piece's match, frames and views, if they all exist."""
        entry = self._entry(piece.match)
        start, frames = whole("start", piece.start, 0), whole("frames", piece.frames, 1)
        views = _views(entry, piece.players)
        asked = f"frames {start} to {start + frames - 1} of match {entry.match_id}"
        if start + frames > entry.frames:
            raise MiraError(f"cannot read {asked}: it has {entry.frames} frames")
        for span in self.spans(entry):
            if start < span.stop < start + frames:
                raise MiraError(
                    f"cannot read {asked}: the recording has a gap before frame {span.stop}. "
                    "spans() lists the runs without gaps."
                )
        return entry, range(start, start + frames), views

    def _entry(self, match: Which) -> Entry:
        if isinstance(match, Entry):
            match = match.match_id
        if isinstance(match, str) and match in self._by_id:
            return self._by_id[match]
        if isinstance(match, int | np.integer) and -len(self) <= match < len(self):
            return self.matches[match]
        raise MiraError(f"there is no match {match!r} in {self}")


def open_dataset(path: str | Path | None = None, shards: int | None = None) -> Dataset:
    """Open a folder that holds an index.json, or that file itself. No path: the bundled samples.

    `shards` keeps the matches of only the first so many. With it, `path` may be a Hugging Face name
    and a split, such as "kyutai/rocket-science/train", and those shards are downloaded.
    """
    path = files.bundled("data_samples") if path is None else Path(path).expanduser()
    shards = None if shards is None else whole("shards", shards, 1)
    if hub.is_name(path):
        return _download(path, shards)
    if not path.exists():
        raise MiraError(f"there is no dataset at {path}: the path does not exist")
    if not path.is_dir():
        if path.suffix.lower() != ".json":
            raise MiraError(f"{path} is not a dataset: give the folder that holds {INDEX}")
        return Dataset(path, shards)
    if (path / INDEX).is_file():
        return Dataset(path / INDEX, shards)
    if splits := sorted(str(index.parent) for index in path.glob(f"*/{INDEX}")):
        raise MiraError(f"{path} has no {INDEX}. Open one of its splits: {', '.join(splits)}")
    raise MiraError(f"{path} has no {INDEX}. If `generate` was interrupted there, run it again.")


def _download(asked: Path, shards: int | None) -> Dataset:
    name, split = (asked.parent, asked.name) if len(asked.parts) > 2 else (asked, "train")
    terms = (
        f"{RELEASED} is gated: accept its terms on Hugging Face, and run `hf auth login`. "
        f"Its splits are {', '.join(SPLITS)}, and a shard is about {SHARD_GB} GB."
    )
    if name == RELEASED and (shards is None or split not in SPLITS):
        raise MiraError(f"{terms} Name a split, as in {RELEASED}/test, and how many shards.")
    if shards is None:
        raise MiraError(
            f"there is no dataset at {asked}: the path does not exist. If it is a Hugging Face "
            "name, say how many shards to download."
        )
    if name == RELEASED:
        print(f"{terms} These {shards} take about {shards * SHARD_GB} GB in Hugging Face's cache.")
    name /= split
    if not (index := hub.download(name, [INDEX], "dataset") / INDEX).exists():
        raise MiraError(f"{name} has no {INDEX}. Name its split, as in owner/name/train.")
    data = Dataset(index, shards)
    hub.download(name, sorted({glob.escape(match.shard) for match in data.matches}), "dataset")
    return data


def _views(entry: Entry, players: Sequence[int] | None) -> list[int]:
    everyone = range(entry.n_players)
    if players is None:
        return list(everyone)
    if np.ndim(players) != 1 or not len(players) or any(p not in everyone for p in players):
        raise MiraError(f"players must be a list of views from {list(everyone)}, not {players!r}")
    return [whole("a player", player, 0) for player in players]
