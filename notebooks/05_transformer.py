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
from miralib.book.inside import ball_cover, encode, last_error, space_attention, velocity
from miralib.book.media import slider
from miralib.book.pictures import gallery, overlay
from miralib.book.plots import chain, grids
from miralib.book.results import scores, verdict
from miralib.book.text import say, source, table
from miralib.kernels import plain
from miralib.layers.attention import Attention
from miralib.layers.rope import time_angles
from miralib.layers.stack import AdaLN, Block, SwiGLU, window_mask
from miralib.loading import shipped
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
# Two lines there are not in the paper. `places` is a learned vector for each cell. And `previous`
# hands each token its own neighbourhood in the latent before. A large model can learn to fetch that
# by attention. A small one would spend most of its training on it. The table's model has one more
# such option: its last layer gives the clean latent, from which `velocity` works out the direction.
#
# ## Attention
#
# **Attention** lets a token fetch from other tokens. Each token makes a query $q$ (what I look
# for), a key $k$ (what I am) and a value $u$ (what I hand over). These keys have nothing to do with
# the keyboard. A token gets a mean of the values, weighted by how well their keys match its query:
#
# $$y_i = \sum_j \operatorname{softmax}_j\!\left(\frac{q_i \cdot k_j}{\sqrt d}\right) u_j.$$
#
# Several **heads** do this side by side, each with $d$ channels. In **grouped-query attention**,
# some heads share their keys and values, which leaves less to remember in a rollout.

# %%
torch.manual_seed(0)
d = cfg.width // cfg.heads
q, (k, u) = torch.randn(1, cfg.heads, 6, d), torch.randn(2, 1, cfg.kv_heads, 6, d)
shared_k, shared_u = (x.repeat_interleave(cfg.heads // cfg.kv_heads, dim=1) for x in (k, u))
by_hand = (q @ shared_k.mT / d**0.5).softmax(-1) @ shared_u
assert torch.allclose(by_hand, plain.attend(q, k, u, None), atol=1e-5)
source(Attention.forward, plain.attention, plain.split_heads, plain.merge_heads)

# %% [markdown]
# The layer adds three things that keep training calm. **QK-norm** scales queries and keys to a
# fixed length, so that no match can grow without bound. An **output gate** lets a head say nothing.
# And **registers** are spare tokens and slots that belong to no cell, where a query can rest when
# nothing else is of use. The table's model does without them.
#
# The module holds the weights, and hands the arithmetic between its two matrix products to an
# **operation** in `ops`. There are three: attention, AdaLN and SwiGLU. The functions in `plain`
# define them, and chapter 8 makes them fast. This is the code that trains and the code that plays,
# so whatever you change here changes both.
#
# ## Space, then time
#
# If every token looked at every earlier one, the cost would grow with the square of the clip. So
# attention is **factorised**. In *space* attention, a token sees all tokens of its own latent. In
# *time* attention, it sees its own cell in the last few latents, the **window**.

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
# position. A dot product only feels the *difference* of two angles. So a match depends on how far
# apart two tokens are, and not on where they are. That is why a rollout can go on for ever.

# %%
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
# The next latent can depend on three things: the keys, the previous latent, and the older latents
# that time attention reaches. We spoil one at a time, by taking it from another match, and ask for
# the last latent from pure noise. If the error does not rise, the model was not using that input.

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
# Our model has two ways to see the past, and the figure shows how it divides its trust between
# them. A single latent holds two frames, so it already tells speeds. Time attention can add only
# what is older, or hidden, and the table hides nothing. The keys move a disc by three pixels at
# most in the tenth of a second that a latent lasts, but their effect adds up over a rollout.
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
masking = Exercise(7, 3, expect=window_mask(7, 3), hint="subtract a row of times from a column.")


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
modulating = Exercise(*given, expect=norm(h[None], c)[0], hint="a `gamma` of zero changes nothing.")


@modulating.check
def my_adaln(h, gamma, beta):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@modulating.solution
def solved_adaln(h, gamma, beta):
    return (1 + gamma) * F.layer_norm(h, h.shape[-1:]) + beta
