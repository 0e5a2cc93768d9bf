# %% [markdown]
# # 25. Memory
#
# Our transformer sees less than a second of its past. Turn away from a wall, turn back, and it
# paints a new one. Can it look the old one up? After this chapter you can give a world model a
# memory, as *WorldMem* (Xiao et al., 2025) does.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes over an hour at "cpu" scale
seed = 0

# %%
import numpy as np
import torch

import miralib
from miralib import memory
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.media import remote, video
from miralib.book.pictures import beside, gallery
from miralib.book.plots import grids
from miralib.book.recollection import recollection
from miralib.book.text import source
from miralib.keys import KEYS, A, D, W
from miralib.memory.attention import MemoryAttention, plucker
from miralib.memory.bank import Retrieval, in_view, retrieve, shown_by

chapter = begin("25_memory", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.5})
model = miralib.load(device=chapter.device, guide=False)
revisits = Ablation(chapter, "memory", rerun, seed, model)

# %% [markdown]
# ## Something to remember
#
# The arena's walls are the same in every match, so a model can learn them by heart. In the
# **gallery** they are hung with banners whose colours are drawn anew for each match. A car drives
# laps, and each lap outlasts the model's window many times.

# %%
laps = memory.tour(seed, 120 + chapter.pick(smoke=8, cpu=60, gpu=80))
gallery(
    {
        "this match": laps.frames[0, 20:120:20],
        "another": memory.tour(seed + 1, 120).frames[0, 20::20],
    },
    [f"{second} s" for second in range(1, 6)],
    "Nothing but memory can tell what hangs behind the car.",
)


# %% [markdown]
# ## What to recall
#
# A **bank** keeps past latents, each with its camera's pose and its time. To tell which are of use,
# scatter points through the arena. Of those that the present camera sees, the share that an old one
# saw too is their **overlap** $o$. An old latent pays a small price, so its confidence is
#
# $$\alpha = o - 0.2\,\frac{t_\text{now} - t}{t_\text{now}}.$$
#
# Take the most confident latent, strike out all that overlap with it by more than 0.9, and repeat.
# We do that for the last latent of the laps, with all earlier ones in the bank.

# %%
def overlap(mine, theirs):
    """Each has a 1 for every point that its camera sees, and a 0 for the others."""
    return (mine * theirs).sum() / max(mine.sum(), 1)


def recall(bank, ages, view, count=4):
    confidence = [overlap(view, old) - 0.2 * age for old, age in zip(bank, ages, strict=True)]
    left, chosen = list(range(len(bank))), []
    while left and len(chosen) < count:
        best = max(left, key=lambda n: confidence[n])
        chosen.append(best)
        left = [n for n in left if n != best and overlap(bank[n], bank[best]) <= 0.9]
    return chosen


views = in_view(torch.from_numpy(laps.poses[0, 1::2]))  # [latents, points]
now = len(views) - 1
question = views[:now], (now - np.arange(now)) / now, views[now]
assert recall(*question) == retrieve(*question, Retrieval())

# %%
grids(
    {"overlap": shown_by(views, views)},
    "the other latent",
    "latent",
    "Yellow is full overlap. The stripes away from the diagonal are one lap apart.",
)

# %% [markdown]
# ## How to read it
#
# A recalled token is only of use if the model knows where it looked. Each token has a **Plücker
# ray**: its direction $d$, and its moment $c \times d$ for a camera at $c$. Why not $c$ itself?
# Slide the camera along the ray to $c + \lambda d$, and it still looks at the same spot. Its moment
# stays the same too, because $d \times d = 0$:
#
# $$(c + \lambda d) \times d = c \times d.$$
#
# So two tokens on one line of sight get the same six numbers, wherever their cameras stood. Rays
# are given in the frame of the camera that asks, so "the same ray as mine" means the same thing
# everywhere.
#
# The ray and the gap in time are added to the queries and the keys, which decide *where* to look.
# The values, which are *what* is seen there, do not get them.

# %%
source(plucker, MemoryAttention.forward)

# %% [markdown]
# ## A second lap
#
# The model remembers six real seconds, and draws what follows from the same keys. Here the
# simulator tells it its poses.

# %%
net = memory.load(model=model)
past = laps.frames[:1, :120], laps.keys[:1, :120]
drive, pictures = net.start(*past, laps.poses[:1, :120], seed), []
for row in range(119, laps.keys.shape[1] - 2, 2):
    frames = drive.step(laps.keys[:1, row : row + 2], laps.poses[:1, row + 2])
    pictures.append(recollection(net.codec, drive, frames[0]))
truth = laps.frames[0, 120:].repeat(2, 1).repeat(2, 2)
video(
    beside(truth, np.concatenate(pictures)),
    "From the left: the simulator, the model, the four latents that it recalls, and where those "
    "were seen from. On the map the bank is grey and the camera white.",
)

# %% [markdown]
# ## Drive it yourself
#
# Now there is no simulator. A probe like that of [chapter 10](10_state.ipynb) reads each pose from
# the model's own latents. Each button drives for half a second.

# %%
mine = net.start(*past, seed=seed)


def hold(*down):
    keys = np.isin(np.arange(len(KEYS)), down)[None, None].repeat(2, 1)
    return np.concatenate([recollection(net.codec, mine, mine.step(keys)[0]) for _ in range(5)])


turns = {"Left": lambda _: hold(W, A), "Straight": lambda _: hold(W), "Right": lambda _: hold(W, D)}
remote("memory", hold(W)[-1], turns)

# %% [markdown]
# ## The experiment
#
# Two models get equal updates, one with memory attention and one without. The first is then given
# retrieved or random memories, with true poses or, in the `probed` arms, the probe's. The model
# without memory is the arm `none`.

# %%
revisits.rollouts("All of it is a revisit.", columns=3)
shown = revisits.only(*revisits.experiment.arms, "frozen")
shown.figure(
    ["psnr", "perceptual", "frames"],
    "The two distances flatter a sharp frozen frame.",
)
shown.tables(["psnr", "perceptual", "frames", "pose_error"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the recorded run, retrieved memories with true poses raise PSNR far above that of `none`.
# Random memories give about half of that gain, and with the probe's poses little of it is left.
#
# True poses do two jobs. They fetch the right banners, and they tell the model where it is, which
# the model without memory must work out from its keys. The probe's poses come from the model's own
# pictures, so they cannot pull a rollout back to the true path once it strays. PSNR then counts a
# faithful picture of the wrong place as wrong.
#
# This model is less than a quarter of the shipped transformer's size, has one view, and has only
# ever driven laps.
#
# ## Exercises
#
# **1. A ray has no start.** Return the moment of the ray from `camera` in `direction`. Then see for
# yourself that it stays the same when the camera slides along the ray.

# %%
ray = np.array([1.0, 2, 0]), np.array([0.0, 0, 1])
turning = Exercise(
    *ray,
    expect=[2, -1, 0],
    hint="it is a cross product.",
    mistakes={
        "the order of a cross product matters, and the camera comes first.": [-2, 1, 0],
        "`*` multiplies element by element, which is not a cross product.": [0, 0, 0],
    },
)


@turning.check
def my_moment(camera, direction):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@turning.solution
def solved_moment(camera, direction):
    return np.cross(camera, direction)


# %% [markdown]
# **2. Recall what is missing.** Two latents that overlap by less than 0.9 can still show the same
# part of the present view, which wastes a memory. Try another rule, with no price for age. The bool
# arrays `bank` `[N, points]` and `view` `[points]` say which points each camera sees. Each time,
# take the latent that shows the most points of `view` that no chosen latent shows. Stop at `count`
# latents, or when none adds a point. Return their numbers in the order of choice.

# %%
patterns = ["####........", "....###.....", "#####.......", ".....#..###."]
old_views = np.array([[mark == "#" for mark in pattern] for pattern in patterns])
covering = Exercise(
    old_views, np.arange(12) < 8, 3,
    expect=[2, 1],
    hint="keep track of the points of `view` that no chosen latent shows yet.",
    mistakes={
        "those overlap most with the view, but the second adds nothing to the first.": [2, 0, 1],
        "points outside the present view are of no use.": [2, 3, 1],
        "stop when no latent adds anything.": (
            lambda chosen: len(chosen) == 3 and list(chosen[:2]) == [2, 1]
        ),
    },
)


@covering.check
def my_cover(bank, view, count):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@covering.solution
def solved_cover(bank, view, count):
    missing, chosen = view.copy(), []
    while len(chosen) < count:
        gains = (bank & missing).sum(1)
        if gains.max() == 0:
            break
        chosen.append(int(gains.argmax()))
        missing &= ~bank[chosen[-1]]
    return chosen
