"""A video's pictures as a player shows them, and the times at which it does."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from miralib.data.checks import Size, image_size
from miralib.errors import MiraError

# Some containers round times to a millisecond, so a frame may seem this many seconds late.
CLOCK_SLACK = 0.001
UNTAGGED, HDR = 2, (16, 18)  # FFmpeg's numbers: of no stated matrix, and of the PQ and HLG curves


def fit(image: np.ndarray, size: Size, pixel_aspect: float = 1.0) -> np.ndarray:
    """Centre-crop to the shape of `size`, and resize: a picture [H, W, 3] or a mask [H, W]."""
    height, width = image.shape[:2]
    if (height, width) == size and pixel_aspect == 1:
        return image
    aspect = size[1] / size[0] / pixel_aspect
    left, top = max(0, width - height * aspect) / 2, max(0, height - width / aspect) / 2
    box = (left, top, width - left, height - top)
    method = Image.Resampling.BICUBIC if image.ndim == 3 else Image.Resampling.NEAREST
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), method, box))


def address(source: Path | BytesIO) -> str | BytesIO:
    """An absolute path, because FFmpeg reads a relative `a:b.mp4` as a protocol and an address."""
    return str(source.absolute()) if isinstance(source, Path) else source


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise MiraError(f"{path} cannot be read as a video: {error.strerror}") from error


def frame_times(path: Path) -> np.ndarray:
    """When each frame appears, in seconds after the first. Nothing is decoded."""
    with readable(path), av.open(address(path), "r", metadata_errors="ignore") as container:
        if not container.streams.video:
            raise MiraError(f"{path} has no video stream")
        stream = container.streams.video[0]
        image_size((stream.height, stream.width))
        packets = (x for x in container.demux(stream) if x.size and not x.is_discard)
        ticks = [x.dts if x.pts is None else x.pts for x in packets]
        if not ticks or None in ticks or stream.time_base is None:
            raise MiraError(f"{path} has no frames, or does not say when they appear.")
        times = np.sort(np.array(ticks)) * float(stream.time_base)
    return times - times[0]


def decode(
    source: Path | BytesIO,
    start: int,
    frames: int | None,
    size: Size | None,
    fps: float | None = None,
    offset: float = 0.0,
    as_played: bool = True,
) -> Generator[np.ndarray, None, None]:
    """Yield up to `frames` upright uint8 [H, W, 3] images from number `start`.

    With `fps`, they are counted from `offset` seconds in. Unless `as_played`, colours are
    converted as FFmpeg does by default, and so as the authors' loader does.

    It counts frames from the first and never seeks. A seek goes by time, and a frame's time does
    not follow from its number where the rate varies.
    """
    with av.open(address(source), "r", metadata_errors="ignore") as container:
        if not container.streams.video:
            raise MiraError(f"{container.name} has no video stream")
        stream = container.streams.video[0]
        decoded = container.decode(stream)
        first = next(decoded, None)
        if first is None:
            return
        turned, down, across = _orientation(first)
        pixel_aspect = float(stream.sample_aspect_ratio or 1) ** (-1 if turned else 1)
        if not size and pixel_aspect != 1:
            height, width = (first.width, first.height) if turned else (first.height, first.width)
            size = image_size((height, max(1, round(width * pixel_aspect))))
        colours = _colours(first) if as_played else {}
        shown: Iterable[av.VideoFrame] = chain([first], decoded)
        if fps:
            shown = _resample(shown, float(stream.guessed_rate or fps), fps, offset)
        converter = VideoReformatter()  # a frame would otherwise set up its own, which is slow
        for frame in islice(shown, start, None if frames is None else start + frames):
            rgb = converter.reformat(frame, first.width, first.height, "rgb24", **colours)
            image = rgb.to_ndarray()
            image = (image.swapaxes(0, 1) if turned else image)[::down, ::across]
            yield fit(image, size, pixel_aspect) if size else image


def _colours(frame: av.VideoFrame) -> dict[str, Any]:
    """What players do and FFmpeg does not: tone-map HDR, and take untagged HD for BT.709."""
    if frame.color_trc in HDR:
        return {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
    high_definition = frame.height >= 720 or frame.width >= 1280
    if frame.colorspace == UNTAGGED and high_definition and not frame.format.is_rgb:
        return {"src_colorspace": Colorspace.ITU709}
    return {}


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """How a phone says to show its picture: swap the axes?, then each axis's direction, 1 or -1."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return False, 1, 1
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    turned = abs(b) > abs(a)
    down, across = (b, c) if turned else (d, a)
    return turned, -1 if down < 0 else 1, -1 if across < 0 else 1


def _resample(
    frames: Iterable[av.VideoFrame], rate: float, fps: float, offset: float
) -> Iterator[av.VideoFrame]:
    """The frame on the screen at 0, 1 / fps, 2 / fps... seconds after `offset`."""
    tick, origin, time, previous = 0, 0.0, -1 / rate, None
    for frame in chain(frames, [None]):
        # The last frame, and one with no time after it, lasts for one period of the stated rate.
        time = time + 1 / rate if frame is None or frame.time is None else frame.time
        if previous is None:
            origin = time
        while previous is not None and offset + tick / fps < time - origin - CLOCK_SLACK:
            yield previous
            tick += 1
        previous = frame
