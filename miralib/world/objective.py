"""What the world model is trained on: diffusion forcing, action dropout and self-distillation."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from miralib import ranks
from miralib.config import Amount, Positive, Share, config
from miralib.world import flow
from miralib.world.transformer import WorldModel


@config
class ObjectiveConfig:
    absent_steps: Share = 0.1  # the chance that a player's keys are withheld for one latent
    absent_clips: Share = 0.0  # and for a whole clip
    distil: Share = 0.0  # the share of updates that are self-distillation
    noise_shift: Positive = 1.0  # above 1, noisy flow times are drawn more often
    logit_normal: bool = False  # flow times crowd towards the middle, before that shift
    ball_weight: Positive = 1.0  # of the tokens that show the ball, where the data has masks
    previous_noise: Amount = 0.0  # the most noise on the previous latent, if the model reads it
    guided: Share = 0.0  # the share of clips that come with a sketch of their true states
    guided_noise: Amount = 0.0  # the most noise on their previous latent, so that they heed it
    teacher_forcing: bool = False  # only a clip's last latent is noised and scored


class Batch(NamedTuple):
    z: Tensor  # [B, T, P, rows, columns, channels]
    before: Tensor  # [B, 1, P, rows, columns, channels]: the latent before the first
    keys: Tensor  # bool [B, T, P, 2, 9]
    ball: Tensor  # bool [B, T, P, rows, columns]
    state: Tensor | None = None  # [B, T, P, 6, FIELDS], as `sketch.seen` gives it


def flow_times(z: Tensor, shift: float, logit_normal: bool = False) -> Tensor:
    """[B, T]. Diffusion forcing: every latent of a clip has a flow time of its own."""
    u = ranks.rand(*z.shape[:2], device=z.device)
    if logit_normal:
        u = torch.special.ndtri(u).sigmoid()
    return u / (u + shift * (1 - u))


def world_loss(
    model: WorldModel, batch: Batch, cfg: ObjectiveConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one update, and its value by name.

    With several ranks, their mean is what one process gets for the whole batch.
    """
    z, (clips, steps, players) = batch.z, batch.keys.shape[:3]
    draw = partial(ranks.rand, device=z.device)
    absent = draw(clips, steps, players) < cfg.absent_steps
    absent |= draw(clips, 1, players) < cfg.absent_clips
    fresh = flow.spread(draw(clips) < model.START_SHARE, z)
    previous = torch.where(fresh, model.shifted(z), model.shifted(z, batch.before))
    if cfg.previous_noise:
        level = cfg.previous_noise * draw(clips, steps) ** 2
        previous = previous + flow.spread(level, z) * ranks.randn_like(z)
    sketch = None
    if model.sketch:
        guided = flow.spread(draw(clips) < cfg.guided, z)
        level = cfg.guided_noise * guided * flow.spread(draw(clips, steps), z)
        sketch, previous = (
            guided * model.sketch(batch.state),
            previous + level * ranks.randn_like(z),
        )

    v = partial(model, previous=previous, keys=batch.keys, absent=absent, sketch=sketch)
    tau = flow_times(z, cfg.noise_shift, cfg.logit_normal)
    weights = 1 + (cfg.ball_weight - 1) * batch.ball
    if cfg.teacher_forcing:
        tau[:, :-1], weights[:, :-1] = 1, 0
    if torch.rand(()) < cfg.distil:
        end = tau + (1 - tau) * draw(clips, steps)
        name, error = "distillation", flow.distillation_error(v, z, tau, end, ranks.randn_like(z))
    else:
        name, error = "loss", flow.flow_matching_error(v, z, tau, ranks.randn_like(z))
    loss = (error.mean(-1) * weights).sum() / ranks.mean(weights.sum())
    return loss, {name: loss.detach()}
