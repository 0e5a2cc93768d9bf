# %% [markdown]
# # 22. From one player to four
#
# An update on four views costs four times as much as one on a single view. How should a fixed
# budget be split between them? After this chapter you can plan a warm start, and compare runs whose
# updates differ in cost.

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
from miralib.experiments.paper.scaling import split
from miralib.world.transformer import warm_start

chapter = begin(
    "22_multiplayer", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4}
)
model = miralib.load(device=chapter.device)
budget = Ablation(chapter, "multiplayer-budget", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Five world models go on from one moment with the same keys. Each is named for the share of its
# training that it spent on single views. `real` is the simulator.

# %%
budget.rollouts("All five have the same budget.", ["0%", "25%", "50%", "75%", "100%"], columns=3)
warn_of_gate("multiplayer-budget")

# %% [markdown]
# ## The idea
#
# Most of what there is to learn shows in one view: the arena, and how a car answers its keys. So
# the paper first trains on single views, and then copies the weights into a model of four. That is
# a **warm start**. With a budget of $n$ single-view updates, of which the share $s$ is spent alone,
#
# $$n_\text{single} = s\,n, \qquad n_\text{multi} = (1 - s)\,n / 4.$$

# %%
chain(
    ["new\nweights", "one view,\ns·n updates", "warm\nstart", "four views,\n(1 − s)·n/4 updates"],
    "At s = 0 the first stage is left out, and at s = 1 the last.",
)
source(split, warm_start)


# %% [markdown]
# ## The experiment
#
# An arm is named for its share $s$. The 100% arm never sees four views, and is only a reference:
# its views know nothing of each other. **All keys** is that model with the other three players'
# keys as well. A **double** arm has twice the budget. [Chapter 17](17_extractor.ipynb) explains the
# scores.

# %%
def place(arm):
    share, _, kind = arm.partition("%")
    return kind.removeprefix(", ") or "one budget", int(share)


x = "share of the budget on single views (%)"
caption = "In the paper's Figures 14 and 22, training on four views from scratch can collapse."
budget.curves("frames", place, x, caption)
budget.curves("arr", place, x, "Four views must also learn whose keys are whose.")
budget.tables(["frames", "clips", "arr"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the recorded run the first curve is flat. Four views from scratch do not collapse, unlike the
# paper's, and a warm start shows no lead. Every arm fades to the same blur, and twice the budget
# does not change that. So scratch "catches up" only in that it was never seen to be behind.
#
# What does differ is ARR. Every model of four views is close to `frozen`, which obeys nothing, even
# after 75% of the budget on single views. A warm start gives each view the mean of four players'
# keys, and a few hundred updates do not teach it which are its own. Reading four streams is not the
# trouble: **all keys** obeys about as well as 100%, since its own keys always come first. The
# shipped model avoids the puzzle with `own_keys`, which [chapter 6](06_players.ipynb) explains.
#
# These scores look at one view at a time. None of them can reward what four views are for, which is
# to show the same match. Chapters 6 and 13 measure that.
#
# At equal arithmetic, a model of four views gets a quarter of the updates. Where a warm start does
# lead, that may be why: early on, many small updates teach more than a few large ones.
#
# ## Train it yourself

# %%
panel(budget.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. The cost of reaching a score.** Runs whose updates differ in cost must be compared by what
# they spend. A run makes its first `single` updates on one view, and the rest on four. Its `errors`
# were measured after each of the numbers of `updates`, and they do not always fall. Join the
# measurements by straight lines. Return what the run has spent, in single-view updates, when its
# error first comes down to `target`.

# %%
costing = Exercise(
    [0, 400, 500, 600, 700, 800], [90, 55, 44, 36, 42, 30], 400, 40,
    expect=1000,
    hint="turn each number of updates into a cost first.",
    mistakes={
        "that is a number of updates, and those on four views cost more.": 550,
        "the updates before the warm start cost only one each.": 2200,
        "the error crosses the target between two measurements.": 1200,
    },
)


@costing.check
def my_cost(updates, errors, single, target):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@costing.solution
def solved_cost(updates, errors, single, target):
    costs = [min(n, single) + 4 * max(n - single, 0) for n in updates]
    after = next(n for n, error in enumerate(errors) if error <= target)
    if after == 0:
        return costs[0]
    before = after - 1
    part = (errors[before] - target) / (errors[before] - errors[after])
    return costs[before] + part * (costs[after] - costs[before])


# %% [markdown]
# **2. Copy the keys' layer.** `weight` `[D, K]` reads one player's vector. Return the `[D, 4K]`
# layer that reads four side by side, and gives the same output when all four are equal.

# %%
weight, vector = np.arange(6.0).reshape(2, 3), np.array([1.0, -2.0, 0.5])
four_equal = np.concatenate([vector] * 4)
copying = Exercise(
    weight,
    expect=lambda w: np.shape(w) == (2, 12) and np.allclose(w @ four_equal, weight @ vector),
    hint="`warm_start` does it.",
    mistakes={
        "four copies give four times the output.": (
            lambda w: np.allclose(w @ four_equal, 4 * weight @ vector)
        ),
        "that repeats each column, but the input has one whole vector after another.": (
            lambda w: np.shape(w) == (2, 12) and np.allclose(w[:, 0], w[:, 1])
        ),
    },
)


@copying.check
def my_layer(weight):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@copying.solution
def solved_layer(weight):
    return np.tile(weight, 4) / 4
