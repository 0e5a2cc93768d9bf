"""The checkers of assignment 4."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from miralib.assignments.comparing import require, same, shaped
from miralib.table.layout import ROLES

WIDTH = 64
ORDER = torch.tensor(ROLES)[:, 1:].argsort()  # [view, role]: the player who has that colour there


class _OwnKeys(nn.Linear):
    def __init__(self) -> None:
        super().__init__(12, WIDTH)

    def forward(self, keys: Tensor, absent: Tensor | None = None) -> Tensor:
        return super().forward(keys.flatten(-2).float())


def by_role(answer: Any) -> None:
    x, players = torch.randn(2, 3, 4, 5), torch.arange(4)
    cyclic = x[:, :, (players[:, None] + players) % 4].flatten(-2)
    mistakes = {"Player 1's team-mate is player 0, and player 3's is player 2.": cyclic}
    same(answer(x), x[:, :, ORDER].flatten(-2), mistakes=mistakes)


def all_keys(answer: Any) -> None:
    net, keys, absent = (
        answer(_OwnKeys()),
        torch.rand(2, 3, 4, 2, 6) < 0.5,
        torch.rand(2, 3, 4) < 0.5,
    )

    def mixed(each: Tensor) -> Tensor:
        return net.mix(each[:, :, ORDER].flatten(-2))

    mistakes = {
        "An absent player's keys still get through.": mixed(net.own(keys)),
        "An absent player looks like an idle one.": mixed(net.own(keys & ~absent[..., None, None])),
    }
    wanted = mixed(torch.where(absent[..., None], net.unknown, net.own(keys)))
    same(net(keys, absent), wanted, mistakes=mistakes)


def withhold(answer: Any) -> None:
    absent = shaped(answer(torch.zeros(4000, 3, 4, 2, 6, dtype=torch.bool), 0.2), (4000, 3, 4))
    require(absent.dtype == torch.bool, f"The result is {absent.dtype}, and not torch.bool.")
    require((absent == absent[:, :1]).all(), "A player is absent for all of a clip, or none of it.")
    mistakes = {"True means absent.": torch.tensor(0.8)}
    same(absent.float().mean(), torch.tensor(0.2), "The share who are absent", 0.02, mistakes)
    require(absent.all(-1).float().mean() < 0.02, "Each player needs a draw of their own.")


def warm_start(answer: Any) -> None:
    single: Any = nn.Module()
    single.keys, single.head = _OwnKeys(), nn.Linear(WIDTH, 4)
    single.identities = nn.Parameter(torch.randn(1, 5, WIDTH))
    before, net = deepcopy(single), answer(single)
    shared = {x.data_ptr() for x in net.parameters()} & {x.data_ptr() for x in single.parameters()}
    require(not shared, "The new model shares weights with `single`. Make a deep copy.")
    same(net.head.weight, before.head.weight, "A copied weight")
    require(hasattr(net.keys, "mix"), "Its `keys` must be an `AllKeys`.")
    keys, nobody = torch.rand(2, 3, 4, 2, 6) < 0.5, torch.zeros(2, 3, 4, dtype=torch.bool)
    same(net.keys(keys, nobody), before.keys(keys), "At first, a view's vector of keys")
    added = shaped(net.identities, (4, 5, WIDTH), "`identities`") - before.identities
    require(isinstance(net.identities, nn.Parameter), "`identities` must be an nn.Parameter.")
    same(added.var(0).mean().sqrt(), torch.tensor(0.2), "The deviation between views", 0.04)


def spoil(answer: Any) -> None:
    places = torch.randn(1000, 5, 4, 5, 2)
    offsets = shaped(answer(places.clone(), 0.3, 2), places.shape) - places
    first = offsets[:, 0]
    spoiled = first.abs().amax((2, 3)) > 0
    same(spoiled.float().mean(), torch.tensor(0.3), "The share of spoiled views", within=0.04)
    require(spoiled.all(1).float().mean() < 0.05, "Each view needs a draw of its own.")
    spread = first[spoiled].var(1).mean().sqrt()
    same(spread, torch.tensor(2.0), "The deviation of the bodies' offsets", within=0.1)
    same(offsets[:, 1:], 0.9 * offsets[:, :-1], "The offset in a later frame")


STEPS: dict[str, Callable[[Any], None]] = {
    "by_role": by_role,
    "AllKeys": all_keys,
    **{step.__name__: step for step in (withhold, warm_start, spoil)},
}
