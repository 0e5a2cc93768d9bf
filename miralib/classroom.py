"""What a teacher prepares: a copy of the book without its solutions, and all of its downloads."""

from pathlib import Path

from miralib.errors import MiraError
from miralib.files import atomic, bundled

SOLUTION = "# Solution to exercise"  # how such a cell begins
# What the chapters load as they stand, and what reruns and the slow judges add.
CHAPTERS = (
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "microsoft/resnet-50",
    "sentence-transformers/all-MiniLM-L6-v2",
)
RERUNS = (
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "facebook/vjepa2-vitl-fpc64-256",
)


def handout(folder: str | Path) -> list[Path]:
    """Write each chapter as a notebook with no solutions in it. No other file is overwritten.

    The same call finishes a handout that was interrupted.
    """
    sources = sorted(bundled("notebooks").glob("[0-9][0-9]_*.ipynb"))
    chapters = {Path(folder).expanduser() / path.name: _without_solutions(path) for path in sources}
    for path, content in chapters.items():
        if path.with_suffix(".py").exists() or (path.exists() and path.read_bytes() != content):
            raise MiraError(f"{path.with_suffix('')} exists already. Choose a new folder.")
    for path, content in chapters.items():
        with atomic(path) as partial:
            partial.write_bytes(content)
    return list(chapters)


def _without_solutions(path: Path) -> bytes:
    import nbformat

    notebook = nbformat.read(path, as_version=4)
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
