"""The keys and values of the latest latents, in rings that are allocated once."""

import torch
from torch import Tensor


class Cache:
    """One ring of `window` slots for each layer of time attention.

    Latent number `position` always goes to slot `position % window`, over the one latent that has
    just left the window. So a latent can be run many times, as it is denoised, and the last run is
    the one that stays. Keys are stored already rotated, so the order of the slots does not matter.
    """

    def __init__(self, layers: int, shape: tuple[int, int, int, int], like: Tensor) -> None:
        """`shape` is [sequences, kv_heads, window, head]."""
        self.rings = like.new_zeros(layers, 2, *shape)
        self.window = shape[2]
        self.position = 0

    def write(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store `k` and `v` [S, kv_heads, 1, head], and return all that is in the window."""
        ring = self.rings[layer]
        if k.requires_grad:  # a pass that is being trained works on a copy, and leaves no trace
            ring = ring.clone()
        ring[..., self.position % self.window, :] = torch.stack([k, v]).squeeze(-2)
        seen = ring[..., : min(self.position + 1, self.window), :]
        return seen[0], seen[1]

    def advance(self) -> None:
        """Keep the latest latent, and go on to the next."""
        self.position += 1
