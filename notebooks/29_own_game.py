# %% [markdown]
# # 29. A game of your own
#
# Nothing in the model knows about cars. Can it learn another game, from nothing but screen
# recordings and key logs? Here that game is Doom, through [ViZDoom](https://vizdoom.farama.org) and
# the art of [Freedoom](https://freedoom.github.io). After this chapter you can do the same with
# your own recordings. It needs `pip install vizdoom`.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu" or "gpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
seed = 0

# %%
import contextlib
import csv
from pathlib import Path

import numpy as np

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.media import video
from miralib.book.pictures import labelled_grid
from miralib.book.plots import grids
from miralib.book.results import scores
from miralib.book.text import say, table
from miralib.config import changed
from miralib.data.importer import import_videos
from miralib.data.video import write_video
from miralib.errors import needs
from miralib.metrics.pixels import psnr
from miralib.play import Player
from miralib.training import load_recipe, train

chapter = begin("29_own_game", scale, device, minutes={"smoke": 0.5, "cpu": 12})
folder = chapter.folder / f"seed{seed}"
with needs("vizdoom"):
    import vizdoom

# %% [markdown]
# ## Record
#
# This cell stands in for you and your screen recorder. It leaves what they would: a video, and a
# log of when each key went down and up. Doom differs from the arena in every way that the format
# cares about. It has one player, three keys, a picture of 4:3, and 35 frames a second.

# %%
BUTTONS = {"Left": "TURN_LEFT", "Right": "TURN_RIGHT", "Up": "MOVE_FORWARD"}
MOVES = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [1, 0, 1], [0, 1, 1], [0, 0, 0]]


def record(path, seconds, seed):
    game, rng = vizdoom.DoomGame(), np.random.default_rng(seed)
    game.load_config(str(Path(vizdoom.scenarios_path) / "my_way_home.cfg"))
    game.set_doom_config_path(str(chapter.folder / "vizdoom.ini"))
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in BUTTONS.values()])
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_window_visible(False)
    game.set_seed(seed)
    with contextlib.chdir(chapter.folder):  # it leaves a folder where it starts
        game.init()
    frames, log, held = [], [("time", "key", "event")], [0, 0, 0]
    while len(frames) < 35 * seconds and not game.is_episode_finished():
        if rng.random() < 0.08:
            before, held = held, MOVES[rng.integers(len(MOVES))]
            changes = [(k, b) for k, a, b in zip(BUTTONS, before, held, strict=True) if a != b]
            now = round(len(frames) / 35, 3)
            log += [(now, key, "down" if down else "up") for key, down in changes]
        frames.append(game.get_state().screen_buffer.copy())
        game.make_action(held)
    game.close()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows(log)
    write_video(path, frames, fps=35)


splits = {
    "train": (chapter.pick(smoke=1, cpu=40, gpu=400), chapter.pick(smoke=3, cpu=20, gpu=20)),
    "test": (chapter.pick(smoke=2, cpu=16, gpu=64), 3),
}
for split, (count, seconds) in splits.items():
    for number in range(count):
        if not (path := folder / "recorded" / split / f"run {number}.mp4").exists():
            record(path, seconds, 10_000 * seed + 1000 * (split == "test") + number)

first = folder / "recorded" / "train" / "run 0.mp4"
video(first, "One recording. The start of its log is below.")
say(f"```\n{''.join(first.with_suffix('.csv').read_text().splitlines(True)[:6])}```")

# %% [markdown]
# ## Import
#
# The importer reads each log as a step function, and notes which keys are down at each frame that
# it keeps. On the command line this is `miralib import recorded/train train --fps 16 --separate`.
# [The manual](../docs/own-data.md) has the forms that a log may take, and how several players'
# views are aligned.

# %%
names = list(BUTTONS)
data, test = (
    import_videos(folder / "recorded" / split, folder / split, fps=16, keys=names, separate=True)
    for split in splits
)
clip = data.clip(0, 0, 40)
say(f"`{data}`, and `{clip}`.")
grids({"run 0": clip.keys[0].T}, "frame", "", "Yellow is down.", data.key_names)

# %% [markdown]
# ## Train
#
# A recipe takes its players, keys, rate and shape from imported data. We also cut its updates, and
# keep only its first stage, since there is one view. `miralib train --data train` runs all of it.

# %%
recipe = load_recipe(scale, data=data)
stage, codec_steps = recipe.stages[0], recipe.codec_stage.fit.steps
shorter = changed(stage, {"fit": {"steps": stage.fit.steps * 4 // 5}})
changes = {"codec_stage": {"fit": {"steps": codec_steps // 2}}, "stages": [shorter]}
recipe = changed(recipe, changes | {"sampling": {"steps": 4}})
settings = (
    recipe.world.players,
    " ".join(recipe.world.key_names),
    recipe.codec.fps,
    recipe.codec.size,
)
table(["Players", "Keys", "Frames a second", "Size"], [settings])

train(recipe, folder / "model", data=data, device=chapter.device)
model = miralib.load(folder / "model", chapter.device)

# %% [markdown]
# ## Does it heed the keys?
#
# On recordings that it never saw, the model gets half a second, and draws the next. As a control it
# is also given left for right.

# %%
clips = [test.clip(match, 16, 16, size=model.size) for match in test.matches if match.frames >= 32]
frames, keys = (np.stack([getattr(c, part) for c in clips]) for part in ("frames", "keys"))
swapped = np.concatenate([keys[:, :, :7], keys[:, :, 7:, [1, 0, 2]]], 2)
drawn = {
    "true keys": model.rollouts(frames[:, :, :8], keys, range(len(clips))),
    "left for right": model.rollouts(frames[:, :, :8], swapped, range(len(clips))),
    "frozen frame": frames[:, :, [7] * 8],
}
near = {name: psnr(x, frames[:, :, 8:]).mean((1, 2)) for name, x in drawn.items()}
scores(
    chapter,
    {f"over {name}": near["true keys"] - near[name] for name in list(drawn)[1:]},
    "gain in PSNR with the true keys (dB)",
    "Each dot is a clip. A model that heeds the keys is above zero in both rows.",
)
reels = {name: np.concatenate(x[:6, 0]) for name, x in ({"game": frames[:, :, 8:]} | drawn).items()}
times = [f"clip {n // 8 + 1}" for n in range(len(reels["game"]))]
video(labelled_grid(reels, times, 4), "The first few of those clips, at half speed.", fps=8)

# %% [markdown]
# The drawn frames are a blur, and PSNR is kind to blur. So the gain over the frozen frame proves
# little, and the upper row is the test of the keys. A clip with no turn scores 0 there, which is
# why its interval is wide.
#
# ## Play it
#
# The player takes its keys from the model. These three are named for the arrow keys, and so lie
# there. `miralib serve` and the environments in `miralib.envs` take this model too.

# %%
Player(model)

# %% [markdown]
# ## What this means, and what it does not show
#
# These are minutes of training on minutes of play, and the model forgets a room as soon as it turns
# away. Doom's rough walls also have far more detail than 32 numbers a patch can hold. The arena was
# drawn to suit a small model, and your game was not.
#
# The guide and the instruments that find the ball know only the arena. `miralib evaluate` gives
# your game the rest of the report card, from the tenth of its recordings that training held out.
#
# ## Exercises
#
# **1. Hold the last seen.** A key goes down at `times[0]`, up at `times[1]`, and so on. Return
# whether it is down at each of `frames`, which are times too.

# %%
moments = np.array([0.1, 0.25, 0.4]), np.array([0, 0.1, 0.2, 0.3, 0.5])
holding = Exercise(
    *moments,
    expect=[0, 1, 1, 0, 1],
    hint="count the events up to each frame.",
    mistakes={
        "an event at the very time of a frame counts for that frame.": [0, 0, 1, 0, 1],
        "the key is up before the first event.": [1, 0, 0, 1, 0],
        "those are the counts of events. Which counts leave the key down?": [0, 1, 1, 2, 3],
    },
)


@holding.check
def my_rows(times, frames):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@holding.solution
def solved_rows(times, frames):
    return np.searchsorted(times, frames, "right") % 2


# %% [markdown]
# **2. Align the views.** One event is at `anchors[i]` seconds in player `i`'s video. Return how
# much to cut from the start of each, so that all begin together and as little as possible is lost.

# %%
aligning = Exercise(
    np.array([3.0, 1.5, 2.0]),
    expect=[1.5, 0, 0.5],
    hint="who began last?",
    mistakes={
        "a video in which the event comes late began early, and has more to cut.": [0, 1.5, 1],
        "that also cuts the time before the event that all of the videos have.": [3, 1.5, 2],
    },
)


@aligning.check
def my_cuts(anchors):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@aligning.solution
def solved_cuts(anchors):
    return anchors - anchors.min()


# %% [markdown]
# **3. Find the lag.** A recorder and a key logger seldom start together, and a model cannot learn
# keys that come after their effects. In this toy game each of the `frames` `[T, W]` is one row of
# pixels. A turn of 1 rolls it one pixel to the left, as `np.roll(frame, -1)` does, a turn of -1
# rolls it to the right, and 0 leaves it. Row `t` of the `log` should be the turn that leads from
# frame `t` to frame `t + 1`, but it stands in row `t + lag`. Return the `lag`, from -5 to 5, with
# which the log agrees best with the pictures.

# %%
draws = np.random.default_rng(0)
wall, true_turns = draws.random(24), draws.integers(-1, 2, 60)
panorama = np.stack([np.roll(wall, -true_turns[:t].sum()) for t in range(60)])
timing = Exercise(
    panorama, np.roll(true_turns, 3),
    expect=3,
    hint="read each turn from two frames first. Then slide the log along those turns.",
    mistakes={
        "that is the shift that would mend the log. A late log has a positive lag.": -3,
        "row t causes the change from frame t to frame t + 1, and not that into frame t.": 2,
        "that is a place in the list of lags, which begins at -5.": 8,
    },
)


@timing.check
def my_lag(frames, log):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@timing.solution
def solved_lag(frames, log):
    def turn_at(t):
        return min((-1, 0, 1), key=lambda n: np.abs(np.roll(frames[t], -n) - frames[t + 1]).sum())

    turns = [turn_at(t) for t in range(len(frames) - 1)]

    def agreement(lag):
        rows = [t for t in range(len(turns)) if 0 <= t + lag < len(log)]
        return np.mean([turns[t] == log[t + lag] for t in rows])

    return max(range(-5, 6), key=agreement)
