# %% [markdown]
# # 7. Streaming
#
# A game must answer in a twentieth of a second, and go on for as long as you like. How does a model
# that was trained on short clips do that? After this chapter you can run it one latent at a time,
# prove that nothing is lost by that, and trade speed against quality.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the table's shipped model

# %%
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.inside import encode, on_table, velocity
from miralib.book.media import slider, video
from miralib.book.pictures import gallery
from miralib.book.plots import chain, grids, lines
from miralib.book.results import trends, verdict
from miralib.book.text import say, source
from miralib.data.video import tile
from miralib.kernels import plain
from miralib.layers import Cache
from miralib.layers.stack import window_mask
from miralib.loading import shipped
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.metrics.table.predictors import rollouts
from miralib.stream import Runtime, engine
from miralib.table import watching
from miralib.table.moments import frozen, moment_of, simulated, video_of
from miralib.table.scores import by_match, prediction
from miralib.world import flow

chapter = begin("07_streaming", scale, device, minutes={"smoke": 1, "cpu": 2})
model = miralib.load(weights or shipped("table"), chapter.device)
world, window = model.world.requires_grad_(False), model.world.cfg.stack.window


# %% [markdown]
# ## Never compute the past twice
#
# No latent depends on a later one. So the keys and values that time attention makes for a latent
# never change, and we can keep them in a **cache**. Attention only reaches back over a window of
# $W$ latents, so the cache needs $W$ slots, however long we play. It is a **ring**: latent $k$ goes
# to slot
#
# $$k \bmod W,$$
#
# on top of the one latent that has just left the window. After the first lap the slots are out of
# order, and that does no harm. Attention is a weighted sum over pairs of a key and a value, and a
# sum has no order. A key's place in time is in the key itself, since RoPE turns it before it is
# stored. Here is a ring by hand for one head, checked against attention over a whole clip.

# %%
def through_a_ring(queries, keys, values, window):
    """Attention over time for [T, d] each, which holds only `window` keys and values at once."""
    d, answers = keys.shape[1], []
    ring_k, ring_u = torch.zeros(2, window, d)
    for k, query in enumerate(queries):
        ring_k[k % window], ring_u[k % window] = keys[k], values[k]
        filled = min(k + 1, window)  # in the first lap, the other slots hold nothing yet
        answers.append((ring_k[:filled] @ query / d**0.5).softmax(0) @ ring_u[:filled])
    return torch.stack(answers)


toy = torch.randn(3, 10, 8, generator=torch.Generator().manual_seed(0))
at_once = plain.attend(*toy[:, None, None], window_mask(10, 4))[0, 0]
assert torch.allclose(through_a_ring(*toy, window=4), at_once, atol=1e-5)

# %% [markdown]
# The library keeps such a ring for every cell and every head of keys, in each layer of time
# attention. It masks the empty slots where we sliced them off, so that no shape ever changes.

# %%
source(Cache, plain.ring_attention)
step, slot = np.arange(3 * window), np.arange(window)[:, None]
grids(
    {"the latent in each slot": np.where(slot <= step, step - (step - slot) % window + 1, 0)},
    "latent that is being drawn",
    "slot",
    "The ring as time goes on. Brighter is newer. A step overwrites one slot, and moves nothing.",
)

# %% [markdown]
# A cache is a classic place for bugs that leave the video looking fine. So here is the test. We run
# a clip that is three windows long in one piece, as in training. Then we run it one latent at a
# time through the ring. The velocities must be the same.

# %%
z, keys = encode(model, unseen_clip(TEST_SEED + 4, 6 * window, model.size, game=model.game))
torch.manual_seed(0)
tau = torch.rand(z.shape[:2]).to(z)
whole = velocity(model, z, keys)(z, tau, 0 * tau)

previous, nobody = world.shifted(z), torch.zeros_like(keys[..., 0, 0])
cache, pieces = world.stack.new_cache(batch=1), []
for k in range(z.shape[1]):
    now = np.s_[:, k : k + 1]
    given = {"previous": previous[now], "keys": keys[now], "absent": nobody[now], "cache": cache}
    pieces.append(world(z[now], tau[now], 0 * tau[now], **given))
    cache.advance()
gap = (torch.cat(pieces, dim=1) - whole).abs().max().item()
assert gap < 1e-3
say(f"The largest difference is {gap:.0e}. The ring holds {cache.rings.nbytes / 1e3:,.0f} kB.")

# %% [markdown]
# ## One step of play
#
# A stream is first **primed**: real frames are encoded, and run through the model to fill its
# cache. From then on it sees only keys. A latent is drawn in a few passes, and decoded. The next
# step runs it once more, to write it into the cache. The decoder has a ring of its own.

# %%
chain(
    ["noise", f"{model.sampling.steps} passes\nto draw", "1 pass\nto remember", "decode", "queue"],
    "One step makes two frames at once. A short queue lets the screen show them evenly spaced, and "
    "makes the model wait when it is ahead.",
    back=(2, 1, "the cache"),
)
source(engine.draw, engine.remember)

# %% [markdown]
# The passes need not be evenly spaced in flow time. The choices that matter are made near the
# noise, where chapter 4's paths bend. So the **linear-quadratic schedule** takes short, equal steps
# up to a **knee**, and then ever longer ones.

# %%
schedules = {n: flow.linear_quadratic(n, knee=0.1) for n in (2, 4, 8)}
lines(
    {f"{n} steps": (range(n + 1), times) for n, times in schedules.items()},
    "passes done",
    "flow time τ",
    f"Schedules with their knee at 0.1. The model's is at {model.sampling.knee:g}.",
)


# %% [markdown]
# ## What does a pass buy?
#
# We can change the sampling settings freely, with no new training. This cell times a step on your
# machine, and shows where each setting gets in two seconds. Those seconds include a slow first
# step, which the next section explains, so a long match runs faster.

# %%
def sampling(**changes):
    return replace(model, sampling=replace(model.sampling, **changes))


def watch(stream, seconds):
    """[P, T, H, W, 3], with the model playing all four players."""
    keys, everybody = np.zeros((model.players, len(model.key_names)), bool), range(model.players)
    steps = round(seconds * model.fps / 2)
    return np.concatenate([stream.step(keys, everybody) for _ in range(steps)], axis=1)


rates, ends = {}, {}
for n in (1, 2, 3, 4, 8):
    stream, began = sampling(steps=n).start(seed=0), time.perf_counter()
    frames = watch(stream, seconds=2)
    rates[n], ends[f"steps: {n}"] = frames.shape[1] / (time.perf_counter() - began), frames[:, -1]
lines(
    {"this machine": (list(rates), list(rates.values())), "real time": ([1, 8], [model.fps] * 2)},
    "sampling steps",
    "frames a second, four views decoded",
    f"Speed on {chapter.device.type}, in {model.runtime.precision}. The flat line is real time.",
)
slider("sampling", {label: tile(views[:, None])[0] for label, views in ends.items()})
gallery(
    {f"view {p}": [views[p] for views in ends.values()] for p in (0, 2)},
    list(ends),
    "Two seconds after the kickoff. Each setting plays another match, so compare how round and how "
    "sharp the bodies are.",
)

# %% [markdown]
# ## The same, but faster
#
# Play runs the code above, but not by Python. The first step is **recorded**: every operation on a
# tensor is noted, as the modules make it. Later steps **replay** that list on the same memory. The
# list leaves out what nothing reads, so the pass that remembers a latent stops at the last ring.
# That pass and the next latent's first share their matrix products. And the small operations
# between two products are fused into one **kernel**, which is chapter 8's subject. The
# **reference** does none of this. Here both draw the same match.

# %%
rates, made = {}, {}
for kernels in ("reference", "auto"):
    stream = replace(model, runtime=Runtime(kernels=kernels)).start(seed=0)
    watch(stream, seconds=0.1)  # the first step is recorded
    began = time.perf_counter()
    made[kernels] = watch(stream, seconds=1).astype(int)
    rates[kernels] = model.fps / (time.perf_counter() - began)
gap = np.abs(made["auto"] - made["reference"]).mean()
assert gap < 0.1
say(
    f"In fp32 the reference makes {rates['reference']:.0f} frames a second, and the replay "
    f"{rates['auto']:.0f}. Their pixels differ by {gap:.4f} levels of 255 on average."
)

# %% [markdown]
# A replay is used only while it equals the code. Add a hook, or a function of your own, and the
# stream goes back to running the modules. To see that, we **fork** a stream: the copy goes on from
# the same moment with the same noise, so any difference is the hook's.

# %%
stream = model.start(seed=0)
usual = watch(stream.fork(), seconds=0.5)
with world.stack.blocks[1].mlp.register_forward_hook(lambda layer, inputs, output: 0 * output):
    hooked = watch(stream.fork(), seconds=0.5)
assert np.array_equal(watch(stream, seconds=0.5), usual) and not np.array_equal(hooked, usual)
gallery(
    {"as trained": usual[:, -1], "with the hook": hooked[:, -1]},
    [f"view {n}" for n in range(model.players)],
    "Half a second after a fork. The hook silences the second block's feed-forward layer.",
)

# %% [markdown]
# ## Experiment: should the past be noised?
#
# `remember` puts a latent into the cache with a little noise on it, and tells the model so. This is
# chapter 4's context noise. The paper finds that with a pretrained codec it makes no difference. We
# prime on unseen matches and press the true keys. On the table each body has a colour of its own,
# so we can find it in a drawn frame. It is **placed** if it is within a disc's radius of where the
# simulator has it.

# %%
model = on_table(model)
count = chapter.pick(smoke=2, cpu=48, gpu=128)
starts = [moment_of(TEST_SEED + n) for n in range(count)]
HORIZONS = (0.5, 1, 2)


def placed(predictor):
    """[matches, horizons]: the percentage of the four players and the puck that are placed."""
    found = {name: by_match(x) for name, x in prediction(predictor, starts, HORIZONS).items()}
    counts = [4 * found[f"players_placed_{t:g}s"] + found[f"puck_placed_{t:g}s"] for t in HORIZONS]
    return 100 / 5 * np.stack(counts, axis=1)


levels = sorted({0, 0.2, model.sampling.context_noise})  # with the model's own
curves = {f"context noise {x:g}": placed(rollouts(sampling(context_noise=x))) for x in levels}
trends(
    chapter,
    HORIZONS,
    curves | {"the simulator": placed(simulated), "last frame, frozen": placed(frozen)},
    "time into the rollout (s)",
    "bodies placed (%)",
    "Prediction gets harder with time. The frozen frame knows nothing of motion.",
    within=(0, 100),
)
verdict(
    chapter,
    (curves["context noise 0.2"] - curves["context noise 0"])[:, -1],
    paper="With a pretrained codec, quality is flat in the level of context noise (Figure 10, by "
    "gFID, up to 12 s).",
    ours="Bodies placed at 2 s with context noise 0.2, minus those with none",
    unit="points",
    above=-5,
    below=5,
)

# %% [markdown]
# ## Does it last?
#
# After a few seconds no true frame is left to compare with. But a rollout has two typical ways to
# die, and both can be counted. It may lose a body, or grow a second one. Or it may freeze. So we
# let the model play all four players, and ask ten times a second whether each of the five bodies
# is there exactly once, and whether the puck is moving.

# %%
seconds = chapter.pick(smoke=2, cpu=60, gpu=300)
absent = [start.given(None) for start in starts[: chapter.pick(smoke=2, cpu=6, gpu=16)]]
ends = np.linspace(0, seconds, chapter.pick(smoke=2, cpu=5, gpu=10) + 1)
shares = {}
for name, predictor in {"the model": rollouts(model), "the bots": simulated}.items():
    seen = watching.watch(predictor, absent, seconds)
    states = [seen.between(*stretch).state() for stretch in pairwise(ends)]
    for key, words in {"five_there": "five bodies", "puck_moving": "puck moving"}.items():
        shares[f"{words}: {name}"] = 100 * np.stack([by_match(x[key]) for x in states], axis=1)
trends(
    chapter,
    ends[1:],
    shares,
    "end of a stretch of the rollout (s)",
    "share of the stretch (%)",
    "A dead rollout would fall to zero on one of the two. The puck rests at each kickoff.",
    within=(0, 100),
)
last = range(max(seconds - 5, 0) * model.fps, seconds * model.fps)
video(tile(video_of(rollouts(model), absent[:1], last)[0]), "The end of the first rollout.")

# %% [markdown]
# ## What this means, and what it does not show
#
# Streaming is exact: it computes what training computed, at a cost that does not grow. Its price is
# memory of another kind. Whatever has been out of sight for longer than the model can reach back is
# gone. The table was designed so that nothing is: even its clock is a light on the rail. In the
# arena a model with no guide loses the score, and the cars behind it.
#
# Context noise has less to do in our model than in the paper's, because the previous latent comes
# in by a side door, which that noise does not touch. So a flat result here is weak support for the
# paper's. And our counts only rule out two deaths. Five discs that drift through each other would
# pass both, so watch the video.
#
# You have now seen every part of the paper's model. To train them yourself, run
# `miralib train --game table --out my-model`, and set `weights` to that folder in a chapter's first
# cell. Chapter 8 looks inside the kernels.
#
# ## Exercises
#
# **1. The ring.** Latents 0 to `k` have been written to a ring of `window` slots, and `k` is past
# the first lap. Return the number of the latent in each slot.

# %%
held = torch.zeros(5)
for k in range(13):
    held[k % 5] = k
slots = Exercise(
    12,
    5,
    expect=held,
    hint="latent k is in slot k % window.",
    mistakes={
        "those are the right latents in order of age, but a ring never moves them.": (
            held.sort().values
        ),
        "the slots after latent k's still hold latents of the lap before.": [10, 11, 12, 13, 14],
        "latent k itself has been written too.": [10, 11, 7, 8, 9],
    },
)


@slots.check
def my_slots(k, window):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@slots.solution
def solved_slots(k, window):
    return [k - (k - slot) % window for slot in range(window)]


# %% [markdown]
# **2. A budget.** A pass of the world model takes `pass_ms`, and decoding a latent `decode_ms`.
# Return the most sampling steps that still give 20 frames a second.

# %%
budget = Exercise(
    12,
    25,
    expect=5,
    hint="list all that happens in one step of play, and count the frames that it makes.",
    mistakes={
        "one more pass is needed, to write the latent into the cache.": 6,
        "a step makes two frames, so it has twice that time.": lambda steps: steps in (1, 2),
        "the latent must also be decoded within the step.": 7,
    },
)


@budget.check
def my_steps(pass_ms, decode_ms):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@budget.solution
def solved_steps(pass_ms, decode_ms):
    return (100 - decode_ms) // pass_ms - 1


# %% [markdown]
# **3. Stream a stack.** A toy model has `layers` layers of time attention and no weights. A layer
# uses its input $h$ `[d]` as query, key and value, and its output is $h$ plus the attention over
# the last `window` latents. `whole_clip` runs it as in training.
#
# Now run it as in play. `calls` is a list of pairs `(k, h)`: the number of a latent, and the input
# to the first layer. As in sampling, a latent may be run several times in a row, and later latents
# must see only its last run. Return the last layer's output for every call, `[calls, d]`. Keep no
# more than `window` vectors for each layer, and never run an earlier latent again.

# %%
def whole_clip(inputs, layers=2, window=3):
    """The output for the last of a list of latents' inputs."""
    h = torch.stack(inputs)[None, None]
    for _ in range(layers):
        h = h + plain.attend(h, h, h, window_mask(len(inputs), window))
    return h[0, 0, -1]


torch.manual_seed(0)
calls = [(k, 0.5 * torch.randn(4)) for k in (0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 6)]
so_far = [calls[: n + 1] for n in range(len(calls))]
clips = [list(dict(some).values()) for some in so_far]  # the last run of each latent
stacked = Exercise(
    calls,
    2,
    3,
    expect=torch.stack([whole_clip(clip) for clip in clips]),
    hint="start from `through_a_ring`. What does the second layer need to know of the past?",
    mistakes={
        "each call takes a new slot. Another run of the same latent must overwrite the last one.": (
            torch.stack([whole_clip([h for _, h in some]) for some in so_far])
        ),
        "the empty slots get attention. A key of zeros has a score of 0, and so a weight.": (
            torch.stack([whole_clip([torch.zeros(4)] * 2 + clip) for clip in clips])
        ),
        "you keep only the first layer's inputs. The second layer's depend on older latents, so "
        "each layer needs a ring of its own.": (
            torch.stack([whole_clip(clip[-3:]) for clip in clips])
        ),
    },
)


@stacked.check
def my_stream(calls, layers, window):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@stacked.solution
def solved_stream(calls, layers, window):
    d, outputs = len(calls[0][1]), []
    rings = torch.zeros(layers, window, d)
    for k, h in calls:
        for ring in rings:
            ring[k % window] = h  # the layer's input. Another run of latent k overwrites it.
            seen = ring[: k + 1]
            h = h + (seen @ h / d**0.5).softmax(0) @ seen
        outputs.append(h)
    return torch.stack(outputs)  # each layer reaches window - 1 latents further back than the last
