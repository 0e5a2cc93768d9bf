"""The action probe: which keys were pressed in eight frames of one player's view?

The paper's probe is a head on a frozen DINOv3-B. That is too slow for a laptop, so this one is a
small network on frames and their differences. It has never seen a codec or a world model.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.arena import VIEW_SIZE
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.keys import BOOST, JUMP, KEYS, SLIDE, A, D, E, Q, S, W
from miralib.model import load_weights

WEIGHTS = PACKAGE / "weights" / "instruments" / "action_probe.safetensors"
WINDOW = 8  # frames, and so seven changes, which seven rows of keys caused
CAR = slice(32, 64), slice(40, 72)  # the chase camera keeps a player's own car here
MIRRORED = [W, D, S, A, E, Q, JUMP, BOOST, SLIDE]  # the keys that a mirror image shows
MOTIONS = 12  # values of the car's motion, which training asks for beside the keys
WIDTH = 128


def glimpse(frames: Tensor) -> tuple[Tensor, Tensor]:
    """What the probe sees of uint8 `frames` [..., 64, 112, 3], still as uint8.

    That is the car, sharp and in colour, [..., 32, 32, 3], and the scene in grey, [..., 32, 56, 1].
    """
    grey = F.avg_pool2d(frames.flatten(0, -4).float().mean(-1), 2).round().byte()
    return frames[..., *CAR, :], grey.unflatten(0, frames.shape[:-3])[..., None]


class Halve(nn.Linear):
    """A convolution of stride 2. Its weights are kept as a matrix, which Muon can train."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__(size * size * inputs, outputs)
        self.shape = outputs, size, size, inputs
        nn.init.kaiming_normal_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        """[N, inputs, H, W] to [N, outputs, H / 2, W / 2]."""
        return F.conv2d(
            x, self.weight.view(self.shape).permute(0, 3, 1, 2), self.bias, 2, 1
        ).relu_()


class Eye(nn.Module):
    """Reads each frame together with its difference from the one before."""

    def __init__(self, colours: int, widths: tuple[int, int, int], cells: int) -> None:
        super().__init__()
        a, b, c = widths
        self.layers = nn.Sequential(Halve(2 * colours, a, 4), Halve(a, b, 3), Halve(b, c, 3))
        self.out = nn.Linear(cells * c, WIDTH)

    def forward(self, levels: Tensor) -> Tensor:
        """[B, T, H, W, colours], from 0 to 255, to [B, T - 1, WIDTH]."""
        x = levels.float()
        change = x.diff(dim=1) / 16
        # Faint changes, such as those of the floor, count for nearly as much as strong ones.
        x = torch.cat([x[:, 1:] / 64 - 1.5, 2 * F.softsign(change)], -1)
        cells = self.layers(x.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return F.layer_norm(self.out(cells.flatten(1)), (WIDTH,)).unflatten(0, x.shape[:2])


class ActionProbe(nn.Module):
    key_names = KEYS

    def __init__(self) -> None:
        super().__init__()
        self.car, self.scene = Eye(3, (16, 48, 64), 4 * 4), Eye(1, (16, 32, 32), 4 * 7)
        self.join = nn.Linear(2 * WIDTH, WIDTH)
        self.places = nn.Parameter(torch.zeros(WINDOW - 1, WIDTH))
        self.gather = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in range(3))
        self.mix = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, 2 * len(KEYS) + MOTIONS)

    def forward(self, car: Tensor, scene: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a `glimpse` of frames [B, T, ...], three things for each of the N = T - 7 windows.

        They are the logits of the keys in the window, [B, N, 9], and for each of its seven
        changes the logits of the keys, [B, N, 7, 9], and the car's motion, [B, N, 7, MOTIONS].
        """
        x = self.join(F.gelu(torch.cat([self.car(car), self.scene(scene)], -1)))
        x = x.unfold(1, WINDOW - 1, 1).mT + self.places
        for gather, mix in zip(self.gather, self.mix, strict=True):
            y = F.pad(F.layer_norm(x, (WIDTH,)), (0, 0, 1, 1))
            y = torch.cat([y[:, :, :-2], y[:, :, 1:-1], y[:, :, 2:]], -1)
            x = x + mix(F.gelu(gather(y)))
        votes, each, motion = self.head(x).split([len(KEYS), len(KEYS), MOTIONS], -1)
        return votes.logsumexp(2), each, motion

    @torch.no_grad()
    def read(self, frames: np.ndarray) -> np.ndarray:
        """Uint8 [..., T, 64, 112, 3] to the logits [..., T - 7, 9] of the keys in each window."""
        shape = np.shape(frames)
        if len(shape) < 4 or shape[-3:] != (*VIEW_SIZE, 3) or shape[-4] < WINDOW or 0 in shape:
            raise MiraError(
                f"The action probe reads frames [..., T, {VIEW_SIZE[0]}, {VIEW_SIZE[1]}, 3], "
                f"with a T of {WINDOW} or more, not {list(shape)}."
            )
        views = np.asarray(frames).reshape(-1, 1, *shape[-4:])
        if views.dtype != np.uint8:
            raise MiraError(f"frames must be uint8, from 0 to 255, not {views.dtype}.")
        logits = []
        for view in views:
            seen = glimpse(torch.from_numpy(view.copy()).to(self.places.device))
            plain, mirrored = self(*(torch.cat([part, part.flip(-2)]) for part in seen))[0]
            logits.append((plain + mirrored[:, MIRRORED]) / 2)
        return torch.stack(logits).cpu().numpy().reshape(*shape[:-4], -1, len(KEYS))


def pressed(keys: np.ndarray) -> np.ndarray:
    """Key rows [..., T, 9] to what the probe should find in their frames, bool [..., T - 7, 9].

    A key counts if it is down in any of the seven rows that cause a change inside the window.
    """
    causes = np.asarray(keys, bool)[..., :-1, :]
    return np.lib.stride_tricks.sliding_window_view(causes, WINDOW - 1, -2).max(-1)


def load_probe(path: Path, kind: type[nn.Module] = ActionProbe) -> Any:
    """A probe of that `kind`, with the weights in `path`."""
    with torch.random.fork_rng(devices=[]):
        probe = kind()
    load_weights(probe, path)
    return probe


@cache
def shipped_probe() -> ActionProbe:
    return load_probe(WEIGHTS).requires_grad_(False)
