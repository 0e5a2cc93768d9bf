# %% [markdown]
# # 26. Generalisation and forgetting
#
# Has the model learned the game, or only how our bots play it? And if we teach it another way to
# play, does it forget the first? After this chapter you can measure both, as Savva's *Do
# Pre-Trained and Fine-Tuned World Models Generalize?* does in Minecraft.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes over an hour at "cpu" scale
seed = 0

# %%
import numpy as np

import miralib
from miralib.arena import Match
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.comparisons import Point
from miralib.book.exercise import Exercise
from miralib.book.media import remote, video
from miralib.book.pictures import labelled_grid
from miralib.book.plots import grids
from miralib.book.text import source
from miralib.data import record
from miralib.experiments.paper.others.generalisation import SETS, STEPS
from miralib.generalisation import Cycle, Reverse, Walk, to_actions, to_keys
from miralib.keys import KEYS, A, D, S, W
from miralib.play.game import Game

chapter = begin(
    "26_generalisation", scale, device, minutes={} if rerun else {"smoke": 0.3, "cpu": 0.4}
)
model = miralib.load(device=chapter.device, guide=False)
study = Ablation(chapter, "generalisation", rerun, seed, model)

# %% [markdown]
# ## Three kinds of play
#
# The **bots** chase the ball, and may press any of the nine keys. The **walker** wanders at random.
# In the third kind, a car comes back to where it was, so some of its frames must repeat. It drives
# in circles in a **cycle**, and back and forth in a **reverse**.

# %%
kinds = {"bots": Match, "walker": Walk, "cycle": Cycle, "reverse": Reverse}
length = chapter.pick(smoke=40, cpu=140, gpu=140)
clips = {name: record(kind(seed), length) for name, kind in kinds.items()}
times = [f"{frame / 20:.1f} s" for frame in range(length)]
video(
    labelled_grid({name: clip.frames[0] for name, clip in clips.items()}, times, 4),
    "The simulator, under each kind of driver.",
)
grids(
    {name: clip.keys[0].T for name, clip in clips.items()},
    "frame",
    "",
    "One car's keys. Yellow is down.",
    KEYS,
)

# %% [markdown]
# ## A coarser format
#
# The walker has no keys. It has a throttle and a steering, each $-1$, $0$ or $1$, for a whole
# latent. A converter lets one model read both formats. From actions to keys it loses nothing. The
# other way it loses a great deal: opposite keys cancel, a latent's two rows become one, and the
# other five keys are dropped. We convert one bot's keys by hand.

# %%
held = clips["bots"].keys[0].astype(int)  # [frames, 9]
signed = np.stack([held[:, W] - held[:, S], held[:, D] - held[:, A]], 1)
actions = np.sign(signed[0::2] + signed[1::2])  # [latents, 2]
assert np.array_equal(actions, to_actions(held))
assert np.array_equal(actions, to_actions(to_keys(actions)))  # a second trip loses nothing more
source(to_keys)

# %% [markdown]
# Be the walker. Each button holds one action for half a second, with the model on the left and the
# simulator on the right. Try what no bot would, such as reversing in circles.

# %%
game = Game(model, seed, compare=True)


def walk(throttle, steering):
    rows = to_keys([[throttle, steering]])
    return lambda _: np.stack([f.picture for _ in range(5) for f in game.step({0: rows})])


ways, sides = {"Ahead": 1, "Coast": 0, "Back": -1}, {" left": -1, "": 0, " right": 1}
buttons = {way + side: walk(ways[way], sides[side]) for way in ways for side in sides}
remote("walker", game.latest.picture, buttons)

# %% [markdown]
# ## The experiment
#
# The shipped transformer is fine-tuned on the walker alone, on both the walker and the bots, or on
# the bots alone. Every model then draws 4 s of every kind of play, from the true keys. An arm is
# named for what it was tuned on. `base` is not tuned, and `base, coarse` is the same model with its
# keys passed through the walker's format. The paper's pretrained model is Oasis, and its fine-tuned
# one is WorldMem.

# %%
models = ["base", "walker", "both", "bots"]
study.rollouts("Bot play, then the walker, then a cycle.", models, columns=3)
matrix = study.only(*models, "base, coarse", "frozen")
matrix.figure(list(SETS), "Each panel is a test set, and each row a model.")
matrix.tables([*SETS, "itself"])

# %%
for kind, about in SETS.items():

    def points(result, kind=kind):
        return [Point(arm, n, arm, f"{kind}_{n}") for arm in [*models, "frozen"] for n in STEPS]

    caption = f"PSNR at each step, on {about}."
    matrix.lines(points, kind, "latents drawn", caption, log=True, y="PSNR")

# %% [markdown]
# ## What this means, and what it does not show
#
# **Forgetting** is what a model loses on the bots' play by being tuned on something else. Measure
# it against the arm that was tuned as long on the bots. Our tuning leaves out the critic of
# [chapter 4](04_flow.ipynb), and so blurs the pictures. A blur raises PSNR, and against the base
# model that could hide the loss.
#
# The recorded run shows no forgetting: on the bots' play we cannot tell the three tuned arms apart.
# The verdict "disagrees" rests on one narrow result. On cycles and reverses, tuning on the walker
# raises PSNR a little, where in the paper it lowers it. The blur may explain that gain.
#
# PSNR also depends on the test set: a slow car is easier to predict. Compare each column with its
# own frozen frame, and not with the next column. On cycles and reverses the frozen frame beats
# every model, because the car comes back to the view that was frozen. That is the peak in the last
# plot. Our last score in the table compares drawn frames that must be alike, and a model that
# stands still is perfect at it.
#
# Our shift is milder than the paper's. The base model was trained with some random keys, and the
# walker drives in the same three arenas.
#
# ## Exercises
#
# **1. What is lost.** Return the share of the key presses in `keys` `[T, 9]` that are gone after a
# trip through the walker's format.

# %%
pressed = np.zeros((4, 9), bool)
pressed[:, 0], pressed[:2, 7], pressed[:2, 1] = True, True, True
losing = Exercise(
    pressed,
    expect=0.25,
    hint="use `to_actions`, then `to_keys`.",
    mistakes={
        "divide by the number of presses, and not by the size of the array.": 2 / 36,
        "that is the share that is kept.": 0.75,
    },
)


@losing.check
def my_loss(keys):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@losing.solution
def solved_loss(keys):
    return (keys & ~to_keys(to_actions(keys))).sum() / keys.sum()


# %% [markdown]
# **2. The period.** Return the number of frames after which the `video` of a cycle best repeats, of
# those from 20 to 60.

# %%
loop = np.tile(np.random.default_rng(0).random((37, 8)), (4, 1))
timing = Exercise(
    loop,
    expect=37,
    hint="compare the video with a shifted copy of itself.",
    mistakes={
        "that is a place in the list of shifts, which begins at 20.": 17,
        "that is the error at the best shift. Return the shift itself.": 0,
    },
)


@timing.check
def my_period(video):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@timing.solution
def solved_period(video):
    return min(range(20, 61), key=lambda n: np.square(video[n:] - video[:-n]).mean())


# %% [markdown]
# **3. Which frames must be alike?** A reverse has no fixed period, so its repeats are found from
# the car's true poses. You are given its `places` `[T, 2]` and its `headings` `[T]` in degrees. A
# frame repeats an earlier one if their places are within 1 of each other and their headings within
# 10°. It must also come at least `apart` frames later, or a short pause would count. For each
# frame, return the number of the first frame that it repeats, or -1 if there is none.

# %%
track = np.array([[0, 0], [0, 0], [5, 0], [9, 0], [5, 0], [0, 0.5], [5, 0.5]])
headings = np.array([358, 358, 0, 90, 180, 2, 3])
repeating = Exercise(
    track, headings, 2,
    expect=[-1, -1, -1, -1, -1, 0, 2],
    hint="compare every frame with every other, in a `[T, T]` array for each condition.",
    mistakes={
        "a car that comes back facing another way sees another picture.": [-1, -1, -1, -1, 2, 0, 2],
        "headings of 358° and 2° are only 4° apart.": [-1, -1, -1, -1, -1, -1, 2],
        "a partner must be at least `apart` frames earlier.": [-1, 0, -1, -1, -1, 0, 2],
    },
)


@repeating.check
def my_partners(places, headings, apart):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@repeating.solution
def solved_partners(places, headings, apart):
    distance = np.linalg.norm(places[:, None] - places, axis=-1)
    turn = (headings[:, None] - headings + 180) % 360 - 180
    frames = np.arange(len(places))
    alike = (distance <= 1) & (abs(turn) <= 10) & (frames[:, None] - frames >= apart)
    return np.where(alike.any(1), alike.argmax(1), -1)
