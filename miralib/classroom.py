"""What a teacher prepares: a copy of the book without its solutions, and all of its downloads."""

from pathlib import Path

from miralib import reader_copy
from miralib.assignments.blanks import blank_files
from miralib.book.downloads import MEGABYTES
from miralib.errors import MiraError
from miralib.files import atomic

SOLUTION = "# Solution to exercise"  # how such a cell begins
# What the chapters load as they stand, and what reruns and the slow judges add.
CHAPTERS = tuple(MEGABYTES)
RERUNS = (
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "facebook/vjepa2-vitl-fpc64-256",
)


def handout(folder: str | Path) -> list[Path]:
    """Write the chapters and the assignments with no solutions, and the manual. Nothing is lost.

    The same call finishes a handout that was interrupted.
    """
    folder = Path(folder).expanduser()
    chapters = {
        folder / name: _without_solutions(content)
        for name, content in reader_copy.chapters().items()
        if name.suffix == ".ipynb"
    }
    files = chapters | {folder / name: content for name, content in reader_copy.manual().items()}
    files |= {folder / "assignments" / name: content for name, content in blank_files().items()}
    for path, content in files.items():
        paired = path in chapters and path.with_suffix(".py").exists()
        if paired or (path.exists() and path.read_bytes() != content):
            raise MiraError(f"{path.with_suffix('')} exists already. Choose a new folder.")
    for path, content in files.items():
        with atomic(path) as partial:
            partial.write_bytes(content)
    return list(chapters)


def _without_solutions(content: bytes) -> bytes:
    import nbformat

    notebook = nbformat.reads(content.decode(), as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith(SOLUTION)]
    for cell in notebook.cells:
        cell.update({"outputs": [], "execution_count": None} if cell.cell_type == "code" else {})
    return f"{nbformat.writes(notebook)}\n".encode()


def fetch(reruns: bool = False) -> Path:
    """Download the pretrained networks, and return the folder that they are kept in."""
    from huggingface_hub import constants

    from miralib import hub

    for name in CHAPTERS + RERUNS * reruns:
        hub.download(Path(name), ["*.json", "*.txt", "model.safetensors"], "model")
    return Path(constants.HF_HUB_CACHE)
