"""The angles of rotary position embeddings. Attention turns its queries and keys by them."""

import math

import torch
from torch import Tensor


def angles(position: Tensor, pairs: int, shortest: float, longest: float) -> Tensor:
    """[N, pairs] for `position` [N], with wavelengths from `shortest` to `longest`.

    They are reduced in float64, so a position of a million is as exact as a position of one.
    """
    wavelength = torch.logspace(
        math.log10(shortest), math.log10(longest), pairs, device=position.device
    ).double()
    return (math.tau * (position.double()[:, None] / wavelength % 1)).float()


def grid_angles(views: int, rows: int, columns: int, registers: int, head: int) -> Tensor:
    """[views * (rows * columns + registers), head / 2] for views that are stacked in height.

    Half of the pairs turn with the row and half with the column. Registers sit at a view's centre.
    """
    centre = torch.tensor([[(rows - 1) / 2, (columns - 1) / 2]]).expand(registers, 2)
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    view = torch.cat([cells, centre])
    place = torch.cat([view + torch.tensor([index * rows, 0]) for index in range(views)])
    return torch.cat([angles(axis, head // 4, 3, 100) for axis in place.T], -1)


def positions(start: int | Tensor, count: int) -> Tensor:
    """[count], from `start` on. A `start` that is a tensor is never read back from its device."""
    return start + torch.arange(count, device=start.device if isinstance(start, Tensor) else "cpu")


def time_angles(start: int | Tensor, count: int, rate: float, head: int) -> Tensor:
    """[count, head / 2] for latents `start`, `start + 1`... at `rate` a second.

    Half of the pairs stay still: that is where temporal registers, which have no time, keep keys.
    """
    turning = angles(positions(start, count).double() / rate, head // 4, 0.4, 10)
    return torch.cat([turning, torch.zeros_like(turning)], -1)
