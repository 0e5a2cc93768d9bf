"""Driving with a memory: recall, draw a latent, and put it in the bank."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miralib import bodies
from miralib.codec import Codec
from miralib.errors import MiraError
from miralib.extras import WEIGHTS, encode, load_network, save_network
from miralib.keys import KEYS
from miralib.loading import load as load_model
from miralib.memory.attention import MemoryConfig, MemoryWorld, Recalled
from miralib.memory.bank import Entry, MemoryBank
from miralib.memory.poses import PoseProbe, load_probe
from miralib.model import Model
from miralib.stream import Runtime, Sampling
from miralib.stream.inputs import as_frames, as_keys
from miralib.stream.stream import Streams, seeds_from
from miralib.world.conditioning import keys_by_latent

PATH = WEIGHTS / "memory.safetensors"
SAMPLING = Sampling(steps=4, knee=0.5, context_noise=0.2)


@dataclass(frozen=True, repr=False)
class Memory:
    """A world model of one view, with memory attention."""

    codec: Codec
    net: MemoryWorld
    sampling: Sampling = SAMPLING

    @cached_property
    def probe(self) -> PoseProbe:
        return load_probe(self.codec)

    def start(
        self, frames: Any, keys: Any, poses: Any = None, seed: int = 0, random: bool = False
    ) -> "Drive":
        """B cars, each of which remembers all its uint8 `frames` [B, T, H, W, 3], for an even T.

        `keys` are [B, T, 9]. Without the true `poses` [B, T, FIELDS], a probe reads them from the
        latents. With `random`, memories are drawn by lot.
        """
        stride, frames = self.codec.cfg.time_stride, as_frames(frames, len(frames), self.size)
        if frames.shape[1] % stride:
            raise MiraError(f"Give a multiple of {stride} frames, not {frames.shape[1]}.")
        causes = keys_by_latent(as_keys(keys, (*frames.shape[:2], len(KEYS))), stride)
        if poses is not None:
            poses = _as_poses(poses, frames.shape[:2])[:, stride - 1 :: stride]
        return Drive(self, encode(self.codec, frames), causes.transpose(0, 1), poses, seed, random)

    @property
    def size(self) -> tuple[int, int]:
        return self.codec.cfg.size

    def save(self, path: str | Path) -> None:
        save_network(self.net, path, self.codec)


class Drive:
    """From latents `z` [B, T, ...], their key rows [B, T, 2, 9] and any poses [B, T, FIELDS].

    After a step, `poses` [B, FIELDS] are those that it used, and `recalled` has each car's entries.
    """

    poses: Tensor
    recalled: list[list[Entry]]

    @torch.inference_mode()
    def __init__(
        self, memory: Memory, z: Tensor, keys: Tensor, poses: Tensor | None, seed: int, random: bool
    ) -> None:
        self._memory, self._last, net = memory, z[:, -2:], memory.net
        self._rng = np.random.default_rng(seed) if random else None
        if poses is None:
            following = memory.probe(z)
            poses = torch.cat([following[:, :1], following[:, :-1]], 1)
        self.banks = [MemoryBank(net.cfg.retrieval) for _ in z]
        for time in range(z.shape[1]):
            self._keep(z[:, time], poses[:, time].to(z))
        z, keys = (part[:, -net.cfg.world.stack.window :, None] for part in (z, keys))
        seeds = seeds_from(seed, len(z))
        self._streams = Streams(memory.codec, net.world, memory.sampling, z, keys, seeds, Runtime())
        self._streams.engine.remember_latest()  # or it would read the first step's memories

    @torch.inference_mode()
    def step(self, keys: Any, poses: Any = None) -> np.ndarray:
        """The next frames, uint8 [B, 2, H, W, 3], for the `keys` [B, 2, 9] that cause them.

        `poses` [B, FIELDS] are the true ones at the second frame. Without them, the probe guesses.
        """
        memory, cars = self._memory, len(self.banks)
        rows = as_keys(keys, (cars, memory.codec.cfg.time_stride, len(KEYS)))
        own = memory.probe(self._last)[:, -1] if poses is None else _as_poses(poses, (cars,))
        own = own.to(self._last)
        self.recalled = [b.recall(p, self._rng) for b, p in zip(self.banks, own, strict=True)]
        with memory.net.recalling(self._gathered(own)):
            z = self._streams.draw(rows[:, None], torch.zeros(cars, 1, dtype=torch.bool))
            self._streams.engine.remember_latest()  # with its own memories, as in training
        self._last = torch.cat([self._last[:, -1:], z[:, 0]], 1)
        self._keep(z[:, 0, 0], own)
        return self._streams.show(z)[:, 0]

    def _keep(self, z: Tensor, poses: Tensor) -> None:
        self.poses = poses
        for bank, latent, pose in zip(self.banks, z, poses, strict=True):
            bank.add(latent.clone(), pose.clone())  # a view would keep the whole clip alive

    def _gathered(self, own: Tensor) -> Recalled:
        shape = len(own), 1, self._memory.net.cfg.retrieval.count
        z, poses = (own.new_zeros(*shape, *x.shape) for x in (self._last[0, 0], own[0]))
        gaps, now = own.new_zeros(shape), self.banks[0].time
        for car, entries in enumerate(self.recalled):
            for place, entry in enumerate(entries):
                z[car, 0, place], poses[car, 0, place] = entry.z, entry.pose
                gaps[car, 0, place] = now - entry.time
        return Recalled(own[:, None], z, poses, gaps)


def _as_poses(values: Any, shape: tuple[int, ...]) -> Tensor:
    poses, wanted = torch.as_tensor(values).float(), (*shape, bodies.FIELDS)
    if poses.shape != wanted or not poses.isfinite().all():
        raise MiraError(f"poses must be finite and of shape {list(wanted)}: {list(poses.shape)}.")
    return poses


def load(path: str | Path = PATH, model: Model | None = None) -> Memory:
    """By default the shipped one. It uses the codec of `model`, and runs on that one's device."""
    codec = (model or load_model()).codec
    return Memory(
        codec, load_network(partial(MemoryWorld, codec=codec.cfg), MemoryConfig, path, codec)
    )
