# %% [markdown]
# # 17. The feature extractor
#
# The codec reads frames through a frozen DINO, which never saw this game. Would a network trained
# on the game do better? After this chapter you can tell a latent that is good for copying from one
# that is good for predicting.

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
from miralib.book.copies import COPYING, reading_of_copies
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.pictures import false_colour, gallery
from miralib.book.text import source
from miralib.codec import to_pixels
from miralib.codec.losses import CodecLoss
from miralib.experiments import report
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("17_extractor", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model, table_model = (miralib.load(device=chapter.device, game=x) for x in ("arena", "table"))
pretraining = Ablation(chapter, "extractor-pretraining", rerun, seed, table_model)
choice = Ablation(chapter, "extractor-choice", rerun, seed, table_model)
layers = Ablation(chapter, "extractor-layers-codec", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Three world models of the table go on from one moment with the same keys. They differ only in the
# extractor of their codec. `real` is the simulator.

# %%
pretraining.rollouts(
    "Follow each disc, and see which model stays nearest to `real`.",
    ["pretrained", "scratch", "distilled"],
)

# %% [markdown]
# ## The idea
#
# An extractor that is trained with its decoder keeps whatever lowers the error in pixels. Nothing
# asks it to put similar scenes near each other. The paper argues that DINO does just that, so that
# a slightly wrong prediction is still some valid scene, and errors die out.

# %%
frames = unseen_clip(TEST_SEED + 4, 16, model.size).frames[:1]
with torch.no_grad():
    features = model.codec.features(to_pixels(torch.from_numpy(frames).to(chapter.device)))
gallery(
    {"frame": frames[0, ::5], "DINO": false_colour(features[0, ::5])},
    [f"frame {number}" for number in range(0, 16, 5)],
    "DINO's features of the arena, in false colour. Follow one part of the scene through time.",
)

# %% [markdown]
# There is a middle way. In **distillation** the extractor is trained, but a linear map $M$ of the
# latent $z$ must also predict DINO's features $f$, which adds $\lVert Mz - f \rVert^2$ to the loss.

# %%
source(CodecLoss.distillation)


# %% [markdown]
# ## Must it be pretrained?
#
# Each seed trains a codec of its own, so the intervals cover the luck of the codec too. The PSNR is
# that of the codec alone, and [chapter 16](16_pixels.ipynb) explains the other scores.
#
# The codec's **bottleneck** squeezes the features into a latent. As in the paper it is learnt with
# the decoder, except in `pretrained, solved`. That arm is the table's baseline, whose bottleneck is
# solved by least squares. A **brief** arm's world model gets a quarter of the updates, to show
# which latent is learnt sooner. In the words of a claim, "frozen" means the pretrained extractor,
# and not the control that holds a frame still.

# %%
def place(arm):
    extractor, _, kind = arm.partition(", ")
    if extractor != "distilled" and kind != "solved":
        return extractor, 0.25 if kind == "brief" else 1


scores = ["codec_psnr", "bodies_placed", "players_error_1s"]
pretraining.figure(scores, "In the paper, the best copier is the worst generator.")
pretraining.curves(
    "bodies_placed",
    place,
    "share of the world model's updates",
    "In the paper's Figure 8, the pretrained latent is learnt far sooner.",
)
pretraining.drift("In the paper's Figure 7, only the pretrained extractor's line stays level.")
pretraining.tables([*scores, "playing_late"])


# %% [markdown]
# ## What this means, and what it does not show

# %%
def reading(result):
    main, distilling, sooner, lasts = result.findings
    placed, psnr = result.means("bodies_placed"), result.means("codec_psnr")
    return (
        f"In the first row of the claims, the pretrained extractor's lead over `scratch` is "
        f"{report.points(main.found)}, where a win needs {100 * main.above:g}. So the main claim "
        f"**{result.judge(main)}** with the paper. The lead is {report.points(sooner.found)} "
        f"between the brief arms, and {report.points(lasts.found)} after five minutes. That of "
        f"`distilled` over `scratch` is {report.points(distilling.found)}.\n\n"
        f"Now look at `pretrained, solved`. It has the same DINO as `pretrained`, and places "
        f"{placed['pretrained, solved']:.0%} of the bodies where that arm places "
        f"{placed['pretrained']:.0%} and `scratch` {placed['scratch']:.0%}. Its codec's PSNR is "
        f"{psnr['pretrained, solved']:.1f} dB, against their {psnr['pretrained']:.1f} and "
        f"{psnr['scratch']:.1f}."
    )


pretraining.explain(reading)


# %% [markdown]
# So do not conclude that DINO does harm. Its features hold more than our learnt bottleneck gets out
# of them. That shortfall may be ours alone: our codec has a thousand updates, and the paper's far
# more. But even with the solved bottleneck, which also favours what moves, DINO only draws level
# with an extractor that started from nothing. With neither bottleneck does it win. Nor does it
# prevent drift: in the third figure every line falls within seconds, and then stays about level.
#
# In the first figure the better copiers are also the better generators, which is the reverse of the
# paper's order. A likely reason, which we have not measured, is that a view of the table holds
# little but the places of five discs. A codec that copies it well has kept those places, and has no
# texture to spend its latent on. Rocket League has a great deal of texture. So this result does not
# show that a rich game could do without DINO. Our extractors also have one block, where the paper's
# have 24.
#
# ## Which one?
#
# The paper swaps DINOv3 for smaller ones and for another family. We take two sizes of DINOv2, and a
# ViT that learnt from ImageNet's labels. All three have the baseline's solved bottleneck. An arm
# "trails only a little" if it trails by less than a win. No interval can show that a gap is zero,
# but it can show that.

# %%
def reading_of_choice(result):
    smaller, family = result.findings
    return (
        f"Against `dinov2-base`, the smaller DINO's lead is {report.points(smaller.found)}, where "
        f"it may trail by {-100 * smaller.above:g}. So the main claim **{result.judge(smaller)}** "
        f"with the paper. The ViT's lead is {report.points(family.found)}, which "
        f"{result.judge(family)}."
    )


choice.rollouts("The paper finds little between its extractors.")
choice.figure(scores, "The paper's arms are other networks than ours.")
choice.tables(scores)
choice.explain(reading_of_choice)

# %% [markdown]
# DINO's two sizes and the ViT are alike, as the paper's extractors are. That is an easy test here.
# Each is read no deeper than its first block, and we saw above that flat discs need no pretraining
# at all. So take the smallest for the table, and test again before you choose one for a rich game.
#
# ## Which layers?
#
# Early blocks know where an edge is, and late ones know what it belongs to. The paper mixes
# several, so that the latent keeps the detail that the last one drops. That is a claim about
# copying, so it needs rich pictures and no world model. Each seed of each arm trains a codec of the
# arena, which then copies unseen matches.

# %%
layers.rollouts("These are copies, and not predictions. Look at the edges and at the clock.")
layers.figure(
    COPYING,
    "In the paper, several blocks win by a little on every score. Our bars overlap, because some "
    "matches are harder to copy than others.",
)
layers.tables(COPYING)
layers.explain(reading_of_copies)

# %% [markdown]
# Our arms are not the paper's. Its last block ends the network, and ours is the third of twelve,
# because deep blocks lose a ball of a few pixels. So our mix only adds shallower features, down to
# the patch embedding, which is a linear map of the pixels. That makes this an easy win.
#
# The paper also finds that several blocks generate better, which codecs alone cannot show.
# `miralib experiment extractor-layers --game table` tests that, and is not recorded.
#
# ## Train it yourself

# %%
panel(pretraining.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. The best teacher's map.** Given latents `z` `[N, 3]` and features `f` `[N, 5]`, return the
# matrix `[3, 5]` that predicts `f` from `z` with the least squared error.

# %%
rng = np.random.default_rng(0)
latents, true_map = rng.normal(size=(40, 3)), rng.normal(size=(3, 5))
mapping = Exercise(
    latents, latents @ true_map,
    expect=true_map,
    hint="try `np.linalg.lstsq`.",
    mistakes={
        "that map goes from the features to the latents.": (
            lambda m: np.allclose(true_map @ m, np.eye(3))
        ),
        "`lstsq` returns four things, and the matrix is the first.": lambda m: isinstance(m, tuple),
    },
)


@mapping.check
def my_map(z, f):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@mapping.solution
def solved_map(z, f):
    return np.linalg.lstsq(z, f)[0]


# %% [markdown]
# **2. Are similar scenes near each other?** A slightly wrong prediction lands on a nearby latent,
# so it matters which scene that is. You are given latents `z` `[N, channels]` and the ball's
# `places` `[N, 2]` in the same scenes. Scale each channel to a standard deviation of 1. For each
# scene, find the other scene with the nearest latent. Return the mean distance between the ball's
# places in the two.

# %%
draws = np.random.RandomState(0)
ball_places = draws.uniform(0, 10, (30, 2))
scene_latents = np.column_stack([ball_places / 10, 50 * draws.normal(size=30)])
neighbouring = Exercise(
    scene_latents, ball_places,
    expect=1.8693,
    hint="make the matrix of distances between all latents, and mind its diagonal.",
    mistakes={
        "each scene is its own nearest neighbour, unless you rule that out.": 0,
        "scale the channels first, or the largest one decides alone.": 5.289,
        "choose the neighbours by their latents, and only then look at the ball.": 1.266,
    },
)


@neighbouring.check
def my_neighbours(z, places):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@neighbouring.solution
def solved_neighbours(z, places):
    scaled = z / z.std(0)
    apart = np.linalg.norm(scaled[:, None] - scaled, axis=-1)
    np.fill_diagonal(apart, np.inf)
    nearest = apart.argmin(1)
    return np.linalg.norm(places - places[nearest], axis=-1).mean()
