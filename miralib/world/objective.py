"""What the world model is trained on: diffusion forcing, action dropout and self-distillation."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from miralib import ranks
from miralib.config import Amount, Positive, Share, config
from miralib.errors import MiraError
from miralib.names import name_of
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
    guided: Share = 0.0  # the share of clips whose states the model's conditioning is given
    guided_noise: Amount = 0.0  # the most noise on their previous latent, so that those count
    teacher_forcing: bool = False  # only a clip's last latent is noised and scored
    spoiled_views: Share = 0.0  # of a clip's several, which can be predicted only from the others
    # Whose squared error counts. The clean latent's is (1 - tau)**2 times the velocity's.
    loss_on: Literal["velocity", "clean"] = "velocity"
    huber: Amount = 0.0  # a view's error beyond this counts by its size, and not by its square


class Batch(NamedTuple):
    z: Tensor  # [B, T, P, rows, columns, channels]
    before: Tensor  # [B, 1, P, rows, columns, channels]: the latent before the first
    keys: Tensor  # bool [B, T, P, 2, 9]
    ball: Tensor  # bool [B, T, P, rows, columns]
    state: Tensor | None = None  # [B, T, P, ...]: what a model's `conditioning` reads
    previous: Tensor | None = (
        None  # of the shape of `z`, in place of each latent's real predecessor
    )


class Prediction(NamedTuple):
    """What a loss term is given. Latents and velocities have the shape of `batch.z`."""

    model: WorldModel
    batch: Batch
    noisy: Tensor  # the latents that the model was shown
    tau: Tensor  # [B, T], or with spoiled views [B, T, P]: their flow times
    velocity: Tensor  # what it answered, with gradients
    target: Tensor  # z - noise, or in a self-distillation update the mean of two half steps


LossTerm = Callable[[Prediction], Tensor]  # a scalar, which is added to the loss
TAKEN = ("loss", "distillation", "critic", "step", "seconds")  # columns of a stage's history
SPOILED_TIME = 0.15  # times its flow times, so that a spoiled view is mostly noise


def flow_times(z: Tensor, shift: float, logit_normal: bool = False) -> Tensor:
    """[B, T]. Diffusion forcing: every latent of a clip has a flow time of its own."""
    u = ranks.rand(*z.shape[:2], device=z.device)
    if logit_normal:
        u = torch.special.ndtri(u).sigmoid()
    return u / (u + shift * (1 - u))


def spoil_views(
    batch: Batch, previous: Tensor, tau: Tensor, cfg: ObjectiveConfig
) -> tuple[Tensor, Tensor]:
    """`previous`, and in place of `tau` a flow time for each view, [B, T, P]. Not in the paper.

    A view can be predicted from its own past, so nothing makes it read the others, and they drift
    apart. A spoiled view's past is noise, and its previous latents are blended with another clip's.
    """
    (clips, _, players), z = batch.z.shape[:3], batch.z
    spoiled = ranks.rand(clips, 1, players, device=z.device) < cfg.spoiled_views
    blend = spoiled * ranks.rand(clips, 1, players, device=z.device).sqrt()
    total = clips * ranks.world_size()
    others = ranks.all_gather(z, total) if ranks.is_distributed() else z
    unrelated = others.roll(1, 0)[ranks.share(total)]
    previous = previous + flow.broadcast(blend, z) * (unrelated - previous)
    more = [flow_times(z, cfg.noise_shift, cfg.logit_normal) for _ in range(players - 1)]
    return previous, torch.stack([tau, *more], -1) * torch.where(spoiled, SPOILED_TIME, 1.0)


def pseudo_huber(error: Tensor, bend: float) -> Tensor:
    """Squared errors [..., rows, columns, channels], with large ones scaled down. Not in the paper.

    A view whose mean is e gets a mean of 2 bend (sqrt(e + bend**2) - bend). Where two futures are
    possible the square is least for their blend, which is a ghost, and this for the likelier one.
    """
    mean = error.mean((-3, -2, -1), keepdim=True)
    return error * 2 * bend / ((mean + bend**2).sqrt() + bend)


def world_loss(
    model: WorldModel,
    batch: Batch,
    cfg: ObjectiveConfig,
    term: LossTerm | None = None,
    keep: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one update, and the values of its parts by name.

    `keep` is given the model's estimate of `batch.z`. With several ranks, the mean of their losses
    is what one process gets for the whole batch.
    """
    z, (clips, steps, players) = batch.z, batch.keys.shape[:3]
    draw = partial(ranks.rand, device=z.device)
    absent = draw(clips, steps, players) < cfg.absent_steps
    absent |= draw(clips, 1, players) < cfg.absent_clips
    fresh = flow.broadcast(draw(clips) < model.START_SHARE, z)
    previous = model.shifted(z, batch.before) if batch.previous is None else batch.previous
    previous = torch.where(fresh, model.shifted(z), previous)
    if cfg.previous_noise:
        level = cfg.previous_noise * draw(clips, steps) ** 2
        previous = previous + flow.broadcast(level, z) * ranks.randn_like(z)
    extra = None
    if model.conditioning:
        told = flow.broadcast(draw(clips) < cfg.guided, z)
        level = cfg.guided_noise * told * flow.broadcast(draw(clips, steps), z)
        extra = told * model.conditioning(batch.state)
        previous = previous + level * ranks.randn_like(z)

    tau = flow_times(z, cfg.noise_shift, cfg.logit_normal)
    if cfg.spoiled_views and z.shape[2] > 1:
        previous, tau = spoil_views(batch, previous, tau, cfg)

    conditioned = partial(model, previous=previous, keys=batch.keys, absent=absent, extra=extra)
    passes: list[tuple[Tensor, Tensor]] = []  # what the model was shown, and what it answered

    def v(noisy: Tensor, tau: Tensor, delta: Tensor) -> Tensor:
        passes.append((noisy, conditioned(noisy, tau, delta)))
        return passes[-1][1]

    weights = 1 + (cfg.ball_weight - 1) * batch.ball
    if cfg.teacher_forcing:
        tau[:, :-1], weights[:, :-1] = 1, 0
    if torch.rand(()) < cfg.distil:
        end, noise = tau + (1 - tau) * draw(*tau.shape), ranks.randn_like(z)
        name, error = "distillation", flow.distillation_error(v, z, tau, end, noise)
    else:
        noise = ranks.randn_like(z)
        name, error = "loss", flow.flow_matching_error(v, z, tau, noise)
    (noisy, velocity), left = passes[-1], flow.broadcast(1 - tau, z)
    if keep:
        keep((noisy + left * velocity).detach())
    if cfg.loss_on == "clean":
        error = error * left**2
    if cfg.huber:
        error = pseudo_huber(error, cfg.huber)
    loss = (error.mean(-1) * weights).sum() / ranks.mean(weights.sum())
    report = {name: loss.detach()}
    if term is None:
        return loss, report

    target = z - noise if name == "loss" else (passes[0][1] + passes[1][1]) / 2
    value = term(Prediction(model, batch, noisy, tau, velocity, target))
    if not isinstance(value, Tensor) or value.ndim:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise MiraError(f"The loss term {name_of(term)} must return a scalar tensor, not {found}.")
    column = f"own {name_of(term)}" if name_of(term) in TAKEN else name_of(term)
    return loss + value, report | {column: value.detach()}
