# %% [markdown]
# # 12. Attention
#
# When the model draws the puck for one player, where does it look? After this chapter you can read
# attention anywhere in the transformer, follow it across the views and back through time, and test
# whether it finds the same object twice.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
game = "table"  # or "arena"
weights = None  # the folder of a model of either game; None is the shipped model of `game`
rerun = False  # run the recorded experiment here, on that model
seed = 0

# %%
import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.attention_map import ball_name, explore, heat_maps
from miralib.book.exercise import Exercise
from miralib.book.plots import grids
from miralib.book.recorded import conclude, find_results, warn
from miralib.book.results import finding, ranges
from miralib.book.text import say, source, table
from miralib.data import Clip
from miralib.experiments import report
from miralib.experiments.evidence import estimate
from miralib.game import game_of
from miralib.kernels.plain import split_heads
from miralib.labels import FIRST_CAR_LABEL
from miralib.loading import shipped
from miralib.metrics.activations import plain
from miralib.metrics.attention import (
    attention_weights,
    best_head,
    cover,
    cross_view,
    read_attention,
    same_object,
    token_on,
    watch,
    with_masks,
)
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("12_attention", scale, device, minutes={"smoke": 0.3, "cpu": 1})
given = miralib.load(weights or shipped(game), chapter.device)
model = plain(given)
stack, stride = model.world.stack, model.codec.cfg.time_stride
game, ball = game_of(model, "This chapter").name, ball_name(model)

# %% [markdown]
# ## A first look
#
# Here is one moment in all four views. As in the paper, the model has drawn these frames itself,
# so we find the objects in its pictures. Of a few rollouts, we take the one in which the views have
# the puck in the most different cells.

# %%
length = stride * (stack.cfg.window + 2)
seeds = range(TEST_SEED, TEST_SEED + chapter.pick(smoke=1, cpu=6, gpu=6))
real = [unseen_clip(seed, 2 * length, model.size, game=game) for seed in seeds]
starts = np.stack([each.frames[:, :length] for each in real])
videos = np.concatenate([starts, model.rollouts(starts, [each.keys for each in real], seeds)], 2)
drawn = [
    with_masks(model, Clip(frames, each.keys, None, None, model.fps))
    for frames, each in zip(videos, real, strict=True)
]


def off_centre(clip):
    """In how many different cells the views have the ball, and how much of it one token holds."""
    shown = cover(model, clip).reshape(model.players, -1)
    return len({*shown.argmax(1)[shown.any(1)]}), shown.max()


clip = max(drawn, key=off_centre)
looks = read_attention(model, clip)
mean, query = looks.space[0].mean((0, 1)), token_on(cover(model, clip))
mate = token_on(cover(model, clip, FIRST_CAR_LABEL + 1)[:1])
heat_maps(
    model,
    clip,
    {ball: (mean, query), "team-mate": (mean, mate)},
    "Where the token in the white frame looks in the other views, over all layers and heads. Does "
    "it find the same thing there, or only the same place?",
)

# %% [markdown]
# ## Weights that nobody keeps
#
# In [chapter 5](05_transformer.ipynb), token $i$ fetched a mean of the values $u_j$, with weights
#
# $$A_{ij} = \operatorname{softmax}_j\!\left(\frac{q_i \cdot k_j}{\sqrt d}\right).$$
#
# Row $i$ of $A$ says where token $i$ looks. A fast kernel never writes $A$ down, so we work it out
# again from the layer's input. Here we do that for the first layer and a random input. To check
# our weights, we finish the layer's work with them, and compare that with what the layer gives.

# %%
layer, turn = stack.blocks[0].space.requires_grad_(False), tuple(stack.space)
x = torch.randn(1, len(turn[0]), stack.cfg.width, generator=torch.manual_seed(0)).to(turn[0])
q, k, u, gate = split_heads(layer.project(x), stack.cfg.kv_heads, layer.q_gain, *turn)
group = stack.cfg.heads // stack.cfg.kv_heads  # so many heads share their keys and values
k, u = k.repeat_interleave(group, 1), u.repeat_interleave(group, 1)
by_hand = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)

fetched = torch.einsum("shij,shjd->sihd", by_hand, u)
output = layer.out((fetched * gate.sigmoid()[..., None]).flatten(2))
assert torch.allclose(output, layer(x, turn), atol=1e-3)
assert torch.allclose(by_hand, attention_weights(layer, x, turn), atol=1e-4)

# %% [markdown]
# The library's `attention_weights` does the same, and also handles masks, registers and a stream's
# cache. A **hook**, a function that PyTorch calls whenever a module runs, hands it each layer's
# real input. `plain` above chose the path on which modules do run one by one.
#
# We use the table's model, which has only pictures and keys to go by. The arena's has a guide that
# tells it where the ball is, so it need not look. If you set `game` to `"arena"`, `plain` leaves
# that guide out.

# %%
source(attention_weights, watch)
stream = model.start(seed=0)
with watch(stack) as found:
    stream.step(np.zeros((model.players, len(model.key_names)), bool))
table(
    ["Point", "Sequences, heads, queries, keys"],
    [(f"`{name}`", list(a.shape)) for name, a in found.items()],
)


# %% [markdown]
# ## Experiment: does it find the same object?
#
# The paper's Figure 17 shows a token on the ball that attends to the ball in the other players'
# views. One picture proves little. The simulator tells us which tokens show which object, so we can
# count, in many matches. The last latent of each clip is half noise, as it is while being drawn.
#
# In each view that shows the object, take the token that has most of it. Of the attention that
# this token gives to the other such views, some share lands on the object. **Chance** is attention
# spread evenly, for which that share is the object's share of their tokens. The score is the first
# share over the second, so chance scores 1. We compute it for the moment of the first figure.

# %%
def times_chance(attention, shown):
    """`shown` [P, rows, columns] is how much of each token the object covers."""
    views, ratios = [view for view in range(len(shown)) if shown[view].any()], []
    if len(views) < 2:
        return np.nan
    for view in views:
        row, column = np.unravel_index(shown[view].argmax(), shown[view].shape)
        others = [other for other in views if other != view]
        paid, on_object = attention[view, row, column][others], shown[others] > 0
        ratios.append(paid[on_object].sum() / paid.sum() / on_object.mean())
    return np.mean(ratios)


covered = cover(model, clip)
assert np.isclose(times_chance(mean, covered), same_object(mean, covered), 1e-3, equal_nan=True)

# %% [markdown]
# There are two ways to beat chance. A token may look for the object. Or it may always look at one
# *place*, where the object tends to be. Our control for that is **habit**: the attention of the
# same token in another match, scored against where the object is in this one.

# %%
results = find_results(chapter, "cross-view-attention", rerun, seed, given)
warn("cross-view-attention", game, results.get("recorded"))
names = {"ball": f"the {ball}", "cars": "a player"}
names = {
    name + suffix: words + kind
    for name, words in names.items()
    for suffix, kind in {"": "", "_control": ", from habit"}.items()
}
for whose, each in results.items():
    shares = {words: each.arms["plain"].scores[name] for name, words in names.items()}
    rows = {words: (x.mean, x.mean - x.margin, x.mean + x.margin) for words, x in shares.items()}
    axis = "attention to the same object in other views (times chance)"
    ranges({axis: rows | {"chance": (1, 1, 1)}}, f"{whose.title()}: over all layers and heads.")
    say(report.claims(each, each.findings))
    conclude(whose, each)

# %% [markdown]
# Read the figure twice. Against `chance`, attention finds the puck and the players by a wide
# margin. That is the paper's claim, and the first row of the table. But each point has its habit
# almost level with it, so the two claims in brackets, which ask for more than habit, fail.
#
# The table's views are mirror images, so a cell of one view always shows what one particular cell
# of another does. A token that has learnt those mirrors finds the puck by its place, without
# looking for it. So the result shows that the model links the right tokens across views. It does
# not show that it recognises an object, as the paper's model must, whose cameras move freely.
#
# ## Is there a head for it?
#
# A mean hides the heads that have one job. But among many heads, one will look good by luck. So we
# choose the best on half of the matches, and score it on the other half.

# %%
count = chapter.pick(smoke=4, cpu=64, gpu=256)
clips = [unseen_clip(TEST_SEED + n, length, model.size, game=game) for n in range(count)]
result = cross_view(model, clips)
by_head, habit = result["ball_by_head"], result["ball_by_head_control"]
number, head = best_head(by_head[0::2]) or (0, 0)
if chapter.scale != "smoke":
    grids(
        {f"attention to the {ball} in other views": np.nanmean(by_head[0::2], axis=0).T},
        "layer",
        "head",
        "Each head, on half of the matches. Yellow is much, and dark blue is none.",
        unit="times an even spread",
    )
    finding(
        chapter,
        f"The best is head {head} of layer {number}. On the other matches it gives the {ball} "
        f"{estimate(by_head[1::2, number, head]):.1f} times chance, where habit gives "
        f"{estimate(habit[1::2, number, head]):.1f}.",
    )
heat_maps(
    model,
    clip,
    {ball: (looks.space[0, number, head], query)},
    f"Head {head} of layer {number} alone, at the moment of the first figure.",
)

# %% [markdown]
# ## Point at a token
#
# The explorer opens on the puck, in a layer and head that give it some attention in *all* the other
# views. That attention can be diffuse, because a sharp head often serves one view alone, as the
# last figure shows. So choose the layer and head of that figure. Then move the pointer over any
# view, or click and use the arrow keys. Try a token on the bare floor: if it looks at its mirrored
# cell just as sharply, the head goes by place.
#
# The rows go back in time, as far as the model's window. A token cannot look at any earlier token
# that it likes: time attention reads only its own cell. But that cell had looked around in its own
# time. So each row gives the share of time attention that goes to that moment, and shows where the
# cell was looking then. In a model with registers, they take what is missing from 100%.

# %%
explore(model, clip)

# %% [markdown]
# The explorer works only while you run the chapter. If you are just reading, the maps above stand
# in for its top row, and the next figure shows how time attention is shared out between its rows.

# %%
grids(
    {f"layer {timed}": a.mean((1, 2, 3)) for timed, a in looks.time.items()},
    "age, in latents",
    "head",
    "Time attention, as a mean over all tokens. Yellow is much. Age 0 is the latent being drawn.",
    unit="share of attention",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# Attention says where a token fetches from. It does not say what was fetched, or whether that
# mattered: the values may be small, and the head's gate may be shut. [Chapter 6](06_players.ipynb)
# tests use directly.
#
# The table's model was trained with spoiled views, which give it a reason to look across. The paper
# finds such attention without them, in a game where one view often lacks what another shows. And
# none of this shows that the views *agree* on where the puck is. The next chapter measures that.
#
# ## Exercises
#
# **1. Who looks at whom?** From attention `a`, which is `[P, rows, columns, P, rows, columns]`,
# return `[P, P]`: the share of attention that the average token of each view gives to each view.
# Then try it on the model's, which is `mean`.

# %%
two_views = [[0.4, 0.4, 0.1, 0.1], [0.5, 0.1, 0.2, 0.2], [0, 0.2, 0.4, 0.4], [0, 0, 0.5, 0.5]]
sharing = Exercise(
    np.reshape(two_views, (2, 1, 2, 2, 1, 2)),
    expect=[[0.7, 0.3], [0.1, 0.9]],
    hint="the first three axes say who looks, and the last three where.",
    mistakes={
        "a view gets the sum of what its tokens get, and not their mean.": (
            [[0.35, 0.15], [0.05, 0.45]]
        ),
        "take the mean over the tokens that look, so that a row adds up to 1.": (
            [[1.4, 0.6], [0.2, 1.8]]
        ),
        "a row is for the view that looks.": [[0.7, 0.1], [0.3, 0.9]],
    },
)


@sharing.check
def my_shares(a):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@sharing.solution
def solved_shares(a):
    return a.sum((4, 5)).mean((1, 2))


# %% [markdown]
# **2. How sharp?** A row of weights that adds up to 1 has an entropy $H = -\sum_j A_j \ln A_j$, and
# $e^H$ is the number of tokens that it looks at, in effect. Return that for each row of `a`.

# %%
spreads = np.array([[0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0, 0], [0, 0, 1, 0]])
counting = Exercise(
    spreads,
    expect=[4, 2, 1],
    hint="a weight of 0 adds nothing; avoid its logarithm.",
    mistakes={
        "0 times the logarithm of 0 is NaN in NumPy, and should count as 0.": (
            lambda x: np.isnan(x).any()
        ),
        "that is the entropy, and the question asks for its exponential.": np.log([4, 2, 1]),
        "the entropy has a minus sign.": [0.25, 0.5, 1],
    },
)


@counting.check
def my_count(a):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@counting.solution
def solved_count(a):
    return np.exp(-(a * np.log(a.clip(1e-30))).sum(-1))


# %% [markdown]
# **3. Through the layers.** A token may learn of another without looking at it, by way of a third
# that did. Suppose that after each layer a token is half what it was, and half what it fetched,
# with the mean of the heads' weights. Given `a` `[layers, heads, queries, keys]`, return
# `[tokens, tokens]`: the share of each token after the last layer (a row) that comes from each
# token before the first (a column). This is called **attention rollout**.

# %%
looks_at = np.array([[[1, 2, 2], [1, 1, 0]], [[0, 0, 1], [2, 0, 1]]])  # [layers, heads, queries]
tracing = Exercise(
    np.eye(3)[looks_at],
    expect=[[0.4375, 0.375, 0.1875], [0.25, 0.625, 0.125], [0.125, 0.375, 0.5]],
    hint="write one layer as a matrix from the tokens before it to the tokens after it.",
    mistakes={
        "check the order of the product. The last layer mixes what the earlier ones made.": (
            [[0.625, 0.25, 0.125], [0.375, 0.5, 0.125], [0.1875, 0.375, 0.4375]]
        ),
        "each token also keeps half of what it had.": [[0.25, 0.5, 0.25], [0, 1, 0], [0, 0.5, 0.5]],
        "layers act one after another, so their matrices are multiplied and not averaged.": (
            [[0.625, 0.25, 0.125], [0.25, 0.625, 0.125], [0.125, 0.25, 0.625]]
        ),
    },
)


@tracing.check
def my_sources(a):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@tracing.solution
def solved_sources(a):
    tokens = a.shape[-1]
    sources = np.eye(tokens)
    for heads in a:
        mix = (np.eye(tokens) + heads.mean(0)) / 2
        sources = mix @ sources
    return sources
