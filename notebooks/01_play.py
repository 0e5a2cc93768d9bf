# %% [markdown]
# # 1. Play
#
# Can a neural network stand in for a whole game? Run the next two cells (Shift+Enter), click the
# picture and drive. Then play a second game, air hockey. By the end you will also steer a model
# from code, and test whether it obeys you.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # the folder of a model of the arena; None is the shipped one
table_weights = None  # and of the table

# %%
import miralib
from miralib.book import begin
from miralib.play import Player

chapter = begin("01_play", scale, device, minutes={"smoke": 1.2, "cpu": 2})
model = miralib.load(weights, chapter.device)
player = Player(model)  # W A S D drive, Space jumps, Shift boosts, Esc pauses and frees the keys
player

# %% [markdown]
# | Key | On the ground | In the air |
# |---|---|---|
# | W, S | forward, back | nose down, nose up |
# | A, D | steer left, right | turn left, right |
# | Q, E | | roll left, right |
# | Space | jump | jump again, or flip |
# | Shift | boost | boost |
# | C | powerslide | |
#
# This is the **arena**: car soccer, with Blue and Cyan against Orange and Pink. Each quarter of the
# picture is one player's view. You drive Blue. Press 1 to 4 to change cars, 0 to watch, P to pause.
#
# No game is running behind that picture. Neural networks look at a few frames and at your keys, and
# make up the next frames. They also decide what the other three cars do. That is a **world model**.
# This one is a small version of MIRA, from the paper *MIRA: Multiplayer Interactive World Models
# with Representation Autoencoders*, which this book calls "the paper".
#
# It has one large crutch that the paper's model lacks. At our size, MIRA's transformer loses the
# ball within seconds. So a **guide**, four small networks, keeps its own estimate of where the ball
# and the cars are, and the transformer draws what the guide expects. To play the transformer alone,
# pass `guide=False` to `load` above. [Chapter 15](15_guide.ipynb) compares the two.
#
# ## A second game, with no crutch
#
# The **table** is air hockey, two a side, and is simple enough for the paper's method at our size.
# **The table's model is MIRA, learnt from pixels and keys alone; the arena's draws for a guide that
# learnt from the simulator's true states.**

# %%
table_player = Player(miralib.load(table_weights, chapter.device, game="table"))
table_player  # W A S D move, Shift sprints, Space blows the puck away

# %% [markdown]
# You have the view at the top left. Every view shows the whole table, mirrored so that its player
# attacks to the right, and coloured so that its player is blue and the team-mate green. A round
# ends with a goal, which floods the floor with purple light, or when the light along the rail runs
# out. Nobody keeps the score.
#
# So the four pictures should show one puck, four ways round, though nothing but the model makes
# them agree. Watch for a moment at which they do not, or at which a disc is lost. To train such a
# model yourself, run `miralib train --game table` in a terminal, and set `table_weights` to the
# folder that it names.
#
# ## The same players, driven by a script
#
# A player needs a running kernel, so here are two games that stay on the page. A script is a list
# of keys, each with the seconds for which they are held. The cells restart the matches above: if
# you want to keep your own, press **Save mp4** first.

# %%
from miralib.book.media import slider, video

table_player.car, table_player.compare = 0, False
table_player.drive([("S D", 0.6), ("D Sprint", 0.8), ("Blow", 0.4), ("W A", 1.0), ("", 1.2)])
video(
    table_player.save(chapter.folder / "table.mp4"),
    "In the top left view, blue is told to move down and right, sprint, blow and turn back. "
    "The model plays the other three.",
)
table_player.reset()

# %% [markdown]
# The rest of this chapter stays in the arena.

# %%
script = [("W", 1.0), ("W A", 0.8), ("W Boost", 1.0), ("W D", 1.2), ("W Jump", 0.3), ("W", 1.7)]
player.car, player.compare = 0, False
player.drive(script)
path = player.save(chapter.folder / "drive.mp4")  # never overwrites, so keep the name it returns
held = ", ".join(f"{keys} for {seconds:g} s" for keys, seconds in script)
video(path, f"Blue, at the top left, holds {held}. The model drives the other three.")

# %% [markdown]
# ## The idea: predict, then believe the prediction
#
# Write $x_t$ for the four views at frame $t$, and $a_t$ for the keys that the four players hold
# while they look at it. A game is a rule that takes the past and the keys to the next frame. A
# world model learns that rule from recordings, as a probability distribution with weights $\theta$:
#
# $$p_\theta(x_{t+1} \mid x_{\le t},\, a_{\le t}).$$
#
# It is a distribution because the pictures do not settle everything. A hidden car may be anywhere,
# and a player whose keys we withhold may do anything. To play, we draw one future from the
# distribution, treat it as if it had happened, and draw again. A run of such draws is a
# **rollout**.
#
# Pixels are too many to predict quickly. So the model works on a **latent**, a short code for two
# frames, and a decoder turns each latent into pictures.

# %%
from miralib.book.plots import chain
from miralib.book.text import say, source
from miralib.stream import Stream

chain(
    [
        "keys and\nfresh noise",
        "world model\n(chapters 4 to 6)",
        "next latent",
        "decoder\n(chapter 3)",
    ]
    + ["two frames\nfor each player"],
    "One step of play. The new latent goes on to the screen, and back into the model's memory.",
    back=(2, 1, "becomes the past (chapter 7)"),
)
source(Stream.step)

# %% [markdown]
# The rest of the book explains those few lines. You can already use them. A **stream** is a
# running match: `model.start` opens one on a stored kickoff, and each `step` takes keys and returns
# frames. Players who are listed as `absent` are driven by the model. Here is the loop by hand,
# checked against the `Game` that runs inside the player.

# %%
import numpy as np

from miralib.data.video import tile
from miralib.play.game import Game
from miralib.play.keyboard import key_row


def hold(names, steps, seed=0):
    """Blue holds some keys, and the model drives the rest. Returns [P, 2 * steps, H, W, 3]."""
    stream = model.start(seed)
    keys = np.zeros((model.players, len(miralib.KEYS)), bool)
    keys[0] = key_row(names.split())
    return np.concatenate([stream.step(keys, absent=(1, 2, 3)) for _ in range(steps)], axis=1)


inside_the_player = Game(model, seed=0).step({0: np.stack([key_row(["W"])] * 2)})
assert np.array_equal(tile(hold("W", 1))[-1], inside_the_player[-1].picture)
say(f"This is `{model}`. It makes {model.fps} frames for each second of play.")

# %% [markdown]
# ## One start, three futures
#
# A video can only show what happened. A world model can show what would have happened. Below, the
# start and the noise are the same three times over, and only Blue's keys differ.

# %%
from miralib.book.pictures import beside, gallery

choices = {"left": "W A", "straight": "W", "right": "W D"}
futures = {name: hold(keys, steps=15)[0] for name, keys in choices.items()}
labels = [f"{(t + 1) / model.fps:.2f} s" for t in range(len(futures["left"]))]
slider("time", dict(zip(labels, beside(*futures.values()), strict=True)))
gallery(
    {name: frames[5::6] for name, frames in futures.items()},
    labels[5::6],
    "Blue's view under three sets of keys. The camera follows the car, so a left turn should "
    "sweep the scenery to the right. The slider shows the same three rollouts side by side.",
)

# %% [markdown]
# The model learnt from a simulator, and we still have that simulator. So we can give both the same
# keys and watch them side by side. The **Simulator** button does this while you play.

# %%
player.compare = True
player.drive([("W", 0.6), ("W D", 0.8), ("W Boost", 0.8), ("W A", 0.8)])
video(
    player.save(chapter.folder / "compare.mp4"),
    "Left: the model. Right: the simulator, on the same keys for all four cars. They set off from "
    "the same kickoff. Watch which parts of the picture part ways first.",
)
player.compare = False  # back to the kickoff, ready for you

# %% [markdown]
# ## Experiment: does it obey the keys?
#
# A model could ignore the keys and still make a handsome video. To find out, we draw two random
# sets of keys for all four cars, and hold each for one second, in the model and in the simulator.
# If the model obeys, each of its two pictures is closer to the simulator's picture for the *same*
# keys than to the one for the *other* keys.
#
# We measure closeness by **PSNR**, the peak signal-to-noise ratio. For pixels from 0 to 1 it is
# $-10 \log_{10}$ of the mean squared error, in decibels (dB). Higher is closer, and 3 dB more means
# half the squared error.

# %%
from miralib.metrics import psnr

MOVES = ["W", "W A", "W D", "W A Boost", "W D Boost", "W Boost", "S", ""]


def after_a_second(rng):
    """The model's picture and the simulator's, after each car has held a random move."""
    game = Game(model, seed=int(rng.integers(2**32)), compare=True)
    moves = {car: np.stack([key_row(rng.choice(MOVES).split())] * 2) for car in range(4)}
    while game.latest.index < model.fps:
        game.step(moves)
    return np.split(game.latest.picture, 2, axis=1)


rng, same, other = np.random.default_rng(0), [], []
for _ in range(chapter.pick(smoke=2, cpu=12, gpu=64)):
    (made_a, true_a), (made_b, true_b) = after_a_second(rng), after_a_second(rng)
    same.append((psnr(made_a, true_a) + psnr(made_b, true_b)) / 2)
    other.append((psnr(made_a, true_b) + psnr(made_b, true_a)) / 2)

# %% [markdown]
# One trial could be luck, so every experiment in this book repeats its trial and reports the mean
# with a **95% interval**: the range of true means that the trials leave plausible. The variances of
# independent trials add. So if one trial has the standard deviation $\sigma$, a sum of $n$ has
# $\sigma \sqrt n$, and their mean has $\sigma / \sqrt n$, its **standard error**. A mean is roughly
# normal, and so falls within about two standard errors of the truth 95 times in 100. Since $\sigma$
# is itself estimated from the trials, the factor comes from Student's $t$ distribution, and is
# larger when trials are few.

# %%
from scipy import stats

from miralib.experiments.evidence import estimate

gains = np.subtract(same, other)
standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
margin = stats.t.ppf(0.975, df=len(gains) - 1) * standard_error  # 2.5% is left out on each side
assert np.isclose(margin, estimate(gains).margin, rtol=1e-3)

# %% [markdown]
# The interval is the mean plus or minus that margin, and the verdict is computed from it. It is
# "agrees" if all of the interval bears the paper out, "disagrees" if none of it does, and otherwise
# "can't tell at this scale".

# %%
from miralib.book.results import scores, verdict

scores(
    chapter,
    {"simulator on the same keys": same, "simulator on other keys": other},
    "PSNR of the model's picture after 1 s (dB)",
    "A grey dot is one trial. A model that ignored its keys would score alike in both rows.",
)
verdict(
    chapter,
    gains,
    paper="The model obeys its keys. A probe reads them from generated video 0.91 times as well as "
    "from reconstructions of real video (Table 2, for a model of one view).",
    ours="PSNR against the simulator on the same keys, minus PSNR against it on other keys",
    unit="dB",
    over="trials",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# A gain above zero means that the keys move the picture towards what the real game would show.
# Nobody told the model what "left" means. It learnt from recordings in which that key was down.
#
# The test is narrow. Every trial starts from one kickoff and lasts one second. PSNR mostly sees
# the floor and the walls, so a model could pass with no ball at all. Our measure is not the
# paper's, so the verdict is about the direction of the effect and not its size. And the paper's
# largest model has 5 billion parameters and learnt from 10,000 hours of play. Expect ours to blur
# a car, misjudge a bounce and forget a boost pad. Try to catch it at each of these.
#
# ## The road ahead
#
# | Chapter | Question | Symbols that it adds |
# |---|---|---|
# | [2. The game](02_game.ipynb) | What does it learn from? | frame $x_t$, keys $a_t$, $P$ players |
# | [3. The codec](03_codec.ipynb) | How do frames become latents? | latent $z_k$ |
# | [4. Flow](04_flow.ipynb) | How is a latent drawn? | flow time $\tau$, velocity $v_\theta$ |
# | [5. The transformer](05_transformer.ipynb) | What network draws it? | token $h$, condition $c$ |
# | [6. Four players](06_players.ipynb) | How do four views share a world? | player $p$ |
# | [7. Streaming](07_streaming.ipynb) | How does it keep up with you? | window $W$ |
# | [8. Kernels](08_kernels.ipynb) | How is that made fast? | |
# | [9](09_distances.ipynb) to [14](14_preference.ipynb) | What does it understand? | |
# | [15. The guide](15_guide.ipynb) | What keeps the ball in play? | state $s_k$ |
# | [16](16_pixels.ipynb) to [24](24_scoreboard.ipynb) | Which parts does it need? | |
# | [25](25_memory.ipynb) to [28](28_reward.ipynb) | What can other papers add? | |
# | [29. Your own game](29_own_game.ipynb) | Can it learn something else? | |
# | [30. Your own idea](30_own_idea.ipynb) | Does a change of yours make it better? | |
# | [31. An agent](31_agent.ipynb) | Can an agent learn to play inside it? | |
#
# Each chapter runs on its own. Its `scale` sets the number of trials and training steps: `"smoke"`
# only proves that the code runs, `"cpu"` suits a laptop, and `"gpu"` and `"paper"` both run more.
#
# ## Exercises
#
# Replace the `...` and run the cell. It tells you whether you are right, and gives a hint if it
# recognises your mistake. The folded cell below each exercise holds a solution.
#
# **1. PSNR.** Compute the PSNR of two uint8 pictures.

# %%
from miralib.book.exercise import Exercise

pair = futures["left"][-1], futures["right"][-1]
wrapped = pair[0] - pair[1]
closeness = Exercise(
    *pair,
    expect=psnr(*pair),
    hint="the formula is in the experiment above, for pixels from 0 to 1.",
    mistakes={
        "uint8 wraps around, so 3 - 5 is 254. Convert to floats before you subtract.": (
            lambda found: any(
                abs(found - psnr(error, 0 * error)) < 0.01
                for error in (wrapped, np.sqrt(wrapped**2))
            )
        ),
        "your pixels go from 0 to 255, and the formula's from 0 to 1.": (
            psnr(*pair) - 20 * np.log10(255)
        ),
        "`np.log` is the natural logarithm. Decibels use base 10.": psnr(*pair) * np.log(10),
    },
)


@closeness.check
def my_psnr(a, b):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@closeness.solution
def solved_psnr(a, b):
    return -10 * np.log10(np.mean((a / 255 - b / 255) ** 2))  # a - b would wrap around in uint8


# %% [markdown]
# **2. Take another seat.** Return the four views of the first step of a match with seed 7, in which
# Orange (player 2) boosts forward and the model drives everybody else.

# %%
def same_as_game(seed, driven):
    """A test of views: are they the first step of a `Game` in which people drive these cars?"""
    rows = {car: np.stack([key_row(names.split())] * 2) for car, names in driven.items()}
    picture = Game(model, seed).step(rows)[-1].picture
    return lambda views: np.array_equal(tile(views)[-1], picture)


orange = Exercise(
    expect=same_as_game(7, {2: "W Boost"}),
    hint="start from the body of `hold`.",
    mistakes={"Orange is still `absent`, so its keys are ignored.": same_as_game(7, {0: ""})},
)


@orange.check
def my_first_step():
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@orange.solution
def solved_first_step():
    keys = np.zeros((4, 9), bool)
    keys[2] = key_row(["W", "Boost"])
    return model.start(seed=7).step(keys, absent=(0, 1, 3))


# %% [markdown]
# **3. Read the keys from a video.** You are given a `stream`, and the `frames`
# `[P, 2 * steps, H, W, 3]` that a copy of it went on to make. In each step Blue held one of the
# `moves`, and the other three players were absent. Return the list of Blue's moves, such as
# `["W", "W D", "W"]`.
#
# `stream.fork()` gives a copy that goes on from the same moment with the same noise, and leaves the
# original as it was. Trying every sequence of $m$ moves over $n$ steps would take $m^n$ rollouts.
# Find a way that takes only $m n$ steps.

# %%
secret = np.random.default_rng(0).permutation(list(choices.values())).tolist()
kickoff = model.start(seed=0)
played, recording = kickoff.fork(), []
for move in secret:
    recording.append(played.step(np.stack([key_row(move.split())] * 4), absent=(1, 2, 3)))
reading = Exercise(
    kickoff,
    np.concatenate(recording, axis=1),
    list(choices.values()),
    expect=lambda found: list(found) == secret,
    hint="the first two frames depend on the first move alone.",
    mistakes={
        "a step makes two frames, and there is one move for each step.": (
            lambda found: len(found) == 2 * len(secret)
        ),
        "the first move is right. Each later try must go on from the moves found so far, and be "
        "compared with the two frames of its own step.": (
            lambda found: len(found) == len(secret) and found[0] == secret[0] and found != secret
        ),
    },
)


@reading.check
def my_moves(stream, frames, moves):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@reading.solution
def solved_moves(stream, frames, moves):
    keys, found = np.zeros((4, 9), bool), []
    for t in range(0, frames.shape[1], 2):
        forks, match = {move: stream.fork() for move in moves}, {}
        for move, fork in forks.items():
            keys[0] = key_row(move.split())
            match[move] = psnr(fork.step(keys, absent=(1, 2, 3)), frames[:, t : t + 2]).mean()
        found.append(max(match, key=match.get))
        stream = forks[found[-1]]  # a later move cannot change these frames, so this one is settled
    return found
