"""How a stream draws a latent, and what it is given to draw it with."""

import math
from typing import NamedTuple

from torch import Tensor

from miralib.config import Amount, Share, Steps, config


@config
class Sampling:
    steps: Steps = 8  # passes of the sampler from noise to a latent
    knee: Share = 0.025  # the flow time at which the schedule turns from linear to quadratic
    context_noise: Share = 0.0  # latents are remembered at flow time 1 - context_noise
    previous_noise: Amount = 0.0  # added to the previous latent, for a model that reads it
    guided_noise: Amount = 0.0  # more of that with a conditioner, so that the picture follows it

    def noise_on_previous(self, conditioned: bool) -> float:
        return math.hypot(self.previous_noise, conditioned * self.guided_noise)


class StepInputs(NamedTuple):
    """For T latents of B streams. The noises are [B, T, P, rows, columns, channels]."""

    keys: Tensor  # bool [B, T, P, 2, 9]
    absent: Tensor  # bool [B, T, P]
    previous_noise: Tensor
    context_noise: Tensor
    extra: Tensor  # for the tokens: [B, T, P, rows, columns, width], or zeros [B, T, 1, 1, 1, 1]
