"""Where the transformer's tokens look, and whether they find the same object in other views.

A layer never keeps its attention weights. They are computed again here, by hooks that exist only
while something watches, so neither training nor play pays for them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.data import Clip
from miralib.errors import MiraError
from miralib.game import ARENA, TABLE, game_of
from miralib.kernels.plain import split_heads, with_registers
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL
from miralib.layers.attention import Attention
from miralib.layers.cache import Ring
from miralib.metrics.activations import encode, last_noised, plain, velocity
from miralib.metrics.spotter import load_spotter
from miralib.model import Model
from miralib.table.finder import find_labels


def attention_weights(
    layer: Attention,
    x: Tensor,
    turn: tuple[Tensor, Tensor],
    mask: Tensor | None = None,
    ring: Ring | None = None,
) -> Tensor:
    """For the arguments of `layer`, its weights [S, heads, queries, keys]. Each row adds up to 1.

    The layer's register slots, if it has any, are the first keys. With a `ring`, the other
    keys are its filled slots, and there is one query: the last.
    """
    registers, kv_heads = layer.registers * layer.used, layer.registers.shape[1]
    q, k, _, _ = split_heads(layer.project(x), kv_heads, layer.q_gain, *turn)
    if ring:
        slots, window = ring.slots[0].type_as(k).clone(), ring.slots.shape[3]
        slots[:, :, ring.positions[-window:] % window] = k[:, :, -window:]
        q, k = q[:, :, -1:], slots[:, :, : int(ring.positions[-1]) + 1]
    k, _, mask = with_registers(k, k, mask, registers)
    scores = q @ k.repeat_interleave(q.shape[1] // kv_heads, 1).mT * q.shape[-1] ** -0.5
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)


@contextmanager
def watch(stack: nn.Module, points: Iterable[str] | None = None) -> Iterator[dict[str, Tensor]]:
    """A dict that gets the `attention_weights` of the latest pass at each of `points`, or at all.

    A point is a module's name in `stack`, such as "blocks.2.space" or "blocks.0.time".
    """
    layers = {name: m for name, m in stack.named_modules() if isinstance(m, Attention)}
    names = list(layers) if points is None else [points] if isinstance(points, str) else [*points]
    for name in names:
        if name not in layers:
            raise MiraError(f"There is no attention at {name!r}. Choose from: {', '.join(layers)}.")
    found: dict[str, Tensor] = {}

    @torch.no_grad()
    def keep(name: str, layer: Attention, arguments: tuple[Any, ...]) -> None:
        found[name] = attention_weights(layer, *arguments)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(layers[name].register_forward_pre_hook(partial(keep, name)))
        yield found


class Looks(NamedTuple):
    """Attention at the end of a clip. Age 0 is its last latent, and age 1 the one before.

    Registers are left out, so a query's weights add up to 1 or less.
    """

    space: np.ndarray  # [ages, layers, heads, P, rows, columns, P, rows, columns], query to key
    time: dict[int, np.ndarray]  # by layer, [heads, P, rows, columns, ages], of the last latent


@torch.no_grad()
def read_attention(model: Model, clip: Clip, tau: float = 0.5) -> Looks:
    """Where tokens look when the last latent of `clip` is noised to flow time `tau`."""
    if not 0 <= tau <= 1:
        raise MiraError(f"tau is a flow time, from 0 for noise to 1 for data, not {tau}.")
    model, stack = plain(model), model.world.stack
    z, keys = encode(model, clip)
    noisy, times = last_noised(z, tau)
    with watch(stack) as found:
        velocity(model, z, keys)(noisy, times, 0 * times)
    ages, (views, *grid) = min(z.shape[1], stack.cfg.window), z.shape[2:5]

    def cells(weights: Tensor, axis: int) -> Tensor:
        """Open an axis of tokens into [P, rows, columns]."""
        tokens = weights.unflatten(axis, (views, -1)).narrow(axis + 1, 0, grid[0] * grid[1])
        return tokens.unflatten(axis + 1, grid)

    space = [found[f"blocks.{i}.space"][-ages:].flip(0) for i in range(stack.cfg.layers)]
    time = {i: found[f"blocks.{i}.time"][:, :, -1, -ages:].flip(-1) for i in stack.timed}
    return Looks(
        cells(cells(torch.stack(space, 1), 4), 3).cpu().numpy(),
        {i: cells(weights.transpose(0, 1), 1).cpu().numpy() for i, weights in time.items()},
    )


def cover(model: Model, clip: Clip, label: int = BALL_LABEL) -> np.ndarray:
    """The share of each token's pixels that show an object at the end: [P, rows, columns]."""
    if clip.masks is None:
        raise MiraError("This needs a clip with masks, which say where the objects are.")
    shown = torch.from_numpy(clip.masks[:, -1] == label).float()
    return F.adaptive_avg_pool2d(shown, model.codec.cfg.grid).numpy()


def with_masks(model: Model, clip: Clip) -> Clip:
    """A clip that `model` drew, with the masks that its game's instrument reads from the frames."""
    if game_of(model, "Finding the objects").name == TABLE:
        return replace(clip, masks=find_labels(clip.frames))
    return replace(clip, masks=load_spotter().labels(clip.frames))


def token_on(shown: np.ndarray) -> tuple[int, int, int]:
    """The (view, row, column) that has most of an object's `cover`."""
    view, row, column = map(int, np.unravel_index(shown.argmax(), shown.shape))
    return view, row, column


def best_head(by_head: np.ndarray) -> tuple[int, int] | None:
    """The (layer, head) with the highest mean of [clips, layers, heads], or None if all are NaN."""
    mean = np.ma.masked_invalid(by_head).mean(0)
    if not mean.count():
        return None
    layer, head = map(int, np.unravel_index(mean.argmax(), mean.shape))
    return layer, head


def same_object(space: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Attention from an object to itself in the other views, as a multiple of chance.

    `space` is [..., P, rows, columns, P, rows, columns], `shown` the object's `cover`, and the
    result [...]. Each view that shows the object asks with the token that shows most of it, and
    all views that show it answer. Chance is attention spread evenly over the answering views.
    With fewer than two such views, the result is NaN.
    """
    views = np.flatnonzero(shown.any((1, 2)))
    if len(views) < 2:
        return np.full(space.shape[:-6], np.nan)
    ratios = []
    for view in views:
        row, column = np.unravel_index(shown[view].argmax(), shown.shape[1:])
        others = views[views != view]
        looks = space[..., view, row, column, :, :, :][..., others, :, :].astype(float)
        ratios.append(looks[..., shown[others] > 0].mean(-1) / looks.mean((-3, -2, -1)))
    return np.mean(ratios, 0)


def cross_view(model: Model, clips: Sequence[Clip], tau: float = 0.5) -> dict[str, np.ndarray]:
    """`same_object` for each of `clips`, which have masks and come from different matches.

    "ball" and "cars" are [clips], for the mean of all layers and heads, and "ball_by_head" is
    [clips, layers, heads]. Each has a control, such as "ball_control": the same tokens' attention
    in the clip before, which shows what they do from habit. In the arena a car's own view is left
    out, since it is always in one place there. "elsewhere" is the share of all attention that
    leaves its view. On the table the ball is the puck, and the cars are the discs.
    """
    if len(clips) < 2 or model.players < 2:
        raise MiraError("Cross-view attention needs two or more clips, of two or more views.")
    scores: dict[str, list[np.ndarray | float]] = defaultdict(list)
    habit = read_attention(model, clips[-1], tau).space[0]
    for clip in clips:
        ball = cover(model, clip)
        cars = [cover(model, clip, FIRST_CAR_LABEL + car) for car in range(model.players)]
        for car, shown in enumerate(cars if model.game == ARENA else ()):
            shown[car] = 0
        space = read_attention(model, clip, tau).space[0]
        for suffix, each_head in {"": space, "_control": habit}.items():
            mean = each_head.mean((0, 1))
            seen = [x for shown in cars if not np.isnan(x := same_object(mean, shown))]
            scores[f"ball{suffix}"].append(same_object(mean, ball))
            scores[f"cars{suffix}"].append(np.mean(seen) if seen else np.nan)
            scores[f"ball_by_head{suffix}"].append(same_object(each_head, ball))
        between = space.sum((-2, -1)).mean((0, 1, 3, 4))  # [P, P]
        scores["elsewhere"].append((between.sum() - between.trace()) / model.players)
        habit = space
    return {name: np.array(values) for name, values in scores.items()}
