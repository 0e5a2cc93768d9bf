"""The velocity network, and its warm start from one view to several."""

from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from miralib.codec import CodecConfig
from miralib.config import Few, FewOrNone, Width, config
from miralib.errors import MiraError
from miralib.keys import KEYS
from miralib.layers import Cache, Stack, StackConfig
from miralib.layers.stack import Block
from miralib.world import flow
from miralib.world.conditioning import KeyEmbedding, TimeEmbedding

NEAREST = 0.05  # to the data in flow time, where a velocity is worked out from a clean latent


@config
class WorldConfig:
    stack: StackConfig  # the transformer's shape
    players: Few = 4  # views that it draws together, one for each player
    # Each token is also given this many cells each way of the previous clean latent. The paper
    # has 0, and its authors' code has 1.
    previous: FewOrNone = 0
    own_keys: bool = False  # a view is modulated by its own player's keys, not by everybody's
    place_embedding: bool = False  # a learned vector for each place in each view
    key_names: tuple[str, ...] = KEYS  # those of its game
    # For each player's view, the order in which it reads everybody's keys, its own first. What one
    # view has learned then holds in all. In the paper all views are given the same mix.
    key_order: tuple[tuple[FewOrNone, ...], ...] | None = None

    # The rest are the arms of the paper's ablations.
    other_keys: FewOrNone = 0  # a model of one view also reads the keys of this many other players
    predict: Literal["velocity", "clean"] = "velocity"  # what the last layer gives
    input_rank: Width | None = None  # a token passes through this many values on its way in

    def __post_init__(self) -> None:
        if self.previous and self.previous % 2 == 0:
            raise ValueError("previous must be 0 or odd")
        if not self.key_names or len({*self.key_names}) < len(self.key_names):
            raise ValueError("key_names must name one or more keys, each once")
        if self.other_keys and (self.players > 1 or self.own_keys):
            raise ValueError("other_keys is for a model of one view, without own_keys")
        if (order := self.key_order) is not None:
            everybody = tuple(range(len(order)))
            if order[:1] != (everybody,) or any(tuple(sorted(row)) != everybody for row in order):
                raise ValueError(
                    "each row of key_order names every player once, the first in order"
                )
            if self.own_keys or self.other_keys or self.players not in (1, len(order)):
                raise ValueError("key_order needs a row for each view, and no own_ or other_keys")

    @property
    def key_streams(self) -> int:
        return len(self.key_order) if self.key_order else self.players + self.other_keys

    def keys_of_views(self, views: int) -> list[list[int]]:
        """Whose keys a clip is given, for each of a match's `views` that may be its first."""
        if self.key_order:
            return [list(row) for row in self.key_order]
        return [[(view + n) % views for n in range(self.key_streams)] for view in range(views)]


def neighbours(x: Tensor, size: int) -> Tensor:
    """[B, T, P, rows, columns, D] to [..., D * size**2]: each cell with those around it."""
    padded = F.pad(x, (0, 0) + (size // 2,) * 4)
    return padded.unfold(3, size, 1).unfold(4, size, 1).flatten(-3)


class Neighbourhood(nn.Linear):
    """A linear layer on each cell's `neighbours`, as a convolution. That spares copying them,
    which for tokens of pixels would be most of an update."""

    def __init__(self, channels: int, size: int, outputs: int) -> None:
        super().__init__(size**2 * channels, outputs, bias=False)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, P, rows, columns, channels] to [..., outputs]."""
        kernel = self.weight.view(self.out_features, -1, self.size, self.size)
        out = F.conv2d(x.flatten(0, 2).permute(0, 3, 1, 2), kernel, padding=self.size // 2)
        return out.permute(0, 2, 3, 1).unflatten(0, x.shape[:3])


def _embedding(values: int, width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(values, width)
    return nn.Sequential(nn.Linear(values, rank, False), nn.Linear(rank, width))


def _previous_embedding(channels: int, size: int, width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(size**2 * channels, width, False)
    return nn.Sequential(Neighbourhood(channels, size, rank), nn.Linear(rank, width, False))


def _paired(block: type[Block], cfg: StackConfig, timed: bool, conditioned: bool) -> Block:
    """A reader's block that leaves the random numbers where the stock one would.

    So with one seed, all weights but its own begin as the baseline's do.
    """
    with torch.random.fork_rng(devices=[]):
        made = block(cfg, timed, conditioned)
    Block(cfg, timed, conditioned)
    return made


class WorldModel(nn.Module):
    """v(z_tau, tau, delta | past, keys). Latents are [B, T, P, rows, columns, channels].

    `block` is a class to use in place of `Block`, and is called as that is.
    """

    START_SHARE = 0.05  # of its training clips begin with the start token, as a stream does

    def __init__(
        self, cfg: WorldConfig, codec: CodecConfig, block: type[Block] | None = None
    ) -> None:
        super().__init__()
        self.cfg, self.codec_cfg, self.block = cfg, codec, None if block is Block else block
        width, channels = cfg.stack.width, codec.channels
        self.embed = _embedding(channels, width, cfg.input_rank)
        if cfg.previous:
            self.embed_previous = _previous_embedding(channels, cfg.previous, width, cfg.input_rank)
            self.start = nn.Parameter(torch.zeros(channels))  # stands before the first latent
        places = torch.zeros(cfg.players, *codec.grid, width)
        self.places = nn.Parameter(places.normal_(std=0.2)) if cfg.place_embedding else 0
        order = cfg.key_order and cfg.key_order[: cfg.players]
        self.keys = KeyEmbedding(
            width, cfg.key_streams, codec.time_stride, cfg.own_keys, len(cfg.key_names), order
        )
        self.time = TimeEmbedding(width)
        rate = codec.fps / codec.time_stride
        make: Any = partial(_paired, self.block) if self.block else Block
        self.stack = Stack(cfg.stack, cfg.players, codec.grid, rate, conditioned=True, block=make)
        self.head = nn.Linear(width, channels)
        nn.init.normal_(self.head.weight, std=0.1 / width**0.5)
        self._attached: str | None = None

    def attach(self, name: str, conditioning: nn.Module) -> None:
        """Give it a module that turns states [B, T, P, ...] into the `extra` of `forward`.

        That is trained and saved with the model, under `name`. Its config is its `cfg`.
        """
        self.add_module(name, conditioning.to(self.head.weight.device))
        self._attached = name

    @property
    def conditioning(self) -> nn.Module | None:
        """What `attach` gave it. The paper's model has none."""
        return self.get_submodule(self._attached) if self._attached else None

    def attached_settings(self) -> dict[str, Any]:
        """The config of its `conditioning` by that one's name, as files record it."""
        module: Any = self.conditioning
        return {self._attached: asdict(module.cfg)} if self._attached else {}

    def shifted(self, z: Tensor, before: Tensor | None = None) -> Tensor:
        """Each latent's predecessor. The first has `before` [B, 1, ...], or the start token."""
        if not self.cfg.previous:
            return z  # it is not read
        return torch.cat(
            [self.start.expand_as(z[:, :1]) if before is None else before, z[:, :-1]], 1
        )

    def known(self, previous: Tensor) -> Tensor | int:
        """What is added to each token whatever its noise: its place, and the previous latent."""
        if not self.cfg.previous:
            return self.places
        cells = previous if self.cfg.input_rank else neighbours(previous, self.cfg.previous)
        return self.embed_previous(cells) + self.places

    def forward(
        self,
        z: Tensor,
        tau: Tensor,
        delta: Tensor,
        *,
        previous: Tensor,
        keys: Tensor,
        absent: Tensor,
        cache: Cache | None = None,
        extra: Tensor | None = None,
    ) -> Tensor:
        """The mean velocity of noisy latents `z` over flow times `tau` to `tau + delta` [B, T].

        `previous` has the shape of `z`; `keys` is bool [B, T, P, 2, 9] and `absent` bool [B, T, P].
        `extra` is added to the tokens, [B, T, P, rows, columns, width]. Each view may have flow
        times of its own, [B, T, P].
        """
        x = self.embed(z) + self.known(previous)
        x = x if extra is None else x + extra
        c = F.silu(self.time(tau, delta) + self.keys(keys, absent))
        x = self.stack(rearrange(x, "b t p h w d -> b t p (h w) d"), c, cache)
        return self.velocity(x, z, tau)

    def velocity(self, x: Tensor, z: Tensor, tau: Tensor) -> Tensor:
        """From the stack's output `x` for the noisy latents `z`, whose shape the result has."""
        out = self.head(x).view(z.shape).float()
        if self.cfg.predict == "velocity":
            return out
        return (out - z) / flow.broadcast(1 - tau, z).clamp(min=NEAREST)


def warm_start(single: WorldModel, players: int) -> WorldModel:
    """A model of `players` views that begins with all that a model of one view has learned."""
    if single.cfg.players != 1:
        raise MiraError(f"A warm start needs a model of one view, not of {single.cfg.players}.")
    state = single.state_dict()
    if single.cfg.place_embedding:
        state["places"] = state["places"].repeat(players, 1, 1, 1)
    if not single.cfg.own_keys and not single.cfg.key_order:  # the mean of the players' vectors
        state["keys.mix.weight"] = state["keys.mix.weight"].repeat(1, players) / players
    return _rebuilt(single, replace(single.cfg, players=players), single.block, state)


def with_block(source: WorldModel, block: type[Block]) -> WorldModel:
    """The same model with other blocks. Weights that `source` lacks begin as new."""
    return _rebuilt(source, source.cfg, block, source.state_dict())


def without_conditioning(source: WorldModel) -> WorldModel:
    """A copy of the transformer alone."""
    return _rebuilt(source, source.cfg, source.block, source.state_dict(), conditioned=False)


def _rebuilt(
    source: WorldModel,
    cfg: WorldConfig,
    block: type[Block] | None,
    weights: dict[str, Tensor],
    conditioned: bool = True,
) -> WorldModel:
    """A new model on the device of `source`, with those of the `weights` that fit it."""
    model = WorldModel(cfg, source.codec_cfg, block)
    if conditioned and source._attached:
        model.attach(source._attached, deepcopy(source.get_submodule(source._attached)))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    fitting = {name: x for name, x in weights.items() if shapes.get(name) == x.shape}
    model.load_state_dict(fitting, strict=False)
    return model.to(source.head.weight.device)
