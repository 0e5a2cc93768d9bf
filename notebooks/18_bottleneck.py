# %% [markdown]
# # 18. Bottleneck and compression
#
# Between DINO and the world model, one linear layer throws most of the features away. Must it be
# learnt, and how much can it drop? After this chapter you can weigh what a smaller latent saves
# against what it costs.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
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
from miralib.book.text import source
from miralib.codec import Codec
from miralib.codec.bottlenecks import set_bottleneck
from miralib.experiments import report

chapter = begin("18_bottleneck", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device, game="table")
bottleneck = Ablation(chapter, "bottleneck", rerun, seed, model)
rate = Ablation(chapter, "latent-rate", rerun, seed, model)
placement = Ablation(chapter, "compression-placement", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Five world models of the table go on from one moment with the same keys. They differ in how their
# codec makes a latent of DINO's features. `real` is the simulator.

# %%
bottleneck.rollouts("Follow the white puck, and see in which arms it lasts.", columns=3)

# %% [markdown]
# ## The idea
#
# The features $f$ of a patch in two frames are put side by side, and become one token, $z = Bf$.
# The matrix $B$ can be **learnt** with the decoder, or left as it was drawn at **random**. It can
# keep the directions in which the features vary most, which is **PCA**. Or it can only **pool**:
# average the frames, and keep every channel.

# %%
cfg = bottleneck.experiment.baseline.codec
chain(
    [
        f"{cfg.time_stride} patches\n{cfg.token_values} values",
        f"DINO\n{cfg.time_stride * cfg.extractor_width} values",
        f"bottleneck\n{cfg.channels} values",
        "world\nmodel",
    ],
    "One token's way in. A pooled latent keeps all the values of one patch.",
)
source(Codec.compress, set_bottleneck)


# %% [markdown]
# ## Must it be learnt?
#
# A pooled latent has many channels that say much the same, so the same noise hides less of it. The
# last arm makes up for that by training on noisier latents. Pooled tokens would not fit through the
# others' transformer, so both pooled arms get one that is three times as wide and about half as
# deep. Each seed trains a codec of its own, and [chapter 16](16_pixels.ipynb) explains the scores.

# %%
def reading_of_bottleneck(result):
    random, pca, pool, shifted = result.findings
    there = result.means("bodies_there_4s")
    return (
        f"Against `learned`, the bodies that `random` places change by "
        f"{report.points(random.found)}. The claim allows a loss of {-100 * random.above:g}, so it "
        f"**{result.judge(random)}** with the paper. For `pca` the change is "
        f"{report.points(pca.found)}. `learned` leads `pool` by {report.points(pool.found)}, and "
        f"by {report.points(shifted.found)} once the noise is shifted. After 4 s it still has "
        f"{there['learned']:.0%} of the bodies, and `pool` has {there['pool']:.0%}."
    )


scores = ["codec_psnr", "bodies_placed", "players_error_1s"]
bottleneck.figure(scores, "In the paper, learning wins, but not by much.")
bottleneck.tables([*scores, "bodies_there_4s"])
bottleneck.explain(reading_of_bottleneck)


# %% [markdown]
# So a random bottleneck does clearly worse. That verdict turns on what we call small: the paper's
# random one has a gFID that is 11% worse, and a loss of 11% would fail our claim too. PCA does
# nearly as well as learning, though its interval only just stays within what the claim allows.
# Pooling copies as well as learning does, and places about as many bodies. It loses more of them,
# which may be the fault of its shallower transformer.
#
# ## Is half the rate free?
#
# One latent for two frames halves the world model's work in play. The paper says that this costs
# generation nothing. No interval can show that a difference is zero, so we ask whether the 10 Hz
# arm trails by less than a win. Both arms have the baseline's bottleneck, which is solved by
# least squares.

# %%
def reading_of_rate(result):
    (free,) = result.findings
    psnr = result.means("codec_psnr")
    return (
        f"The lead of `10 Hz` in bodies placed is {report.points(free.found)}, where it may trail "
        f"by {-100 * free.above:g}. So the claim **{result.judge(free)}** with the paper. Its "
        f"codec's PSNR is {psnr['10 Hz']:.1f} dB, and that of `20 Hz` is {psnr['20 Hz']:.1f}."
    )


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
# codec, `time in world` leaves time to the world model, and `both in world` leaves it both. All
# three have a learnt bottleneck.

# %%
def reading_of_placement(result):
    space, time = result.findings
    psnr = result.means("codec_psnr")
    return (
        f"The lead of `codec` over `both in world` is {report.points(space.found)}, where a win "
        f"needs {100 * space.above:g}. So the claim on space **{result.judge(space)}** with the "
        f"paper. The lead of `time in world` over `codec` is {report.points(time.found)}, and the "
        f"claim on time {result.judge(time)}. Their codecs' PSNRs are "
        f"{psnr['time in world']:.1f} and {psnr['codec']:.1f} dB."
    )


placement.rollouts("Each has as many tokens as the others, but not as many values in each.")
placement.figure(scores, "Finer latents copy better. The paper would leave space to the codec.")
placement.tables([*scores, "bodies_there_4s"])
placement.explain(reading_of_placement)

# %% [markdown]
# Here the world model can do all the compressing, but our test of space is gentler than the
# paper's. A token of `both in world` joins eight latents. With the usual channels in each, it would
# be three times as wide as the transformer, so we cut it down to fit.
#
# ## What this means, and what it does not show
#
# A better copy does not promise a better future. `random` copies worst and generates worst, but
# `20 Hz` copies better than `10 Hz` and generates worse, and `both in world` copies far better than
# `codec` and places no more bodies. Judge a latent by the world model that is trained on it.
#
# None of the learnt bottlenecks places as many bodies as `10 Hz`, whose bottleneck is solved. Our
# codecs get a thousand updates, and the paper's get 125,000, so ours may be far from what learning
# can reach. Nor does a table of flat discs ask a latent to drop much detail.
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
