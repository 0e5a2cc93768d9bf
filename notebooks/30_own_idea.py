# %% [markdown]
# # 30. An idea of your own
#
# Does your idea make the model better? Here three ideas go from a cell to a verdict: a convolution
# in the block, a term in the loss, and another sampler. After this chapter you can test one of your
# own against the baseline, keep its model, and drive it, with no edit to the package.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
budget = 1.0  # each arm gets this many times the ablations' updates
seed = 0

# %%
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from einops import rearrange
from torch import nn

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.recorded import nearest_scale, show_own
from miralib.book.text import source
from miralib.experiments import Arm, Claim, arm_model, compare, run
from miralib.layers.stack import Block
from miralib.play import Player
from miralib.table import find_bodies
from miralib.world import flow

chapter = begin("30_own_idea", scale, device, minutes={"smoke": 0.5, "cpu": 18})
model = miralib.load(device=chapter.device, game="table")

# %% [markdown]
# ## A block
#
# This is the block that trains and plays. Its input `x` is [B, T, P, N, width]: clips, latents,
# views, and the N tokens of a view, which are its grid's cells and then its registers.

# %%
source(Block.forward)


# %% [markdown]
# Attention has to learn which tokens are neighbours, where a convolution knows it from the start.
# So we give each block a 3×3 convolution of each channel on its own. It starts at zero, and the
# other weights are drawn as the baseline's are, so the two models begin as the same function.

# %%
class ConvBlock(Block):
    def __init__(self, cfg, timed, conditioned):
        super().__init__(cfg, timed, conditioned)
        self.conv = nn.Conv2d(cfg.width, cfg.width, 3, padding=1, groups=cfg.width, bias=False)
        nn.init.zeros_(self.conv.weight)

    def forward(self, x, c, context):
        rows, columns = context.grid
        cells, registers = x[..., : rows * columns, :], x[..., rows * columns :, :]
        images = rearrange(cells, "b t p (h w) d -> (b t p) d h w", h=rows)
        mixed = rearrange(self.conv(images), "n d h w -> n (h w) d").reshape(cells.shape)
        return super().forward(torch.cat([cells + mixed, registers], -2), c, context)


# %% [markdown]
# A stream gives a block one latent at a time, so leave time to its attention: a convolution along T
# would see the future in training, and nothing in play.
#
# ## A loss term
#
# A term is given the model's `Prediction` for a batch, and returns a number that is added to the
# loss. From the velocity $v$ at flow time $\tau$, the model's guess of the clean latent is
#
# $$\hat z_1 = z_\tau + (1 - \tau)\, v.$$
#
# Ours asks that these guesses change from one latent to the next as the true latents do.

# %%
def motion(prediction):
    remaining = flow.broadcast(1 - prediction.tau, prediction.noisy)
    guess = prediction.noisy + remaining * prediction.velocity
    return (guess.diff(dim=1) - prediction.batch.z.diff(dim=1)).square().mean()


# %% [markdown]
# ## A sampler
#
# The book's sampler takes Euler steps, which follow the velocity at the start of each step.

# %%
source(flow.integrate)


# %% [markdown]
# The **midpoint method** takes half of that step on trial, reads the velocity where it lands, and
# then takes the whole step with that. The last argument of `v` is the length of a step, where 0
# asks for the velocity at that instant. On $dz/d\tau = z$, which carries 1 to $e$, we can see what
# this buys for the same four calls of `v`.

# %%
def midpoint(v, z, times, shape):
    for s, t in pairwise(times):
        start, middle, instant = (z.new_full(tuple(shape), x) for x in (s, (s + t) / 2, 0))
        trial = z + (t - s) / 2 * v(z, start, instant)
        z = z + (t - s) * v(trial, middle, instant)
    return z


for sampler, steps in ((flow.integrate, 4), (midpoint, 2)):
    end = sampler(lambda z, tau, delta: z, torch.ones(1), np.linspace(0, 1, steps + 1), [1])
    print(f"{sampler.__name__}, {steps} steps: off by {np.e - end.item():.3f}")


# %% [markdown]
# ## A score
#
# A score is a function of one unseen match. It is given 2 s that the model has drawn with the true
# keys, and the same 2 s of the simulator, both uint8 [4, T, H, W, 3]. We test the ideas on the
# table, where a model of a minute or two already works, and where `find_bodies` reads the discs and
# the puck from a picture. A body that is missing has NaN for its place, and so is not placed.

# %%
def placed(drawn, real):
    """Share of bodies within a disc's radius of the truth; higher is better."""
    distances = np.linalg.norm(find_bodies(drawn) - find_bodies(real), axis=-1)
    return (distances < 6).mean()


def error(drawn, real):
    """Mean error of a pixel, in levels of 255; lower is better."""
    return np.abs(drawn.astype(float) - real).mean()


# %% [markdown]
# ## The experiment
#
# Each idea is an **arm**: the baseline with one change. The baseline is the ablations' model of one
# view. To save time we make it smaller, and give it smaller batches and the shipped model's codec.
# The midpoint arm has half the baseline's steps, so both call the model equally often.
#
# Write the claims before you look. A claim holds if its weighted sum of scores is above 0.

# %%
baseline = Arm(recipe={}, codec="given")
arms = {
    "baseline": baseline,
    "conv": replace(baseline, block=ConvBlock),
    "motion": replace(baseline, loss=motion),
    "midpoint": replace(baseline, sampler=midpoint, sampling={"steps": 1}),
}
claims = [
    Claim(f"`{idea}` places more bodies.", {(idea, "placed"): 1, ("baseline", "placed"): -1})
    for idea in ("conv", "motion", "midpoint")
]
smaller = {
    "world": {"stack": {"width": 96, "layers": 3, "heads": 3, "kv_heads": 1, "time_every": 3}},
    "stages": {"single": {"matches": 15, "fit": {"batch": 32}}},
}
mine = compare(
    "own-idea",
    arms,
    claims,
    scores=[placed, error],
    standard_scores=False,  # those of chapter 16, which take longer
    scale=nearest_scale(chapter, "table"),
    game="table",
    budget=budget,
    clips=chapter.pick(smoke=2, cpu=32, gpu=128),
    base=None if scale == "smoke" else smaller,
)

# %% [markdown]
# Every arm is trained with three seeds, and scored on the same matches as the simulator (`real`),
# the simulator from places that are half a pixel out (`nudged`), and the last frame held still
# (`frozen`). The midpoint arm shares the baseline's weights.

# %%
result = run(mine, model, seed)

# %%
show_own(result, "The same match and keys in each arm. Look for what is lost first.")

# %% [markdown]
# With the default parameters the baseline places far more bodies than `frozen`, so the comparison
# means something. And none of the three ideas beats it, which is what happens to most ideas. The
# convolution changes little. The motion term hurts, perhaps because we added it at full weight to a
# loss that was tuned without it. The midpoint method hurts too: on the table, one plain step is
# hard to beat ([chapter 21](21_steps.ipynb)).
#
# Now edit an idea, run its cell, and run the cells of the experiment again. Only what your edit can
# affect is made again: a new block retrains its own arm, and a new sampler or score trains nothing.
# The panel does the same in the background, and draws the losses as they come.

# %%
panel(mine, chapter.device, model)

# %% [markdown]
# ## Keep it, and drive it
#
# `arm_model` gives one seed of an arm. A model's files hold weights and never code, so `load` asks
# for your block again.

# %%
arm_model(mine, "conv", model, seed).save(chapter.folder / "conv")
try:
    miralib.load(chapter.folder / "conv")
except miralib.MiraError as refusal:
    print(refusal)

# %%
conv = miralib.load(chapter.folder / "conv", chapter.device, block=ConvBlock)
Player(conv)

# %% [markdown]
# ## What this means, and what it does not show
#
# A verdict is about these models, after a short training on little data. An idea that helps a model
# to learn sooner may be worth nothing once it has learned, so raise `budget` before you believe a
# gain. "Can't tell" is an answer too: the effect lies within the interval.
#
# Compare each score with `frozen` first. If the arms do no better than a picture that never moves,
# a lead of one over another says little. That is so for the arena's models at this size.
#
# The arms have equal updates, and the convolution adds a little arithmetic: a claim with
# `budget="flops"` is refused unless that is within 5%. And if you try many ideas on these matches,
# one will win by luck, so confirm it with another `seed` and more `clips`.
#
# ## Exercises
#
# **1. Heun's method.** Write a sampler that takes a whole Euler step on trial, reads the velocity
# where it lands, and then steps with the mean of the two velocities. Its last call is at
# $\tau = 1$. So it does not suit the table's model, whose velocity is its guess of the clean latent
# less $z$, divided by $1 - \tau$.

# %%
heun = Exercise(
    lambda z, tau, delta: z * z + tau,
    torch.ones(1),
    [0.0, 1.0],
    [1],
    expect=[4.0],
    hint="start from `midpoint`, and change where the second call of `v` is made.",
    mistakes={
        "the second call of `v` is at the end of the step in time too.": [3.5],
        "the whole step begins at the old `z`, and not at the trial point.": [5.0],
        "step with the mean of both velocities, and not with the second alone.": [6.0],
    },
)


@heun.check
def my_heun(v, z, times, shape):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@heun.solution
def solved_heun(v, z, times, shape):
    for s, t in pairwise(times):
        start, end, instant = (z.new_full(tuple(shape), value) for value in (s, t, 0))
        first = v(z, start, instant)
        second = v(z + (t - s) * first, end, instant)
        z = z + (t - s) * (first + second) / 2
    return z


# %% [markdown]
# **2. A score that a frozen frame fails.** Return how much the drawn video changes from each frame
# to the next, as a share of how much the real one does. Use mean absolute differences.

# %%
steady = np.arange(0, 200, 50, dtype=np.uint8).reshape(1, 4, 1, 1, 1)
moving = Exercise(
    steady[:, ::-1] // 2, steady,
    expect=0.5,
    hint="time is axis 1, and the videos are uint8.",
    mistakes={
        "uint8 wraps round below 0, so convert to floats first.": 4.62,
        "changes in opposite directions cancel, unless you take absolute values.": -0.5,
        "divide the drawn video's change by the real one's.": 2,
    },
)


@moving.check
def my_movement(drawn, real):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@moving.solution
def solved_movement(drawn, real):
    ours, true = (np.abs(np.diff(video.astype(float), axis=1)).mean() for video in (drawn, real))
    return ours / true


# %% [markdown]
# **3. A better step at no cost.** Heun's method and the midpoint method call the model twice a
# step. Write a sampler that calls it once, at the start of each step, and also uses the call
# before. Draw a straight line in time through those two velocities, and step with the line's mean
# over the step. The first step is Euler's, and the steps need not be equal. This is the two-step
# **Adams-Bashforth method**.

# %%
reusing = Exercise(
    lambda z, tau, delta: z + tau,
    torch.ones(1),
    [0.0, 0.2, 0.5, 1.0],
    [1],
    expect=[3.1525],
    hint="remember the last velocity that `v` gave, and the time at which it did.",
    mistakes={
        "the weights 3/2 and -1/2 hold only for steps of equal length.": [2.965],
        "read the line at the middle of the step, and not at its end.": [3.7],
        "remember the velocity that `v` gave, and not the one that you stepped with.": [3.0275],
    },
)


@reusing.check
def my_two_step(v, z, times, shape):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@reusing.solution
def solved_two_step(v, z, times, shape):
    last = last_time = None
    for s, t in pairwise(times):
        now = step = v(z, z.new_full(tuple(shape), s), z.new_zeros(tuple(shape)))
        if last is not None:
            slope = (now - last) / (s - last_time)
            step = now + slope * (t - s) / 2
        z = z + (t - s) * step
        last, last_time = now, s
    return z
