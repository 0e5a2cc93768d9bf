# %% [markdown]
# # 16. Latent or pixels
#
# Does a world model need a codec at all? This is the first of eight chapters that each take one
# part out of MIRA and train it again, which is called an **ablation**. After it you can read an
# ablation's result, rerun it, and add an arm of your own.
#
# Each of these chapters shows the results that were recorded with the book. With `rerun`, yours
# are drawn beside them, and never replace them.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes an hour or more at "cpu" scale
seed = 0

# %%
from dataclasses import replace

import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.pictures import gallery
from miralib.book.text import source
from miralib.codec import to_pixels, to_uint8
from miralib.codec.pixels import patches
from miralib.experiments import Arm, report
from miralib.experiments.paper.latent import latent_vs_pixels
from miralib.experiments.paper.table import MARGIN, wins
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.world.flow import interpolate

chapter = begin("16_pixels", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device, game="table")
pixels = Ablation(chapter, "latent-vs-pixels", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Three small models of the table, called **arms**, go on from one moment with the same keys.
# `latent` predicts a codec's latents, and `pixels` and `jit` predict pixels. `real` is the
# simulator.

# %%
pixels.rollouts("Follow the white puck. See when it parts from `real`, or vanishes.")

# %% [markdown]
# ## The idea
#
# The transformer does not care what a token holds. So we cut two frames into patches, and call each
# patch a token. There are as many tokens as before, but each has far more values.

# %%
cfg = model.codec.cfg
frames = torch.from_numpy(unseen_clip(TEST_SEED + 4, 2, model.size, game="table").frames[:1])
picture = to_pixels(frames).to(chapter.device)
print(f"A latent token has {cfg.channels} values. A token of pixels has {cfg.token_values}.")
source(patches)

# %% [markdown]
# Flow matching mixes data with noise, $z_\tau = \tau z_1 + (1 - \tau) z_0$, and asks for the
# velocity $z_1 - z_0$. To give it, the network must carry all of the noise $z_0$ from its input to
# its output. A token of pixels has more values than the transformer is wide, so some of that noise
# cannot get through, and stays in the picture for good.
#
# The **JiT recipe** avoids this. The network predicts the clean patch $\hat z_1$, which is smooth
# and so fits through, and the velocity is worked out afterwards:
#
# $$v = \frac{\hat z_1 - z_\tau}{1 - \tau}.$$

# %%
times, rows = (0.25, 0.5, 0.75, 1.0), {}
torch.manual_seed(seed)
with torch.no_grad():
    spaces = {"pixels": (picture, lambda x: x)}
    spaces["latent"] = model.codec.encode(picture), model.codec.decode
    for name, (clean, decode) in spaces.items():
        noise = torch.randn_like(clean)
        mixed = (interpolate(noise, clean, clean.new_tensor(tau)) for tau in times)
        rows[name] = [to_uint8(decode(z))[0, -1] for z in mixed]
gallery(
    rows,
    [f"τ = {tau:g}" for tau in times],
    "Leftover noise, in each space. The decoder hides much of what is left in a latent.",
)

# %% [markdown]
# ## The experiment
#
# An experiment is data. Its **arms** are changes to one baseline, and its **claims** were written
# down before any arm was scored on the test matches. Each arm is trained with three seeds. The
# experiment has claims for each game, and this chapter shows those for the table.
#
# Both of our pixel arms predict the clean patch, as the baseline predicts the clean latent.
# Otherwise they would lose only because our transformer is narrow. So `jit` differs from `pixels`
# in the recipe's other part, a narrow first layer.

# %%
source(latent_vs_pixels, wins)

# %% [markdown]
# The paper asks whether a rollout looks real. We have the simulator, so we can ask whether it is
# right. Each arm goes on for 4 s from the same unseen matches, with the true keys, and we find the
# five bodies in its pictures by their colours.
#
# | Score | What it measures | Better | In place of |
# |---|---|---|---|
# | Players and puck placed | The share within a disc's radius of the truth | higher | gFID |
# | Error that wrong keys add | How much further off they put the players | higher | ARR |
# | Players' error | Their distance from their true places, in pixels | lower | |
#
# Three **controls** frame each score. `real` is the simulator's own video, and shows the best that
# the instrument can report. `nudged` is the simulator, started half a pixel out, which no model
# that reads pixels can hope to beat. `frozen` holds the last true frame still, and shows what
# doing nothing earns.

# %%
shown = ["bodies_placed", "wrong_keys_cost", "players_error_1s"]
pixels.figure(
    shown,
    "Every arm is far from the frozen frame, so these are models that work. The lower row is the "
    "paper's, in its own measures: compare the order of the arms, and never the numbers.",
)
pixels.tables(shown)


# %% [markdown]
# ## What this means, and what it does not show
#
# A claim that one arm wins has a **threshold**, the least lead that counts as a win. It **agrees**
# with the paper if the lead's whole 95% interval is above the threshold, and **disagrees** if all
# of it is below. Otherwise we **can't tell**. A lead in a share is given in percentage points. The
# first claim is the main one, and a verdict in brackets does not count towards the experiment's.

# %%
def reading(result):
    main, obeys, _ = result.findings
    return (
        f"In the first row of the claims, the latent leads `jit` by {report.points(main.found)}. "
        f"That lead is surely above 0, but not surely above the {100 * MARGIN:g} points that count "
        f"as a win, so the verdict is **{result.judge(main)}**. The second row is clearer: wrong "
        f"keys cost the latent {report.figure(obeys.found)} pixels more, so it heeds its keys more."
    )


pixels.explain(reading)

# %% [markdown]
# "Can't tell" does not say that the arms are alike. It says that a codec helps here, by an amount
# that is too near the threshold to call. The paper's gap, in the lower row of the figure, is far
# larger: its pixel models fail, and ours play the game. More matches make the interval narrower,
# and [a follow-up](../docs/ablations.md#a-follow-up-of-latent-vs-pixels) on 1,000 new ones finds
# the same lead, now surely above the threshold.
#
# We see two likely reasons, and have measured neither. Flat discs on a flat floor are easy to draw,
# so a codec has little detail to hide from the world model, where Rocket League has a great deal.
# And both pixel arms predict clean tokens, which spares them the noise that cannot get through. So
# this result does not show that a rich game could do without a codec.
#
# The budgets are equal in updates, as in the paper, and each pixel arm had the better of two
# learning rates. The latent arm also gets a pretrained DINO for nothing, which
# [chapter 17](17_extractor.ipynb) takes away. All arms share a noise schedule that was chosen for
# latents.
#
# ## An arm of your own
#
# Large tokens are often trained with more noise. Does that help the JiT recipe here? An arm and a
# claim take a line each. Tick arms, choose a budget, and press **Train**. It runs in the
# background, and an arm that has been trained before is found in the cache.

# %%
base = pixels.experiment
jit, shift = base.arms["jit"].recipe, 2 * base.baseline.stages[0].objective.noise_shift
stages = jit["stages"] | {"*": jit["stages"]["*"] | {"objective": {"noise_shift": shift}}}
mine = replace(
    base,
    arms={**base.arms, "jit, noisier": Arm(recipe=jit | {"stages": stages})},
    claims=(wins("More noise helps.", "jit, noisier", "jit"),),
)
panel(mine, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. What gets through?** A linear layer of `width` outputs reads a token of `values`
# independent noises. Return the largest share of their variance that it can pass on.

# %%
narrow = Exercise(
    48, 12,
    expect=0.25,
    hint="each output keeps one direction.",
    mistakes={
        "that is the share that is lost.": 0.75,
        "that is the share of the standard deviation, and not of the variance.": 0.5,
    },
)


@narrow.check
def my_share(values, width):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@narrow.solution
def solved_share(values, width):
    return min(1, width / values)


# %% [markdown]
# **2. Two narrow networks.** A narrow network can put out only mixtures of the orthonormal columns
# of `basis` `[values, width]`. Asked for any other vector, it gives the nearest such mixture. Two
# of these networks know the one `clean` token perfectly. The first is asked for the velocity. The
# second is asked for the clean token, as in the JiT recipe. Take each from `noise` at $\tau = 0$ to
# $\tau = 1$ in `steps` equal Euler steps, and return both ends, `[2, values]`. Which still has
# noise in it?

# %%
squeezing = Exercise(
    np.array([3.0, 4, 1]),
    np.array([1.0, -2, 0.5]),
    np.array([[0.6], [0.8], [0]]),
    4,
    expect=[[4.6, 2.8, 0.5], [3, 4, 0]],
    hint="the perfect velocity is that of the JiT equation, with `clean` as the guess.",
    mistakes={
        "for the second network, only the guess is narrow, and the velocity is not.": (
            [[4.6, 2.8, 0.5]] * 2
        ),
        "the first sample keeps the noise that its network cannot reach.": [[3, 4, 0]] * 2,
        "divide by the flow time that is left.": [[3.4609, 1.2813, 0.5], [2.3672, 2.1016, 0.1582]],
    },
)


@squeezing.check
def my_ends(clean, noise, basis, steps):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@squeezing.solution
def solved_ends(clean, noise, basis, steps):
    through = basis @ basis.T  # projects a vector onto the columns
    plain = jit = noise
    for tau in np.arange(steps) / steps:
        plain = plain + through @ (clean - plain) / (1 - tau) / steps
        jit = jit + (through @ clean - jit) / (1 - tau) / steps
    return plain, jit
