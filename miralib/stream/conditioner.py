"""What tells a world model more than the keys while it plays. The paper has no such thing."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Unreadable(Exception):
    """A conditioner can make nothing of the primed latents. The message tells the user so."""


class Conditioner(Protocol):
    """It gives a state for each latent, which the model's `conditioning` adds to the tokens.

    It holds nothing of any one stream. That is in its `memory`, a plain value that the stream keeps
    and that `copy.deepcopy` can copy. States have the layout of `Batch.state`, [B, T, P, ...].
    """

    def prime(
        self, z: Tensor, keys: Tensor, absent: Tensor, frames: np.ndarray | None
    ) -> tuple[Tensor, Any]:
        """The states of the real latents `z` [B, T, P, ...], and the memory after the last.

        `frames`, uint8 [B, P, F, H, W, 3], end where the latents do. An opening has none.
        If it raises `Unreadable`, the whole batch plays without it, with that warning.
        """

    def advance(
        self, memory: Any, keys: Tensor, absent: Tensor, rngs: Sequence[torch.Generator]
    ) -> tuple[Tensor, Any]:
        """The next latent's states and memory, for `keys` [B, 1, P, 2, 9] and `absent` [B, 1, P].

        `rngs` are the B streams' own generators, on the CPU.
        """

    def for_decoder(self, states: Tensor) -> Tensor | None:
        """The `extra` of `Codec.decode` for the states that `advance` gave, if it has any."""

    def overlay(self, frames: np.ndarray, states: Tensor) -> None:
        """It may draw over the decoded `frames` of those states, uint8 [B, P, 2, H, W, 3]."""

    def get_state(self, memory: Any) -> np.ndarray:
        """What `Stream.state` shows of the memory of a batch of one."""

    def set_state(self, memory: Any, values: Any) -> Any:
        """That memory once `Stream.state` has been set to `values`."""
