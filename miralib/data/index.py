"""index.json: which matches a dataset holds, and how their frames fall into chunks."""

import json
import sys
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from miralib.data.events import Event, place_events
from miralib.data.shard import Shard
from miralib.errors import MiraError
from miralib.game import ARENA

FORMAT_VERSION = 1
INDEX = "index.json"
MAX_BYTES, MAX_PLAYERS, MAX_KEYS = 4 << 30, 16, 64
MAX_SECONDS = 1e12  # room for a clock that counts from 1970
Seconds = Annotated[float, Field(gt=-MAX_SECONDS, lt=MAX_SECONDS)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


@dataclass(frozen=True, slots=True)
class Anchor:
    """An event on the match's clock. Not a `_Record`, since the released data has millions."""

    event_name: str  # such as "GoalScored"
    master_sec: Seconds  # on the clock that all views share
    event_type: Any = None  # the authors' number for the name, which is not read


class Perspective(_Record):
    """One player's recording of a match."""

    player_id: int  # views go in its order
    team: int  # 0 is blue, and 1 orange
    frames: Annotated[int, Field(gt=0, lt=1 << 31)]  # in the chunks that are present
    duration: Annotated[float, Field(gt=1e-6, lt=1e9)]  # of those frames, in seconds
    recording_offset_sec: Seconds | None = None  # when it began, on the match's clock
    anchors: list[Anchor] | None = Field(default=None, repr=False)  # its events


class Entry(_Record):
    """One match. Frames are numbered from 0 through the chunks that are present."""

    match_id: str  # with which its members' names begin
    shard: str  # the tar that holds it, as a path inside the index's folder
    sha256: str | None = Field(default=None, repr=False)  # of that tar, if miralib wrote it
    n_players: Annotated[int, Field(gt=0, le=MAX_PLAYERS)]  # how many views
    chunk_frames: list[PositiveInt] = Field(min_length=1, repr=False)  # each chunk's length
    chunk_indices: list[int] | None = Field(default=None, repr=False)  # and its number
    arena: str | None = None  # the map's name
    seed: int | None = None  # of the game's Match, in generated data
    perspectives: list[Perspective] = Field(repr=False)  # in the order of the views
    _folder: Path | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.perspectives.sort(key=lambda view: view.player_id)
        shard = PureWindowsPath(self.shard)  # understands both kinds of slash
        if shard.anchor or ".." in shard.parts:
            raise ValueError(f"shard {self.shard!r} is outside the dataset's folder")
        if "\0" in self.shard:
            raise ValueError(f"shard {self.shard!r} is not a file's name")
        if len(self.perspectives) != self.n_players:
            raise ValueError("n_players is not the number of perspectives")
        if any(view.frames != self.frames for view in self.perspectives):
            raise ValueError("chunk_frames does not sum to each perspective's frames")
        numbers = self.chunk_numbers
        if len(numbers) != len(self.chunk_frames) or len(set(numbers)) != len(numbers):
            raise ValueError("chunk_indices must give each chunk a number of its own")
        return self

    @property
    def frames(self) -> int:
        return sum(self.chunk_frames)

    @property
    def fps(self) -> float:
        # Rounding only removes the error of the division, so that 20 comes back as 20.
        return round(self.frames / self.perspectives[0].duration, 9)

    @property
    def teams(self) -> tuple[int, ...]:
        return tuple(view.team for view in self.perspectives)

    @property
    def chunk_numbers(self) -> list[int]:
        if self.chunk_indices is None:
            return list(range(len(self.chunk_frames)))
        return self.chunk_indices

    @property
    def chunks(self) -> list[range]:
        return [range(a, b) for a, b in pairwise(accumulate(self.chunk_frames, initial=0))]

    def events(self, player: int = 0) -> list[Event]:
        """The events in order, on the frames of one player's recording."""
        if player not in range(self.n_players):
            raise MiraError(f"player must be from 0 to {self.n_players - 1}, not {player!r}")
        anchors = self.perspectives[player].anchors or []
        scored = any(anchor.event_name == "GoalScored" for anchor in anchors)
        shard = Shard(self._folder / self.shard) if scored and self._folder else None
        return place_events(self, player, shard)

    def stored_in(self, folder: Path) -> Self:
        """Tell it where its shard is, whose physics rows place its events."""
        self._folder = folder
        return self


class Index(_Record):
    """The whole of index.json."""

    format_version: int = 1  # the released data has none
    world_version: int | str | None = None  # of the simulator, in generated data
    game: Any = ARENA  # that simulator's name. It is not read in other data.
    # The game's keys, in order. The default is the arena's nine.
    key_names: tuple[str, ...] | None = Field(None, alias="keys", min_length=1, max_length=MAX_KEYS)
    ignored_keys: tuple[str, ...] = ()  # that the rows may hold, and that a clip leaves out
    entries: list[Entry]  # one a match

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({entry.match_id for entry in self.entries}) != len(self.entries):
            raise ValueError("two entries have the same match_id")
        return self


def read_index(path: Path, shards: int | None = None) -> Index:
    """With `shards`, it keeps only the matches in the first so many."""
    kept: set[str] = set()

    def shrink(row: dict[str, Any]) -> Any:
        """As each object is read, so that a large index is never in memory as dictionaries."""
        match row:
            case {"event_name": str(name), "master_sec": float(time)} if abs(time) < MAX_SECONDS:
                return Anchor(sys.intern(name), time, row.get("event_type"))
            case {"shard": str(shard), "match_id": _} if shards and shard not in kept:
                if len(kept) == shards:
                    return ...
                kept.add(shard)
        return row

    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
        # Given bytes, json finds the encoding and the BOM.
        content = json.loads(path.read_bytes(), object_hook=shrink)
    except (OSError, ValueError, RecursionError) as error:
        raise MiraError(f"{path} cannot be read as JSON: {error}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise MiraError(
            f"{path} has format version {version}, and this miralib reads up to "
            f"{FORMAT_VERSION}. Upgrade miralib."
        )
    if isinstance(content, dict) and isinstance(content.get("entries"), list):
        content["entries"] = [entry for entry in content["entries"] if entry is not ...]
    try:
        return Index.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "top level"
        raise MiraError(f"{path} is not a MIRA index: {place}: {fault['msg']}") from None
