"""A world model that reads a sentence where the game's reads keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from miralib.codec import Codec, CodecConfig, to_uint8
from miralib.config import Count, config
from miralib.data.checks import positive, whole
from miralib.errors import MiraError
from miralib.extras import WEIGHTS, encode, load_network, save_network
from miralib.hub import pretrained
from miralib.metrics import networks
from miralib.model import Model
from miralib.model import load as load_model
from miralib.stream import Sampling
from miralib.stream.inputs import as_frames
from miralib.stream.reference import Reference
from miralib.stream.sampling import Given
from miralib.world import WorldConfig, WorldModel, flow

PATH = WEIGHTS / "intentions.safetensors"
SAMPLING = Sampling(steps=4, knee=0.5, context_noise=0.2)
GUIDANCE = 2.0
LONGEST, MOST_SECONDS = 128, 60  # tokens of a sentence; of a video


@config
class PilotConfig:
    world: WorldConfig
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"  # frozen
    encoder_width: Count = 384


def _encoder(source: str, device: torch.device) -> tuple[Any, Any]:
    from transformers import AutoTokenizer  # slow to import

    with torch.inference_mode(False):
        net = pretrained(source)
    return AutoTokenizer.from_pretrained(source), net.to(device)


@lru_cache(maxsize=2**14)
@torch.no_grad()
def _read(text: str, source: str, device: torch.device) -> Tensor:
    tokenizer, net = networks.load(_encoder, source, device)
    tokens = tokenizer(text, return_tensors="pt").to(device)
    if (count := tokens["input_ids"].shape[1]) > LONGEST:
        raise MiraError(f"An intention may have {LONGEST} tokens, and this one has {count}.")
    return net(**tokens).last_hidden_state[0].half()


class TextEmbedding(nn.Module):
    """It reads each token before it pools them, so that "left" stays with its verb."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.token = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))
        self.pooled = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))
        self.absent = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, text: Tensor, absent: Tensor) -> Tensor:
        """`text` [B, T, 1, L, D], alike at all times, and `absent` [B, T, 1] to [B, T, 1, W]."""
        tokens = text[:, :1].float()
        summed = (self.token(tokens) * tokens.any(-1, keepdim=True)).sum(-2)  # padding is zero
        return torch.where(absent[..., None], self.absent, self.pooled(summed))


class PilotWorld(nn.Module):
    def __init__(self, cfg: PilotConfig, codec: CodecConfig) -> None:
        super().__init__()
        self.cfg, self.world = cfg, WorldModel(cfg.world, codec)
        self.world.add_module("keys", TextEmbedding(cfg.encoder_width, cfg.world.stack.width))

    def read(self, texts: Sequence[str], times: int) -> Tensor:
        """The frozen encoder's tokens, in the place of keys: [B, times, 1, L, D]."""
        each = [_read(text, self.cfg.encoder, self.world.head.weight.device) for text in texts]
        return pad_sequence(each, batch_first=True)[:, None, None].expand(-1, times, -1, -1, -1)


class Guided(Reference):
    """Classifier-free guidance. The batch's second half is its first, without the sentences."""

    guidance: float

    def velocity(self, given: Given) -> flow.Velocity:
        both = super().velocity(given)

        def v(z: Tensor, tau: Tensor, delta: Tensor) -> Tensor:
            told, untold = both(z, tau, delta).chunk(2)
            return torch.cat([untold + self.guidance * (told - untold)] * 2)

        return v


@dataclass(frozen=True, repr=False)
class Pilot:
    codec: Codec
    net: PilotWorld
    sampling: Sampling = SAMPLING

    def imagine(
        self, frame: Any, text: str, seconds: float = 0.8, seed: int = 0, guidance: float = GUIDANCE
    ) -> np.ndarray:
        """What a drone that sees uint8 `frame` [H, W, 3] will see if it does `text`: [T, H, W, 3].

        A `guidance` of 0 ignores the sentence, 1 takes it as trained, and more presses the point.
        """
        if not isinstance(text, str) or not text.strip():
            raise MiraError(f"Say what the drone should do, such as 'rise', not {text!r}.")
        if positive("seconds", seconds) > MOST_SECONDS:
            raise MiraError(f"A flight lasts {MOST_SECONDS} s at most, not {seconds}.")
        cfg = self.codec.cfg
        still = as_frames(np.asarray(frame)[None, None], 1, cfg.size).repeat(cfg.time_stride, 1)
        latents = max(1, round(seconds * cfg.fps / cfg.time_stride))
        z = self.draw(encode(self.codec, still), [text], latents, whole("seed", seed, 0), guidance)
        return self.show(z)[0]

    @torch.no_grad()
    def draw(
        self, still: Tensor, texts: Sequence[str], latents: int, seed: int, guidance: float
    ) -> Tensor:
        """The latents of held frames [B, 1, rows, columns, channels], and so many more each."""
        rng, text = torch.Generator().manual_seed(seed), self.net.read([*texts, *texts], 1)
        absent = torch.arange(2 * len(texts), device=still.device)[:, None, None] >= len(texts)
        engine = Guided(self.codec, self.net.world, self.sampling, 2 * len(texts))
        engine.guidance, z = guidance, [torch.cat([still, still])[:, :, None]]

        def noise() -> Tensor:
            return torch.cat([torch.randn(still.shape, generator=rng).to(still)] * 2)[:, :, None]

        def given() -> Given:
            return Given(text, absent, noise(), noise(), still.new_zeros(1, 1, 1, 1, 1, 1))

        engine.prime(z[0], given())
        z += [engine.draw(noise(), given()) for _ in range(latents)]
        return torch.cat(z, 1)[: len(texts), :, 0]

    @torch.no_grad()
    def show(self, z: Tensor) -> np.ndarray:
        """What `draw` gave, as uint8 [B, T, H, W, 3]. The held frame comes once, at the start."""
        videos = torch.cat([to_uint8(self.codec.decode(one)) for one in z.split(1)])
        return videos[:, self.codec.cfg.time_stride - 1 :].cpu().numpy()

    def save(self, path: str | Path) -> None:
        save_network(self.net, path, self.codec)


def load(path: str | Path = PATH, model: Model | None = None) -> Pilot:
    """By default the shipped one. It uses the codec of `model`, and runs on that one's device."""
    codec = (model or load_model()).codec
    return Pilot(
        codec, load_network(partial(PilotWorld, codec=codec.cfg), PilotConfig, path, codec)
    )
