"""The rewards by name. Each is a cost: lower is better."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from miralib.codec import to_pixels, to_uint8
from miralib.device import training_dtype
from miralib.errors import MiraError
from miralib.extras import load_network
from miralib.metrics.vlm import SMOLVLM, VLM
from miralib.reward import jepa
from miralib.reward.surprise import Predictor, Windows, surprise, vjepa2

Reward = Callable[[Tensor], Tensor]  # from pixels [N, T, H, W, 3] to [N]
NAMES = "small-jepa", "vjepa2", "smolvlm"
BATCH = 4  # videos that are rated at once
QUESTION = "Is everything in it physically possible? Judge strictly. Reply 1 for yes or 0 for no."


def predictor(
    name: str, side: int = 256, device: str | torch.device = "cpu", precision: str = "auto"
) -> Predictor:
    if name == "vjepa2":
        where = torch.device(device)
        return vjepa2(side, where, dtype=training_dtype(precision, where))
    if name != "small-jepa":
        raise MiraError(f"Only small-jepa and vjepa2 predict, and so have gradients, not {name!r}.")
    net = load_network(jepa.SmallJepa, jepa.JepaConfig, jepa.PATH)
    return net.requires_grad_(False).to(device)


def mean_surprise(predict: Predictor, windows: Windows, device: str | torch.device) -> Reward:
    """The reward of a predictor that is on `device`."""
    return lambda pixels: surprise(predict, pixels.to(device), windows).mean(1)


def reward(
    name: str = "small-jepa",
    windows: Windows | None = None,
    side: int = 256,
    device: str | torch.device = "cpu",
    precision: str = "auto",
) -> Reward:
    """A JEPA's mean surprise over `windows`, or how far a vision-language model leans to "no".

    `side` is the size in pixels at which V-JEPA 2 sees a frame, and `precision` is its own. The
    others work in float32.
    """
    if name not in NAMES:
        raise MiraError(f"Unknown reward {name!r}. Choose one of: {', '.join(NAMES)}.")
    if name != "smolvlm":
        return mean_surprise(predictor(name, side, device, precision), windows or Windows(), device)
    vlm = VLM(SMOLVLM, device)

    def doubt(pixels: Tensor) -> Tensor:
        return torch.tensor(
            [vlm.leaning(x, QUESTION, "01") for x in to_uint8(pixels).cpu().numpy()]
        )

    return doubt


@torch.no_grad()
def rate(cost: Reward, videos: np.ndarray) -> np.ndarray:
    """Uint8 [N, T, H, W, 3] to [N]."""
    if videos.ndim != 5 or videos.dtype != np.uint8 or not videos.size:
        raise MiraError(f"videos must be uint8 [N, T, H, W, 3], not {videos.dtype} {videos.shape}.")
    parts = (torch.tensor(videos[at : at + BATCH]) for at in range(0, len(videos), BATCH))
    return np.array([float(x) for part in parts for x in cost(to_pixels(part)).reshape(len(part))])
