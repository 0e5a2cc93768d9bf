"""`miralib lab`: give the reader a copy of the chapters, and open the first in JupyterLab."""

import filecmp
import os
import shutil
from pathlib import Path

from miralib.errors import MiraError
from miralib.files import atomic, bundled

FIRST_CHAPTER = "01_play.ipynb"


def lab(directory: str | Path | None = None, *, port: int = 8888, browser: bool = True) -> None:
    """Copy the book to `directory` (default `mira-book`) and serve it on loopback until Ctrl+C.

    No file is ever overwritten. If `port` is taken, JupyterLab moves to a free one near it.
    Without `browser` it only prints the address.
    """
    if not 1 <= port <= 65535:
        raise MiraError(f"The port must be from 1 to 65535, not {port}.")
    folder = Path("mira-book" if directory is None else directory).expanduser().resolve()
    try:
        kept = _copy_book(bundled("notebooks"), folder)
    except OSError as error:
        raise MiraError(f"Cannot copy the book to {folder}: {error}") from error
    print(f"The book is in {folder}", flush=True)
    if kept:
        print(f"Kept your own {', '.join(kept)}.")
        print("Delete a chapter's two files to get this version's.", flush=True)

    from jupyterlab.labapp import LabApp  # slow, and no other command needs it

    LabApp.launch_instance(
        [
            "--ServerApp.ip=127.0.0.1",
            f"--ServerApp.port={port}",
            f"--ServerApp.root_dir={folder}",
            "--ServerApp.allow_root=True",  # the only user in many containers
            f"--LabApp.default_url=/lab/tree/{FIRST_CHAPTER}",
            f"--LabApp.open_browser={browser}",
            f"--ServerApp.open_browser={browser}",
        ]
    )


def _copy_book(source: Path, folder: Path) -> list[str]:
    """Copy the files that `folder` lacks, and return the names of those that differ there."""
    if not (source / FIRST_CHAPTER).is_file():
        raise MiraError(f"{source} has no {FIRST_CHAPTER}. Install miralib again.")
    folder.mkdir(parents=True, exist_ok=True)
    names = [
        name
        for name in sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    ]
    missing = [name for name in names if not os.path.lexists(folder / name)]
    kept = [
        name
        for name in names
        if name not in missing and not filecmp.cmp(source / name, folder / name, shallow=False)
    ]
    for name in missing:
        # Jupytext reads a pair's cells from the script, so a fresh one would hide the reader's.
        if name.suffix == ".py" and name.with_suffix(".ipynb") in kept:
            continue
        with atomic(folder / name) as partial:
            shutil.copyfile(source / name, partial)
    for name in missing:
        # Jupytext refuses a notebook that is newer than its script and has other cells.
        script = folder / name.with_suffix(".py")
        if name.suffix == ".ipynb" and script.exists():
            os.utime(folder / name, (script.stat().st_mtime,) * 2)
    return [name.as_posix() for name in kept]
