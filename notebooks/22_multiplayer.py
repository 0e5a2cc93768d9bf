# %% [markdown]
# # 22. From one player to four
#
# An update on four views costs four times as much as one on a single view. How should a fixed
# budget be split between them? After this chapter you can plan a warm start, and compare runs whose
# updates differ in cost.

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
from miralib.experiments import report
from miralib.experiments.paper.scaling import split
from miralib.world.transformer import warm_start

chapter = begin(
    "22_multiplayer", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4}
)
model = miralib.load(device=chapter.device, game="table")
budget = Ablation(chapter, "multiplayer-budget", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Five world models of the table go on from one moment with the same keys. Each is named for the
# share of its training that it spent on single views. `real` is the simulator.

# %%
shares = ["0%", "25%", "50%", "75%", "100%"]
budget.rollouts("All five have the same budget. Does `0%` collapse?", shares, columns=3)

# %% [markdown]
# ## The idea
#
# Most of what there is to learn shows in one view: the table, and how a disc answers its keys. So
# the paper first trains on single views, and then copies the weights into a model of four. That is
# a **warm start**. With a budget of $n$ views, of which the share $s$ is spent alone, the two
# stages see these numbers of clips:
#
# $$n_\text{single} = s\,n, \qquad n_\text{multi} = (1 - s)\,n / 4.$$
#
# A quarter of the clips can come in fewer updates, or in smaller batches. The paper takes fewer
# updates. We take smaller batches, so that all arms of one budget have as many updates.

# %%
chain(
    ["new\nweights", "one view,\ns·n clips", "warm\nstart", "four views,\n(1 − s)·n/4 clips"],
    "At s = 0 the first stage is left out, and at s = 1 the last.",
)
source(split, warm_start)


# %% [markdown]
# ## The experiment
#
# An arm is named for its share $s$, and a **double** arm has twice the budget. The `100%` arm never
# sees four views. It draws each alone, from that view's frames and all four players' keys.
# **Own keys** is that model without the other three players' keys.
#
# [Chapter 16](16_pixels.ipynb) explains the scores but one, which asks what four views are for. The
# views **agree** if all of them show a puck that is moving, and in the same place on the table.
# The true puck sometimes rests, so even `real` falls short of 1.

# %%
def place(arm):
    share, _, kind = arm.partition("%")
    return kind.removeprefix(", ") or "one budget", int(share)


x = "share of the budget on single views (%)"
caption = "In the paper's Figure 14, four views from scratch collapse."
budget.curves("bodies_placed", place, x, caption)
budget.curves("views_agree_moving_4s", place, x, "Good views may show different matches.")
budget.tables(["bodies_placed", "views_agree_moving_4s", "wrong_keys_cost"])


# %% [markdown]
# ## What this means, and what it does not show

# %%
def reading(result):
    main, catches_up, together = result.findings
    placed, agree = result.means("bodies_placed"), result.means("views_agree_moving_4s")
    return (
        f"In the first row of the claims, the lead of a warm start over scratch is "
        f"{report.points(main.found)}, where a win needs {100 * main.above:g}. So the main claim "
        f"**{result.judge(main)}** with the paper. With twice the budget, the lead of scratch is "
        f"{report.points(catches_up.found)}. It meets the second claim, but it was never behind."
        f"\n\nThe arms part in the second figure. Views agree in {agree['0%']:.0%} of the matches "
        f"for `0%`, and in {agree['100%']:.0%} for `100%`, which places as many bodies. In the "
        f"third claim `25%` leads `100%` by {report.points(together.found)}. Without the others' "
        f"keys, one view places {placed['100%, own keys']:.0%} of the bodies, against "
        f"{placed['100%']:.0%} with them."
    )


budget.explain(reading)

# %% [markdown]
# So in the first figure the split hardly matters, and twice the budget adds a few points. But that
# score looks at one view at a time, and cannot tell whether four views show the same match. In the
# second figure half the budget on four views is enough for that, and a quarter is not. Views that
# are drawn apart get the same keys, but nothing brings their pucks together again once they part.
#
# This does not show that the paper could have done without its warm start. We have two reasons to
# find four views easier than it does, and have tested neither here. Our arms keep their number of
# updates, where its model from scratch gets a fraction of them. And each of our views reads its own
# player's keys first, as [chapter 6](06_players.ipynb) explains, so it need not learn whose keys
# are whose. The paper's collapse is also gone at twice its budget, and for so simple a game our
# budget may already be past that point.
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
