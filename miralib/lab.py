"""`miralib lab`: give the reader a copy of the chapters, and open the first in JupyterLab."""

import os
from pathlib import Path

from miralib import reader_copy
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
    # In a checkout the chapters open where they are, and their links lead to the folder above.
    in_place = folder == bundled("notebooks").resolve()
    root = folder.parent if in_place else folder
    first = (folder / FIRST_CHAPTER).relative_to(root)
    try:
        kept = [] if in_place else _copy_book(folder)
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
            f"--ServerApp.root_dir={root}",
            "--ServerApp.allow_root=True",  # the only user in many containers
            f"--LabApp.default_url=/lab/tree/{first.as_posix()}",
            f"--LabApp.open_browser={browser}",
            f"--ServerApp.open_browser={browser}",
        ]
    )


def _copy_book(folder: Path) -> list[str]:
    """Copy the files that `folder` lacks, and return the names of those that differ there."""
    files = reader_copy.chapters() | reader_copy.manual()
    if Path(FIRST_CHAPTER) not in files:
        raise MiraError(f"{bundled('notebooks')} has no {FIRST_CHAPTER}. Install miralib again.")
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in files if not os.path.lexists(folder / name)]
    kept = [
        name
        for name in files
        if name not in missing and (folder / name).read_bytes() != files[name]
    ]
    for name in missing:
        # Jupytext reads a pair's cells from the script, so a fresh one would hide the reader's.
        if name.suffix == ".py" and name.with_suffix(".ipynb") in kept:
            continue
        with atomic(folder / name) as partial:
            partial.write_bytes(files[name])
    for name in missing:
        # Jupytext refuses a notebook that is newer than its script and has other cells.
        script = folder / name.with_suffix(".py")
        if name.suffix == ".ipynb" and script.exists():
            os.utime(folder / name, (script.stat().st_mtime,) * 2)
    return [name.as_posix() for name in kept]
