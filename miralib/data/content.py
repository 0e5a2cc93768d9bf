"""Tell one dataset from another by what it holds, in a time that does not grow with its bytes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from miralib.data.index import Entry
from miralib.data.shard import status

READ_BYTES = 256 << 20  # of all the files together
BLOCK = 64 << 10


def files_digest(paths: Sequence[Path]) -> str:
    """A hash of every byte of the files, or if they exceed `READ_BYTES`, of blocks all over."""
    sizes = [status(path).st_size for path in paths]
    total, digest = sum(sizes), hashlib.sha256(repr(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb", buffering=0) as file:
            if total <= READ_BYTES:
                digest.update(file.read())
                continue
            share = size * READ_BYTES // total
            blocks = share // BLOCK + 1
            for block in range(blocks):
                file.seek(size * (2 * block + 1) // (2 * blocks))
                digest.update(file.read(share // blocks + 1))
    return digest.hexdigest()


def dataset_digest(folder: Path, matches: Sequence[Entry]) -> str:
    """A hash of the shards and of what the index says about them, whatever its layout as text.

    Where the shards are too large to read whole, the checksums in the index stand for the rest.
    """
    paths = list(dict.fromkeys(folder / match.shard for match in matches))
    sampled = sum(status(path).st_size for path in paths) > READ_BYTES
    digest = hashlib.sha256(files_digest(paths).encode())
    for match in matches:
        views = [
            (view.player_id, view.team, view.duration, view.recording_offset_sec or 0.0)
            + tuple((anchor.event_name, anchor.master_sec) for anchor in view.anchors or [])
            for view in match.perspectives
        ]
        about = match.match_id, match.seed, match.chunk_numbers, match.chunk_frames, views
        digest.update(repr((about, match.sha256 if sampled else None)).encode())
    return digest.hexdigest()
