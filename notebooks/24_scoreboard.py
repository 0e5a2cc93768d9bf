# %% [markdown]
# # 24. The scoreboard
#
# Which of the paper's findings hold on a laptop? This chapter has every claim, with the paper's
# effect, ours, the verdict and the cost. After it you can judge how far a small rerun can be
# trusted.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # run all the arena's experiments, which takes days at "cpu" scale
seed = 0

# %%
import numpy as np
from scipy import stats

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.forest import forest
from miralib.book.results import WITHHELD, ranges
from miralib.book.text import say, source
from miralib.experiments import recorded, run, scoreboard, why_stale
from miralib.experiments.evidence import Estimate
from miralib.experiments.paper import EXPERIMENTS, NAMES, define

chapter = begin("24_scoreboard", scale, device, minutes={} if rerun else {"smoke": 0.2, "cpu": 0.2})
models = {game: miralib.load(device=chapter.device, game=game) for game in EXPERIMENTS}
boards = {}  # by whose they are and by game: each experiment's result
for game, names in EXPERIMENTS.items():
    found = {name: recorded(name, scale, game) or recorded(name, "cpu", game) for name in names}
    boards["Recorded", game] = {name: result for name, result in found.items() if result}
if rerun:
    own = {name: run(define(name, scale), models["arena"], seed) for name in NAMES}
    if scale == "smoke":
        say(WITHHELD)
    else:
        boards["Yours", "arena"] = own

# %% [markdown]
# ## How a verdict is reached
#
# A claim says that a sum of scores lies above a bound, or below one. Its **room to spare** is by
# how much the sum clears that bound, so it is positive when the claim holds, whichever way the
# claim points. The verdict depends only on where its 95% interval lies. An experiment agrees if all
# its claims do, and disagrees if one does. The tally counts each experiment once.

# %%
examples = Estimate(2, 1, 48), Estimate(1, 2, 48), Estimate(-2, 1, 48)
rows = {e.judge(above=0): (e.mean, e.mean - e.margin, e.mean + e.margin) for e in examples}
ranges({"room to spare": rows}, "Three made-up claims, and their verdicts.")
source(Estimate.judge)


# %% [markdown]
# ## Every claim
#
# Scores have different units, so the figure gives each claim's room as a share of the scores that
# it compares. A diamond is the same share from the paper's own numbers, where its text has them.
# They are in other measures, so compare the side and the rough size.

# %%
def defined(name, game, results):
    return define(name, results[name].scale if name in results else "cpu", game)


for (whose, game), results in boards.items():
    effects = {n: scoreboard.effects(defined(n, game, results), x) for n, x in results.items()}
    if effects:
        forest(effects, f"{whose}, on the {game}. A claim holds if its whole bar is right of 0.")

# %% [markdown]
# ## The experiments
#
# A cost is that of all an experiment's training and scoring. Experiments share arms, so running
# them all costs less than the sum. A **stale** result was made by code that behaves otherwise
# today, so a rerun would give other numbers, and perhaps another verdict. One that is **not run**
# has arms and claims, and no result: `miralib experiment NAME --game table` runs one on the table.

# %%
for (whose, game), results in boards.items():
    experiments = {name: defined(name, game, results) for name in EXPERIMENTS[game]}
    today = {}  # how today's code behaves, in the tiny runs that each result keeps a record of
    changed = {n: why_stale(x, experiments[n], models[game], today) for n, x in results.items()}
    tally = scoreboard.tally(results.get(n) for n, each in experiments.items() if each.paper)
    say(f"**{whose}, on the {game}.** {tally} Stale: {sum(map(bool, changed.values()))}.")
    say(scoreboard.overview(experiments.values(), results, changed))

# %% [markdown]
# ## The claims in full
#
# Here is what each row of the figure tests, with all its weights. A name links to its chapter.
# Where the verdict is "can't tell", the interval still rules out every effect beyond its ends.

# %%
for (whose, game), results in boards.items():
    for name, result in results.items():
        table = scoreboard.claims(defined(name, game, results), result)
        say(f"**{scoreboard.link(name)}**: {whose.lower()}, on the {game}\n\n{table}")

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
