"""A shard is a plain tar. Knowing where each member lies makes any of them one seek away."""

import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from zipfile import BadZipFile

from miralib.errors import MiraError
from miralib.files import atomic

DAMAGE = (ValueError, LookupError, TypeError, EOFError, BadZipFile, zlib.error)


def write_shard(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    """Write the members as they come. The shard appears whole or not at all."""
    with atomic(path) as partial, tarfile.open(partial, "w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, BytesIO(data))


def status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise MiraError(f"the shard {path} is in the index but not on disk") from None
    except OSError as error:
        raise MiraError(f"the shard {path} cannot be opened: {error.strerror}") from error


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Turn a decoder's complaint into an error that names the data."""
    try:
        yield
    except MiraError as error:
        raise MiraError(f"{what}: {error}") from error
    except DAMAGE as error:
        raise MiraError(f"{what} is damaged: {error}") from error


class Shard:
    """Holds no open file, so threads and forked processes can share it."""

    def __init__(self, path: Path) -> None:
        self.path, stat = path, status(path)
        try:
            self.members = _members(path, stat.st_size, stat.st_mtime_ns)
        except (OSError, tarfile.TarError) as error:
            raise MiraError(f"{path} is truncated or is not a plain tar: {error}") from error

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise MiraError(f"{self.path} has no {name}: it is truncated, or not this index's")
        offset, size = self.members[name]
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


@lru_cache(maxsize=512)
def _members(path: Path, size: int, modified: int) -> dict[str, tuple[int, int]]:
    """Name without folders -> (offset, length). `modified` makes a replaced file a new key."""
    with tarfile.open(path, "r:") as tar:
        members = {m.name.rpartition("/")[2]: (m.offset_data, m.size) for m in tar if m.isfile()}
        # tarfile takes a cut between members for the end. A whole tar ends in empty blocks.
        if size < tar.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("unexpected end of data")
    return members
