"""The paper's two phases: learn from captioned clips, and then from the best of one's own."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from miralib.codec import Codec
from miralib.config import Amount, Count, Share, config
from miralib.data.generate import match_seed
from miralib.disk_cache import cached
from miralib.errors import MiraError
from miralib.extras import dtype_of, encode, train_stage
from miralib.files import file_hash
from miralib.intentions import critics, drone
from miralib.intentions.clips import Example, flown
from miralib.intentions.pilot import SAMPLING, Pilot, PilotConfig, PilotWorld
from miralib.intentions.words import expand, intend
from miralib.model import Model
from miralib.store import read_tensors
from miralib.training.loop import UNWATCHED, Loss, Monitor, Report
from miralib.training.optimiser import FitConfig
from miralib.world import objective
from miralib.world.objective import Batch, ObjectiveConfig

VERSION, DATA_SEED = 2, 22
# The sentence is withheld from some clips, for guidance. Most flow times are near pure noise, where
# the motion is decided.
OBJECTIVE = ObjectiveConfig(absent_steps=0, absent_clips=0.1, noise_shift=20, previous_noise=0.1)
BLUR = 0.5  # noise on each clause's features, so that words near the taught ones work too
FROM_REST = 0.1  # the share of clips that begin at the held frame, where only words tell the motion


class Lessons(NamedTuple):
    z: Tensor  # [N, T, rows, columns, channels]. The first latent is of the first frame, held.
    captions: list[list[str]]


def lessons(codec: Codec, examples: Iterable[Example]) -> Lessons:
    """Encode examples, such as those of `clips.from_videos`."""
    z, captions = [], []
    for frames, texts in examples:
        held = np.concatenate([frames[:1].repeat(codec.cfg.time_stride, 0), frames[1:]])
        z.append(encode(codec, held[None]).half().cpu())
        captions.append(texts)
    if not z:
        raise MiraError("No clip is left to learn from: all are too short, still or cut.")
    return Lessons(torch.cat(z), captions)


def flights(codec: Codec, matches: int) -> Lessons:
    """Of the drone over that many matches. They are kept on disk."""

    def make(seed: int) -> dict[str, Tensor]:
        z, captions = lessons(codec, flown(seed, codec.cfg.size))
        text = "\n".join("\t".join(each) for each in captions).encode()
        return {"z": z, "captions": torch.tensor(list(text), dtype=torch.uint8)}

    seeds = (match_seed(DATA_SEED, number) for number in range(matches))
    files = cached("flights", make, seeds)
    parts = [read_tensors(path)[0] for path in files]
    lines = [line for p in parts for line in p["captions"].numpy().tobytes().decode().split("\n")]
    return Lessons(torch.cat([part["z"] for part in parts]), [line.split("\t") for line in lines])


def text_loss(net: PilotWorld, data: Lessons, clips: int, cfg: ObjectiveConfig = OBJECTIVE) -> Loss:
    """For `miralib.training.loop.fit`."""
    world, length = net.world, net.cfg.world.stack.window

    def loss(step: int) -> tuple[Tensor, Report]:
        chosen, luck = torch.randint(len(data.z), (clips,)), torch.randint(2**16, (clips,))
        options = (data.captions[number] for number in chosen)
        texts = [each[n % len(each)] for each, n in zip(options, luck, strict=True)]
        start = torch.randint(data.z.shape[1] - length, (clips, 1))
        start *= torch.rand(clips, 1) > FROM_REST
        z = data.z[chosen[:, None], start + torch.arange(1 + length), None].to(world.head.weight)
        before, z = z[:, :1], z[:, 1:]
        text = net.read(texts, length)
        text = text + BLUR * torch.randn_like(text[:, :1]) * text.any(-1, keepdim=True)
        no_ball = torch.zeros_like(z[..., 0], dtype=torch.bool)
        return objective.world_loss(world, Batch(z, before, text, no_ball), cfg)

    return loss


@config
class Supervised:
    """Phase 1. After the given model it begins a new network; after a pilot it goes on."""

    net: PilotConfig  # the shape of a new network
    fit: FitConfig  # its updates and optimiser
    matches: Count  # over which the drone is filmed
    objective: ObjectiveConfig = OBJECTIVE  # the options of its loss

    @property
    def steps(self) -> int:
        return self.fit.steps

    def identity(self) -> Any:
        return VERSION

    def __call__(self, before: Model | Pilot, out: Path, monitor: Monitor = UNWATCHED) -> Pilot:
        codec = before.codec
        torch.manual_seed(self.fit.seed)
        if isinstance(before, Pilot):
            net, dtype = deepcopy(before.net), torch.float32
        else:
            net, dtype = (
                PilotWorld(self.net, codec.cfg).to(codec.latent_std.device),
                dtype_of(before),
            )

        def loss() -> Loss:
            return text_loss(net, flights(codec, self.matches), self.fit.batch, self.objective)

        train_stage(net, loss, self.fit, out, "supervised", asdict(self), dtype, monitor=monitor)
        return Pilot(codec, net)


@config
class SelfPlay:
    """Phase 2: the pilot learns from its own tries that a critic likes best."""

    fit: FitConfig  # the updates and optimiser of each round
    matches: Count  # whose flights give the first frames
    rounds: Count = 2  # of trying, choosing and learning
    intentions: Count = 96  # in a round
    wordings: Count = 2  # the basic one, and expansions of it
    seeds: Count = 3  # for each wording
    critic: str = "motion"  # "motion", "smolvlm" or another vision-language model
    guidance: Amount = 1.0  # of the tries: more would be learned, and then applied again
    real_share: Share = 0.5  # the paper trains on the winners alone
    objective: ObjectiveConfig = OBJECTIVE  # the options of its loss

    @property
    def steps(self) -> int:
        return self.rounds * self.fit.steps

    def identity(self) -> Any:
        return VERSION, self.critic == "motion" and file_hash(critics.PATH)

    def __call__(self, before: Pilot, out: Path, monitor: Monitor = UNWATCHED) -> Pilot:
        pilot = Pilot(before.codec, deepcopy(before.net), SAMPLING)
        for number in range(self.rounds):
            fit = replace(self.fit, seed=self.fit.seed + number)
            loss = partial(self._loss, pilot, fit.seed)
            train_stage(
                pilot.net, loss, fit, out, f"round-{number + 1}", asdict(self), monitor=monitor
            )
        return pilot

    def _loss(self, pilot: Pilot, seed: int) -> Loss:
        real = flights(pilot.codec, self.matches)
        critic = critics.critic(self.critic, pilot.codec.latent_std.device)
        sources = real, self.winners(pilot, real.z[:, :1], critic, np.random.default_rng(seed))
        true, own = (text_loss(pilot.net, x, self.fit.batch, self.objective) for x in sources)
        return lambda step: (true if torch.rand(()) < self.real_share else own)(step)

    def winners(
        self, pilot: Pilot, stills: Tensor, critic: critics.Critic, rng: np.random.Generator
    ) -> Lessons:
        """For new intentions from some of `stills` [N, 1, ...], the critic's favourite tries."""
        z, captions = [], []
        for _ in range(self.intentions):
            family = drone.FAMILIES[rng.choice([*drone.FAMILIES])]
            basic = intend(drone.random_motion(rng, *family), rng)
            texts = [
                basic.text,
                *(expand(basic, rng) for _ in range(self.wordings - 1)),
            ] * self.seeds
            still = stills[[rng.integers(len(stills))] * len(texts)].to(pilot.codec.latent_std)
            latents = drone.FRAMES // pilot.codec.cfg.time_stride
            tries = pilot.draw(still, texts, latents, int(rng.integers(2**31)), self.guidance)
            videos = pilot.show(tries)
            ratings = [
                sum(critic(video, basic, name) for name in critics.CRITERIA) for video in videos
            ]
            z.append(tries[int(np.argmax(ratings))].half().cpu())
            captions.append([basic.text])
        return Lessons(torch.stack(z), captions)
