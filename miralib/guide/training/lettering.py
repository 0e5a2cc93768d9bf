"""Clips with a scoreboard that is drawn at random.

In real matches the score goes with the clock, and a decoder learns that: late in a match it draws
a 0 as a 5. In these clips only the marks can tell it what to draw. Scores stay under 10:
a wider scoreboard is rare in matches, and a decoder that is left as it is cannot learn to draw one.
"""

import torch
from torch import Tensor

from miralib import bodies as B
from miralib import ranks
from miralib.arena import hud
from miralib.guide.marks import Marks
from miralib.guide.scoreboard import MATCH
from miralib.guide.sketch import BOARD


def with_random_boards(marks: Marks, state: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of `state` [B, T, 7, FIELDS] and of its uint8 `frames` [B, T, 2, H, W, 3]."""
    state, frames = state.float().clone(), frames.clone()
    luck = ranks.rand(len(state), 1, 3, device=state.device)
    since = frames.shape[2] * torch.arange(state.shape[1], device=state.device)[:, None]
    board = state[:, :, BOARD]
    board[..., B.SCORE] = (10 * luck[..., :2]).floor()
    board[..., B.PLAYED] = (MATCH * luck[..., 2:]).floor() + since
    readings = marks.read(state.flatten(0, 1)).tolist()
    for picture, digits in zip(frames.flatten(0, 2), readings, strict=True):
        _, blue, minutes, tens, seconds, _, orange = digits
        panel = torch.from_numpy(hud.scoreboard([blue, orange], 60 * minutes + 10 * tens + seconds))
        height, width = panel.shape[:2]
        if (left := (picture.shape[1] - width) // 2) >= 0:  # as in the game, if it fits
            picture[:height, left : left + width] = panel
    return state, frames
