"""What a reader's block, loss term or sampler is called in files, histories and messages."""

from functools import partial


def name_of(code: object) -> str:
    """The name of a function or a class, or of the class of any other object."""
    if isinstance(code, partial):
        return name_of(code.func)
    return getattr(code, "__name__", type(code).__name__)
