# %% [markdown]
# # 14. A preference study
#
# Every metric so far stands in for a person who watches the video. Would people agree with them?
# After this chapter you can run a blind study with a class, turn its votes into ratings with honest
# intervals, and say how many votes you need.
#
# **Nobody has voted for this book, and it claims no human result.** The votes below are either
# your own or simulated, and each figure says which.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model
protocol = "quality"  # "quality", "adherence" or "plausibility"

# %%
from dataclasses import replace

import numpy as np
from scipy import stats

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.media import video
from miralib.book.plots import chain
from miralib.book.results import ranges, trends
from miralib.book.text import say, source, table
from miralib.experiments.hashing import digest, model_hash
from miralib.study import PROTOCOLS, Ballot, Study, create, elo, film, simulate, win_rates
from miralib.study.ballot import side_by_side

chapter = begin("14_preference", scale, device, minutes={"smoke": 0.3, "cpu": 1.5})
model = miralib.load(weights, chapter.device)

# %% [markdown]
# ## Ask for a choice, not a mark
#
# People are poor at giving one video a mark out of ten, and good at choosing between two. So a
# **rater** sees two videos of one **scene**, each made by one of the **arms** that we compare, and
# picks a side. A **protocol** says what stands beside them, and what is asked.
#
# The MIRA paper has two. For *quality*, both arms get the true keys, and the reference is what
# really happened. For *adherence*, they get the first frames of one match and the keys of another,
# so that the picture cannot give away what to do next. The reference is the match that the keys
# came from. The third protocol has the criteria of the WMReward paper, with keys as the prompt.

# %%
chain(
    ["film each arm\nin each scene", "shuffle, and\ndraw sides", "people vote", "ratings"],
    "A rater learns nothing of the arms until the last step.",
)
table(
    ["Protocol", "Reference", "Criterion", "Question"],
    [(name, p.reference, *item) for name, p in PROTOCOLS.items() for item in p.criteria.items()],
)

# %% [markdown]
# ## Vote
#
# Our three arms are one model, sampled in three ways: as it is, in one step, and with more noise on
# the previous latent that it reads. They share their first frames, their keys and their noise. The
# study is a folder, which is filmed once and then only opened.

# %%
arms = {
    "as it is": model,
    "one step": replace(model, sampling=replace(model.sampling, steps=1)),
    "noisy memory": replace(model, sampling=replace(model.sampling, previous_noise=1.0)),
}
folder = chapter.folder / digest(
    protocol, {n: (model_hash(m), m.sampling) for n, m in arms.items()}
)
if not (folder / "study.json").exists():
    scenes, seconds = chapter.pick(smoke=1, cpu=6, gpu=24), 0.4 if scale == "smoke" else 4
    create(folder, protocol, film(arms, protocol, scenes, seconds), model.fps)
study = Study(folder)
video(
    side_by_side(study, study.order("an example")[0]),
    "One comparison as a rater sees it: the reference, then video A and video B.",
)

# %% [markdown]
# Type a name and begin. Each vote is on the disk before the next pair appears, so you can stop at
# any time and come back under the same name. The page is sent one video and a number. It does not
# know which arm is on which side, and a coin has chosen that.

# %%
Ballot(study)

# %% [markdown]
# Run the next cell when you have finished, and not before: it names the arms.

# %%
votes = study.votes()
if votes:
    ranges(
        {f"Elo, {criterion}": elo(votes, criterion) for criterion in study.protocol.criteria},
        f"Your study: {len(votes)} votes by {len({vote.rater for vote in votes})} of you.",
    )
else:
    say("*Nobody has voted in this study yet.*")


# %% [markdown]
# For a class, [the manual](../docs/study.md) shows how to share the folder and gather the votes.
#
# ## From votes to ratings
#
# A **win rate** is the share of the votes on one pair that an arm wins, leaving out those with no
# preference. An **Elo rating** $r$ puts all arms on one line, by assuming that every 400 points of
# lead multiply the odds of a win by ten. For an arm's **score**, count a win as 1 and no preference
# as $\frac12$. If arm $a$ is expected to score $s_{ab}$ against arm $b$, its odds are
# $s_{ab} / (1 - s_{ab}) = 10^{(r_a - r_b)/400}$, and so
#
# $$s_{ab} = \frac{1}{1 + 10^{-(r_a - r_b)/400}}.$$
#
# A lead of 100 points is thus 64%. To fit the ratings, we make the votes as likely as we can. A
# vote in which $a$ scores $y$ has the log likelihood $y \ln s + (1 - y) \ln(1 - s)$. With
# $c = 400 / \ln 10$, the slope of $s$ in $r_a$ is $s\,(1 - s) / c$, so that of the log likelihood
# is $(y - s) / c$. An arm's rating should rise for as long as it scores more than is expected.
#
# If an arm wins its only three votes, that never ends. **Bayesian** Elo starts from a **prior**:
# the belief that ratings are normal around 0, with a deviation $\sigma$ of 400 points. Its
# logarithm adds $-r_a^2 / 2\sigma^2$, so the whole slope is
#
# $$\frac1c \sum_{\text{votes on } a} (y - s) - \frac{r_a}{\sigma^2}.$$
#
# We climb that slope in small steps, on a few made-up votes.

# %%
def fit_ratings(votes, names):
    c, sigma, score = 400 / np.log(10), 400, {"left": 1, "neutral": 0.5, "right": 0}
    y = np.array([score[vote.choices["overall"]] for vote in votes])
    # A row for each vote, with 1 for the arm on the left and -1 for the arm on the right.
    sides = np.array([[(v.left == name) - (v.right == name) for name in names] for v in votes])
    r = np.zeros(len(names))
    for _ in range(500):
        s = 1 / (1 + 10 ** (-(sides @ r) / 400))
        slope = sides.T @ (y - s) / c - r / sigma**2
        r += c**2 / len(votes) * slope
    return r - r.mean()


few = simulate({"a": 100, "b": 0, "c": -100}, raters=3, scenes=4)
library = elo(few, "overall")
assert np.allclose(fit_ratings(few, "abc"), [library[name].value for name in "abc"], atol=0.01)

# %% [markdown]
# The library reaches the same peak in fewer steps. It also measures how sharp the peak is, which
# gives each rating its interval.

# %%
source(elo)

# %% [markdown]
# ## Experiment: do the ratings find the truth?
#
# With people we could never know. With **simulated** raters we choose the strengths ourselves, and
# see whether they come back. These votes exist only in memory, and the library refuses to store
# them or to count them together with real ones.

# %%
truth = {"strong": 120, "middling": 0, "a little weaker": -30, "weak": -90}
simulated = simulate(truth, raters=12, scenes=24)
ratings = elo(simulated, "overall")
ranges(
    {"Elo, from SIMULATED votes": ratings},
    f"{len(simulated):,} simulated votes. A cross is the strength that we put in.",
    marks=truth,
)
table(
    ["Simulated: strong against", "Wins", "No preference", "Losses", "Win rate", "Score"],
    [
        (b, *found[:3], f"{found.rate:.0%}", f"{found.score:.0%}")
        for (a, b), found in win_rates(simulated, "overall").items()
        if a == "strong"
    ],
)

# %% [markdown]
# There is a trap here. An arm that happens to lose the ball in one scene loses *every* rater's vote
# on it. We call that luck. Write a vote as the arm's mean score, plus the scene's luck with the
# variance $\sigma_\text{luck}^2$, plus the rater's own noise with the variance
# $\sigma_\text{noise}^2$. With $R$ raters on each of $S$ scenes, the noise is drawn $SR$ times and
# the luck only $S$ times. So the mean of all votes has the variance
#
# $$\frac{\sigma_\text{luck}^2}{S} + \frac{\sigma_\text{noise}^2}{SR},$$
#
# and no number of raters shrinks the first term. Our intervals therefore widen by how much the
# votes of a scene, or of a rater, pull together.
#
# To test that, we simulate many studies of two *equal* arms, and count how often a 95% interval
# wrongly leaves out zero. The control hides from `elo` which votes share a scene.

# %%
trials, lucks = chapter.pick(smoke=2, cpu=400, gpu=1000), [0, 100, 200]
wrong = np.zeros((2, trials, len(lucks)))
for seed, column in np.ndindex(trials, len(lucks)):
    even = simulate({"a": 0, "b": 0}, raters=12, scenes=12, luck=lucks[column], seed=seed)
    apart = [replace(vote, scene=n, rater=str(n)) for n, vote in enumerate(even)]
    found = [elo(each, "overall")["a"] for each in (even, apart)]
    wrong[:, seed, column] = [not rating.low < 0 < rating.high for rating in found]
trends(
    chapter,
    lucks,
    {"our intervals": 100 * wrong[0], "every vote taken as independent": 100 * wrong[1]},
    "an arm's luck from scene to scene (Elo points)",
    "false findings (%)",
    f"{trials} SIMULATED studies at each point. An honest 95% interval stays near 5%.",
)

# %% [markdown]
# ## Do people agree with the metrics?
#
# The paper rates each model against the **context**: the scene's own true future, which takes no
# notice of the new keys. The lead over it, `elo(votes, "adherence", anchor="context")`, rises with
# the model's ARR. To repeat that, set `protocol = "adherence"`, compare five or more models, and
# measure each one's ARR as in chapter 11.
#
# | Source | Statement |
# |---|---|
# | The paper's finding | Elo rises with ARR: Pearson 0.84, Spearman 0.93 (Figure 12). |
# | Our result | None. It needs people. |
# | Verdict | Yours to give. Exercise 2 has the arithmetic. |
#
# ## What this means, and what it does not show
#
# The simulation shows that the arithmetic is sound when raters behave as Elo assumes. It shows
# nothing about any model, or about people. Real raters tire, and their likes need not lie on one
# line: look at the win rates of the pairs as well as at the ratings. When arms have luck, more
# scenes help more than more raters do. And the study is blind only to a rater who stays out of its
# folder.
#
# ## Exercises
#
# **1. Points.** An arm has some wins, neutral votes and losses against another. How many Elo points
# is it ahead, with no prior?

# %%
points = Exercise(
    60, 20, 20,
    expect=147.1907,
    hint="find the arm's score, and then its odds.",
    mistakes={
        "a neutral vote counts as half a win for each arm.": 190.8485,
        "the logarithm is to base 10.": 338.9191,
        "that is the other arm's lead.": -147.1907,
    },
)


@points.check
def my_lead(wins, neutral, losses):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@points.solution
def solved_lead(wins, neutral, losses):
    return 400 * np.log10((wins + neutral / 2) / (losses + neutral / 2))


# %% [markdown]
# **2. Ranks.** Given each arm's metric and its rating, return Spearman's correlation of the two.
# The metric here is made up, and the ratings are the strengths that we simulated. In a study of
# your own, take the `value` of each rating that `elo` gives.

# %%
made_up = {"weak": 0.5, "strong": 0.9, "a little weaker": 0.8, "middling": 0.7}
ranks = Exercise(
    made_up, truth,
    expect=0.8,
    hint="Spearman's correlation is that of the ranks. `scipy.stats` has it.",
    mistakes={
        "the two list the arms in different orders. Pair them by name.": -0.2,
        "that is Pearson's correlation, which compares the values and not their ranks.": 0.8619,
    },
)


@ranks.check
def my_agreement(metric, ratings):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@ranks.solution
def solved_agreement(metric, ratings):
    return stats.spearmanr(list(metric.values()), [ratings[arm] for arm in metric]).statistic


# %% [markdown]
# **3. Plan a study.** A small trial gave one arm the scores `won` `[scenes, raters]`. Estimate
# $\sigma_\text{noise}^2$ as the mean variance within a scene, and work out $\sigma_\text{luck}^2$
# from the variance of the scenes' means. Use `ddof=1` for both. Return the fewest scenes with which
# a study of `raters` people measures the arm's mean score with a standard deviation of at most
# `error`.

# %%
trial_votes = np.array(
    [[1, 1, 1, 0.5], [0, 0.5, 0, 1], [1, 0, 1, 1], [0, 0, 0.5, 0], [1, 0.5, 1, 0], [1, 1, 1, 1]]
)
planning = Exercise(
    trial_votes, 12, 0.03,
    expect=93,
    hint="the variance of the scenes' means is that of the formula above, with S = 1.",
    mistakes={
        "the votes on one scene are not independent. More raters do not shrink its luck.": 19,
        "the scenes' means vary by their raters' noise too. Take that off to get the luck.": 131,
        "the new study has more raters than the trial had.": 119,
    },
)


@planning.check
def my_scenes(won, raters, error):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@planning.solution
def solved_scenes(won, raters, error):
    noise = won.var(1, ddof=1).mean()
    of_means = won.mean(1).var(ddof=1)
    luck = of_means - noise / won.shape[1]
    of_one_scene = luck + noise / raters
    return int(np.ceil(of_one_scene / error**2))
