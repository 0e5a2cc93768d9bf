# %% [markdown]
# # 12. Attention
#
# When the model draws the ball for one player, where does it look? After this chapter you can read
# attention anywhere in the transformer, follow it across the views and back through time, and test
# whether it finds the same object twice.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
import numpy as np
import torch

import miralib
from miralib.arena import CAR_NAMES
from miralib.book import begin
from miralib.book.attention_map import explore
from miralib.book.exercise import Exercise
from miralib.book.pictures import gallery, overlay
from miralib.book.plots import grids
from miralib.book.results import finding, scores, verdict
from miralib.book.text import source, table
from miralib.data import Clip
from miralib.experiments.evidence import estimate
from miralib.kernels.plain import split_heads
from miralib.labels import FIRST_CAR_LABEL, HUD_LABEL
from miralib.metrics.activations import plain
from miralib.metrics.attention import (
    attention_weights,
    cover,
    cross_view,
    read_attention,
    same_object,
    watch,
)
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("12_attention", scale, device, minutes={"smoke": 0.3, "cpu": 1})
model = plain(miralib.load(weights, chapter.device))
stack, stride = model.world.stack, model.codec.cfg.time_stride

# %% [markdown]
# ## Weights that nobody keeps
#
# In [chapter 5](05_transformer.ipynb), token $i$ fetched a mean of the values $u_j$, with weights
#
# $$A_{ij} = \operatorname{softmax}_j\!\left(\frac{q_i \cdot k_j}{\sqrt d}\right).$$
#
# Row $i$ of $A$ says where token $i$ looks. A fast kernel never writes $A$ down, so we work it out
# again from the layer's input. A **hook**, a function that PyTorch calls whenever a module runs,
# hands us that input. `plain` above chose the path on which modules do run one by one. It also left
# out the model's guide, if it has one: a model that is told where the ball is need not look.

# %%
source(attention_weights, watch)
stream = model.start(seed=0)
with watch(stack) as found:
    stream.step(np.zeros((model.players, len(miralib.KEYS)), bool))
table(
    ["Point", "Sequences, heads, queries, keys"],
    [(f"`{name}`", list(a.shape)) for name, a in found.items()],
)

# %% [markdown]
# A copy of a calculation can be wrong. So we finish the layer's work by hand, from our weights, and
# compare that with what the layer itself gives.

# %%
layer, turn = stack.blocks[0].space.requires_grad_(False), tuple(stack.space)
x = torch.randn(1, len(turn[0]), stack.cfg.width, generator=torch.manual_seed(0)).to(turn[0])
*_, u, gate = split_heads(layer.project(x), stack.cfg.kv_heads, layer.q_gain, *turn)
u = u.repeat_interleave(stack.cfg.heads // stack.cfg.kv_heads, 1)
fetched = torch.einsum("shij,shjd->sihd", attention_weights(layer, x, turn), u)
by_hand = layer.out((fetched * gate.sigmoid()[..., None]).flatten(2))
assert torch.allclose(by_hand, layer(x, turn), atol=1e-3)

# %% [markdown]
# ## Three questions
#
# The paper's Figure 17 puts a query on a car, on the ball and on the clock. So do we, in a moment
# at which many views show the ball. The last latent is half noise, as it is while being drawn.

# %%
count, length = chapter.pick(smoke=6, cpu=64, gpu=256), stride * stack.cfg.window
clips = [unseen_clip(TEST_SEED + n, length, model.size) for n in range(count)]
best = max(range(count), key=lambda n: np.sort(cover(model, clips[n]).sum((1, 2)))[-3])
clip, looks = clips[best], read_attention(model, clips[best])


def token_on(shown):
    """The (view, row, column) that shows most of an object."""
    return np.unravel_index(shown.argmax(), shown.shape)


def elsewhere(heat, query):
    """The last frames, shaded by `heat` [P, rows, columns] outside the query's own view."""
    away = np.arange(model.players)[:, None, None] != query[0]
    return overlay(clip.frames[:, -1], heat * away, query)


cars = np.stack([cover(model, clip, FIRST_CAR_LABEL + car) for car in range(model.players)])
cars[np.diag_indices(model.players)] = 0  # as others see them
queries = {
    "ball": token_on(cover(model, clip)),
    "car": token_on(cars.max(0)),
    "clock": token_on(cover(model, clip, HUD_LABEL)),
}
mean = looks.space[0].mean((0, 1))
gallery(
    {"frames": clip.frames[:, -1]} | {name: elsewhere(mean[q], q) for name, q in queries.items()},
    CAR_NAMES,
    "Where the token in the white frame looks in the other views, over all layers and heads. "
    "Yellow is much. Does it find the same thing there, or only the same place?",
)

# %% [markdown]
# ## Point at a token
#
# A mean hides the heads that have one job. Below, move the pointer over any view, or click and use
# the arrow keys, and choose a layer and a head. As in the paper, the model has drawn these frames
# itself.
#
# The rows go back in time. A token cannot look at any earlier token that it likes: time attention
# reads only its own cell. But that cell had looked around in its own time. So each row gives the
# share of time attention that goes to that moment, and shows where the cell was looking then. What
# is missing from 100% went to the registers.

# %%
longer = unseen_clip(TEST_SEED + best, 2 * length, model.size)
drawn = model.rollouts([longer.frames[:, :length]], [longer.keys], [0])[0]
frames = np.concatenate([longer.frames[:, :length], drawn], axis=1)
explore(model, Clip(frames, longer.keys, None, None, model.fps), queries["ball"])

# %% [markdown]
# Without a kernel, the figure above stands in for the top row, and this one for the rest.

# %%
grids(
    {f"layer {number}": a.mean((1, 2, 3)) for number, a in looks.time.items()},
    "age, in latents",
    "head",
    "Time attention, as a mean over all tokens. Yellow is much. Age 0 is the latent being drawn.",
)

# %% [markdown]
# ## Experiment: does it find the same object?
#
# One picture proves little. The simulator tells us which tokens show which object, so we can count.
# **Chance** is attention spread evenly over the other views that show the object, and scores 1.
#
# Chance is easy to beat. The ball is mostly near the horizon, so a token that always looked there
# would seem to find it. Our control is therefore **habit**: the attention of the same token in
# another match, scored against where the object is in this one.

# %%
source(same_object)
result = cross_view(model, clips)
arms = {
    "ball": "ball",
    "ball, from habit": "ball_control",
    "cars": "cars",
    "cars, from habit": "cars_control",
}
if chapter.scale != "smoke":  # its few clips may never show one object twice
    scores(
        chapter,
        {label: result[name] for label, name in arms.items()},
        "attention to the same object in other views, as a multiple of chance",
        "A grey dot is one match in which two views or more show the object.",
    )
    for name in ("ball", "cars"):
        verdict(
            chapter,
            result[name] - result[f"{name}_control"],
            paper=f"A token on an object attends to that object in other views: the {name} "
            "(Figure 17).",
            ours="Attention to the object in the other views, minus that from habit",
            unit="times chance",
        )
finding(chapter, f"Of all attention, {estimate(100 * result['elsewhere']):.1f}% leaves its view.")

# %% [markdown]
# Is there a head for the ball? Among many heads, one will look good by luck. So we choose the best
# on half of the matches, and score it on the other half.

# %%
if chapter.scale != "smoke":
    gains = result["ball_by_head"] - result["ball_by_head_control"]
    choosing = np.nanmean(gains[0::2], axis=0)
    number, head = np.unravel_index(choosing.argmax(), choosing.shape)
    grids(
        {"attention to the ball, beyond habit": choosing.T},
        "layer",
        "head",
        "Yellow is much, and dark blue is none. Try the brightest head in the widget above.",
    )
    finding(
        chapter,
        f"The best is head {head} of layer {number}. On the other matches, it beats habit by "
        f"{estimate(gains[1::2, number, head]):+.2f} times chance.",
    )

# %% [markdown]
# ## What this means, and what it does not show
#
# Attention says where a token fetches from. It does not say what was fetched, or whether that
# mattered: the values may be small, and the head's gate may be shut. [Chapter 6](06_players.ipynb)
# tests use directly, by swapping the other views for those of strangers.
#
# A token that finds the ball elsewhere may only be matching white with white, which needs no idea
# of a shared field. And a token is far larger than a distant ball, so most of what it shows is
# scenery. Neither result shows that the views *agree* on where the ball is.
#
# ## Exercises
#
# **1. Who looks at whom?** From `mean`, which is `[P, rows, columns, P, rows, columns]`, return
# `[P, P]`: the share of attention that the average token of each view gives to each view.

# %%
flat = mean.reshape(model.players, -1, model.players, mean.shape[-2] * mean.shape[-1])
sharing = Exercise(mean, expect=flat.sum(3).mean(1), hint="add over keys, average over queries.")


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
rows = np.array([[0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0, 0], [0, 0, 1, 0]])
counting = Exercise(rows, expect=[4, 2, 1], hint="a weight of 0 adds nothing; avoid its logarithm.")


@counting.check
def my_count(a):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@counting.solution
def solved_count(a):
    return np.exp(-(a * np.log(a.clip(1e-30))).sum(-1))
