"""AdamW as in the paper, or Muon for the matrices, and the learning rate's schedule."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic
import torch
from torch import Tensor, nn

from miralib import ranks
from miralib.config import Amount, BatchSize, Count, Positive, Share, Whole, config
from miralib.training.parallel import is_sharded, local

Memory = Annotated[float, pydantic.Field(ge=0, lt=1)]
STACK_VALUES = 2**26  # Muon stacks matrices up to this size, which bounds its working memory
# Each Newton-Schulz iteration applies a polynomial with these terms to every singular value.
ITERATIONS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.775, 2.0315


@config
class FitConfig:
    steps: Count  # updates
    batch: BatchSize  # clips, in all processes together
    learning_rate: Positive = 1e-4  # after the warm-up, for AdamW and Muon alike
    warmup: Whole = 1000  # steps
    decay: Share = 0.0  # the last share of the steps, over which the rate falls in a line
    final_rate: Share = 0.0  # to this share of itself
    cosine: bool = False  # it falls along half a cosine instead
    betas: tuple[Memory, Memory] = (0.9, 0.99)  # AdamW's
    weight_decay: Amount = 0.0  # of the linear layers' weights alone
    clip_norm: Positive = 1.0  # gradients are scaled down to this norm
    ema: Share = 0.999  # the decay of the moving average of the weights, which is the result
    muon: bool = False  # Muon in place of AdamW for the inner linear layers
    momentum: Memory = 0.95  # Muon's
    seed: Whole = 0  # with an update's number, it decides that update's batch and noise

    def schedule(self, step: int) -> float:
        """The share of the learning rate that update number `step` gets, counted from 0."""
        left = min(1.0, (self.steps - step) / (self.decay * self.steps)) if self.decay else 1.0
        if self.cosine:
            left = (1 - math.cos(math.pi * left)) / 2
        fall = self.final_rate + (1 - self.final_rate) * left
        return min(1.0, (step + 1) / (self.warmup + 1)) * fall


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], most: float) -> Tensor:
    """Scale the gradients down to a norm of `most`, and return the norm that they had."""
    gradients = [local(p.grad) for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    if any(map(is_sharded, parameters)):
        norm = (ranks.world_size() * ranks.mean(norm.square())).sqrt()
    torch._foreach_mul_(gradients, (most / (norm + 1e-6)).clamp(max=1))
    return norm


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1 by Newton-Schulz iteration (Jordan et al., 2024).

    `matrix` is [rows, columns], or a stack of them [K, rows, columns].
    """
    if matrix.ndim == 2:
        return orthogonalise(matrix[None])[0]
    tall = matrix.shape[1] > matrix.shape[2]
    x = (matrix.mT if tall else matrix) / (matrix.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if x.dtype == torch.bfloat16 or x.shape[2] < 2 * x.shape[1]:
        for _ in range(ITERATIONS):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
        return x.mT if tall else x
    # The same on the Gram matrix alone, which is far smaller than a long x. bf16 is too coarse.
    gram = x @ x.mT
    product = factor = _factor(gram)
    for _ in range(ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return x.mT @ product.mT if tall else product @ x


def _factor(gram: Tensor) -> Tensor:
    """[K, N, N]: what one iteration multiplies x by, given x x^T."""
    factor = gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(LINEAR)
    return factor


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
        alike: dict[torch.Size, list[Tensor]] = {}
        for p in group["params"]:
            if p.grad is not None:
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                alike.setdefault(p.shape, []).append(p)
        for shape, matrices in alike.items():
            size = max(1, STACK_VALUES // shape.numel())
            size *= ranks.world_size() if is_sharded(matrices[0]) else 1
            for start in range(0, len(matrices), size):
                self._update(matrices[start : start + size], group["lr"], group["weight_decay"])

    def _update(self, matrices: list[Tensor], rate: float | Tensor, decay: float) -> None:
        """One step for matrices of one shape."""
        shape, weights = matrices[0].shape, [local(p) for p in matrices]
        gradients = [local(p.grad) for p in matrices]
        momenta = [local(self.state[p]["momentum"]) for p in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        update = torch.stack(torch._foreach_lerp(gradients, momenta, self.momentum)).to(self.dtype)
        if is_sharded(matrices[0]):  # each rank trades its rows of all for the whole of some
            some = ranks.all_gather(update, shape[0], 1)[ranks.share(len(matrices))]
            update = ranks.all_gather(orthogonalise(some), len(matrices))[:, ranks.share(shape[0])]
        elif 1 < ranks.world_size() <= len(matrices):  # all have the same, so each does some
            some = update[ranks.share(len(matrices))]
            update = ranks.all_gather(orthogonalise(some), len(matrices))
        else:
            update = orthogonalise(update)
        update = update.contiguous().to(weights[0].dtype).mul_(rate * 0.2 * max(shape) ** 0.5)
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, update.unbind())


def optimisers(model: nn.Module, cfg: FitConfig, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Only the weights of linear layers decay. Muon takes those, except the output layer's."""
    linear = {n: m.weight for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    others = [p for p in model.parameters() if all(p is not w for w in linear.values())]
    inner = {name for name in linear if cfg.muon and name.split(".")[-1] != "head"}
    for_muon = [w for name, w in linear.items() if name in inner]
    decayed = [w for name, w in linear.items() if name not in inner]
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    adam = torch.optim.AdamW(
        groups, cfg.learning_rate, cfg.betas, weight_decay=cfg.weight_decay, fused=True
    )
    return [adam, Muon(for_muon, cfg, dtype)] if for_muon else [adam]
