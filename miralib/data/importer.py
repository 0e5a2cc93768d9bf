"""Turn a user's videos and key logs into a dataset."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from miralib.data import chunk
from miralib.data.checks import Size, fits_memory, image_size, positive, whole
from miralib.data.clip import Clip, Row
from miralib.data.content import files_digest
from miralib.data.dataset import Dataset, open_dataset
from miralib.data.decoding import CLOCK_SLACK, decode, readable
from miralib.data.folder import shard_path, writing
from miralib.data.index import FORMAT_VERSION, MAX_KEYS
from miralib.data.keynames import key_name
from miralib.data.logs import LogOptions
from miralib.data.logs.changes import NEGATIVE
from miralib.data.logs.timeline import POSITIVE
from miralib.data.recordings import Recording, View, align, find_matches
from miralib.data.shard import Shard, blame, write_shard
from miralib.data.video import read_video
from miralib.errors import MiraError
from miralib.keys import KEYS
from miralib.markdown import markdown_table

CHUNK_SECONDS, MAX_FPS = 4, 240
HEIGHT, PATCH = 64, 16  # of the default size, whose sides are whole numbers of patches


def import_videos(
    source: str | Path,
    out: str | Path,
    fps: int = 20,
    size: Size | None = None,
    keys: Sequence[str] = (),
    sync: str = "sync",
    warmup: float = 0.0,
    separate: bool = False,
    axes: Mapping[str, float] | None = None,
    ignore: Sequence[str] = (),
) -> Dataset:
    """Each folder in `source` that has videos is a match, and each video in it a player's view.

    With `separate`, each video is a match of one player. Every log is read before anything is
    written, and the same call again finishes an interrupted run. It ends by printing how long each
    key was down. docs/own-data.md describes the other arguments.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser().absolute()
    if whole("fps", fps, 1) > MAX_FPS:
        raise MiraError(f"fps may be {MAX_FPS} at most, not {fps}.")
    if not warmup >= 0:
        raise MiraError(f"warmup is a number of seconds, 0 or more, not {warmup}.")
    if isinstance(keys, str) or isinstance(ignore, str):
        raise MiraError('keys and ignore are lists of names, such as ["W", "Space"].')
    thresholds = {x: positive(f"The threshold of {x}", at) for x, at in (axes or {}).items()}
    options = LogOptions(tuple(keys), sync, thresholds, tuple(ignore))
    matches = find_matches(source, out, separate, options)
    size = _usual_size(matches[0][0].video) if size is None else image_size(size)
    fits_memory(len(matches[0]) * CHUNK_SECONDS * fps * size[0] * size[1] * 3)
    names = _key_set(_survey(matches, warmup, options), keys)

    recipe = {"format_version": FORMAT_VERSION, "fps": fps, "size": size, "keys": names}
    recipe |= {"sync": sync, "warmup": warmup, "separate": separate} | _sources(matches)
    entries, tally = [], np.zeros((2, len(names)), int)
    with writing(out, recipe) as folder:
        for number, match in enumerate(tqdm(matches, "matches", unit="match")):
            views, match_id = align(match, warmup, options), f"match{number:05d}"
            frames = min(int((x.last - x.offset + CLOCK_SLACK) * fps) + 1 for x in views)
            times, step = np.arange(frames) / fps, CHUNK_SECONDS * fps
            rows = np.stack([x.log.sample(x.offset + times, 1 / fps, names) for x in views])
            chunks = np.split(rows, range(step, frames, step), 1)
            last = chunk.member_name(
                match_id, len(chunks) - 1, chunk.KEY_ROWS.format(len(rows) - 1)
            )
            path = shard_path(out, number)
            if folder.has(number, last):
                _check_keys(Shard(path), match_id, chunks, names)
            else:
                write_shard(path, _members(views, match_id, chunks, fps, size, names))
            tally += rows.sum((0, 1)), (np.diff(rows, axis=1, prepend=False) & rows).sum((0, 1))
            about = {"team": 0, "frames": frames, "duration": frames / fps}
            entries.append(
                {"match_id": match_id, "shard": path.name, "n_players": len(views)}
                | {"chunk_frames": [part.shape[1] for part in chunks]}
                | {"source": match[0].video.relative_to(source).as_posix()}
                | {"perspectives": [{"player_id": n} | about for n in range(len(views))]}
            )
        folder.write_index(recipe, entries)
    data = open_dataset(out)
    print(_key_table(data, *tally))
    return data


def _survey(matches: list[list[Recording]], warmup: float, options: LogOptions) -> dict[str, Path]:
    """Read every log, and say what is odd. Returns each key, and a log that has it."""
    pressed: dict[str, Path] = {}
    unsynced = 0
    for match in matches:
        for view in (views := align(match, warmup, options)):
            pressed |= dict.fromkeys(view.log.pressed, view.log.path)
            if view.log.note:
                print(view.log.note)
            if not view.log.pressed:
                print(f"{view.log.path} has no key down.")
        unsynced += len(views) > 1 and views[0].log.sync is None
    if unsynced:
        event = repr(options.sync)
        print(f"No log has an event {event} in {unsynced} matches. Their videos start together.")
    return pressed


def _sources(matches: list[list[Recording]]) -> Row:
    """Hashes that keep other recordings from going on with this import."""
    recordings, logs = [x for match in matches for x in match], hashlib.sha256()
    for video, log in recordings:
        logs.update(b"%d" % video.stat().st_size + log.read_bytes())
    videos = files_digest([x.video for x in recordings])
    return {"sources": logs.hexdigest()[:16], "videos": videos[:16]}


def _usual_size(video: Path) -> Size:
    """In the video's shape, and never larger than it by more than makes up one patch."""
    _, height, width, _ = read_video(video, frames=1).shape
    rows = max(1, min(HEIGHT, height) // PATCH)
    return PATCH * rows, PATCH * max(1, min(round(rows * width / height), width // PATCH))


def _key_set(pressed: dict[str, Path], given: Sequence[str]) -> list[str]:
    """Without a `given` set: the arena's nine if they cover the logs, and else what those have."""
    named = list(dict.fromkeys(map(key_name, given)))
    signed = {x[:-1] for x in (*pressed, *named) if len(x) > 1 and x.endswith(NEGATIVE)}

    def ways(key: str) -> list[str]:
        axis = key.removesuffix(NEGATIVE)
        return [axis + NEGATIVE, axis + POSITIVE] if axis in signed else [key]

    usual = KEYS if pressed.keys() <= {*KEYS} else sorted(pressed)
    names = list(dict.fromkeys(way for key in named or usual for way in ways(key)))
    if unknown := sorted(key for key in pressed if not {*ways(key)} & {*names}):
        raise MiraError(
            f"{pressed[unknown[0]]} has the key {unknown[0]!r}, which is not in {names}. Add it to "
            "--keys, or to --ignore."
        )
    if len(names) > MAX_KEYS:
        raise MiraError(
            f"There are {len(names)} keys, over the limit of {MAX_KEYS}: {names[:9]}... "
            "Leave some out with --ignore."
        )
    return names


def _check_keys(shard: Shard, match_id: str, chunks: list[np.ndarray], names: list[str]) -> None:
    """A shard is kept only if its keys are those that the logs give now, with these options."""
    for number, rows in enumerate(chunks):
        for player, wanted in enumerate(rows):
            member = chunk.member_name(match_id, number, chunk.KEY_ROWS.format(player))
            with blame(f"{member} in {shard.path}"):
                stored = chunk.decode_keys(shard.read(member), range(len(wanted)), names)
            if not np.array_equal(stored, wanted):
                raise MiraError(
                    f"{shard.path} holds other keys than its logs now give: it was imported with "
                    "other options, or by an older miralib. Choose another folder."
                )


def _members(
    views: list[View], match_id: str, keys: list[np.ndarray], fps: int, size: Size, names: list[str]
) -> Iterator[tuple[str, bytes]]:
    """`keys` has each chunk's, bool [P, T, K]. One chunk's pictures are in memory at a time."""
    lengths = [rows.shape[1] for rows in keys]
    pictures = [_pictures(view, lengths, fps, size) for view in views]
    for number, frames in enumerate(zip(*pictures, strict=True)):
        clip = Clip(np.stack(frames), keys[number], None, None, fps)
        meta = {"match_id": match_id, "start": sum(lengths[:number]), "frames": lengths[number]}
        for member, data in chunk.encode_chunk(clip, meta, names):
            yield chunk.member_name(match_id, number, member), data


def _pictures(view: View, chunks: list[int], fps: int, size: Size) -> Iterator[np.ndarray]:
    with readable(view.video), closing(decode(view.video, 0, None, size, fps, view.offset)) as all_:
        for count in chunks:
            if len(frames := list(islice(all_, count))) < count:
                raise MiraError(f"{view.video} is damaged: it has fewer frames than it says.")
            yield np.stack(frames)


def _key_table(data: Dataset, frames_down: np.ndarray, presses: np.ndarray) -> str:
    total, fps = sum(match.frames * match.n_players for match in data.matches), data.matches[0].fps
    rows = [
        (name, count, f"{down / fps:.2f}", f"{down / total:.1%}")
        for name, count, down in zip(data.key_names, presses, frames_down, strict=True)
    ]
    return markdown_table(("Key", "Presses", "Seconds down", "Share of frames"), rows)
