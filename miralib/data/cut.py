"""Some frames of one match, read from the chunks that hold them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from miralib.data import chunk
from miralib.data.clip import Row
from miralib.data.index import Entry
from miralib.data.shard import Shard, blame


class Cut:
    """Some frames of one match, as pieces of its chunks."""

    def __init__(self, shard: Shard, entry: Entry, frames: range) -> None:
        self.shard, self.match_id, self.frames = shard, entry.match_id, frames
        self.pieces: dict[int, range] = {}  # chunk number -> frames, counted within the chunk
        for number, held in zip(entry.chunk_numbers, entry.chunks, strict=True):
            start, stop = max(frames.start, held.start), min(frames.stop, held.stop)
            if start < stop:
                self.pieces[number] = range(start - held.start, stop - held.start)

    def has(self, member: str, view: int) -> bool:
        names = (chunk.member_name(self.match_id, n, member.format(view)) for n in self.pieces)
        return all(name in self.shard.members for name in names)

    def read(self, member: str, decode: Callable[[bytes, range], Any]) -> list[Any]:
        """One decoded piece for each chunk."""
        pieces = []
        for number, wanted in self.pieces.items():
            name = chunk.member_name(self.match_id, number, member)
            data = self.shard.read(name)
            with blame(f"{name} in {self.shard.path}"):
                pieces.append(decode(data, wanted))
        return pieces

    def stack(
        self, member: str, views: list[int], decode: Callable[[bytes, range], np.ndarray]
    ) -> np.ndarray:
        """[P, T, ...]"""
        pieces = [piece for view in views for piece in self.read(member.format(view), decode)]
        with blame(f"match {self.match_id} in {self.shard.path}"):  # if the views' sizes differ
            joined = np.concatenate(pieces)
        return joined.reshape(len(views), len(self.frames), *joined.shape[1:])


class Physics(Sequence[Row]):
    """A clip's physics rows. Training never looks at them, so they are read on first use."""

    def __init__(self, cut: Cut, views: list[int]) -> None:
        self._cut, self._views = cut, views

    @cached_property
    def _rows(self) -> list[Row]:
        cut = self._cut
        members = (chunk.PHYSICS.format(view) for view in self._views)
        lines = [chain(*cut.read(member, chunk.decode_lines)) for member in members]
        with blame(f"the physics of match {cut.match_id} in {cut.shard.path}"):
            return [chunk.decode_physics(list(views)) for views in zip(*lines, strict=True)]

    def __len__(self) -> int:
        return len(self._cut.frames)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __repr__(self) -> str:
        return f"<{len(self)} physics rows>"
