"""The checkers of assignment 2."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from miralib.assignments.comparing import pair, require, same, shaped
from miralib.world import flow, objective

LATENTS = (2, 3, 1, 5, 4)


def _field(z: Tensor, tau: Tensor, delta: Tensor | None = None) -> Tensor:
    shaped(tau, z.shape[:2], "The flow time that `v` is given")
    return z.sin() + 3 * flow.broadcast(tau, z)


def _moves(places: Tensor) -> Tensor:
    each = places[:, 1:].diff(dim=1)
    return rearrange(each, "b (t frame) p n xy -> b t p n (frame xy)", frame=2)


def _starts(places: Tensor) -> Tensor:
    before, now = places[:, :-2].unflatten(1, (-1, 2)).unbind(2)
    return torch.cat([now, now - before], -1)


def to_latents(answer: Any) -> None:
    places = torch.randn(2, 8, 4, 5, 2)
    moves, starts = pair(answer(places.clone()))
    mistakes = {
        "Yours go backwards.": -_moves(places),
        "The first latent's frames are 2 and 3.": _moves(places.roll(1, 1)),
    }
    same(moves, _moves(places), "A move", mistakes=mistakes)
    late = {"Yours are where the latents end.": _starts(places.roll(-2, 1))}
    same(starts, _starts(places), "A start", mistakes=late)


def to_places(answer: Any) -> None:
    places = torch.randn(1, 4, 4, 5, 2)
    apart = (places[0, 1] + places.diff(dim=1)[0, 1:]).transpose(0, 1)
    mistakes = {"The second move goes on from where the first ended.": apart}
    found = answer(_starts(places)[0, 0], _moves(places)[0, 0])
    same(found, places[0, 2:].transpose(0, 1), mistakes=mistakes)


def flow_times(answer: Any) -> None:
    z, shares = torch.zeros(4000, 4, 1, 5, 4), torch.linspace(0, 1, 5)
    tau = shaped(answer(z), (4000, 4))
    require(torch.corrcoef(tau.T)[0, 1].abs() < 0.1, "Each latent needs a draw of its own.")
    wanted = objective.flow_times(z, shift=2).quantile(shares)
    mistakes = {"Yours are uniform.": shares}
    same(tau.quantile(shares), wanted, "A quartile of the times", 0.03, mistakes)


def interpolate(answer: Any) -> None:
    z0, z1, tau = torch.randn(LATENTS), torch.randn(LATENTS), torch.rand(LATENTS[:2])
    mistakes = {"Flow time 0 is the noise, and 1 the data.": flow.interpolate(z1, z0, tau)}
    same(answer(z0.clone(), z1.clone(), tau), flow.interpolate(z0, z1, tau), mistakes=mistakes)


def flow_loss(answer: Any) -> None:
    z0, z1, tau = torch.randn(LATENTS), torch.randn(LATENTS), torch.rand(LATENTS[:2])
    errors = flow.flow_matching_error(_field, z1, tau, z0)
    said = _field(flow.interpolate(z0, z1, tau), tau)
    mistakes = {
        "Take the mean, and not the sum.": errors.sum(),
        "Your target points from the data to the noise.": (said - z0 + z1).square().mean(),
        "The target is a velocity, and not the data.": (said - z1).square().mean(),
    }
    same(answer(_field, z0, z1, tau), errors.mean(), "The loss", 1e-3, mistakes)


def integrate(answer: Any) -> None:
    z, times = torch.randn(LATENTS), [0, 0.25, 0.5, 0.75, 1]
    wanted = flow.integrate(_field, z, times, LATENTS[:2])
    late = flow.integrate(lambda z, tau, delta: _field(z, tau + delta), z, times, LATENTS[:2])
    mistakes = {"Ask `v` at the time at which a step begins.": late}
    same(answer(_field, z.clone(), 4), wanted, mistakes=mistakes)


def with_previous(answer: Any) -> None:
    x = torch.randn(2, 3, 1, 6)
    wrapped = torch.cat([x, x.roll(1, 1)], -1)
    wanted = wrapped.clone()
    wanted[:, 0, :, 6:] = 0
    same(answer(x), wanted, mistakes={"The first latent can see the last.": wrapped})


def clip_loss(answer: Any) -> None:
    places, held = torch.randn(200, 8, 4, 5, 2), torch.rand(200, 3, 4, 2, 6) < 0.5
    away, clean = held[..., 0, 0], _moves(places)

    def oracle(z: Tensor, tau: Tensor, starts: Tensor, keys: Tensor, absent: Tensor) -> Tensor:
        """It knows the data, and is out by 2."""
        same(starts, _starts(places), "What the network gets as `starts`")
        same(keys, held, "What the network gets as `keys`")
        same(absent, away, "What the network gets as `absent`")
        time = flow.broadcast(shaped(tau, (200, 3), "The flow time"), z)
        noise = (z - time * clean) / (1 - time)
        normal = noise.mean().abs() < 0.05 and (noise.std() - 1).abs() < 0.05
        require(normal, "The network should be shown the moves, mixed with standard normal noise.")
        return clean - noise + 2

    what = "For a network that is always out by 2, the loss"
    same(answer(oracle, places.clone(), held, away), torch.tensor(4.0), what, within=0.01)


STEPS: dict[str, Callable[[Any], None]] = {
    step.__name__: step
    for step in (
        *(to_latents, to_places, flow_times, interpolate),
        *(flow_loss, integrate, with_previous, clip_loss),
    )
}
