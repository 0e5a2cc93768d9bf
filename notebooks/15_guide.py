# %% [markdown]
# # 15. The guide
#
# The paper's model keeps track of the ball by itself. Our model of the arena is a thousand times
# smaller, and does not. What is the least help that makes its match playable? After this chapter
# you can watch the guide think, switch it off, and say which of its parts the errors come from.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
from dataclasses import replace

import numpy as np
import torch

import miralib
from miralib import bodies
from miralib.arena import Match
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.inside import encode
from miralib.book.media import video
from miralib.book.pictures import beside, gallery
from miralib.book.plots import chain
from miralib.book.results import trends
from miralib.book.text import source
from miralib.data import record
from miralib.data.video import tile
from miralib.guide import Guide
from miralib.guide.sketch import seen
from miralib.metrics.clips import CONTEXT, TEST_SEED
from miralib.world.conditioning import keys_by_latent

chapter = begin("15_guide", scale, device, minutes={"smoke": 0.3, "cpu": 1})
model = miralib.load(weights, chapter.device)
if model.guide is None:
    raise miralib.MiraError("This model has no guide. Leave `weights` at None for the shipped one.")
guide = model.guide.requires_grad_(False)

# %% [markdown]
# ## The idea: move numbers, then draw them
#
# A ball is a handful of a latent's values, and the flow loss hardly notices if it fades. As a
# **state** $s_k$, a list of positions, velocities and angles, it cannot fade. And a network that
# only moves a state is so small that it learns from half a day of play in minutes. So we split the
# work:
#
# $$s_0 = \text{track}(z_{\le 0}, a_{\le 0}), \qquad s_{k+1} = \text{move}(s_k, a_k), \qquad
# z_{k+1} \sim p_\theta(z_{k+1} \mid z_{\le k}, a_{\le k}, s_{k+1}).$$
#
# Three parts do the tracking. The **reader** estimates the state from each latent, to about a
# pixel. The **lens** sharpens that against the frames themselves. The **tracker** weighs those
# estimates against what the **dynamics**, which do the moving, predict. The **driver** chooses keys
# for the cars that nobody plays.
#
# The result is a learned shared state with a learned renderer, as in Agora-1 and MultiGen. This is
# not in the paper, and it has a price. The guide is *taught* with the simulator's true states,
# which a recording of a real game may lack. In play it gets only pixels and keys.

# %%
chain(
    ["frames", "reader, lens\nand tracker", "dynamics\nand driver", "sketch", "transformer"],
    "The reader, the lens and the tracker run once, on the frames that prime a stream. Then the "
    "dynamics move the state, and the driver presses the keys of absent players.",
)
source(Guide.step)


# %% [markdown]
# ## With it, and without
#
# The transformer was trained both with and without a state, so the same weights play either way.

# %%
def watch(variant, seconds):
    """[P, T, H, W, 3], with the model driving all cars from the kickoff."""
    stream, keys = variant.start(seed=0), np.zeros((4, len(miralib.KEYS)), bool)
    return np.concatenate([stream.step(keys, range(4)) for _ in range(10 * seconds)], axis=1)


seconds = chapter.pick(smoke=1, cpu=10, gpu=20)
runs = {"guided": watch(model, seconds), "alone": watch(replace(model, guide=None), seconds)}
video(beside(*map(tile, runs.values())), "Left: with the guide. Right: the transformer alone.")
gallery(
    {name: views[:, views.shape[1] // 3] for name, views in runs.items()},
    ["Blue", "Cyan", "Orange", "Pink"],
    f"The four views after {seconds / 3:.1f} s. Ask of each row whether they show one match.",
)


# %% [markdown]
# ## The sketch
#
# The transformer is not handed coordinates, which it would take days to learn to project. Each
# token gets a **sketch**: a learned code for the spot on the floor or the walls that its rays meet,
# and a soft blob wherever a body covers it. The camera's geometry is given, and all looks are
# learned. A distant car is smaller than a token, so the decoder gets the same kind of hint at the
# resolution of pixels, its **marks**. Below we move the ball in the state, and change nothing else.

# %%
def with_ball_at(x, z):
    """Blue's view a moment after the kickoff, if the guide believed the ball to be elsewhere."""
    stream, keys = model.start(seed=0), np.zeros((4, len(miralib.KEYS)), bool)
    for _ in range(3):
        state = stream.state
        state[0, :6] = x, 0, z, 0, 0, 0
        stream.state = state
        views = stream.step(keys)
    return views[0, -1]


places = {"as it is": (0, 0.24), "to one side": (-1.2, 0.24), "the other": (1.2, 0.24)}
places["in the air"] = (0, 0.9)
gallery(
    {"Blue": [with_ball_at(*place) for place in places.values()]},
    list(places),
    "The picture follows the state.",
)

# %% [markdown]
# ## A goal
#
# The dynamics learn when the ball has gone in. What follows is a rule that the guide is given: the
# goal counts, the last seconds are shown again, and play restarts. The networks draw all of it,
# digits included. Here we shoot the ball at Orange's goal by writing its state.

# %%
stream, keys = model.start(seed=0), np.zeros((4, len(miralib.KEYS)), bool)
state = stream.state
state[0, :6] = 0, 3.0, 0.5, 0, 2.0, 0
stream.state = state
latents = chapter.pick(smoke=4, cpu=35, gpu=35)
shot = np.concatenate([stream.step(keys) for _ in range(latents)], axis=1)
times = np.linspace(0, shot.shape[1] - 1, 6).astype(int)
gallery(
    {"Blue": shot[0, times], "Orange": shot[2, times]},
    [f"{frame / model.fps:.1f} s" for frame in times],
    "Both views keep the same score and clock, and the clock waits during the replay.",
)

# %% [markdown]
# ## Experiment: where do its errors come from?
#
# Two things can go wrong. The guide may misread the state that it starts from, or move it wrongly.
# We can tell them apart, because the simulator knows the true state. On unseen matches we run the
# dynamics twice with the true keys: from the state that was read, and from the true one.

# %%
AHEAD = 20  # latents


def errors(seed):
    """The ball's and the cars' distance from the truth [AHEAD + 1], for each start."""
    match = Match(seed)
    while match.frame < 30:  # past the countdown, and before anybody can have scored
        match.step()
    twin, truth, rows = match.branch(), [], []
    clip = record(match, CONTEXT, model.size)
    z, keys = encode(model, clip)
    for _ in range(CONTEXT + 2 * AHEAD):
        truth.append(twin.bodies())
        rows.append(twin.bot_keys())
        twin.step()
    truth = torch.from_numpy(np.stack(truth[CONTEXT - 1 :: 2])).to(z)
    later = keys_by_latent(torch.from_numpy(np.stack(rows, 1)), 2)[CONTEXT // 2 :].to(keys)

    nobody = torch.zeros_like(keys[..., 0, 0])
    read = guide.track(z, keys, nobody, clip.frames[None])[1]
    found = {}
    for start, belief in {"read": read, "true": read._replace(state=truth[:1])}.items():
        states = [belief.state]
        for held in later:
            belief = guide.step(belief, held[None], nobody[:, 0], z.new_zeros(1, 4, 1))
            states.append(belief.state)
        gaps = bodies.UNIT * (torch.cat(states) - truth)[..., bodies.POSITION].norm(dim=-1).cpu()
        found |= {f"ball, {start} start": gaps[:, 0], f"cars, {start} start": gaps[:, 1:].mean(1)}
    return found


trials = [errors(TEST_SEED + n) for n in range(chapter.pick(smoke=2, cpu=32, gpu=128))]
trends(
    chapter,
    np.arange(AHEAD + 1) / 10,
    {name: np.stack([trial[name] for trial in trials]) for name in sorted(trials[0])},
    "time into the rollout (s)",
    "distance from the truth (units)",
    "The ball is 480 units across. Any gap between two starts is what misreading costs. Even from "
    "the true state the error grows, since each collision multiplies it.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# The lines for the two starts lie well inside each other's bands, so we cannot tell them apart.
# Both begin near zero and then grow. In these trials the error therefore comes from the dynamics,
# and hardly from misreading.
#
# A guided match is consistent because all four views are drawn from one state. That is built in. It
# did not emerge, and it says nothing for the paper's claim that a transformer can learn it. So the
# chapters on probes, attention and emergence judge the transformer alone.
#
# Nothing flows back from the picture to the state after priming. What the state leaves out, such as
# the boost pads and the ball's markings, is still up to the transformer, and it shows. The trials
# here all begin soon after a kickoff. `miralib evaluate` draws its clips from all over a match.
#
# ## Exercises
#
# **1. A view's own car.** `seen` arranges a state [5, fields] for the four views: each gets its own
# car, and then all five bodies. Return view 2's part, [6, fields].

# %%
kickoff = torch.from_numpy(Match(0).bodies())
view = Exercise(
    kickoff,
    expect=seen(kickoff)[2],
    hint="body 0 is the ball.",
    mistakes={
        "that is view 1's car. The cars begin at body 1.": seen(kickoff)[1],
        "the view's own car comes first.": seen(kickoff)[2].roll(-1, 0),
    },
)


@view.check
def my_view(state):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@view.solution
def solved_view(state):
    return torch.cat([state[3:4], state])


# %% [markdown]
# **2. Write a tracker.** One picture shows where a car is, roughly, and not how fast it goes. Take
# a car on a line. In step `k` its keys add `pushes[k]` to its velocity, and then the new velocity
# is added to its position. You have noisy `readings` of its position, before the first step and
# after each. Of all paths that obey the pushes, find the one with the least squared error from the
# readings. Return its last position and its last velocity.

# %%
readings = np.array([2.3, 3.6, 7.2, 10.4, 11.7, 13.3, 14.8])
pushes = np.array([1.0, 1, 0, -1, -1, 1])
tracking = Exercise(
    readings, pushes,
    expect=[14.9786, 1.9786],
    hint="work out how far the pushes alone move a car from rest. What is left is a line.",
    mistakes={
        "the pushes bend the path, so a straight line through the readings does not fit.": (
            [15.6214, 2.1929]
        ),
        "that is the state at the first reading, and the question asks for the last.": (
            [2.1071, 0.9786]
        ),
        "the last two readings are noisy. Use all of them.": [14.8, 1.5],
    },
)


@tracking.check
def my_tracker(readings, pushes):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@tracking.solution
def solved_tracker(readings, pushes):
    gained = np.concatenate([[0], np.cumsum(pushes)])  # the velocity that the keys have added
    moved = np.cumsum(gained)
    steps = np.arange(len(readings))
    speed, start = np.polyfit(steps, readings - moved, 1)
    return start + speed * steps[-1] + moved[-1], speed + gained[-1]
