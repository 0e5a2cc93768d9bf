"""The colour probe: which keys were pressed in eight frames of one view of the table?

The paper's probe is a trained head on a frozen DINOv3-B. This one is a trained head on the colour
finder. It learnt from random keys alone, so it cannot guess a key from what a bot would do.
`Space` needs no training, since it shows as a halo.
"""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from miralib.errors import MiraError
from miralib.metrics import action_probe
from miralib.metrics.action_probe import WINDOW
from miralib.table import layout
from miralib.table.finder import RADIUS, find_bodies, find_halos
from miralib.table.layout import BLOW, KEYS, PIXEL, VIEW_SIZE
from miralib.table.physics import CUSHION, RAIL_CUSHION

WEIGHTS = action_probe.WEIGHTS.with_name("colour_probe.safetensors")
FEATURES, WIDTH = 2 * (WINDOW - 1) + 6 * WINDOW, 96
UNSEEN = -1e3  # the score of every key in a window that has lost the player's own disc


def motion(places: np.ndarray) -> np.ndarray:
    """A view's bodies by role, [..., WINDOW, 5, 2], to what the head reads, [..., FEATURES].

    That is how its own disc moves, and how near it is to the rail, the puck and the other discs,
    which all push it.
    """
    own, near = places[..., 1, :], RADIUS[1] + 1  # it looks a pixel beyond each cushion
    inner = np.array([layout.HALF_LENGTH, layout.HALF_WIDTH]) / PIXEL - layout.CORNER / PIXEL
    outwards, away = own - own.clip(-inner, inner), own[..., None, :] - places
    rail = _resized(outwards, _length(outwards) - (layout.CORNER - RAIL_CUSHION) / PIXEL + near)
    pushes = _resized(away, RADIUS[:, None] + CUSHION / PIXEL + near - _length(away))
    steps = np.diff(own, axis=-2).clip(-3, 3)  # a kickoff's jump is no motion
    parts = steps, rail, pushes[..., 0, :], pushes[..., 2:, :].sum(-2)
    return np.concatenate([x.reshape(*own.shape[:-2], -1) for x in parts], -1, dtype=np.float32)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1, keepdims=True)


def _resized(vectors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """It is zero where a length is negative, or a body is missing."""
    return np.nan_to_num(vectors / _length(vectors).clip(1e-6) * lengths.clip(0))


class ColourProbe(nn.Module):
    key_names = KEYS

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(FEATURES, WIDTH), nn.GELU()),
            *(nn.Linear(WIDTH, WIDTH), nn.GELU()),
            nn.Linear(WIDTH, BLOW),
        )

    def forward(self, features: Tensor) -> Tensor:
        """`motion` [..., FEATURES] to the logits [..., 5] of all keys but `Space`."""
        return self.layers(features)

    @torch.no_grad()
    def read(self, frames: np.ndarray) -> np.ndarray:
        """Uint8 [..., T, 48, 80, 3] to scores [..., T - 7, 6] that rank each key's windows."""
        shape = np.shape(frames)
        if len(shape) < 4 or shape[-3:] != (*VIEW_SIZE, 3) or shape[-4] < WINDOW:
            raise MiraError(
                f"The colour probe reads frames [..., T, {VIEW_SIZE[0]}, {VIEW_SIZE[1]}, 3], "
                f"with a T of {WINDOW} or more, not {list(shape)}."
            )
        video = np.asarray(frames)[None]  # each is read as a first view, which has no mirror
        places = find_bodies(video)[0]
        windows = np.moveaxis(sliding_window_view(places, WINDOW, -3), -1, -3)
        logits = self(torch.from_numpy(motion(windows))).numpy()
        halos = find_halos(video[0], places[..., 1, :])
        blown = sliding_window_view(halos[..., 1:], WINDOW - 1, -1).max(-1, keepdims=True)
        lost = np.isnan(windows[..., 1, :]).any((-2, -1))[..., None]
        return np.where(lost, UNSEEN, np.concatenate([logits, blown], -1))


@cache
def colour_probe() -> ColourProbe:
    return action_probe.load_probe(WEIGHTS, ColourProbe).requires_grad_(False)
