# %% [markdown]
# # 6. Four players
#
# Four people look at one match from four places. What keeps the model from making up four
# different matches? After this chapter you can grow a model of one view into a model of four, hand
# any player to the model, and train its views to agree.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the table's shipped model
rerun = False  # train both arms of the experiment here, which takes half an hour at "cpu" scale
seed = 0

# %%
from dataclasses import replace

import numpy as np
import torch

import miralib
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.history import around_warm_start, history
from miralib.book.inside import ball_cover, decode, encode, on_table, space_attention
from miralib.book.media import slider, video
from miralib.book.panel import panel
from miralib.book.pictures import beside, gallery, overlay
from miralib.book.plots import chain
from miralib.book.results import scores, trends, verdict
from miralib.book.text import say, source
from miralib.data.video import tile
from miralib.loading import shipped
from miralib.metrics.attention import cross_view
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.metrics.table.predictors import rollouts
from miralib.play.game import Game
from miralib.table import finder, instruments
from miralib.table.moments import frozen, moment_of, simulated, video_of
from miralib.table.scores import HORIZONS, by_match, prediction
from miralib.world import WorldModel, flow
from miralib.world.conditioning import KeyEmbedding, keys_by_latent
from miralib.world.objective import SPOILED_TIME, Batch, ObjectiveConfig, flow_times, spoil_views
from miralib.world.transformer import warm_start

minutes = {} if rerun else {"smoke": 0.4, "cpu": 1}
chapter = begin("06_players", scale, device, minutes=minutes)
weights = weights or shipped("table")
model = miralib.load(weights, chapter.device, guide=False)  # the transformer alone, as in the paper
world, VIEWS = model.world.requires_grad_(False), [f"view {p}" for p in range(model.players)]

# %% [markdown]
# ## One tall picture
#
# The model has no map of the table and no list of bodies. It has something simpler. The latents
# $z^p$ of the $P$ players are stacked into one tall grid, and drawn together:
#
# $$p_\theta\!\left(z^{1:P}_{k+1} \mid z^{1:P}_{\le k},\, a^{1:P}\right).$$
#
# Space attention spans that whole grid. So the token that draws the puck in one view *can* look at
# the token that draws it in another. Nothing forces it to. It will only if that lowers the loss.

# %%
chain(
    ["four views", "the codec,\non each alone", "one tall grid", "world model", "four latents"],
    "The views meet only inside the world model.",
)
clip = unseen_clip(TEST_SEED + 4, 16, model.size, game=model.game)
gallery(
    {"one moment": clip.frames[:, -1]},
    VIEWS,
    "These must stay in agreement. On the table each view is mirrored, so that its player starts "
    "at the top left, and one's own disc is always blue. Follow the white puck through all four.",
)

# %% [markdown]
# ## Whose keys are these?
#
# A latent holds two frames, so it is given the two rows of keys that cause them. Each player's rows
# become one vector. The paper mixes the four vectors into one condition for all views, and lets the
# model work out whose keys move which view. A small model is slow to learn that, so ours are told.
# With `key_order`, the table's model mixes the four anew for each view, with that view's own player
# first. With `own_keys`, the arena's gives each view its own player's vector alone, and the view
# hears of the others through attention.

# %%
source(keys_by_latent, KeyEmbedding.forward)
W, S, D = (model.key_names.index(key) for key in "WSD")


def drive(keys, absent, steps=10):
    """[P, 2 * steps, H, W, 3] from the kickoff, with the keys [P, K] held."""
    stream = model.start(seed=0)
    return np.concatenate([stream.step(keys, absent) for _ in range(steps)], axis=1)


nothing = np.zeros((model.players, len(model.key_names)), bool)
ends = {"no keys": drive(nothing, ())[:, -1]}
for player in (0, 2):
    keys = nothing.copy()
    keys[player, S] = True
    ends[f"{player} holds S"] = drive(keys, ())[:, -1]
gallery(
    ends,
    VIEWS,
    "After one second. In the player's own view the blue disc should have gone down. Each other "
    "view should show the same move, in its own mirror and colours.",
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
idle, driven = drive(nothing, (), steps=30), drive(nothing, range(model.players), steps=30)
video(
    beside(tile(idle), tile(driven)),
    "Left: all four players press nothing, so they should come to a stop. Right: all four are "
    "absent, so the model plays them.",
)

# %% [markdown]
# ## From one view to four
#
# A training step on four views costs four times as much. And most of what there is to learn, such
# as how the puck leaves a disc, shows in a single view. So the paper trains on one view first,
# and then carries the weights over. This is the **warm start**. It works because attention
# and RoPE have no weights that depend on the number of tokens. In the figure, `hard` is the shipped
# model's last stage on one view, and `multi` is its stage on four.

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
    "changes the objective there, as the next section's does, moves the loss by that alone.",
)


# %% [markdown]
# ## Give a view a reason to look
#
# Here is the catch. In every training clip, a view's own past is enough to predict its next latent.
# So the loss gives it no reason to read the other views. That does no harm while the past is true.
# But in a rollout each view draws from its own noise. One sends the puck off a little more steeply
# than another, each then follows its own past, and soon there are four matches.
#
# This book adds a remedy that is not in the paper: **spoil single views**. In each clip a few views
# are picked at random, and both of their ways to the past are ruined. Their flow times are shrunk,
# so that time attention finds little but noise. And their previous latent, which chapter 5 handed
# to each token, is blended with that of an unrelated clip:
#
# $$\tau^p \leftarrow s\, \tau^p, \qquad
#   z^p_{k-1} \leftarrow (1 - b)\, z^p_{k-1} + b\, \tilde z^p_k, \qquad b = \sqrt u,$$
#
# where $s$ is small and $u$ is uniform from 0 to 1. The target stays the true clip. To hit it, a
# spoiled view has to find the bodies in the other views, and mirror them into its own. Here it is
# by hand, with the random numbers drawn in the library's order so that we can compare the two.

# %%
def spoil(z, previous, share):
    """The previous latents, the flow times [clips, T, P], and the spoiled views [clips, P]."""
    clips, _, views = z.shape[:3]
    first = flow_times(z, shift=1)
    spoiled = torch.rand(clips, views, device=z.device) < share
    b = torch.rand(clips, views, device=z.device).sqrt()
    tau = torch.stack([first, *(flow_times(z, shift=1) for _ in range(views - 1))], dim=-1)
    blended = previous.clone()
    for n, p in spoiled.nonzero():  # the unrelated clip is the one before it in the batch
        tau[n, :, p] *= SPOILED_TIME
        blended[n, :, p] = (1 - b[n, p]) * previous[n, :, p] + b[n, p] * z[n - 1, :, p]
    return blended, tau, spoiled


table = on_table(model)
pair = [encode(table, unseen_clip(TEST_SEED + n, 8, table.size, game="table")) for n in (4, 5)]
z, keys = (torch.cat(parts) for parts in zip(*pair, strict=True))
batch, previous = Batch(z, z[:, :1], keys, ball=None), table.world.shifted(z, z[:, :1])
for draw in range(100):  # until the first clip has one spoiled view, and three that are easy to see
    torch.manual_seed(draw)
    blended, tau, (spoiled, _) = spoil(z, previous, share=0.25)
    if spoiled.sum() == 1 and tau[0, -1, ~spoiled].min() > 0.6:
        break

torch.manual_seed(draw)
theirs = spoil_views(batch, previous, flow_times(z, shift=1), ObjectiveConfig(spoiled_views=0.25))
torch.testing.assert_close((blended, tau), theirs)

# %%
noisy = flow.interpolate(torch.randn_like(z), z, tau)
shown = {"the target": z, "noised": noisy, "previous latent": blended}
gallery(
    {name: decode(table, latents)[:, -1] for name, latents in shown.items()},
    [f"view {p}{', spoiled' * bool(spoiled[p])}: τ = {t:.2f}" for p, t in enumerate(tau[0, -1])],
    "The last latent of a spoiled clip, decoded. The model sees the two lower rows, and must draw "
    "the top one. The spoiled view's own inputs mislead it, and the other three have the answer.",
)
say(f"Here $s$ is {SPOILED_TIME}, and each view is spoiled with a chance of one in four.")

# %% [markdown]
# A model that has learned this should be able to rebuild a view from the others. So we **prime**
# it, which means that we give it real frames as its past. They are from an unseen match, except
# that the first view shows *another* match. Then we press the true keys.

# %%
count = chapter.pick(smoke=2, cpu=48, gpu=128)
starts = [moment_of(TEST_SEED + n) for n in range(count)]
misled = replace(starts[0], video=np.concatenate([starts[1].video[:1], starts[0].video[1:]]))
frames = [1, 3, 5, 9, 19]
drawn, true = (video_of(x, [misled], frames)[0, 0] for x in (rollouts(table), simulated))
gallery(
    {"drawn": [misled.video[0, -1], *drawn], "true": [starts[0].video[0, -1], *true]},
    ["as primed", *(f"{(frame + 1) / table.fps:g} s" for frame in frames)],
    "The first view, after a false start. If it reads the others, it leaves its own past behind "
    "and joins the true match.",
)

# %% [markdown]
# Now the count. The views **agree** if all four put the puck within a disc's radius of each other,
# once their mirrors are undone. Four frozen frames would agree for ever, so the puck must also be
# moving. That is why the simulator itself falls short of 100%: its puck rests at each kickoff.
# Where the model scores the same, its line is hidden under the simulator's.

# %%
agreement = {}
predictors = {"the model": rollouts(table), "the simulator": simulated, "a frozen frame": frozen}
for name, predictor in predictors.items():
    found = prediction(predictor, starts)
    shares = [by_match(found[f"views_agree_moving_{seconds:g}s"]) for seconds in HORIZONS]
    agreement[name] = 100 * np.stack(shares, axis=1)
trends(
    chapter,
    HORIZONS,
    agreement,
    "time into the rollout (s)",
    "views agree on a moving puck (%)",
    "The share of unseen matches, played with the true keys.",
    within=(0, 100),
)

# %% [markdown]
# ## Experiment: is it the spoiling that does it?
#
# One model cannot tell us that. So we train two from the same model of one view, for as many
# updates, with spoiled views and without. Each of these two **arms** has three seeds. They are far
# smaller than the shipped model and train for five minutes, so expect rougher play. The claim is
# that the views agree more with spoiling. It may have a price, since a spoiled view is one fewer to
# learn the physics from, so we also count the players that are **placed**: drawn within a disc's
# radius of where the simulator has them.
#
# Three **controls** stand beside the arms. `real` is the simulator, `frozen` holds the last true
# frame, and `nudged` is the simulator started half a pixel off, which is the best that one can ask
# of a model.

# %%
spoiling = Ablation(chapter, "spoiled-views", rerun, seed, table)
spoiling.rollouts("Follow the puck through each arm's four views.", columns=3)
judged = ["views_agree_moving_4s", "players_placed_1s", "moved_puck_placed_1s"]
spoiling.figure(judged, "The first panel has the gain, and the other two any price.")
spoiling.tables(judged)

# %% [markdown]
# The two claims are judged apart, and a verdict in brackets does not count towards the
# experiment's. In the recorded run, spoiling makes the views agree, but it costs more accuracy than
# the second claim allows. A small model that learns to read the other views may have less left for
# the physics. You can train the arms yourself, here or with
# `miralib experiment spoiled-views --game table`.

# %%
panel(spoiling.experiment, chapter.device)

# %% [markdown]
# ## Experiment: do the views look at each other's puck?
#
# The paper shows that a token on the ball attends to the ball in the other views. We take the token
# that shows most of the puck in the first view, and see where its attention lands.

# %%
clips = [unseen_clip(TEST_SEED + n, 8, table.size, game="table") for n in range(count)]
cover = ball_cover(table, clips[0])[0]
query = (0, *np.unravel_index(cover.argmax(), cover.shape))
looks, views = space_attention(table, clips[0])[:, *query], clips[0].frames[:, -1]
looks[:, 0] = 0  # its own view would outshine the rest
maps = [overlay(views, layer, query) for layer in looks]
slider("layer", {str(number): np.concatenate(m, axis=1) for number, m in enumerate(maps)})
gallery(
    {"frames": views, "attention": overlay(views, looks.mean(0), query)},
    VIEWS,
    "Where the token in the white frame looks in the other three views, over all layers and heads. "
    "Yellow is much.",
)

# %% [markdown]
# One picture proves little. The views are mirror images, so a token that always looked at its own
# mirrored cell would find the puck without knowing one. As a control, we take the same token's
# attention from *another* match. The control has all that place explains, and the gap between the
# two is the puck's doing. [Chapter 12](12_attention.ipynb) goes through the heads.

# %%
found = cross_view(table, clips)
true, control = found["ball"], found["ball_control"]
scores(
    chapter,
    {"in this match": true, "taken from another match": control},
    "attention to the puck, as a multiple of the average token's",
    "Attention from a puck's token into the other views. A grey dot is one match.",
)
verdict(
    chapter,
    np.subtract(true, control),
    paper="A token on the ball in one view attends to the ball in the others (Figure 17).",
    ours="Attention to the puck's tokens in the other views, minus that of the control",
    unit="times the average",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# Sharing a world is learnt, not built in, and a model learns only what its loss asks for. The paper
# finds that its views agree with no such help, at thousands of times our size and in a game where
# one view often lacks what another shows. Spoiling makes that need on purpose. So our attention
# result is weaker evidence than the paper's: we taught the views to look. Both rows of the last
# figure are well above 1, and they are alike. So the token does look at the puck in the other
# views, but its mirrored place is enough to explain that.
#
# Views that agree need not be right, since all four can share one mistake. And the table is the
# easy case, because its views are mirror images. In the arena they are four moving cameras, and
# there it is [the guide](15_guide.ipynb) that holds them together.
# [The next chapter](07_streaming.ipynb) makes long rollouts.
#
# ## Exercises
#
# **1. Tile.** Stack latents `[P, rows, columns, channels]` into the one tall grid
# `[P * rows, columns, channels]`, with view 0 on top.

# %%
latent = z[0, -1]
tiling = Exercise(
    latent,
    expect=lambda grid: torch.equal(torch.stack(grid.chunk(len(latent))), latent),
    hint="no number has to move.",
    mistakes={
        "your views are side by side. They should be one above the other.": (
            lambda grid: torch.equal(torch.stack(grid.chunk(len(latent), dim=1)), latent)
        ),
        "the views' rows take turns. All rows of view 0 should come first.": (
            lambda grid: torch.equal(grid[:: len(latent)], latent[0])
        ),
    },
)


@tiling.check
def my_grid(z):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@tiling.solution
def solved_grid(z):
    return z.flatten(0, 1)


# %% [markdown]
# **2. Do the views agree?** `seen` `[4 views, 5, 2]` holds the $(x, y)$ of each body in each
# view's own picture, in pixels from the centre, with $y$ down. View 1 is view 0 flipped top to
# bottom, view 2 is view 0 flipped left to right, and view 3 is flipped both ways.
#
# A view lists its bodies by colour. The puck comes first. Then come the players who start, *in that
# view's picture*, at the top left, the bottom left, the top right and the bottom right. In view 0
# those are players 0, 1, 2 and 3. For the puck and then each player, return the greatest distance
# between the places that any two views give it on the table, `[5]`.

# %%
moments = clips[0].frames[range(4), [3, 0, 7, 5]]  # each view at another frame, so they disagree
seen = np.concatenate([finder.find_bodies(picture[None]) for picture in moments])
on_the_table = finder.find_bodies(moments)
apart = instruments.disagreement(on_the_table)
agreeing = Exercise(
    seen,
    expect=apart,
    hint="first bring every view into view 0's directions, and into its order of players.",
    mistakes={
        "undo each view's mirror before you compare places.": (
            lambda found: np.isclose(found[0], instruments.disagreement(seen)[0])
        ),
        "you compare each view with view 0. Two other views can be further apart than that.": (
            instruments.errors(on_the_table, on_the_table[0]).max(0)
        ),
        "the puck is right, but the players are mixed up. A mirror also swaps their corners.": (
            lambda found: np.isclose(found[0], apart[0]) and max(found) > 2 * max(apart)
        ),
    },
)


@agreeing.check
def my_disagreement(seen):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@agreeing.solution
def solved_disagreement(seen):
    corners = [(-1, -1), (-1, 1), (1, -1), (1, 1)]  # the signs of x and y at each start
    places = []
    for view, (flip_x, flip_y) in zip(seen, [(1, 1), (1, -1), (-1, 1), (-1, -1)], strict=True):
        players = [1 + corners.index((flip_x * x, flip_y * y)) for x, y in corners]
        places.append(view[[0, *players]] * (flip_x, flip_y))
    places = np.stack(places)
    return np.linalg.norm(places[:, None] - places, axis=-1).max(axis=(0, 1))


# %% [markdown]
# **3. Nobody to ask.** Each of `views` views is spoiled with the chance `share`. Return the chance
# that a spoiled view has no sound view to read. Why not spoil three views in four?

# %%
asking = Exercise(
    0.25,
    4,
    expect=1 / 64,
    hint="each view is spoiled independently of the others.",
    mistakes={
        "the view itself is known to be spoiled, so only the others are left to chance.": 1 / 256,
        "that is the chance that all the others are sound.": 27 / 64,
        "that is the chance that it does have a sound view to read.": 63 / 64,
    },
)


@asking.check
def my_chance(share, views):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@asking.solution
def solved_chance(share, views):
    return share ** (views - 1)  # at three in four, 42% of spoiled views could only guess


# %% [markdown]
# **4. One against one.** Return the first two steps of a match in which player 0 holds D, player 2
# holds W, and the model plays their team-mates. Use `drive`.

# %%
def same_as_game(held):
    """A test of frames: do they end as two steps of a `Game` in which people hold these keys?"""
    game, columns = Game(model, seed=0), np.arange(len(model.key_names))
    rows = {player: np.stack([np.isin(columns, keys)] * 2) for player, keys in held.items()}
    picture = [game.step(rows) for _ in range(2)][-1][-1].picture
    return lambda frames: np.array_equal(tile(frames)[-1], picture)


seats = Exercise(
    expect=same_as_game({0: [D], 2: [W]}),
    hint="players 0 and 1 are a team. `nothing` has the shape of the keys.",
    mistakes={
        "the team-mates press nothing. The model plays only those who are absent.": (
            same_as_game({0: [D], 1: [], 2: [W], 3: []})
        ),
        "`absent` lists the players whom the model plays, and their keys are ignored.": (
            same_as_game({1: [], 3: []})
        ),
    },
)


@seats.check
def my_duel():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 4
@seats.solution
def solved_duel():
    keys = np.zeros_like(nothing)
    keys[0, D] = keys[2, W] = True
    return drive(keys, absent=(1, 3), steps=2)
