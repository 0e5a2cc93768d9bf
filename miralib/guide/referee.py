"""What primed latents show of the match as a whole: its scoreboard, and whether play is on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from miralib.codec import CodecConfig
from miralib.guide.network import Network
from miralib.guide.scoreboard import BLANK, DIGITS, MATCH, clock_digits

SURE = 0.9  # of a score, before a change in it is taken for a goal
WORST = -8.0  # the most that one misread digit counts against a time, as a logarithm


class Ruling(NamedTuple):
    legible: Tensor  # bool [B]: the views have the arena's scoreboard
    stopped: Tensor  # bool [B, T]: a goal has been scored, and the next kickoff has not come
    score: Tensor  # [B, 2], at the last latent
    played: Tensor  # [B, 1]: the frames for which the clock has run by then


class Referee(nn.Module):
    def __init__(self, codec: CodecConfig, width: int, layers: int) -> None:
        super().__init__()
        (rows, columns), self.stride = codec.grid, codec.time_stride
        self.board = Network(columns * codec.channels, DIGITS * (BLANK + 1) + 1, width, layers)
        self.scene = Network(rows * columns * codec.channels, 2, width // 2, layers)

    def read_board(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for the top row of a latent, [..., columns, channels].

        They are of each digit [..., DIGITS, BLANK + 1], and that there is a scoreboard at all.
        """
        logits = 4 * self.board(row.flatten(-2))
        return logits[..., 1:].unflatten(-1, (DIGITS, -1)), logits[..., 0]

    def read_scene(self, z: Tensor) -> Tensor:
        """[B, T, P, ...] to the logits [B, T, 2] of a goal's celebration and of a replay.

        One view that shows a goal is enough.
        """
        return (4 * self.scene(z.flatten(-3))).logsumexp(2)

    def forward(self, z: Tensor) -> Ruling:
        """`z` is [B, T, P, rows, columns, channels]."""
        logits, present = self.read_board(z[:, :, :, 0])
        evidence = logits.log_softmax(-1).mean(2).clamp(min=WORST)  # [B, T, DIGITS, BLANK + 1]
        blue, clock, orange = evidence.split([2, 3, 2], 2)
        goals = torch.stack([blue, orange], 2)
        certainty, read = goals.max(-1)
        sure = (certainty.exp() > SURE).flatten(2).all(-1)
        changed = (read[:, 1:] != read[:, :-1]).flatten(2).any(-1) & sure[:, 1:] & sure[:, :-1]

        stopped = (self.read_scene(z) > 0).any(-1)
        # The views may all face away from a goal, but its score shows, and it lasts for a second.
        stopped[:, -1] |= changed[:, -8:].any(1)
        best = torch.where(stopped[:, -1, None, None], read[:, -1], goals[:, -8:].sum(1).argmax(-1))
        score = 10 * (best[..., 0] % BLANK) + best[..., 1] % BLANK
        legible = present[:, -1].mean(-1) > 0
        return Ruling(legible, stopped, score.float(), self._played(clock[:, -8:]))

    def _played(self, clock: Tensor) -> Tensor:
        """The time [B, 1] that best fits the evidence for the clock's digits, [B, T, 3, BLANK + 1].

        A tick within the clip gives the part of a second too. Overtime looks like any other time.
        """
        times = torch.arange(MATCH + 1, device=clock.device)
        ago = self.stride * torch.arange(clock.shape[1], device=clock.device).flip(0)
        shown = clock_digits((times - ago[:, None])[..., None]).mT  # [T, 3, times]
        fits = clock.gather(-1, shown.expand(len(clock), -1, -1, -1)).sum((1, 2))
        return fits.argmax(-1, keepdim=True).float()
