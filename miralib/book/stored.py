"""The outputs that a committed notebook carries: text and small pictures, which GitHub can show."""

import base64
import io
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from nbformat import NotebookNode
from nbformat.v4 import new_output
from PIL import Image, ImageOps

from miralib.data.video import read_video
from miralib.files import home

WIDGET = "application/vnd.jupyter.widget-view+json"
PLOTLY = "application/vnd.plotly.v1+json"
VIDEO = re.compile(r"data:video/mp4;base64,([^\"]+)")
WIDGET_REPR = re.compile(r"[A-Z]\w*\(|<[\w.]+ object at")
MOST_BYTES = 8_000_000  # of all the notebooks
MARGIN = 6  # pixels
LARGEST, LARGEST_STILL = (720, 720), (720, 400)  # the width and the height of a JPEG
COLOURS, QUALITY = 32, 55  # of a chart as a PNG, and of any other picture as a JPEG
NOTES = {
    "widget": "*A still of a widget. Run the chapter to use it.*",
    "video": "*A still of a video. Run the chapter to play it.*",
}


def stored_outputs(cell: NotebookNode, photograph: Callable[[int], bytes]) -> list[NotebookNode]:
    """Those of a cell that has run. `photograph` gives a PNG of its output with that number."""
    kept = []
    for number, output in enumerate(cell.outputs):
        data = output.get("data", {})
        if is_clutter(output):
            continue
        if output.output_type == "stream":
            kept.append(printed(output))
        elif WIDGET in data:
            kept += _still(_opened(photograph(number)), "widget")
        elif PLOTLY in data:
            kept.append(_picture(_opened(photograph(number))))
        elif video := VIDEO.search(data.get("text/html", "")):
            kept += _still(_late_frame(base64.b64decode(video[1])), "video")
        elif "image/png" in data:
            kept.append(_picture(_opened(base64.b64decode(data["image/png"]))))
        else:
            kind = next(x for x in ("text/markdown", "text/html", "text/plain") if x in data)
            kept.append(new_output("display_data", {kind: data[kind]}))
    return kept


def is_clutter(output: NotebookNode) -> bool:
    """Whether it is a log, an error, a style for JupyterLab or a progress bar."""
    data = output.get("data", {})
    if WIDGET in data:  # tqdm's has the bar for its text, where another has its `repr`
        return not WIDGET_REPR.match(data.get("text/plain", ""))
    logged = output.get("name") == "stderr" or output.output_type == "error"
    return logged or data.get("text/html", "").startswith("<style>")


def printed(output: NotebookNode) -> NotebookNode:
    """What a cell printed, without the name of this machine's folder."""
    text = output.text.replace(str(home().absolute()), "$MIRALIB_HOME")
    return new_output("stream", name="stdout", text=text)


def widget_stills(cell: NotebookNode) -> list[NotebookNode]:
    """Those among a cell's stored outputs, in order."""
    return [x for x in cell.outputs if x.get("metadata", {}).get("still") == "widget"]


def _still(image: Image.Image, of: str) -> list[NotebookNode]:
    return [_picture(image, still=of), new_output("display_data", {"text/markdown": NOTES[of]})]


def _opened(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png)).convert("RGB")


def _late_frame(mp4: bytes) -> Image.Image:
    """Rollouts that are compared begin alike, so a first frame would show no difference."""
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "video.mp4").write_bytes(mp4)
        frames = read_video(path)
    return Image.fromarray(frames[2 * (len(frames) - 1) // 3])


def _picture(image: Image.Image, **metadata: str) -> NotebookNode:
    """With narrow margins. A picture that is mostly white is a chart."""
    ink = np.asarray(image).min(-1) < 250
    image = ImageOps.expand(image.crop(Image.fromarray(ink).getbbox()), MARGIN, "white")
    file = io.BytesIO()
    if ink.mean() < 0.25:
        kind = "png"
        image.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(file, kind, optimize=True)
    else:
        kind = "jpeg"
        image.thumbnail(LARGEST_STILL if metadata else LARGEST, Image.Resampling.LANCZOS)
        image.save(file, kind, quality=QUALITY, optimize=True, progressive=True)
    data = {f"image/{kind}": base64.b64encode(file.getvalue()).decode()}
    return new_output("display_data", data, metadata=metadata)
