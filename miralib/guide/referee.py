"""What primed latents show of the match as a whole: its scoreboard, and whether play is on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib.codec import CodecConfig
from miralib.guide.network import Network
from miralib.guide.scoreboard import BLANK, DIGITS, MATCH, clock_digits

SURE = 0.9  # of a score, before a change in it is taken for a goal
LIKELY = 0.7  # of each digit of the score. With less, the reading is doubtful.
RECENT = 8  # latents that the scoreboard is read from
SCORE_DIGITS, CLOCK_DIGITS = [0, 1, 5, 6], [2, 3, 4]
WORST = -8.0  # the most that one misread digit counts against a time, as a logarithm


class Ruling(NamedTuple):
    legible: Tensor  # bool [B]: the views have the arena's scoreboard
    stopped: Tensor  # bool [B, T]: a goal has been scored, and the next kickoff has not come
    score: Tensor  # [B, 2], at the last latent
    played: Tensor  # [B, 1]: the frames for which the clock has run by then
    doubtful: Tensor  # bool [B]: the score may be misread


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
        certainty, read = evidence[:, :, SCORE_DIGITS].max(-1)
        sure = (certainty.exp() > SURE).all(-1)
        changed = (read[:, 1:] != read[:, :-1]).any(-1) & sure[:, 1:] & sure[:, :-1]

        scenes = self.read_scene(z) > 0
        # The views may all face away from a goal, but its score shows. And once one has begun,
        # play stays stopped for longer than these latents last.
        scored = (scenes[..., 0] | F.pad(changed, (1, 0)))[:, -RECENT:].cummax(1).values
        stopped = scenes.any(-1)
        stopped[:, -1] |= scored[:, -1]

        since = (scored == scored[:, -1:])[..., None, None]  # the latents with the last score
        chances = logits.softmax(-1).mean(2)[:, -RECENT:, SCORE_DIGITS]
        chance, best = ((chances * since).sum(1) / since.sum(1)).max(-1)
        tens, units = (best % BLANK).unflatten(1, (2, 2)).unbind(-1)
        return Ruling(
            legible=present[:, -1].mean(-1) > 0,
            stopped=stopped,
            score=(10 * tens + units).float(),
            played=self._played(evidence[:, -RECENT:, CLOCK_DIGITS]),
            doubtful=chance.amin(1) < LIKELY,
        )

    def _played(self, clock: Tensor) -> Tensor:
        """The time [B, 1] that best fits the evidence for the clock's digits, [B, T, 3, BLANK + 1].

        A tick within the clip gives the part of a second too. Overtime looks like any other time.
        """
        times = torch.arange(MATCH + 1, device=clock.device)
        ago = self.stride * torch.arange(clock.shape[1], device=clock.device).flip(0)
        shown = clock_digits((times - ago[:, None])[..., None]).mT  # [T, 3, times]
        fits = clock.gather(-1, shown.expand(len(clock), -1, -1, -1)).sum((1, 2))
        return fits.argmax(-1, keepdim=True).float()
