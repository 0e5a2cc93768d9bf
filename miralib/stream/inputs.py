"""Check what a user hands to a stream, and turn it into tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miralib.errors import MiraError
from miralib.keys import KEYS


def as_array(values: Any, what: str) -> np.ndarray:
    try:
        return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    except (TypeError, ValueError) as error:
        raise MiraError(f"{what} must be a NumPy or torch array: {error}") from error


def as_frames(values: Any, players: int, size: tuple[int, int]) -> np.ndarray:
    """Uint8 [P, T, H, W, 3] with T at least 1."""
    frames = as_array(values, "frames")
    if frames.shape[:1] + frames.shape[2:] != (players, *size, 3) or not frames.size:
        wanted = f"[{players}, T, {size[0]}, {size[1]}, 3]"
        raise MiraError(f"frames must have shape {wanted}, not {list(frames.shape)}.")
    if frames.dtype != np.uint8:
        raise MiraError(f"frames must be uint8, from 0 to 255, not {frames.dtype}.")
    return frames


def as_keys(values: Any, *shapes: tuple[int, ...]) -> Tensor:
    """Bool, of one of `shapes`."""
    keys = as_array(values, "keys")
    if keys.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise MiraError(f"keys must have shape {wanted}, not {list(keys.shape)}.")
    if keys.dtype.kind not in "biuf" or not np.isin(keys, (0, 1)).all():
        raise MiraError("keys must be true or false, or 0 or 1.")
    return torch.from_numpy(keys.astype(bool, order="C"))


def as_future_keys(
    values: Any, players: int, context: int, stride: int, count: int = len(KEYS)
) -> Tensor:
    """Bool [B, P, context + n, 9], where n frames make one or more whole latents."""
    keys = as_array(values, "keys")
    ahead = keys.shape[2] - context if keys.ndim == 4 else 0
    if ahead <= 0 or ahead % stride:
        wanted = f"[B, {players}, {context} + n, {count}], for an n of {stride}, {2 * stride}..."
        raise MiraError(f"keys must have shape {wanted}, not {list(keys.shape)}.")
    return as_keys(keys, (len(keys), players, context + ahead, count))


def as_absent(players: Iterable[int], count: int) -> Tensor:
    """Player numbers to bool [P]."""
    numbers = as_array(list(players) if np.iterable(players) else players, "absent")
    valid = numbers.dtype.kind in "iu" and ((0 <= numbers) & (numbers < count)).all()
    if numbers.ndim != 1 or (numbers.size and not valid):
        raise MiraError(f"absent must list players from 0 to {count - 1}, not {players!r}.")
    return torch.from_numpy(np.isin(np.arange(count), numbers))
