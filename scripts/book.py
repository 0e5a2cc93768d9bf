"""Keep the chapters' notebooks in step with their scripts, run them, and build the site."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import jupytext
import nbformat
import papermill
import tyro
from jupytext.config import load_jupytext_configuration_file
from nbformat import NotebookNode

import miralib
from miralib.book.static import static
from miralib.book.stored import MOST_BYTES
from miralib.errors import MiraError
from miralib.files import atomic

ROOT = Path(__file__).resolve().parents[1]
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
LINKABLE = ("docs", "notebooks", "miralib", "scripts", "tests", "data_samples")
SMOKE_CELL_SECONDS = 600  # a smoke cell that takes this long hangs

Scale = Literal["smoke", "cpu", "gpu", "paper"]
# On the site, the table's model plays below the README's first paragraph.
PLAYER_FOLDER = "live_model"  # no page's address has an underscore. Chapter 1's is "play".
PLAYER = """:::{iframe} %s/%s/index.html
:width: 100%%
:class: mira-embedded
:title: Air hockey, drawn by a world model in your browser
:::"""


def sync(chapters: tuple[str, ...] = (), /) -> None:
    """Write each script's notebook, and lay the script out as Jupytext would.

    A cell keeps its stored outputs unless it has changed, or has been run in the notebook since.

    Args:
        chapters: Names such as 03_codec. The default is every chapter.
    """
    for script in scripts(chapters):
        path, notebook = script.with_suffix(".ipynb"), notebook_of(script)
        old = nbformat.read(path, as_version=4) if path.exists() else None
        newer = old is not None and path.stat().st_mtime > script.stat().st_mtime
        if old is not None and newer and _cells(old) != _cells(notebook):
            raise MiraError(
                f"{path.name} was edited after {script.name}. Keep its cells with "
                f"`jupytext --sync notebooks/{path.name}`, or delete it."
            )
        if script.read_text(encoding="utf-8") != (text := _text(notebook)):
            with atomic(script) as partial:
                partial.write_text(text, encoding="utf-8")
            print(f"Laid out {script.name}")
        if old is not None:
            _keep_stored_outputs(old, notebook)
        if old != notebook:
            with atomic(path) as partial:
                nbformat.write(notebook, partial)
            print(f"Wrote {path.name}")
        os.utime(path, ns=(script.stat().st_mtime_ns,) * 2)  # Jupytext suspects a newer notebook


def check() -> None:
    """Fail unless each chapter is a matching pair with stored outputs, and takes parameters."""
    found = scripts()
    faults = [
        f"{path.name} has no script"
        for path in sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.ipynb"))
        if path.with_suffix(".py") not in found
    ]
    for script in found:
        path, expected = script.with_suffix(".ipynb"), notebook_of(script)
        code = [cell for cell in expected.cells if cell.cell_type == "code"]
        tagged = [i for i, cell in enumerate(code) if "parameters" in cell.metadata.get("tags", ())]
        if len(tagged) != 1 or not any("begin(" in c.source for c in code[tagged[0] + 1 :][:1]):
            faults.append(f"{script.name} needs one `parameters` cell, then one that calls begin()")
        if not path.exists():
            faults.append(f"{path.name} is missing: run `make sync`")
            continue
        notebook = nbformat.read(path, as_version=4)
        # JupyterLab makes this very comparison when a clone leaves the notebook the newer file.
        if _text(notebook) != script.read_text(encoding="utf-8"):
            faults.append(f"{path.name} differs from {script.name}: run `make sync`")
        if any(cell.get("execution_count") for cell in notebook.cells):
            faults.append(f"{path.name} has the outputs of your run: restore it with git")
        if notebook.metadata.get("kernelspec", {}).get("name") != KERNEL["name"]:
            faults.append(f"{path.name} does not name the python3 kernel: run `make sync`")
    if sum(path.stat().st_size for path in (ROOT / "notebooks").glob("*.ipynb")) > MOST_BYTES:
        faults.append(f"The notebooks take more than {MOST_BYTES // 10**6} MB")
    if faults:
        raise MiraError("\n".join(faults))
    print(f"{len(found)} chapters are in sync.")


def run(
    chapters: tuple[str, ...] = (),
    /,
    scale: Scale = "cpu",
    device: str = "auto",
    rerun: bool = False,
) -> None:
    """Run chapters with papermill, and keep the executed notebooks in _build/chapters.

    Args:
        chapters: Names such as 03_codec. The default is every chapter.
        scale: The size of the data, the models and the budgets.
        device: auto, cpu, cuda or mps.
        rerun: Train the experiments afresh, in the chapters that have that parameter.
    """
    failed = []
    for script in scripts(chapters):
        executed, start = executed_path(script), time.monotonic()
        executed.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook_of(script), executed)
        print(f"Running {script.stem}", flush=True)
        again = {"rerun": True} if rerun and "rerun" in papermill.inspect_notebook(executed) else {}
        try:
            papermill.execute_notebook(
                executed,
                executed,
                parameters={"scale": scale, "device": device} | again,
                cwd=script.parent,
                progress_bar=sys.stderr.isatty(),
                execution_timeout=SMOKE_CELL_SECONDS if scale == "smoke" else None,
            )
        except papermill.PapermillExecutionError as error:
            print(error, file=sys.stderr)
            failed.append(script.stem)
        else:
            if not finished(nbformat.read(executed, 4)):  # papermill swallows Ctrl+C
                raise MiraError(f"{script.stem} was interrupted.")
            _check_blanks(executed)
            print(f"Ran {script.stem} in {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        raise MiraError(f"Failed: {', '.join(failed)}. The notebooks are in _build/chapters.")


def site(theme: str = "book") -> None:
    """Build the site from the executed chapters, the README and docs/. A warning fails it.

    Args:
        theme: book downloads MyST's theme and writes HTML. stub checks the pages with no network.
            Anything else is the folder of a theme that is on this machine.
    """
    stage, template = ROOT / "_build" / "book", _template(theme)
    _stage(stage)
    if template:
        config = stage / "myst.yml"
        text = config.read_text(encoding="utf-8")
        text = text.replace("template: book-theme", f"template: {json.dumps(str(template))}")
        config.write_text(text, encoding="utf-8")
    target = "--site" if theme == "stub" else "--html"
    command = [sys.executable, "-m", "mystmd_py.main", "build", target, "--strict"]
    warnings = []
    with subprocess.Popen(
        command,
        cwd=stage,
        env={**os.environ, "HOST": "127.0.0.1"},  # the HTML is read from a short-lived server
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as myst:
        for line in myst.stdout or ():
            print(line, end="", flush=True)
            if re.search("[⚠⛔]", line):  # MyST exits 0 after most of these, even with --strict
                warnings.append(line.strip())
    if warnings:
        raise MiraError("MyST warned:\n" + "\n".join(warnings))
    if myst.returncode:
        raise MiraError(
            "MyST failed. It needs Node.js 20 or later, and the network to fetch its theme. "
            "`scripts/book.py site` tries again without running the chapters; "
            "add `--theme stub` to check the pages offline."
        )
    if theme == "stub":
        return print("The pages are sound.")
    from miralib.play.web.export import export  # slow, and no other command needs it

    export(miralib.load(game="table", device="cpu"), stage / "_build" / "html" / PLAYER_FOLDER)
    print(f"The site is in {stage}/_build/html")


def build(
    scale: Scale = "cpu", device: str = "auto", theme: str = "book", rerun: bool = False
) -> None:
    """Run every chapter, then build the site."""
    run(scale=scale, device=device, rerun=rerun)
    site(theme)


def _check_blanks(executed: Path) -> None:
    """A solution that is wrong has stopped its chapter. A blank must be seen not to pass."""
    for cell in nbformat.read(executed, as_version=4).cells:
        if cell.cell_type == "code" and ".check\n" in cell.source:
            if not any("Not answered yet" in str(output) for output in cell.outputs):
                raise MiraError(f"An exercise in {executed.stem} is not blank:\n{cell.source}")


def scripts(chapters: tuple[str, ...] = ()) -> list[Path]:
    found = {path.stem: path for path in sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.py"))}
    if not found:
        raise MiraError("There is no chapter in notebooks/.")
    if unknown := [name for name in chapters if name not in found]:
        raise MiraError(f"No chapter {unknown[0]!r}. Choose from: {', '.join(found)}.")
    return [found[name] for name in chapters or found]


def notebook_of(script: Path) -> NotebookNode:
    """The notebook of a script. The same script always gives the same bytes."""
    notebook = jupytext.reads(script.read_text(encoding="utf-8-sig"), "py:percent")
    notebook.metadata = nbformat.from_dict({"kernelspec": KERNEL})
    for number, cell in enumerate(notebook.cells):
        cell.id = f"{script.stem}-{number}"  # MyST wants ids that no other page has
        cell.metadata.pop("lines_to_next_cell", None)
    return nbformat.reads(nbformat.writes(notebook), as_version=4)  # sorts the metadata


def _text(notebook: NotebookNode) -> str:
    """The script of a notebook, as JupyterLab saves it."""
    config = load_jupytext_configuration_file(str(ROOT / "notebooks" / "jupytext.toml"))
    return jupytext.writes(notebook, "py:percent", config=config)


def _cells(notebook: NotebookNode) -> list[tuple[str, str, list[str]]]:
    return [(c.cell_type, c.source, c.metadata.get("tags", [])) for c in notebook.cells]


def executed_path(script: Path) -> Path:
    return ROOT / "_build" / "chapters" / f"{script.stem}.ipynb"


def finished(notebook: NotebookNode) -> bool:
    """Whether every cell has run, with no error."""
    return all(
        cell.execution_count
        and cell.metadata.get("papermill", {}).get("status", "completed") == "completed"
        and all(output.output_type != "error" for output in cell.outputs)
        for cell in notebook.cells
        if cell.cell_type == "code"
    )


def _keep_stored_outputs(old: NotebookNode, new: NotebookNode) -> None:
    """Stored outputs have no execution count, and those of a run in JupyterLab have one."""
    stored = [cell for cell in old.cells if cell.cell_type == "code" and not cell.execution_count]
    for cell in (cell for cell in new.cells if cell.cell_type == "code"):
        if same := next((each for each in stored if each.source == cell.source), None):
            cell.outputs = same.outputs
            stored.remove(same)


def _template(theme: str) -> Path | None:
    """The folder of a theme, or None for the one that MyST downloads."""
    if theme == "book":
        return None
    folder = ROOT / "scripts" / "stub_theme" if theme == "stub" else Path(theme).resolve()
    if not (folder / "template.yml").is_file():
        raise MiraError(f"The theme is book, stub or a folder with a template.yml, not {theme}.")
    return folder


def _stage(stage: Path) -> None:
    """Copy what a page may link to, with the executed chapters in place of the empty ones."""
    for script in scripts():
        path = executed_path(script)
        if not (path.exists() and finished(nbformat.read(path, 4))):
            raise MiraError(f"{script.stem} has not run to its end: run `make book`.")
        if not script.with_suffix(".ipynb").exists():
            raise MiraError(f"{script.stem} has no notebook: run `make sync`.")
    stage.mkdir(parents=True, exist_ok=True)
    for path in [*stage.iterdir(), *stage.glob("_build/*")]:
        if path.is_file():
            path.unlink()
        elif path.name not in ("_build", "templates"):  # the theme is downloaded once
            shutil.rmtree(path)
    for path in ROOT.iterdir():
        if path.name in LINKABLE:
            litter = shutil.ignore_patterns(".*", "__pycache__")
            shutil.copytree(path, stage / path.name, ignore=litter)
        elif path.is_file() and not path.name.startswith("."):
            shutil.copy(path, stage)
    for script in scripts():
        stored = nbformat.read(script.with_suffix(".ipynb"), 4)
        page = static(nbformat.read(executed_path(script), 4), stored)
        nbformat.write(page, stage / "notebooks" / executed_path(script).name)
    front = stage / "README.md"
    paragraphs = front.read_text(encoding="utf-8").split("\n\n")
    paragraphs.insert(2, PLAYER % (os.environ.get("BASE_URL", "").rstrip("/"), PLAYER_FOLDER))
    front.write_text("\n\n".join(paragraphs), encoding="utf-8")


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict(
            {command.__name__: command for command in (sync, check, run, site, build)}
        )
    except MiraError as error:
        sys.exit(str(error))
