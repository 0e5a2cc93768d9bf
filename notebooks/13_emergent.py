# %% [markdown]
# # 13. What emerges, and what fails
#
# The model was only ever asked for the next frame. The paper says that it also learns to play, to
# keep four views in step, to stand still and to mend a broken view, and it lists where the model
# slips. Which of these happen on a laptop? After this chapter you can put a model in a situation of
# your own, and turn an anecdote about it into a claim that can be wrong.
#
# We test them on the table, where the paper's method works at our size, and end with a look at the
# arena.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # the folder of a model of the arena; None is the shipped one
table_weights = None  # and of the table
rerun = False  # run the two recorded experiments here, which is slow at "cpu" scale
seed = 0

# %%
from dataclasses import replace
from itertools import pairwise

import numpy as np

import miralib
from miralib.arena import FPS
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.media import video
from miralib.book.pictures import beside
from miralib.book.plots import chain
from miralib.book.results import finding, scores, trends, verdict
from miralib.book.text import source
from miralib.data.video import tile
from miralib.experiments import Claim, report
from miralib.experiments.evidence import estimate, over_seeds_and_clips
from miralib.experiments.paper import situations
from miralib.experiments.paper.situations import go_on
from miralib.experiments.paper.table_failures import resting_puck
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.table.predictors import rollouts
from miralib.table import moments, watching
from miralib.table.moments import video_of
from miralib.table.scores import by_match, prediction

chapter = begin("13_emergent", scale, device, minutes={"smoke": 0.3, "cpu": 1.5})
table_model = miralib.load(table_weights, chapter.device, game="table")
drawing = rollouts(table_model, seed)
count = chapter.pick(smoke=2, cpu=16, gpu=128)
played = [moments.moment_of(TEST_SEED + n) for n in range(count)]


def watch(left, right, caption):
    video(beside(tile(left), tile(right)), caption)


def compare(moment, seconds, caption):
    """The simulator beside the table's model."""
    frames = range(chapter.pick(smoke=4, cpu=seconds * FPS, gpu=seconds * FPS))
    watch(*(video_of(arm, [moment], frames)[0] for arm in (moments.simulated, drawing)), caption)


# %% [markdown]
# ## What emerges on the table
#
# Everything in this part is measured as you run it, on a few matches.
#
# ### Does it play the absent players?
#
# With a player's keys withheld, the model has to guess them. With all four withheld, it plays a
# match by itself. There is no right answer then, so we read the pictures as a spectator would, and
# read the bots' video in the same way.

# %%
alone = [moment.given(None) for moment in played[: chapter.pick(smoke=2, cpu=6, gpu=32)]]
compare(alone[0], 15, "Left: the bots. Right: the model, with no keys at all, from the same start.")

seconds = chapter.pick(smoke=1, cpu=40, gpu=300)
aimless = [x.given(moments.aimless_keys(x.match.seed, seconds * FPS)) for x in alone]
watched = {
    "model": watching.watch(drawing, alone, seconds),
    "bots": watching.watch(moments.simulated, alone, seconds),
    "random keys": watching.watch(moments.simulated, aimless, seconds),
}
play = {name: each.play() for name, each in watched.items()}
scores(
    chapter,
    {name: each["touches"] for name, each in play.items()},
    "touches of the puck a minute",
    "The table is small, so even random keys meet the puck. A grey dot is one match.",
)
verdict(
    chapter,
    play["model"]["touches"] - play["random keys"]["touches"],
    paper="A player whose keys are withheld keeps playing, and contests the ball (section 6.8).",
    ours="The model's touches of the puck, minus those of random keys",
    unit="a minute",
)
goals = ", ".join(f"{name} {estimate(each['scored']):.1f}" for name, each in play.items())
finding(chapter, f"Goals a minute, with the puck at a goal's mouth: {goals}.")

# %% [markdown]
# The model keeps its players moving, but they touch the puck about as often as random keys do, and
# far less often than the bots. So this test does not show that they go for it.
#
# Goals make a poor test here, since a puck that bounces at random finds the wide goals too. That is
# why every claim needs a control.
#
# ### Does it keep five bodies, and do its views agree?
#
# Nothing in the model counts the bodies or ties the views together. A disc can fade, split or
# change colour, and the model then goes on from its own mistake. We look at those same matches.

# %%
ends = np.linspace(0, seconds, 1 + chapter.pick(smoke=2, cpu=8, gpu=20))
states = [watched["model"].between(*span).state() for span in pairwise(ends)]
questions = {
    "five bodies, once each": "five_there",
    "views agree on the puck": "views_agree",
    "the puck is moving": "puck_moving",
}
trends(
    chapter,
    ends[1:],
    {ask: 100 * np.stack([by_match(x[key]) for x in states], 1) for ask, key in questions.items()},
    "time in self-play (s)",
    "share of pictures (%)",
    "A frozen frame would pass the first two, so the third must hold as well.",
    within=(0, 100),
)
moving = 100 * by_match(watched["bots"].state()["puck_moving"])
finding(chapter, f"In the bots' video the puck is moving {estimate(moving):.0f}% of the time.")


# %% [markdown]
# The game helps: a round lasts 12 s at most, and every kickoff is the same picture. A model that
# has lost a body can get it back then. So a flat line shows that errors do not pile up, and not
# that there are none.
#
# ### Does it mend a broken view?
#
# We replace all that the model has seen of the first view with noise. Only the other three views
# can tell it what belongs there. The control is the same, with *all* views turned to noise. Watch
# the first moments of the video, since the rollout may later go its own way, even to a goal and a
# new kickoff.

# %%
def broken(moment, views):
    past = moment.video.copy()
    past[views] = np.random.default_rng(seed).integers(256, size=past[views].shape)
    return replace(moment, video=past)


compare(broken(played[0], [0]), 2, "Left: the simulator. Right: the top left view began as noise.")
placed = {}
for name, views in {"no view": [], "the first view": [0], "all views": [0, 1, 2, 3]}.items():
    trials = prediction(drawing, [broken(moment, views) for moment in played], horizons=[0.5])
    placed[name] = 100 * by_match(trials["players_placed_0.5s"][:, 0])
scores(
    chapter,
    {f"{name} broken": each for name, each in placed.items()},
    "players placed in the first view after 0.5 s (%)",
    "A view that looks like the table again is not yet the right view.",
)
verdict(
    chapter,
    placed["the first view"] - placed["all views"],
    paper="A view that has degraded into noise is pulled back by the others (section 6.8).",
    ours="Players placed in a broken view when the others are whole, minus when they are not",
    unit="points",
)

# %% [markdown]
# The paper does not train for this, and we partly do. The table's model learnt with spoiled views
# ([chapter 6](06_players.ipynb)), though never from pictures of noise.
#
# ## From an anecdote to a claim
#
# The paper shows most of these things with one rollout each. We have the simulator, so we can stage
# each **situation** in many unseen matches, and score every **arm** on all of them:
#
# | Arm | What it is |
# |---|---|
# | plain | The shipped transformer alone, as in the paper. Verdicts are about this arm. |
# | real | The simulator's own video. It shows the best that our instruments can report. |
# | nudged | The simulator from places that are half a pixel out. |
# | frozen | The last real frame, held still. It shows what doing nothing earns. |
# | clean | A small model of one view, whose training had no action noise. It has three seeds. |
#
# A **claim** says that a weighted sum of scores $s$ lies between two bounds, which were written
# down before any result was. "Keeps moving", say, could mean at least half the bots' speed:
#
# $$s_\text{plain} - \tfrac12\, s_\text{real} > 0.$$
#
# The sum is taken match by match, so that an easy match cancels out. The verdict is **agrees** if
# the whole 95% interval is within the bounds, and **disagrees** if it is all outside them. Anything
# else is **can't tell at this scale**. A verdict in brackets does not count towards that of the
# whole experiment.

# %%
chain(
    [
        "stage a\nsituation",
        "each arm\ngoes on",
        "read the\npixels",
        "sum, for\neach match",
        "verdict",
    ],
    "Every arm gets the same matches and keys, and every model the same noise.",
)
source(resting_puck, over_seeds_and_clips)

# %% [markdown]
# ## The recorded experiment
#
# The experiment `emergent` asks the questions above on many more matches. From here on the results
# were recorded with the book. With `rerun`, yours are drawn beside them. Its main claim is that
# absent players touch the puck more often than random keys do. Each other claim holds if the model
# is within 5 points of a reference, which is mostly the nudged simulator.

# %%
emergent = Ablation(chapter, "emergent", rerun, seed, table_model)
emergent.only("plain", "real", "nudged", "frozen").figure(
    ["touches", "touches_aimless", "views_agree_moving_4s"],
    "Absent players, random keys, and whether the four views agree.",
)

# %% [markdown]
# The paper's bots never stand still, and press keys far faster than people do. Its model holds a
# still scene and obeys slow keys anyway. Our training data has action noise, which includes both,
# so for the shipped model that would be no surprise. The fair test is the arm `clean`. One player
# must also move as it is told, or a model that freezes everything would pass.

# %%
emergent.figure(
    ["mended", "one_moves", "slow"],
    "A view that began as noise, idle players, and slow keys. `clean` skips the first test.",
)
emergent.tables(["touches", "touches_aimless", "mended", "one_moves", "slow"])


# %%
def emerged(result):
    main, bots, *_, still, _, slow, _ = result.findings
    plain, real = (result.arms[arm].scores for arm in ("plain", "real"))
    return (
        f"In the first row of the claims, absent players lead random keys by "
        f"{report.points(main.found)}, where a win needs {100 * main.above:g}. That lead is within "
        f"the model, which draws too few touches: random keys get "
        f"{plain['touches_aimless'].mean:.0%} there, and {real['touches_aimless'].mean:.0%} in "
        f"the simulator. Against the bots, the absent players' lead is {report.points(bots.found)}."
        f"\n\nThe arm `clean` differs from the nudged simulator by {report.points(still.found)} "
        f"with idle players, and by {report.points(slow.found)} with slow keys."
    )


emergent.explain(emerged)

# %% [markdown]
# So standing still does emerge, without idle stretches in the data. Obeying slow keys does so only
# in part, though `clean` is also a smaller model with less training, and may be as inexact on any
# keys. The shipped model mends a view of noise within a second.
#
# ## What fails on the table
#
# The paper also lists where its model slips. Does ours slip in the same places?
#
# A model draws what usually happens, and in the data the puck is nearly always moving. The paper's
# model lets a resting ball roll off. So we lay the puck somewhere, and nobody presses a key.

# %%
failures = Ablation(chapter, "failures", rerun, seed, table_model)
failures.rollouts("Four resting pucks, one after another. Nothing should move.")

# %% [markdown]
# The paper's model also boosts and jumps unasked, and loses the clock and the score. On the table
# we look for a player who sets off or blows with no key down, for a clock that drifts, and for a
# goal that some view does not show. In the table of scores, a puck is "still there" if it has not
# vanished, wherever it has gone.

# %%
failures.figure(
    ["puck_leaves", "sets_off", "blows"], "What happens unasked. A frozen frame cannot fail these."
)
failures.figure(["clock_error", "goal_shown"], "What should happen. A frozen frame fails both.")
failures.tables(["puck_leaves", "puck_kept", "clock_error", "goal_shown"])


# %%
def reading(result):
    ours, nudged = (result.arms[arm].scores for arm in ("plain", "nudged"))
    return (
        f"In the first panel, {ours['puck_leaves'].mean:.0%} of resting pucks leave their place, "
        "so our model has the paper's first fault. The next two panels show no sign of its "
        f"unasked moves, and the clock is off by only {report.figure(ours['clock_error'])} s. "
        f"A goal shows and play restarts in {ours['goal_shown'].mean:.0%} of trials, but even the "
        f"nudged simulator misses some goals, and scores {nudged['goal_shown'].mean:.0%}."
    )


failures.explain(reading)

# %% [markdown]
# Here **agrees** means that our model has the paper's fault, and **disagrees** that it does not.
# Neither tests the paper's method, so [the scoreboard](24_scoreboard.ipynb) shows this experiment
# and does not count it. Our faults are also easier to avoid: the table's clock is a light along
# the rail that shrinks in every frame, and its bots were made to stand idle now and then.
#
# ## A look at the arena
#
# The arena is nearer to the paper's game, and far harder for a small model. Its transformer loses
# the ball within seconds without the guide, so it is no fair test of these claims, and the book
# records none there. Here are two of the same situations, as anecdotes.
# `miralib experiment emergent,failures` scores them and others, with and without the guide.

# %%
plain = miralib.load(weights, chapter.device, game="arena", guide=False)
frames = chapter.pick(smoke=4, cpu=80, gpu=80)
moment = situations.in_play(TEST_SEED + 4, frames)
true = go_on("real", [moment])[0]
watch(
    true,
    go_on(plain, [moment], seed=seed, absent=range(4))[0],
    "Left: the bots. Right: the plain transformer, with no keys at all. It need not make the same "
    "moves. Look for cars that keep going, and turn towards the ball.",
)
watch(
    true,
    go_on(plain, [moment], seed=seed, spoil=situations.first_view_to_noise)[0],
    "Left: the simulator. Right: the plain transformer, whose top left view began as noise. A view "
    "that looks like the arena again is not yet the right view.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# A verdict is about one model, one game and our bounds. The paper's model is about a thousand
# times larger, so "disagrees" does not make the paper wrong. It says that the effect needs more
# than we have. Nor does a shared fault prove a shared cause: the paper's ball rolls off because
# still balls are rare, and a small model's may just be badly drawn.
#
# And a skill has *emerged* only if nothing taught it. The shipped model was trained on idle players
# and on spoiled views, so its successes there show less than the paper's do.
#
# ## Exercises
#
# **1. The strongest claim.** "Keeps moving" asks for half of the bots' speed. Given the speeds of
# the model and of the bots in each match, return the largest of the shares 0, 0.01, ..., 1 that
# could stand in place of that half, with the verdict still **agrees**. `estimate(values)` has the
# `mean` of some values, and the `margin` of its 95% interval. A share that is found in this way has
# seen the results, so it must be confirmed on new matches.

# %%
model_speeds = np.array([900.0, 400, 650, 1050, 300, 820])
bot_speeds = np.array([1400.0, 700, 1100, 1500, 600, 1150])
pairing = Exercise(
    model_speeds, bot_speeds,
    expect=0.53,
    hint="for each share, write down the sum for each match, and ask for its interval.",
    mistakes={
        "the mean of the sums is above 0 there, but not their whole interval.": 0.63,
        "take the sum match by match first, so that a fast match cancels out.": 0.33,
        "an interval that reaches above 0 is not enough. All of it must be above.": 0.69,
    },
)


@pairing.check
def my_share(ours, bots):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@pairing.solution
def solved_share(ours, bots):
    agreeing = []
    for share in np.linspace(0, 1, 101):
        sums = estimate(ours - share * bots)
        if sums.mean - sums.margin > 0:
            agreeing.append(share)
    return max(agreeing)


# %% [markdown]
# **2. Make a claim.** In the arena, the score `heading` is the error in the way that a view points.
# Return a `Claim` that it is more than 5° lower in the arm `guided` than in `plain`.
# [The manual](../docs/experiments.md) shows how to add a claim to an experiment.

# %%
def says_lead(lead, better="guided", worse="plain"):
    """A test of whether a claim gives one arm that lead, in either way of writing it."""

    def test(claim):
        sign = claim.terms[worse, "heading"]
        bounds = sorted([sign * claim.above, sign * claim.below])
        opposite = len(claim.terms) == 2 and claim.terms[better, "heading"] == -sign
        return abs(sign) == 1 and opposite and bounds == [lead, np.inf]

    return test


claiming = Exercise(
    expect=says_lead(5),
    hint="`Claim(words, {(arm, score): weight}, above=bound)`.",
    mistakes={
        "a lower error is better, and this claims that the guided arm's is higher.": (
            says_lead(5, "plain", "guided")
        ),
        "any lead at all meets that claim. Give it a bound.": says_lead(0),
    },
)


@claiming.check
def my_claim():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@claiming.solution
def solved_claim():
    terms = {("plain", "heading"): 1, ("guided", "heading"): -1}
    return Claim("The guide steers better.", terms, above=5)
