"""An executed chapter, rewritten for a site that has no kernel."""

from copy import deepcopy
from itertools import groupby

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from miralib.book.stored import WIDGET, is_progress, widget_stills

NEEDS_KERNEL = "*Here the chapter has a widget, which needs Jupyter. `make lab` opens it.*"


def static(notebook: NotebookNode, stored: NotebookNode) -> NotebookNode:
    """A copy in which Markdown that a cell wrote is a cell of its own, and a widget is a still.

    MyST shows such an output as its raw text, and a widget as its `repr`. The stills are those of
    the committed notebook, `stored`.
    """
    page = deepcopy(notebook)
    stills = {cell.source: widget_stills(cell) for cell in stored.cells if cell.cell_type == "code"}
    page.cells = [part for cell in page.cells for part in _parts(cell, stills.get(cell.source, []))]
    return page


def _parts(cell: NotebookNode, stills: list[NotebookNode]) -> list[NotebookNode]:
    if "injected-parameters" in cell.metadata.get("tags", ()):  # papermill's
        return []
    if cell.cell_type != "code":
        return [cell]
    parts, outputs, cell.outputs = [cell], _without_widgets(cell.outputs, stills), []
    for prose, run in groupby(outputs, lambda output: bool(_markdown(output))):
        if prose:
            parts.append(new_markdown_cell("\n\n".join(map(_markdown, run))))
        elif len(parts) == 1:
            cell.outputs = list(run)
        else:
            parts.append(new_code_cell(outputs=list(run), metadata={"tags": ["remove-input"]}))
    return parts


def _without_widgets(outputs: list[NotebookNode], stills: list[NotebookNode]) -> list[NotebookNode]:
    kept, note = [], new_output("display_data", {"text/markdown": NEEDS_KERNEL})
    for output in outputs:
        if WIDGET not in output.get("data", {}):
            kept.append(output)
        elif not is_progress(output):
            kept, stills = [*kept, *stills[:1], note], stills[1:]
    return kept


def _markdown(output: NotebookNode) -> str:
    return output.get("data", {}).get("text/markdown", "")
