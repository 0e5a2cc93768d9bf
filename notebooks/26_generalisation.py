# %% [markdown]
# # 26. Generalisation and forgetting
#
# Has the model learned the game, or only how our bots play it? And if we teach it another way to
# play, does it forget the first? After this chapter you can measure both, as Savva's *Do
# Pre-Trained and Fine-Tuned World Models Generalize?* does in Minecraft.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes most of an hour at "cpu" scale
seed = 0

# %%
import numpy as np

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.comparisons import Point
from miralib.book.exercise import Exercise
from miralib.book.media import remote
from miralib.book.plots import grids
from miralib.book.text import source, table
from miralib.experiments import report
from miralib.experiments.paper.others.generalisation import SETS
from miralib.experiments.paper.others.table_generalisation import KINDS
from miralib.generalisation import to_actions, to_keys
from miralib.generalisation.table import TableWalk
from miralib.play.game import Game
from miralib.table import KEYS
from miralib.table.instruments import PLACED
from miralib.table.moments import moment_of
from miralib.table.scores import HORIZONS

chapter = begin(
    "26_generalisation", scale, device, minutes={} if rerun else {"smoke": 0.3, "cpu": 0.4}
)
model = miralib.load(device=chapter.device, game="table")
study = Ablation(chapter, "generalisation", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# `base` is the table's shipped model, which has learnt from bots alone. Each of the others is that
# model after more training, and is named for whose play it was then shown. `real` is the simulator.

# %%
study.rollouts("Three kinds of play, for 4 s each: the bots, a walker, and repeats.", columns=3)

# %% [markdown]
# ## Three kinds of play
#
# The **bots** chase the puck, and may press any of the six keys. The **walker** wanders at random,
# and never sprints or blows. In the **repeats** a disc goes round and round a square, which is a
# cycle, or to and fro, which is a reverse.

# %%
count = chapter.pick(smoke=2, cpu=32, gpu=32)
moments = {
    name: [moment_of(seed + n, kind=kind) for n in range(count)] for name, kind in KINDS.items()
}
grids(
    {name: some[0].pressed[0].T for name, some in moments.items()},
    "frame",
    "",
    "One player's keys. Yellow is down.",
    KEYS,
)
source(TableWalk)

# %% [markdown]
# Other keys make other physics, so the three are not equally hard. We measure that by hand. A body
# is **placed** if it is within a disc's radius of the truth, as in [chapter 16](16_pixels.ipynb). A
# model that knew nothing, and left every body where it was, would get these shares.

# %%
rows = []
for name, some in moments.items():
    moved = np.stack([x.truth - x.match.places() for x in some])  # [moments, frames, 5 bodies, 2]
    stayed = np.linalg.norm(moved, axis=-1) < PLACED
    rows.append([SETS[name], f"{stayed[..., 0].mean():.0%}", f"{stayed[..., 1:].mean():.0%}"])
table(["Over 4 s of", "Puck placed by standing still", "Players placed by standing still"], rows)

# %% [markdown]
# So a score means little beside the next kind's. Read it between its own floor, the `frozen` frame,
# and its own ceiling, the `nudged` simulator, which starts half a pixel out.
#
# Now be the walker. Each button holds its keys for half a second. The model's four views are on the
# left and the simulator's on the right, and you are the blue disc in the first of each. Try what no
# bot would, such as pushing on into a corner.

# %%
game = Game(model, seed, compare=True)


def walk(held):
    keys = np.tile(np.isin(KEYS, held), (2, 1))  # [a latent's 2 frames, 6]
    return lambda _: np.stack([f.picture for _ in range(5) for f in game.step({0: keys})])


ways = {"Up": ["W"], "Left": ["A"], "Down": ["S"], "Right": ["D"], "Stand": []}
remote("walker", game.latest.picture, {way: walk(held) for way, held in ways.items()})

# %% [markdown]
# ## The experiment
#
# The shipped transformer is fine-tuned on the walker alone, on both the walker and the bots, or on
# the bots alone, with three seeds each. Every model then draws 4 s of every kind of play, from the
# true keys. `base` is not tuned. It stands for the paper's pretrained Oasis, and `walker` for its
# fine-tuned WorldMem.
#
# **Forgetting** is what a model loses on the bots' play by being tuned on something else. Tuning
# may cost something by itself, so we measure it against `bots`, which was tuned for as long.

# %%
study.figure(list(SETS), "Each panel is a kind of play, and each row a model.")
study.tables(list(SETS))

# %%
for kind, about in SETS.items():

    def points(result, kind=kind):
        arms = [*result.contenders, "nudged", "frozen"]
        return [Point(arm, t, arm, f"{kind}_{t:g}s") for arm in arms for t in HORIZONS]

    study.lines(points, kind, "seconds", f"On {about}.", log=True, y="Players and puck placed")


# %%
def reading(result):
    forgets, on_walker, _, helps, *_ = result.findings
    late = result.means("bots_4s")
    return (
        f"On the bots' play, `walker` trails `bots` by {report.points(forgets.found)}, where "
        f"forgetting needs {100 * forgets.above:g}. So the main claim **{result.judge(forgets)}** "
        "with the paper. There was also little to learn. With each ceiling taken off, `base` does "
        f"{report.points(on_walker.found)} worse on the walker than on the bots, and tuning on "
        f"the walker gains {report.points(helps.found)} there.\n\n"
        f"Now look at the right end of the first plot. At 4 s `base` places {late['base']:.0%} and "
        f"`walker` {late['walker']:.0%}, which looks like forgetting. But `bots` never met the "
        f"walker, and places {late['bots']:.0%}. Without that arm, we would blame the new play for "
        "what the tuning did."
    )


study.explain(reading)

# %% [markdown]
# ## What this means, and what it does not show
#
# This model has learned the table, and not only how the bots play it. A walker bounces off the same
# rail and hits the same puck, so its play teaches nothing that contradicts the bots'.
#
# Our shift is far milder than the paper's. The bots have whims and press some random keys, so a
# walker is not very new to our model, and the whole table is in every frame. Minecraft has far more
# to see than one kind of play ever visits. So the result does not show that a large model can be
# tuned without loss. The tuning is also short, and a longer one might forget more.
#
# Every model does best on cycles and reverses, but so do the frozen frame and the nudged simulator.
# That is an easier test, and no better model. The paper compares PSNR, which depends on the test
# set in the same way, and which a blur can raise.

# %% [markdown]
# ## A coarser format
#
# The paper's two models also read different formats, which ours do not. The arena shows what such a
# change costs. Its walker has only a throttle and a steering, each $-1$, $0$ or $1$, for a whole
# latent. From those actions to the nine keys, a converter loses nothing. The other way it loses a
# great deal: opposite keys cancel, a latent's two rows become one, and five keys are dropped.
# `miralib experiment generalisation --game arena` measures that in its arm `base, coarse`.

# %%
source(to_keys, to_actions)

# %% [markdown]
# ## Exercises
#
# **1. What is lost.** Return the share of the arena's key presses in `keys` `[T, 9]` that are gone
# after a trip through its walker's format.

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
# **3. Which frames must be alike?** A car's reverse has no fixed period, so its repeats are found
# from its true poses. You are given its `places` `[T, 2]` and its `headings` `[T]` in degrees. A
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
