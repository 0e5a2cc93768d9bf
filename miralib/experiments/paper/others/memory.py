"""`memory`: on a second lap, does the model paint the walls as it saw them on the first?"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np

from miralib.arena import FPS
from miralib.config import Count, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.others.common import (
    CPU,
    distance,
    distance_score,
    one_view,
    schedule,
)
from miralib.experiments.scores import SAMPLE, Score, higher, lower
from miralib.files import file_hash
from miralib.memory import Memory, poses
from miralib.memory.attention import MemoryConfig
from miralib.memory.gallery import Tour, tour
from miralib.memory.training import MemoryStage
from miralib.metrics.networks import DINOS, features
from miralib.metrics.perceptual import LABELS, perceptual
from miralib.metrics.pixels import psnr
from miralib.training import load_recipe

JUDGE = "dinov2-base"
TARGET = 2.0  # dB


@config
class Revisits:
    seen: Count = 6  # seconds of real laps, which fill the bank
    seconds: Count = 4  # that are drawn after them
    poses: Literal["true", "probe"] = "true"  # the simulator's, or those that a probe reads
    random: bool = False  # recall at random, and not by what is in view

    scores: ClassVar[Mapping[str, Score]] = {
        "psnr": higher("PSNR of the drawn laps, after their first second", "dB"),
        "perceptual": lower("Distance from each true frame", LABELS[JUDGE], DINOS[JUDGE]),
        "frames": distance_score("Distance from the true laps as a whole", "resnet50"),
        "pose_error": lower("Error in the pose that was used", "units"),
    }

    def identity(self) -> Any:
        return 1, self.poses == "probe" and file_hash(poses.PATH)

    def __call__(self, subject: Memory | str, clips: range, seed: int) -> dict[str, np.ndarray]:
        start, found = self.seen * FPS, {}
        laps = _tours(clips, start + self.seconds * FPS)
        true = drawn = laps.frames[:, start:]
        device = CPU if isinstance(subject, str) else subject.codec.latent_std.device
        if not isinstance(subject, str):
            drawn, errors = self._drive(subject, laps, seed)
            found["pose_error"] = errors.reshape(len(clips), -1).mean(1)
        elif subject == "frozen":
            drawn = laps.frames[:, [start - 1] * true.shape[1]]
        found[SAMPLE] = drawn[0]
        late = min(FPS, true.shape[1] - FPS)  # by then the context window holds nothing real
        a, b = (x[:, late:].reshape(len(clips), 4, -1, *x.shape[2:]) for x in (drawn, true))
        ends = zip(a[:, :, -1], b[:, :, -1], strict=True)
        found["psnr"] = psnr(a, b).mean((1, 2))
        found["perceptual"] = np.array([perceptual(JUDGE, *pair, device) for pair in ends])
        return found | {"frames": distance(*(features("resnet50", x, FPS, device) for x in (a, b)))}

    def _drive(self, memory: Memory, laps: Tour, seed: int) -> tuple[np.ndarray, np.ndarray]:
        start, told = self.seen * FPS, self.poses == "true"
        past = laps.frames[:, :start], laps.keys[:, :start], laps.poses[:, :start] if told else None
        drive, frames, errors = memory.start(*past, seed, self.random), [], []
        for row in range(start - 1, laps.keys.shape[1] - 2, 2):
            pose = laps.poses[:, row + 2]
            frames.append(drive.step(laps.keys[:, row : row + 2], pose if told else None))
            errors.append(np.linalg.norm(drive.poses[:, :2].cpu().numpy() - pose[:, :2], axis=1))
        return np.concatenate(frames, 1), 1000 * np.mean(errors, 0)


@lru_cache(maxsize=1)
def _tours(clips: range, frames: int) -> Tour:
    """All their cars in one batch."""
    return Tour(*map(np.concatenate, zip(*(tour(seed, frames) for seed in clips), strict=True)))


def stage(scale: str, after: tuple[int, ...] = (0, 2)) -> MemoryStage:
    world = one_view(scale, previous=0)
    return MemoryStage(
        net=MemoryConfig(world=world, after=tuple(n for n in after if n < world.stack.layers)),
        fit=schedule(scale, 1600, 12, 0.004, muon=True),
        matches={"smoke": 1, "cpu": 64, "gpu": 512}[scale],
        seconds=2 if scale == "smoke" else 12,
    )


def memory(scale: str) -> Experiment:
    arms = {"none": Arm(further=(stage(scale, ()),))}
    for source, suffix in (("true", ""), ("probe", ", probed")):
        for name in ("random", "retrieval"):
            prompt = {"poses": source, "random": name == "random"}
            arms[name + suffix] = Arm(further=(stage(scale),), prompt=prompt)

    def gain(says: str, arm: str, other: str, score: str = "psnr", **more: Any) -> Claim:
        sign = 1 if score == "psnr" else -1
        return Claim(says, {(arm, score): sign, (other, score): -sign}, **more)

    claims = (
        gain("With memory, revisits are nearer to the truth.", "retrieval", "none"),
        gain("They look more like it.", "retrieval", "none", "perceptual"),
        gain("And more real.", "retrieval", "none", "frames"),
        gain("Retrieval beats memories drawn by lot.", "retrieval", "random"),
        gain("Our target: 2 dB.", "retrieval", "none", above=TARGET, aside=True),
        gain(
            "With the probe's poses, memory still helps.", "retrieval, probed", "none", aside=True
        ),
        gain("And retrieval beats the lot.", "retrieval, probed", "random, probed", aside=True),
    )
    return Experiment(
        name="memory",
        paper="Algorithm 1 (WorldMem)",
        scale=scale,
        baseline=load_recipe(scale),
        arms=arms,
        measure=Revisits(seen=1, seconds=1) if scale == "smoke" else Revisits(),
        clips={"smoke": 2, "cpu": 16, "gpu": 64}[scale],
        claims=claims,
        notes=(
            "True poses come from the simulator, and tell the model where it is as well as what to "
            "recall. The probed arms get pixels and keys alone. All arms with memory are one "
            "model, which was trained on retrieved latents and true poses.",
        ),
    )
