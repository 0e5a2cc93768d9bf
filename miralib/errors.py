"""The one exception for faults that the user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class MiraError(ValueError):
    """Bad input or a missing resource. The command line prints the message with no traceback."""


@contextmanager
def needs(*packages: str) -> Iterator[None]:
    """Around the import of `packages`, which are in one of the extras and so may be missing."""
    try:
        yield
    except ImportError as error:
        if not any(name in str(error).lower() for name in packages):
            raise
        names = " ".join(packages)
        raise MiraError(f"This needs a package that is missing: pip install {names}") from error
