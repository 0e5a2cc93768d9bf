"""A committed notebook's outputs are text and small pictures, and the site borrows its stills."""

import base64
import io

import numpy as np
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output
from outputs import run_in_lab
from PIL import Image

from miralib.book.static import NEEDS_KERNEL, static
from miralib.book.stored import NOTES, PLOTLY, WIDGET
from miralib.files import home

CELLS = [
    """
import numpy as np, plotly.graph_objects as go
from tqdm.auto import tqdm
from miralib.book.media import slider, video

for _ in tqdm(range(2), "Training (codec)"):
    pass
print("plain")
slider("shade", {"red": np.full((20, 30, 3), (200, 0, 0), np.uint8)})
""",
    "video(np.arange(0, 240, 40, np.uint8)[:, None, None, None] + np.zeros((16, 16, 3), np.uint8),"
    " 'Brighter.')",
    "go.Figure(go.Bar(y=[1], marker_color='rgb(0, 0, 200)')).show('plotly_mimetype')\n6 * 7",
]


def picture(output):
    (data,) = output.data.values()
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")).astype(int)


def share_of(colour, output):
    return (abs(picture(output) - colour).max(-1) < 25).mean()


@pytest.mark.browser
def test_a_widget_a_video_and_a_plot_become_stills_in_their_places():
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    chapter = new_notebook(cells=[*map(new_code_cell, CELLS)], metadata={"kernelspec": kernel})
    executed, stored = run_in_lab(chapter)
    (text, widget, note), (frame, _, caption), (plot, value) = (x.outputs for x in stored.cells)
    assert text.text == "plain\n" and note.data == {"text/markdown": NOTES["widget"]}
    assert share_of((200, 0, 0), widget) > 0.1 and share_of((0, 0, 200), plot) > 0.1
    assert share_of((120, 120, 120), frame) > 0.5
    assert (caption.data, value.data) == ({"text/markdown": "*Brighter.*"}, {"text/plain": "42"})
    assert not any(cell.execution_count for cell in stored.cells)
    code, prose, *_ = static(executed, stored).cells
    assert code.outputs == [text, widget] and prose.source == NEEDS_KERNEL


def test_on_the_site_written_markdown_and_widgets_become_prose_in_their_places():
    datas = [{kind: "**a**"} for kind in ("image/png", "text/markdown", "text/html")]
    datas.insert(2, {WIDGET: {}, "text/plain": "VBox()"})
    outputs = [new_output("display_data", data) for data in datas]
    chapter = new_notebook(cells=[new_code_cell("show()", outputs=outputs)])
    code, prose, rest = static(chapter, new_notebook()).cells
    assert (code.source, code.outputs, rest.outputs) == ("show()", outputs[:1], outputs[3:])
    assert prose.source == f"**a**\n\n{NEEDS_KERNEL}" and rest.metadata.tags == ["remove-input"]
    assert len(chapter.cells[0].outputs) == 4


def test_the_site_drops_logs_and_snapshots_names_solutions_and_keeps_an_estimate_whole():
    outputs = [
        new_output("stream", name="stderr", text="LOAD REPORT"),
        new_output("display_data", {"text/html": "<style></style>"}),
        new_output("display_data", {PLOTLY: {"data": []}, "image/png": "snapshot"}),
        new_output("display_data", {"text/markdown": "0.5 ± 0.1, or a ± b"}),
    ]
    folded = new_code_cell("# Solution to exercise 1\nx = 1", metadata={"tags": ["hide-input"]})
    chapter = new_notebook(cells=[new_code_cell("show()", outputs=outputs), folded])
    code, prose, solution = static(chapter, new_notebook()).cells
    assert [output.data for output in code.outputs] == [{PLOTLY: {"data": []}}]
    assert prose.source == "0.5\N{NBSP}±\N{NBSP}0.1, or a ± b"
    assert solution.source.startswith(":::{dropdown} Solution") and folded.source in solution.source


def test_the_site_does_not_name_the_folder_in_which_it_was_built():
    printed = new_output("stream", name="stdout", text=f"Into {home().absolute()}/runs\n")
    chapter = new_notebook(cells=[new_code_cell("train()", outputs=[printed])])
    assert static(chapter, new_notebook()).cells[0].outputs[0].text == "Into $MIRALIB_HOME/runs\n"
