"""AdamW as in the paper, or Muon for the matrices, and the learning rate's schedule."""

from collections.abc import Iterable
from typing import Annotated, Any

import pydantic
import torch
from torch import Tensor, nn

from miralib.config import Amount, Count, Positive, Share, Whole, config

Memory = Annotated[float, pydantic.Field(ge=0, lt=1)]


@config
class FitConfig:
    steps: Count
    batch: Count  # clips
    learning_rate: Positive = 1e-4
    warmup: Whole = 1000  # steps
    decay: Share = 0.0  # the last share of the steps, over which the rate falls in a line
    final_rate: Share = 0.0  # to this share of itself
    betas: tuple[Memory, Memory] = (0.9, 0.99)
    weight_decay: Amount = 0.0
    clip_norm: Positive = 1.0
    ema: Share = 0.999
    muon: bool = False
    momentum: Memory = 0.95  # Muon's
    seed: Whole = 0

    def schedule(self, step: int) -> float:
        """The share of the learning rate that update number `step` gets, counted from 0."""
        left = min(1.0, (self.steps - step) / (self.decay * self.steps)) if self.decay else 1.0
        fall = self.final_rate + (1 - self.final_rate) * left
        return min(1.0, (step + 1) / (self.warmup + 1)) * fall


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1 by Newton-Schulz iteration (Jordan et al., 2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum, scaled to share AdamW's rate.

    torch.optim.Muon always works in bfloat16, which is very slow on a CPU that lacks it.
    """

    def __init__(self, matrices: Iterable[Tensor], cfg: FitConfig, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": cfg.learning_rate, "weight_decay": cfg.weight_decay})
        self.momentum, self.dtype = cfg.momentum, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for p in group["params"]:
            if p.grad is not None:
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - self.momentum)
                update = orthogonalise(p.grad.lerp(momentum, self.momentum).to(self.dtype))
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_(update, alpha=-group["lr"] * 0.2 * max(p.shape) ** 0.5)


def optimisers(model: nn.Module, cfg: FitConfig, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Only the weights of linear layers decay. Muon takes those, except the output layer's."""
    linear = {n: m.weight for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    others = [p for p in model.parameters() if all(p is not w for w in linear.values())]
    inner = {name for name in linear if cfg.muon and name.split(".")[-1] != "head"}
    for_muon = [w for name, w in linear.items() if name in inner]
    decayed = [w for name, w in linear.items() if name not in inner]
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    adam = torch.optim.AdamW(groups, cfg.learning_rate, cfg.betas, weight_decay=cfg.weight_decay)
    return [adam, Muon(for_muon, cfg, dtype)] if for_muon else [adam]
