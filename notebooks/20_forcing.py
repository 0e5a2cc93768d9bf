# %% [markdown]
# # 20. Teacher or diffusion forcing
#
# A world model is trained on true pasts, and then has to live on its own. How should it be prepared
# for that? After this chapter you can explain drift, and the two kinds of noise that work against
# it.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes hours at "cpu" scale
seed = 0

# %%
import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.plots import grids
from miralib.book.recorded import warn_of_gate
from miralib.book.text import source
from miralib.world.objective import flow_times, world_loss

chapter = begin("20_forcing", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device)
forcing = Ablation(chapter, "forcing", rerun, seed, model)
noise = Ablation(chapter, "context-noise", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Two world models go on from one moment with the same keys. One was trained on clean pasts, and one
# on noised ones. `real` is the simulator.

# %%
forcing.rollouts("After 4 s it jumps to single seconds of a long rollout, with no real view.")
warn_of_gate("forcing", "context-noise")

# %% [markdown]
# ## The idea
#
# In **teacher forcing** the past is clean, and the newest latent alone is noised and scored. The
# model learns to trust its past completely, and so in play it builds on each of its own mistakes.
#
# In **diffusion forcing** each latent $k$ of a clip has a flow time $\tau_k$ of its own, and all of
# them are scored. The model has then often seen a spoilt past:
#
# $$\mathcal L = \sum_k \lVert v(z_{\le k}, \tau_{\le k}) - (z_{1,k} - z_{0,k}) \rVert^2.$$

# %%
torch.manual_seed(seed)
diffusion = flow_times(torch.zeros(6, 4), shift=1)
teacher = torch.cat([torch.ones(6, 3), diffusion[:, -1:]], 1)
grids(
    {"teacher forcing": teacher, "diffusion forcing": diffusion},
    "latent",
    "clip",
    "The flow times of one batch. Yellow is clean, and dark blue is pure noise.",
)
source(world_loss)

# %% [markdown]
# ## Which objective?
#
# Both arms run for five minutes, and are judged on single seconds along the way.
# [Chapter 17](17_extractor.ipynb) explains the scores.

# %%
forcing.figure(["frames", "clips", "arr"], "At 4 s.")
forcing.drift("In the paper's Figure 9, teacher forcing ends about ten times as far off.")
forcing.tables(["frames", "clips", "early", "late"])

# %% [markdown]
# ## Should the past be noised in play?
#
# A model that was trained by diffusion forcing can be given a noised past in play too. **Context
# noise** hides its small mistakes from it, along with some true detail. That is a choice of
# sampling, so one model serves for every level. We try it on the three kinds of extractor of
# chapter 17, here with one block each.

# %%
noise.rollouts(
    "Each codec with a clean past, and with a noised one.",
    [f"{codec}, {level}" for level in (0, 0.2) for codec in ("pretrained", "scratch", "distilled")],
)
noise.curves(
    "late",
    lambda arm: (arm.split(", ")[0], float(arm.split(", ")[1])),
    "context noise",
    "Our take on the paper's Figure 10. There, noise matters only to the distilled codec.",
)
noise.drift("The same through time. Double-click a name to see its line alone.")
noise.tables(["early", "late"])

# %% [markdown]
# ## What this means, and what it does not show
#
# Teacher forcing scores one latent of a clip, and diffusion forcing all of them. So at equal
# updates the comparison mixes two things: how much each learns from a clip, and what it is prepared
# for. The distance at 4 s has both, and its rise after that is nearer to the second alone.
#
# Diffusion forcing is clearly better at 4 s, as in the paper. In the clip above, teacher forcing
# soon settles on a blur in which even the car fades. But diffusion forcing too loses the arena
# within a minute. Both lines rise, and by how much differs so widely between seeds and matches that
# neither claim on drift is settled. Nor would a flat line be a good one: a model that has fallen
# apart by 4 s has nowhere left to drift.
#
# On context noise all four claims hold, and yet the paper's picture is not ours. There, the
# distilled codec collapses on a clean past, and the others do not care. Here a noise of 0.2 helps
# each codec by a few percent, the frozen one no less than the distilled one. That is inside the
# margin of "needs no noise", and enough for "rescues". None of our codecs is the fragile one: on a
# clean past the distilled one has the lowest distance of the three.
#
# ## Train it yourself

# %%
panel(forcing.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. Errors that add up.** Each step keeps the share `kept` of the error so far, and adds `fresh`.
# Return the error that a long rollout settles at.

# %%
settled = np.sum(0.01 * 0.95 ** np.arange(1000))
settling = Exercise(
    0.95, 0.01,
    expect=settled,
    hint="once it has settled, a step leaves the error as it was.",
    mistakes={
        "the last step's fresh error counts in full.": 0.19,
        "`kept` is the share that stays, and not the share that goes.": 0.01 / 0.95,
    },
)


@settling.check
def my_error(kept, fresh):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@settling.solution
def solved_error(kept, fresh):
    return fresh / (1 - kept)


# %% [markdown]
# **2. How noise makes errors fade.** Take latents `z` `[T]` of one number each, and a model that
# predicts the next as `w` times the one that it reads. It reads a latent with context noise
# `level`, which is at flow time `1 - level` on the line from `noise` `[T]` to `z`. For each of
# `levels`, fit `w` by least squares to predict the clean `z[k + 1]` from the noised `z[k]`. In play
# its past is noised in the same way. Return, for each level, the share of an error in one latent
# that is passed on to the next. That is `kept` in exercise 1.

# %%
series = np.sqrt(2) * np.sin(0.2 * np.arange(200))
static = np.random.RandomState(0).normal(size=200)
trusting = Exercise(
    series, static, [0, 0.2, 0.5],
    expect=[0.9841, 0.9132, 0.4825],
    hint="fit w first. Then follow a small error in z[k] through the noising and the model.",
    mistakes={
        "that is w. The noising scales an error down before the model reads it.": (
            [0.9841, 1.1415, 0.965]
        ),
        "only the past is noised. The model is still asked for the clean next latent.": (
            [0.9841, 0.7445, 0.2664]
        ),
        "fit the model anew for each level, on the noised past.": [0.9841, 0.7873, 0.4921],
    },
)


@trusting.check
def my_kept(z, noise, levels):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@trusting.solution
def solved_kept(z, noise, levels):
    kept = []
    for level in levels:
        noised = (1 - level) * z + level * noise
        past = noised[:-1]
        w = past @ z[1:] / (past @ past)
        kept.append(w * (1 - level))
    return kept
