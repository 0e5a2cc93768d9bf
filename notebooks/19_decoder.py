# %% [markdown]
# # 19. Decoder and losses
#
# What should a codec be punished for? After this chapter you can say why the codec with the best
# PSNR may be the worst one to generate with, and how losses of different sizes are made to share.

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
from miralib.book.pictures import gallery
from miralib.book.recorded import warn_of_gate
from miralib.book.text import source
from miralib.codec import to_pixels, to_uint8
from miralib.codec.losses import CodecLoss, dino_distance, feature_distance
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("19_decoder", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device)
losses = Ablation(chapter, "perceptual-losses", rerun, seed, model)
balancing = Ablation(chapter, "loss-balancing", rerun, seed, model)
size = Ablation(chapter, "decoder-size", rerun, seed, model)
upsampling = Ablation(chapter, "upsample-placement", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Four world models go on from one moment with the same keys. Their codecs were trained with both
# perceptual losses, with one, or with none. `real` is the simulator.

# %%
losses.rollouts("Look at the texture of the floor and the stands.", columns=3)
warn_of_gate("perceptual-losses", "loss-balancing", "decoder-size", "upsample-placement")

# %% [markdown]
# ## The idea
#
# A decoder that is unsure where an edge lies gets the least error in pixels by drawing the average,
# which is a blur. A **perceptual loss** compares what a frozen network sees in the two pictures
# instead, and so ranks mistakes in another order.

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
# The copies' distance from the true frames is that of the codec alone, with no world model. The
# paper calls it rFID. The arm `perceptual` has only the convolutional loss, and `p-dino` only the
# other. [Chapter 17](17_extractor.ipynb) explains the other scores.

# %%
shown = ["codec_psnr", "codec_frames", "frames"]
losses.figure([*shown, "clips"], "In the paper, the arm with the best PSNR is the worst generator.")
losses.tables([*shown, "codec_clips", "clips"])

# %% [markdown]
# ## Must their weights adapt?
#
# The other arm fixes both weights at 1. This ablation and the next two are short runs, with half
# the training and a shallower extractor, so do not compare their scores with those above.

# %%
balancing.rollouts("The paper's difference is small.")
balancing.figure(shown, "Lower is better in the last two panels.")
balancing.tables(shown)

# %% [markdown]
# ## How large a decoder?
#
# The decoder runs for every frame in play, so its size is paid for in speed.

# %%
size.rollouts("The latents are of one size.")
size.figure(shown, "The paper's second step up gains far less than its first.")
size.tables(shown)

# %% [markdown]
# ## Where should it upsample?
#
# The decoder can split each token into four before its attention, or after. After is far cheaper.

# %%
upsampling.rollouts("Look for the seams between tokens.")
upsampling.figure([*shown, "clips"], "In the paper, upsampling last is worse on every score.")
upsampling.tables([*shown, "clips"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the recorded runs the losses do to single frames what the paper says. With both, copies and
# rollouts are nearest to real play. Each loss alone comes second. With neither they are furthest,
# though the PSNR is better than with both. The rollouts' gap is about that between the copies,
# so the losses may improve only the drawing, and not what the world model predicts. Each arm has
# one codec, so the two smaller gaps may also hold that codec's luck.
#
# In motion we cannot tell, and that leaves the verdict open. If anything, the arm with neither loss
# is ahead of the one with both, in its rollouts and in its copies. Both losses see single frames,
# and so neither asks that detail moves well.
#
# These codecs read DINO's third block, and the result depends on that. In a run with the first
# block, which is not shown here, the losses improved the copies' frames but not the rollouts', and
# the arm with neither was a little better in motion.
#
# The distance is itself read from a convolutional network that learnt from ImageNet. No arm trains
# against that network, but our ResNet-18 loss is its near relative, as the paper's LPIPS is of its
# Inception. So part of a perceptual loss's win may be that it pleases the judge. Trust your eyes
# too.
#
# The three short runs point the paper's way. Adaptive weights copy and generate better. Upsampling
# first copies better, but by a third of a decibel where the paper has two, and in rollouts the gain
# shows only in motion.
#
# A larger decoder copies better, and the second step up gains less than the first. That meets the
# claim, but does not show that the gains run out. The first step doubles the weights of the
# decoder's transformer three times, and the second once. Each doubling is worth about a quarter of
# a decibel in both.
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
