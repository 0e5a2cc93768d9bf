"""The authors' transformer, where their package `mira` is installed, in one of our shapes."""

from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib.bench.subjects import reshaped
from miralib.device import autocast
from miralib.keys import KEYS
from miralib.model import Model
from miralib.training.loop import Loss
from miralib.world import flow


def installed() -> bool:
    """Other packages are called `mira` too."""
    return bool(find_spec("mira") and find_spec("mira.world_model"))


def precisions(model: Model) -> dict[str, torch.dtype]:
    """Those that could be their best: on a CPU with bf16 instructions, either."""
    ours: dict[str, torch.dtype] = {model.runtime.precision: model.runtime.dtype}
    return ours if model.codec.latent_std.is_cuda else {"fp32": torch.float32, **ours}


def transformer(model: Model) -> Any:
    from mira.world_model import DiffusionTransformer, LatentWorldModelConfig

    stack, codec = model.world.cfg.stack, model.codec.cfg
    rows, columns = codec.grid
    config = LatentWorldModelConfig(
        actions={"valid_keys": list(KEYS)},
        video={"height": model.players * rows, "width": columns, "timesteps": stack.window},
        hidden_dim=stack.width,
        n_layers=stack.layers,
        n_head=stack.heads,
        n_kv_head=stack.kv_heads,
        time_attention_every=stack.time_every,
        attention_gating=True,
        ada_attn_ln=stack.modulate_attention,
        use_clean_past=bool(model.world.cfg.previous),
    )
    return DiffusionTransformer(config, codec.channels, 1, 1).to(model.codec.latent_std.device)


def matched(model: Model) -> Model:
    """Ours, with what their configs leave no choice about.

    Their feed-forward layer is 8/3 widths, rounded up to 256, and their last layer always attends
    over time. Like their released configs, it has no registers and reads one previous cell.
    """
    width = model.world.cfg.stack.width
    hidden = -(-(8 * width // 3) // 256) * 256
    stack = {"mlp": hidden / width, "time_last": True, "registers": 0}
    return reshaped(model, {"stack": stack, "previous": min(model.world.cfg.previous, 1)})


def _random(model: Model, clips: int, latents: int) -> tuple[Tensor, Tensor]:
    """Tiled latents [B, T, P * rows, columns, channels], and embedded keys [B, T, width]."""
    codec, device = model.codec.cfg, model.codec.latent_std.device
    shape = (model.players * codec.grid[0], codec.grid[1], codec.channels)
    keys = torch.randn(clips, latents, model.world.cfg.stack.width, device=device)
    return torch.randn(clips, latents, *shape, device=device), keys


def stream(model: Model, dtype: torch.dtype, compile: bool) -> Callable[[], None]:
    """One latent by their own streaming loop. It is spared their key encoder."""
    from mira.world_model import LatentWorldModel

    net = transformer(model).eval().to(dtype)
    if compile:
        net.compile()
    z, keys = _random(model, 1, max(2, model.world.cfg.stack.window))
    # Their model can't be made without a trained codec. This is all of it that the loop reads.
    owner = SimpleNamespace(config=net.config, world_model=net, bos=z[0, 0])
    sampling, cache = model.sampling, None

    @torch.inference_mode()
    def step() -> None:
        nonlocal cache
        noisy = torch.cat([z[:, 1:], torch.randn_like(z[:, :1])], 1)
        with autocast(z.device, dtype):
            _, cache = LatentWorldModel.denoise_streaming(
                owner, noisy, keys, cache, sampling.steps, sampling.context_noise
            )

    return step


def loss(net: Any, model: Model, clips: int, latents: int) -> Loss:
    """Flow matching for their transformer `net`, on one batch that is already loaded."""
    z, keys = _random(model, clips, latents)
    previous = z.roll(1, 1) if net.config.use_clean_past else None

    def of_step(step: int) -> tuple[Tensor, dict[str, Tensor]]:
        noise, tau = torch.randn_like(z), torch.rand(z.shape[:2], device=z.device)
        v = net(flow.interpolate(noise, z, tau), keys, flow.broadcast(tau, z), clean_past=previous)
        return F.mse_loss(v.float(), z - noise), {}

    return of_step
