# %% [markdown]
# # 11. Control and counterfactuals
#
# A rollout can look right and take no notice of you. Do the keys *cause* what they should? After
# this chapter you can check whether the puck is where it belongs, read the keys back from a video,
# and ask the model and the simulator the same "what if?".
#
# We ask on the table, whose model learnt from pictures and keys alone. The last section takes the
# hardest of the questions to the arena.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # the folder of a model of the arena; None is the shipped one
table_weights = None  # and of the table

# %%
import numpy as np

import miralib
from miralib.arena import CAR_NAMES
from miralib.book import begin
from miralib.book.attention_map import view_names
from miralib.book.exercise import Exercise
from miralib.book.media import slider, video
from miralib.book.pictures import beside, gallery, paint_labels
from miralib.book.results import finding, ranges, trends, verdict
from miralib.book.spotted import maps, percent, shares
from miralib.book.table_marks import ringed
from miralib.book.text import say, source
from miralib.data.video import tile
from miralib.labels import BALL_LABEL
from miralib.metrics import counterfactuals
from miralib.metrics.action_probe import pressed
from miralib.metrics.arr import arr
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.counterfactuals_cases import film, hit_cases
from miralib.metrics.damage import blurred, noisy
from miralib.metrics.intervals import share
from miralib.metrics.spotter import load_spotter
from miralib.metrics.table.predictors import reconstructions, rollouts
from miralib.metrics.table.probe import colour_probe
from miralib.table import FPS, KEYS, find_bodies, moments, scores
from miralib.table.forks import find_fork, fork_trials
from miralib.table.instruments import PLACED
from miralib.table.moments import video_of

chapter = begin("11_control", scale, device, minutes={"smoke": 0.4, "cpu": 1.5})
model = miralib.load(table_weights, chapter.device, game="table")
drawing = rollouts(model)

# %% [markdown]
# ## A judge that only looks
#
# We need someone to watch thousands of frames and say where the bodies are. On the table each body
# has a colour that nothing else has, so the **finder** needs no network: a body's place is the
# centre of its colour. It looks at one view at a time, and knows nothing of the model.
#
# Test the judge before the model. It should see through blur and noise, and refuse a body that is
# missing or that shows twice.

# %%
count = chapter.pick(smoke=2, cpu=24, gpu=128)
played = [moments.moment_of(TEST_SEED + n) for n in range(count)]
views, masks = played[0].match.render_with_masks()
puck = (masks == BALL_LABEL)[..., None]
versions = {
    "real": views,
    "damaged": noisy(blurred(views, 2), 8),
    "puck erased": np.where(puck, 0, views),
    "puck twice": np.where(puck | np.roll(puck, views.shape[2] // 2, 2), 255, views),
}
gallery(
    {name: ringed(x, find_bodies(x)) for name, x in versions.items()},
    view_names(model),
    "A ring is where the finder puts a body. One that is not there exactly once gets none.",
)
say(
    f"A body is **placed** if it is there exactly once, and within {PLACED:g} pixels of its true "
    "place. That is the radius of a player's disc."
)

# %% [markdown]
# ## Does the model follow the match?
#
# The model gets 0.8 s of real play, and then everybody's true keys. The game has no chance in it,
# so there is one right answer. Two baselines show what is easy: the last real frame, **frozen**,
# and every body going on at **constant velocity**.
#
# There is a ceiling too. Collisions magnify small errors, and no model sees places exactly. So we
# also run the true simulator from a start in which each body is **nudged** by half a pixel.

# %%
frames = range(chapter.pick(smoke=FPS // 2, cpu=4 * FPS, gpu=4 * FPS))
real, drawn = (video_of(arm, played[:1], frames)[0] for arm in (moments.simulated, drawing))
video(beside(tile(real), tile(drawn)), "Left: the simulator. Right: the model, on the same keys.")

horizons = [seconds for seconds in (0.25, 0.5, 1, 2, 3, 4) if seconds * FPS <= len(frames)]
arms = {"model": drawing, "nudged": moments.nudged, "frozen": moments.frozen}
found = {name: scores.prediction(arm, played, horizons) for name, arm in arms.items()}
found["constant velocity"] = scores.constant_velocity(played, horizons)
for body in ("players", "puck"):
    trends(
        chapter,
        horizons,
        {
            name: 100 * np.stack([scores.by_match(x[f"{body}_placed_{t:g}s"]) for t in horizons], 1)
            for name, x in found.items()
        },
        "time since the last real frame (s)",
        f"{body} placed (%)",
        f"The {body}, over {count} matches. The gap to the nudged simulator is the model's own.",
        within=(0, 100),
    )

# %% [markdown]
# ## Can the keys be read back?
#
# The paper has no simulator to ask, so it measures control in another way. An **action probe**
# watches a short window of video, and gives each key a score that is high if it seems to be down.
#
# Take a window in which a key really was down, and all windows that score at least as high. The
# share of those in which the key was down is a *precision*. Its mean over all windows with that key
# is the **average precision** (AP), which is 1 if they all rank above the windows without it. The
# **action recoverability ratio** compares the probe's AP on rollouts with that on the codec's copy
# of the truth, for each key:
#
# $$\mathrm{ARR} = \frac{\mathrm{AP}(\text{rollout})}{\mathrm{AP}(\text{reconstruction})}.$$
#
# Dividing forgives the probe's own faults and the codec's. But the floor is not 0. Suppose that a
# key is down in a share $p$ of the windows, and that the rollout shows nothing of it. The windows
# above any score are then a random sample, so each precision is about $p$, and ARR is about
# $p / \mathrm{AP}(\text{reconstruction})$. Two controls in the figure measure this floor.
#
# The paper's probe is a small network on DINO's features. Ours, the **colour probe**, is a small
# network on the finder's places, and it reads `Space` from the halo that this key draws.
# We compute ARR by hand, as a mean over the keys that anybody pressed.

# %%
some = played[: chapter.pick(smoke=2, cpu=12, gpu=64)]
generated, copies = (video_of(arm, some, frames) for arm in (drawing, reconstructions(model)))
true_keys = [moment.causes()[:, frames] for moment in some]
was_down = pressed(np.stack(true_keys)).reshape(-1, len(KEYS))  # [windows, keys]


def average_precision(guesses, down):
    return np.mean([down[guesses >= guess].mean() for guess in guesses[down]])


def precision_by_key(videos):
    guesses = np.reshape([colour_probe().read(each) for each in videos], was_down.shape)
    used = np.flatnonzero(was_down.any(0))
    return np.array([average_precision(guesses[:, key], was_down[:, key]) for key in used])


by_hand = np.mean(precision_by_key(generated) / precision_by_key(copies))

# %% [markdown]
# The library's `arr` gives the same number. It adds an interval over matches, and the two controls:
# the rollouts scored against another match's keys, and a frozen frame. In the figure, `LShiftKey`
# is the key that sprints, and `Space` the one that blows. `Space` is the rarest, but its halo is
# easy to draw and to read, so it need not lag as the paper's rare keys do.

# %%
read = arr(generated, copies, true_keys)
assert np.isclose(by_hand, read["arr"]["mean"], atol=1e-3)
overall = {"the model": read["arr"], "wrong keys": read["shuffled_keys"], "frozen": read["frozen"]}
by_rate = sorted(read["keys"].items(), key=lambda item: -item[1]["rate"])
by_key = {f"{key}, in {each['rate']:.0%} of windows": each["arr"] for key, each in by_rate}
charts = {
    label: {name: (x["mean"], x["low"], x["high"]) for name, x in rows.items() if x}
    for label, rows in {"ARR over all keys": overall, "ARR of each key": by_key}.items()
}
if scale != "smoke":
    ranges(charts, "By the colour probe. In the paper, rare keys lag (Figure 13).")
finding(
    chapter,
    f"ARR is {read['arr']['mean']:.2f} over {len(some)} matches, and "
    f"{read['shuffled_keys']['mean']:.2f} against another match's keys. The paper's single-player "
    "model of a billion parameters has 0.91, in a far harder game and by its own probe.",
)

# %% [markdown]
# ## Experiment: what if I had missed?
#
# ARR has a gap. The bots' keys follow from what they see, so a model could ignore the keys, guess
# what a bot would do, and still score. A **counterfactual** closes that gap. We stop a match at one
# frame, and go on twice with keys that the bot did not choose. With one set a player hits the puck,
# and with the other it misses. Everything else is the same, down to the model's noise.

# %%
forks = [find_fork(TEST_SEED + n) for n in range(count)]
fork = forks[0]
sides = [video_of(arm, [fork.hit, fork.miss], range(FPS)) for arm in (moments.simulated, drawing)]
both = np.concatenate([beside(*(x[branch, fork.player] for x in sides)) for branch in (0, 1)], 1)
hit, miss = (" + ".join(np.compress(x.future[fork.player, 0], KEYS)) for x in (fork.hit, fork.miss))
slider("seconds", {f"{(n + 1) / FPS:.2f}": picture for n, picture in enumerate(both)})
video(
    both,
    f"At half speed. Above, the blue player holds {hit} and hits the puck. Below, it holds {miss} "
    "and misses. The simulator is on the left, and the model on the right.",
    fps=FPS / 2,
)

# %% [markdown]
# That is simply the first case, and the model's puck need not follow the simulator's in it. So we
# count over many cases. A branch is **right** if its puck ends nearer to the true place than half
# the distance between the two true endings.
#
# Every case has one hit and one miss, and no place is right for both. So a model that always hits,
# always misses or ignores the keys gets half of the branches at best.

# %%
source(fork_trials)
right = {name: fork_trials(arm, forks) for name, arm in arms.items()}
shares(
    chapter,
    {
        "hit is right": {name: share(x[:, 0]) for name, x in right.items()},
        "miss is right": {name: share(x[:, 1]) for name, x in right.items()},
        "both are right": {name: share(x.all(1)) for name, x in right.items()},
    },
    f"Hit or miss, in {len(forks)} matches.",
)
verdict(
    chapter,
    100 * scores.by_match(right["model"]),
    paper="The model captures the physical interplay of the players and the ball (Figure 1).",
    ours="The share of branches that end with the puck where physics has it",
    unit="%",
    above=50,
)

# %% [markdown]
# ## The same question in the arena
#
# In the arena, colours will not do, so the judge is the **spotter**: two small networks that read
# one view at a time. One labels each pixel. The other tells where the camera stands and points. The
# ball's size gives its distance, so a single view is enough to put it on the field.
# [The manual](../docs/instruments.md#the-spotter) shows how the spotter was tested.
#
# The arena's model has a guide, which learnt the physics from true states. So this tests that
# model, and not the paper's method. The first run searches for cases, and later ones remember them.

# %%
arena = miralib.load(weights, chapter.device, game="arena")
cases = hit_cases(chapter.pick(smoke=1, cpu=8, gpu=64), size=arena.size)
imagined = counterfactuals.imagine(arena, cases)
case, ends = cases[0], imagined[:, :, :, -1]
gallery(
    {"real": case.endings[0], "the spotter": paint_labels(load_spotter().labels(case.endings[0]))},
    CAR_NAMES,
    "One moment of a match that the spotter never saw.",
)
pairs = zip(film(case), imagined[0], strict=True)
video(
    np.concatenate([beside(*map(tile, pair)) for pair in pairs], 1),
    f"At half speed. Above, {CAR_NAMES[case.fork.car]} hits the ball, and below it misses. The "
    "simulator is on the left, and the model on the right.",
    fps=FPS / 2,
)
maps(
    {
        f"{who}, {name}": (endings[branch], case.balls[branch])
        for branch, name in enumerate(["hit", "miss"])
        for who, endings in {"simulator": case.endings, "model": ends[0]}.items()
    },
    "The last frames from above. An arrow is a camera, and a dot is where that view puts the ball.",
)
struck = counterfactuals.score_hits(cases, ends)["model"]["right"]
finding(chapter, f"In {len(cases)} matches, {percent(struck)} of the branches are right.")

# %% [markdown]
# ## What this means, and what it does not show
#
# These tests form a ladder. To move a player, a model needs only that player's keys. To keep the
# puck, it must carry a velocity through time. To tell a hit from a miss, it must join one player's
# keys to a body that no key moves. Note on which rung a model stops.
#
# The game is chaotic, as the nudged simulator shows. So a puck that is not placed after 4 s may
# still belong to a sensible match. Read that figure together with whether all five bodies are
# there, and whether the views agree. `miralib evaluate --game table` prints them all, and with
# `--full` it takes more matches.
#
# ## Exercises
#
# **1. Write the judge.** Each of `masks` `[N, H, W]` is true where a view has the puck's colour.
# Return whether the puck is placed in each: its pixels form exactly one connected patch, whose
# centre is within `radius` of the true `place`. A place is a row and a column.

# %%
from scipy import ndimage

patches = np.zeros((6, 8, 12), bool)
patches[0, 2:4, 6:8] = True
patches[1, 2:4, 1:3] = patches[1, 2:4, 9:11] = True
patches[3, 4:6, 7:9] = True
patches[4, 2:4, 5:7] = patches[4, 6:8, 10:12] = True
patches[5, 1:5, 4:8] = True
judging = Exercise(
    patches, (2.5, 5.5), 2.5,
    expect=[True, False, False, False, False, True],
    hint="`ndimage.label` numbers the connected patches of a mask, and counts them.",
    mistakes={
        "two pucks can have their common centre at the true place.": [1, 1, 0, 0, 0, 1],
        "a puck that shows twice is not placed, even if one copy is right.": [1, 0, 0, 0, 1, 1],
        "measure the straight distance, and not each axis alone.": [1, 0, 0, 1, 0, 1],
    },
)


@judging.check
def my_judge(masks, place, radius):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@judging.solution
def solved_judge(masks, place, radius):
    placed = []
    for mask in masks:
        _, count = ndimage.label(mask)
        if count != 1:
            placed.append(False)
            continue
        centre = np.argwhere(mask).mean(0)
        placed.append(np.linalg.norm(centre - place) <= radius)
    return placed


# %% [markdown]
# **2. Try to cheat.** You are given the true last frames of the arena's cases,
# `[cases, 2, P, H, W, 3]`. Return those of a model that draws perfect pictures, but always hits.
# Then score them with `counterfactuals.hit_trials`.

# %%
true_ends = np.stack([each.endings for each in cases])


def always(branch):
    """A test of whether both branches of every case show that true one."""
    return lambda drawn: np.shape(drawn) == true_ends.shape and all(
        (both == case.endings[branch]).all() for both, case in zip(drawn, cases, strict=True)
    )


cheat = Exercise(
    true_ends,
    expect=always(0),
    hint="the first branch is the hit.",
    mistakes={
        "that model always misses.": always(1),
        "those are the true endings, in which the second branch misses.": true_ends,
    },
)


@cheat.check
def my_cheat(endings):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@cheat.solution
def solved_cheat(endings):
    return endings[:, :1].repeat(2, axis=1)
