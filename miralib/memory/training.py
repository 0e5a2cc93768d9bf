"""Train a world model on tours of the gallery, with memory attention or without."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from miralib.arena import FPS
from miralib.codec import Codec
from miralib.config import Count, Share, config
from miralib.data.generate import match_seed
from miralib.disk_cache import cached, concatenated
from miralib.extras import dtype_of, encode, train_stage
from miralib.memory.attention import MemoryConfig, MemoryWorld, Recalled
from miralib.memory.bank import MemoryBank, Retrieval
from miralib.memory.drive import Memory
from miralib.memory.gallery import tour
from miralib.model import Model
from miralib.training.loop import UNWATCHED, Loss, Monitor, Report
from miralib.training.optimiser import FitConfig
from miralib.world import objective
from miralib.world.conditioning import keys_by_latent
from miralib.world.objective import Batch, ObjectiveConfig

VERSION, DATA_SEED = 1, 20


@config
class MemoryStage:
    """A new network on the latents of the given model's codec."""

    net: MemoryConfig  # its shape, and how it recalls
    fit: FitConfig  # its updates and optimiser
    matches: Count  # how many tours
    seconds: Count = 12  # of each tour
    objective: ObjectiveConfig = ObjectiveConfig(absent_steps=0)  # the options of its loss
    amnesia: Share = 0.1  # of the clips recall nothing

    @property
    def steps(self) -> int:
        return self.fit.steps

    def identity(self) -> Any:
        return VERSION

    def __call__(self, before: Model, out: Path, monitor: Monitor = UNWATCHED) -> Memory:
        codec = before.codec
        torch.manual_seed(self.fit.seed)
        net = MemoryWorld(self.net, codec.cfg).to(codec.latent_std.device)
        loss = partial(self._loss, net, codec)
        train_stage(
            net, loss, self.fit, out, "memory", asdict(self), dtype_of(before), monitor=monitor
        )
        return Memory(codec, net)

    def tracks(self, codec: Codec) -> dict[str, Tensor]:
        """Of each car in each tour: `z`, `keys`, `poses` and `recalled`, all [N, T, ...]."""
        make = partial(_encoded, codec, self.seconds * FPS, self.net.retrieval)
        seeds = (match_seed(DATA_SEED, number) for number in range(self.matches))
        return concatenated(cached("tours", make, seeds))

    def _loss(self, net: MemoryWorld, codec: Codec) -> Loss:
        device, length = codec.latent_std.device, self.net.world.stack.window
        data = {name: part.to(device) for name, part in self.tracks(codec).items()}
        (cars, latents), clips = data["z"].shape[:2], self.fit.batch

        def loss(step: int) -> tuple[Tensor, Report]:
            car = torch.randint(cars, (clips, 1), device=device)
            times = torch.randint(1, latents - length + 1, (clips, 1)) + torch.arange(-1, length)
            z, now = data["z"][car, times][:, :, None].float(), times[:, 1:].to(device)
            no_ball = torch.zeros_like(z[:, 1:, ..., 0], dtype=torch.bool)
            batch = Batch(z[:, 1:], z[:, :1], data["keys"][car, now][:, :, None], no_ball)
            then = data["recalled"][car, now]
            there = (then >= 0) & (torch.rand(clips, 1, 1, device=device) >= self.amnesia)
            found = (data[name][car[..., None], then] for name in ("z", "poses"))
            gaps = (now[..., None] - then) * there
            with net.recalling(Recalled(data["poses"][car, now], next(found), next(found), gaps)):
                return objective.world_loss(net.world, batch, self.objective)

        return loss


def _encoded(codec: Codec, frames: int, retrieval: Retrieval, seed: int) -> dict[str, Tensor]:
    """`recalled` has the times of the latents that each one retrieves, and -1 where too few."""
    played, stride = tour(seed, frames, codec.cfg.size), codec.cfg.time_stride
    z = encode(codec, played.frames).half().cpu()
    poses = torch.from_numpy(played.poses[:, stride - 1 :: stride])
    recalled = torch.full((*z.shape[:2], retrieval.count), -1)
    for car, bank in enumerate(MemoryBank(retrieval) for _ in z):
        for time, (latent, pose) in enumerate(zip(z[car], poses[car], strict=True)):
            times = [entry.time for entry in bank.recall(pose)]
            recalled[car, time, : len(times)] = torch.tensor(times)
            bank.add(latent, pose)
    keys = keys_by_latent(torch.from_numpy(played.keys), stride).transpose(0, 1)
    return {"z": z, "keys": keys, "poses": poses, "recalled": recalled}
