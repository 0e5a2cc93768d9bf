"""Replay a whole update as one CUDA graph, so that a small model never waits for Python.

A graph holds the operations of one update. Whatever Python decided in that one, such as a branch
on a random number, stays decided. So graphs are used only with MIRALIB_CUDA_GRAPHS=1.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from miralib import ranks
from miralib.stream.cuda import capturing

EAGER = 3  # updates before the capture: they compile, and give the optimisers their state


def graphs_wanted(device: torch.device) -> bool:
    asked = os.environ.get("MIRALIB_CUDA_GRAPHS") == "1"
    return asked and device.type == "cuda" and not ranks.is_distributed()


class Graphed:
    """`update`, whose arguments and results are tensors, or tuples and dicts of them."""

    def __init__(
        self,
        update: Callable[..., Any],
        solvers: Sequence[torch.optim.Optimizer],
        device: torch.device,
    ) -> None:
        self.update, self.solvers, self.device = update, solvers, device
        self.side, self.graph, self.calls = torch.cuda.Stream(device), torch.cuda.CUDAGraph(), 0

    def __call__(self, *given: Any) -> Any:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= EAGER:
                return self._eager(given)
            if self.calls == EAGER + 1:
                self._capture(given)
            for fixed, new in zip(tree_leaves(self.inputs), tree_leaves(given), strict=True):
                if fixed is not None:
                    fixed.copy_(new)
            self.graph.replay()
            return tree_map_only(Tensor, Tensor.clone, self.results)

    def _eager(self, given: tuple[Any, ...]) -> Any:
        """On the stream that will be captured, to which autograd ties each weight's gradient."""
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            results = self.update(*given)
        self.side.synchronize()
        return results

    def _capture(self, given: tuple[Any, ...]) -> None:
        for solver in self.solvers:
            for group in solver.param_groups:
                group["capturable"] = True
        self.inputs = tree_map_only(Tensor, Tensor.clone, given)
        with capturing(self.graph, self.side):
            self.results = self.update(*self.inputs)
