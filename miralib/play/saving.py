"""Write a video without ever replacing a file."""

import os
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

import numpy as np

from miralib.data.video import write_video
from miralib.errors import MiraError

ZOOM = 4  # video players blur small pictures, so each pixel is written as a square this wide


def free_name(path: str | Path) -> Path:
    """`match.mp4` if nothing has that name, or else `match-2.mp4`, `match-3.mp4` and so on."""
    path = Path(path).expanduser()
    others = (path.parent / f"{path.stem}-{number}{path.suffix}" for number in count(2))
    return next(name for name in chain([path], others) if not os.path.lexists(name))


def write_new(path: Path, pictures: Iterable[np.ndarray], fps: float, zoom: int = ZOOM) -> Path:
    """Stream uint8 [H, W, 3] pictures to `path`, which must not exist. A failure leaves no file."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise MiraError(f"{path}: a video's name must end in .mp4 or .gif.")
    if os.path.lexists(path):
        raise MiraError(f"{path} exists already. Choose another name, or remove it.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # take the name now, so that two writers can't share it
    except OSError as error:
        raise MiraError(f"Cannot write {path}: {error}") from error
    try:
        write_video(path, pictures, fps=fps, zoom=zoom)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path
