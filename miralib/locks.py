"""Keep processes that share a folder from doing the same work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


class Busy(Exception):
    """Another run holds the lock, and this one was told not to wait."""


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however that happens."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise Busy from None
        print(f"Waiting for another run, which holds {path}", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
