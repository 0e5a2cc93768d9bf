"""A critic that tells the model's rollouts from real play, and what both learn from that.

This is not in the paper. A small model's errors add up until the picture is a still blur, and
training on real clips never shows it such a picture. So it is also trained on its own rollouts,
as in Self Forcing (Huang et al., 2025).
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from miralib import ranks
from miralib.codec import CodecConfig
from miralib.config import Amount, BatchSize, Layers, Length, Positive, Width, config
from miralib.limits import MAX_WEIGHTS, at_most
from miralib.stream import Sampling
from miralib.training.optimiser import FitConfig
from miralib.training.rollouts import Move
from miralib.world.conditioning import KeyEmbedding
from miralib.world.transformer import neighbours


@config
class CriticConfig:
    sampling: Sampling  # of the rollouts
    rollouts: BatchSize = 8  # that run side by side. Each update takes them one latent further.
    life: Length = 80  # latents, after which a rollout begins again from real play
    weight: Positive = 0.06  # the size of the critic's gradient on a latent
    noise: Amount = 0.2  # hides from the critic what is too faint to matter
    width: Width = 128  # of the critic's convolutions
    layers: Layers = 3  # how many of them
    learning_rate: Positive = 4e-3  # the critic's own

    def __post_init__(self) -> None:
        at_most("its weights", 9 * self.layers * self.width**2, MAX_WEIGHTS)

    def fit(self, stage: FitConfig) -> FitConfig:
        """It learns fast and forgets fast. A model that chases a stale verdict blows up."""
        return replace(stage, learning_rate=self.learning_rate, momentum=0.5, betas=(0.5, 0.95))


class Critic(nn.Module):
    """Convolutions over one view's latent, the latent before it and the keys between them."""

    def __init__(self, cfg: CriticConfig, codec: CodecConfig, keys: int = 9) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = nn.Linear(2 * codec.channels, cfg.width)
        self.places = nn.Parameter(0.2 * torch.randn(*codec.grid, cfg.width))
        self.keys = KeyEmbedding(cfg.width, 1, codec.time_stride, True, keys)
        self.layers = nn.ModuleList(nn.Linear(9 * cfg.width, cfg.width) for _ in range(cfg.layers))
        self.head = nn.Linear(cfg.width, 1)

    def forward(self, move: Move) -> Tensor:
        """[B, 1, P, rows, columns]: the logit that each place is real."""
        pair = torch.cat([move.before, move.z], -1)
        x = self.embed(pair + self.cfg.noise * ranks.randn_like(pair)) + self.places
        x = x + self.keys(move.keys, move.absent)[..., None, None, :]
        for layer in self.layers:
            x = x + layer(neighbours(F.leaky_relu(x, 0.2), 3))
        return self.head(F.leaky_relu(x, 0.2)).squeeze(-1).float()


def critic_loss(critic: Critic, real: Move, fake: Move) -> tuple[Tensor, dict[str, Tensor]]:
    """One loss whose gradient trains the critic, and moves `fake.z` towards what it finds real."""
    shown = fake.z.detach().requires_grad_()
    verdict = critic(fake._replace(z=shown))
    judging = F.softplus(verdict).mean() + F.softplus(-critic(real)).mean()
    # The push has a fixed size, however sure the critic is, so it never drowns the flow loss.
    (push,) = torch.autograd.grad(F.softplus(-verdict).sum(), shown, retain_graph=True)
    fooling = (fake.z * push).mean() / (ranks.mean(push.square().mean()).sqrt() + 1e-12)
    return judging + critic.cfg.weight * fooling, {"critic": judging.detach()}
