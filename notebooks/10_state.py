# %% [markdown]
# # 10. The state probe
#
# The transformer is trained on pictures and keys. Does it know where the puck is? After this
# chapter you can read the state of the match out of its activations, and tell how much of that
# reading to believe.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
game = "table"  # or "arena"
weights = None  # the folder of a model of either game; None is the shipped model of `game`

# %%
import numpy as np
import torch

import miralib
from miralib.book import begin, minimap, table_marks
from miralib.book.exercise import Exercise
from miralib.book.media import slider, video
from miralib.book.pictures import beside, gallery
from miralib.book.plots import chain
from miralib.book.results import finding, trends, verdict
from miralib.book.text import source, table
from miralib.experiments.evidence import estimate
from miralib.game import game_of
from miralib.loading import shipped
from miralib.metrics.activations import plain
from miralib.metrics.clips import CONTEXT, TEST_SEED, unseen_clip
from miralib.metrics.state_probe import (
    PENALTIES,
    StateProbe,
    errors,
    fit,
    pool,
    read_state,
    rollout_features,
    state_errors,
    state_probes,
    true_states,
)

chapter = begin("10_state", scale, device, minutes={"smoke": 0.3, "cpu": 1.2})
model = plain(miralib.load(weights or shipped(game), chapter.device))
game, stride = game_of(model, "This chapter").name, model.codec.cfg.time_stride
ball, unit = ("puck", "pixels") if game == "table" else ("ball", "Unreal units")


# %% [markdown]
# ## The state
#
# The simulator keeps a **state** $s$. On the table it is twenty numbers: a position and a velocity,
# in two dimensions, for the puck and each of the four players. In the arena, as in the paper, it is
# fifty, because there is a third dimension and bodies rotate.
#
# We use the table, whose model has never been shown a state. Whatever we find in it, it has worked
# out from pictures. Here is one moment, marked with those numbers.

# %%
def marked(frames, read, truth):
    """A picture for each latent of `frames`, with the states that were `read` drawn on it."""
    if game == "table":
        return table_marks.annotated(frames, read)
    return minimap.annotated(frames, read, truth)


def clip_of(seed, latents):
    return unseen_clip(seed, CONTEXT + stride * latents, model.size, game=game)


latents = chapter.pick(smoke=2, cpu=20, gpu=40)
clip = clip_of(TEST_SEED + 4, latents)
known = true_states(clip)[stride - 1 : CONTEXT : stride]
gallery(
    {"": marked(clip.frames[:, :CONTEXT], known, known)[-1:]},
    ["the true state"],
    "This is how a perfect reading looks. In each view, a ring marks where the state puts a body. "
    "A line is half a second of its velocity.",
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
# In the arena that will do, because the whole picture changes as a camera moves. A view of the
# table always holds the same five discs, and a mean forgets *which* token held each. So there we
# also take a mean that weights each token by its column, and one by its row. That is the same trick
# as a centre of mass, and with it a linear $f$ is enough. In the arena $f$ has the paper's three
# layers.
#
# `plain` above gave us the transformer by itself. The arena's model has a guide, which *tells* it a
# state, and reading that back would prove nothing.

# %%
chain(
    ["latents\nand keys", "world model,\nfrozen", "means of\neach view", "probe", "state"],
    "Only the probe learns.",
)
source(pool)


# %% [markdown]
# A linear probe needs no gradient descent. Let each row of $X$ be the features of one moment, with
# each feature scaled to mean 0 and variance 1. Let that row of $S$ be its state, less the mean
# state. With many features and few moments, a plain fit learns noise, so we add a **penalty**
# $\lambda$ on large weights $W$. This is called **ridge regression**:
#
# $$\text{loss} = \lVert XW - S \rVert^2 + \lambda \lVert W \rVert^2.$$
#
# The gradient is $2X^\top (XW - S) + 2\lambda W$, and it is zero where
#
# $$(X^\top X + \lambda I)\, W = X^\top S.$$
#
# We solve that on seven eighths of the moments, and let the last eighth choose $\lambda$ for each
# number of the state. We try it on made-up features, which are a noisy mix of made-up states.

# %%
def linear_probe(features, states):
    """From [N, F] and [N, V], a function that reads states from new features."""
    centre, spread = features.mean(0), features.std(0, ddof=1)
    x, s, cut = (features - centre) / spread, states - states.mean(0), len(states) * 7 // 8
    xx, xs = x[:cut].T @ x[:cut], x[:cut].T @ s[:cut]
    fits = np.stack([np.linalg.solve(xx + penalty * np.eye(len(xx)), xs) for penalty in PENALTIES])
    best = np.square(x[cut:] @ fits - s[cut:]).mean(1).argmin(0)  # a penalty for each of V
    w = np.stack([fits[n, :, value] for value, n in enumerate(best)], 1)
    return lambda new: (new - centre) / spread @ w + states.mean(0)


rng = np.random.default_rng(0)
toy_states = rng.normal(size=(200, 20))
toy_features = toy_states @ rng.normal(size=(20, 60)) + rng.normal(size=(200, 60))
by_hand = linear_probe(toy_features, toy_states)(toy_features)

inputs, targets = torch.tensor(toy_features).float(), torch.tensor(toy_states).float()
library = fit(inputs, targets.view(200, 5, 4), hidden=0)  # five bodies, and no hidden layer
assert np.allclose(by_hand, library.read(inputs).reshape(200, 20), atol=1e-3)
source(StateProbe.forward)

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
# Nothing real reaches it after the first frames. The video has the real clip on the left and the
# rollout on the right, or one above the other in the arena.

# %%
source(rollout_features)
reading = read_state(model, probes, clip)
real = marked(clip.frames[:, CONTEXT:], reading.states["real"], reading.truth)
drawn = marked(reading.frames, reading.states["rollout"], reading.truth)
video(
    beside(real, drawn) if game == "table" else np.concatenate([real, drawn], axis=1),
    "First the probe on the real clip, and then on the rollout, at half speed. The rings come from "
    "the probe's numbers alone. Where a rollout leaves the true match, they should follow what the "
    "model draws.",
    fps=model.fps / stride / 2,
)
seconds = stride * np.arange(1, latents + 1) / model.fps
slider("rollout", {f"{time:.1f} s": picture for time, picture in zip(seconds, drawn, strict=True)})

# %% [markdown]
# ## Experiment: is the state in there, and does it last?
#
# An error means little alone, so we set three baselines beside it. The **mean
# state** is the best guess without looking. The probe of shuffled labels should do no better. And
# in a **frozen clip** the last real frame stays on screen while the keys go on. A rollout that
# cannot beat it has not moved the match the right way.
#
# Errors on the table are in pixels. The paper's and the arena's are in **Unreal units**, Rocket
# League's unit of length, which is about a centimetre.

# %%
count = chapter.pick(smoke=2, cpu=16, gpu=128)
others = (clip_of(TEST_SEED + n, latents) for n in range(count))
found = state_errors([read_state(model, probes, other, n) for n, other in enumerate(others)])
arms = {
    "real": "real clip",
    "rollout": "rollout",
    "frozen": "frozen clip",
    "shuffled": "shuffled labels",
    "mean": "mean state",
}
for measure, name in {"car_position": "a player", "ball_position": f"the {ball}"}.items():
    trends(
        chapter,
        seconds,
        {label: found[arm][measure] for arm, label in arms.items()},
        "time since the last real frame (s)",
        f"error in the position of {name} ({unit})",
        f"How far the probe puts {name} from the truth. The real clip shows the probe's own error, "
        "and the gap from there to the rollout is the model's.",
        within=(0, np.inf),
    )

# %%
measures = {
    "ball_position": f"The {ball}'s position ({unit})",
    "ball_velocity": f"The {ball}'s velocity ({unit} a second)",
    "car_position": f"A player's position ({unit})",
    "car_velocity": f"A player's velocity ({unit} a second)",
    "car_rotation": "A player's rotation (degrees)",
}
whole = {arm: {m: each.mean(1) for m, each in found[arm].items()} for arm in arms}
if chapter.scale != "smoke":
    rows = [[measures[m], *(f"{estimate(whole[a][m]):.1f}" for a in arms)] for m in whole["real"]]
    table(["Mean error, with its 95% interval", *arms.values()], rows)
verdict(
    chapter,
    whole["mean"]["ball_position"] - whole["rollout"]["ball_position"],
    paper="The ball's position can be read from the model's activations. In Rocket League, the "
    "error is 2,130 Unreal units with 100 million parameters and 1,448 with 5 billion (Figure 16).",
    ours=f"The {ball}'s error when guessing the mean state, minus that of the probe on rollouts",
    unit=unit,
)
gain = {m: estimate(whole["frozen"][m] - whole["rollout"][m]) for m in whole["real"]}
finding(
    chapter,
    f"Against the frozen clip, the rollout gains {gain['car_position']:+.1f} {unit} for a player "
    f"and {gain['ball_position']:+.1f} for the {ball}. Above zero, it moved them the right way.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# On the table the probe reads positions well, and velocities poorly: even on real clips, its error
# in a velocity is not far below that of the mean state. In a rollout the players stay near their
# true places, while the puck's error climbs towards the baselines.
#
# A probe gives a lower bound. What it finds is there. What it misses may be there too, lost in the
# means over a view, or out of reach of a probe that has seen so few moments. The table is the easy
# case, since every view shows every body. Set `game` to `"arena"` for the hard one, in which the
# probe must work out where a camera stands, where it points, and how large the ball looks from it.
#
# Nor does a probe show that the model *uses* what it holds. Any network that keeps the picture
# keeps the positions too. Showing use takes an intervention: change a cause, and see whether the
# effect follows. That is the subject of the next chapter.
#
# Last, a rollout may be a good match and still not the true one. One touch that goes another way
# sends the puck elsewhere, and the error then counts that against the model.
#
# ## Exercises
#
# **1. The puck's error.** You are given the positions that were read and the true ones, each
# `[latents, 5, dimensions]`. Return the distance between the two pucks for each latent.

# %%
dimensions = 2 if game == "table" else 3
pair = reading.states["rollout"], reading.truth
places = [states[..., :dimensions] for states in pair]
measuring = Exercise(
    *places,
    expect=errors(*pair)["ball_position"],
    hint="the puck is body 0.",
    mistakes={
        "those are squared distances.": errors(*pair)["ball_position"] ** 2,
        "that is the mean over the latents. Return one distance for each.": (
            errors(*pair)["ball_position"].mean()
        ),
    },
)


@measuring.check
def my_error(read, truth):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@measuring.solution
def solved_error(read, truth):
    return np.linalg.norm(read[:, 0] - truth[:, 0], axis=-1)


# %% [markdown]
# **2. An honest error.** Moments of one match are much alike, so a probe can score well by
# recognising the match. You are given `features` `[N, F]`, the puck's `places` `[N, 2]`, and the
# number of each moment's match. Read every moment with a probe `features @ w + b` that was fitted
# to all the *other matches*, by least squares with no penalty. Return the mean distance between the
# places that were read and the true ones. These features say nothing of the puck, so compare that
# with the error of a probe that has seen everything.

# %%
draws, match_of = np.random.RandomState(0), np.arange(8).repeat(5)
seen_features = draws.normal(size=(8, 5))[match_of] + 0.1 * draws.normal(size=(40, 5))
seen_places = draws.uniform(0, 40, (8, 2))[match_of] + draws.normal(size=(40, 2))
holding_out = Exercise(
    seen_features, seen_places, match_of,
    expect=29.0164,
    hint="fit once for each match. A column of ones gives `np.linalg.lstsq` a bias to fit.",
    mistakes={
        "each probe has seen the moments that it is tested on.": 5.9454,
        "the probe has seen other moments of the same match, which are nearly the same.": 6.8068,
        "the probe needs a bias, since the places are not centred on zero.": 38.9639,
    },
)


@holding_out.check
def my_honest_error(features, places, matches):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@holding_out.solution
def solved_honest_error(features, places, matches):
    x = np.column_stack([features, np.ones(len(features))])
    read = np.zeros_like(places)
    for match in np.unique(matches):
        test = matches == match
        read[test] = x[test] @ np.linalg.lstsq(x[~test], places[~test])[0]
    return np.linalg.norm(read - places, axis=1).mean()
