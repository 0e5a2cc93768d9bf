# %% [markdown]
# # 6. Four players
#
# Four people look at one match from four places. What keeps the model from making up four
# different matches? After this chapter you can grow a model of one view into a model of four, hand
# any car to the model, and measure what the views tell each other.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the shipped model

# %%
from dataclasses import replace

import numpy as np
import torch

import miralib
from miralib.arena import CAR_NAMES
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.history import around_warm_start, history
from miralib.book.inside import ball_cover, encode, last_error, space_attention
from miralib.book.media import slider, video
from miralib.book.pictures import beside, gallery, overlay
from miralib.book.plots import chain, grids
from miralib.book.results import finding, scores, verdict
from miralib.book.text import say, source
from miralib.data.video import tile
from miralib.experiments.evidence import estimate
from miralib.keys import A, D, W
from miralib.metrics.attention import cross_view
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.world import WorldModel
from miralib.world.conditioning import KeyEmbedding, keys_by_latent
from miralib.world.transformer import warm_start

chapter = begin("06_players", scale, device, minutes={"smoke": 0.7, "cpu": 2})
model = miralib.load(weights, chapter.device, guide=False)  # the transformer alone, as in the paper
world = model.world.requires_grad_(False)

# %% [markdown]
# ## One tall picture
#
# The model has no map of the field and no list of cars. It has something simpler. The latents
# $z^p$ of the $P$ players are stacked into one tall grid, and drawn together:
#
# $$p_\theta\!\left(z^{1:P}_{k+1} \mid z^{1:P}_{\le k},\, a^{1:P}\right).$$
#
# Space attention spans that whole grid. So the token that draws the ball for Blue *can* look at the
# token that draws it for Orange. Nothing forces it to. It will only if that lowers the loss.

# %%
chain(
    ["four views", "the codec,\non each alone", "one tall grid", "world model", "four latents"],
    "The views meet only inside the world model.",
)
clip = unseen_clip(TEST_SEED + 4, 16, model.size)
gallery(
    {"one moment": clip.frames[:, -1]},
    CAR_NAMES,
    "These must stay in agreement. Find the ball, and each car, in every view that has it.",
)

# %% [markdown]
# ## Whose keys are these?
#
# A latent holds two frames, so it is given the two rows of keys that cause them. Each player's rows
# become one vector. The paper mixes the four vectors into one condition for all views, and lets the
# model work out whose keys move which view. The shipped model takes a short cut, `own_keys`: each
# view is conditioned on its own player, and hears of the others through attention.

# %%
source(keys_by_latent, KeyEmbedding.forward)


def drive(keys, absent, steps=10):
    """[P, 2 * steps, H, W, 3] from the kickoff, with the keys [P, 9] held."""
    stream = model.start(seed=0)
    return np.concatenate([stream.step(keys, absent) for _ in range(steps)], axis=1)


ahead = np.zeros((model.players, len(miralib.KEYS)), bool)
ahead[:, W] = True
straight, effects = drive(ahead, ()).astype(float), []
for player in range(model.players):
    turning = ahead.copy()
    turning[player, A] = True
    effects.append(np.abs(drive(turning, ()) - straight)[:, -1].mean((1, 2, 3)))
grids(
    {"change in the picture after 1 s": effects},
    "view, in the same order",
    "player who turns left",
    "Yellow is a large change. A turn swings the player's own camera, so the diagonal should stand "
    "out. In the other views, it should move one small car.",
    rows=CAR_NAMES,
)

# %% [markdown]
# ## The absent player
#
# In training, a player's keys are sometimes withheld, and a learned **absent** vector stands in for
# them. The model must still predict that player's view, so it has to guess what the bot would have
# done. In play we withhold keys on purpose, and the guess becomes an opponent.
#
# Absent is not the same as pressing nothing.

# %%
nothing = np.zeros_like(ahead)
idle, driven = drive(nothing, (), steps=30), drive(nothing, range(model.players), steps=30)
video(
    beside(tile(idle), tile(driven)),
    "Left: all four players press nothing, so the cars should roll to a stop. Right: all four are "
    "absent, so the model plays them.",
)

# %% [markdown]
# ## From one view to four
#
# A training step on four views costs four times as much. And most of what there is to learn, such
# as how the floor moves when you steer, shows in a single view. So the paper trains on one view
# first, and then carries the weights over. This is the **warm start**. It works because attention
# and RoPE have no weights that depend on the number of tokens.

# %%
source(warm_start)
single = WorldModel(replace(world.cfg, players=1), model.codec.cfg)
four = warm_start(single, players=4)
assert all(map(torch.equal, single.stack.parameters(), four.stack.parameters()))
one, all_four = (sum(p.numel() for p in m.parameters()) for m in (single, four))
say(f"The model of one view has {one:,} parameters. Three more views add {all_four - one:,}.")
history(
    weights,
    around_warm_start(weights),
    "flow matching loss",
    "The warm start. Look for any loss of progress where the colour changes. A recipe that "
    "changes the ball's weight there moves the loss by that alone.",
)

# %% [markdown]
# ## Experiment: do the views look at each other's ball?
#
# The paper shows that a token on the ball attends to the ball in the other views. We take the token
# that shows most of the ball, and see where its attention lands.

# %%
count = chapter.pick(smoke=12, cpu=48, gpu=128)
clips = [unseen_clip(TEST_SEED + n, 2 * world.cfg.stack.window, model.size) for n in range(count)]
covers = [ball_cover(model, clip) for clip in clips]


def ball_token(cover):
    return np.unravel_index(cover.argmax(), cover.shape)


best = max(range(count), key=lambda n: np.sort(covers[n].sum((1, 2)))[-3])  # three good views
query = ball_token(covers[best])
looks = space_attention(model, clips[best])[:, *query]
looks[:, query[0]] = 0  # its own view would outshine the rest
maps = [overlay(clips[best].frames[:, -1], layer, query) for layer in looks]
slider("layer", {str(number): np.concatenate(m, axis=1) for number, m in enumerate(maps)})
gallery(
    {
        "frames": clips[best].frames[:, -1],
        "attention": overlay(clips[best].frames[:, -1], looks.mean(0), query),
    },
    CAR_NAMES,
    "Where the token in the white frame looks in the other three views, over all layers and heads. "
    "Yellow is much.",
)

# %% [markdown]
# One picture proves little. The ball is usually near the middle of a view, so a token that always
# looked at the middle would seem to find it. As a control, we take the same token's attention from
# *another* match. [Chapter 12](12_attention.ipynb) has the method, and goes through the heads.

# %%
found = cross_view(model, clips)
true, control = found["ball"], found["ball_control"]
scores(
    chapter,
    {"in this match": true, "taken from another match": control},
    "attention to the ball, as a multiple of the average token's",
    "Attention from a ball token into the other views. A grey dot is one match.",
)
verdict(
    chapter,
    np.subtract(true, control),
    paper="A token on the ball in one view attends to the ball in the others (Figure 17).",
    ours="Attention to the ball's tokens in the other views, minus that of the control",
    unit="times the average",
)

# %% [markdown]
# Looking is not yet using. So we also give Blue three strangers for company, by taking the other
# three views and their keys from another match, and see whether Blue's next latent gets worse.

# %%
encoded, rises = [encode(model, clip) for clip in clips], []
for ours, theirs in zip(encoded, encoded[1:] + encoded[:1], strict=True):
    mixed = [torch.cat([a[:, :, :1], b[:, :, 1:]], 2) for a, b in zip(ours, theirs, strict=True)]
    true, false = (last_error(model, z, world.shifted(z), keys)[0] for z, keys in (ours, mixed))
    rises.append(100 * (false / true - 1))
finding(
    chapter,
    f"Among strangers, the squared error of Blue's next latent changes by {estimate(rises):+.1f}% "
    f"(95% interval over {count} matches). Above zero, the true company was of use.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# Sharing a world is learnt, not built in, and it is learnt late. A view's own past explains nearly
# all of its next frame. The other views matter only for what is hidden or about to come into sight,
# and to use them the model must work out the geometry between two moving cameras. Set the last
# figure beside those of chapter 5 to see how small a part they play here.
#
# Attention to the ball does not show that the views *agree* on where it is. In a long rollout of
# the transformer alone, each view goes its own way. In play it is [the guide](15_guide.ipynb) that
# holds them together. [The next chapter](07_streaming.ipynb) makes long rollouts.
#
# ## Exercises
#
# **1. Tile.** Stack latents `[P, rows, columns, channels]` into the one tall grid
# `[P * rows, columns, channels]`, with Blue on top.

# %%
latent = encoded[0][0][0, -1]
tiling = Exercise(latent, expect=torch.cat(list(latent)), hint="no number has to move.")


@tiling.check
def my_grid(z):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@tiling.solution
def solved_grid(z):
    return z.flatten(0, 1)


# %% [markdown]
# **2. One against one.** Return two steps from the kickoff in which Blue turns left, Orange turns
# right, both drive forward, and the model plays their team mates. Use `drive`.

# %%
duel = ahead.copy()
duel[[0, 2], [A, D]] = True
seats = Exercise(
    expect=lambda frames: np.array_equal(frames, drive(duel, (1, 3), steps=2)),
    hint="Blue is player 0 and Orange is player 2. An absent player's keys are ignored.",
)


@seats.check
def my_duel():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@seats.solution
def solved_duel():
    keys = np.zeros((4, 9), bool)
    keys[0, [W, A]] = keys[2, [W, D]] = True
    return drive(keys, absent=(1, 3), steps=2)
