"""Things that move: a video, which plays without a kernel, and widgets, which need one."""

import html
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import ipywidgets
import numpy as np
from IPython.display import Video, display
from PIL import Image

from miralib.arena import FPS
from miralib.book.text import say
from miralib.data.video import write_video
from miralib.errors import MiraError

WIDEST = 920  # pixels: two matches side by side, with a gap, at twice their size
_shown: dict[str, list[ipywidgets.Widget]] = {}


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
    pngs = {label: _png(picture) for label, picture in pictures.items()}
    handle = ipywidgets.SelectionSlider(options=list(pngs), description=name)
    handle.style.description_width, handle.layout.width = "initial", "32em"
    screen = ipywidgets.Image(value=pngs[handle.value], format="png")
    handle.observe(lambda change: setattr(screen, "value", pngs[change.new]), "value")
    box = ipywidgets.VBox([handle, screen], layout={"align_items": "flex-start"})
    _replace(name, box)


def remote(
    name: str,
    picture: np.ndarray,
    buttons: Mapping[str, Callable[[str], np.ndarray]],
    text: str | None = None,
    remark: Callable[[str], str] = lambda text: "",
) -> None:
    """Buttons that each draw frames [T, H, W, 3], which then play once in the place of `picture`.

    With `text` there is a box to type in, whose content each button is given, and in which Enter
    presses the first. What `remark` says of that content is shown below the picture.
    """
    screen, fault = ipywidgets.Image(value=_png(picture), format="png"), ipywidgets.HTML()
    words = ipywidgets.Text(text or "", layout={"display": "none"} if text is None else {})

    def press(button: ipywidgets.Button) -> None:
        try:
            frames = buttons[button.description](words.value)
        except MiraError as error:
            fault.value = html.escape(str(error))
            return
        screen.value = _png(frames[0])  # or the same animation would be no change, and not play
        screen.value, fault.value = _png(*frames), html.escape(remark(words.value))

    def heard(widget: ipywidgets.Text, message: dict[str, str], buffers: object) -> None:
        if message.get("event") == "submit":
            press(row[0])

    row = [ipywidgets.Button(description=label, layout={"width": "auto"}) for label in buttons]
    for button in row:
        button.on_click(press)
    words.on_msg(heard)
    controls = ipywidgets.HBox([words, *row], layout={"flex_flow": "row wrap"})
    box = ipywidgets.VBox([controls, screen, fault], layout={"align_items": "flex-start"})
    _replace(name, box)


def _replace(name: str, box: ipywidgets.Widget) -> None:
    """Show `box`, and close the last of that name, which ipywidgets would keep for good."""
    for old in _shown.pop(name, []):
        old.close()
    parts = _shown[name] = [box]
    for part in parts:
        parts += getattr(part, "children", ())
        parts += [getattr(part, more) for more in ("layout", "style") if part.has_trait(more)]
    display(box)


def _zoom(picture: np.ndarray) -> int:
    return min(4, max(1, WIDEST // picture.shape[1]))


def _png(*pictures: np.ndarray) -> bytes:
    """Several make an animation."""
    png, zoom = io.BytesIO(), _zoom(pictures[0])
    first, *rest = (Image.fromarray(x.repeat(zoom, 0).repeat(zoom, 1)) for x in pictures)
    first.save(png, "PNG", save_all=bool(rest), append_images=rest, duration=1000 / FPS, loop=1)
    return png.getvalue()
