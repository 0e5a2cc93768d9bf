"""An executed chapter, rewritten for a site that has no kernel."""

from copy import deepcopy
from itertools import groupby

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

WIDGET = "application/vnd.jupyter.widget-view+json"
NEEDS_KERNEL = "*Here the chapter has a widget, which needs Jupyter. `make lab` opens it.*"


def static(notebook: NotebookNode) -> NotebookNode:
    """A copy in which Markdown that a cell wrote is a cell of its own.

    MyST shows such an output as its raw text, and a widget as its `repr`.
    """
    page = deepcopy(notebook)
    page.cells = [part for cell in page.cells for part in _parts(cell)]
    return page


def _parts(cell: NotebookNode) -> list[NotebookNode]:
    if "injected-parameters" in cell.metadata.get("tags", ()):  # papermill's
        return []
    if cell.cell_type != "code":
        return [cell]
    parts, outputs, cell.outputs = [cell], cell.outputs, []
    for prose, run in groupby(outputs, lambda output: bool(_markdown(output))):
        if prose:
            parts.append(new_markdown_cell("\n\n".join(map(_markdown, run))))
        elif len(parts) == 1:
            cell.outputs = list(run)
        else:
            parts.append(new_code_cell(outputs=list(run), metadata={"tags": ["remove-input"]}))
    return parts


def _markdown(output: NotebookNode) -> str:
    data = output.get("data", {})
    return NEEDS_KERNEL if WIDGET in data else data.get("text/markdown", "")
