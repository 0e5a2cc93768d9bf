"""Tensors that are slow to make, kept under `home()` by the code and the inputs that make them.

Any of these folders can be deleted. An entry that is missing or damaged is made again.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor
from tqdm.auto import tqdm

from miralib import ranks
from miralib.data.workers import run_each
from miralib.errors import MiraError
from miralib.files import atomic, home
from miralib.fingerprint import fingerprint
from miralib.store import is_intact, read_tensors, write_tensors

Tensors = Mapping[str, Tensor]


def cache_folder(kind: str, *makers: object) -> Path:
    """A folder for what `makers` make. Any change to their code or their state gives another."""
    return home() / kind / fingerprint(*makers)


def owned_folder(folder: Path, *makers: object) -> Path:
    """`folder`, for the first `makers` that ask for it. Any others get one beside it.

    It is for what users refer to by its path, such as a generated dataset.
    """
    code, owner = fingerprint(*makers), folder.with_name(f".{folder.name}.code")
    if not owner.exists():
        with atomic(owner) as partial:
            partial.write_text(code)
    return folder if owner.read_text() == code else folder.with_name(f"{folder.name}-{code}")


def fill(
    kind: str, paths: Sequence[Path], make: Callable[[list[Path]], Generator[Tensors, None, None]]
) -> None:
    """Write what `make` yields for those of `paths` that are not whole. It may stop early.

    A second process that wants the same paths waits, and then finds them made.
    """
    if all(map(is_intact, paths)):
        return
    try:
        with FileLock(paths[0].with_suffix(".lock")):
            missing = [path for path in paths if not is_intact(path)]
            for path in missing:
                path.unlink(missing_ok=True)  # so that none is taken for made, if `make` stops
            quiet = len(missing) < 2 or ranks.rank() > 0
            with closing(make(missing)) as made:
                for path, tensors in zip(tqdm(missing, kind, disable=quiet), made, strict=False):
                    write_tensors(path, tensors)
    except OSError as error:
        raise MiraError(
            f"Cannot cache the {kind}: {error}. Set MIRALIB_HOME to another folder."
        ) from error


def cached(
    kind: str, make: Callable[[int], Tensors], seeds: Iterable[int], workers: int = 1
) -> list[Path]:
    """A file of `make(seed)` for each seed. Bind all else that it depends on into `make`."""
    folder = cache_folder(kind, make)
    paths = [folder / f"{seed}.safetensors" for seed in seeds]
    fill(kind, paths, lambda missing: run_each(make, [int(x.stem) for x in missing], workers))
    return paths


def concatenated(files: Iterable[Path]) -> dict[str, Tensor]:
    """Their tensors, end to end."""
    parts = [read_tensors(path)[0] for path in files]
    return {name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}
