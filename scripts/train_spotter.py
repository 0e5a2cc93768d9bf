"""Teach the spotter on rendered views, damaged in the ways that generated frames are."""

import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageFilter
from torch import Tensor, nn
from tqdm.auto import tqdm

from miralib.arena import WORLD_VERSION, Match
from miralib.arena.field import VIEW_SIZE
from miralib.codec import to_pixels
from miralib.config import changed
from miralib.data.checks import whole
from miralib.data.generate import match_seed
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, HUD_LABEL
from miralib.metrics.spotter import BEARINGS, WEIGHTS, Spotter, poses_by_bearing
from miralib.metrics.spotter_check import paint_out, true_poses
from miralib.metrics.spotter_geometry import OBJECTS
from miralib.store import write_tensors
from miralib.training.loop import Report, fit
from miralib.training.optimiser import FitConfig, Muon

DATA_SEED = 7  # world models train on 0
FRAMES, EVERY = 600, 4  # of each match
FIT = FitConfig(
    steps=1,
    batch=1,
    learning_rate=6e-3,
    warmup=20,
    decay=0.7,
    weight_decay=0.05,
    clip_norm=1e9,
    ema=0,
)


class Views(NamedTuple):
    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # uint8 [N, H, W], without the HUD
    poses: np.ndarray  # [N, 4]: the car's x and y, the camera's z, and its yaw


def render(matches: int) -> Views:
    """Views of play, goals and countdowns. A replay has another camera, and is left out."""
    most, count = 4 * matches * FRAMES // EVERY, 0
    frames, masks = (np.empty((most, *VIEW_SIZE, *rest), np.uint8) for rest in ((3,), ()))
    poses = np.empty((most, 4), np.float32)
    for number in tqdm(range(matches), "rendering"):
        match = Match(match_seed(DATA_SEED, number))
        for frame in range(FRAMES):
            if frame % EVERY == 0 and match.phase != "replay":
                rows = slice(count, count := count + 4)
                frames[rows], masks[rows] = match.render_with_masks()
                masks[rows] %= HUD_LABEL
                poses[rows] = true_poses(match)
            match.step()
    return Views(frames[:count], masks[:count], poses[:count])


def damage(frame: np.ndarray, rng: Random) -> np.ndarray:
    """Uint8 [H, W, 3], perhaps blurred, rippled and compressed. One in five is left alone."""
    picture, size = Image.fromarray(frame), frame.shape[:2]
    if rng.random() < 0.2:
        return frame
    if rng.random() < 0.4:
        chance = np.random.default_rng(rng.getrandbits(32))
        cells = chance.normal(0, 0.4, (2, 1, size[0] // 8, 14))
        shift = F.interpolate(torch.tensor(cells).float(), size, mode="bilinear")[:, 0]
        grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, *size], align_corners=False)
        grid += shift.permute(1, 2, 0) * 2 / torch.tensor(size[::-1])
        pixels = torch.from_numpy(frame).permute(2, 0, 1)[None].float()
        bent = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
        picture = Image.fromarray(bent[0].permute(1, 2, 0).round().byte().numpy())
    if rng.random() < 0.6:
        picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 1.1)))
    if rng.random() < 0.5:
        picture.save(file := io.BytesIO(), "JPEG", quality=rng.randint(25, 90))
        return np.array(Image.open(file))
    return np.array(picture)


def rearranged(views: Views, number: int, rng: Random) -> tuple[np.ndarray, np.ndarray]:
    """A view and its mask, perhaps with an object painted out, or pasted in from another view.

    So neither a shadow, nor a usual place, nor there being one ball already is evidence.
    """
    frame, mask = views.frames[number].copy(), views.masks[number].copy()
    for chance, label in ((0.15, BALL_LABEL), (0.15, BALL_LABEL + rng.randrange(1, OBJECTS))):
        if rng.random() < chance and (where := mask == label).any():
            frame, mask[where] = paint_out(frame, where), 0
    for label in (BALL_LABEL, BALL_LABEL + rng.randrange(OBJECTS)):
        if rng.random() < 0.4:
            other = rng.randrange(len(views.frames))
            rows, columns = np.nonzero(views.masks[other] == label)
            down, across = rows + rng.randint(-4, 8), columns + rng.randint(-30, 30)
            fits = (down >= 0) & (down < len(mask)) & (across >= 0) & (across < mask.shape[1])
            frame[down[fits], across[fits]] = views.frames[other, rows[fits], columns[fits]]
            mask[down[fits], across[fits]] = label
    return frame, mask


def _noisy(frames: np.ndarray) -> Tensor:
    """Uint8 [N, H, W, 3] to pixels [N, 3, H, W], with shifted colours, blotches and grain."""
    pixels, count = to_pixels(torch.from_numpy(frames)).permute(0, 3, 1, 2), len(frames)
    strength, size = torch.rand(count, 1, 1, 1), frames.shape[1:3]
    blotches = 0.05 * torch.randn(count, 3, size[0] // 8, 14) + 0.04 * torch.randn(count, 3, 1, 1)
    blotches = (strength * blotches).contiguous(memory_format=torch.channels_last)
    pixels *= 1 + 0.08 * strength * torch.randn(count, 1, 1, 1)
    pixels += F.interpolate(blotches, size, mode="bilinear")
    grain = torch.randn(1, *size, 3).permute(0, 3, 1, 2)
    return pixels.addcmul_(grain, 0.07 * torch.rand(count, 1, 1, 1) ** 2)


def label_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy that counts for more on and around a small object, and Dice for each object."""
    logs, labels = logits.log_softmax(1), masks[:, None].long()
    truth = torch.zeros_like(logs).scatter_(1, labels, 1.0)
    areas = truth.sum((2, 3))
    weights = (400 / (areas + 10)).gather(1, labels.flatten(1)).view_as(labels)
    entropy = -(logs.gather(1, labels) * (1 + F.max_pool2d(weights, 5, 1, 2))).mean()
    belief = logs.exp()
    both, either = (belief * truth).sum((2, 3)), belief.sum((2, 3)) + areas
    return 5 * entropy + (1 - (2 * both + 4) / (either + 4))[:, 1:].mean()


def pose_loss(outputs: Tensor, poses: Tensor) -> Tensor:
    """The two bearings on either side of the true yaw share the answer, and must guess the pose."""
    step = math.tau / BEARINGS
    off = (poses[:, 3:] - step * torch.arange(BEARINGS) + math.pi) % math.tau - math.pi
    near = (1 - off.abs() / step).clamp(min=0)
    error = poses_by_bearing(outputs) - poses[:, None]
    turn = (error[..., 3] + math.pi) % math.tau - math.pi
    miss = error[..., :2].norm(dim=-1) / 500 + error[..., 2].abs() / 500 + 4 * turn.abs()
    return F.cross_entropy(outputs[..., 0], near) + (near * miss).sum(1).mean()


def teach(
    network: nn.Module, loss: Callable[[int], Tensor], steps: int, batch: int, seed: int
) -> None:
    """Muon for the inner layers, with each kernel as a matrix, and AdamW for the rest.

    `loss` takes the size of a batch.
    """
    cfg = changed(FIT, {"steps": steps, "batch": batch, "seed": seed})

    def matrix(x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(1)  # a view of a kernel that is stored channels last

    def lend_gradients(*_: object) -> None:
        for flat, p in zip(matrices, inner, strict=True):
            flat.grad = matrix(p.grad)

    def reported(step: int) -> tuple[Tensor, Report]:
        value = loss(batch)
        return value, {"loss": value.detach()}

    named = dict(network.named_parameters())
    inner = [named.pop(name) for name in list(named) if named[name].ndim > 1 and "head" not in name]
    matrices = [matrix(p.detach()) for p in inner]
    adam = torch.optim.AdamW(named.values(), cfg.learning_rate, weight_decay=0.0, fused=True)
    muon = Muon(matrices, cfg, torch.float32)
    muon.register_step_pre_hook(lend_gradients)
    fit(network, reported, cfg, solvers=[adam, muon])


def teach_labels(network: nn.Module, views: Views, steps: int, seed: int) -> None:
    """On strips of half a view, mostly near the horizon, where the small objects are."""
    rng = Random(seed)

    def strip() -> tuple[np.ndarray, np.ndarray]:
        frame, mask = rearranged(views, rng.randrange(len(views.frames)), rng)
        rows = slice(top := rng.choice([0, 0, 0, 3, 5, 8, 12, 21, 32]), top + 32)
        return damage(frame[rows], rng), mask[rows]

    def loss(batch: int) -> Tensor:
        frames, masks = map(np.stack, zip(*(strip() for _ in range(batch)), strict=True))
        return label_loss(network(_noisy(frames)), torch.from_numpy(masks))

    teach(network, loss, steps, 16, seed)


def teach_poses(network: nn.Module, views: Views, steps: int, seed: int) -> None:
    """Damages `views` in place, and only once: that costs as much as learning from them."""
    rng = Random(seed)
    for frame in views.frames:
        frame[:] = damage(frame, rng)

    def loss(batch: int) -> Tensor:
        picks = torch.randint(len(views.frames), (batch,)).numpy()
        outputs = network(_noisy(views.frames[picks]))
        return pose_loss(outputs, torch.from_numpy(views.poses[picks]))

    teach(network, loss, steps, 64, seed)


def train(
    out: Path = WEIGHTS,
    matches: int = 80,
    label_steps: int = 2400,
    pose_steps: int = 1000,
    seed: int = 0,
) -> None:
    """Train a spotter. The one in the package had the default settings.

    Args:
        out: The file to write.
        matches: How many half-minute matches to render. Each takes 17 MB of memory.
        label_steps: Updates of the network that finds the ball and the cars.
        pose_steps: Updates of the network that finds the camera.
        seed: Of the weights, the batches and the damage.
    """
    counts = {"matches": matches, "label_steps": label_steps, "pose_steps": pose_steps}
    about = {name: whole(name, count, 1) for name, count in counts.items()}
    about |= {"seed": whole("seed", seed, 0), "world_version": WORLD_VERSION}
    torch.manual_seed(seed)
    spotter, views = Spotter(), render(matches)
    teach_labels(spotter.labeller, views, label_steps, seed)
    teach_poses(spotter.surveyor, views, pose_steps, seed)
    write_tensors(out, {name: x.half() for name, x in spotter.state_dict().items()}, about)


if __name__ == "__main__":
    try:
        tyro.cli(train)
    except MiraError as error:
        sys.exit(str(error))
