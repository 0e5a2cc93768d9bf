"""Check one student's folder. `marking` runs this file as a process of its own.

    python -m miralib.assignments.submission FOLDER RESULTS

Each verdict is added to RESULTS as a line of JSON, so that those before a hang still count.
"""

import ast
import json
import sys
from pathlib import Path
from types import ModuleType

import jupytext

from miralib.assignments.checking import STEPS, verdict

# Calls, loops and the cells that train are left out.
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


def _cells(folder: Path, name: str) -> list[str]:
    """Jupytext takes a pair's cells from the script, and so does this."""
    for path in (folder / f"{name}.py", folder / f"{name}.ipynb"):
        if path.is_file():
            kind = "ipynb" if path.suffix == ".ipynb" else "py:percent"
            notebook = jupytext.reads(path.read_text(encoding="utf-8-sig"), kind)
            return [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    raise FileNotFoundError(f"There is no {name}.py or {name}.ipynb.")


def _load(folder: Path, name: str) -> tuple[ModuleType, list[str]]:
    """The assignment's definitions, and its errors. As in a notebook, an error spoils no more."""
    from IPython.core.inputtransformer2 import TransformerManager

    module = sys.modules[name] = ModuleType(name)
    try:
        cells = _cells(folder, name)
    except (OSError, ValueError) as error:
        return module, [str(error)]
    errors = []
    for cell in cells:
        try:
            for statement in ast.parse(TransformerManager().transform_cell(cell)).body:
                if isinstance(statement, DEFINITIONS):
                    try:
                        exec(compile(ast.Module([statement], []), name, "exec"), vars(module))
                    except Exception as error:  # whatever the student's code raises
                        errors.append(f"{type(error).__name__}: {error}")
        except SyntaxError as error:
            errors.append(f"SyntaxError: {error}")
    return module, errors


def main(folder: Path, results: Path) -> None:
    with results.open("a", encoding="utf-8") as lines:
        for assignment, steps in STEPS.items():
            module, errors = _load(folder, assignment)
            for step in steps:
                said = " ".join(["Missing.", *errors[:1]])
                if hasattr(module, step):
                    said = verdict(step, getattr(module, step))
                print(json.dumps([step, said]), file=lines, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
