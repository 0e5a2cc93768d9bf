# %% [markdown]
# # 9. Distances and drift
#
# A rollout need not show what really happened, only something that could have. How do you score a
# video that has no right answer? After this chapter you can measure how far a model's play is from
# real play, tell how much of that figure is chance, and follow it through a long rollout.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
import numpy as np

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.media import slider, video
from miralib.book.pictures import beside, gallery
from miralib.book.plots import chain, lines
from miralib.book.results import WITHHELD, finding
from miralib.book.text import say, source, table
from miralib.data.video import tile
from miralib.experiments.evidence import Estimate
from miralib.metrics import damage
from miralib.metrics.bank import Bank
from miralib.metrics.distances import frechet_scores
from miralib.metrics.drift import drift
from miralib.metrics.frechet import floor, frechet, unpaired
from miralib.metrics.networks import features
from miralib.metrics.perceptual import perceptual
from miralib.metrics.pixels import psnr, ssim
from miralib.metrics.report import figure, number

chapter = begin("09_distances", scale, device, minutes={"smoke": 0.5, "cpu": 3})
bank = Bank(
    miralib.load(weights, chapter.device),
    matches=chapter.pick(smoke=2, cpu=6, gpu=48),
    rollouts=chapter.pick(smoke=2, cpu=4, gpu=16),
    seconds=chapter.pick(smoke=1, cpu=15, gpu=300),
)
every = chapter.pick(smoke=20, cpu=10, gpu=4)  # a network of frames sees one frame in so many
DINO, MOTION = "dinov2-small", "resnet50-motion"


def measured(show, *what, **how):
    """Show a table or a plot of results, unless the scale is too small for them to mean much."""
    say(WITHHELD) if chapter.scale == "smoke" else show(*what, **how)


# %% [markdown]
# ## When there is a right answer
#
# The codec should give back the very frame that it was given, so we can compare the two.
#
# - **PSNR** is the mean squared error of the pixels, in decibels. More is better.
# - **SSIM** compares brightness, contrast and pattern in small windows. 1 is a perfect copy.
# - A **perceptual distance** compares a network's features and not the pixels. 0 is a perfect copy.
#   The paper's are LPIPS, on AlexNet, and P-DINO, on DINOv3. Ours use the smaller ResNet-18 and
#   DINOv2, and so carry those names.
#
# Trust no instrument that you have not tried. We are back in the arena, and we spoil one second of
# its real play in known ways. The last "damage" is none at all: it is the same play, a quarter of a
# second late.

# %%
real = np.stack([clip.frames[:, -20:] for clip in bank.clips])  # [matches, P, 20, H, W, 3]
spoilt = {
    "slight blur": damage.blurred(real, 1),
    "heavy blur": damage.blurred(real, 8),
    "slight noise": damage.noisy(real, 6),
    "heavy noise": damage.noisy(real, 24),
    "0.25 s late": np.stack([clip.frames[:, -25:-5] for clip in bank.clips]),
}
frame = real[0, 0, -1]
blurs = {n: damage.blurred(frame, n) for n in (0, 1, 2, 4, 8, 16)}
slider("blur", {f"{psnr(x, frame):.0f} dB, SSIM {ssim(x, frame):.2f}": x for x in blurs.values()})
gallery(
    {"": [frame, *(copy[0, 0, -1] for copy in spoilt.values())]},
    ["real", *spoilt],
    "One frame and five copies. Rank them by eye before you read the table.",
)

# %%
rows, true = [], real[:, 0, -1]
for name, copy in spoilt.items():
    found = [score(copy[:, 0, -1], true).mean() for score in (psnr, ssim)]
    found += [perceptual(net, copy[:, 0, -1], true, chapter.device) for net in ("resnet18", DINO)]
    rows.append([name, *map(number, found)])
measured(table, ["Copy", "PSNR (dB)", "SSIM", "Perceptual (resnet18)", f"P-DINO ({DINO})"], rows)

# %% [markdown]
# Each score should worsen from slight damage to heavy. Now compare the last row with the others. A
# flawless frame is punished for showing another moment, by SSIM and the perceptual distances about
# as much as heavy damage is. Its PSNR looks milder, but that is a mean of decibels, and one match
# whose view stands still can lift it a long way.
#
# A world model always comes to show another moment, because small differences grow, so these scores
# suit the codec and little else.
#
# ## When there is none
#
# So we stop comparing a frame with its partner, and compare a *set* of frames with a set. A frozen
# network turns each frame into a vector. We fit a Gaussian to each set's vectors, with mean $\mu$
# and covariance $\Sigma$. The **Fréchet distance** is the cost of moving one onto the other.
#
# To find that cost, pair each point $x$ of the first Gaussian with a point $y$ of the second, and
# take the mean squared distance between partners. Write each point as its mean plus a deviation,
# and expand the square. The trace, $\operatorname{tr}$, is the sum of a matrix's diagonal:
#
# $$\mathbb E\,\lVert x - y\rVert^2 = \lVert\mu_a - \mu_b\rVert^2 + \operatorname{tr}\Sigma_a
#     + \operatorname{tr}\Sigma_b - 2\operatorname{tr}\operatorname{Cov}(x, y).$$
#
# Only the last term depends on the pairing, so the cheapest pairing has the largest covariance. In
# one dimension a correlation is at most 1, so that is $\sqrt{\sigma_a^2 \sigma_b^2}$, and pairing
# the points in sorted order reaches it. In more dimensions the same holds with the square root of a
# matrix, which we take without proof:
#
# $$d = \lVert\mu_a - \mu_b\rVert^2
#     + \operatorname{tr}\!\left(\Sigma_a + \Sigma_b - 2\,(\Sigma_a \Sigma_b)^{1/2}\right).$$
#
# The first term notices that the average picture is wrong, and the second that the variety is. On
# the Inception network this is called FID, on the video network I3D it is FVD, and on DINOv3 it is
# the paper's FDD.
#
# We compute it for two made-up sets of vectors. The trace of a matrix's square root is the sum of
# the square roots of its eigenvalues. The library gets the same number in a way that stays accurate
# with fewer samples than dimensions.

# %%
a, b = np.random.default_rng(0).normal(size=(2, 200, 5)) * [[[1]], [[2]]]
cov_a, cov_b = np.cov(a.T), np.cov(b.T)
root = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real).sum()
by_hand = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b) - 2 * root
assert np.isclose(by_hand, frechet(a, b))

# %%
source(frechet)
chain(
    ["two sets\nof videos", "a frozen\nnetwork", "two clouds\nof vectors", "two\nGaussians", "$d$"],
    "No frame is compared with any one other frame.",
)


# %% [markdown]
# ## The floor
#
# Two handfuls of real play never have quite the same mean and covariance. So the distance from
# real play to real play is not 0. We call it the **floor**. It depends on the number of samples,
# and can be larger than the fault that you are looking for.
#
# The mean of $n$ independent samples has the covariance $\Sigma / n$, and the difference of two
# such means has twice that. So the first term of $d$ alone is $2\operatorname{tr}\Sigma / n$ on
# average. The second term also falls as $1 / n$, once $n$ is well above the number of dimensions.
# Frames of one match are far from independent, so more matches help more than more frames do.

# %%
def seen(network, videos):
    return features(network, videos, every, chapter.device)  # [matches, samples, D]


others = bank.others[:, : bank.matches]  # later seconds of the same matches
reals = {net: [seen(net, videos) for videos in (real, *others)] for net in (DINO, MOTION)}
counts = range(1, bank.matches + 1)
samples = [count * reals[DINO][0].shape[1] for count in counts]
measured(
    lines,
    {"floor": (samples, [floor([x[:count] for x in reals[DINO]]) for count in counts])},
    "frames in each set",
    f"Fréchet distance ({DINO})",
    "Real play against real play. With unlimited matches this would fall to 0. The paper uses "
    "2,048 clips.",
)

# %% [markdown]
# Hence two rules. Show every distance with its floor and its sample count. Compare distances only
# at equal counts.
#
# Now the same trial as before, with two more faults: frames in a random order, and one frame held
# still. A network of frames cannot see an order. The paper adds a network of clips for that. Ours
# is a cheap one, which measures how the early features of a ResNet change from frame to frame.

# %%
trials = {name: spoilt[name] for name in ("slight blur", "heavy blur", "0.25 s late")}
trials |= {"shuffled": damage.shuffled(real), "frozen": damage.frozen(real)}
rows = [["none: the floor", *(number(unpaired(x[0], x[1:])) for x in reals.values())]]
for name, copy in trials.items():
    rows.append([name, *(number(unpaired(seen(net, copy), x[1:])) for net, x in reals.items())])
sizes = [f"{net}, {x[0][..., 0].size} samples" for net, x in reals.items()]
measured(table, ["Damage", f"Frames ({sizes[0]})", f"Clips ({sizes[1]})"], rows)

# %% [markdown]
# Late play should now be near the floor, and shuffled play far above it in the last column only.
#
# ## Reconstructions and generations
#
# We prime the arena's model, with its guide, on real play, give it the true keys, and take the
# second from 3 to 4 s. The codec's copy of that second is the best that the model could hope to
# draw.

# %%
versions = bank.clips[0].frames[:, -80:], bank.reconstructed[0], bank.generated[0]
video(beside(*map(tile, versions)), "Left: real. Middle: through the codec. Right: generated.")
scores = frechet_scores(bank, DINO, every)
rows = [
    [name, *(figure(scores[f"{key}_{way}"]) for way in ("paired", "unpaired"))]
    for name, key in [
        ("Reconstructions", "reconstructed"),
        ("Generations", "generated"),
        ("Generations over reconstructions", "generation_ratio"),
    ]
]
rows.insert(0, ["Real play: the floor", 0, figure(scores["floor"])])
measured(table, [f"{scores['samples']} samples", "To the same moments", "To other moments"], rows)
finding(
    chapter,
    f"The floor is {scores['floor']['mean'] / scores['generated_unpaired']['mean']:.0%} of the "
    "generations' distance to other moments. Margins are 95% intervals over matches. The paper's "
    "ratio is 3.2, to the same moments, with a far better codec and far more clips.",
)

# %% [markdown]
# The two columns err in opposite ways. A reconstruction shows the same moments as the real set, so
# it escapes the floor. A generation has gone its own way, and pays much of it. So the left ratio,
# which is the paper's, is hard on a model when samples are few. On the right both pay the floor,
# which pulls the ratio towards 1 and flatters it.
#
# ## Experiment: does it drift?
#
# A model reads its own drawings, so its errors can feed on each other. That is **drift**. We let it
# drive all four cars, and compare each window of one second with the same real play.

# %%
ends = list(bank.drives[0].windows)
shown = sorted({ends[0], ends[len(ends) // 2], ends[-1]})
gallery(
    {f"match {n}": [bank.drives[n].windows[end][0, -1] for end in shown] for n in range(2)},
    [f"{end} s" for end in shown],
    "Blue's view in two long rollouts. Look for blur, lost objects and a change of arena.",
)
curve = drift(DINO, bank.drives, bank.others[:, : bank.rollouts], every, chapter.device)
measured(
    lines,
    {
        "the model": (ends, [score["mean"] for score in curve["windows"].values()]),
        "the floor": (ends, [curve["floor"]["mean"]] * len(ends)),
    },
    "end of the window (s)",
    f"Fréchet distance ({DINO})",
    f"Each point has {curve['samples']} samples. Drift is a widening gap between the lines.",
)

# %%
above = curve["ratio_above_floor"]
where = f"{chapter.device.type}, {bank.model.runtime.precision}"
judged = "can't tell at this scale"
if above and "margin" in above:
    judged = Estimate(above["mean"], above["margin"], above["n"]).judge(-np.inf, 1.3)
measured(
    table,
    ["Source", "Statement"],
    [
        ("The paper's finding", "The distance stays flat for five minutes (Figure 9)."),
        (
            "Our test",
            f"The distance at {ends[-1]} s over that at 4 s, with the floor taken off both. The "
            "claim holds this far if that is under 1.3.",
        ),
        (
            "Our result",
            f"{figure(above)}, or {figure(curve['ratio'])} with the floor left in (95% intervals "
            f"over {bank.rollouts} rollouts; {where})",
        ),
        ("Verdict", f"**{judged}**"),
    ],
)

# %% [markdown]
# ## What this means, and what it does not show
#
# A Fréchet distance says whether a model's pictures look like the game's, on the whole. It does not
# say that the keys are obeyed, that the views agree or that the ball is where it should be. A ball
# is a few pixels in a vector that sums up a whole frame. The next chapters measure those things.
#
# A flat curve is not a good one if it is high: a model that has fallen apart by 4 s has no drift
# left to show. And our codec was built on DINOv2 and trained to please it, so that judge is not
# impartial. `resnet50` is one that it never met.
#
# `miralib evaluate --full` takes these measures on more matches and out to five minutes. See
# [the manual](../docs/evaluation.md).
#
# ## Exercises
#
# **1. One dimension.** Write the Fréchet distance between two lists of numbers, with no matrices.
# Use the sample standard deviation, `std(ddof=1)`.

# %%
line = Exercise(
    a[:, 0], b[:, 0],
    expect=frechet(a[:, :1], b[:, :1]),
    hint="in one dimension, each covariance is a variance.",
    mistakes={
        "the spreads count too, and not only the means.": (
            frechet(a[:, :1], a[:, :1] - a[:, 0].mean() + b[:, 0].mean())
        ),
        "that is the square root. The distance is a mean squared move.": (
            frechet(a[:, :1], b[:, :1]) ** 0.5
        ),
    },
)


@line.check
def my_distance(x, y):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@line.solution
def solved_distance(x, y):
    return (x.mean() - y.mean()) ** 2 + (x.std(ddof=1) - y.std(ddof=1)) ** 2


# %% [markdown]
# **2. Fool it.** Return vectors of the shape of `x` whose distance to `x` is 0, although none of
# them is in `x`.

# %%
forgery = Exercise(
    a,
    expect=lambda y: np.shape(y) == a.shape and frechet(a, y) < 1e-6 and not np.isin(y, a).any(),
    hint="it sees only the mean and the covariance. Try a mirror.",
    mistakes={
        "these are the vectors of `x`, in whatever order.": lambda y: np.isin(y, a).all(),
        "a mirror at the origin moves the mean.": -a,
        "a fresh sample is a floor's distance away. Match the mean and covariance exactly.": (
            lambda y: np.shape(y) == a.shape and 1e-6 < frechet(a, y) < 0.5
        ),
    },
)


@forgery.check
def my_forgery(x):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@forgery.solution
def solved_forgery(x):
    return 2 * x.mean(0) - x


# %% [markdown]
# **3. Remove the floor.** With $n$ samples a side, the distance is about $d_\infty + c / n$, where
# $d_\infty$ is what unlimited samples would give. For each $n$ in `counts`, cut `x` and `y` into
# consecutive groups of $n$ vectors. Take the mean of `frechet` between their first groups, their
# second groups, and so on. Fit the formula to those means by least squares, and return $d_\infty$.
# Here the two Gaussians differ by 0.5 in each of four means, so the true distance is 1.

# %%
two_sets = np.random.RandomState(0).normal(size=(2, 640, 4)) + [[[0]], [[0.5]]]
unlimited = Exercise(
    *two_sets, [20, 40, 80],
    expect=0.9785,
    hint="against which function of n do the distances lie on a straight line?",
    mistakes={
        "the floor falls as 1 / n, so the distances are not a straight line in n.": 1.9024,
        "that is the slope c, and the question asks for the other coefficient.": 16.4694,
        "use every group of n vectors, and not only the first.": 0.5853,
    },
)


@unlimited.check
def my_limit(x, y, counts):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@unlimited.solution
def solved_limit(x, y, counts):
    means = []
    for n in counts:
        groups = [slice(start, start + n) for start in range(0, len(x), n)]
        means.append(np.mean([frechet(x[group], y[group]) for group in groups]))
    slope, intercept = np.polyfit(1 / np.array(counts), means, 1)
    return intercept
