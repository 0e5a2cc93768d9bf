"""JSON files, and tensors with a JSON header. Each file carries the version of its format.

A tensor is stored with a checksum, and is checked when it is read.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import json5
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from miralib.errors import MiraError
from miralib.files import atomic

FORMAT_VERSION = 1  # of every format that `miralib.formats` does not list
SUMS = "SHA256SUMS"  # as `sha256sum` writes it, for files beside it that hold no checksums


@dataclass(frozen=True)
class Format:
    """A kind of file. The first upgrade turns version 1's content into version 2's, and so on."""

    upgrades: tuple[Callable[[Any], Any], ...] = ()

    @property
    def version(self) -> int:
        return FORMAT_VERSION + len(self.upgrades)

    def upgraded(self, content: Any, version: object, path: Path) -> Any:
        """The `content` of a file of that `version`, as today's version would hold it."""
        # Some tools that save JSON again make a 1.0 or a "1" of a 1.
        number = str(version).removesuffix(".0")
        if number not in map(str, range(1, self.version + 1)):
            raise MiraError(
                f"{path} has format version {version!r}, and this miralib reads up to version "
                f"{self.version}. If a newer miralib wrote it, upgrade."
            )
        for upgrade in self.upgrades[int(number) - 1 :]:
            content = upgrade(content)
        return content


PLAIN = Format()


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of the bytes of a contiguous tensor on the CPU."""
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], header: Any = None, format: Format = PLAIN
) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: checksum(plain[name]) for name in sorted(plain)}
    about = json.dumps({"format_version": format.version, "header": header, "crc32": checksums})
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            save_file(plain, temporary, {"miralib": about})
        except SafetensorError as error:
            raise MiraError(f"Cannot write {path}: {error}") from error
        temporary.chmod(mode)


class TensorFile:
    """What `write_tensors` wrote, mapped into memory: a tensor costs nothing until it is read."""

    def __init__(self, path: Path, format: Format = PLAIN) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["miralib"])
                # Views of the file, for their shapes. Take values with `read`.
                self.unchecked = {name: file.get_tensor(name) for name in file.keys()}
            header, version = about["header"], about["format_version"]
            self.checksums: dict[str, int] | None = about.get("crc32")  # 0.1.0 wrote none
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise MiraError(f"{path} is missing, damaged or not from miralib: {error}") from error
        self.header = format.upgraded(header, version, path)
        if self.checksums is None:
            _check_listed_sum(path)

    def read(self, name: str) -> Tensor:
        """A view of the file, once its checksum has been checked."""
        tensor = self.unchecked[name]
        if self.checksums is not None and self.checksums.get(name) != checksum(tensor):
            raise MiraError(f"{self.path} is damaged: {name} does not match its checksum.")
        return tensor


def _check_listed_sum(path: Path) -> None:
    sums = path.with_name(SUMS)
    for line in sums.read_text(encoding="utf-8").splitlines() if sums.is_file() else ():
        digest, _, name = line.partition(" ")
        if name[1:] == path.name:  # the first character says whether it was read as text
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise MiraError(f"{path} is damaged: it does not match its line in {sums}.")


def read_tensors(path: Path, format: Format = PLAIN) -> tuple[dict[str, Tensor], Any]:
    """Every tensor, checked and copied out of the file, and the header."""
    file = TensorFile(path, format)
    return {name: file.read(name).clone() for name in file.unchecked}, file.header


def is_intact(path: Path) -> bool:
    """Whether a file of tensors is there and whole. A cache makes it again if not."""
    try:
        file = TensorFile(path)
        for name in file.unchecked:
            file.read(name)
    except MiraError:
        return False
    return True


def write_json(path: Path, content: Mapping[str, Any], format: Format = PLAIN) -> None:
    with atomic(path) as temporary:
        text = json.dumps({"format_version": format.version, **content}, indent=1)
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, versioned: bool = True, format: Format = PLAIN) -> dict[str, Any]:
    """A JSON object without its version. It must have one if it is `versioned`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MiraError(f"Cannot read {path}: {error}") from error
    return _current(content, path, versioned, format)


def read_settings(path: Path, versioned: bool = True, format: Format = PLAIN) -> dict[str, Any]:
    """`read_json` for a file that people edit. It may have comments and trailing commas.

    A name that is given twice is refused, since one of its values would be lost.
    """
    try:
        data = path.read_bytes()
        content = json5.loads(data.decode(json.detect_encoding(data)), allow_duplicate_keys=False)
    except (OSError, ValueError, RecursionError) as error:
        raise MiraError(
            f"Cannot read {path}: {str(error).replace('<string>:', 'line ')}"
        ) from error
    return _current(content, path, versioned, format)


def _current(content: Any, path: Path, versioned: bool, format: Format) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise MiraError(f"{path} must hold a JSON object.")
    version = content.pop("format_version", None if versioned else format.version)
    return format.upgraded(content, version, path)
