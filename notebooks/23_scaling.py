# %% [markdown]
# # 23. Scaling data and model
#
# With more to spend, should you get more play, a larger model or a longer run? After this
# chapter you can tell which of the three is holding a model back.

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
from miralib.book.comparisons import Point
from miralib.book.exercise import Exercise
from miralib.book.panel import panel
from miralib.book.plots import chain
from miralib.book.recorded import warn_of_gate
from miralib.book.text import source
from miralib.experiments.paper.ablation import resized
from miralib.experiments.rules import budget
from miralib.guide.played import play
from miralib.keys import KEYS

chapter = begin("23_scaling", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.4})
model = miralib.load(device=chapter.device)
data = Ablation(chapter, "data-scaling", rerun, seed, model)
sizes = Ablation(chapter, "model-scaling", rerun, seed, model)
control = Ablation(chapter, "controllability", rerun, seed, model)

# %% [markdown]
# ## A first look
#
# Four world models go on from one moment with the same keys. Each is named for the amount of play
# that it learnt from. `real` is the simulator.

# %%
data.rollouts("A model that has learnt a match by heart may slide into it.", columns=3)
warn_of_gate("data-scaling", "model-scaling", "controllability")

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
# Every arm has the same updates, so an arm with little play sees each moment many times. Here and
# in the next section, the codec is the shipped one. [Chapter 17](17_extractor.ipynb) explains the
# scores.

# %%
def amount(arm):
    return "world model", int(arm.split()[0])


data.curves("frames", amount, "seconds of play", "In the paper's Figure 15a it flattens.", log=True)
data.curves("arr", amount, "seconds of play", "In its Figure 15b this goes on rising.", log=True)
data.tables(["psnr", "frames", "clips", "arr", "arr_rare"])


# %% [markdown]
# ## A larger model
#
# The models grow in width and depth together, and have equal updates. The ball's error is that of
# the state probe of chapter 10, which reads the ball's position from the transformer's features.

# %%
def work(score):
    def points(result):
        trained = {arm: row.budget for arm, row in result.arms.items() if row.budget}
        return [Point("four views", b["flops"] / 1e12, arm, score) for arm, b in trained.items()]

    return points


sizes.rollouts("The first of four views.", columns=3)
for score, panel_name in {"ball_error": "16a", "clips": "16b"}.items():
    caption = f"In the paper's Figure {panel_name} this falls with every step up in size."
    sizes.lines(work(score), score, "training (TFLOP)", caption, log=True)
sizes.tables(["frames", "clips", "ball_error"])


# %% [markdown]
# ## A longer run
#
# The paper finds that a model first learns how the game looks, and only later how to obey. It obeys
# rare keys last. These arms are four points along one run.

# %%
def share(arm):
    return "one run", 1 if arm == "all" else 1 / int(arm.removeprefix("1/"))


def by_key(result):
    down = np.mean([play(1200, match)[1] for match in range(2)], (0, 1, 2))
    return [Point("keys", round(100 * down[n], 1), "all", f"arr_{k}") for n, k in enumerate(KEYS)]


control.rollouts("Compare each turn with the simulator's.", columns=3)
control.curves("frames", share, "share of the run", "The pictures, along the run.", log=True)
control.curves("arr", share, "share of the run", "Our take on the paper's Figure 13a.", log=True)
caption = "Our take on its Figure 13b. Point at a dot for its key."
control.lines(by_key, "arr", "time that the bots hold the key (%)", caption, log=True)
control.tables(["frames", "arr", "arr_common", "arr_rare"])

# %% [markdown]
# ## What this means, and what it does not show
#
# On data we disagree. In the recorded run, ten seconds of play draw frames as real as half an hour
# does, and have a higher ARR. Yet that arm has learnt no game. Half a second ahead it is further
# from the truth than a frozen frame, and PSNR rises with every step up in data. Watch its clock:
# it goes back to the ten seconds that it knows.
#
# The distance asks whether pictures look real, and ARR whether the keys show in them. Neither asks
# whether a rollout goes on from its prompt. We suspect that a model with few scenes to learn has
# updates to spare for the keys: in the clip, the small arms light the flame at the end, and the
# largest does not. The paper's run is long enough to learn both. All seeds of an arm see the same
# play, so the luck of those ten seconds is in no interval.
#
# Larger models draw better frames, up to the medium one. In the clip, the two small ones fade to
# bare grass, and the others keep a ball, though it swells and is in the wrong place. Size makes no
# difference that we can see to motion or to the probe, and no size obeys its keys much better than
# a frozen frame does.
#
# Along the longer run, the frames' distance soon stops falling, and ARR rises at each of the four
# points, as in the paper. Its last step is smaller than the interval, so that claim stays open.
# Rare keys lag, but look at `frozen`, which obeys nothing and has most of the same gap. A blind
# guess at a key is right as often as the key is down, so read each ARR against that row. The common
# keys gain about twice as much over it as the rare ones.
#
# Our largest model is far smaller than the paper's smallest, and our longest run far shorter than
# its shortest. A curve from here does not reach there. All sizes share one learning rate, which
# suits the middle ones best. And the shipped codec, which has seen far more play, serves every
# amount of data, so the small arms have had some help.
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
