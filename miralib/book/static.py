"""An executed chapter, rewritten for a site that has no kernel."""

import re
from copy import deepcopy
from itertools import filterfalse, groupby

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from miralib.book.stored import PLOTLY, WIDGET, is_clutter, printed, widget_stills
from miralib.classroom import SOLUTION

NEEDS_KERNEL = "*Here the chapter has a widget, which needs Jupyter. `make lab` opens it.*"
FOLDED = ":::{dropdown} Solution\n```python\n%s\n```\n:::"  # the theme would call it "Source"
ESTIMATE = re.compile(r"(?<=[\d%]) ± (?=\d)")  # a narrow column would break it over three lines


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
    tags = cell.metadata.get("tags", ())
    if "injected-parameters" in tags:  # papermill's
        return []
    if cell.cell_type != "code":
        return [cell]
    if "hide-input" in tags and cell.source.startswith(SOLUTION) and not cell.outputs:
        return [new_markdown_cell(FOLDED % cell.source)]
    parts, outputs, cell.outputs = [cell], _shown(cell.outputs, stills), []
    for prose, run in groupby(outputs, lambda output: bool(_markdown(output))):
        if prose:
            text = "\n\n".join(map(_markdown, run))
            parts.append(new_markdown_cell(ESTIMATE.sub("\N{NBSP}±\N{NBSP}", text)))
        elif len(parts) == 1:
            cell.outputs = list(run)
        else:
            parts.append(new_code_cell(outputs=list(run), metadata={"tags": ["remove-input"]}))
    return parts


def _shown(outputs: list[NotebookNode], stills: list[NotebookNode]) -> list[NotebookNode]:
    kept, note = [], new_output("display_data", {"text/markdown": NEEDS_KERNEL})
    for output in filterfalse(is_clutter, outputs):
        data = output.get("data", {})
        if output.output_type == "stream":
            kept.append(printed(output))
        elif PLOTLY in data:  # the theme would show JupyterLab's snapshot in place of the figure
            kept.append(new_output("display_data", {PLOTLY: data[PLOTLY]}))
        elif WIDGET not in data:
            kept.append(output)
        else:
            kept, stills = [*kept, *stills[:1], note], stills[1:]
    return kept


def _markdown(output: NotebookNode) -> str:
    return output.get("data", {}).get("text/markdown", "")
