"""Flow matching, for any velocity field. Time runs from noise at 0 to data at 1."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]  # v(z, tau, delta)
Sampler = Callable[[Velocity, Tensor, Sequence[float], Sequence[int]], Tensor]  # as `integrate`


def broadcast(time: Tensor, z: Tensor) -> Tensor:
    """`time`, whose shape begins that of `z`, with axes added so that it broadcasts."""
    return time.reshape(time.shape + (1,) * (z.ndim - time.ndim))


def interpolate(z0: Tensor, z1: Tensor, tau: Tensor) -> Tensor:
    """z_tau = tau z1 + (1 - tau) z0."""
    return torch.lerp(z0, z1, broadcast(tau, z1))


def flow_matching_error(v: Velocity, z1: Tensor, tau: Tensor, z0: Tensor | None = None) -> Tensor:
    """The squared error of each value of v(z_tau, tau) against z1 - z0, for fresh noise z0."""
    z0 = torch.randn_like(z1) if z0 is None else z0
    return (v(interpolate(z0, z1, tau), tau, torch.zeros_like(tau)) - (z1 - z0)).square()


def distillation_error(
    v: Velocity, z1: Tensor, s: Tensor, t: Tensor, z0: Tensor | None = None
) -> Tensor:
    """The squared error of one step from `s` to `t` against two steps of half the size."""
    z0 = torch.randn_like(z1) if z0 is None else z0
    z_s, half = interpolate(z0, z1, s), (t - s) / 2
    with torch.no_grad():
        first = v(z_s, s, half)
        second = v(z_s + broadcast(half, z1) * first, s + half, half)
    return (v(z_s, s, t - s) - (first + second) / 2).square()


def linear_quadratic(steps: int, knee: float) -> list[float]:
    """`steps + 1` flow times: even steps up to `knee` for the first half, then ever longer ones."""
    linear = steps // 2
    if not linear:
        return [0.0, 1.0]
    rest = steps - linear
    slope = min(knee / linear, (1 - knee) / rest)
    curve = (1 - knee - slope * rest) / rest**2
    later = [knee + slope * i + curve * i**2 for i in range(rest)]
    return [knee * i / linear for i in range(linear)] + later + [1.0]


def integrate(v: Velocity, z: Tensor, times: Sequence[float], shape: Sequence[int]) -> Tensor:
    """Carry noise `z` through `times` by Euler steps. `v` gets its times in tensors of `shape`."""
    for s, t in pairwise(times):
        z = z + (t - s) * v(z, z.new_full(tuple(shape), s), z.new_full(tuple(shape), t - s))
    return z
