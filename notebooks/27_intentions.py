# %% [markdown]
# # 27. Intentions
#
# Keys say which motor to run. A sentence says what you want. Can a world model be steered by words?
# After this chapter you can build such a model for a drone, and improve it on its own videos, as
# *AirScape* (Zhao et al., 2025) does.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
rerun = False  # train every arm here, which takes hours at "cpu" scale
seed = 0
intention = "rise and turn left"

# %%
from itertools import islice

import numpy as np
import torch

import miralib
from miralib import intentions
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.media import remote, video
from miralib.book.pictures import gallery, labelled_grid
from miralib.book.plots import lines
from miralib.book.text import source, table
from miralib.intentions import clips, critics, drone, words
from miralib.intentions.judge import trials
from miralib.intentions.pilot import classifier_free
from miralib.intentions.training import SelfPlay

chapter = begin("27_intentions", scale, device, minutes={} if rerun else {"smoke": 0.4, "cpu": 0.5})
model = miralib.load(device=chapter.device, guide=False)
flying = Ablation(chapter, "intentions", rerun, seed, model)

# %% [markdown]
# ## Clips and captions
#
# A drone has six degrees of freedom: it moves along three lines and turns about three axes. Its
# video is cut into clips of 0.8 s. Those that stand still or have a cut in them are dropped, and
# the rest are captioned from their true motion.

# %%
examples = list(islice(clips.flown(seed), 3))
gallery(
    {f"clip {n + 1}": example.frames[::4] for n, example in enumerate(examples)},
    [f"{frame / 20:.1f} s" for frame in range(0, drone.FRAMES, 4)],
    "Three examples. Their captions are below.",
)
table(["Clip", "Caption", "Expanded"], [(n + 1, *x.captions[::2]) for n, x in enumerate(examples)])
source(clips.usable)


# %% [markdown]
# Your own videos have no true motion. `clips.from_videos` has a vision-language model caption them:
# see [the manual](../docs/papers.md#intentions).
#
# ## Phase 1: words in the place of keys
#
# A frozen text encoder reads the sentence one clause at a time, and the sum goes to AdaLN where the
# keys did. The network is the game's, but it learns only how a latent differs from the last.
#
# In a tenth of the clips the sentence is withheld. So the model knows two velocities, with the
# words and without, and **classifier-free guidance** goes $w$ times as far from one to the other:
#
# $$v = v_\varnothing + w\,(v_\text{words} - v_\varnothing).$$
#
# Why does a large $w$ make the model obey? In $z = \tau z_1 + (1 - \tau) z_0$ the noise $z_0$ is
# Gaussian, so the density $p$ of $z$ has $\nabla \ln p(z) = -\mathbb E[z_0 \mid z] / (1 - \tau)$.
# The velocity is the mean of $z_1 - z_0 = (z - z_0) / \tau$, and therefore
# $v = (z + (1 - \tau) \nabla \ln p) / \tau$. That holds with the words and without. By Bayes' rule,
# $p(z \mid \text{words}) / p(z)$ is proportional to $p(\text{words} \mid z)$, so
#
# $$v_\text{words} - v_\varnothing = \frac{1 - \tau}{\tau}\, \nabla \ln p(\text{words} \mid z).$$
#
# The difference points to where a classifier would be surer of the sentence, though we never
# trained one. Guidance multiplies that push by $w$.
#
# We try it on the toy of [chapter 21](21_steps.ipynb), whose velocities are known exactly. The data
# is $1$ for a drone that rises and $-1$ for one that sinks, and the sentence is "rise".

# %%
def with_words(z, tau):
    return (1 - z) / (1 - tau)


def without_words(z, tau):
    return (torch.tanh(tau * z / (1 - tau) ** 2) - z) / (1 - tau)


def both(z, tau, delta):
    """The library asks for the two velocities in one batch."""
    return torch.stack([with_words(z[0], tau), without_words(z[1], tau)])


times, paths = np.linspace(0, 1, 33).tolist(), {}
for w in (0, 1, 3):
    path = [torch.tensor(-0.4)]
    for tau in times[:-1]:
        told, untold = with_words(path[-1], tau), without_words(path[-1], tau)
        path.append(path[-1] + (untold + w * (told - untold)) / 32)
    half_way = classifier_free(w, both, path[0].repeat(2), times[:17], ())[0]
    assert torch.isclose(path[16], half_way, atol=1e-4)
    paths[f"w = {w}"] = times, torch.stack(path)
lines(paths, "flow time τ", "z", "With no words this noise ends at -1. A larger w rises sooner.")

# %% [markdown]
# The drone's model is sampled in the same way.

# %%
source(classifier_free)
pilot = intentions.load(model=model)
first = drone.view(drone.under_way(seed), np.array([-600, -2200, 700, 1.2, -0.3, 0]))
strengths = 0, 1, 1.5, 3
tries = {f"w = {w}": pilot.imagine(first, intention, seed=seed, guidance=w) for w in strengths}
video(
    labelled_grid(tries, [f"{frame / 20:.1f} s" for frame in range(drone.FRAMES)], 4),
    "One intention, at four strengths. At 0 the model does not read it.",
    fps=10,
)

# %% [markdown]
# ## Fly it yourself
#
# Type what the drone should do, and press Enter. It knows forward and back, left and right, up and
# down, turning, looking up and down, and rolling. Fly on, and the picture melts as the first view
# leaves it.

# %%
seen = [first]


def fly(text, start):
    frames = pilot.imagine(start, text, seed=seed)
    seen[0] = frames[-1]
    return frames


buttons = {
    "Fly": lambda text: fly(text, first),
    "Fly on from here": lambda text: fly(text, seen[0]),
}
remote("drone", first, buttons, intention, words.remark)

# %% [markdown]
# ## Phase 2: self-play
#
# The model makes up an intention, says it in several ways, and draws each with several seeds. A
# **critic** rates every try: does it do what was asked, do things keep their shapes, is it smooth,
# and is its perspective right? The model trains on the winners, and begins again.

# %%
source(SelfPlay.winners)

# %% [markdown]
# All of that rests on the critic, so test it first. It is shown a real flight and a spoilt one, and
# should prefer the real one. A coin gets one half. We test two critics: **SmolVLM**, a small
# vision-language model, and the **motion critic**, a small network that was trained on true motions
# and spoilt videos. The verdict below the tables is that of the whole experiment, which the next
# section describes.

# %%
names = [name for name, arm in flying.experiment.arms.items() if "critic" in arm.prompt]
flying.only(*names).tables([f"critic_{name}" for name in critics.CRITERIA])

# %% [markdown]
# ## The experiment
#
# The test flights are asked for in wordings that no training used. No network judges them. The
# simulator films the intended motion and twelve rivals, and a video is **aligned** if the intended
# one is the nearest to it. The paper has people judge this, and calls the share of aligned videos
# IAR.
#
# `phase 1` has had no self-play, and `longer` gets as many further updates as `self-play`, but on
# real flights. The last two arms are the self-play model again, asked in the wordings of training
# (`taught words`) or told nothing (`no words`).

# %%
arms = [name for name in flying.experiment.arms if name not in names]
flying.rollouts("Six flights, one after another. Their sentences are below.", arms, columns=3)
six = trials(flying.experiment.matches[0], 2 * [*drone.FAMILIES])
starts = [f"{(n * drone.FRAMES + 1) / 20:.1f} s" for n in range(len(six))]
table(["From", "Sentence"], zip(starts, [x.intention.text for x in six], strict=True))
pilots = flying.only(*arms, "real", "frozen")
pilots.figure(
    ["aligned", "frames", "clips"], "Compare each with the frozen frame's line."
)
pilots.tables(["aligned", *drone.FAMILIES, "frames", "clips"])

# %% [markdown]
# ## What this means, and what it does not show
#
# In the recorded run the drone does as it is told in about seven flights of ten, where our target
# is eight. The interval is too wide for a verdict on that. New wordings cost most in rotations. The
# model's frames are blurred, so a frozen real frame is nearer to the true frames, and the model
# beats it only in motion. Self-play changes nothing that we can measure, although its critic,
# unlike SmolVLM, can tell a motion from its opposite.
#
# Our drone has twelve simple motions and their pairs, and our sentences come from templates. The
# paper's has real cities, and intentions such as "follow the white car". A word that the captions
# never used works only as far as the text encoder puts it near one that they did.
#
# Self-play cannot teach what no try ever does. It can only make the model's better tries more
# common.
#
# ## Exercises
#
# **1. The best that a critic can do.** Each try is aligned with the chance `p`. Return the share of
# aligned winners, if a perfect critic picks from `tries`.

# %%
hoping = Exercise(
    0.4, 3,
    expect=0.784,
    hint="when is there no good try to pick?",
    mistakes={
        "that is the chance that no try is aligned.": 0.216,
        "that is the chance that some try is not aligned.": 0.936,
        "that is the expected number of aligned tries, which can exceed 1.": 1.2,
    },
)


@hoping.check
def my_share(p, tries):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@hoping.solution
def solved_share(p, tries):
    return 1 - (1 - p) ** tries


# %% [markdown]
# **2. A critic that errs.** This critic approves an aligned try with the chance `hit`, and any
# other with the chance `false_alarm`, each independently. The winner is drawn at random from the
# approved tries, or from all `tries` if none is approved. Suppose that training works perfectly, so
# that the share of aligned winners becomes the model's next `p`. Return `p` after so many `rounds`,
# exactly and with no simulation. Then see what happens if `hit` equals `false_alarm`.

# %%
improving = Exercise(
    0.2, 3, 0.7, 0.4, 4,
    expect=0.5771,
    hint="split into two cases: the critic approves some try, or it approves none.",
    mistakes={
        "sometimes the critic approves no try, and there is still a winner.": 0.701,
        "tries that were all turned down are less often aligned than a fresh one.": 0.6431,
        "that is one round. Each round starts from the last one's result.": 0.2739,
    },
)


@improving.check
def my_self_play(p, tries, hit, false_alarm, rounds):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@improving.solution
def solved_self_play(p, tries, hit, false_alarm, rounds):
    for _ in range(rounds):
        approved = p * hit + (1 - p) * false_alarm  # the chance for one try
        none = (1 - approved) ** tries
        if_approved = p * hit / approved  # the chance that such a try is aligned, by Bayes' rule
        if_refused = p * (1 - hit) / (1 - approved)
        p = (1 - none) * if_approved + none * if_refused
    return p
