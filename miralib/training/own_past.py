"""Clips whose previous latents are the model's own estimates, and not the real ones.

This is not in the paper. In play a model reads what it drew, with faded shapes and ghosts that no
real clip has, and it never learns to mend them. Every update makes an estimate of each clean latent
anyway. So some clips come back in a later update, one latent further on, with those estimates as
their previous latents. The target is still the real video, and no pass is added.
"""

import torch
from torch import Tensor, nn

from miralib import ranks
from miralib.training.clips import send
from miralib.training.latents import Latents
from miralib.world import flow
from miralib.world.objective import Batch

WAIT = 8  # updates until a clip comes back, so that successive batches stay unrelated


class OwnPast(nn.Module):
    """Batches of `clips`. Each clip comes back with the chance `share`, again and again.

    Its state is in buffers, so that a checkpoint holds it. Each rank keeps its share of a batch.
    """

    places: Tensor  # [WAIT, B, 3], as `Latents.draw` gives them
    returning: Tensor  # bool [WAIT, B]
    estimates: Tensor  # [WAIT, B, T, P, rows, columns, channels]
    starts: Tensor  # how many clips begin in each file

    def __init__(self, clips: Latents, batch: int, share: float) -> None:
        super().__init__()
        self.clips, self.batch, self.share = clips, batch, share
        slots = WAIT, ranks.per_rank(batch)
        latents = clips.length, clips.players, *clips.parts["z"]
        self.register_buffer("places", torch.zeros(*slots, 3, dtype=torch.long))
        self.register_buffer("returning", torch.zeros(slots, dtype=torch.bool))
        self.register_buffer("estimates", torch.zeros(*slots, *latents))
        self.register_buffer("starts", torch.from_numpy(clips.starts), persistent=False)
        self.batch_axes = dict.fromkeys(("places", "returning", "estimates"), 1)

    def sample(self, step: int) -> Batch:
        """The clips that come back in update number `step`, and new ones in the other places."""
        slot, device = step % WAIT, self.places.device
        new = send(torch.from_numpy(self.clips.draw(self.batch)[ranks.share(self.batch)]), device)
        places, returning = self.places[slot], self.returning[slot]
        places.copy_(torch.where(returning[:, None], places, new))
        batch = self.clips.read(places, device)
        real = torch.cat([batch.before, batch.z[:, :-1]], 1)
        previous = torch.where(flow.broadcast(returning, real), self.estimates[slot], real)

        places[:, 1] += 1  # for those that will come back again
        fits = places[:, 1] < self.starts[places[:, 0]]
        returning.copy_(fits & (ranks.rand(len(places), device=device) < self.share))
        return batch._replace(previous=previous)

    def keep(self, step: Tensor, estimates: Tensor) -> None:
        """Take the model's `estimates` of that update's latents, which have their shape."""
        self.estimates.index_copy_(0, (step % WAIT)[None], estimates[None])
