"""What primed frames show of the match as a whole: its scoreboard, and whether play is on.

The scoreboard is read from the pixels, since a latent keeps too little of a digit.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.arena.hud_reading import ILLEGIBLE, read_scoreboard, shows_replay
from miralib.codec import CodecConfig
from miralib.guide.network import Network
from miralib.guide.scoreboard import MATCH, REPLAY, clock_seconds
from miralib.stream.conditioner import Unreadable

# In levels of 255. Digits within the first are sure, and beyond the second there is no scoreboard.
SHARP, BLURRED = 20, 45
PLAIN = 4.0  # the logit above which a ball is no blast


class Ruling(NamedTuple):
    stopped: Tensor  # bool [B, T]: a goal has been scored, and the next kickoff has not come
    score: Tensor  # [B, 2], at the last latent
    played: Tensor  # [B, 1]: the frames for which the clock has run by then
    doubtful: bool  # a scoreboard is blurred, and so may be misread


class Referee(nn.Module):
    def __init__(self, codec: CodecConfig, width: int, layers: int) -> None:
        super().__init__()
        self.stride = codec.time_stride
        self.scene = Network(codec.grid[0] * codec.grid[1] * codec.channels, 2, width, layers)

    def read_scene(self, z: Tensor) -> Tensor:
        """[B, T, P, ...] to the logits [B, T, 2] of a goal's celebration and of a replay.

        One view that shows a goal is enough.
        """
        return (4 * self.scene(z.flatten(-3))).logsumexp(2)

    def forward(self, z: Tensor, frames: np.ndarray | None, ball: Tensor) -> Ruling:
        """`z` is [B, T, P, ...], and `frames` uint8 [B, P, F, H, W, 3] end where it does.

        `ball` [B, T] is the logit that a view shows the ball, which a goal would have taken away.
        With no frames, `z` is an opening: play is on, and the match has only begun.
        """
        if frames is None:
            score, played = z.new_zeros(len(z), 3, dtype=torch.float32).split(2, 1)
            return Ruling(z.new_zeros(z.shape[:2], dtype=torch.bool), score, played, False)
        # All views have the same scoreboard. One that changed within REPLAY frames stopped play.
        views = frames[:, :, -REPLAY:].mean(1, dtype=np.float32)
        sure, likely = (read_scoreboard(views, x, compressed=True) for x in (SHARP, BLURRED))
        boards = torch.from_numpy(np.where(sure == ILLEGIBLE, likely, sure)).to(z.device)
        if (boards[:, -1] == ILLEGIBLE).any():
            raise Unreadable(
                "The guide finds no scoreboard of the arena in the frames that it was primed on, "
                "so the transformer plays without it."
            )
        score, legible = boards[:, -1, ::2], torch.from_numpy(sure != ILLEGIBLE).to(z.device)
        scored = ((boards[..., ::2] != score[:, None]).any(-1) & legible[..., 0]).any(1)

        celebrating, replaying = (self.read_scene(z) > 0).unbind(-1)
        celebrating = celebrating & (ball < PLAIN)
        banners = torch.from_numpy(shows_replay(views)).to(z.device)
        banners = F.pad(banners, (self.stride * z.shape[1] - banners.shape[1], 0))
        replaying = replaying | banners[:, self.stride - 1 :: self.stride]
        # The views may have turned away from a goal. Play then stays stopped until a replay ends.
        replay_follows = replaying.flip(1).cummax(1).values.flip(1)
        stopped = celebrating | replaying
        stopped[:, -1] |= (celebrating & ~replay_follows).any(1) | (scored & legible[:, -1, 0])
        return Ruling(stopped, score.float(), _played(boards[..., 1]), not legible[:, -1].all())


def _played(clock: Tensor) -> Tensor:
    """The first time [B, 1] that best fits the seconds on the `clock` [B, F] of each frame.

    A tick within those frames gives the part of a second too, and tells overtime from regular time.
    """
    times = torch.arange(2 * MATCH, device=clock.device)
    ago = torch.arange(clock.shape[1], device=clock.device).flip(0)
    fits = clock_seconds(times - ago[:, None]) == clock[..., None]  # [B, F, times]
    return (fits.sum(1) * fits[:, -1]).argmax(-1, keepdim=True).float()
