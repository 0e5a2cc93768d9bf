"""A car's own frame, and the field's four quarters, in which the guide's networks see things."""

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B


def frame(cars: Tensor) -> Tensor:
    """[..., FIELDS] to [..., 3, 3], whose rows are forward, right and up."""
    forward, up = cars[..., B.FORWARD], cars[..., B.UP]
    return torch.stack([forward, torch.linalg.cross(up, forward), up], -2)


def square(forward: Tensor, up: Tensor) -> Tensor:
    """Two vectors [..., 3], made unit and perpendicular: [..., 6]."""
    forward = F.normalize(forward, dim=-1)
    up = up - (up * forward).sum(-1, keepdim=True) * forward
    return torch.cat([forward, F.normalize(up, dim=-1)], -1)


def within(vectors: Tensor, axes: Tensor) -> Tensor:
    """Vectors of the world [..., N, 3], in the frames `axes` [..., 3, 3]: [..., N, 3]."""
    return (vectors[..., None, :] * axes[..., None, :, :]).sum(-1)


def local(vectors: list[Tensor], axes: Tensor) -> Tensor:
    """As `within`, from N vectors [..., 3] to [..., 3 N]."""
    return within(torch.stack(torch.broadcast_tensors(*vectors), -2), axes).flatten(-2)


def quarter(place: Tensor) -> Tensor:
    """[..., 3]: the signs that mirror `place` into the quarter where x and y are positive."""
    return F.pad(torch.where(place[..., :2] < 0, -1.0, 1.0), (0, 1), value=1)
