"""The keys and values of the latest latents, in rings that are allocated once."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False)
class Cache:
    """One ring of `window` slots for each layer of time attention.

    Latent number `position` always goes to slot `position % window`, over the one latent that has
    just left the window. So a latent can be run many times, as it is denoised, and the last run is
    the one that stays. Keys are stored already rotated, so the order of the slots does not matter.
    """

    rings: Tensor  # [layers, 2, sequences, kv_heads, window, head]: keys, then values
    position: int | Tensor = 0  # of the next latent. In a recorded step it is a tensor.

    def advance(self, latents: int = 1) -> None:
        """Keep the latents that were run last, and go on to the next."""
        self.position = self.position + latents


class Ring(NamedTuple):
    """One layer's part of a `Cache`, during a pass over T latents."""

    slots: Tensor  # [2, sequences, kv_heads, window, head]
    positions: Tensor  # [T]
