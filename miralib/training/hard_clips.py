"""Draw more often the clips that the model gets wrong.

This is not in the paper. In most clips things just go on moving, which is soon learned. A hard
collision is in one of a hundred, and is where a small model loses what it draws. The model's own
error finds such clips, so no true state is needed.
"""

import numpy as np
import torch
from torch import Tensor

from miralib import ranks
from miralib.training.latents import Latents
from miralib.world import WorldModel

TOKENS = 2048  # that are predicted at a time on a CPU. A GPU takes 32 times as many.
WORST = 0.97  # errors above this quantile count alike, so that a few clips cannot fill a batch


@torch.no_grad()
def errors(model: WorldModel, clips: Latents) -> Tensor:
    """[clips]: the squared error of a guess at each one's first latent, from the one before it."""
    device, places = model.head.weight.device, clips.every()
    mine = places[ranks.share(len(places))]
    tokens = clips.players * int(np.prod(clips.parts["z"][:-1]))
    size = max(1, TOKENS * (32 if device.type == "cuda" else 1) // tokens)
    found = [torch.zeros(0, device=device)]
    with torch.compiler.set_stance("force_eager"):  # these shapes are not those of training
        for start in range(0, len(mine), size):
            batch = clips.read(mine[start : start + size], device, length=1)
            tau, absent = batch.z.new_zeros(batch.z.shape[:2]), batch.keys[..., 0, 0] & False
            given = {"previous": batch.before, "keys": batch.keys, "absent": absent}
            guess = model(torch.zeros_like(batch.z), tau, tau, **given)  # one step, from no noise
            found.append((guess - batch.z).square().flatten(1).mean(1))
    share = torch.cat(found)
    return (ranks.all_gather(share, len(places)) if ranks.is_distributed() else share).cpu()


def odds(errors: Tensor, length: int, power: float) -> Tensor:
    """[clips], from their `errors`: the sum of that `power` over each one's `length` latents."""
    most = float(np.quantile(errors, WORST))
    each = (errors.double().clamp(max=most) / (most + 1e-12)) ** power + 1e-6
    return sum((each.roll(-ahead) for ahead in range(1, length)), each)
