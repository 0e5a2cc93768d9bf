# %% [markdown]
# # 28. Surprise as a reward
#
# A network that predicts video should be surprised when physics breaks. Can its surprise pick the
# truer of two futures, or steer one as it is drawn? After this chapter you can test such a reward,
# and use it as *WMReward* does.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # run every arm here, which takes hours at "cpu" scale and downloads 1.8 GB
seed = 0
judge = "small-jepa"  # or "vjepa2", which downloads 1.3 GB and takes minutes on a CPU

# %%
import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.comparisons import Point
from miralib.book.exercise import Exercise
from miralib.book.media import remote, video
from miralib.book.pictures import beside, labelled_grid
from miralib.book.text import table
from miralib.codec import to_pixels
from miralib.config import parse
from miralib.experiments import report
from miralib.experiments.paper.others.reward import COUNTS
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.metrics.pixels import psnr
from miralib.reward import Steering, rate, reward, steer
from miralib.reward.rewards import predictor
from miralib.reward.search import candidates, expected_best, with_lead
from miralib.reward.staged import FAULTS, FRAMES, stage
from miralib.reward.surprise import Windows, surprise

chapter = begin("28_reward", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.5})
model = miralib.load(device=chapter.device, guide=False)
search = Ablation(chapter, "reward", rerun, seed, model)
table_model = miralib.load(device=chapter.device, game="table")
on_table = Ablation(chapter, "reward", rerun, seed, table_model)
arms = search.experiment.arms
cost = reward(judge, side=128, device=chapter.device)

# %% [markdown]
# ## A first look
#
# The table's model draws several futures of one moment with the same keys, and a small video
# predictor keeps the one that surprises it least. Has that one got the puck where `real` has it?

# %%
on_table.rollouts("Four moments, one after another. `small-jepa` is the future that was kept.")

# %% [markdown]
# ## The idea
#
# A **JEPA** predicts the *features* of hidden frames, and not their pixels. Show it 8 frames, let
# it predict the tokens $\hat y$ of the next 8, and compare those with its encoding $y$ of what
# came:
#
# $$\text{surprise} = 1 - \cos(\hat y, y).$$
#
# The window then slides on by 8 frames. Lower is better. The paper uses V-JEPA 2. That is slow on a
# CPU, so the book also has a small JEPA that was trained on the arena. We compute its surprise by
# hand for a ball that bounces off a wall, as a mean over the tokens of each window.

# %%
predict, scene = predictor("small-jepa", device=chapter.device), stage(seed)
pixels = to_pixels(torch.from_numpy(scene["real"][None])).to(chapter.device)
by_hand = []
for start in range(0, FRAMES - 16 + 1, 8):
    predicted, encoded = predict(pixels[:, start : start + 16], 8)  # each [1, tokens, width]
    cosines = (predicted * encoded).sum(-1) / (predicted.norm(dim=-1) * encoded.norm(dim=-1))
    by_hand.append(1 - cosines.mean())
assert torch.allclose(torch.stack(by_hand), surprise(predict, pixels, Windows())[0], atol=1e-4)

# %% [markdown]
# ## Does it notice?
#
# We begin in the arena. We own its simulator, so we can break one law at a time. A frozen picture
# is the control: it breaks every law, and yet it is very easy to predict.

# %%
video(
    labelled_grid(scene, [f"{frame / 20:.1f} s" for frame in range(FRAMES)], 3),
    "A ball bounces, jumps aside, vanishes, or rolls on through the wall.",
    fps=10,
)
costs = rate(cost, np.stack(list(scene.values())))
table(
    ["This scene", "Surprise"], [(name, f"{x:.4f}") for name, x in zip(scene, costs, strict=True)]
)

# %% [markdown]
# A fault can be less surprising than the real bounce, as the table shows, but one scene proves
# nothing. We treat each reward as a **cost**, for which lower is better. Below are the shares of
# many scenes in which a fault costs more than the real bounce, and in which the frozen picture
# costs less. A coin gets one half. Beside the two JEPAs we try `smolvlm`, a vision-language model
# that is asked whether the video is possible.

# %%
rewards = [name for name in ("vjepa2", "small-jepa", "smolvlm") if name in arms]
search.only(*rewards).figure(
    [*FAULTS, "frozen"], "A good reward is high in three, and low in the last."
)

# %% [markdown]
# ## Best of N
#
# Draw $N$ futures, and keep the least surprising. The **oracle** is told which is nearest to the
# simulator, and so shows the most that any reward could gain. $N = 1$ is a random pick. In the
# plot, the bars are wide because clips differ in how hard they are. The claims compare picks on the
# same clips, so their intervals are narrower.

# %%
clip = unseen_clip(seed, CONTEXT + 16, model.size)
past, true = clip.frames[:, :CONTEXT], clip.frames[0, CONTEXT:]
drawn = candidates(model, past, clip.keys, chapter.pick(smoke=2, cpu=4, gpu=16), seed)[:, 0]
costs = rate(cost, with_lead(past[0], drawn))
ranked = {
    f"{costs[n]:.3f}, {psnr(drawn[n], true).mean():.1f} dB": drawn[n] for n in costs.argsort()
}
times = [f"{(frame + 1) / 20:.1f} s" for frame in range(16)]
video(
    labelled_grid({"simulator": true} | ranked, times, 3),
    "Futures by rising surprise, each with its PSNR against the simulator.",
    fps=10,
)


# %%
def points(result):
    scores = {n: f"best_of_{n}" if n > 1 else "psnr" for n in COUNTS}
    return [Point(arm, n, arm, score) for arm in result.contenders for n, score in scores.items()]


pickers = search.only("oracle", "frozen", *rewards)
pickers.lines(points, "psnr", "candidates", "Clips differ a lot.", log=True, y="The pick's PSNR")
pickers.tables(["psnr", "best_of_4", "best_of_16", "faults", "seconds"])

# %% [markdown]
# The small JEPA again, with other windows. An arm's name has its window, context and stride.

# %%
sweep = [name for name in arms if name.startswith("small-jepa")]
search.only(*sweep).tables(["faults", "frozen", "best_of_16", "seconds"])

# %% [markdown]
# ## Does it pick truer physics?
#
# PSNR is kind to a future that stands still, so a gain in it need not be better physics. On the
# table we can ask the simulator instead. A puck is **placed** if it is within a disc's radius of
# the true one, and it counts only once the true one has moved, so a frozen frame earns nothing.
#
# The reward here is a small JEPA that each seed trains on the bots' matches. It stands in for
# V-JEPA 2, so we first ask whether it notices faults that are staged as a disc hits the puck.

# %%
on_table.figure(
    ["teleport", "vanish", "through", "frozen"],
    "A coin gets one half in each. A good reward is high in three, and low in the last.",
)


def picks(result):
    scores = {n: f"best_of_{n}" if n > 1 else "random" for n in COUNTS}
    kept = [Point("least surprising", n, "small-jepa", score) for n, score in scores.items()]
    return [*kept, Point("oracle", COUNTS[-1], "small-jepa", "oracle")]


caption = "One candidate is a random pick. The oracle is the most that any reward could get."
on_table.lines(picks, "random", "candidates", caption, log=True, y="Puck placed")
on_table.tables(["random", f"best_of_{COUNTS[-1]}", "oracle", "faults"])


# %%
def reading(result):
    pick, _, oracle, faults, _ = result.findings
    return (
        f"In the plot, the oracle gains {report.points(oracle.found)} over a random pick, so there "
        f"are truer futures to be found. The least surprising one gains {report.points(pick.found)}"
        f", where a win needs {100 * pick.above:g}. The panels above suggest why: this JEPA "
        f"notices only {faults.found.mean:.0%} of the staged faults, which is worse than a coin."
    )


on_table.explain(reading)


# %% [markdown]
# It finds a puck that vanishes less surprising than one that bounces, and it prefers a frozen
# picture to both. So it seems to measure how much happens, and not whether that is lawful. The
# verdict is therefore on our weak stand-in, and says nothing against the paper. It does show that a
# reward must be tested on staged faults before it is trusted to choose.
#
# ## Steering by the gradient
#
# We go back to the arena for the paper's other use of the reward.
#
# The reward needs a picture, and a latent that is being drawn is still part noise. But its path is
# taken to be straight, with the velocity $v$ and a time $1 - \tau$ still to go. So the model's best
# guess at the clean latent is $\hat z = z + (1 - \tau)\,v$. Decode that, and measure its surprise
# $r$. Surprise falls fastest against its gradient, so we take the gradient, scaled to unit size,
# off the velocity:
#
# $$v' = v_\varnothing + w\,(v - v_\varnothing) - s\,\nabla_z r / \mathrm{rms}(\nabla_z r).$$
#
# $v_\varnothing$ is the velocity with no past, and $w > 1$ is **context guidance**. This can be
# done latent by latent, or to a whole clip at once. Type a strength $s$, and see what too much
# does. The simulator is on the left.
#
# In the recorded arms that follow, `context 1.5` has $w = 1.5$, `every 2` takes the gradient at
# every second sampling step, and `whole` draws a whole clip at once, with a weaker model. Each arm
# draws one future, so nothing is chosen, and the table's PSNR is that future's.

# %%
def steered(strength):
    cfg = parse(Steering, {"scale": strength}, "the box")
    return beside(true, steer(model, past, clip.keys, predict, cfg, seed=seed)[0])


remote("steering", beside(past[0, -1], past[0, -1]), {"Steer": steered}, "0.1")

# %%
steering = [name for name, arm in arms.items() if "steering" in arm.prompt]
search.rollouts("Four clips, one after another.", steering)
search.only(*steering).tables(["psnr", "surprise", "seconds"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the arena's recorded run both JEPAs notice most staged faults, and both nearly always prefer
# the frozen picture. The small one's pick and its gradient both raise PSNR, and context guidance
# lowers it. We can't tell V-JEPA 2's pick from a random one, but it sees half the size that it was
# trained at.
#
# Surprise measures how predictable a video is, which is not the same as how right it is. A still or
# blurred future is predictable, and PSNR is kind to blur too. So read a gain in PSNR beside the
# frozen control. On the table, where we judge the physics itself, the pick gains nothing.
#
# The paper's videos are of real things, which V-JEPA 2 knows. Ours are small cartoons, in which the
# ball is a few of the tokens and the moving camera changes all of them.
#
# ## Exercises
#
# **1. Best of two.** Return the mean of `values` that best-of-2 gets, over all pairs of candidates.

# %%
pool = np.array([0.3, 0.1, 0.4, 0.2]), np.array([18.0, 19, 17, 21])
pairing = Exercise(
    *pool,
    expect=expected_best(*pool, 2),
    hint="`itertools.combinations` helps.",
    mistakes={
        "that is the oracle. A reward picks by cost, and cannot see the values.": (
            expected_best(-pool[1], pool[1], 2)
        ),
        "the lower cost wins.": expected_best(-pool[0], pool[1], 2),
    },
)


@pairing.check
def my_best(costs, values):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@pairing.solution
def solved_best(costs, values):
    pairs = [(a, b) for a in range(len(costs)) for b in range(a)]
    return np.mean([values[min(pair, key=lambda n: costs[n])] for pair in pairs])


# %% [markdown]
# **2. Best of sixteen.** Now return the mean over all subsets of `count` candidates, without
# `expected_best`. No two costs are equal. There are billions of ways to choose 16 of these 40, so
# you cannot list them, but `comb(n, k)` counts the ways to choose `k` of `n`.

# %%
from math import comb

many_costs, luck = np.random.RandomState(0).normal(size=(2, 40))
many_values = 20 - many_costs + luck
choosing = Exercise(
    many_costs, many_values, 16,
    expect=expected_best(many_costs, many_values, 16),
    hint="count the subsets that a candidate wins. Where must their other members come from?",
    mistakes={
        "a subset has no candidate twice, so draw without replacement.": 21.1563,
        "rank the candidates by their costs, and not by their values.": (
            expected_best(-many_values, many_values, 16)
        ),
        "the lowest cost wins.": expected_best(-many_costs, many_values, 16),
    },
)


@choosing.check
def my_best_of(costs, values, count):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@choosing.solution
def solved_best_of(costs, values, count):
    total = 0
    for cost, value in zip(costs, values, strict=True):
        costlier = int((costs > cost).sum())
        total += value * comb(costlier, count - 1)  # it wins if all the others cost more
    return total / comb(len(costs), count)
