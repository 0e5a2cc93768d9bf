"""Train the small networks that ship with the other papers' modules, into miralib/weights/papers.

`memory` and `intentions` are seed 0 of their experiments at `cpu` scale, and share their cache.
They need `pose` and `motion-critic`. Stop it at any time, and run it again to go on.
"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from miralib import bodies, load
from miralib.arena import VIEW_SIZE
from miralib.data.generate import match_seed
from miralib.disk_cache import cached, concatenated
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import define
from miralib.experiments.paper.others import memory
from miralib.experiments.paper.others.common import schedule
from miralib.experiments.plan import jobs
from miralib.extras import WEIGHTS, save_network, train_stage
from miralib.files import home
from miralib.intentions import drone
from miralib.intentions.critics import DAMAGES, MotionConfig, MotionCritic, damaged
from miralib.memory.poses import FACING, PoseConfig, PoseProbe, latent_pairs
from miralib.metrics import state_probe
from miralib.metrics.clips import unseen_clip
from miralib.metrics.state_probe import POSITION, VALUES, VELOCITY
from miralib.reward.jepa import JepaConfig
from miralib.reward.training import train_jepa
from miralib.training.loop import Loss, Report
from miralib.training.optimiser import FitConfig

Name = Literal["pose", "motion-critic", "small-jepa", "memory", "intentions"]
ARMS = {"memory": "retrieval", "intentions": "self-play"}
CRITIC_SEED = 23  # of its matches
FRAMES = 64  # that the JEPA sees of each


def fit_probe(z: Tensor, poses: Tensor, epochs: int = 20) -> PoseProbe:
    """From tracks of latents [N, T, ...] and their true `poses` [N, T, FIELDS]."""
    features, after = latent_pairs(z)[:, :-1].flatten(0, 1), poses[:, 1:].flatten(0, 1)
    states = torch.zeros(len(after), VALUES)
    states[:, POSITION], states[:, FACING] = after[:, bodies.POSITION], after[:, bodies.CAMERA]
    states[:, VELOCITY] = after[:, bodies.VELOCITY]
    probe = PoseProbe(PoseConfig(features=features.shape[1]))
    probe.net = state_probe.fit(features, states[:, None], epochs, hidden=probe.cfg.hidden)
    return probe.eval()


def train_critic(out: Path, cfg: FitConfig, matches: int) -> MotionCritic:
    torch.manual_seed(cfg.seed)
    net, settings = MotionCritic(MotionConfig()), {"fit": asdict(cfg), "matches": matches}
    train_stage(net, partial(_critic_loss, net, cfg.batch, matches), cfg, out, "critic", settings)
    return net


def _filmed(seed: int) -> dict[str, Tensor]:
    rng, match = np.random.default_rng([seed, 5]), drone.under_way(seed)
    paths = [drone.random_path(rng, family) for family in [*drone.FAMILIES] * 4]
    videos, motions = [drone.film(match, p) for p in paths], [drone.motion_of(p) for p in paths]
    return {"videos": torch.tensor(np.stack(videos)), "motions": torch.tensor(np.stack(motions))}


def _critic_loss(net: MotionCritic, batch: int, matches: int) -> Loss:
    seeds = (match_seed(CRITIC_SEED, number) for number in range(matches))
    data = concatenated(cached("films", _filmed, seeds))

    def loss(step: int) -> tuple[Tensor, Report]:
        chosen, rng = torch.randint(len(data["videos"]), (batch,)), np.random.default_rng(step)
        videos, sound = data["videos"][chosen], torch.ones(batch, len(DAMAGES))
        for number, criterion in enumerate(DAMAGES):  # one clip of the batch for each
            videos[number], sound[number, number] = damaged(videos[number], criterion, rng), 0
        motion, logits = net(videos)
        error = F.mse_loss(motion[len(DAMAGES) :], data["motions"][chosen[len(DAMAGES) :]].float())
        noticing = F.binary_cross_entropy_with_logits(logits, sound)
        return error + 0.3 * noticing, {"loss": error.detach(), "damage": noticing.detach()}

    return loss


def _arena_views(seed: int) -> np.ndarray:
    return unseen_clip(seed, FRAMES, VIEW_SIZE).frames


def main(names: list[Name], /) -> None:
    model = load(guide=False)
    for name in names:
        path, out = WEIGHTS / f"{name}.safetensors", home() / "runs" / name
        if name == "pose":
            tracks = memory.stage("cpu").tracks(model.codec)
            save_network(fit_probe(tracks["z"], tracks["poses"]), path, model.codec)
        elif name == "motion-critic":
            save_network(train_critic(out, schedule("cpu", 2000, 12, 0.002), 96), path)
        elif name == "small-jepa":
            fit = schedule("cpu", 1500, 8, 0.001)
            save_network(train_jepa(out, JepaConfig(), fit, _arena_views, 96), path)
        else:
            experiment = define(name).only([ARMS[name]])
            ExperimentCache(model).subject(jobs(experiment, model, 0)[ARMS[name]][0]).save(path)


if __name__ == "__main__":
    tyro.cli(main)
