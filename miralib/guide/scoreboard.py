"""The rules that the guide is given: a goal counts, is shown again, and leads to a kickoff.

When a goal happens is learned, by the dynamics, and so is how all of this looks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from miralib import bodies as B

# The arena's, in frames. A test holds them to it.
SECOND, MATCH, COUNTDOWN, REPLAY, REMEMBERED = 20, 6000, 10, 40, 50
DIGITS, BLANK = 7, 10  # two for Blue, three for the clock and two for Orange; a leading zero


def clock_seconds(played: Tensor) -> Tensor:
    """Frames to the seconds that the clock shows. In overtime it counts up."""
    return (MATCH // SECOND - played.long().clamp(min=0) // SECOND).abs()


def clock_digits(played: Tensor) -> Tensor:
    """Frames [..., 1] to the clock's three digits, [..., 3]."""
    left = clock_seconds(played)
    return torch.cat([left // 60 % 10, left % 60 // 10, left % 10], -1)


def digits(board: Tensor) -> Tensor:
    """[..., FIELDS] to what the scoreboard reads from left to right, [..., DIGITS]."""
    score = board[..., B.SCORE].long().clamp(0, 99)
    pairs = torch.stack([(score // 10).masked_fill(score < 10, BLANK), score % 10], -1)
    return torch.cat([pairs[..., 0, :], clock_digits(board[..., B.PLAYED]), pairs[..., 1, :]], -1)


def one_hot(numbers: Tensor, count: int) -> Tensor:
    """Floats [..., count]. A number out of that range gives zeros."""
    return (numbers[..., None] == torch.arange(count, device=numbers.device)).float()


class Progress(NamedTuple):
    """How far a match has come."""

    score: Tensor  # [B, 2]
    played: Tensor  # [B, 1]: the frames for which the clock has run
    pause: Tensor  # [B, 1]: the frames of replay and countdown that are left
    recent: Tensor  # [B, N, 5, FIELDS]: the state at each of the last latents of play

    @classmethod
    def at(cls, state: Tensor, score: Tensor, played: Tensor, rows: int) -> "Progress":
        """In play, with nothing known of the time before `state`. A latent has `rows` frames."""
        recent = state[:, None].repeat(1, max(1, REMEMBERED // rows), 1, 1)
        return cls(score, played, torch.zeros_like(played), recent)

    def step(self, state: Tensor, moved: Tensor, rows: int) -> tuple[Tensor, "Progress"]:
        """The state and the progress one latent on, if the dynamics take `state` to `moved`."""
        waiting = self.pause > rows
        after = torch.where(waiting[..., None], state, moved)
        was_away, away = (x[:, 0, B.AWAY] > 0 for x in (state, after))
        team = one_hot(after[:, 0, 1] < 0, 2)
        pause = torch.where(was_away & ~away, REPLAY + COUNTDOWN, (self.pause - rows).clamp(min=0))
        longer = torch.cat([self.recent[:, 1:], after[:, None]], 1)
        return after, Progress(
            self.score + team * (away & ~was_away),
            self.played + rows * ~(waiting | was_away),
            pause,
            torch.where(pause[..., None, None] > COUNTDOWN, self.recent, longer),
        )

    def shown(self, state: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """The state that the views show, which in a replay is an earlier one, and the board."""
        replaying, latents = self.pause > COUNTDOWN, self.recent.shape[1]
        age = ((REPLAY + COUNTDOWN - self.pause[:, 0]) // rows).long().clamp(0, latents - 1)
        earlier = self.recent[torch.arange(len(age), device=age.device), age]
        board = torch.cat([self.score, self.played, replaying], -1)
        board = F.pad(board, (0, B.FIELDS - board.shape[-1]))
        return torch.where(replaying[..., None], earlier, state), board
