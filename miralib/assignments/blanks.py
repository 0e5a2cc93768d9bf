"""The assignments as students get them: the solutions, with each answer cut out."""

import re
from pathlib import Path

from miralib.files import bundled

ANSWER = re.compile(r"### BEGIN SOLUTION\n.*?### END SOLUTION", re.DOTALL)
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}


def blank_files() -> dict[Path, bytes]:
    """Each as a notebook, paired with the script that later ones import. Saving writes both."""
    import jupytext
    import nbformat

    files = {Path("jupytext.toml"): (bundled("notebooks") / "jupytext.toml").read_bytes()}
    for solution in sorted(bundled("solutions").glob("a[0-9]_*.py")):
        script = ANSWER.sub("raise NotImplementedError", solution.read_text(encoding="utf-8"))
        notebook = jupytext.reads(script, "py:percent")
        notebook.metadata = nbformat.from_dict({"kernelspec": KERNEL})
        for number, cell in enumerate(notebook.cells):
            cell.id = f"cell-{number}"  # so that the same call gives the same bytes
        # In this order, since Jupytext suspects a notebook that is newer than its script.
        files[Path(f"{solution.stem}.ipynb")] = f"{nbformat.writes(notebook)}\n".encode()
        files[Path(solution.name)] = script.encode()
    return files
