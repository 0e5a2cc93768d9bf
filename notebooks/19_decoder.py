# %% [markdown]
# # 19. Decoder and losses
#
# What should a codec be punished for? After this chapter you can say what a perceptual loss is for,
# test whether a world model gains from one, and balance losses of different sizes.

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
from miralib.book.pictures import gallery
from miralib.book.text import source
from miralib.codec import to_pixels, to_uint8
from miralib.codec.losses import CodecLoss, dino_distance, feature_distance
from miralib.experiments import report
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("19_decoder", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model, table_model = (miralib.load(device=chapter.device, game=x) for x in ("arena", "table"))
losses = Ablation(chapter, "perceptual-losses", rerun, seed, table_model)
balancing = Ablation(chapter, "loss-balancing-codec", rerun, seed, model)
upsampling = Ablation(chapter, "upsample-placement-codec", rerun, seed, model)
size = Ablation(chapter, "decoder-size-codec", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Four world models of the table go on from one moment with the same keys. Their codecs were trained
# with both perceptual losses, with one, or with none. `real` is the simulator.

# %%
losses.rollouts("In this clip only `both` keeps the puck. Is that the rule, or luck?", columns=3)

# %% [markdown]
# ## The idea
#
# A decoder that is unsure where an edge lies gets the least error in pixels by drawing the average,
# which is a blur. A **perceptual loss** compares what a frozen network sees in the two pictures
# instead, and so ranks mistakes in another order. A frame of the arena has the detail to show that.

# %%
frame = torch.from_numpy(unseen_clip(TEST_SEED + 4, 2, model.size).frames[0, :1])
true = to_pixels(frame).to(chapter.device)
shifts = [true.roll((down, across), (1, 2)) for down in (-1, 0, 1) for across in (-1, 0, 1)]
copies = {"true": true, "blurred": torch.stack(shifts).mean(0), "brighter": true + 0.1}
with torch.no_grad():
    titles = [
        f"{name}\nL1 {(x - true).abs().mean():.3f} P-DINO {dino_distance(model.codec, x, true):.3f}"
        for name, x in copies.items()
    ]
gallery(
    {"": [to_uint8(x)[0] for x in copies.values()]}, titles, "Which copy does each loss prefer?"
)

# %% [markdown]
# The codec has two of them: one in a convolutional network, and **P-DINO** in its own extractor.
# Their gradients have sizes of their own, which change as it learns. So each weight is
# **adaptive**. It is set at every step, from the gradients at the decoder's last layer:
#
# $$\lambda_i = \frac{\lVert \nabla \mathcal L_\text{pixels} \rVert}
#   {\lVert \nabla \mathcal L_i \rVert}.$$

# %%
source(feature_distance, CodecLoss.__call__)

# %% [markdown]
# ## Which losses?
#
# The arm `perceptual` has only the convolutional loss, and `p-dino` only the other. Each seed of
# each arm trains a codec of its own, and then a world model on it. The PSNR is that of the codec
# alone, and [chapter 16](16_pixels.ipynb) explains the other scores.

# %%
scores = ["codec_psnr", "bodies_placed", "players_error_1s"]
losses.figure(scores, "In the paper, the arm with the best PSNR is the worst generator.")
losses.tables([*scores, "bodies_there_4s"])


# %%
def reading(result):
    neither, without_dino, without_convolutions = result.findings
    psnr = result.means("codec_psnr")
    return (
        f"With neither loss the codec's PSNR is {psnr['none']:.1f} dB, and with both it is "
        f"{psnr['both']:.1f}. In the first row of the claims, the lead of `both` over `none` is "
        f"{report.points(neither.found)}, where a win needs {100 * neither.above:g}. So the main "
        f"claim **{result.judge(neither)}** with the paper. Its leads over the arms with one loss "
        f"are {report.points(without_dino.found)} and {report.points(without_convolutions.found)}."
    )


losses.explain(reading)

# %% [markdown]
# So the first clip was luck. Over all the matches the four arms are alike, and the intervals rule
# out a gain as large as a win. The models do work: each is far from `frozen` in the figure. But
# they are weaker than chapter 16's, because their bottleneck is learnt, as the paper's is. The
# baseline's is solved by least squares, and then no loss could shape the latent at all.
#
# ## Must their weights adapt?
#
# The other arm fixes both weights at 1. This claim and those after it are about copying, so they
# need rich pictures and no world model. Each seed of each arm trains a codec of the arena, which
# then copies unseen matches.

# %%
balancing.rollouts("These are copies, and not predictions. The paper's difference is small.")
balancing.figure(COPYING, "The bars overlap, because some matches are harder to copy than others.")
balancing.tables(COPYING)
balancing.explain(reading_of_copies)

# %% [markdown]
# ## Where should it upsample?
#
# The decoder can split each token into four before its attention, or after. After is cheaper, since
# the attention then has a quarter of the tokens.

# %%
upsampling.rollouts("These are copies too. Look at the edge of the grass.")
upsampling.figure(COPYING, "In the paper, upsampling last is worse on every score.")
upsampling.tables(COPYING)
upsampling.explain(reading_of_copies)


# %% [markdown]
# ## How large a decoder?
#
# The decoder runs for every frame in play, so its size is paid for in speed. The three arms have
# latents of one size. The paper finds that its first step up gains far more than its second.

# %%
def reading_of_sizes(result):
    flattens, first = result.findings
    psnr, kept = result.means("codec_psnr"), result.means("codec_ball")
    return (
        f"The first step up gains {report.figure(first.found)} dB, and the second "
        f"{psnr['large'] - psnr['medium']:.2f}. The first row of the claims takes the second gain "
        f"from the first. That leaves {report.figure(flattens.found)} dB, where a win needs "
        f"{flattens.above:g}, so the verdict is **{result.judge(flattens)}**. `small` keeps the "
        f"ball in {kept['small']:.0%} of its copies, and `large` in {kept['large']:.0%}."
    )


size.rollouts("Copies again. Look at the wheels and at the grass around them.")
size.figure(COPYING, "Compare the step from `small` to `medium` with that on to `large`.")
size.tables(COPYING)
size.explain(reading_of_sizes)

# %% [markdown]
# ## What this means, and what it does not show
#
# The table's result does not show that the paper is wrong. A perceptual loss is there to keep fine
# detail, and flat discs have little of it. The paper's score also asks whether a picture looks
# real, where ours asks whether the bodies are in the right place, and a blurred disc has the same
# centre as a sharp one. So the losses may well matter to how a rich game looks. Here they do not
# help the world model to predict it.
#
# A distance from real frames has the opposite weakness. It is read from a network that learnt from
# ImageNet, a near relative of the one in the loss. So part of a perceptual loss's win on such a
# score may be that it pleases the judge.
#
# Adaptive weights and upsampling first both win, by less than in the paper. Read that narrowly. The
# fixed weights are 1 and were not tuned, so adaptive weights save a search, and need not beat the
# best fixed ones. Both decoders get as many updates, so the one that upsamples first also gets more
# arithmetic. The paper finds that both choices generate better too, which codecs alone cannot show.
#
# A larger decoder copies better. Its second step up gains about half as much as its first, but
# three seeds cannot be sure of that difference. Nor would it show that the gains run out: the first
# step doubles the weights of the decoder's transformer three times, and the second once.
#
# ## Train it yourself

# %%
panel(losses.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. Why blur?** An edge is equally likely to be in any of the rows of `edges`. Return the one
# row with the least expected squared error.

# %%
edges = np.triu(np.ones((4, 4)))
hedging = Exercise(
    edges,
    expect=[0.25, 0.5, 0.75, 1],
    hint="each pixel can be chosen alone.",
    mistakes={
        "the median has the least absolute error, and the question is about squares.": (
            [0, 0.5, 1, 1]
        ),
        "that is one number for each row, and you need one for each pixel.": [1, 0.75, 0.5, 0.25],
        "the best guess need not be a sharp edge.": lambda row: (edges == row).all(1).any(),
    },
)


@hedging.check
def my_row(edges):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@hedging.solution
def solved_row(edges):
    return edges.mean(0)


# %% [markdown]
# **2. Balance two losses.** A decoder's last layer draws the pictures `inputs @ weight`. The pixel
# loss is their mean absolute difference from the `true` ones. The perceptual loss is the mean
# squared difference between what `network` gives for each. Return the gradient for `weight` of the
# pixel loss plus the adaptively weighted perceptual loss. The adaptive weight counts as a constant,
# through which no gradient flows.

# %%
last_layer = torch.tensor([[1.0, 0], [0.5, -1]], requires_grad=True)
last_inputs = torch.tensor([[1.0, 2], [0, 1], [3, -1]])
true_pixels = torch.tensor([[1.0, -4], [1, 1], [0, 0]])
balance = Exercise(
    last_layer,
    last_inputs,
    true_pixels,
    lambda pictures: 0.5 * pictures.diff(dim=-1),
    expect=[[1.2455, 0.0878], [-0.3308, 0.3308]],
    hint="`torch.autograd.grad(loss, weight, retain_graph=True)` gives one loss's gradient.",
    mistakes={
        "the weight is a ratio of the gradients' lengths, and not of the losses.": (
            [[2.5758, -1.2424], [-1.0909, 1.0909]]
        ),
        "measure the gradients at the layer's weights, and not at the pictures.": (
            [[1.0975, 0.2358], [-0.2462, 0.2462]]
        ),
        "a second `backward` adds to `.grad`, so that it holds the sum of both gradients.": (
            [[1.5471, 0.7254], [-0.2348, 0.2348]]
        ),
    },
)


@balance.check
def my_gradient(weight, inputs, true, network):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@balance.solution
def solved_gradient(weight, inputs, true, network):
    drawn = inputs @ weight
    pixel = (drawn - true).abs().mean()
    perceptual = (network(drawn) - network(true)).square().mean()
    (first,) = torch.autograd.grad(pixel, weight, retain_graph=True)
    (second,) = torch.autograd.grad(perceptual, weight)
    return first + first.norm() / second.norm() * second
