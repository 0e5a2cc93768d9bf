"""The checkers of assignment 3."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from miralib.assignments.comparing import pair, require, same, shaped
from miralib.kernels import plain
from miralib.layers import stack

WINDOW = 4


class _Ring:
    """So that the network's step does not depend on the student's ring."""

    def __init__(self) -> None:
        self.latents: dict[int, Tensor] = {}

    def write(self, position: int, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        self.latents[position] = torch.stack([k, v])
        return torch.cat([*self.latents.values()][-WINDOW:], 3).unbind()


def attend(answer: Any) -> None:
    q, (k, v) = torch.randn(2, 3, 4, 16), torch.randn(2, 2, 3, 6, 16)
    mistakes = {"Divide the scores by the root of d.": plain.attend(4 * q, k, v, None)}
    same(answer(q, k, v), plain.attend(q, k, v, None), mistakes=mistakes)
    mask = stack.window_mask(6, 3)[:4]
    mistakes = {
        "The mask has no effect.": plain.attend(q, k, v, None),
        "True means that a key is seen.": plain.attend(q, k, v, ~mask),
        "Mask the scores, before the softmax.": ((q @ k.mT / 4).softmax(-1) * mask) @ v,
    }
    wanted = plain.attend(q, k, v, mask)
    same(answer(q, k, v, mask), wanted, "With a mask, the result", mistakes=mistakes)


def window_mask(answer: Any) -> None:
    wanted = stack.window_mask(6, 3)
    mistakes = {
        "Yours sees the future.": wanted.T,
        "The window includes the latent itself.": stack.window_mask(6, 4),
        "Yours sees all of the past.": stack.window_mask(6, 6),
    }
    same(answer(6, 3), wanted, mistakes=mistakes)


def rotate(answer: Any) -> None:
    x, angles = torch.randn(2, 3, 5, 16), torch.randn(5, 8)
    cos, sin = angles.cos(), angles.sin()
    mistakes = {"Yours turns clockwise.": plain.rotate(x, cos, -sin)}
    same(answer(x.clone(), angles), plain.rotate(x, cos, sin), mistakes=mistakes)


def _adaln(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    each = x.flatten(0, -3), None, 1 + gamma.flatten(0, -2), beta.flatten(0, -2)
    return plain.adaln(*each, x.dtype).view(x.shape)


def adaln(answer: Any) -> None:
    x, (gamma, beta) = 3 * torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 8)
    mistakes = {"The scale is 1 + gamma.": _adaln(x, gamma - 1, beta)}
    same(answer(x.clone(), gamma, beta), _adaln(x, gamma, beta), within=1e-3, mistakes=mistakes)


def ring(answer: Any) -> None:
    cache = answer(WINDOW)
    for position in range(7):
        for value in (-1.0, float(position)):  # a noisy run, and then the one that stays
            k = torch.full((2, 3, 1, 8), value)
            keys, values = pair(cache.write(position, k, 2 * k))
        wanted = torch.arange(position + 1.0)[-WINDOW:]
        held = shaped(keys, (2, 3, len(wanted), 8), f"After latent {position}, the keys' tensor")
        same(held[0, 0, :, 0].sort().values, wanted, "The number of a latent in the ring")
        same(values, 2 * held, "A value, which belongs in the slot of its key,")


def attention(answer: Any) -> None:
    net, x, angles, mask = (
        answer(),
        torch.randn(2, 5, 64),
        torch.randn(5, 8),
        stack.window_mask(5, 4),
    )
    q, k, v = rearrange(net.project(x), "s n (part h d) -> part s h n d", part=3, d=16)

    def result(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        return net.out(rearrange(plain.attend(q, k, v, mask), "s h n d -> s n (h d)"))

    turned = [plain.rotate(part, angles.cos(), angles.sin()) for part in (q, k)]
    wanted = result(turned[0], turned[1], mask)
    mistakes = {
        "Turn the queries and the keys.": result(q, k, mask),
        "Pass the mask on.": result(turned[0], turned[1], None),
    }
    same(net(x, angles, mask), wanted, mistakes=mistakes)
    cached = net(x[:, -1:], angles[-1:], None, lambda *_: (turned[1][:, :, 1:], v[:, :, 1:]))
    same(cached, wanted[:, -1:], "With a `write`, the result")


def block(answer: Any) -> None:
    net, x, c = answer(), torch.randn(2, 3, 4, 5, 64), torch.randn(2, 3, 4, 64)
    space, time, mask = torch.randn(6, 1, 20, 8), torch.randn(3, 8), stack.window_mask(3, 2)
    found = net(x.clone(), c, space, time, mask, None)
    gammas, betas = rearrange(
        net.modulation(c), "... (part two d) -> two part ... d", part=3, two=2
    )
    y = rearrange(_adaln(x, gammas[0], betas[0]), "b t p n d -> (b t) (p n) d")
    x = x + net.space(y, space).view(x.shape)
    y = rearrange(_adaln(x, gammas[1], betas[1]), "b t p n d -> (b p n) t d")
    x = x + rearrange(net.time(y, time, mask), "(b p n) t d -> b t p n d", b=2, p=4)
    mistakes = {"The feed-forward layer is missing.": x}
    same(found, x + net.mlp(_adaln(x, gammas[2], betas[2])), within=1e-3, mistakes=mistakes)


def transformer(answer: Any) -> None:
    """One latent at a time must give what a whole clip gives, beyond the window too."""
    net, keys = answer(), torch.rand(1, 7, 1, 2, 6) < 0.5
    starts = torch.randn(1, 7, 1, 5, 4)
    clip = torch.randn(1, 7, 1, 5, 4), torch.rand(1, 7), starts, keys, keys[..., 0, 0]
    rings = [_Ring() for _ in net.blocks]
    streamed = [net(*(x[:, t : t + 1] for x in clip), rings, t) for t in range(7)]
    same(torch.cat(streamed, 1), net(*clip), "With the cache, the velocity", within=1e-3)
    require(all(cache.latents for cache in rings), "The blocks never write to their rings.")


STEPS: dict[str, Callable[[Any], None]] = {
    **{step.__name__: step for step in (attend, window_mask, rotate, adaln)},
    **{step.__name__.title(): step for step in (ring, attention, block, transformer)},
}
