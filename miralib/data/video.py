"""Video files to and from uint8 RGB arrays. Sizes are (height, width) throughout.

PyAV is imported only to read or write a file, so that a machine without it can train and score.
"""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from miralib.data.checks import Size, fits_memory, image_size, positive, whole
from miralib.errors import MiraError
from miralib.files import atomic

# FFmpeg's number for the BT.601 matrix, which its RGB conversion uses. Untagged, players guess.
BT601 = 6
# x264's AVX-512 code reads past the end of a row of macroblocks into memory that was never set, so
# the same frames would now and then give other bytes. This takes its plain code for that step.
REPEATABLE = {"x264-params": "cpu-independent=1"}


def tile(views: np.ndarray) -> np.ndarray:
    """[P, ..., H, W, 3] -> [..., 2H, 2W, 3], in reading order. Unused quarters are black."""
    views = np.asarray(views)
    if views.ndim < 4 or not 1 <= len(views) <= 4:
        raise MiraError(f"tile takes 1 to 4 views as [P, ..., H, W, 3], not shape {views.shape}")
    return mosaic(views, (2, 2))


def layout(players: int) -> tuple[int, int]:
    """The rows and columns of the smallest squarish grid for that many views."""
    columns = math.ceil(players**0.5)
    return math.ceil(players / columns), columns


def mosaic(views: np.ndarray, grid: tuple[int, int] | None = None) -> np.ndarray:
    """[P, ..., H, W, 3] -> [..., rows H, columns W, 3]. The default `grid` is their `layout`."""
    rows, columns = grid or layout(len(views))
    cells = [*views, *[np.zeros_like(views[0])] * (rows * columns - len(views))]
    lines = (cells[at : at + columns] for at in range(0, len(cells), columns))
    return np.concatenate([np.concatenate(line, -2) for line in lines], -3)


def encode_h264(
    target: Path | BytesIO,
    images: Iterable[np.ndarray],
    fps: float,
    pixel_format: str,
    options: dict[str, str],
) -> None:
    """Stream uint8 [H, W, 3] images into an MP4, with no B-frames."""
    import av

    from miralib.data.decoding import address

    # The index goes first so that a browser can start early. Moving it there needs a real file.
    layout = {"movflags": "+faststart"} if isinstance(target, Path) else {}
    with av.open(address(target), "w", format="mp4", options=layout) as container:
        stream = container.add_stream("libx264", _rate(fps), {"bf": "0", **REPEATABLE, **options})
        stream.pix_fmt = pixel_format
        stream.codec_context.colorspace = BT601
        stream.codec_context.thread_count = 1  # the same bytes on any number of cores
        for number, image in enumerate(images):
            if number == 0:
                stream.height, stream.width = image.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _encode_gif(target: Path, images: Iterable[np.ndarray], fps: float) -> None:
    """Stream images into a looping GIF, each with its own 256 colours."""
    import av

    from miralib.data.decoding import address

    with av.open(address(target), "w", format="gif") as container:
        stream = container.add_stream("gif", _rate(fps))
        stream.pix_fmt = "pal8"
        for number, image in enumerate(images):
            if number == 0:
                stream.height, stream.width = image.shape[:2]
            # The default method spends its colours on the scenery, and mottles the cars.
            # Without k-means, a flat colour is a little off in each frame, and flickers.
            unsettled = 1 + image.size // 100  # pixels that may still change when that stops
            indexed = Image.fromarray(image).quantize(256, Image.Quantize.MAXCOVERAGE, unsettled)
            colours = np.reshape(indexed.getpalette() or [], (-1, 3))
            argb = np.full((256, 4), 255, np.uint8)
            argb[: len(colours), 1:] = colours
            pair: Any = (np.asarray(indexed), argb)  # PyAV takes a pair here; its stubs omit that
            frame = av.VideoFrame.from_ndarray(pair, format="pal8")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_video(
    path: str | Path, frames: Iterable[np.ndarray], fps: float = 20, zoom: int = 1
) -> Path:
    """Write uint8 [H, W, 3] frames to an .mp4 or a .gif, each pixel as a `zoom`-wide square.

    Frames are encoded as they come, and the file appears whole or not at all.
    """
    from av import FFmpegError

    path, fps, zoom = Path(path).expanduser(), positive("fps", fps), whole("zoom", zoom, 1)
    suffix = path.suffix.lower()
    if suffix not in (".mp4", ".gif") or path.is_dir():
        raise MiraError(f"{path}: a video must be a file whose name ends in .mp4 or .gif")
    most = 50 if suffix == ".gif" else 1000  # browsers play a faster GIF at 10 fps
    if not 0.01 <= fps <= most:
        raise MiraError(f"fps must be from 0.01 to {most} for {suffix}, not {fps}")
    images = _enlarged(frames, zoom)
    try:
        with atomic(path) as partial:
            if suffix == ".gif":
                _encode_gif(partial, images, fps)
            else:
                encode_h264(partial, map(_even, images), fps, "yuv420p", {"crf": "18"})
    except (OSError, FFmpegError) as error:
        raise MiraError(f"cannot write {path}: {error.strerror or error}") from error
    return path


def _enlarged(frames: Iterable[np.ndarray], zoom: int) -> Iterator[np.ndarray]:
    """Check and enlarge each frame."""
    shape = None
    for number, frame in enumerate(map(np.asarray, frames)):
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise MiraError(f"frame {number} is {frame.dtype} {frame.shape}, not uint8 [H, W, 3]")
        shape = shape or frame.shape
        if frame.shape != shape:
            raise MiraError(f"frame {number} has shape {frame.shape}, but the first has {shape}")
        image_size((shape[0] * zoom, shape[1] * zoom))
        yield frame.repeat(zoom, 0).repeat(zoom, 1)
    if shape is None:
        raise MiraError("there are no frames to write")


def _even(image: np.ndarray) -> np.ndarray:
    """Browsers need 4:2:0 colour, which needs even sides: repeat the last row or column."""
    return np.pad(image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge")


def _rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def read_video(
    path: str | Path,
    start: int = 0,
    frames: int | None = None,
    size: Size | None = None,
    fps: float | None = None,
) -> np.ndarray:
    """Read `frames` frames (default: the rest) from number `start`, as uint8 [T, H, W, 3].

    With `fps`, frame k is what the screen shows at k / fps seconds, and `start` counts those
    frames. With `size`, the picture is centre-cropped to that shape and resized.
    """
    from miralib.data.decoding import decode, readable

    path, start = Path(path).expanduser(), whole("start", start, 0)
    frames = None if frames is None else whole("frames", frames, 1)
    size = None if size is None else image_size(size)
    fps = None if fps is None else positive("fps", fps)
    if not path.is_file():
        raise MiraError(f"there is no video file at {path}")
    images: list[np.ndarray] = []
    with readable(path):
        for image in decode(path, start, frames, size, fps):
            images.append(image)
            fits_memory((frames or len(images)) * image.nbytes)
    if not images:
        raise MiraError(f"{path} has no frame {start}: it ends before that")
    if frames and len(images) < frames:
        raise MiraError(
            f"cannot read frames {start} to {start + frames - 1} of {path}: "
            f"it has {start + len(images)} frames" + (f" at {fps:g} fps" if fps else "")
        )
    return np.stack(images)
