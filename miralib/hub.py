"""Models and datasets by their Hugging Face names, such as `owner/name`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from miralib.errors import MiraError


def is_name(path: Path) -> bool:
    """A folder here comes first, so `runs/typo` is never asked for if there is a folder `runs`."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*){1,2}", path.as_posix(), re.ASCII)
    return bool(shaped) and not Path(path.parts[0]).exists()


def download(name: Path, files: list[str], kind: str) -> Path:
    """The folder that has those `files` of a "model" or "dataset". They may be patterns.

    A third part of the `name` is a folder in the repository.
    """
    from huggingface_hub import snapshot_download

    repository, inside = "/".join(name.parts[:2]), Path(*name.parts[2:])
    absent = f"There is no folder {name}, and Hugging Face gave no {kind} {repository}"
    wanted = [(inside / file).as_posix() for file in files]
    with _blame(repository, absent):
        return Path(snapshot_download(repository, repo_type=kind, allow_patterns=wanted)) / inside


def pretrained(source: str, kind: str = "AutoModel") -> Any:
    """That class of `transformers`, in float32, from a name or a folder."""
    import transformers  # slow to import, and playing does not need it

    # Reading the weights takes an instant, but leaves a bar behind. A download keeps its own.
    hook = transformers.logging.set_tqdm_hook
    before = hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        loader = getattr(transformers, kind)
        return loader.from_pretrained(source, use_safetensors=True, dtype="float32")
    finally:
        hook(before)


def upload(folder: Path, name: str, private: bool) -> None:
    from huggingface_hub import HfApi

    with _blame(name, f"Cannot push to {name}"):
        api = HfApi()
        api.create_repo(name, private=private, exist_ok=True)
        api.upload_folder(repo_id=name, folder_path=folder)


@contextmanager
def _blame(repository: str, words: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise MiraError(
            f"{repository} is gated, and you have no access to it. Accept its terms on its page "
            "at Hugging Face, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # its faults share no class: some are those of its HTTP library
        raise MiraError(f"{words}: {error}") from error
