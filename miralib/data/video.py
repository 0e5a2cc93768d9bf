"""Video files to and from uint8 RGB arrays. Sizes are (height, width) throughout."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from io import BytesIO
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image

from miralib.data.checks import Size, image_size, positive, whole
from miralib.errors import MiraError
from miralib.files import atomic

# FFmpeg's number for the BT.601 matrix, which its RGB conversion uses. Untagged, players guess.
BT601 = 6


def tile(views: np.ndarray) -> np.ndarray:
    """[P, ..., H, W, 3] -> [..., 2H, 2W, 3], in reading order. Unused quarters are black."""
    views = np.asarray(views)
    if views.ndim < 4 or not 1 <= len(views) <= 4:
        raise MiraError(f"tile takes 1 to 4 views as [P, ..., H, W, 3], not shape {views.shape}")
    a, b, c, d = [*views, *[np.zeros_like(views[0])] * (4 - len(views))]
    return np.concatenate([np.concatenate([a, b], -2), np.concatenate([c, d], -2)], -3)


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


def encode_h264(
    target: Path | BytesIO,
    images: Iterable[np.ndarray],
    fps: float,
    pixel_format: str,
    options: dict[str, str],
) -> None:
    """Stream uint8 [H, W, 3] images into an MP4, with no B-frames."""
    # The index goes first so that a browser can start early. Moving it there needs a real file.
    layout = {"movflags": "+faststart"} if isinstance(target, Path) else {}
    with av.open(_address(target), "w", format="mp4", options=layout) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"bf": "0", **options})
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


def write_video(
    path: str | Path, frames: Iterable[np.ndarray], fps: float = 20, scale: int = 1
) -> Path:
    """Write uint8 [H, W, 3] frames to an .mp4 or a .gif, each pixel as a `scale`-wide square."""
    path, fps, scale = Path(path).expanduser(), positive("fps", fps), whole("scale", scale, 1)
    suffix = path.suffix.lower()
    if suffix not in (".mp4", ".gif"):
        raise MiraError(f"{path}: a video's name must end in .mp4 or .gif")
    images = _enlarged(frames, scale)
    with atomic(path) as partial:
        # Browsers play only 4:2:0, which needs even sides: repeat the last row or column.
        even = (np.pad(x, [(0, len(x) % 2), (0, x.shape[1] % 2), (0, 0)], "edge") for x in images)
        encode_h264(partial, even, fps, "yuv420p", {"crf": "18"})
    return path


def _enlarged(frames: Iterable[np.ndarray], scale: int) -> Iterator[np.ndarray]:
    for frame in frames:
        yield np.asarray(frame).repeat(scale, 0).repeat(scale, 1)


def _address(source: Path | BytesIO) -> str | BytesIO:
    """An absolute path, because FFmpeg reads a relative `a:b.mp4` as a protocol and an address."""
    return str(source.absolute()) if isinstance(source, Path) else source


def decode(
    source: Path | BytesIO, start: int, frames: int | None, size: Size | None
) -> Iterator[np.ndarray]:
    """Yield up to `frames` uint8 [H, W, 3] images from number `start`."""
    with av.open(_address(source)) as container:
        stop = None if frames is None else start + frames
        for frame in islice(container.decode(video=0), start, stop):
            image = frame.to_ndarray(format="rgb24")
            yield fit(image, size) if size else image


def read_video(
    path: str | Path,
    start: int = 0,
    frames: int | None = None,
    size: Size | None = None,
    fps: float | None = None,
) -> np.ndarray:
    """Read uint8 [T, H, W, 3]."""
    return np.stack(list(decode(Path(path), start, frames, size and image_size(size))))
