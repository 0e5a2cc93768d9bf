"""The dataset, encoded once and kept on disk, and batches of clips from it."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from miralib import ranks
from miralib.codec import Codec, to_pixels
from miralib.data import Clip, Dataset
from miralib.data.dataset import Piece
from miralib.data.index import Entry
from miralib.device import autocast
from miralib.disk_cache import cache_folder, fill
from miralib.errors import MiraError
from miralib.files import home
from miralib.labels import BALL_LABEL
from miralib.store import FORMAT_VERSION, TensorFile
from miralib.training.clips import check_rate, send
from miralib.training.identity import data_identity, weights_identity
from miralib.training.loop import OutOfTime
from miralib.world import WorldConfig
from miralib.world.conditioning import keys_by_latent
from miralib.world.objective import Batch

PIECE = 40  # latents that are read and encoded at a time
GPU_VALUES = 2**26  # of the views that a GPU encodes together. A CPU is quicker with one.
HELD_BYTES = 2**30  # of latents in RAM. A GPU gives a quarter of its free memory.
PARTS = ("z", "keys", "ball", "state")  # the last only for a model with conditioning
# From a span of a match, and the keys [T, P, 2, 9] of its latents, to their states [T, P, ...].
States = Callable[[Dataset, Entry, range, Tensor], Tensor]


def cache_latents(
    codec: Codec,
    data: Dataset,
    dtype: torch.dtype = torch.float32,
    matches: int | None = None,
    deadline: float = math.inf,
    states: States | None = None,
) -> list[Path]:
    """One file for each gap-free span of the first `matches`. Whole ones are not made again.

    The ranks share the work. When `time.monotonic()` passes `deadline`, they finish the file in
    hand and raise `OutOfTime` if more are missing. What `states` gives is kept too.
    """
    check_rate(data, codec.cfg)
    stride = codec.cfg.time_stride
    name = f"v{FORMAT_VERSION}-{weights_identity(codec)}-{data_identity(data)}"
    name += "-states" if states else ""
    makers = encode_span, _pieces, states, type(data), codec, dtype
    folder = cache_folder("latents", *makers) / name  # a checkpoint records the last part
    spans = {
        folder / f"{number:06}-{span.start:06}.safetensors": (match, span)
        for number, match in enumerate(data.matches[:matches])
        for span in data.spans(match)
        if len(span) >= stride
    }
    late = False

    def encoded(missing: list[Path]) -> Generator[dict[str, Tensor], None, None]:
        nonlocal late
        pieces = [_pieces(*spans[path], stride) for path in missing]
        with closing(data.clips(list(chain(*pieces)), codec.cfg.size)) as clips:
            for path, own in zip(missing, pieces, strict=True):
                match, span = spans[path]
                tensors = encode_span(codec, islice(clips, len(own)), match.events, span, dtype)
                if states:
                    tensors["state"] = states(data, match, span, tensors["keys"])
                late = time.monotonic() > deadline
                yield tensors
                if late:
                    break

    fill("latents", list(spans)[ranks.rank() :: ranks.world_size()], encoded)
    (stopped,) = ranks.all_reduce_max(late)
    if (done := sum(path.exists() for path in spans)) < len(spans):
        if stopped:
            raise OutOfTime(f"Out of time with {done} of {len(spans)} files of latents made.")
        raise MiraError(f"All processes must see the same folder {home()}. Set MIRALIB_HOME.")
    return list(spans)


def first_matches(files: list[Path], count: int | None) -> list[Path]:
    """Those of the cached files that come from the first `count` matches. None keeps all."""
    return [path for path in files if count is None or int(path.stem.split("-")[0]) < count]


def _pieces(match: Entry, span: range, stride: int) -> list[Piece]:
    whole, size = span[: len(span) // stride * stride], PIECE * stride
    return [Piece(match, start, min(size, whole.stop - start)) for start in whole[::size]]


@torch.no_grad()
def encode_span(
    codec: Codec,
    clips: Iterable[Clip],
    events: Callable[[], Iterable[Any]],
    span: range,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """`z` [T, P, rows, columns, channels], with `keys`, `ball` and `replay` for each latent.

    `clips` follow each other, and hold the frames `span` of a match. Its `events` are asked for
    last: before its clips have come, a rendered match would be played once more for them.
    """
    stride, device = codec.cfg.time_stride, codec.latent_std.device
    span = span[: len(span) // stride * stride]
    latents, keys, balls = [], [], []
    for clip in clips:
        together = max(1, GPU_VALUES // clip.frames[0].size) if device.type == "cuda" else 1
        with autocast(device, dtype):
            views = torch.from_numpy(clip.frames).to(device).split(together)
            z = torch.cat([codec.encode(to_pixels(some)) for some in views])
        ball = z.new_zeros(z.shape[:-1])
        if clip.masks is not None:
            cell = [side // n for side, n in zip(codec.cfg.size, codec.cfg.grid, strict=True)]
            shown = torch.from_numpy(clip.masks).to(device) == BALL_LABEL
            ball = F.avg_pool3d(shown.float(), (stride, *cell))
        latents.append(z.half().cpu())
        keys.append(torch.from_numpy(clip.keys))
        balls.append((ball > 0).cpu())
    return {
        "z": torch.cat(latents, 1).transpose(0, 1),
        "keys": keys_by_latent(torch.cat(keys, 1), stride),
        "ball": torch.cat(balls, 1).transpose(0, 1),
        "replay": _replays(events(), span, stride),
    }


def _replays(events: Iterable[Any], span: range, stride: int) -> Tensor:
    """Bool [T]: which of the whole latents in `span` show some of a goal's replay."""
    replay = torch.zeros(span.stop, dtype=torch.bool)
    for event in events:
        if event.name in ("GoalReplayStarted", "GoalReplayEnded"):
            replay[max(event.frame, 0) :] = event.name == "GoalReplayStarted"
    return replay[span.start : span.stop].view(-1, stride).any(1)


def check_length(
    data: Dataset, stride: int, name: str, latents: int, skip_replays: bool, matches: int | None
) -> None:
    """Refuse data that `Latents` would find no clip in, without encoding any of it."""
    longest = 0
    for match in data.matches[:matches]:
        for span in data.spans(match):
            count = len(span) // stride
            if skip_replays and count > latents:
                count -= int(_replays(match.events(), span[: count * stride], stride).sum())
            if (longest := max(longest, count)) > latents:
                return
    raise MiraError(
        f"No match is long enough for stage {name!r}: it needs {(latents + 1) * stride} frames "
        f"without a gap, and the longest has {longest * stride}. Use longer recordings, or a "
        "--recipe with fewer `latents` in that stage, or a shorter `life` for its critic."
    )


class _Held(NamedTuple):
    """All the files' latents, on a device."""

    parts: list[Tensor]  # each of PARTS as [latents * views, ...]
    offsets: Tensor  # each file's first latent
    players: Tensor  # [views, key streams]: those of a clip, by its first view


class Latents:
    """Random clips of `length` latents from cached files.

    If they fit, they are held on the device and a batch is one gather. If not, each clip is read
    from its file. With `skip_replays`, a goal cuts straight to the next kickoff. A clip of one view
    has its own player's keys, or those that the config `world` asks for.
    """

    def __init__(
        self,
        files: list[Path],
        players: int,
        length: int,
        skip_replays: bool,
        world: WorldConfig | None = None,
    ) -> None:
        self.files, self.players, self.length, self.world = files, players, length, world
        self.key_streams = world.key_streams if world else players
        self.usable, views = [], []  # for each file: which latents are used, and how many views
        for path in files:
            file = TensorFile(path)
            # The shape of each part that it has, for one latent of one view.
            self.parts = {n: file.unchecked[n].shape[2:] for n in PARTS if n in file.unchecked}
            views.append(file.unchecked["z"].shape[1])
            self.usable.append(np.flatnonzero(~(file.read("replay").numpy() & skip_replays)))
            if players not in (1, views[-1]):
                raise MiraError(f"A model of {players} views cannot learn from {views[-1]}.")
            ordered = world and world.key_order
            if self.key_streams > views[-1] or (ordered and self.key_streams != views[-1]):
                raise MiraError(
                    f"The data has keys of {views[-1]} players, not {self.key_streams}."
                )
        self.views, lengths = np.array(views), np.array([len(times) for times in self.usable])
        self.starts = (lengths - length).clip(0)  # how many clips begin in each file
        if not self.starts.sum():
            raise MiraError(f"No match is long enough for a clip of {length + 1} latents.")
        self.ends, self.offsets = self.starts.cumsum(), lengths.cumsum() - lengths
        self._held: dict[torch.device, _Held | None] = {}
        self._chances: Tensor | None = None  # of each clip or an earlier one. None is even odds.

    def sample(self, clips: int, device: torch.device, length: int | None = None) -> Batch:
        """This rank's share of `clips` clips. With a `length`, they are cut to that."""
        return self.read(self.draw(clips)[ranks.share(clips)], device, length)

    def draw(self, clips: int) -> np.ndarray:
        """[clips, 3]: each one's file, first latent and first view, the same on every rank.

        Drawn with torch's global generator, which the training loop seeds for each step.
        """
        if self._chances is None:
            picks = torch.randint(int(self.ends[-1]), (clips,))
        else:
            picks = torch.searchsorted(self._chances, torch.rand(clips, dtype=torch.float64))
        turns = torch.randint(int(np.lcm.reduce(self.views - self.players + 1)), (clips,))
        return self._places(picks.numpy(), turns.numpy())

    def every(self) -> np.ndarray:
        """As `draw`, but each start once and in order. The views take turns to be the first."""
        picks = np.arange(self.ends[-1])
        return self._places(picks, picks)

    def favour(self, odds: Tensor) -> None:
        """From now on, draw the clips of `every` in proportion to their `odds`."""
        sums = odds.double().cumsum(0)
        self._chances = sums / sums[-1]

    def _places(self, picks: np.ndarray, turns: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self.ends, picks, side="right")
        first = turns % (self.views[index] - self.players + 1)
        return np.stack([index, picks - (self.ends - self.starts)[index], first], 1)

    def read(
        self, places: np.ndarray | Tensor, device: torch.device, length: int | None = None
    ) -> Batch:
        """The clips that `draw` chose. If they are held, a GPU is not waited for."""
        count = (length or self.length) + 1
        if device not in self._held:
            self._held[device] = self._hold(device)
        if held := self._held[device]:
            index, start, first = send(torch.as_tensor(places), device).T
            times = (held.offsets[index] + start)[:, None] + torch.arange(count, device=device)
            chosen = times[..., None] * len(held.players) + held.players[first, None]  # [B, T, P]
            parts = zip(self.parts, held.parts, strict=True)
            z, *rest = (part[chosen[..., : self._streams(name)]] for name, part in parts)
        else:
            read = zip(*(self._clip(place, count) for place in places.tolist()), strict=True)
            z, *rest = (send(torch.from_numpy(np.stack(part)), device) for part in read)
        z = z.float()
        return Batch(z[:, 1:], z[:, :1], *(part[:, 1:] for part in rest))

    def _clip(self, place: list[int], count: int) -> list[np.ndarray]:
        """Each of PARTS as [count, players, ...]."""
        index, start, first = place
        times = self.usable[index][start : start + count]
        stretch = slice(int(times[0]), int(times[-1]) + 1)
        views = self._players(self.views[index])[first]
        with safe_open(self.files[index], "np") as file:
            parts = {name: file.get_slice(name)[stretch][times - times[0]] for name in self.parts}
        return [part[:, views[: self._streams(name)]] for name, part in parts.items()]

    def _players(self, views: int) -> np.ndarray:
        """[views, key streams]: the players of a clip, by its first view."""
        if self.world:
            return np.array(self.world.keys_of_views(views))
        return np.arange(views)[:, None] + np.arange(self.players)

    def _streams(self, part: str) -> int:
        return self.key_streams if part == "keys" else self.players

    def _hold(self, device: torch.device) -> _Held | None:
        """None if they do not fit in one array."""
        room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else HELD_BYTES
        if np.ptp(self.views) or sum(path.stat().st_size for path in self.files) > room:
            return None
        held: list[Tensor] = []
        for path, times, offset in zip(self.files, self.usable, self.offsets, strict=True):
            with safe_open(path, "np") as file:
                parts = [torch.from_numpy(file.get_tensor(name)[times]) for name in self.parts]
            if not held:
                total = sum(map(len, self.usable))
                held = [part.new_empty(total, *part.shape[1:], device=device) for part in parts]
            for whole, part in zip(held, parts, strict=True):
                whole[offset : offset + len(times)] = part
        tables = (self.offsets, self._players(self.views[0]))
        offsets, players = (torch.from_numpy(table).to(device) for table in tables)
        return _Held([whole.flatten(0, 1) for whole in held], offsets, players)
