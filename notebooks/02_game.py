# %% [markdown]
# # 2. The game and its data
#
# What does a world model learn from? Only from recordings: what each player saw, and which keys
# each player held. After this chapter you can play a match from code, branch it into another
# future, write a dataset, and read a clip back with every key beside the right frame.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"

# %%
import numpy as np

import miralib
from miralib.arena import CAR_NAMES, FPS, VIEW_SIZE, Match
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.media import slider, video
from miralib.book.pictures import beside, gallery, paint_labels
from miralib.book.plots import grids
from miralib.book.results import finding, scores, trends, verdict
from miralib.book.text import say, source, table
from miralib.data import generate, record
from miralib.data.video import tile
from miralib.experiments.evidence import estimate
from miralib.keys import BOOST, JUMP, A, D, W
from miralib.labels import BALL_LABEL
from miralib.metrics import psnr
from miralib.metrics.clips import TEST_SEED, unseen_clip

chapter = begin("02_game", scale, device, minutes={"smoke": 0.5, "cpu": 1.3})

# %% [markdown]
# ## A world that we own
#
# The paper records the video game Rocket League. This book brings its own game, so that you can
# make as much data as you like. RocketSim, an open imitation of that game's physics, moves the cars
# and the ball. Scripted players, the **bots**, press the keys. A small renderer draws what a camera
# behind each car would see.
#
# The simulator has a **state** $s_t$: the position, speed and spin of everything, the boost in each
# tank, the score. The keys $a_t$ take it to the next state, and the renderer draws it:
#
# $$s_{t+1} = \operatorname{step}(s_t, a_t), \qquad x_t = \operatorname{render}(s_t).$$
#
# The model is never given $s_t$. It gets the frames $x_t$ of all $P = 4$ players, and their keys.
# A match's **seed** picks its arena, its kickoffs and the whims of its bots.

# %%
arenas = {}
for seed in range(TEST_SEED, TEST_SEED + 30):
    match = Match(seed)
    arenas.setdefault(match.arena, match)
for match in arenas.values():
    for _ in range(FPS):
        match.step()  # with no keys given, the bots play

large = tuple(3 * side for side in VIEW_SIZE)
gallery(
    {
        "drawn large": [match.render(large)[0] for match in arenas.values()],
        "as the model sees it": [match.render()[0] for match in arenas.values()],
        "mask": [paint_labels(match.render_with_masks()[1][0]) for match in arenas.values()],
    },
    list(arenas),
    f"Blue's view just after a kickoff in each arena. The model sees {VIEW_SIZE[0]} × "
    f"{VIEW_SIZE[1]} pixels. The mask says what each pixel shows: the ball in white, cars in "
    "colour, and the score, clock and boost gauge in grey.",
)

# %% [markdown]
# The ball and the cars are much larger than in the real game, or they would vanish at this size.
# The masks are never an input to the model. They let training count the ball's pixels more, and
# they let us measure whether the ball survives.
#
# ## Frames and keys
#
# A **clip** is a stretch of one match. It holds an array of frames and an array of keys, with one
# **row** of nine keys for each player at each frame.

# %%
clip = unseen_clip(TEST_SEED, frames=4 * FPS, size=VIEW_SIZE)
names = ["W", "A", "S", "D", "Q", "E", "jump", "boost", "slide"]
say(f"`clip.frames` has shape `{clip.frames.shape}`, and `clip.keys` has `{clip.keys.shape}`.")
video(tile(clip.frames), f"One clip, as {', '.join(CAR_NAMES)} saw it, in reading order.")
grids(
    {CAR_NAMES[p]: clip.keys[p].T for p in (0, 2)},
    "frame",
    "key",
    "Two players' keys during that clip. Yellow is a key that is down.",
    rows=names,
)


# %% [markdown]
# Which frame does a row belong to? The player looks at frame $t$ and holds $a_t$, and the result is
# frame $t + 1$. So **row $t$ causes frame $t + 1$**. Get this wrong by one, and a model learns to
# react late, or to react to keys that have not been pressed yet. The order of three lines decides
# it: look, choose, step. Here is a recorder by hand, checked against the library's.

# %%
def record_by_hand(match, length):
    frames, keys = [], []
    for _ in range(length):
        frames.append(match.render())  # x_t
        keys.append(match.bot_keys())  # a_t
        match.step(keys[-1])  # s_t becomes s_(t+1)
    return np.stack(frames, axis=1), np.stack(keys, axis=1)


frames, keys = record_by_hand(Match(TEST_SEED), 30)
theirs = record(Match(TEST_SEED), 30)
assert np.array_equal(frames, theirs.frames) and np.array_equal(keys, theirs.keys)

# %% [markdown]
# ## What if?
#
# Those two matches came out the same to the last pixel, because a match is an exact function of its
# seed and its keys. That gives us something a recording cannot: we can go back to any frame and
# press something else. `branch` does it by playing the match again from the start.

# %%
source(Match.branch)


def play(match, keys):
    """The frames that the rows `keys` [P, T, 9] cause."""
    frames = []
    for t in range(keys.shape[1]):
        match.step(keys[:, t])
        frames.append(match.render())
    return np.stack(frames, axis=1)


# %%
match, fork = Match(TEST_SEED), FPS
real = record(match, fork + 2 * FPS + 1)
changed_keys = real.keys[:, fork:-1].copy()
changed_keys[0] = False
changed_keys[0, :, [W, A]] = True  # Blue turns left, whatever its bot wanted

what_was, what_if = real.frames[:, fork + 1 :], play(match.branch(fork), changed_keys)
assert np.array_equal(play(match.branch(fork), real.keys[:, fork:-1]), what_was)

labels = [f"{(t + 1) / FPS:.2f} s" for t in range(what_if.shape[1])]
slider("time", dict(zip(labels, beside(tile(what_was), tile(what_if)), strict=True)))
gallery(
    {"the bot's keys": what_was[0, 3::9], "W and A held": what_if[0, 3::9]},
    labels[3::9],
    "Blue's view in two futures of one moment. The slider has all four views of both: look for "
    "Blue's car in the other three.",
)

# %% [markdown]
# ## On disk
#
# `generate` lets the bots play and writes their matches in the format of the paper's dataset. A
# match is one tar file. Inside, it is cut into **chunks** of a few seconds, so that a reader can
# fetch any moment without decoding the rest. Each player has these files in each chunk:

# %%
import tarfile

data = generate(chapter.folder / "matches", matches=1, seconds=6, seed=0, workers=1)
with tarfile.open(next(data.path.glob("*.tar"))) as tar:
    files = [file for file in tar if "_c00000.p0." in file.name]
table(["File", "Size (kB)"], [(f"`{file.name}`", f"{file.size / 1000:.1f}") for file in files])

stored = miralib.open_dataset(data.path).clip(0, start=60, frames=40)
fresh = record(Match(data.matches[0].seed), 100)
assert np.array_equal(stored.keys, fresh.keys[:, 60:])
say(
    "The keys come back exactly. The video is compressed, and comes back at "
    f"{psnr(stored.frames, fresh.frames[:, 60:]).mean():.1f} dB. This match has the seed "
    f"{data.matches[0].seed:,}."
)


# %% [markdown]
# The `.mp4` is the view, the `.jsonl` has one row of keys on each line, and the other two hold the
# state and the masks. Every dataset takes its seeds from a million up. The experiments in this book
# use seeds far below that, so they always test on matches that no training has seen.
#
# ## Experiment: which keys does the data teach?
#
# A model can only learn what a key does from the frames in which it is down. Good bots are poor
# teachers here, for two reasons. They hardly use some keys. And their keys follow from the
# picture, so that a model could predict the next frame without reading the keys at all.
#
# Our bots therefore act on a whim now and then. On top of that comes the paper's **action noise**:
# for spans of a match, some players press nothing, or press keys at random. Let us count how often
# each key is down, with that noise and without it.

# %%
def key_shares(seed, noise, seconds=20):
    """The percentage of rows in which each key is down."""
    match, rows = Match(seed, noise), []
    for _ in range(seconds * FPS):
        rows.append(match.bot_keys())
        match.step()
    return 100 * np.mean(rows, axis=(0, 1))


seeds = range(TEST_SEED, TEST_SEED + chapter.pick(smoke=2, cpu=24, gpu=64))
clean, noisy = (np.array([key_shares(seed, noise) for seed in seeds]) for noise in (False, True))
order = np.argsort(-clean.mean(0))
scores(
    chapter,
    {names[key]: clean[:, key] for key in order},
    "rows in which the key is down (%)",
    "How often the bots hold each key, without action noise. A grey dot is one match.",
)

# %% [markdown]
# The paper trains on matches without noise, and names its rarest keys: the two rolls and reverse.
# If the same holds for our bots, the commonest of those three is still rarer than any of the rest.

# %%
rare = [key for key in order if names[key] in ("Q", "E", "S")]
rest = [key for key in order if key not in rare]
verdict(
    chapter,
    clean[:, rest[-1]] - clean[:, rare[0]],
    paper="Air roll and reverse are the rarest keys in the data, and the model obeys them least "
    "well (section 6.5). We test the first half.",
    ours=f"The share of rows with {names[rest[-1]]}, the rarest of the other six keys, minus the "
    f"share with {names[rare[0]]}, the commonest of those three",
    unit="percentage points",
)
finding(
    chapter,
    f"Our rarest key is {names[order[-1]]}. It is down in {estimate(clean[:, order[-1]]):.1f}% of "
    f"rows without action noise, and in {estimate(noisy[:, order[-1]]):.1f}% with it.",
)


# %% [markdown]
# ## How far ahead can anything predict?
#
# The game is exact, but it is not forgiving. Let us make one tiny mistake: Blue steers differently
# for a single frame. After that, all four players press exactly what they pressed before.

# %%
def after_a_slip(seed, length):
    """PSNR between Blue's true frames and (those after a slip, the frame before the slip)."""
    match = Match(seed)
    for _ in range(2 * FPS):
        match.step()
    branch, real = match.branch(), record(match, length + 1)
    keys = real.keys[:, :-1].copy()
    keys[0, 0, [A, D]] = (False, True) if keys[0, 0, A] else (True, False)
    truth = real.frames[0, 1:]
    return psnr(play(branch, keys)[0], truth), psnr(real.frames[0, :1], truth)


slipped, frozen = np.stack([after_a_slip(seed, 3 * FPS) for seed in seeds[:12]], axis=1)
trends(
    chapter,
    np.arange(1, 3 * FPS + 1) / FPS,
    {"simulator, one wrong row": slipped.clip(max=50), "last frame, frozen": frozen},
    "time since the slip (s)",
    "PSNR against the true frame (dB)",
    "Even the simulator loses track of the true match after one slip. Scores are capped at 50 dB.",
)


# %% [markdown]
# ## What this means, and what it does not show
#
# The keys are far from equally common, so expect a model to learn steering long before it learns
# rolling. Action noise gives the rare keys more examples. The shipped model trains with that noise,
# while the paper records it but trains without it. Which keys are rare is a fact about the bots,
# and ours are a page of rules where the paper's are a trained network. We have not measured here
# how well the model obeys each key.
#
# The last figure tells us how to judge a model. A perfect copy of the game, with one small error,
# drifts away from the true frames. It soon scores little better than the frozen last frame, which
# knows nothing about motion. So comparing pixels is fair only over a short time, and beside such a
# baseline. Over longer times we can only ask whether a rollout still looks like the game.
#
# [The next chapter](03_codec.ipynb) makes these frames small enough to predict.
#
# ## Exercises
#
# **1. Cause and effect.** Blue's row 20 is changed, and no other. What is the number of the first
# frame whose state can differ? The checker finds out by trying it.

# %%
def first_difference(row):
    one, two = Match(TEST_SEED, noise=False), Match(TEST_SEED, noise=False)
    while one.physics_row() == two.physics_row():
        keys = one.bot_keys()
        one.step(keys)
        keys[0, [BOOST, JUMP]] ^= two.frame == row
        two.step(keys)
    return one.frame


cause = Exercise(
    expect=first_difference(20),
    hint="follow one turn of the loop in `record_by_hand`.",
    mistakes={"the player saw frame 20 before choosing row 20, so that frame is fixed.": 20},
)


@cause.check
def my_frame():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@cause.solution
def solved_frame():
    return 21  # row t causes frame t + 1


# %% [markdown]
# **2. How small is the ball?** From a clip's masks, return the share of all pixels that show the
# ball. Its label is `BALL_LABEL`. Print the number, and keep it in mind for the next chapter.

# %%
share = np.bincount(clip.masks.ravel(), minlength=2)[BALL_LABEL] / clip.masks.size
ball = Exercise(
    clip.masks,
    expect=share,
    hint="a mask holds one label for each pixel.",
    mistakes={
        "that is a count of pixels. Divide it by the number of all pixels.": (
            share * clip.masks.size
        ),
        "that is a percentage. A share goes from 0 to 1.": 100 * share,
        "the cars and the score have labels above zero too.": (
            np.count_nonzero(clip.masks) / clip.masks.size
        ),
    },
)


@ball.check
def my_ball_share(masks):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@ball.solution
def solved_ball_share(masks):
    return (masks == BALL_LABEL).mean()


# %% [markdown]
# **3. Find the delay.** A faulty recorder wrote player $p$'s row $t$ at place $t + d_p$. Each
# player has a delay $d_p$ of their own, a whole number from -3 to 3. You are given the boost key as
# it was written, bool `held` `[P, T]`, and the boost in each tank at each frame, `tank` `[P, T]`,
# which has no delay. Return the four delays.
#
# Boosting drains the tank. But a tank can be empty and pads refill it, so expect no perfect fit.

# %%
match, held, tank = Match(TEST_SEED), [], []
for _ in range(20 * FPS):
    held.append(match.bot_keys()[:, BOOST])
    tank.append(match.state.boost.copy())
    match.step()
delays = np.random.default_rng(3).permutation(np.arange(-2, 3))[:4]
written = [np.roll(rows, delay) for rows, delay in zip(np.transpose(held), delays, strict=True)]
faulty = Exercise(
    np.stack(written),
    np.transpose(tank),
    expect=delays,
    hint="with no delay, what would row t say about the tank, and at which frames?",
    mistakes={
        "each is one too small. Row t causes the change from frame t to frame t + 1.": delays - 1,
        "the signs are reversed. A row that was written late has a positive delay.": -delays,
        "those are places in your list of delays, which begins at -3.": delays + 3,
    },
)


@faulty.check
def my_delays(held, tank):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@faulty.solution
def solved_delays(held, tank):
    drains = tank[:, 1:] < tank[:, :-1]  # place t is the change that row t causes
    t = np.arange(3, drains.shape[1] - 3)  # the rows that stay in range at every delay
    tried = np.arange(-3, 4)
    agreement = [(held[:, t + delay] == drains[:, t]).mean(axis=1) for delay in tried]
    return tried[np.argmax(agreement, axis=0)]
