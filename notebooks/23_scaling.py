# %% [markdown]
# # 23. Scaling data and model
#
# With more to spend, should you get more play, a larger model or a longer run? After this
# chapter you can tell which of the three is holding a model back.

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
from miralib.book.comparisons import Point
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.plots import chain
from miralib.book.text import source, table
from miralib.experiments import report
from miralib.experiments.paper.ablation import resized
from miralib.experiments.paper.table import baseline
from miralib.experiments.rules import budget
from miralib.table import FPS

chapter = begin("23_scaling", scale, device, minutes={} if rerun else {"smoke": 0.5, "cpu": 0.5})
model = miralib.load(device=chapter.device, game="table")
data = Ablation(chapter, "data-scaling", rerun, seed, model)
sizes = Ablation(chapter, "model-scaling", rerun, seed, model)
control = Ablation(chapter, "controllability", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Four world models of the table go on from one moment with the same keys. Each is named for the
# amount of play that it learnt from, and all had the same updates. `real` is the simulator.

# %%
data.rollouts("Watch the white puck. With little play, it is lost at its first hit.", columns=3)

# %% [markdown]
# ## The idea
#
# Training a transformer of $N$ weights on $D$ tokens takes about
#
# $$C = 6\,N D$$
#
# operations: two for each weight on the way forward, and four on the way back. $D$ counts a token
# each time that it is seen. So there are three things to vary, and each experiment here varies one.

# %%
chain(
    ["play\n(data-scaling)", "updates\n(controllability)", "weights\n(model-scaling)", "scores"],
    "Each update draws clips from the recorded play, and moves the weights.",
)
source(budget, resized)


# %% [markdown]
# ## More play
#
# With equal updates, an arm with little play sees each moment many times. The paper's model
# collapses below about 50 hours of play, which its run goes through some 36 times. Our amounts lie
# on both sides of that.

# %%
def seconds(arm):
    return int(arm.split()[0])


recipe = baseline("cpu")
(stage,) = recipe.stages
seen = stage.fit.steps * stage.fit.batch * stage.latents * recipe.codec.time_stride / FPS
amounts = map(seconds, data.results["recorded"].contenders)
table(["Seconds of play", "Times each view is seen"], [(s, round(seen / 4 / s)) for s in amounts])


# %% [markdown]
# Each arm is scored on unseen matches, as [chapter 16](16_pixels.ipynb) explains. Compare those
# scores with the loss on the play that it trained on.

# %%
def amount(arm):
    return "world model", seconds(arm)


captions = {
    "bodies_placed": "As in the paper's Figure 15a, it rises steeply and then flattens.",
    "wrong_keys_cost": "In its Figure 15b, obedience to the keys goes on rising. Ours flattens.",
}
for score, caption in captions.items():
    data.curves(score, amount, "seconds of play", caption, log=True)
data.losses("single", "The order is upside down: the worst model has the lowest loss.")
data.tables([*captions, "five_there_4s"])


# %%
def reading_of_data(result):
    collapses, obeys = result.findings
    placed, frozen = result.means("bodies_placed"), result.arms["frozen"].scores["bodies_placed"]
    return (
        f"A minute of play places {placed['60 s']:.0%} of the bodies, and a frozen frame "
        f"{frozen.mean:.0%}. Half an hour leads the minute by {report.points(collapses.found)}"
        f", so the main claim **{result.judge(collapses)}** with the paper. From ten minutes to "
        f"thirty, wrong keys cost {report.figure(obeys.found)} pixels more, where a win needs "
        f"{obeys.above:g}. So the second claim {result.judge(obeys)}."
    )


data.explain(reading_of_data)


# %% [markdown]
# The smallest arm has learnt its minute by heart, and its training loss gives no warning of that.
# Only unseen matches do. The two largest arms have nearly the same loss and nearly the same scores,
# so at this budget, more play is no longer what the model lacks.
#
# ## A larger model
#
# The models grow in width and depth together, and have equal updates. Each learns single views
# first, and then four at once, as [chapter 22](22_multiplayer.ipynb) explains. The state probe of
# [chapter 10](10_state.ipynb) reads the puck's place from the transformer's features.

# %%
def work(score):
    def points(result):
        flops = {arm: result.arms[arm].budget["flops"] for arm in result.contenders}
        return [Point("four views", x / 1e12, arm, score) for arm, x in flops.items()]

    return points


sizes.rollouts("Each shows the first of its four views. `tiny` soon loses the puck.", columns=3)
captions = {
    "bodies_placed": "In the paper's Figure 16b, the first steps up in size gain the most.",
    "puck_probe_error": "In its Figure 16a, the probe's error falls with every step up in size.",
}
for score, caption in captions.items():
    sizes.lines(work(score), score, "training, with the codec's (TFLOP)", caption, log=True)
sizes.losses("multi", "The stage on four views. Here a lower loss does mean a better model.")
sizes.tables([*captions, "five_there_4s"])


# %%
def reading_of_sizes(result):
    better, probe = result.findings
    whole = result.means("five_there_4s")
    return (
        f"`large` leads `tiny` by {report.points(better.found)}, so the main claim "
        f"**{result.judge(better)}** with the paper. Its probe is {report.figure(probe.found)} "
        f"pixels nearer to the puck, which {result.judge(probe)} too. The last step up places "
        f"hardly any more bodies, but it keeps more: after 4 s, {whole['large']:.0%} of `large`'s "
        f"views still have all five, and {whole['medium']:.0%} of `medium`'s."
    )


sizes.explain(reading_of_sizes)


# %% [markdown]
# Both curves flatten after `medium`, much as the paper's two largest models end level. For the
# probe, the bars of our three larger sizes overlap. All sizes share the half hour of play and the
# codec, and either may be what holds the largest back.
#
# ## A longer run
#
# The paper finds that a model first learns how the game looks, and only later how to obey. These
# arms are four points along one run of twice the usual length, at a constant learning rate.

# %%
def share(arm):
    return "one run", 1 if arm == "all" else 1 / int(arm.removeprefix("1/"))


control.rollouts("Each is named for the share of the run that it has had.", columns=3)
captions = {
    "bodies_placed": "In the paper, the pictures have settled by half way.",
    "wrong_keys_cost": "In its Figure 13a, obedience to the keys goes on rising after that.",
}
for score, caption in captions.items():
    control.curves(score, share, "share of the run", caption, log=True)
control.tables([*captions, "five_there_4s"])


# %%
def reading_of_run(result):
    (rises,) = result.findings
    cost = result.means("wrong_keys_cost")
    return (
        f"After an eighth of the run, wrong keys already add {cost['1/8']:.1f} pixels to the "
        f"players' error. At its end they add {cost['all']:.1f}, and in the nudged simulator "
        f"{result.arms['nudged'].scores['wrong_keys_cost'].mean:.1f}. The second half of the run "
        f"gains {report.figure(rises.found)} pixels, where a win needs {rises.above:g}. So the "
        f"verdict is **{result.judge(rises)}**."
    )


control.explain(reading_of_run)

# %% [markdown]
# Both curves rise at each doubling of the updates, and neither has levelled off. The last gain in
# obedience is smaller than a win, but its interval reaches past one. What the longer run plainly
# buys is in the table's column for all five bodies: early on, most views lose one within 4 s.
#
# The paper also finds that rare keys are obeyed last. Our score changes all the keys at once, and
# so does not test that.
#
# ## What this means, and what it does not show
#
# To find what holds a model back, put its training loss beside its scores on unseen matches. If the
# loss is low and the scores are poor, get more play. If more play changes neither, spend on weights
# or on updates.
#
# The paper's pictures stop improving before its obedience does. We see no such gap, but our main
# score asks where the bodies are, and so already depends on the keys. The table also has only six
# keys, whose effects a few minutes of play show many times over.
#
# All seeds of an arm see the same play, so the luck of that one minute is in no interval. One codec
# serves every arm, and it has seen far more play, so the small arms have had some help. And our
# largest model is far smaller than the paper's smallest. A curve from here does not reach there.
#
# ## Train it yourself

# %%
panel(data.experiment, chapter.device)

# %% [markdown]
# ## Exercises
#
# **1. A power law.** The errors follow $a N^{-b}$. Return $b$.

# %%
weights = np.array([1e5, 1e6, 1e7])
law = Exercise(
    weights, 50 * weights**-0.2,
    expect=0.2,
    hint="fit a line to the logarithms.",
    mistakes={
        "the line's slope is -b.": -0.2,
        "take the logarithm of the errors too.": 0.6535,
    },
)


@law.check
def my_exponent(sizes, errors):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@law.solution
def solved_exponent(sizes, errors):
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]


# %% [markdown]
# **2. Plan a large run from small ones.** `error(size, tokens)` stands in for training a model of
# `size` weights on that many tokens. Training costs $C = 6ND$ operations. For each of the small
# `budgets`, spend all of it on each of the `sizes` in turn. Fit a parabola to those errors against
# the logarithm of the size, and take its lowest point as the best size. Then fit a power law to the
# best size against the budget. Return the size that it gives for the `large` budget, in millions of
# weights.

# %%
def made_up_error(size, tokens):
    return 400 * size**-0.35 + 400 * tokens**-0.3


spending = Exercise(
    made_up_error, np.logspace(5, 7, 5), [1e13, 1e14, 1e15], 1e17,
    expect=32.2838,
    hint="a budget and a size leave no choice of tokens. `np.polyfit` makes both fits.",
    mistakes={
        "a token costs six operations for each weight.": 40.6552,
        "the best size lies between those that were tried. Use the parabola.": 31.6228,
        "that is the best size for the last small budget. Follow the power law further.": 4.329,
    },
)


@spending.check
def my_size(error, sizes, budgets, large):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@spending.solution
def solved_size(error, sizes, budgets, large):
    best = []  # the logarithm of each budget's best size
    for operations in budgets:
        errors = error(sizes, operations / (6 * sizes))
        curve, slope, _ = np.polyfit(np.log(sizes), errors, 2)
        best.append(-slope / (2 * curve))
    line = np.polyfit(np.log(budgets), best, 1)
    return np.exp(np.polyval(line, np.log(large))) / 1e6
