"""Clips whose scoreboard, and whether they are a replay, are drawn at random.

In real matches the score goes with the clock, and a decoder learns that: late in a match it draws
a 0 as a 5. It also takes the replay's banner from the latent, which may have lost it. In these
clips only the marks can tell it what to draw.
"""

import numpy as np
import torch
from torch import Tensor

from miralib import bodies as B
from miralib import ranks
from miralib.arena import hud
from miralib.guide.marks import Marks
from miralib.guide.scoreboard import MATCH
from miralib.guide.sketch import BOARD
from miralib.labels import HUD_LABEL

REPLAYED = 0.25  # the share of clips that are given the banner


def with_random_boards(
    marks: Marks, state: Tensor, frames: Tensor, masks: Tensor
) -> tuple[Tensor, Tensor]:
    """Copies of `state` [B, T, 7, FIELDS] and of its uint8 `frames` [B, T, 2, H, W, 3].

    `masks` [B, T, 2, H, W] are the labels of those frames.
    """
    state, frames = state.float().clone(), frames.clone()
    luck = ranks.rand(len(state), 1, 4, device=state.device)
    since = frames.shape[2] * torch.arange(state.shape[1], device=state.device)[:, None]
    board = state[:, :, BOARD]
    board[..., B.SCORE] = (10 * luck[..., :2]).floor()
    board[..., B.PLAYED] = (MATCH * luck[..., 2:3]).floor() + since
    board[..., B.REPLAYING] = board[..., B.REPLAYING].maximum(luck[..., 3:] < REPLAYED)

    readings = marks.read(state.flatten(0, 1)).tolist()
    replays = board[..., B.REPLAYING].expand(frames.shape[:3]).flatten().tolist()
    height = frames.shape[3]
    for picture, labels, digits, replay in zip(
        frames.flatten(0, 2), masks.flatten(0, 2), readings, replays, strict=True
    ):
        drawn = picture.cpu().numpy()
        if replay:  # it has no boost gauge, so the floor above that takes its place
            gauge = (labels[height // 2 :] == HUD_LABEL).cpu().numpy()
            drawn[height // 2 :][gauge] = np.roll(drawn, 9, 0)[height // 2 :][gauge]
            hud.paste_banner(drawn)
        _, blue, minutes, tens, seconds, _, orange = digits
        hud.paste_scoreboard(drawn, [blue, orange], 60 * minutes + 10 * tens + seconds)
        picture.copy_(torch.from_numpy(drawn))
    return state, frames
