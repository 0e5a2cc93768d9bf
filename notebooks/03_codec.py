# %% [markdown]
# # 3. The codec
#
# How few numbers can describe a frame, and still keep the ball? After this chapter you can turn
# frames into latents and back, see what each stage keeps, and train a codec of your own.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
from dataclasses import replace

import numpy as np
import torch
from einops import rearrange

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.history import history
from miralib.book.media import slider, video
from miralib.book.pictures import beside, false_colour, gallery
from miralib.book.plots import chain
from miralib.book.results import finding, scores, verdict
from miralib.book.text import say, source, table
from miralib.codec import Codec, to_pixels, to_uint8
from miralib.codec.extractor import Extractor, aggregate
from miralib.config import changed
from miralib.data.video import tile
from miralib.experiments.evidence import estimate
from miralib.metrics import ball_kept, psnr
from miralib.metrics.clips import TEST_SEED, reconstruct, unseen_clip
from miralib.training import load_recipe
from miralib.training.codec import train_codec

chapter = begin("03_codec", scale, device, minutes={"smoke": 0.5, "cpu": 2})
model = miralib.load(weights, chapter.device)
codec, cfg = model.codec, model.codec.cfg

# %% [markdown]
# ## Borrow an eye, and learn to draw
#
# A **codec** has an encoder, which turns frames into a short code, and a decoder, which turns the
# code back into frames. The world model only ever predicts the code, which we call the **latent**.
#
# The paper does not train its encoder from nothing. It borrows DINO, a network that has learnt from
# photographs to describe each small square of a picture, a **patch**, by a vector of **features**.
# DINO is frozen, so it never changes. The first cell below downloads it once.

# %%
chain(
    ["two frames", "DINO\n(frozen)", "bottleneck\n(linear)", "latent", "decoder", "two frames"],
    "The codec treats each player's view on its own. Only the bottleneck and the decoder learn.",
)
clip = unseen_clip(TEST_SEED + 4, frames=40, size=model.size)
pixels = to_pixels(torch.from_numpy(clip.frames)).to(chapter.device)  # floats from -1 to 1
with torch.no_grad():
    features = codec.features(pixels)
    z = codec.compress(features)
    decoded = to_uint8(codec.decode(z)).cpu().numpy()
stages = {"frames": pixels, "features": features, "latents": z}
table(
    ["Stage", "Views, time, rows, columns, channels", "Numbers", "Times fewer than pixels"],
    [
        (name, list(x.shape), f"{x.numel():,}", f"{pixels.numel() / x.numel():.1f}")
        for name, x in stages.items()
    ],
)

# %% [markdown]
# DINO is a stack of blocks, and each block leaves its own features $f_\ell$. Early ones are close
# to colours and edges, and late ones are closer to meanings. Late ones are also far larger, so a
# codec puts each through DINO's final LayerNorm, lest the deepest drown the rest. (The shipped one,
# which reads only the first two, does not.) It reads a set $S$ of blocks, averages them, and adds
# the deepest once more. A matrix $B$, the **bottleneck**, then takes the features of one patch in
# two frames to one short vector:
#
# $$\bar f = \frac{1}{|S|} \sum_{\ell \in S} f_\ell + f_{\max S}, \qquad
#   z_k = B\, [\bar f_{2k},\ \bar f_{2k+1}].$$
#
# So latent $k$ holds frames $2k$ and $2k + 1$. Fixed shifts and scales on both sides of $B$ give
# the latents a variance of one, like the noise that the next chapter mixes them with.
#
# Here is the whole encoder by hand, for Blue's view. The paper's also joins 2 × 2 patches into each
# **cell** of the latent. In the shipped codec that `space_stride` is 1, so a cell is one patch.

# %%
with torch.no_grad():
    f = codec.extractor(pixels[0])  # [blocks, frames, rows, columns, width]
    f_bar = (f.mean(0) + f[-1] - codec.feature_mean) / codec.feature_std
    side = cfg.space_stride
    cells = rearrange(f_bar, "(k two) (h i) (w j) d -> k h w (two i j d)", two=2, i=side, j=side)
    B = codec.bottleneck.weight
    by_hand = (cells @ B.T - codec.latent_mean) / codec.latent_std
assert torch.allclose(by_hand, z[0], atol=1e-2)
say(f"$B$ takes the {B.shape[1]:,} numbers of a cell to {B.shape[0]}. The library does the same:")

# %%
source(aggregate, Codec.compress)
gallery(
    {
        "frame": clip.frames[:, 20],
        "features": false_colour(features)[:, 20],
        "latent": false_colour(z)[:, 10],
        "decoded": decoded[:, 20],
    },
    ["Blue", "Cyan", "Orange", "Pink"],
    "One moment on its way through the codec. Features and latents have many channels, so they "
    "are painted by the three directions in which they vary most.",
)

# %% [markdown]
# The decoder is a small transformer, of the kind that chapter 5 takes apart. It first splits each
# cell of the latent into four. It is **causal**: a frame may depend on its own latent and on
# earlier ones, never on a later one. In play the later one does not exist yet. Let us check that,
# by wrecking all latents from number 10 on.

# %%
source(Codec.decode)
with torch.no_grad():
    wrecked = torch.cat([z[:, :10], torch.randn_like(z[:, 10:])], dim=1)
    before, after = codec.decode(z), codec.decode(wrecked)
assert torch.allclose(before[:, :20], after[:, :20], atol=1e-5)
assert not torch.allclose(before[:, 20], after[:, 20], atol=1e-2)
video(beside(tile(clip.frames), tile(decoded)), "Left: the simulator. Right: through the codec.")

# %% [markdown]
# The world model's latents will never be exact. Here is what an error looks like once decoded.

# %%
noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
with torch.no_grad():
    shaken = {
        f"{level:g}": to_uint8(codec.decode(z + level * noise))[:, 20].cpu().numpy()
        for level in (0, 0.1, 0.25, 0.5, 1)
    }
slider("noise", {level: tile(views[:, None])[0] for level, views in shaken.items()})
gallery(
    {"Blue": [views[0] for views in shaken.values()]},
    [f"noise {level}" for level in shaken],
    "A latent with noise added, in units of its own standard deviation. See which goes first: "
    "the scenery, the cars or the ball.",
)

# %% [markdown]
# ## What it is trained on
#
# A latent is too short to settle every pixel. Many true frames $x$ share one latent, and the
# decoder must answer them all with one frame $\hat x$. Which one does a loss on pixels choose? Take
# a single pixel. The mean squared error has the slope $2 (\hat x - \mathbb E\, x)$, so it is least
# at the *mean* of the true values, which is a blur. The absolute error is least at their *median*:
# raising the guess a little adds that much error for each value below it, and saves as much for
# each value above, so it pays until the two sides balance. If no pixel shows the ball in half of
# those frames, the median has no ball at all.
#
# So the paper adds two **perceptual** losses, which compare what a network sees in $x$ and in
# $\hat x$. One of those networks is DINO itself, written $\phi$ here:
#
# $$\mathcal L = \lVert x - \hat x \rVert_1 + \lambda_p\, d(x, \hat x)
#   + \lambda_d \lVert \phi(x) - \phi(\hat x) \rVert^2.$$
#
# The paper's $d$ is LPIPS, a standard distance between the features of an image classifier. Ours
# compares features of ResNet-18, and is not LPIPS. The weights $\lambda$ are **adaptive**: at each
# step, each is set so that its term pulls on the decoder's last layer with a fixed share of the
# pixel term's strength. We also add a squared error, and count the pixels of the ball and the cars
# more. Without that, a small codec tends to drop the ball.
#
# Here is the loss curve of the model's encoder, with its first decoder. The decoder that it has
# now was trained later, for [the guide](15_guide.ipynb). Then comes a new codec that trains for a
# moment on the samples.

# %%
history(weights, ["codec"], "pixel loss", "The pixel term while the model's encoder was trained.")

recipe, samples = load_recipe("shipped"), miralib.open_dataset()
steps = chapter.pick(smoke=2, cpu=150, gpu=2000)
stage = changed(recipe.codec_stage, {"fit": {"steps": steps, "batch": 4, "warmup": 10}})
torch.manual_seed(0)
mine = Codec(cfg).to(chapter.device)
train_codec(mine, samples, stage)
gallery(
    {
        f"{steps} steps": reconstruct(replace(model, codec=mine), clip.frames)[:, 20],
        "the model's": decoded[:, 20],
        "truth": clip.frames[:, 20],
    },
    ["Blue", "Cyan", "Orange", "Pink"],
    "A young codec and a trained one, on a match that neither saw. Large shapes come first.",
)

# %% [markdown]
# PSNR hardly notices a ball that covers one pixel in a hundred, so we measure the ball apart. It
# counts as **kept** when most of its pixels are nearer to their true colour than to the colour
# around the ball.

# %%
count = chapter.pick(smoke=2, cpu=24, gpu=64)
tests = [unseen_clip(TEST_SEED + number, 4, model.size) for number in range(count)]
shown = [reconstruct(model, test.frames) for test in tests]
quality = [psnr(x, test.frames).mean() for x, test in zip(shown, tests, strict=True)]
kept = [ball_kept(x, test.frames, test.masks) for x, test in zip(shown, tests, strict=True)]
finding(
    chapter,
    f"On {count} unseen matches the codec reaches {estimate(quality):.1f} dB, and keeps the ball "
    f"in {np.nanmean(kept):.0%} of the frames where it covers 6 pixels or more.",
)

# %% [markdown]
# ## Experiment: which blocks should the codec read?
#
# The paper finds that several blocks beat the last one alone, because the earlier ones keep detail
# that the last has thrown away. Training a codec for each choice takes long. A quicker test is to
# ask how well a *linear* map can draw a patch from its features. We fit that map on the samples by
# least squares, and score it on the unseen matches.

# %%
DEPTH = 12
dino = Extractor(cfg.extractor, tuple(range(DEPTH + 1)), cfg.extractor_size).to(chapter.device)
rows, columns = (side // dino.patch for side in cfg.extractor_size)


def read(frames):
    """Uint8 [N, H, W, 3] to every block's features [13, patches, width], and patches' pixels."""
    x = to_pixels(torch.from_numpy(frames)).to(chapter.device)
    blocks = torch.cat([dino(part) for part in x.split(32)], dim=1).flatten(1, 3)
    patches = rearrange(x, "n (h i) (w j) c -> (n h w) (i j c)", h=rows, w=columns)
    return blocks.cpu(), patches.cpu()


every = chapter.pick(smoke=60, cpu=3, gpu=1)
played = [samples.clip(match, 0, match.frames, size=model.size) for match in samples.matches]
lessons = [clip.frames[:, ::every] for clip in played]
blocks, patches = read(np.concatenate(lessons).reshape(-1, *model.size, 3))
exams = [read(test.frames[:, 0]) for test in tests]


# %%
def linear_psnr(chosen):
    """For each unseen match, the PSNR of the best linear picture from the `chosen` blocks."""
    x = aggregate(blocks[chosen]).double()
    mean, std, grey = x.mean(0), x.std(0), patches.mean(0)
    x = (x - mean) / std
    draw = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ (patches - grey).double())
    errors = [(aggregate(f[chosen]) - mean) / std @ draw + grey - truth for f, truth in exams]
    return np.array([-10 * (error / 2).square().mean().log10().item() for error in errors])


several = list(range(DEPTH // 2, DEPTH + 1))
arms = {f"block {block}": linear_psnr([block]) for block in (0, 1, 3, 6, 9, DEPTH)}
arms["blocks 6 to 12"], arms["the model's blocks"] = map(linear_psnr, (several, list(cfg.blocks)))
scores(
    chapter,
    arms,
    "PSNR of a linear picture (dB)",
    "How much of the picture each choice of blocks holds. Block 0 is a linear map of the patch.",
)
verdict(
    chapter,
    arms["blocks 6 to 12"] - arms[f"block {DEPTH}"],
    paper="Reading several of DINO's blocks beats reading the last alone, on every metric "
    "(Table 22). We test reconstruction only.",
    ours="PSNR of a linear picture from blocks 6 to 12, minus that from block 12",
    unit="dB",
)
say(f"The model's codec reads blocks {', '.join(map(str, cfg.blocks))}.")

# %% [markdown]
# ## What this means, and what it does not show
#
# The deeper the block, the harder it is to get the pixels back. Mixing blocks 6 to 12 wins back
# only a little, and less than reading block 6 alone does. The paper can afford deep blocks: its
# ball spans many patches, and its decoder is hundreds of times larger than ours. Our ball is often
# smaller than one patch, so the shipped codec reads DINO where it has barely begun. That gives up
# much of what the paper borrows DINO for.
#
# And reconstruction is the wrong final test. The paper picks its codec by how well a world model
# can *predict* its latents, and finds that the sharpest codec is not the best one. Nothing here
# measures that. [The next chapter](04_flow.ipynb) starts on prediction.
#
# ## Exercises
#
# **1. What does a latent know?** Frame 13 is painted black, and no other. Return the list of the
# latents that change. The checker finds out by trying it.

# %%
blacked = pixels[:1].clone()
blacked[:, 13] = -1
with torch.no_grad():
    moved = (codec.encode(blacked) - z[:1]).abs().amax((0, 2, 3, 4)) > 1e-2
reach = Exercise(
    expect=moved.nonzero()[:, 0],
    hint="follow frame 13 through the encoder that we built by hand.",
    mistakes={
        "a latent holds two frames, so its number is not the frame's.": [13],
        "frames and latents both count from 0. Latent k holds frames 2k and 2k + 1.": [7],
        "only the decoder has a memory. The encoder sees each pair of frames alone.": (
            lambda found: len(found) > 1 and list(found) == list(range(6, 6 + len(found)))
        ),
    },
)


@reach.check
def my_latents():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@reach.solution
def solved_latents():
    return [13 // 2]  # only the decoder has a memory


# %% [markdown]
# **2. Save the ball.** Suppose that the `frames` `[N, pixels]` all share one latent. Each is a row
# of grey pixels, with a bright ball somewhere on a dark floor. Their median has no ball, so we
# count the ball's pixels more, by `weights` $w$ of the same shape. Return the one frame $\hat x$
# `[pixels]` with the least weighted absolute error, $\sum_{n,i} w_{ni}\, |x_{ni} - \hat x_i|$.
# Work it out exactly, with no search. Where does the ball come back, and how wide is it?

# %%
rng, centres = np.random.default_rng(0), np.array([2, 3, 4, 5, 6, 7, 10])
on_ball = abs(np.arange(12) - centres[:, None]) <= 1
greys, counts = rng.uniform(0.1, 0.3, on_ball.shape) + 0.6 * on_ball, 1 + 2 * on_ball


def is_best(frame):
    """Whether a small change to any pixel, up or down, would only add to the error."""
    error = [(counts * abs(greys - np.asarray(frame) - by)).sum(0) for by in (0, -1e-4, 1e-4)]
    return np.shape(frame) == (12,) and (error[0] <= np.minimum(*error[1:]) + 1e-9).all()


saving = Exercise(
    greys,
    counts,
    expect=is_best,
    hint="take each pixel alone, and repeat the argument for the median with weights.",
    mistakes={
        "the weighted mean is best for the squared error, and this is the absolute one.": (
            np.average(greys, axis=0, weights=counts)
        ),
        "that is the median with no weights. What must balance on the two sides now?": (
            np.median(greys, axis=0)
        ),
    },
)


@saving.check
def my_best_frame(frames, weights):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@saving.solution
def solved_best_frame(frames, weights):
    best = []
    for values, weight in zip(frames.T, weights.T, strict=True):
        order = np.argsort(values)
        below = np.cumsum(weight[order])  # raising the guess pays until half the weight is below it
        best.append(values[order][np.argmax(below >= weight.sum() / 2)])
    return np.array(best)  # the ball is back wherever it may well be, and so is too wide
