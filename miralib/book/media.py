"""Things that move: a video, which plays without a kernel, and a slider, which needs one."""

import io
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import ipywidgets
import numpy as np
from IPython.display import Video, display
from PIL import Image

from miralib.arena import FPS
from miralib.book.text import say
from miralib.data.video import write_video

WIDEST = 900  # pixels
_sliders: dict[str, list[ipywidgets.Widget]] = {}


def video(frames: np.ndarray | Path, caption: str, fps: float = FPS) -> None:
    """Embed an mp4 file, or uint8 frames [T, H, W, 3], in the notebook."""
    if isinstance(frames, Path):
        attributes = 'controls loop muted playsinline style="max-width: 100%"'
        display(Video(frames, embed=True, html_attributes=attributes))
        say(f"*{caption}*")
        return
    with TemporaryDirectory() as folder:
        path = write_video(Path(folder) / "video.mp4", frames, fps, _zoom(frames[0]))
        video(path, caption)


def slider(name: str, pictures: Mapping[str, np.ndarray]) -> None:
    """Slide through labelled uint8 pictures [H, W, 3]. It closes the last slider of that `name`."""
    for old in _sliders.pop(name, []):
        old.close()
    pngs = {label: _png(picture) for label, picture in pictures.items()}
    handle = ipywidgets.SelectionSlider(options=list(pngs), description=name)
    handle.style.description_width, handle.layout.width = "initial", "32em"
    screen = ipywidgets.Image(value=pngs[handle.value], format="png")
    handle.observe(lambda change: setattr(screen, "value", pngs[change.new]), "value")
    box = ipywidgets.VBox([handle, screen], layout={"align_items": "flex-start"})
    _sliders[name] = [box, handle, screen, box.layout, handle.layout, handle.style, screen.layout]
    display(box)


def _zoom(picture: np.ndarray) -> int:
    return min(4, max(1, WIDEST // picture.shape[1]))


def _png(picture: np.ndarray) -> bytes:
    png, zoom = io.BytesIO(), _zoom(picture)
    Image.fromarray(picture.repeat(zoom, 0).repeat(zoom, 1)).save(png, "PNG")
    return png.getvalue()
