"""Grouped-query attention with QK-norm, RoPE, an output gate and register slots.

This module holds the weights. `kernels/plain.py` has the arithmetic between its two products.
"""

import torch
from torch import Tensor, nn

from miralib.kernels import ops
from miralib.layers.cache import Ring


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, registers: int = 0) -> None:
        super().__init__()
        head = width // heads
        # Queries, keys, values and a gate for each head, in one product.
        self.project = nn.Linear(width, width + 2 * kv_heads * head + heads, bias=False)
        self.q_gain = nn.Parameter(torch.ones(head))
        self.out = nn.Linear(width, width, bias=False)
        # Learned keys and values that every query sees: a place to look when the past is no use.
        self.registers = nn.Parameter(0.02 * torch.randn(2, kv_heads, registers, head))
        # They have no time, so their keys use only the channels that RoPE leaves still.
        still = torch.arange(head) % (head // 2) >= head // 4
        used = torch.stack([still, torch.ones_like(still)])[:, None, None]
        self.used: Tensor
        self.register_buffer("used", used, persistent=False)

    def forward(
        self,
        x: Tensor,
        turn: tuple[Tensor, Tensor],
        mask: Tensor | None = None,
        ring: Ring | None = None,
    ) -> Tensor:
        """[S, N, width] to the same. `turn` is RoPE's cos and sin, and `mask` is bool [N, N].

        With a `ring`, each of the N tokens in turn is written into it, and sees what it holds.
        """
        packed, registers, (cos, sin) = self.project(x), self.registers * self.used, turn
        if ring is None:
            return self.out(ops.attention(packed, registers, self.q_gain, cos, sin, mask))
        answers = [
            ops.ring_attention(packed[:, t], ring.slots, registers, self.q_gain, cos[t], sin[t], at)
            for t, at in enumerate(ring.positions)
        ]
        return self.out(torch.stack(answers, 1))
