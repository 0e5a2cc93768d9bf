"""What AdaLN is told: the players' keys and the flow time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def keys_by_latent(keys: Tensor, stride: int) -> Tensor:
    """Key rows [P, T, 9] to [T / stride, P, stride, 9]: the rows that cause each latent's frames.

    Row t causes frame t + 1. The row that caused frame 0 is unknown, so row 0 stands in for it.
    """
    causes = torch.cat([keys[:, :1], keys[:, :-1]], 1)
    return causes.unflatten(1, (-1, stride)).transpose(0, 1)


class KeyEmbedding(nn.Module):
    def __init__(
        self,
        width: int,
        players: int,
        rows: int,
        own_keys: bool,
        keys: int = 9,
        order: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self.order: Tensor | None  # [P, players]: whose keys each view reads, in turn
        self.register_buffer("order", torch.tensor(order) if order else None, persistent=False)
        self.pool = nn.Linear(rows * keys, width)  # embeds each row and pools them, in one
        self.player = nn.Sequential(nn.SiLU(), nn.Linear(width, width))
        self.absent = nn.Parameter(0.02 * torch.randn(width))
        self.mix = None if own_keys else nn.Linear(players * width, width)
        nn.init.normal_(self.pool.weight, std=0.5)

    def forward(self, keys: Tensor, absent: Tensor) -> Tensor:
        """Bool `keys` [B, T, P, rows, 9] and `absent` [B, T, P] to [B, T, 1, width].

        With `own_keys` nothing is mixed, and each view gets its player's vector: [B, T, P, width].
        With an `order` each view gets a mix of its own, of that shape too.
        """
        each = self.player(self.pool(keys.flatten(-2).float()))
        each = torch.where(absent[..., None], self.absent, each)
        if self.mix is None:
            return each
        if self.order is None:
            read = each.unsqueeze(-3)
        else:  # plain indexing by a tensor could not be replayed
            read = each.index_select(-2, self.order.flatten()).unflatten(-2, self.order.shape)
        return self.mix(read.flatten(-2))


class TimeEmbedding(nn.Module):
    FREQUENCIES = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tau = nn.Linear(2 * self.FREQUENCIES, width)
        self.delta = nn.Linear(2 * self.FREQUENCIES, width, bias=False)
        self.mlp = nn.Sequential(nn.SiLU(), nn.Linear(width, width))
        nn.init.zeros_(self.delta.weight)  # a model that was never distilled ignores the step size

    def waves(self, time: Tensor) -> Tensor:
        """[...] to [..., 32], which is zero at time 0."""
        rates = torch.linspace(0, math.log(24), self.FREQUENCIES, device=time.device).exp()
        angles = time[..., None] * rates
        return torch.cat([angles.sin(), 1 - angles.cos()], -1)

    def forward(self, tau: Tensor, delta: Tensor) -> Tensor:
        """The flow time and the step size, each [B, T] or [B, T, P], to [B, T, 1 or P, width]."""
        c = self.mlp(self.tau(self.waves(tau)) + self.delta(self.waves(delta)))
        return c if tau.ndim == 3 else c.unsqueeze(-2)
