"""Find the matches in a user's folder, and align each one's views as in appendix B.1."""

import glob
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from miralib.data.decoding import frame_times
from miralib.data.index import MAX_PLAYERS
from miralib.data.logs import Log, LogOptions, read_log
from miralib.data.logs.tables import SUFFIXES
from miralib.errors import MiraError

LITTER = re.compile(r"__MACOSX|thumbs\.db|desktop\.ini|~\$.*", re.IGNORECASE)  # of systems, Excel


class Recording(NamedTuple):
    video: Path
    log: Path


class View(NamedTuple):
    video: Path
    log: Log
    offset: float  # the time in its video at which the match begins
    last: float  # that of its last frame


def find_matches(
    source: Path, out: Path, separate: bool, options: LogOptions
) -> list[list[Recording]]:
    """Each file in `source` that is not hidden or ignored is a log, or the video beside one."""
    if not source.is_dir():
        raise MiraError(f"{source} is not a folder. Give the one that has the videos and logs.")
    if source.resolve() == out.resolve():
        raise MiraError(f"{out} holds the recordings. Import them into another folder.")
    namesakes: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    # Unlike Path.rglob, this follows links to folders, and leaves out hidden files.
    for name in sorted(glob.glob("**", root_dir=source, recursive=True), key=_natural):
        path, parts = source / name, Path(name).parts
        if any(map(LITTER.fullmatch, parts)) or path.resolve().is_relative_to(out.resolve()):
            continue
        if options.ignores(path.name):
            print(f"{path} is left out.")
        elif not (path.is_dir() or any(map(options.ignores, parts))):
            namesakes[path.parent, path.stem.casefold()].append(path)
    found: dict[Path, list[Recording]] = defaultdict(list)
    for recording in map(_recording, namesakes.values()):
        found[recording.video if separate else recording.video.parent].append(recording)
    if not found:
        raise MiraError(f"{source} has no video.")
    first, players = next((name, len(videos)) for name, videos in found.items())
    for folder, videos in found.items():
        if len(videos) != players or players > MAX_PLAYERS:
            raise MiraError(
                f"{folder} has {len(videos)} videos and {first} has {players}. All matches need "
                f"the same number, at most {MAX_PLAYERS}. If each is a match, give --separate."
            )
    return list(found.values())


def _natural(name: str) -> list[str]:
    """So that player 2 comes before player 10."""
    return [re.sub(r"\d+", lambda x: x[0].zfill(20), part.casefold()) for part in Path(name).parts]


def _recording(files: list[Path]) -> Recording:
    """Of `files` that differ only in their endings."""
    logs = [path for path in files if path.suffix.lower() in SUFFIXES]
    videos = [path for path in files if path not in logs]
    if len(logs) == len(videos) == 1:
        return Recording(videos[0], logs[0])
    cause = (
        "is a log with no video of the same name"
        if not videos
        else f"has no log of the same name that ends in {', '.join(SUFFIXES)}"
        if not logs
        else f"shares its name with {', '.join(x.name for x in files[:-1])}"
    )
    raise MiraError(
        f"{files[-1]} {cause}. A player has one video and one log. To leave a file out, give "
        f'--ignore "{files[-1].name}", or a pattern such as "*{files[-1].suffix}".'
    )


def align(match: list[Recording], warmup: float, options: LogOptions) -> list[View]:
    """The match begins when the last of its recordings has warmed up."""
    videos = [recording.video for recording in match]
    times = [frame_times(video) for video in videos]
    logs = [read_log(x.log, frames, options) for x, frames in zip(match, times, strict=True)]
    lacking = [log.path for log in logs if log.sync is None]
    if 0 < len(lacking) < len(logs):
        raise MiraError(f"{lacking[0]} has no event {options.sync!r}, and another player's has.")
    anchors = np.array([log.sync or 0.0 for log in logs])
    offsets = anchors - anchors.min() + warmup
    views = [*map(View, videos, logs, offsets.tolist(), (float(x[-1]) for x in times))]
    if short := [view for view in views if view.offset > view.last]:
        video, _, offset, last = short[0]
        raise MiraError(f"{video} ends at {last:.2f} s, before the match begins at {offset:.2f} s.")
    return views
