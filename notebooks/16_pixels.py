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
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes hours at "cpu" scale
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
from miralib.experiments import Arm, Claim
from miralib.experiments.paper.latent import latent_vs_pixels
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.world.flow import interpolate

chapter = begin("16_pixels", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device)
pixels = Ablation(chapter, "latent-vs-pixels", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Three small models, called **arms**, go on from one moment with the same keys. One predicts a
# codec's latents, and two predict pixels. `real` is the simulator.

# %%
pixels.rollouts("Look for noise that never clears, and for the moment when the arena is lost.")

# %% [markdown]
# ## The idea
#
# The transformer does not care what a token holds. So we cut two frames into patches, and call each
# patch a token. There are as many tokens as before, but each has far more values.

# %%
cfg = model.codec.cfg
frames = torch.from_numpy(unseen_clip(TEST_SEED + 4, 2, model.size).frames[:1])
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
    "Leftover noise, in each space. The shipped decoder turns even a poor latent into a scene.",
)

# %% [markdown]
# ## The experiment
#
# An experiment is data. Its **arms** are changes to one baseline, and its **claims** were written
# down before any arm was trained. Each arm is trained with three seeds. It has claims for each
# game, and this chapter shows those for the arena.

# %%
source(latent_vs_pixels)

# %% [markdown]
# Every ablation has the same scores, on the same unseen matches:
#
# | Score | Asks | The paper's | Better |
# |---|---|---|---|
# | Distance from real frames | After 4 s, do its frames look like real play? | gFID | lower |
# | Distance from real motion | Do they move like it? | gFVD | lower |
# | Keys read back from the video | Can the keys be read back from the video? | ARR | higher |
# | PSNR of the codec's copies | How well does the codec alone copy a frame? | PSNR | higher |
#
# The first two are the Fréchet distances of chapter 9, in other networks than the paper's. So
# compare the order of the arms with the paper's, and never the numbers. Two controls frame each
# score: `real` is the best that anything can do, and `frozen` holds the last true frame still.

# %%
pixels.figure(["frames", "clips", "arr"], "A frozen frame looks real, and fails the other two.")
pixels.tables(["frames", "clips", "arr"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the recorded run the latent wins in frames and obeys the keys, where neither pixel arm does
# better than a frozen frame. Plain pixels stay noise, as the argument above says that they must.
#
# **One claim disagrees with the paper:** in motion, JiT is nearer to real play than the latent.
# That judge asks how much a picture changes, and not whether the change makes sense. By 4 s our
# small latent model has faded to a nearly still blur, while JiT's patches keep flickering. ARR
# shows that this flicker has nothing to do with the keys. The fading comes with an option: all
# three arms read the clean previous latent, as the authors' code does, and a small model may just
# copy it. Chapter 22's model of one view lacks it, and is about as near in motion as JiT is here.
#
# The budgets are equal in updates, as in the paper, but the latent arm also gets a pretrained DINO
# for nothing. Chapter 17 takes that away. Our arena is flat colour at 64×112, which is kinder to
# pixels than Rocket League is. And all arms share a learning rate and a noise schedule that were
# chosen for latents.
#
# ## An arm of your own
#
# Large tokens are often trained with more noise. Does that help the JiT recipe here? An arm and a
# claim take a line each. Tick arms, choose a budget, and press **Train**. It runs in the
# background, and an arm that has been trained before is found in the cache.

# %%
base = pixels.experiment
noisier = {
    "stages": {"*": base.arms["jit"].recipe["stages"]["*"] | {"objective": {"noise_shift": 3}}}
}
mine = replace(
    base,
    arms={**base.arms, "jit, noisier": Arm(recipe=base.arms["jit"].recipe | noisier)},
    claims=(Claim("More noise helps.", {("jit", "frames"): 1, ("jit, noisier", "frames"): -1}),),
)
panel(mine, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. From a guess to a velocity.** Given a perfect guess of the clean patch, $z_\tau$ and
# $\tau$, return the velocity.

# %%
start, end = np.array([0.5, -1.0]), np.array([0.2, 0.9])
middle = 0.4 * end + 0.6 * start
guessing = Exercise(end, middle, 0.4, expect=end - start, hint="it is the JiT equation.")


@guessing.check
def my_velocity(guess, noisy, tau):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@guessing.solution
def solved_velocity(guess, noisy, tau):
    return (guess - noisy) / (1 - tau)


# %% [markdown]
# **2. What gets through?** A linear layer of `width` outputs reads a token of `values`
# independent noises. Return the largest share of their variance that it can pass on.

# %%
basis = np.linalg.qr(np.random.default_rng(0).normal(size=(48, 12)))[0]
kept = np.trace(basis @ basis.T) / 48
narrow = Exercise(48, 12, expect=kept, hint="each output keeps one direction.")


@narrow.check
def my_share(values, width):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@narrow.solution
def solved_share(values, width):
    return min(1, width / values)
