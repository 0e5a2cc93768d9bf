"""Critics rate a video on the paper's four criteria. Any function of the same form will do."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import Tensor, nn

from miralib.arena import VIEW_SIZE
from miralib.codec import to_pixels, to_uint8
from miralib.config import Count, config
from miralib.extras import WEIGHTS, load_network
from miralib.intentions import drone
from miralib.intentions.words import Intention
from miralib.metrics.vlm import SMOLVLM, VLM

PATH = WEIGHTS / "motion-critic.safetensors"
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
    width: Count = 24  # the channels of its first convolution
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
