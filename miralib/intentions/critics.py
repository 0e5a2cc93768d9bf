"""Critics rate a video on the paper's four criteria. Any function of the same form will do."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import Tensor, nn

from miralib.arena import VIEW_SIZE
from miralib.codec import to_pixels, to_uint8
from miralib.config import Count, config
from miralib.data.generate import match_seed
from miralib.disk_cache import cached, concatenated
from miralib.extras import WEIGHTS, load_network, train_stage
from miralib.intentions import drone
from miralib.intentions.words import Intention
from miralib.metrics.vlm import SMOLVLM, VLM
from miralib.training.loop import Loss, Report
from miralib.training.optimiser import FitConfig

PATH = WEIGHTS / "motion-critic.safetensors"
DATA_SEED = 23
CRITERIA = {
    "alignment": 'Does the camera do this: "{}"?',
    "space": "Do all things keep their shapes?",
    "time": "Does each frame follow smoothly from the one before?",
    "geometry": "Is the perspective right in every frame?",
}
DAMAGES = list(CRITERIA)[1:]
# Of a uint8 video [T, H, W, 3], on one of `CRITERIA`, from 0 to 1.
Critic = Callable[[np.ndarray, Intention, str], float]


def critic(name: str, device: str | torch.device = "cpu") -> Critic:
    """`name` is "motion" for the shipped motion critic, or a vision-language model's."""
    if name == "motion":
        return load_network(MotionCritic, MotionConfig, PATH).to(device).rate
    vlm = VLM(SMOLVLM if name == "smolvlm" else name, device)

    def rate(video: np.ndarray, intention: Intention, criterion: str) -> float:
        question = f"{CRITERIA[criterion].format(intention.text)} Answer Yes or No."
        return float(expit(vlm.leaning(video, question, ("Yes", "No"))))

    return rate


def damaged(video: Tensor, criterion: str, rng: np.random.Generator) -> Tensor:
    """Uint8 [T, H, W, 3], made to fail that criterion: it melts, jumps about, or is stretched."""
    length, height, width, _ = video.shape
    if criterion == "time":
        order, middle = np.arange(length), rng.integers(2, length // 2)
        order[middle : middle + length // 2] = order[middle : middle + length // 2][::-1]
        return video[order]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, height, width], align_corners=False)
    if criterion == "space":
        ripples = torch.from_numpy(rng.normal(0, 0.1, (1, 2, 5, 8))).float()
        shift = F.interpolate(ripples, (height, width), mode="bicubic").permute(0, 2, 3, 1)
    else:
        shift = -0.45 * grid * torch.eye(2)[rng.integers(2)]
    places = grid + torch.linspace(0, 1, length)[:, None, None, None] * shift
    moved = F.grid_sample(to_pixels(video).permute(0, 3, 1, 2), places, "bilinear", "border", False)
    result = to_uint8(moved).permute(0, 2, 3, 1)
    # The scoreboard and the gauge would give it away.
    result[:, : height // 8], result[:, -height // 8 :] = (
        video[:, : height // 8],
        video[:, -height // 8 :],
    )
    return result


@config
class MotionConfig:
    width: Count = 24
    size: tuple[Count, Count] = (VIEW_SIZE[0] // 2, VIEW_SIZE[1] // 2)  # at which it looks


class MotionCritic(nn.Module):
    """It reads the motion from pairs of frames, and has learned to notice what `damaged` does."""

    def __init__(self, cfg: MotionConfig) -> None:
        super().__init__()
        self.cfg, n = cfg, cfg.width
        self.pair = nn.Sequential(
            *(nn.Conv2d(6, n, 5, 2, 2), nn.GroupNorm(1, n), nn.GELU()),
            *(nn.Conv2d(n, 2 * n, 3, 2, 1), nn.GroupNorm(1, 2 * n), nn.GELU()),
            *(nn.Conv2d(2 * n, 2 * n, 3, 2, 1), nn.GroupNorm(1, 2 * n), nn.GELU(), nn.Flatten()),
            *(nn.Linear(2 * n * (cfg.size[0] // 8) * (cfg.size[1] // 8), 4 * n), nn.GELU()),
        )
        self.head = nn.Linear(8 * n, len(drone.AXES) + len(DAMAGES))

    def forward(self, videos: Tensor) -> tuple[Tensor, Tensor]:
        """Uint8 [B, T, H, W, 3] to its motion [B, 6], and the logits [B, 3] that it is sound."""
        pixels = to_pixels(videos[:, ::2]).flatten(0, 1).permute(0, 3, 1, 2)
        small = F.adaptive_avg_pool2d(pixels, self.cfg.size).unflatten(0, (len(videos), -1))
        pairs = torch.cat([small[:, 1:], 5 * small.diff(dim=1)], 2)
        x = self.pair(pairs.flatten(0, 1)).unflatten(0, (len(videos), -1))
        out = self.head(torch.cat([x.mean(1), x.amax(1)], 1))
        return out[:, : len(drone.AXES)], out[:, len(drone.AXES) :]

    @torch.no_grad()
    def rate(self, video: np.ndarray, intention: Intention, criterion: str) -> float:
        motion, sound = self(torch.from_numpy(video)[None].to(self.head.weight.device))
        if criterion != "alignment":
            return float(sound[0, DAMAGES.index(criterion)].sigmoid())
        return float(np.exp(-np.square(motion[0].cpu().numpy() - intention.motion).sum()))


def train_critic(out: Path, cfg: FitConfig, matches: int) -> MotionCritic:
    torch.manual_seed(cfg.seed)
    net, settings = MotionCritic(MotionConfig()), {"fit": asdict(cfg), "matches": matches}
    train_stage(net, partial(_loss, net, cfg.batch, matches), cfg, out, "critic", settings)
    return net


def _filmed(seed: int) -> dict[str, Tensor]:
    rng, match = np.random.default_rng([seed, 5]), drone.under_way(seed)
    paths = [drone.random_path(rng, family) for family in [*drone.FAMILIES] * 4]
    videos, motions = [drone.film(match, p) for p in paths], [drone.motion_of(p) for p in paths]
    return {"videos": torch.tensor(np.stack(videos)), "motions": torch.tensor(np.stack(motions))}


def _loss(net: MotionCritic, batch: int, matches: int) -> Loss:
    seeds = (match_seed(DATA_SEED, number) for number in range(matches))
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
