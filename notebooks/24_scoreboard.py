# %% [markdown]
# # 24. The scoreboard
#
# Which of the paper's findings hold on a laptop? This chapter has every claim, with the paper's
# effect, ours, the verdict and the cost. After it you can judge how far a small rerun can be
# trusted.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # run every experiment here, which takes days at "cpu" scale
seed = 0

# %%
import numpy as np
from scipy import stats

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.results import WITHHELD, ranges
from miralib.book.text import say, source
from miralib.experiments import recorded, run, scoreboard, why_stale
from miralib.experiments.evidence import Estimate
from miralib.experiments.paper import NAMES, define

chapter = begin("24_scoreboard", scale, device, minutes={} if rerun else {"smoke": 0.2, "cpu": 0.2})
book = {name: found for name in NAMES if (found := recorded(name, scale) or recorded(name))}
boards = {"Recorded": book}
model = miralib.load(device=chapter.device)
if rerun:
    own = {name: run(define(name, scale), model, seed) for name in NAMES}
    if scale == "smoke":
        say(WITHHELD)
    else:
        boards["Yours"] = own

# %% [markdown]
# ## How a verdict is reached
#
# A claim is a sum of scores that should lie on one side of a bound. Its verdict depends only on
# where the sum's 95% interval lies. An experiment agrees if all its claims do, and disagrees if one
# does.

# %%
examples = Estimate(2, 1, 48), Estimate(1, 2, 48), Estimate(-2, 1, 48)
rows = {e.judge(above=0): (e.mean, e.mean - e.margin, e.mean + e.margin) for e in examples}
ranges({"a sum that is claimed to be above 0": rows}, "Three made-up sums, and their verdicts.")
source(Estimate.judge)


# %% [markdown]
# ## The experiments
#
# A cost is that of all an experiment's training and scoring. Experiments share arms, so running
# them all costs less than the sum. A **stale** result was made by code that behaves otherwise
# today, so a rerun would give other numbers, and perhaps another verdict.

# %%
def defined(name, results):
    return define(name, results[name].scale if name in results else "cpu")


today = {}  # how today's code behaves, in the tiny runs that each result keeps a record of
for whose, results in boards.items():
    changed = {n: why_stale(x, defined(n, results), model, today) for n, x in results.items()}
    stale = sum(map(bool, changed.values()))
    say(f"**{whose}.** {scoreboard.tally(results.get(name) for name in NAMES)} Stale: {stale}.")
    say(scoreboard.overview((defined(name, results) for name in NAMES), results, changed))

# %% [markdown]
# ## The claims
#
# The paper's values are in its own measures, so compare their order and their ratio with ours.
# Where the verdict is "can't tell", the interval of our sum still rules out every effect beyond its
# ends.

# %%
for name in NAMES:
    for whose, results in boards.items():
        title = f"`{name}`" + (f", {whose.lower()}" if len(boards) > 1 else "")
        say(f"**{title}**\n\n{scoreboard.claims(defined(name, results), results.get(name))}")

# %% [markdown]
# ## What this means, and what it does not show
#
# **Agrees** says that an effect survives a thousandfold cut in size, another game and other judges.
# You can study it on a laptop. **Disagrees** does not make the paper wrong. It says that the effect
# depends on something that we changed, and each chapter names the suspects.
#
# A verdict is on a claim's direction or margin, and not on its size. So read the chapter too. All
# the claims on context noise hold, though no codec of ours collapses as one of the paper's does.
#
# The intervals are for one claim each. Among this many, a few will miss by chance. The preference
# study is not on the board, because it needs people: see chapter 14.

# %% [markdown]
# ## Exercises
#
# **1. The price of three seeds.** Return the half-width of the 95% interval of the mean of
# `values`, one for each seed.

# %%
values = np.array([1.0, 2.0, 4.0])
low, high = stats.ttest_1samp(values, 0).confidence_interval()
pricing = Exercise(values, expect=(high - low) / 2, hint="use `stats.t.ppf(0.975, n - 1)`.")


@pricing.check
def my_margin(values):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@pricing.solution
def solved_margin(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


# %% [markdown]
# **2. Wrong by chance.** Each of `claims` independent intervals misses one time in twenty. Return
# the chance that one or more miss.

# %%
missing = Exercise(14, expect=stats.binom.sf(0, 14, 0.05), hint="when does none miss?")


@missing.check
def my_chance(claims):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@missing.solution
def solved_chance(claims):
    return 1 - 0.95**claims
