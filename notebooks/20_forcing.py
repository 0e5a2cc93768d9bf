# %% [markdown]
# # 20. Teacher or diffusion forcing
#
# A world model is trained on true pasts, and then has to live on its own. How should it be prepared
# for that? After this chapter you can explain drift, and the two kinds of noise that work against
# it.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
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
from miralib.book.text import source
from miralib.experiments import report, shipped_arm
from miralib.play import Player
from miralib.world.objective import flow_times, world_loss

chapter = begin("20_forcing", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device, game="table")
forcing = Ablation(chapter, "forcing", rerun, seed, model)
noise = Ablation(chapter, "context-noise", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Two world models of the table go on from one moment with the same keys. `teacher` was trained on
# clean pasts, and `diffusion` on noised ones. `real` is the simulator.

# %%
forcing.rollouts("Count the discs as time goes on. There should be four players and a puck.")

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
    unit="flow time",
)
source(world_loss)

# %% [markdown]
# ## Which objective?
#
# Both arms are scored against the simulator for 4 s, as [chapter 16](16_pixels.ipynb) explains.
# Neither reads the clean previous latent, which would let it bypass the noise on its past.
#
# After a few seconds no model can know where the puck truly is. So in rollouts of five minutes we
# ask only whether the game is still going: are all five bodies there, and is the puck moving?

# %%
shown = ["bodies_placed", "players_error_1s", "bodies_there_4s"]
forcing.figure(shown, "In the first 4 s. One arm is more exact, and the other keeps more bodies.")
forcing.drift("In the paper's Figure 9, diffusion forcing stays flat, and teacher forcing drifts.")
forcing.tables([*shown, "playing_late"])


# %% [markdown]
# ## What this means, and what it does not show

# %%
def reading(result):
    placed, kept, lasts = result.findings
    ours, theirs = (result.arms[arm].scores for arm in ("diffusion", "teacher"))
    return (
        f"In the first row of the claims, diffusion forcing's lead is {report.points(placed.found)}"
        f", where a win needs {100 * placed.above:g}. So the main claim **{result.judge(placed)}** "
        f"with the paper. After 1 s its players are {ours['players_error_1s'].mean:.1f} pixels "
        f"from their true places, and teacher forcing's {theirs['players_error_1s'].mean:.1f}.\n\n"
        f"The other rows ask whether the game survives. There diffusion forcing leads by "
        f"{report.points(kept.found)} in the first 4 s, and by {report.points(lasts.found)} after "
        f"five minutes. By then {ours['playing_late'].mean:.0%} of its views still show a whole "
        f"game, and {theirs['playing_late'].mean:.0%} of teacher forcing's. For the three seeds, "
        f"that lead is {', '.join(f'{100 * lead:.0f}' for lead in lasts.by_seed)} points."
    )


forcing.explain(reading)

# %% [markdown]
# So teacher forcing is not behind at first. It trusts its past, which pays while that past is true.
# Diffusion forcing gives up some precision, and in the first figure's last panel keeps more bodies.
# In the second figure both lines fall within seconds, and then stay level for minutes. Diffusion
# forcing's is the higher, but the seeds differ too much for a verdict on that.
#
# Both levels are low. In most views a body is missing or doubled, or the puck has stopped.
# Training on [its own past](../docs/table.md#departures-from-the-paper) helps a model to keep its
# bodies, and the table's shipped model has that. Neither arm here does.
#
# The comparison mixes three things. Teacher forcing scores one latent of a clip, where diffusion
# forcing scores all of them. It is trained on clean pasts. And it is played on a clean past, where
# diffusion forcing gets a noised one. The paper's score also asks whether a picture looks real,
# which is nearer to our scores of survival than to our main one.
#
# ## Feel the difference
#
# The first seed of each arm comes with the book. It happens to have the widest gap of the three.
# You see one view, and the model moves the other three players. Play for half a minute. Then change
# the arm to `"diffusion"`, and play again.

# %%
Player(shipped_arm("forcing", "teacher", chapter.device))  # W A S D move, Esc frees the keys


# %% [markdown]
# ## Should the past be noised in play?
#
# A model that was trained by diffusion forcing can be given a noised past in play too. **Context
# noise** hides its small mistakes from it, along with some true detail. That is a choice of
# sampling, so one model serves for every level. We try it on the three kinds of extractor of
# [chapter 17](17_extractor.ipynb), and an arm is named for its extractor and its level of noise.
# `pretrained` has the baseline's solved bottleneck, and the other two a learnt one. The long
# rollouts here last 12 s.

# %%
def level(arm):
    extractor, amount = arm.split(", ")
    return extractor, float(amount)


noise.rollouts(
    "Each codec with a clean past, and with a noised one.",
    [f"{kind}, {x}" for x in (0, 0.2) for kind in ("pretrained", "scratch", "distilled")],
)
captions = {
    "bodies_placed": "In the first 4 s.",
    "playing_late": "In the paper's Figure 10, noise matters only to the distilled codec.",
}
for score, caption in captions.items():
    noise.curves(score, level, "context noise", caption)
noise.tables([*captions, "bodies_there_4s"])


# %%
def reading_of_noise(result):
    needless, rescues = result.findings
    return (
        f"With the pretrained extractor, the lead of a clean past over a noise of 0.2 is "
        f"{report.points(needless.found)}, where it may trail by {-100 * needless.above:g}. So the "
        f"main claim **{result.judge(needless)}** with the paper. With the distilled one, that "
        f"noise changes the share of whole games after 12 s by {report.points(rescues.found)}, "
        f"where a rescue needs a gain of {100 * rescues.above:g}. The verdict on that is "
        f"**{result.judge(rescues)}**."
    )


noise.explain(reading_of_noise)

# %% [markdown]
# So the main claim agrees, and yet the paper's picture is not ours. There, the distilled codec
# collapses on a clean past, and the others do not care. Here no codec is the fragile one. In both
# figures the three lines lie together, and none gains from noise. At 0.5 it hides enough to cost
# some precision.
#
# A likely reason, which we have not measured, is that these models fail by losing a disc, as in
# the video. That is no small mistake that noise could hide, and noise cannot bring the disc back.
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
