"""Turn a user's videos and key logs into a dataset, with the views aligned as in appendix B.1."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from miralib.data import chunk, tables
from miralib.data.checks import Size, fits_memory, image_size, whole
from miralib.data.clip import Clip, Row
from miralib.data.dataset import Dataset, open_dataset
from miralib.data.folder import claim, shard_path, write_json
from miralib.data.index import FORMAT_VERSION, INDEX, MAX_KEYS, MAX_PLAYERS
from miralib.data.keylog import Log, key_name, read_log
from miralib.data.shard import write_shard
from miralib.data.video import CLOCK_SLACK, decode, frame_times, read_video, readable
from miralib.errors import MiraError
from miralib.keys import KEYS

VIDEOS = ".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v"
CHUNK_SECONDS, MAX_FPS = 4, 240
HEIGHT, PATCH = 64, 16  # of the default size, whose width is a whole number of patches


class View(NamedTuple):
    video: Path
    log: Log
    offset: float  # the time in its video at which the match begins
    last: float  # that of its last frame


def import_videos(
    source: str | Path,
    out: str | Path,
    fps: int = 20,
    size: Size | None = None,
    keys: Sequence[str] = (),
    sync: str = "sync",
    warmup: float = 0.0,
    separate: bool = False,
) -> Dataset:
    """Each folder in `source` that has videos is a match, and each video in it a player's view.

    With `separate`, each video is a match of one player. Every log is read before anything is
    written, and the same call again finishes an interrupted run.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser().absolute()
    if whole("fps", fps, 1) > MAX_FPS:
        raise MiraError(f"fps may be {MAX_FPS} at most, not {fps}.")
    if not warmup >= 0:
        raise MiraError(f"warmup is a number of seconds, 0 or more, not {warmup}.")
    matches = _matches(source, separate)
    size = _usual_size(matches[0][0]) if size is None else image_size(size)
    fits_memory(len(matches[0]) * CHUNK_SECONDS * fps * size[0] * size[1] * 3)
    pressed: dict[str, Path] = {}
    unsynced, sources = 0, hashlib.sha256()
    for videos in matches:
        for view in (views := _aligned(videos, sync, warmup)):
            pressed |= dict.fromkeys(frozenset().union(*view.log.held), _log_of(view.video))
            sources.update(b"%d" % view.video.stat().st_size + _log_of(view.video).read_bytes())
        unsynced += len(views) > 1 and views[0].log.sync is None
    names = _key_set(pressed, keys)
    if unsynced:
        print(f"No log has an event {sync!r} in {unsynced} matches. Their videos start together.")

    recipe = {"format_version": FORMAT_VERSION, "fps": fps, "size": size, "keys": names}
    recipe |= {"sync": sync, "warmup": warmup, "separate": separate}
    claim(out, recipe | {"sources": sources.hexdigest()[:16]})
    entries = []
    for number, videos in enumerate(tqdm(matches, "matches", unit="match")):
        views, match_id = _aligned(videos, sync, warmup), f"match{number:05d}"
        frames = min(int((view.last - view.offset + CLOCK_SLACK) * fps) + 1 for view in views)
        step = CHUNK_SECONDS * fps
        chunks = [min(step, frames - start) for start in range(0, frames, step)]
        if not (path := shard_path(out, number)).exists():
            write_shard(path, _members(views, match_id, chunks, fps, size, names))
        about = {"team": 0, "frames": frames, "duration": frames / fps}
        entries.append(
            {"match_id": match_id, "shard": path.name, "n_players": len(views)}
            | {"chunk_frames": chunks, "source": videos[0].relative_to(source).as_posix()}
            | {"perspectives": [{"player_id": n} | about for n in range(len(views))]}
        )
    write_json(out / INDEX, recipe | {"total_samples": len(entries), "entries": entries})
    return open_dataset(out)


def _matches(source: Path, separate: bool) -> list[list[Path]]:
    if not source.is_dir():
        raise MiraError(
            f"{source} is not a folder. Give the one that has the videos and their logs."
        )
    found: dict[Path, list[Path]] = {}
    for path in sorted(source.rglob("*"), key=_natural):
        hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(source).parts)
        if path.suffix.lower() in VIDEOS and not hidden:
            found.setdefault(path if separate else path.parent, []).append(path)
    if not found:
        raise MiraError(f"{source} has no video. They end in {', '.join(VIDEOS)}.")
    first, players = next((name, len(videos)) for name, videos in found.items())
    for name, videos in found.items():
        if len(videos) != players or players > MAX_PLAYERS:
            raise MiraError(
                f"{name} has {len(videos)} videos and {first} has {players}. All matches need the "
                f"same number, at most {MAX_PLAYERS}. If each video is a match, give --separate."
            )
    return list(found.values())


def _natural(path: Path) -> list[str]:
    """So that player 2 comes before player 10."""
    return [re.sub(r"\d+", lambda x: x[0].zfill(20), part.casefold()) for part in path.parts]


def _log_of(video: Path) -> Path:
    same = (x for x in video.parent.iterdir() if x.stem.casefold() == video.stem.casefold())
    logs = [path for path in same if path.suffix.lower() in tables.SUFFIXES]
    if len(logs) != 1:
        raise MiraError(
            f"{video} needs one log beside it, such as {video.stem}.csv, not {len(logs)}."
        )
    return logs[0]


def _aligned(videos: list[Path], sync: str, warmup: float) -> list[View]:
    """The match begins when the last of its recordings has warmed up."""
    times = [frame_times(video) for video in videos]
    logs = [read_log(_log_of(x), frames, sync) for x, frames in zip(videos, times, strict=True)]
    lacking = [video for video, log in zip(videos, logs, strict=True) if log.sync is None]
    if 0 < len(lacking) < len(videos):
        raise MiraError(f"{_log_of(lacking[0])} has no event {sync!r}, and another player's has.")
    anchors = np.array([log.sync or 0.0 for log in logs])
    offsets = anchors - anchors.min() + warmup
    views = [*map(View, videos, logs, offsets.tolist(), (float(x[-1]) for x in times))]
    if short := [view for view in views if view.offset > view.last]:
        video, _, offset, last = short[0]
        raise MiraError(f"{video} ends at {last:.2f} s, before the match begins at {offset:.2f} s.")
    return views


def _usual_size(video: Path) -> Size:
    _, height, width, _ = read_video(video, frames=1).shape
    return HEIGHT, PATCH * max(1, round(HEIGHT * width / height / PATCH))


def _key_set(pressed: dict[str, Path], given: Sequence[str]) -> list[str]:
    """Without a `given` set: the arena's nine if they cover the logs, and else what those have."""
    usual = KEYS if pressed.keys() <= {*KEYS} else sorted(pressed)
    names = list(dict.fromkeys(map(key_name, given))) or list(usual)
    if unknown := sorted(pressed.keys() - {*names}):
        raise MiraError(
            f"{pressed[unknown[0]]} has the key {unknown[0]!r}, which is not in {names}."
        )
    if len(names) > MAX_KEYS:
        raise MiraError(
            f"There are {len(names)} keys, over the limit of {MAX_KEYS}: {names[:9]}..."
        )
    return names


def _members(
    views: list[View], match_id: str, chunks: list[int], fps: int, size: Size, keys: list[str]
) -> Iterator[tuple[str, bytes]]:
    """One chunk is in memory at a time."""
    times = np.arange(sum(chunks)) / fps
    rows = np.stack([view.log.sample(view.offset + times, 1 / fps, keys) for view in views])
    pictures = [_pictures(view, chunks, fps, size) for view in views]
    for number, frames in enumerate(zip(*pictures, strict=True)):
        start = sum(chunks[:number])
        clip = Clip(np.stack(frames), rows[:, start : start + chunks[number]], None, None, fps)
        meta: Row = {"match_id": match_id, "start": start, "frames": chunks[number]}
        for member, data in chunk.encode_chunk(clip, meta, keys):
            yield chunk.member_name(match_id, number, member), data


def _pictures(view: View, chunks: list[int], fps: int, size: Size) -> Iterator[np.ndarray]:
    with readable(view.video), closing(decode(view.video, 0, None, size, fps, view.offset)) as all_:
        for count in chunks:
            if len(frames := list(islice(all_, count))) < count:
                raise MiraError(f"{view.video} is damaged: it has fewer frames than it says.")
            yield np.stack(frames)
