"""What the other papers' modules share: their stages and their weights."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from miralib.codec import Codec, to_pixels
from miralib.config import parse
from miralib.errors import MiraError
from miralib.formats import NETWORK
from miralib.model import SHIPPED, Model, load_weights
from miralib.store import TensorFile, write_tensors
from miralib.training.identity import encoder_identity, weights_identity
from miralib.training.loop import UNWATCHED, Loss, Monitor, fit
from miralib.training.optimiser import FitConfig
from miralib.training.stages import Stage

WEIGHTS = SHIPPED / "papers"
Net = TypeVar("Net", bound=nn.Module)


@torch.no_grad()
def encode(codec: Codec, videos: Any) -> Tensor:
    """Uint8 [B, T, H, W, 3] to latents [B, T / 2, rows, columns, channels]."""
    each = torch.as_tensor(videos, device=codec.latent_std.device).split(1)
    return torch.cat([codec.encode(to_pixels(video)) for video in each])


def dtype_of(model: Model) -> torch.dtype:
    return torch.bfloat16 if model.runtime.precision == "bf16" else torch.float32


def train_stage(
    net: nn.Module,
    make_loss: Callable[[], Loss],
    cfg: FitConfig,
    out: Path,
    name: str,
    settings: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
    monitor: Monitor = UNWATCHED,
) -> None:
    """Leave the stage's weights in `net`. `make_loss` is called only if some steps are missing."""
    stage = Stage(out, name, cfg, dict(settings))
    stage.run(
        net,
        lambda rest: fit(
            net, make_loss(), rest, stage.checkpoint, settings, dtype, monitor=monitor
        ),
    )


def save_network(net: Any, path: str | Path, codec: Codec | None = None) -> None:
    """At 16 bits, with its `cfg`, and a hash of the encoder whose latents it reads."""
    header = {"config": asdict(net.cfg), "codec": codec and encoder_identity(codec)}
    weights = {name: tensor.half() for name, tensor in net.state_dict().items()}
    write_tensors(Path(path).expanduser(), weights, header, NETWORK)


def load_network(
    build: Callable[[Any], Net], kind: type, path: str | Path, codec: Codec | None = None
) -> Net:
    """What `save_network` wrote. `build` makes the network from its config, which is a `kind`."""
    path = Path(path).expanduser()
    header = TensorFile(path, NETWORK).header
    if not isinstance(header, dict) or "config" not in header:
        raise MiraError(f"{path} holds no network with a {kind.__name__}.")
    # 0.1.0 stored a hash of the whole codec.
    if codec and header.get("codec") not in (encoder_identity(codec), weights_identity(codec)):
        raise MiraError(f"{path} was trained on the latents of another codec.")
    with torch.random.fork_rng(devices=[]):
        net = build(parse(kind, header["config"], path))
    load_weights(net, path, NETWORK)
    return (net.to(codec.latent_std.device) if codec else net).eval()
