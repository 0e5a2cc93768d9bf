"""Where things live on disk, and how a file is written so that it is whole or absent."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

PACKAGE = Path(__file__).parent


def home() -> Path:
    """The folder for datasets, caches and runs: `$MIRALIB_HOME`, or `~/.cache/miralib`."""
    return Path(os.environ.get("MIRALIB_HOME") or "~/.cache/miralib").expanduser()


def bundled(name: str) -> Path:
    """A top-level file or folder of the repository, which a wheel keeps inside the package."""
    in_wheel = PACKAGE / "_bundled"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parent) / name


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a full disk names no file, and other faults name the temporary one
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)
