# %% [markdown]
# # 5. The transformer
#
# What is inside $v_\theta$, the network that turns noise into the next latent? After this chapter
# you can read all of it, compute its attention by hand, and find out which of its inputs it uses.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the table's shipped model

# %%
import numpy as np
import torch
import torch.nn.functional as F

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.heads import by_head
from miralib.book.inside import ball_cover, encode, last_error, space_attention, velocity
from miralib.book.media import slider
from miralib.book.pictures import gallery, overlay
from miralib.book.plots import chain, grids, lines
from miralib.book.results import scores, verdict
from miralib.book.text import say, source, table
from miralib.kernels import ops, plain
from miralib.layers.attention import Attention
from miralib.layers.rope import time_angles
from miralib.layers.stack import AdaLN, Block, SwiGLU, window_mask
from miralib.loading import shipped
from miralib.metrics.activations import last_noised
from miralib.metrics.attention import watch
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.world import WorldModel

chapter = begin("05_transformer", scale, device, minutes={"smoke": 0.3, "cpu": 0.4})
weights = weights or shipped("table")
model = miralib.load(weights, chapter.device, guide=False)  # the transformer alone, as in the paper
world, cfg = model.world.requires_grad_(False), model.world.cfg.stack

# %% [markdown]
# ## Tokens in, velocities out
#
# Each cell of a latent becomes a **token**: a vector $h$ that a stack of blocks refines. At the
# end, each token is read out as the velocity of its own cell.

# %%
clip = unseen_clip(TEST_SEED + 4, 2 * max(cfg.window, 2), model.size, game=model.game)
z, keys = encode(model, clip)
_, latents, views, rows, columns, channels = z.shape
chain(
    ["noisy\nlatent", "embed", "space\nattention", "time\nattention", "feed\nforward", "velocity"],
    "The three boxes in the middle are one block. The keys and the flow time adjust every block.",
    back=(4, 2, f"{cfg.layers} blocks"),
)
source(WorldModel.forward)
say(
    f"A latent is {views} views of {rows} × {columns} cells, so {views * rows * columns} tokens. "
    f"Each grows from {channels} numbers to a **width** of {cfg.width}."
)


# %% [markdown]
# The term `self.known(previous)` is not in the paper. It adds a learned vector for each cell's
# place, and it hands each token its own neighbourhood in the previous latent. A large model can
# learn to fetch that by attention. A small one would spend most of its training on it. The table's
# model has one more such option: its last layer gives the clean latent, from which `velocity` works
# out the direction.
#
# ## Attention
#
# **Attention** lets a token fetch from other tokens. Each token makes a query $q$ (what I look
# for), a key $k$ (what I am) and a value $u$ (what I hand over). These keys have nothing to do with
# the keyboard. A token gets a mean of the values, weighted by how well their keys match its query:
#
# $$y_i = \sum_j \operatorname{softmax}_j\!\left(\frac{q_i \cdot k_j}{\sqrt d}\right) u_j.$$
#
# Several **heads** do this side by side, each with $d$ channels. A dot product adds $d$ terms, so
# with random channels of variance 1 it has variance $d$. Dividing by $\sqrt d$ brings this
# **score** back to variance 1. In **grouped-query attention**, some heads share their keys and
# values, which leaves less to remember in a rollout.

# %%
def attend(q, k, u):
    """For queries [1, heads, N, d], and keys and values [1, kv_heads, M, d]."""
    k, u = (x.repeat_interleave(cfg.heads // cfg.kv_heads, dim=1) for x in (k, u))
    return (q @ k.mT / d**0.5).softmax(-1) @ u


torch.manual_seed(0)
d = cfg.width // cfg.heads
q, (k, u) = torch.randn(1, cfg.heads, 6, d), torch.randn(2, 1, cfg.kv_heads, 6, d)
assert torch.allclose(attend(q, k, u), plain.attend(q, k, u, None), atol=1e-5)


# %% [markdown]
# The paper's layer adds three things to this, which help large transformers to train stably. Each
# answers a weakness of the softmax.
#
# ### QK-norm
#
# Nothing stops training from making the queries and keys longer, and doubling both makes every
# score four times as large. The softmax then **saturates**: one key takes nearly all the weight. A
# weight $w$ has the slope $w (1 - w)$ in its score, so near 0 or 1 it passes back almost no
# gradient, and a head that looks in the wrong place is slow to learn better.
#
# **QK-norm** scales each query and key to the length $\sqrt d$. No score can then exceed
# $\sqrt d \cdot \sqrt d / \sqrt d = \sqrt d$, however large the layer's matrices grow. A head can
# still sharpen its attention, through a learned **gain** on each channel of the query.

# %%
def qk_norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def top_weight(q, k):
    return (q @ k.mT / d**0.5).softmax(-1).amax(-1).mean().item()


queries, some_keys, factors = torch.randn(500, d), torch.randn(60, d), np.linspace(0.5, 8, 16)
grown = [(factor * queries, factor * some_keys) for factor in factors]
lines(
    {
        "without QK-norm": (factors, [top_weight(*pair) for pair in grown]),
        "with QK-norm": (factors, [top_weight(*map(qk_norm, pair)) for pair in grown]),
    },
    "factor by which queries and keys have grown",
    "a query's largest weight, on average",
    f"Random queries attend to {len(some_keys)} random keys. Their directions never change, yet "
    "without QK-norm one key comes to take nearly all the weight.",
)

# %% [markdown]
# ### The output gate
#
# A softmax's weights add up to 1, so a head hands over a mean of values even to a token that needs
# nothing from it. The **output gate** lets that token refuse. Beside its query, the token makes one
# more number $g_i$ for each head, and receives $\operatorname{sigmoid}(g_i)\, y_i$, where the
# sigmoid goes from 0 for shut to 1 for open. Does the trained model use this freedom? A **hook**, a
# function that PyTorch calls with a layer's output, lets us read the gates during one pass.

# %%
outputs = []
hooks = [
    block.space.project.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    for block in world.stack.blocks
]
noisy, times = last_noised(z, tau=0.5)
velocity(model, z, keys)(noisy, times, 0 * times)
for hook in hooks:
    hook.remove()
opened = torch.stack(outputs)[:, -1, :, -cfg.heads :].sigmoid().mT  # [layers, heads, tokens]
by_head(
    {str(number): layer for number, layer in enumerate(opened)},
    "gate (0 is shut, 1 is open)",
    "The gates of space attention, while the last latent is half noise. A dot is one token. A head "
    "whose dots are spread out is heard by some tokens and shut out by others.",
)
say(
    f"In this pass the gates go from {opened.min():.2f} to {opened.max():.2f}, and "
    f"{(opened < 0.1).float().mean():.0%} of them are less than a tenth open."
)

# %% [markdown]
# ### Registers
#
# The gate is set before the token has seen any key, so it cannot depend on whether the search found
# anything. A **register** can. It is an extra key and value that belong to no cell. When no real
# key scores well, the weight goes to the register, and not to a cell that happens to be the least
# bad. In attention across a latent, the registers are extra tokens in each view, which the blocks
# refine like any other and which are dropped at the end. In attention over earlier latents, they
# are learned keys and values.
#
# The table's model does without registers, so we look at the arena's, on its stored kickoff. How
# much of their attention do its cells give to them? The next section explains the two kinds of
# layer in the figure.

# %%
arena = miralib.load(device=chapter.device, guide=False)
stack, past = arena.world.stack, arena.opening.z[None].to(z)
noisy, times = last_noised(past, tau=0.5)
with torch.no_grad(), ops.using("torch"), watch(stack) as looks:
    velocity(arena, past, arena.opening.keys[None].to(keys))(noisy, times, 0 * times)

spare, cells = stack.cfg.registers, stack.grid[0] * stack.grid[1]
is_register = (torch.arange(cells + spare) >= cells).repeat(arena.players)  # they end each view
given, even = {}, {}
for n in range(stack.cfg.layers):  # weights are [latents, heads, queries, keys]
    given[f"space {n}"] = looks[f"blocks.{n}.space"][-1][:, ~is_register][..., is_register].sum(-1)
    even[f"space {n}"] = spare / (spare + cells)
for n in stack.timed:  # and here [tokens, heads, queries, keys], with the registers first
    given[f"time {n}"] = looks[f"blocks.{n}.time"][~is_register][:, :, -1, :spare].sum(-1).T
    even[f"time {n}"] = spare / (spare + stack.cfg.window)
by_head(
    given,
    "share of attention given to registers",
    "The arena's model, while its last latent is half noise. A dot is one cell. The dashed line is "
    "what the registers would get if all keys had the same weight.",
    marks=even,
)
ratios = torch.cat([given[name].mean(1) / even[name] for name in given])
say(
    f"Averaged over the cells, {(ratios > 1).sum()} of the {len(ratios)} heads give the registers "
    "more than that even share. This figure and the gates' each show one pass of a trained model. "
    "They do not show how well a model would do that was trained without these parts."
)


# %% [markdown]
# ### All three together
#
# Here is attention with QK-norm, one register and the gate, checked against the library's. That
# takes each token's queries, keys, values and gates packed into one row. It also turns queries and
# keys by their positions, which we come to below. Angles of zero switch that off.

# %%
def side_by_side(x):
    """Heads [1, heads, N, d] to rows [1, N, heads * d]."""
    return x.transpose(1, 2).flatten(2)


gain, gates = 1 + torch.rand(d), torch.randn(1, cfg.heads, 6, 1)
register = torch.randn(2, cfg.kv_heads, 1, d)  # its key and its value
all_k, all_u = torch.cat([register[:1], qk_norm(k)], dim=2), torch.cat([register[1:], u], dim=2)
by_hand = side_by_side(gates.sigmoid() * attend(gain * qk_norm(q), all_k, all_u))

packed, zero = torch.cat([side_by_side(x) for x in (q, k, u, gates)], dim=-1), torch.zeros(d // 2)
theirs = plain.attention(packed, register, gain, zero.cos(), zero.sin(), mask=None)
assert torch.allclose(by_hand, theirs, atol=1e-5)
source(Attention.forward, plain.attention, plain.split_heads, plain.merge_heads)

# %% [markdown]
# The module holds the weights, and hands the arithmetic between its two matrix products to an
# **operation** in `ops`. There are three: attention, AdaLN and SwiGLU. The functions in `plain`
# define them, and chapter 8 makes them fast. This is the code that trains and the code that plays,
# so whatever you change here changes both.
#
# ## Space, then time
#
# If every token looked at every earlier one, the cost would grow with the square of the clip. So
# attention is **factorised**. In *space* attention, a token sees all tokens of its own latent. In
# *time* attention, it sees its own cell in the last few latents, the **window**. The table's model
# has a window of two latents, its own and the one before, and only its first block has time
# attention. The left panel below shows full attention within that same window.

# %%
source(Block.forward)
time, cell = torch.cartesian_prod(torch.arange(6), torch.arange(4)).T
allowed = window_mask(6, cfg.window)[time][:, time]
grids(
    {
        "full, for comparison": allowed,
        "space": time[:, None] == time,
        "time": allowed & (cell[:, None] == cell),
    },
    "token that is seen",
    "token that looks",
    "Who may see whom, in yellow, for six latents of four cells each. Nobody sees a later latent.",
)

# %% [markdown]
# That last point matters most, so we test it on the trained model. Wrecking the last latent must
# leave every earlier velocity as it was.

# %%
field, tau = velocity(model, z, keys), torch.full((1, latents), 0.5).to(z)
wrecked = torch.cat([z[:, :-1], torch.randn_like(z[:, -1:])], dim=1)
change = (field(wrecked, tau, 0 * tau) - field(z, tau, 0 * tau)).abs().amax((0, 2, 3, 4, 5))
assert change[:-1].max() < 1e-5 < change[-1]

# %% [markdown]
# Here is where the token on the puck looks, in each layer of space attention.

# %%
attention = space_attention(model, clip)
query = (0, *divmod(ball_cover(model, clip)[0].argmax(), columns))
maps = [overlay(clip.frames[:, -1], layer[query], query) for layer in attention]
slider("layer", {str(number): np.concatenate(m, axis=1) for number, m in enumerate(maps)})
gallery(
    {f"layer {number}": m for number, m in enumerate(maps)},
    [f"view {view}" for view in range(views)],
    "The attention of the token in the white frame, averaged over heads. Yellow is much. Compare "
    "its neighbours with the rest of its view, and with the other views.",
)

# %% [markdown]
# ## Knowing where and when
#
# Attention by itself has no idea of position. **Rotary position embeddings** (RoPE) treat the
# channels of a query or key in pairs, and turn each pair by an angle that grows with the token's
# position. Each pair has a speed $\omega$ of its own, and at position $m$ is turned by $m \omega$.
#
# Write a pair as one complex number. Turning it is then multiplying by $e^{i m \omega}$, and the
# dot product of two pairs is $\operatorname{Re}(q\, k^*)$, where $k^*$ is the conjugate of $k$. For
# a query at $m$ and a key at $n$, that gives
#
# $$\operatorname{Re}\!\left(q\, e^{i m \omega}\, k^* e^{-i n \omega}\right)
#   = \operatorname{Re}\!\left(q\, k^* e^{i (m - n) \omega}\right).$$
#
# So a match depends on how far apart two tokens are, and not on where they are. That is why a
# rollout can go on for ever. A fast pair tells neighbours apart but soon comes full circle, and a
# slow pair tells near from far.

# %%
angles = time_angles(0, 6, world.stack.rate, d)  # [positions, pairs]
turned = torch.complex(*q.chunk(2, dim=-1)) * torch.exp(1j * angles)  # channel c pairs with c + d/2
by_hand = torch.cat([turned.real, turned.imag], dim=-1)
assert torch.allclose(by_hand, plain.rotate(q, angles.cos(), angles.sin()), atol=1e-5)
source(plain.rotate)


def match(query_at, key_at):
    turns = [time_angles(at, 1, world.stack.rate, d) for at in (query_at, key_at)]
    pair = [plain.rotate(x[0, 0, :1], a.cos(), a.sin()) for x, a in zip((q, k), turns, strict=True)]
    return (pair[0] * pair[1]).sum().item()


places = [(2, 0), (1_000_002, 1_000_000), (3, 0)]
table(["Query at latent", "Key at latent", "q · k"], [(*p, f"{match(*p):.3f}") for p in places])
assert abs(match(*places[0]) - match(*places[1])) < 1e-3

# %% [markdown]
# ## Being told the keys
#
# The players' keys and the flow time are not tokens. They are summed into one vector, the
# **condition** $c$. Wherever a block normalises a token, $c$ then sets the scale and the shift of
# each channel. This is **adaptive layer normalisation**:
#
# $$\operatorname{AdaLN}(h, c) = (1 + \gamma(c))\, \operatorname{LN}(h) + \beta(c).$$
#
# Both $\gamma$ and $\beta$ start at zero, so a new model begins by ignoring its condition. The
# feed-forward layer, **SwiGLU**, is the last piece: two linear maps, of which one gates the other.

# %%
source(AdaLN.forward, plain.adaln, SwiGLU, plain.swiglu)
parts = {".space.": "space attention", ".time.": "time attention", ".mlp.": "feed-forward"}
parts |= {".modulation.": "AdaLN", "": "embeddings and the rest"}
sizes = dict.fromkeys(parts.values(), 0)
for name, parameter in world.named_parameters():
    inside = name if name.startswith("stack.") else ""
    sizes[next(label for key, label in parts.items() if key in inside)] += parameter.numel()
table(["Part", "Parameters"], [(label, f"{size:,}") for label, size in sizes.items()])


# %% [markdown]
# ## Experiment: which inputs does it use?
#
# The next latent can depend on three things: the keys, the previous latent that each token is
# handed, and the past that time attention sees. We spoil one at a time, by taking it from another
# match, and ask for the last latent from pure noise. If the error does not rise, the model was not
# using that input.

# %%
def splice(past, last):
    """All but the last latent from one clip, and the last from another."""
    return torch.cat([past[:, :-1], last[:, -1:]], dim=1)


seeds = range(TEST_SEED, TEST_SEED + chapter.pick(smoke=2, cpu=48, gpu=128))
clips = [encode(model, unseen_clip(n, 2 * latents, model.size, game=model.game)) for n in seeds]
rises = {"keys": [], "previous latent": [], "what time attention sees": []}
for (z, keys), (other_z, other_keys) in zip(clips, clips[1:] + clips[:1], strict=True):
    previous, other_previous = world.shifted(z), world.shifted(other_z)
    whole = last_error(model, z, previous, keys).mean()
    spoilt = [
        (z, previous, other_keys),
        (z, splice(previous, other_previous), keys),
        (splice(other_z, z), splice(other_previous, previous), keys),
    ]
    for name, inputs in zip(rises, spoilt, strict=True):
        rises[name].append(100 * (last_error(model, *inputs).mean() / whole - 1))

# %%
scores(
    chapter,
    rises,
    "rise in the squared error of the next latent (%)",
    "What it costs to take one input from another match. A grey dot is one match.",
)
verdict(
    chapter,
    rises["what time attention sees"],
    paper="The past reaches the model through time attention (section 4.4). In the paper's design "
    "it has no other way in.",
    ours="The rise in error when time attention sees another match, and the previous latent is "
    "still the true one",
    unit="%",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# Our model has two ways to see the past, and it uses both, but it leans far more on the previous
# latent that each token is handed. That latent holds two frames, so it already tells speeds, and
# the table hides nothing that a longer memory would have to supply. The keys move a disc by three
# pixels at most in the tenth of a second that a latent lasts, but their effect adds up over a
# rollout.
#
# A spoilt input is a lie, which is worse than no input. So these rises do not say how good a model
# would be that was *trained* without one. That takes a training run for each.
#
# [The next chapter](06_players.ipynb) looks at what passes between the four views.
#
# ## Exercises
#
# **1. The window.** Return the bool mask of time attention: row $t$ is true for the `window`
# latents that end with $t$.

# %%
masking = Exercise(
    7,
    3,
    expect=window_mask(7, 3),
    hint="subtract a row of times from a column.",
    mistakes={
        "this sees the future. The row is the latent that looks.": window_mask(7, 3).T,
        "the window counts the latent itself, so yours is one too long.": window_mask(7, 4),
        "this sees all of the past, and not just the window.": window_mask(7, 7),
    },
)


@masking.check
def my_mask(steps, window):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@masking.solution
def solved_mask(steps, window):
    return torch.ones(steps, steps).tril().triu(1 - window).bool()


# %% [markdown]
# **2. AdaLN.** Given tokens `h` and the vectors `gamma` and `beta`, return the modulated tokens.
# `F.layer_norm(h, h.shape[-1:])` is LN.

# %%
norm, h, c = world.stack.norm, *torch.randn(2, 1, cfg.width).to(z)
given = h, *norm.modulation(c).chunk(2, dim=-1)
modulated = norm(h[None], c)[0]
modulating = Exercise(
    *given,
    expect=modulated,
    hint="normalise first, then scale and shift.",
    mistakes={
        "a `gamma` of zero must leave the scale as it is, and yours would erase the token.": (
            modulated - F.layer_norm(h, h.shape[-1:])
        ),
        "the shift `beta` is missing.": modulated - given[2],
    },
)


@modulating.check
def my_adaln(h, gamma, beta):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@modulating.solution
def solved_adaln(h, gamma, beta):
    return (1 + gamma) * F.layer_norm(h, h.shape[-1:]) + beta


# %% [markdown]
# **3. A head that looks back.** Design a head of time attention by hand. Every latent makes the
# same query and the same key, so only RoPE tells them apart. Return that `(query, key)`, each of 32
# channels, such that in a window of 8 a latent gives at least 90% of its attention to the latent
# `lag` steps before it. `speeds` `[16]` holds each pair's $\omega$, in radians for each latent.
# The head has QK-norm and no gain, so longer vectors will not help. `look_back` gives its weights.

# %%
rope = time_angles(0, 8, rate=10, head=32)


def look_back(query, key):
    """The last latent's weights [8], from itself at place 0 to the oldest at place 7."""
    query, key = (plain.rotate(qk_norm(x.float()), rope.cos(), rope.sin()) for x in (query, key))
    return (key @ query[-1] / 32**0.5).softmax(0).flip(0)


looking = Exercise(
    3,
    rope[1],
    expect=lambda pair: look_back(*pair)[3] >= 0.9,
    hint="a score is highest when the two vectors point the same way once RoPE has turned them.",
    mistakes={
        "your turn goes the wrong way: with query and key swapped, the peak is at the lag.": (
            lambda pair: look_back(*pair[::-1]).argmax() == 3 and look_back(*pair)[3] < 0.1
        ),
        "the fastest pair comes full circle in four latents, so two ages tie. Add a slower one.": (
            lambda pair: look_back(*pair)[[3, 7]].min() > 0.4
        ),
        "the peak is in the right place, but too low. Slow pairs hardly tell neighbours apart, and "
        "they use up the fixed length.": (
            lambda pair: look_back(*pair).argmax() == 3 and look_back(*pair)[3] < 0.9
        ),
    },
)


@looking.check
def my_head(lag, speeds):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@looking.solution
def solved_head(lag, speeds):
    key = torch.zeros(32)
    key[:2] = 1  # the fastest pair is the sharpest, and the next breaks its tie between two ages
    back = -lag * speeds  # RoPE turns the query further than the wanted key, by lag * speeds
    query = plain.rotate(key, back.cos(), back.sin())
    return query, key
