"""The arithmetic and the memory traffic of a streamed step, counted from shapes, and their plot."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from miralib.book.canvas import GREY, PALETTE, panels, show
from miralib.codec.config import UPSAMPLE, CodecConfig
from miralib.layers import StackConfig
from miralib.world import WorldConfig


@dataclass(frozen=True)
class Cost:
    flops: float
    moved: float  # bytes read from memory and written to it

    @property
    def intensity(self) -> float:
        return self.flops / self.moved

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.moved + other.moved)

    def __rmul__(self, times: int) -> "Cost":
        return Cost(times * self.flops, times * self.moved)


@dataclass(frozen=True)
class Roof:
    peak: float  # FLOP a second
    bandwidth: float  # bytes a second

    def seconds(self, cost: Cost) -> float:
        """The least time that the work can take."""
        return max(cost.flops / self.peak, cost.moved / self.bandwidth)


H100 = Roof(989e12, 3.35e12)  # NVIDIA's figures for the SXM card, in bf16 without sparsity


def product(rows: int, inputs: int, outputs: int, size: int) -> Cost:
    """[rows, inputs] @ [inputs, outputs], in numbers of `size` bytes."""
    moved = rows * inputs + inputs * outputs + rows * outputs
    return Cost(2 * rows * inputs * outputs, size * moved)


def decode_attention(cfg: StackConfig, tokens: int, size: int, fused: bool = True) -> Cost:
    """One layer's time attention for one latent, on a full ring, without its projections."""
    head, seen = cfg.width // cfg.heads, cfg.window + cfg.registers
    q, k, scores = cfg.width, cfg.kv_heads * head, cfg.heads * seen  # numbers for each token
    if fused:  # `packed` in, the ring read or written once, and the result out
        moved = (q + 2 * k + cfg.heads) + 2 * k * cfg.window + q
    else:  # the operations of `plain.ring_attention`, each reading its input and writing its output
        moved = sum(
            [
                2 * 2 * (q + k) + 2 * q,  # QK-norm and RoPE; the gain
                2 * 2 * k,  # into the ring
                2 * k * (cfg.window + seen) if cfg.registers else 0,  # registers joined to it
                q + k * seen + scores,  # q k
                2 * scores,  # softmax
                scores + k * seen + q,  # weights v
                2 * q + cfg.heads,  # the gate
            ]
        )
    return Cost(tokens * (4 * head * scores + 6 * (q + k)), tokens * size * moved)


def one_pass(cfg: StackConfig, latents: int, tokens: int, size: int) -> dict[str, Cost]:
    """A stack's work by kind, on `latents` separate latents of `tokens` tokens, registers included.

    The residual stream is float32. Counts for single numbers, such as 8 for a norm, are rough:
    memory sets their time.
    """
    rows, width, hidden = latents * tokens, cfg.width, round(cfg.mlp * cfg.width)
    kv = cfg.kv_heads * width // cfg.heads
    timed = len({*range(0, cfg.layers, cfg.time_every), cfg.layers - 1 if cfg.time_last else 0})
    packed = width + 2 * kv + cfg.heads
    projections = product(rows, width, packed, size) + product(rows, width, width, size)
    space = Cost(4 * rows * tokens * width, 2 * size * rows * (width + kv))
    trimmings = Cost(rows * (7 * width + 6 * kv), 2 * size * rows * (2 * width + kv))
    mlp = product(rows, width, 2 * hidden, size) + product(rows, hidden, width, size)
    norms = 2 * cfg.layers + timed + 1
    return {
        "matrix products": (cfg.layers + timed) * projections + cfg.layers * mlp,
        "space attention": cfg.layers * space,
        "its QK-norm, RoPE and gate": cfg.layers * trimmings,
        "decode attention": timed * decode_attention(cfg, rows, size),
        "AdaLN": norms * Cost(8 * rows * width, (4 + size) * rows * width),
        "residual sums": (norms - 1) * Cost(rows * width, (4 + 4 + size) * rows * width),
        "SwiGLU": cfg.layers * Cost(5 * rows * hidden, 3 * size * rows * hidden),
    }


def world_tokens(world: WorldConfig, codec: CodecConfig) -> int:
    return world.players * (codec.grid[0] * codec.grid[1] + world.stack.registers)


def one_step(world: WorldConfig, codec: CodecConfig, steps: int, size: int) -> dict[str, Cost]:
    """`steps` passes to draw a latent, one to remember it, and one of the decoder for each view.

    It leaves out the layers around the stacks, and those that make AdaLN's scales and shifts.
    """
    cells = UPSAMPLE**2 * codec.grid[0] * codec.grid[1] + codec.decoder.registers
    drawn = one_pass(world.stack, 1, world_tokens(world, codec), size)
    decoded = one_pass(codec.decoder, world.players, cells, size)
    return {kind: (steps + 1) * drawn[kind] + decoded[kind] for kind in drawn}


def rooflines(charts: Mapping[str, tuple[Roof, Mapping[str, Cost]]], caption: str) -> None:
    """A panel for each title: its roof, and on it each kind of work at its intensity."""
    figure, axes = panels(1, len(charts), height=4.6)
    x = np.geomspace(0.1, 3000, 400)
    for ax, (title, (roof, costs)) in zip(axes, charts.items(), strict=True):
        ridge = roof.peak / roof.bandwidth
        ax.loglog(x, np.minimum(roof.peak, x * roof.bandwidth) / 1e9, color="black", linewidth=1)
        ax.axvline(ridge, color=GREY, linestyle=":")
        ax.text(ridge, 0.02, f" ridge: {ridge:.0f}", transform=ax.get_xaxis_transform())
        for (name, cost), colour, marker in zip(costs.items(), PALETTE, "osD^vP*", strict=False):
            rate = cost.flops / roof.seconds(cost) / 1e9
            ax.plot(cost.intensity, rate, marker, color=colour, markersize=8, label=name)
        ax.set_title(title, fontsize=10)
        ax.set(xlabel="arithmetic intensity (FLOP a byte)", ylabel="best possible rate (GFLOP/s)")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    show(figure, caption)
