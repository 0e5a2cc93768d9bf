"""Train the action probe on rendered matches. docs/instruments.md has the commands."""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from miralib.arena import FPS, Match
from miralib.arena.physics import Snapshot
from miralib.data.checks import positive, whole
from miralib.data.generate import match_seed
from miralib.disk_cache import cached
from miralib.errors import MiraError
from miralib.keys import JUMP, SLIDE, E, Q, S
from miralib.metrics.action_probe import MIRRORED, WINDOW, ActionProbe, glimpse, load_probe, pressed
from miralib.store import read_tensors, write_tensors
from miralib.training.loop import Report, fit
from miralib.training.optimiser import FitConfig

DATA_SEED = 7  # the world model trains on dataset 0
RARE = {S: 1.0, Q: 1.5, E: 1.5, JUMP: 2.0, SLIDE: 1.0}  # added to a window's weight of 1
MIRRORED_MOTION = torch.tensor([1, -1, 1, -1, 1, -1, 1, -1, 1, 1, 1, 1])
SAVE_EVERY = 200  # steps
DECAY = 0.6  # the last share of the steps, over which the rate falls to nothing


class Footage(NamedTuple):
    """The frames of play of one match, one view after another."""

    car: Tensor  # uint8 [N, 32, 32, 3]
    scene: Tensor  # uint8 [N, 32, 56, 1]
    keys: Tensor  # bool [N, 9]
    motion: Tensor  # [N, MOTIONS]
    frame: Tensor  # [N]: the number in the match, which jumps at a cut


def motion(now: Snapshot) -> np.ndarray:
    """[4, MOTIONS]: velocity, spin and the way up in each car's axes; height, ground, flame."""
    axes = now.axes[1:]
    velocity, spin = (np.einsum("pij,pj->pi", axes, v[1:]) for v in (now.velocity, now.spin))
    height = np.log1p(now.position[1:, 2].clip(0) / 50)
    turning = velocity / [600, 300, 300], spin / 1.5, 3 * (axes[:, :, 2] - [0, 0, 1]).clip(-1)
    return np.column_stack([*turning, height, now.on_ground, now.boosting])


def film(frames: int, seed: int) -> dict[str, Tensor]:
    """The parts of `Footage`, for the first `frames` of a match."""
    match, rows = Match(seed), []
    while match.frame < frames:
        if match.phase == "play":
            facts = match.bot_keys(), motion(match.state).astype("f4"), np.full(4, match.frame)
            seen = glimpse(torch.from_numpy(match.render()))
            rows.append((*(part.clone() for part in seen), *map(torch.from_numpy, facts)))
        match.step()
    return Footage(*(torch.stack(x, 1).flatten(0, 1) for x in zip(*rows, strict=True)))._asdict()


def chances(match: Footage) -> Tensor:
    """How often to draw the window that starts at each frame, [N - 7]: never across a cut."""
    unbroken = (match.frame.diff() == 1).unfold(0, WINDOW - 1, 1).all(1)
    down = torch.from_numpy(pressed(match.keys.numpy()))
    return unbroken * (1 + down[:, list(RARE)].float() @ torch.tensor(list(RARE.values())))


def worn(levels: Tensor) -> Tensor:
    """Uint8 [B, T, H, W, colours] as floats, with every other window blurred and noisy.

    The probe must read reconstructions and rollouts too, and may not learn from any one codec.
    """
    x = levels.float()
    some = x[::2]
    amount = torch.rand(len(some), 1, 1, 1, 1)
    for axis in (2, 3):
        ahead = some.diff(dim=axis) * (amount / 3)
        some.narrow(axis, 0, ahead.shape[axis]).add_(ahead)
        some.narrow(axis, 1, ahead.shape[axis]).sub_(ahead)
    some += (torch.rand(some.shape) - 0.5) * 12 * torch.rand_like(amount)
    return x


def batch_loss(probe: ActionProbe, windows: list[Footage]) -> Tensor:
    """The second half of the windows are seen in a mirror."""
    car, scene, keys, moves, _ = (torch.stack(part) for part in zip(*windows, strict=True))
    half = slice(len(windows) // 2, None)
    car[half], scene[half] = car[half].flip(-2), scene[half].flip(-2)
    keys[half], moves[half] = keys[half][..., MIRRORED], moves[half] * MIRRORED_MOTION
    anywhere, each, guess = (part[:, 0] for part in probe(worn(car), worn(scene)))
    causes = keys[:, :-1].float()
    return (
        F.binary_cross_entropy_with_logits(anywhere, causes.amax(1))
        + F.binary_cross_entropy_with_logits(each, causes)
        + F.smooth_l1_loss(guess, moves[:, 1:], beta=0.3)
    )


def train(
    out: Path,
    steps: int = 2000,
    matches: int = 100,
    seconds: float = 30,
    batch: int = 64,
    learning_rate: float = 4e-3,
    start: Path | None = None,
    stop: int | None = None,
) -> None:
    """Train an action probe, and write it to `out` every 200 steps and at the end.

    Args:
        out: The safetensors file to write.
        steps: The number of updates.
        matches: The number of matches to learn from. Each takes 0.3 MB a second, on disk and
            in memory.
        seconds: The length of each match.
        batch: Windows in an update.
        learning_rate: It falls to nothing over the last 60% of the steps.
        start: A probe to train further, finished or not. It may be `out`.
        stop: Leave off after this many of the steps.
    """
    steps, batch = whole("steps", steps, 1), whole("batch", batch, 2)
    matches, frames = whole("matches", matches, 1), round(positive("seconds", seconds) * FPS)
    rate = positive("learning_rate", learning_rate)
    stop = steps if stop is None else min(whole("stop", stop, 1), steps)
    if frames < FPS:
        raise MiraError(f"seconds must be 1 or more, not {seconds}.")
    stages = read_tensors(start)[1] if start else []
    stage = {"matches": matches, "seconds": seconds, "batch": batch, "learning_rate": rate}
    falling = max(0.0, stop - (1 - DECAY) * steps)  # of the steps before `stop`
    cfg = FitConfig(
        steps=stop,
        batch=batch,
        learning_rate=rate,
        warmup=steps // 50,
        decay=falling / stop,
        final_rate=max(0.0, 1 - falling / (DECAY * steps)),
        weight_decay=0.1,
        ema=0,
        muon=True,
        seed=len(stages),  # so a later stage draws other windows
    )
    torch.manual_seed(cfg.seed)
    probe = load_probe(start) if start else ActionProbe()
    seeds = (match_seed(DATA_SEED, number) for number in range(matches))
    files = cached("action_probe", partial(film, frames), seeds)
    data = [Footage(**read_tensors(path)[0]) for path in files]
    weights = [chances(match) for match in data]
    places = [(match, at) for match, w in zip(data, weights, strict=True) for at in range(len(w))]
    draws = torch.multinomial(torch.cat(weights), steps * batch, True).view(steps, batch)

    def save(done: int) -> None:
        halves = {name: value.half() for name, value in probe.state_dict().items()}
        write_tensors(out, halves, [*stages, stage | {"steps": done}])

    def loss(step: int) -> tuple[Tensor, Report]:
        if step and step % SAVE_EVERY == 0:
            save(step)
        chosen = (places[index] for index in draws[step].tolist())
        windows = [Footage(*(part[at : at + WINDOW] for part in m)) for m, at in chosen]
        value = batch_loss(probe, windows)
        return value, {"loss": value.detach()}

    fit(probe, loss, cfg)
    save(stop)


if __name__ == "__main__":
    try:
        tyro.cli(train)
    except MiraError as error:
        sys.exit(str(error))
