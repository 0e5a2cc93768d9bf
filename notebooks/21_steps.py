# %% [markdown]
# # 21. Few-step sampling
#
# Each latent costs a pass of the transformer for every sampling step, and real time allows only a
# few. Can a model be taught to take long steps? After this chapter you can choose a number of steps
# from a measured curve.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes an hour or more at "cpu" scale
seed = 0

# %%
import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.plots import lines
from miralib.book.text import source
from miralib.experiments import report
from miralib.world.flow import distillation_error, integrate

chapter = begin("21_steps", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device, game="table")
steps = Ablation(chapter, "few-step", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Two world models of the table go on from one moment, in 1, 2, 4 and 8 steps for each latent. The
# `distilled` one was taught to take long steps. `real` is the simulator.

# %%
steps.rollouts("Each name ends in its number of steps. Even one step draws sharp discs.", columns=3)


# %% [markdown]
# ## The idea
#
# The path from noise to data is bent, and a long straight step leaves it. Take data that is only
# ever $-1$ or $1$. Its best velocity is known exactly, so no error here is a network's.

# %%
def velocity(z, tau, delta):
    expected = torch.tanh(tau * z / (1 - tau) ** 2)  # the mean of the data, given z
    return (expected - z) / (1 - tau)


paths = {}
for count in (1, 2, 4, 64):
    times = np.linspace(0, 1, count + 1).tolist()
    ends = [integrate(velocity, torch.tensor(0.4), times[: n + 1], ()) for n in range(count + 1)]
    paths[f"{count} step{'s' * (count > 1)}"] = times, torch.stack(ends)
lines(
    paths, "flow time τ", "z", "One step lands on the mean of the data. In pictures that is a blur."
)

# %% [markdown]
# **Self-distillation** tells the network the length $\Delta$ of its step, and asks one step to land
# where two of half the length do. With $z'$ for the point half way:
#
# $$v(z, \tau, \Delta) \approx \tfrac12 \left[ v(z, \tau, \tfrac\Delta2)
# + v(z', \tau + \tfrac\Delta2, \tfrac\Delta2) \right].$$

# %%
source(distillation_error)


# %% [markdown]
# ## The experiment
#
# Two models are trained with equal updates, and each is sampled with 1, 2, 4 and 8 steps.
# [Chapter 16](16_pixels.ipynb) explains the scores.

# %%
def place(arm):
    model, count = arm.split(", ")
    return model, int(count)


captions = {
    "bodies_placed": "In the paper's Figure 11, distillation wins, and most at few steps.",
    "players_error_1s": "The same models, by how far the players are from their true places.",
}
for score, caption in captions.items():
    steps.curves(score, place, "sampling steps for each latent", caption, log=True)
steps.tables([*captions, "bodies_there_4s"])


# %% [markdown]
# ## What this means, and what it does not show

# %%
def reading(result):
    two, eight = result.findings
    placed = result.means("bodies_placed")
    best = max(placed, key=placed.get)
    return (
        "The first row of the claims has distillation's lead at two steps: "
        f"{report.points(two.found)}, where a win needs {100 * two.above:g}. So the claim "
        f"**{result.judge(two)}** with the paper. At eight steps the lead is "
        f"{report.points(eight.found)}. The highest point in the first plot is `{best}`, which "
        f"places {placed[best]:.0%} of the bodies. `plain, 8` places {placed['plain, 8']:.0%}."
    )


steps.explain(reading)

# %% [markdown]
# So on the table, more steps make the plain model worse, and the distilled model is behind it at
# every number of steps. Here is a likely reason, which we have not measured. One step lands on the
# mean of all possible futures, as in the toy above. That is a blur only if those futures differ.
# The table is deterministic once all four players' keys are given, and our model predicts the clean
# latent directly, so the mean is nearly the answer. Further steps only make the result depend more
# on the noise that was drawn.
#
# Distillation teaches one step to copy several, and here several steps are worse than one. Its
# updates also come out of the model's budget. Halving its learning rate did not help.
#
# This does not show that the paper is wrong. Its game is far richer, and a camera hides much of it,
# so futures do differ, and their mean is a blur. Its score also asks whether a picture looks real,
# where ours asks whether the bodies are in the right place, which a mean does well. The lesson is
# to draw this curve for your own game before you pay for distillation.
#
# ## An arm of your own
#
# An arm that changes only the sampling trains nothing new. Our steps are even. These two
# follow the paper's schedule, which spends half of its steps very near to the noise.

# %%
from dataclasses import replace

base = steps.experiment.only(["plain, 2", "distilled, 2"])
uneven = {
    f"{name}, uneven": replace(arm, sampling={"steps": 2, "knee": 0.025})
    for name, arm in base.arms.items()
}
panel(replace(base, arms=base.arms | uneven), chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. The target.** For a field `v(z, tau)`, return the one velocity that goes from `z` at `tau`
# to where two Euler steps of `delta / 2` end.

# %%
field = lambda z, tau: z + tau  # noqa: E731
target = Exercise(
    field, 1.0, 0.0, 0.5,
    expect=1.25,
    hint="take the two steps, and note the velocity of each.",
    mistakes={
        "that is where the steps end, and the question asks for a velocity.": 1.625,
        "that is the distance that they go. Divide it by their time.": 0.625,
        "the second step begins later in time too.": 1.125,
    },
)


@target.check
def my_target(v, z, tau, delta):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@target.solution
def solved_target(v, z, tau, delta):
    first = v(z, tau)
    return (first + v(z + delta / 2 * first, tau + delta / 2)) / 2


# %% [markdown]
# **2. One step.** With a perfect velocity, where does a single step from $\tau = 0$ end, for
# any noise? Return that point for the `data` `[N, D]`.

# %%
points = np.array([[0.0, 2.0], [5.0, 0.0], [1.0, 1.0]])
landing = Exercise(
    points,
    expect=[2, 1],
    hint="pure noise says nothing about the data.",
    mistakes={
        "the step cannot know which point to choose.": lambda end: (points == end).all(1).any(),
        "the result is a point, with a value for each dimension.": 1.5,
    },
)


@landing.check
def my_end(data):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@landing.solution
def solved_end(data):
    return data.mean(0)


# %% [markdown]
# **3. A perfect sampler.** The toy's velocity heads for the mean of the data, given $z$. Do the
# same for any `data` `[N, D]` of equally likely points. If the point is $x$, then
# $z = \tau x + (1 - \tau) z_0$ with standard normal noise $z_0$, so Bayes' rule says how likely
# each point is, given $z$. Start from `z` at $\tau = 0$, take `steps` equal Euler steps, and return
# where they end. Then see how many steps it takes to end on one of the points.

# %%
sampling = Exercise(
    points, np.array([-0.2, 0.3]), 3,
    expect=[0.9549, 1.0451],
    hint="weight each point by the Gaussian density of the noise that would lead from it to z.",
    mistakes={
        "at flow time τ, the cloud of a point x is centred on τx, and not on x.": [0.9787, 1.0213],
        "1 - τ is the standard deviation of a cloud, and its variance is the square.": (
            [0.7872, 1.2129]
        ),
        "every point may be the source. Take their weighted mean, and not the likeliest.": (
            lambda end: np.isclose(points, end).all(1).any()
        ),
    },
)


@sampling.check
def my_sample(data, z, steps):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@sampling.solution
def solved_sample(data, z, steps):
    for tau in np.arange(steps) / steps:
        logs = -np.square(z - tau * data).sum(1) / (2 * (1 - tau) ** 2)
        chances = np.exp(logs - logs.max())
        expected = chances @ data / chances.sum()
        z = z + (expected - z) / (1 - tau) / steps
    return z
