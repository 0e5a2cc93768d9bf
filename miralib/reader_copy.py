"""The files of a reader's copy of the book: the chapters, with the manual in a folder among them.

In the checkout `docs` is beside `notebooks`. JupyterLab follows no link out of the folder that it
serves, so in a copy it moves inside, and the links between the two are rewritten.
"""

from pathlib import Path

from miralib.files import bundled


def chapters() -> dict[Path, bytes]:
    """Each file of `notebooks`, by its place in the copy."""
    source = bundled("notebooks")
    names = sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
    found = {
        name: (source / name).read_bytes()
        for name in names
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }
    return {
        name: content.replace(b"](../docs/", b"](docs/")
        if name.suffix in (".py", ".ipynb")
        else content
        for name, content in found.items()
    }


def manual() -> dict[Path, bytes]:
    """Each page of `docs`, by its place in the copy."""
    return {
        Path("docs", page.name): page.read_bytes().replace(b"](../notebooks/", b"](../")
        for page in sorted(bundled("docs").glob("*.md"))
    }
