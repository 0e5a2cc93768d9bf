"""Look inside a model: a clip's latents, the velocity field over them, and where it attends."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.codec import to_uint8
from miralib.data import Clip
from miralib.labels import BALL_LABEL
from miralib.layers.attention import Attention
from miralib.layers.rope import rotate
from miralib.model import Model, encode_clip
from miralib.world import flow


def encode(model: Model, clip: Clip) -> tuple[Tensor, Tensor]:
    """A batch of one: latents [1, T, P, rows, columns, channels] and keys [1, T, P, 2, 9]."""
    z, keys = encode_clip(model.codec, clip.frames, torch.from_numpy(clip.keys), clip.keys.shape[1])
    assert keys is not None
    return z[None], keys[None].to(z.device)


@torch.no_grad()
def decode(model: Model, z: Tensor) -> np.ndarray:
    """Latents [1, T, P, rows, columns, channels] to uint8 frames [P, 2 T, H, W, 3]."""
    return to_uint8(model.codec.decode(z[0].transpose(0, 1))).cpu().numpy()


def velocity(model: Model, z: Tensor, keys: Tensor) -> flow.Velocity:
    """The world model's field over a whole clip, of true latents `z`, with no player absent."""
    absent = torch.zeros(z.shape[:3], dtype=torch.bool, device=z.device)
    return partial(model.world, previous=model.world.shifted(z), keys=keys, absent=absent)


def _last_noised(z: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """`z` with its last latent at flow time `tau`, and all times [1, T]. The noise never varies."""
    times = z.new_ones(z.shape[:2])
    times[:, -1] = tau
    noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
    return flow.interpolate(noise, z, times), times


@torch.no_grad()
def last_error(model: Model, z: Tensor, previous: Tensor, keys: Tensor) -> np.ndarray:
    """For each view [P], the squared error of the last latent, guessed in one step from noise."""
    noisy, times = _last_noised(z, 0.0)
    absent = torch.zeros(z.shape[:3], dtype=torch.bool, device=z.device)
    v = model.world(noisy, times, 0 * times, previous=previous, keys=keys, absent=absent)
    return (noisy + v - z)[0, -1].square().mean((1, 2, 3)).cpu().numpy()


def ball_cover(model: Model, clip: Clip) -> np.ndarray:
    """The share of each token's pixels that show the ball in the last frame: [P, rows, columns]."""
    assert clip.masks is not None
    ball = torch.from_numpy(clip.masks[:, -1] == BALL_LABEL).float()
    return F.adaptive_avg_pool2d(ball, model.codec.cfg.grid).numpy()


def attention_weights(layer: Attention, x: Tensor, turn: tuple[Tensor, Tensor]) -> Tensor:
    """What space attention computes for `x` [S, N, width] and drops: [S, heads, N, N]."""
    parts = layer.project(x).split(layer.sizes, -1)[:2]
    q, k = (part.unflatten(-1, (-1, layer.head)).transpose(1, 2) for part in parts)
    q = rotate(F.rms_norm(q, (layer.head,), eps=1e-6) * layer.q_gain, *turn)
    k = rotate(F.rms_norm(k, (layer.head,), eps=1e-6), *turn)
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return (q @ k.mT * layer.head**-0.5).softmax(-1)


@torch.no_grad()
def space_attention(model: Model, clip: Clip, tau: float = 0.5) -> np.ndarray:
    """Where each token of the clip's last latent looks, when that latent is at flow time `tau`.

    The result is [layers, P, rows, columns, P, rows, columns], from query to key. Heads are
    averaged, and registers are left out, so a query's weights add up to 1 or less.
    """
    z, keys = encode(model, clip)
    noisy, times = _last_noised(z, tau)
    found: list[Tensor] = []

    def keep(layer: Attention, inputs: tuple[Tensor, tuple[Tensor, Tensor]]) -> None:
        found.append(attention_weights(layer, inputs[0][-1:], inputs[1])[0].mean(0))

    blocks = model.world.stack.blocks
    hooks = [block.get_submodule("space").register_forward_pre_hook(keep) for block in blocks]
    try:
        velocity(model, z, keys)(noisy, times, 0 * times)
    finally:
        for hook in hooks:
            hook.remove()
    views, rows, columns = z.shape[2:5]
    weights = torch.stack(found).unflatten(2, (views, -1)).unflatten(1, (views, -1))
    cells = weights[:, :, : rows * columns, :, : rows * columns]
    return cells.reshape(-1, views, rows, columns, views, rows, columns).cpu().numpy()
