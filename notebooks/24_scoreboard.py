# %% [markdown]
# # 24. The scoreboard
#
# Which of the paper's findings hold on a laptop? This chapter has every claim that the book has
# tested, with the paper's effect, ours and the verdict. After it you can judge how far a small
# rerun can be trusted.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # run the experiments of the figure again, which takes hours at "cpu" scale
seed = 0

# %%
import numpy as np
from scipy import stats

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.forest import forest
from miralib.book.recorded import nearest_scale
from miralib.book.results import WITHHELD
from miralib.book.text import say, source
from miralib.experiments import recorded, run, scoreboard, why_stale
from miralib.experiments.evidence import Estimate
from miralib.experiments.paper import COUNTED, EXPERIMENTS, define

chapter = begin("24_scoreboard", scale, device, minutes={} if rerun else {"smoke": 0.5, "cpu": 0.5})
models = {game: miralib.load(device=chapter.device, game=game) for game in EXPERIMENTS}
experiments = {(n, game): define(n, "cpu", game) for game in EXPERIMENTS for n in EXPERIMENTS[game]}
book = {(name, game): x for name, game in experiments if (x := recorded(name, "cpu", game))}
shown = [*COUNTED, ("failures", "table")]
boards = {"Recorded": {key: book[key] for key in shown}}
if rerun:
    own = {
        (name, game): run(define(name, nearest_scale(chapter, game), game), models[game], seed)
        for name, game in shown
    }
    if scale == "smoke":
        say(WITHHELD)
    else:
        boards["Yours"] = own

# %% [markdown]
# ## Every claim in one figure
#
# A claim says that an **effect**, such as one arm's lead over another, is beyond a **threshold**,
# such as the least lead that counts as a win. The figure draws each effect less its threshold, so
# **right of zero agrees**, whichever way the claim points. A cross marks where the point would be
# if the arms did not differ at all. So a bar between the cross and zero is a real lead that is too
# small to count.
#
# Most scores are shares, and the axis has their points. Any other is drawn as a percentage of the
# scores that its claim compares. Each effect and its threshold stand on the right in their own
# units.

# %%
for whose, results in boards.items():
    effects = {}
    for key, result in results.items():
        title = result.name if key in COUNTED else f"{result.name} (not counted)"
        effects[title] = scoreboard.effects(experiments[key], result)
    forest(effects, f"{whose}. A claim agrees if its whole bar is right of zero.")
    say(f"**{scoreboard.tally({key: result.verdict for key, result in results.items()})}**")

# %% [markdown]
# A diamond is the paper's effect, where its text has the numbers. It lies where ours would if our
# scores differed by the same ratio. Its measures are not ours, so compare only its side of the
# cross and its rough size.
#
# The tally counts one main claim for each of the paper's experiments, which is a filled point.
# `failures` is shown and not counted, because to fail where the paper fails is no success.
#
# ## The claims in full
#
# Here is what each row of the figure tests. Its **room to spare** is the effect less the threshold,
# and a name links to its chapter. The verdict depends only on where the 95% interval lies:

# %%
source(Estimate.judge)
for whose, results in boards.items():
    for (name, game), result in results.items():
        table = scoreboard.claims(experiments[name, game], result)
        say(f"**{scoreboard.link(name)}**: {whose.lower()}, on the {game}\n\n{table}")

# %% [markdown]
# ## What counts, and what it costs
#
# A comparison tests the paper only if its models work. The book's **gate** asks the baseline to
# beat a frozen frame clearly, and to keep its bodies. The table's baseline passes, so claims on
# generation are judged there. Claims on reconstruction need rich pictures and no world model, so
# they are judged on the arena's codecs alone.
#
# `miralib experiment NAME --game GAME` runs an experiment again. Its cost is that of all its
# training and scoring. A result is marked **stale** if it was made by code or settings that differ
# from today's.

# %%
today = {game: {} for game in models}  # how today's code behaves, in tiny runs that results record
changed = {
    (name, game): why_stale(result, experiments[name, game], models[game], today[game])
    for (name, game), result in book.items()
}


def overview(keys):
    say(scoreboard.overview([experiments[key] for key in keys], book, changed))


overview(COUNTED)

# %% [markdown]
# ## Results that are not counted
#
# These are the paper's faults, the book's own experiments and those of the four other papers.
# The table's `reward` disagrees because our stand-in for its network is weak, as its chapter shows.

# %%
overview(key for key in book if key not in COUNTED)

# %% [markdown]
# ## What this means, and what it does not show
#
# **Agrees** says that an effect survives a thousandfold cut in size, another game and other judges.
# You can study it on a laptop. **Disagrees** does not make the paper wrong. It says that the effect
# depends on something that we changed, and each chapter names the suspects. Where we **can't
# tell**, the interval still rules out every effect beyond its ends.
#
# A verdict is on one sum and one threshold, so read the chapter too. In the figure, the main claim
# on attention agrees, and the two rows under it show that it does so for a reason of the table's.
#
# The intervals are for one claim each. Among many, a few will miss by chance. The preference
# study is not on the board, because it needs people: see chapter 14.

# %% [markdown]
# ## Exercises
#
# **1. The price of three seeds.** Return the half-width of the 95% interval of the mean of
# `values`, one for each seed.

# %%
values = np.array([1.0, 2.0, 4.0])
low, high = stats.ttest_1samp(values, 0).confidence_interval()
pricing = Exercise(
    values,
    expect=(high - low) / 2,
    hint="use `stats.t.ppf(0.975, n - 1)`.",
    mistakes={
        "1.96 is for many seeds. With few, the spread itself is uncertain.": (
            lambda x: np.isclose(x, 1.7285, atol=1e-3)
        ),
        "use the sample standard deviation, with `ddof=1`.": 3.0983,
        "a mean varies less than one seed does.": 6.5724,
    },
)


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
missing = Exercise(
    14,
    expect=stats.binom.sf(0, 14, 0.05),
    hint="when does none miss?",
    mistakes={
        "that is the expected number of misses. Two can miss at once.": 0.7,
        "that is the chance that none misses.": stats.binom.pmf(0, 14, 0.05),
    },
)


@missing.check
def my_chance(claims):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@missing.solution
def solved_chance(claims):
    return 1 - 0.95**claims


# %% [markdown]
# **3. Judge the whole board.** **Holm's method** keeps the chance of any wrong verdict within 5%.
# While $m$ claims are open, give each an interval as in exercise 1, but one that misses with the
# chance $0.05 / m$. A claim whose whole interval is on one side of zero is settled. Repeat with
# those that are still open, until a round settles none. Given each claim's room to spare in each
# seed, `[claims, seeds]`, return 1 for a claim that agrees, -1 for one that disagrees, and 0 where
# we can't tell.

# %%
rooms = np.array([[5.7], [-3.15], [2.9], [2.1], [1.7]]) + [-2, -1, 0, 1, 2]
correcting = Exercise(
    rooms,
    expect=[1, -1, 1, 0, 0],
    hint="keep the verdicts in an array, in which a 0 marks a claim that is still open.",
    mistakes={
        "those are the verdicts of plain 95% intervals.": [1, -1, 1, 1, 0],
        "that is the first round. With fewer claims open, the intervals are narrower.": (
            [1, 0, 0, 0, 0]
        ),
        "an interval can miss at either end, so each end gets half of the chance.": (
            [1, -1, 1, 1, 1]
        ),
    },
)


@correcting.check
def my_verdicts(rooms):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@correcting.solution
def solved_verdicts(rooms):
    claims, seeds = rooms.shape
    means, verdicts = rooms.mean(1), np.zeros(claims)
    while still_open := (verdicts == 0).sum():
        margins = stats.t.ppf(1 - 0.025 / still_open, seeds - 1) * stats.sem(rooms, axis=1)
        settled = (verdicts == 0) & (abs(means) > margins)
        if not settled.any():
            break
        verdicts[settled] = np.sign(means[settled])
    return verdicts
