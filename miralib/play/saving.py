"""Write a video without ever replacing a file."""

import glob
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from miralib.data.video import write_video
from miralib.errors import MiraError

ZOOM = 4  # video players blur small pictures, so each pixel is written as a square this wide
DRAFT = ".partial"  # ends the name of the hidden folder in which a video is written


def free_name(path: str | Path) -> Path:
    """`match.mp4` if nothing has that name, or else `match-2.mp4`, `match-3.mp4` and so on."""
    path = Path(path).expanduser()
    others = (path.parent / f"{path.stem}-{number}{path.suffix}" for number in count(2))
    return next(name for name in chain([path], others) if not os.path.lexists(name))


def write_new(path: Path, pictures: Iterable[np.ndarray], fps: float, zoom: int = ZOOM) -> Path:
    """Stream uint8 [H, W, 3] pictures to `path`, which must not exist, and return where they are.

    The video gets its name only once it is whole, so a killed run leaves nothing in the way. If
    something else has taken the name by then, it gets the next free one.
    """
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise MiraError(f"{path}: a video's name must end in .mp4 or .gif.")
    if os.path.lexists(path):
        raise MiraError(f"{path} exists already. Choose another name, or remove it.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path)
        prefix = f".{path.name}.{os.getpid()}."
        with TemporaryDirectory(DRAFT, prefix, path.parent) as folder:
            draft = Path(folder) / path.name
            try:
                write_video(draft, pictures, fps=fps, zoom=zoom)
            except MiraError as error:
                raise MiraError(str(error).replace(str(draft), str(path))) from error
            return draft.replace(_claim(path))
    except OSError as error:
        raise MiraError(f"Cannot write {path}: {error.strerror or error}") from error


def _claim(path: Path) -> Path:
    """Take the first free name in one step, so that two writers cannot share it."""
    while True:
        with suppress(FileExistsError):
            (name := free_name(path)).touch(exist_ok=False)
            return name


def _remove_abandoned_drafts(path: Path) -> None:
    for folder in path.parent.glob(f".{glob.escape(path.name)}.*{DRAFT}"):
        process = folder.name.split(".")[-3]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
