"""The checkers of assignment 1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from miralib import codec
from miralib.assignments.comparing import require, same, shaped
from miralib.data import record
from miralib.table import Match, finder
from miralib.table.layout import COLOURS, FLOOR

BODY_COLOURS = codec.to_pixels(torch.tensor(COLOURS))
PLAIN_FLOOR = codec.to_pixels(torch.tensor(FLOOR)).expand(48, 80, 3)
X, Y = torch.tensor(finder.X), torch.tensor(finder.Y)


def _scene() -> tuple[Tensor, Tensor]:
    """The first view at two moments, [2, H, W, 3], and its true places [2, 5, 2]."""
    match, frames, places = Match(1000), [], []
    for _ in range(2):
        for _ in range(9):
            match.step()
        frames.append(torch.tensor(match.render()[0]))
        places.append(torch.tensor(match.places()))
    return codec.to_pixels(torch.stack(frames)), torch.stack(places).float()


def to_pixels(answer: Any) -> None:
    frames = torch.arange(256, dtype=torch.uint8).view(16, 16)
    mistakes = {"Yours go from 0 to 1.": frames / 255}
    same(answer(frames.clone()), codec.to_pixels(frames), mistakes=mistakes)


def to_frames(answer: Any) -> None:
    pixels = torch.tensor([-1.5, -1, -0.31, 0.2, 0.705, 1, 1.5])
    levels = (pixels + 1) * 127.5
    mistakes = {
        "Round to the nearest level, and not down.": levels.clamp(0, 255).floor(),
        "Clamp before you convert, or the levels wrap around.": levels.round() % 256,
    }
    same(answer(pixels.clone()), codec.to_uint8(pixels), mistakes=mistakes)


def palette(answer: Any) -> None:
    pixels = codec.to_pixels(torch.tensor(record(Match(1000), 64).frames[:, ::16])).flatten(0, 1)
    found = shaped(answer(pixels, pixels.median(0).values, 5), (5, 3))
    missed = torch.cdist(BODY_COLOURS, found).amin(1) > 0.5
    yours, lacking = (codec.to_uint8(x).tolist() for x in (found, BODY_COLOURS[missed]))
    require(not lacking, f"Your colours are {yours}, and none is near {lacking}.")


def soft_argmax(answer: Any) -> None:
    scores = 4 * torch.randn(2, 3, 48, 80)
    weights = scores.exp() / scores.exp().sum((-2, -1), keepdim=True)
    wanted = torch.stack([weights.sum(-2) @ X, weights.sum(-1) @ Y], -1)
    mistakes = {"Give x first, and then y.": wanted.flip(-1)}
    same(answer(scores), wanted, within=0.01, mistakes=mistakes)


def paint(answer: Any) -> None:
    places, radii = _scene()[1], torch.tensor(finder.RADIUS)
    places[1, 2] = places[1, 1] + 3  # so that the order matters
    wanted = PLAIN_FLOOR
    for body, colour in enumerate(BODY_COLOURS):
        x, y = places[:, body].T[..., None, None]
        cover = torch.sigmoid(3 * (radii[body] - torch.hypot(X - x, Y[:, None] - y)))
        wanted = torch.lerp(wanted, colour, cover[..., None])
    found = answer(PLAIN_FLOOR.clone(), places.requires_grad_(), BODY_COLOURS.clone(), radii)
    same(found, wanted, within=0.01)
    require(found.requires_grad, "The picture has no gradient with respect to the places.")


def whole_codec(answer: Any) -> None:
    net, (pixels, places) = answer(PLAIN_FLOOR.clone(), BODY_COLOURS.clone()), _scene()
    same(net.encode(pixels), places, "What `encode` finds in the game's frames", within=0.5)
    frames = codec.to_uint8(shaped(net.decode(places), pixels.shape, "What `decode` returns"))
    seen = torch.tensor(finder.find_bodies(frames.numpy()[None])[0]).float()
    same(seen, places, "The place at which `decode` draws a body", within=0.5)


def fit(answer: Any) -> None:
    net, seen = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(net.weight)

    def next_loss() -> Tensor:
        seen.append(net.weight.item())
        return -0.25 * net.weight.sum()  # with a constant gradient, Adam's step is its rate

    losses = answer(net, next_loss, 20, 0.01)
    require(len(seen) == 20, f"`next_loss` was called {len(seen)} times in 20 steps.")
    gradient = net.weight.grad
    require(gradient is None or gradient.abs() < 0.3, "The gradients add up. Clear them each step.")
    steps, rates = torch.tensor(seen).diff(), 0.01 * (1 - torch.arange(19) / 20)
    mistakes = {"The rate never falls.": rates * 0 + 0.01, "The weights never move.": rates * 0}
    same(steps, rates, "A weight's step", within=6e-4, mistakes=mistakes)
    floats = isinstance(losses, list) and [type(loss) for loss in losses] == [float] * 20
    require(floats, "Return a list with each step's loss, as a float.")
    answer(net, lambda: 100 * net.weight.sum(), 1, 0.01)
    gradient = net.weight.grad
    require(gradient is None or gradient.abs() < 1.01, "The gradient's norm is not clipped to 1.")


STEPS: dict[str, Callable[[Any], None]] = {
    **{step.__name__: step for step in (to_pixels, to_frames, palette, soft_argmax, paint)},
    "Codec": whole_codec,
    "fit": fit,
}
