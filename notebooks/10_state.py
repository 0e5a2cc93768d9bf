# %% [markdown]
# # 10. The state probe
#
# The transformer is trained on pictures and keys. Does it know where the ball is? After this
# chapter you can read a map of the match out of its activations, and tell how much of that map to
# believe.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
import numpy as np

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.media import slider, video
from miralib.book.minimap import annotated, headings
from miralib.book.pictures import gallery
from miralib.book.plots import chain
from miralib.book.results import finding, trends, verdict
from miralib.book.text import source, table
from miralib.experiments.evidence import estimate
from miralib.metrics.activations import plain
from miralib.metrics.clips import CONTEXT, TEST_SEED, unseen_clip
from miralib.metrics.state_probe import (
    StateProbe,
    errors,
    pooled,
    read_state,
    rollout_features,
    state_errors,
    state_probes,
    true_states,
)

chapter = begin("10_state", scale, device, minutes={"smoke": 0.3, "cpu": 4})
model = plain(miralib.load(weights, chapter.device))
stride = model.codec.cfg.time_stride

# %% [markdown]
# ## Fifty numbers
#
# The simulator keeps a **state** $s$. For the ball and each of the four cars we take ten numbers
# from it: the position, the rotation as a quaternion, and the velocity. Lengths are in Unreal units
# (uu), which are about centimetres. Here is one moment, and the same moment drawn from those
# numbers alone.

# %%
latents = chapter.pick(smoke=2, cpu=20, gpu=40)
clip = unseen_clip(TEST_SEED + 4, CONTEXT + stride * latents, model.size)
known = true_states(clip)[stride - 1 : CONTEXT : stride]
gallery(
    {"": annotated(clip.frames[:, :CONTEXT], known, known)[-1:]},
    ["the true state"],
    "This is how a perfect reading looks. In each view, a ring marks where the state puts the ball "
    "and the other cars. On the map, a disc is what was read, its line is half a second of its "
    "velocity, and a ring is the truth.",
)

# %% [markdown]
# ## A probe
#
# A **probe** is a small network $f$ that learns to read something from the activations of a large
# one, which stays as it is. If it succeeds, the information was there. The paper takes the last
# layer's tokens $h$, averages each view's, and joins the four means:
#
# $$\hat s = f\!\left(\bar h^1, \dots, \bar h^4\right), \qquad
#   \text{loss} = \lVert \hat s - s \rVert^2.$$
#
# `plain` above gave us the transformer by itself. A model with a guide is *told* a state, and
# reading that back would prove nothing.

# %%
chain(
    ["latents\nand keys", "world model,\nfrozen", "a mean for\neach view", "probe", "50 numbers"],
    "Only the probe learns.",
)
source(pooled, StateProbe.forward)

# %% [markdown]
# The probe learns while the model reads *real* clips, whose state we know. A probe fits one set of
# weights only, so none comes with the book. The next cell fits it, which takes a minute or two the
# first time. It also fits a second probe to **shuffled labels**, the states of other moments. That
# one has nothing to learn, and shows what the probe can do by itself.

# %%
probes = state_probes(model, matches=chapter.pick(smoke=1, cpu=48, gpu=400))

# %% [markdown]
# ## Reading a rollout
#
# Now the model draws the future from the true keys, and the same probe reads its activations.
# Nothing real reaches it after the first frames.

# %%
source(rollout_features)
reading = read_state(model, probes, clip)
real = annotated(clip.frames[:, CONTEXT:], reading.states["real"], reading.truth)
drawn = annotated(reading.frames, reading.states["rollout"], reading.truth)
video(
    np.concatenate([real, drawn], axis=1),
    "Above: the probe on the real clip. Below: on the rollout. Half speed. The rings in the views "
    "come from the probe's numbers alone, cameras included, so a small error in a car's heading "
    "moves all the rings in its view.",
    fps=model.fps / stride / 2,
)
seconds = stride * np.arange(1, latents + 1) / model.fps
slider("rollout", {f"{time:.1f} s": picture for time, picture in zip(seconds, drawn, strict=True)})

# %% [markdown]
# ## Experiment: is the state in there, and does it last?
#
# An error in Unreal units means little alone, so we set three baselines beside it. The **mean
# state** is the best guess without looking. The probe of shuffled labels should do no better. And
# in a **frozen clip** the last real frame stays on screen while the keys go on. A rollout that
# cannot beat it has not moved the match the right way.

# %%
count = chapter.pick(smoke=2, cpu=16, gpu=128)
others = (unseen_clip(TEST_SEED + n, clip.keys.shape[1], model.size) for n in range(count))
found = state_errors([read_state(model, probes, other, n) for n, other in enumerate(others)])
arms = {
    "real": "real clip",
    "rollout": "rollout",
    "frozen": "frozen clip",
    "shuffled": "shuffled labels",
    "mean": "mean state",
}
for measure, name in {"car_position": "a car", "ball_position": "the ball"}.items():
    trends(
        chapter,
        seconds,
        {label: found[arm][measure] for arm, label in arms.items()},
        "time since the last real frame (s)",
        f"error in the position of {name} (uu)",
        f"How far the probe puts {name} from the truth. The real clip shows the probe's own error, "
        "and the gap from there to the rollout is the model's.",
    )

# %%
measures = {
    "ball_position": "Ball position (uu)",
    "ball_velocity": "Ball velocity (uu/s)",
    "car_position": "Car position (uu)",
    "car_velocity": "Car velocity (uu/s)",
    "car_rotation": "Car rotation (degrees)",
}
whole = {arm: {m: found[arm][m].mean(1) for m in measures} for arm in arms}
if chapter.scale != "smoke":
    rows = [[name, *(f"{estimate(whole[a][m]):.0f}" for a in arms)] for m, name in measures.items()]
    table(["Mean error, with its 95% interval", *arms.values()], rows)
verdict(
    chapter,
    whole["mean"]["ball_position"] - whole["rollout"]["ball_position"],
    paper="The ball's position can be read from the model's activations. The error is 2,130 uu "
    "with 100 million parameters and 1,448 uu with 5 billion, on a larger field (Figure 16).",
    ours="The ball's error when guessing the mean state, minus that of the probe on rollouts",
    unit="uu",
)
gain = {m: estimate(whole["frozen"][m] - whole["rollout"][m]) for m in measures}
finding(
    chapter,
    f"Against the frozen clip, the rollout gains {gain['car_position']:+.0f} uu for the cars and "
    f"{gain['ball_position']:+.0f} uu for the ball. Above zero, it moved them the right way.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# A probe gives a lower bound. What it finds is there. What it misses may be there too, lost in the
# mean over a view, or out of reach of a probe that has seen so few moments. To place the ball it
# must learn geometry: where a camera stands, where it points, and how large the ball looks from it.
#
# Nor does a probe show that the model *uses* what it holds. The walls tell where a car is, so any
# network that keeps the picture keeps that too. Showing use takes an intervention: change a cause,
# and see whether the effect follows. That is the subject of the next chapter.
#
# Last, a rollout may be a good match and still not the true one. One touch that goes another way
# sends the ball elsewhere, and the error then counts that against the model.
#
# ## Exercises
#
# **1. The ball's error.** Given what was read and the truth, each `[latents, 5, 10]`, return the
# distance between the two balls for each latent.

# %%
pair = reading.states["rollout"], reading.truth
measuring = Exercise(
    *pair, expect=errors(*pair)["ball_position"], hint="body 0, and its first three numbers."
)


@measuring.check
def my_error(read, truth):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@measuring.solution
def solved_error(read, truth):
    return np.linalg.norm(read[:, 0, :3] - truth[:, 0, :3], axis=-1)


# %% [markdown]
# **2. Which way does it face?** A unit quaternion $(u, w)$, with $u = (x, y, z)$, turns a vector
# $v$ into $v + 2\, u \times (u \times v + w v)$. A car's nose is its $x$ axis. For the cars' states
# `[4, 10]`, return where the noses point on the floor, as unit vectors `[4, 2]`.

# %%
cars = reading.truth[-1, 1:]
facing = Exercise(cars, expect=headings(cars), hint="numbers 3 to 6 are x, y, z and w.")


@facing.check
def my_noses(cars):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@facing.solution
def solved_noses(cars):
    u, w, v = cars[:, 3:6], cars[:, 6:7], np.array([1.0, 0, 0])
    nose = (v + 2 * np.cross(u, np.cross(u, v) + w * v))[:, :2]
    return nose / np.linalg.norm(nose, axis=-1, keepdims=True)
