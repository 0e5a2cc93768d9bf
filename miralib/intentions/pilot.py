"""A world model that reads a sentence where the game's reads keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from miralib.codec import Codec, CodecConfig, to_uint8
from miralib.config import Count, Positive, Whole, config
from miralib.data.checks import positive, whole
from miralib.errors import MiraError
from miralib.extras import WEIGHTS, encode, load_network, save_network
from miralib.intentions.text import TextEmbedding, clauses
from miralib.loading import load as load_model
from miralib.model import Model
from miralib.stream import Runtime, Sampling
from miralib.stream.engine import Engine
from miralib.stream.inputs import as_frames
from miralib.stream.sampling import StepInputs
from miralib.stream.stream import seeded_generator
from miralib.world import WorldConfig, WorldModel, flow

PATH = WEIGHTS / "intentions.safetensors"
SAMPLING = Sampling(steps=2, knee=0.5)
GUIDANCE = 1.5
MOST_SECONDS = 60


@config
class PilotConfig:
    world: WorldConfig  # the shapes of its transformer
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"  # frozen
    encoder_width: Count = 384  # that encoder's features for each token
    encoder_layer: Whole = 1  # the later ones do worse on new wordings
    change: Positive = 0.45  # the usual deviation of a latent from the one before

    def __post_init__(self) -> None:
        if not self.world.previous or self.world.predict != "velocity":
            raise ValueError("world must read the previous latent, and predict a velocity")


class Onward(WorldModel):
    """It expects each latent to be the last, give or take `change`, and learns only the rest.

    For that Gaussian guess the best velocity is known in closed form. The network corrects it, with
    an input and a target of about unit size at every flow time (Karras et al., 2022).
    """

    START_SHARE = 0  # a flight begins at a given frame
    change: float

    def forward(self, z: Tensor, tau: Tensor, delta: Tensor, **given: Any) -> Tensor:
        t, previous = flow.broadcast(tau, z), given["previous"]
        deviation = torch.hypot(t * self.change, 1 - t)
        news = (z - t * previous) / deviation
        learned = super().forward(news, tau, delta, **given)
        return previous + ((t * self.change**2 - 1 + t) * news + self.change * learned) / deviation


class PilotWorld(nn.Module):
    def __init__(self, cfg: PilotConfig, codec: CodecConfig) -> None:
        super().__init__()
        self.cfg, self.world = cfg, Onward(cfg.world, codec)
        self.world.change = cfg.change
        self.world.add_module("keys", TextEmbedding(cfg.encoder_width, cfg.world.stack.width))

    def read(self, texts: Sequence[str], times: int) -> Tensor:
        """The frozen encoder's clauses, in the place of keys: [B, times, 1, L, D]."""
        cfg, device = self.cfg, self.world.head.weight.device
        each = [clauses(text, cfg.encoder, cfg.encoder_layer, device) for text in texts]
        return pad_sequence(each, batch_first=True)[:, None, None].expand(-1, times, -1, -1, -1)


def classifier_free(
    guidance: float, both: flow.Velocity, z: Tensor, times: Sequence[float], shape: Sequence[int]
) -> Tensor:
    """A sampler with guidance. The batch's second half is its first, without the sentences."""

    def v(z: Tensor, tau: Tensor, delta: Tensor) -> Tensor:
        told, untold = both(z, tau, delta).chunk(2)
        return torch.cat([untold + guidance * (told - untold)] * 2)

    return flow.integrate(v, z, times, shape)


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
        rng, text = seeded_generator(seed), self.net.read([*texts, *texts], 1)
        absent = torch.arange(2 * len(texts), device=still.device)[:, None, None] >= len(texts)
        sampler, batch = partial(classifier_free, guidance), 2 * len(texts)
        engine = Engine(self.codec, self.net.world, self.sampling, batch, Runtime(), sampler)
        z = [torch.cat([still, still])[:, :, None]]

        def noise() -> Tensor:
            return torch.cat([torch.randn(still.shape, generator=rng).to(still)] * 2)[:, :, None]

        def inputs() -> StepInputs:
            return StepInputs(text, absent, noise(), noise(), still.new_zeros(1, 1, 1, 1, 1, 1))

        engine.prime(z[0], inputs())
        z += [engine.draw(noise(), inputs()) for _ in range(latents)]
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
