"""Tensors with a JSON header, in one safetensors file that carries a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from miralib.errors import MiraError
from miralib.files import atomic

FORMAT_VERSION = 1


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Any = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    about = json.dumps({"format_version": FORMAT_VERSION, "header": header})
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            save_file(plain, temporary, {"miralib": about})
        except SafetensorError as error:
            raise MiraError(f"Cannot write {path}: {error}") from error
        temporary.chmod(mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["miralib"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
        check_version(about, path)
        return tensors, about["header"]
    except MiraError:
        raise
    except (OSError, SafetensorError, AttributeError, KeyError, ValueError) as error:
        raise MiraError(f"{path} is missing, damaged or not from miralib: {error}") from error


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic(path) as temporary:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1)
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, versioned: bool = True) -> dict[str, Any]:
    """A JSON object without its version, which a file that a user has written need not have."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MiraError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise MiraError(f"{path} must hold a JSON object.")
    if versioned or "format_version" in content:
        check_version(content, path)
    return {key: value for key, value in content.items() if key != "format_version"}


def check_version(content: Mapping[str, Any], path: Path) -> None:
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise MiraError(
            f"{path} has format version {version}, and this miralib reads version "
            f"{FORMAT_VERSION}. If a newer miralib wrote it, upgrade."
        )
