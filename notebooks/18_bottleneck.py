# %% [markdown]
# # 18. Bottleneck and compression
#
# Between DINO and the world model, one linear layer throws most of the features away. Must it be
# learnt, and how much can it drop? After this chapter you can weigh what a smaller latent saves
# against what it costs.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes hours at "cpu" scale
seed = 0

# %%
import numpy as np

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.plots import chain
from miralib.book.recorded import warn_of_gate
from miralib.book.text import source
from miralib.codec import Codec
from miralib.codec.bottlenecks import set_bottleneck
from miralib.experiments import report

chapter = begin("18_bottleneck", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model, table_model = (miralib.load(device=chapter.device, game=x) for x in ("arena", "table"))
bottleneck = Ablation(chapter, "bottleneck", rerun, seed, model)
rate = Ablation(chapter, "latent-rate", rerun, seed, table_model)
placement = Ablation(chapter, "compression-placement", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Five world models go on from one moment with the same keys. They differ in how their codec makes a
# latent of DINO's features. `real` is the simulator.

# %%
bottleneck.rollouts("The paper finds that even a random projection will do.", columns=3)
warn_of_gate("bottleneck", "compression-placement")

# %% [markdown]
# ## The idea
#
# The features $f$ of a patch in two frames are put side by side, and become one token, $z = Bf$.
# The matrix $B$ can be **learnt** with the decoder, or left as it was drawn at **random**. It can
# keep the directions in which the features vary most, which is **PCA**. Or it can only **pool**:
# average the frames, and keep every channel.

# %%
cfg = model.codec.cfg
chain(
    [
        f"{cfg.time_stride} patches\n{cfg.token_values} values",
        f"DINO\n{cfg.time_stride * cfg.extractor_width} values",
        f"bottleneck\n{cfg.channels} values",
        "world\nmodel",
    ],
    "One token's way in, in the shipped codec.",
)
source(Codec.compress, set_bottleneck)

# %% [markdown]
# ## Must it be learnt?
#
# A pooled latent has many channels that say much the same, so the same noise hides less of it. The
# last arm makes up for that by training on noisier latents.
#
# The arena's ablations are judged by other scores than the table's:
#
# | Score | Asks | The paper's | Better |
# |---|---|---|---|
# | Distance from real frames | After 4 s, do its frames look like real play? | gFID | lower |
# | Distance from real motion | Do they move like it? | gFVD | lower |
# | PSNR of the codec's copies | How well does the codec alone copy a frame? | PSNR | higher |
#
# The first two are the Fréchet distances of chapter 9, in other networks than the paper's. So
# compare the order of the arms with the paper's, and never the numbers. There are two controls:
# `real` is the best that anything can do, and `frozen` holds the last true frame still. That frame
# is sharp, so it beats every arm in the distance from real frames, and loses only in motion. The
# judge is a ResNet-50, on which no arm is built. A judge that is also an arm's extractor would
# favour that arm.
#
# A claim compares two arms on the same clips, so it can hold even where their bars overlap.
# A lead is "small" if the trailing arm's distance above the **floor**, which is `real`'s distance,
# is at most a quarter more than the other's. That is where the claims' 0.25 and 1.25 come from.

# %%
bottleneck.figure(["codec_psnr", "frames", "clips"], "Learning wins in the paper, but not by much.")
bottleneck.tables(["codec_psnr", "frames", "clips"])


# %% [markdown]
# ## Is half the rate free?
#
# One latent for two frames halves the world model's work in play. The paper says that this costs
# generation nothing. No interval can show that a difference is zero, so we ask whether the 10 Hz
# arm trails by less than a win. This ablation is recorded on the table, between models that work,
# and [chapter 16](16_pixels.ipynb) explains its scores. Each seed trains a codec of its own.

# %%
def reading_of_rate(result):
    (free,) = result.findings
    psnr = result.means("codec_psnr")
    return (
        f"The lead of `10 Hz` in bodies placed is {report.points(free.found)}, where it may trail "
        f"by {-100 * free.above:g}. So the claim **{result.judge(free)}** with the paper. Its "
        f"codec's PSNR is {psnr['10 Hz']:.1f} dB, and that of `20 Hz` is {psnr['20 Hz']:.1f}."
    )


scores = ["codec_psnr", "bodies_placed", "players_error_1s"]
rate.rollouts("Both run at 20 frames a second. One draws two frames at a time.")
rate.figure(scores, "In the paper, the full rate copies better and generates about as well.")
rate.tables([*scores, "bodies_there_4s"])
rate.explain(reading_of_rate)

# %% [markdown]
# So the better copier is the worse generator, and half the rate is more than free. Do not read the
# size of that lead as the paper's. Our recipe was tuned at 10 Hz. The other arm takes twice the
# steps to reach the same moment, and the previous latents that it reads directly span half the
# time. We have not measured how much each of those costs it.
#
# ## Who should compress?
#
# The codec could leave the latent fine, and the world model's first layer could join neighbours
# into one token. The transformer then has as many tokens as before, but more values to predict in
# each. The arms are named for where that happens: `codec` compresses both time and space in the
# codec, `time in world` leaves time to the world model, and `both in world` leaves it both. Like
# the first ablation, this one is recorded only in the arena.

# %%
placement.rollouts("Finer latents copy better, and give the world model more to get wrong.")
placement.figure(["codec_psnr", "frames", "clips"], "The paper would leave space to the codec.")
placement.tables(["codec_psnr", "frames", "clips"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the arena's runs, a learnt bottleneck copies and generates better than a random one. PCA
# copies worse too, but generates about as well. Time can be compressed in either place, and the
# rollouts' frames are as good.
#
# The pooled latent and that of `both in world` copy best, and their rollouts are full of noise. The
# paper's transformer is wider than any of its tokens. Ours is narrower than these two, so they meet
# the problem of chapter 16: noise that cannot get through. So those verdicts agree with the paper,
# but for a reason that does not apply to its model.
#
# Those two ablations are short runs, with half the usual training and one codec for each arm. Most
# of the paper's gaps in gFID in this chapter are about 10%, which three seeds can seldom resolve.
#
# ## Train it yourself

# %%
panel(bottleneck.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. What PCA keeps.** Return the share of the variance of `features` `[N, D]` that lies in
# their `k` main directions.

# %%
turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
cloud = np.concatenate([np.diag([3.0, 2, 1]), -np.diag([3.0, 2, 1])]) @ turn + 5
keeping = Exercise(
    cloud, 2,
    expect=13 / 14,
    hint="the variances along the main directions are the eigenvalues of the covariance.",
    mistakes={
        "`eigvalsh` puts the smallest eigenvalues first.": 5 / 14,
        "singular values must be squared to give variances.": 5 / 6,
        "take the mean off the features first.": 0.9906,
    },
)


@keeping.check
def my_share(features, k):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@keeping.solution
def solved_share(features, k):
    variances = np.linalg.eigvalsh(np.cov(features.T))
    return variances[-k:].sum() / variances.sum()


# %% [markdown]
# **2. What learning can add.** PCA never looks at the pixels, and a learnt bottleneck does. Suppose
# that a bottleneck maps `features` `[N, D]` to `k` channels, and that a decoder maps those to
# `pixels` `[N, M]`. Both are linear layers with a bias. Return the largest share of the pixels'
# total variance that any such pair can reproduce. You need no gradient descent: least squares and
# exercise 1 are enough.

# %%
waves = np.cos(np.pi / 8 * np.outer(np.arange(8) + 0.5, [1, 2, 3, 4]))  # uncorrelated columns
learning = Exercise(
    waves[:, :3] * [3, 2, 1] @ turn + 5, waves * [1, 2, 3, 4] + 1, 2,
    expect=13 / 30,
    hint="first predict the pixels from all the features. What must `k` channels keep of that?",
    mistakes={
        "that is PCA of the features. What varies most need not matter most to the pixels.": 5 / 30,
        "that is PCA of the pixels, but the features do not hold all of those.": 25 / 30,
        "that takes all the features, and the bottleneck has only `k` channels.": 14 / 30,
    },
)


@learning.check
def my_best_share(features, pixels, k):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@learning.solution
def solved_best_share(features, pixels, k):
    x, y = features - features.mean(0), pixels - pixels.mean(0)
    predicted = x @ np.linalg.lstsq(x, y)[0]  # no linear decoder can draw the rest
    # Any k directions of the prediction are linear in the features, so keep its main ones.
    variances = np.linalg.eigvalsh(np.cov(predicted.T))
    return variances[-k:].sum() / y.var(0, ddof=1).sum()
