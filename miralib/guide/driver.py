"""The keys of a player who is absent: a network that imitates the players in the data."""

import torch
from torch import Tensor, nn

from miralib import bodies as B
from miralib.guide.axes import frame, local
from miralib.guide.network import Network
from miralib.keys import KEYS

# For each car: itself, its team-mate and its two opponents, as bodies.
ORDER = ((1, 2, 3, 4), (2, 1, 4, 3), (3, 4, 1, 2), (4, 3, 2, 1))


class Driver(nn.Module):
    """It chooses among all 512 sets of keys at once, so that the keys of a choice fit together."""

    bits: Tensor
    order: Tensor
    attack: Tensor

    def __init__(self, width: int, layers: int, rows: int) -> None:
        super().__init__()
        self.net = Network(53 + rows * len(KEYS), 2 ** len(KEYS), width, layers)
        self.register_buffer("bits", 2 ** torch.arange(len(KEYS)), persistent=False)
        self.register_buffer("order", torch.tensor(ORDER), persistent=False)
        # Half a turn of the field puts the second team where the first is.
        attack = torch.tensor([[1.0, 1, 1]] * 2 + [[-1, -1, 1]] * 2)
        self.register_buffer("attack", attack, persistent=False)

    def forward(self, state: Tensor, held: Tensor) -> Tensor:
        """Logits [B, 4, 512], for `state` [B, 5, FIELDS] and its keys `held` [B, 4, rows, 9]."""
        cars, ball, others = state[:, 1:], state[:, :1], state[:, self.order[:, 1:]]
        axes, place = frame(cars), cars[..., B.POSITION]
        vectors = [cars[..., B.VELOCITY], cars[..., B.SPIN] / 2, ball[..., B.VELOCITY]]
        scalars = [cars[..., B.TANK], cars[..., B.GROUNDED], ball[..., B.AWAY].expand(-1, 4, -1)]
        for body in (ball, *others.unbind(2)):
            way = body[..., B.POSITION] - place
            gap = way.norm(dim=-1, keepdim=True)
            vectors.append(2 * way / (gap + 0.2))
            scalars.append((gap + 0.2).log())
        mate = others[:, :, 0, B.POSITION]
        scalars.append((mate - ball[..., B.POSITION]).norm(dim=-1, keepdim=True).add(0.2).log())
        field = [self.attack * x / 2 for x in (place, ball[..., B.POSITION], mate)]
        field += [self.attack * x for x in (ball[..., B.VELOCITY], cars[..., B.VELOCITY])]
        bearing = (axes.mT * self.attack[..., None]).flatten(-2)
        parts = [local(vectors, axes), *field, bearing, *scalars, held.flatten(-2).float()]
        return 4 * self.net(torch.cat(parts, -1))

    def number(self, keys: Tensor) -> Tensor:
        """Bool [..., 9] to which of the 512 sets it is."""
        return (keys * self.bits).sum(-1)

    def choose(self, state: Tensor, held: Tensor, luck: Tensor) -> Tensor:
        """Bool [B, 4, 9], drawn with the uniform numbers `luck` [B, 4, 1]."""
        chances = self(state, held).softmax(-1).cumsum(-1)
        return (chances[..., :-1] < luck).sum(-1, keepdim=True) & self.bits > 0
