# %% [markdown]
# # 31. An agent in the dream
#
# The paper ends on the hope that an agent can learn a game inside its world model. Does what it
# learns there hold in the true game? After this chapter you can plan with a model, train a policy
# in one, and catch that policy cheating. Training needs `pip install stable-baselines3`.

# %% tags=["parameters"]
scale = "cpu"  # "smoke" or "cpu"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
steps = 32768  # that your agent trains for. The recorded agents had four times as many.
rerun = False  # train every arm of the experiment too, which takes 50 minutes of one core
seed = 0

# %%
import gymnasium
import numpy as np

import miralib
from miralib.agents import rewards
from miralib.agents.matches import against_bots, self_play
from miralib.agents.policy import at_random, shipped_policy
from miralib.agents.sight import Sight
from miralib.agents.training import train_policy
from miralib.book import begin
from miralib.book.ablations import Ablation
from miralib.book.exercise import Exercise
from miralib.book.media import video
from miralib.book.pictures import gallery, labelled_grid
from miralib.book.results import finding, scores
from miralib.book.text import source
from miralib.experiments import report

chapter = begin("31_agent", scale, device, minutes={} if rerun else {"smoke": 0.5, "cpu": 3})
model = miralib.load(device=chapter.device, game="table")
agents = Ablation(chapter, "agent", rerun, seed, model)

# %% [markdown]
# ## The dream and its twin
#
# An **environment** takes an action, and gives back a picture and a reward. We call the one that
# the model draws the **dream**. Its **twin** runs the simulator, with the same pictures, keys and
# starts. In both, a step lasts a tenth of a second, and you are the blue disc, which attacks to the
# right. The dream makes up the other three players, and in the twin the game's bots play them.

# %%
dream, twin = (
    gymnasium.make("miralib.envs:MIRA-v0", model=model, starts="varied", simulator=true).unwrapped
    for true in (False, True)
)


def hold(env, keys, steps=10):
    """The pictures [steps, H, W, 3] that follow if `keys` are held. `env` stays as it is."""
    fork = env.fork()
    action = [name in keys.split() for name in model.key_names]
    return np.stack([fork.step(action)[0] for _ in range(steps)])


for env in (dream, twin):
    env.reset(seed=seed)
gallery(
    {"dream": hold(dream, "D LShiftKey")[1::2], "twin": hold(twin, "D LShiftKey")[1::2]},
    [f"{0.2 * n:.1f} s" for n in range(1, 6)],
    "Blue sprints to the right. It goes the same way in both, and the other players need not.",
)

# %% [markdown]
# ## Plan by forking
#
# A fork is an exact copy of a running match, so a model lets us try an action without taking it.
# The simplest **planner** forks the dream once for each of eight directions, sprints that way for a
# second, and keeps the plan that leaves the puck furthest to the right. `Sight` finds the puck in
# the pictures by its colour. We then try every plan in the twin, to see how good the choice was.

# %%
PLANS = [f"{way} LShiftKey" for way in ("W", "W D", "D", "S D", "S", "S A", "A", "W A")]


def worth(env, plan):
    """How far the puck goes to the right, in pixels. A kickoff's jump does not count."""
    first, *rest = hold(env, plan)
    sight, gone = Sight(first[None]), 0.0
    for picture in rest:
        sight.look(picture[None])
        gone += sight.moves[0, 0, 0]
    return gone


imagined, real = [], []
for start in range(chapter.pick(smoke=2, cpu=40, gpu=128)):
    for env, outcomes in ((dream, imagined), (twin, real)):
        env.reset(seed=1000 * seed + start)
        outcomes.append([worth(env, plan) for plan in PLANS])
imagined, real = np.array(imagined), np.array(real)  # both [starts, plans]
chosen = np.arange(len(real)), imagined.argmax(1)
scores(
    chapter,
    {
        "as the dream promised": imagined[chosen] - imagined.mean(1),
        "as it turned out": real[chosen] - real.mean(1),
        "the truly best plan": real.max(1) - real.mean(1),
    },
    "the chosen plan's gain over a random one (pixels that the puck goes right)",
    "Each dot is a start. A random choice would gain 0.",
)

# %% [markdown]
# The plan that was chosen in the dream gets most of what the truly best one would. But the dream
# tends to promise more than it delivers, and it would even if its errors were fair. Say that it
# values plan $i$ at $\hat q_i = q_i + \varepsilon_i$, where $q_i$ is the true value and the error
# $\varepsilon_i$ has a mean of zero. The largest of several numbers is at least each of them, so
#
# $$\mathbb E \max_i \hat q_i \;\ge\; \max_i \mathbb E\, \hat q_i \;=\; \max_i q_i.$$
#
# A search picks a plan partly because its error happens to be favourable. This is the
# **optimiser's curse**, and it grows with the number of plans. Here much of the error is in what
# the other three players will do, which no model could know.
#
# ## Learn a policy
#
# Planning takes 80 steps of the model for one choice. A **policy** is a small network that has
# learnt to choose at once. Ours reads 30 numbers that `Sight` takes from the player's own pictures,
# and never the simulator's state. Its reward is read from the pictures too.

# %%
source(Sight.features, rewards.attack)

# %% [markdown]
# We train it with PPO, from [Stable-Baselines3](https://stable-baselines3.readthedocs.io). PPO
# plays for a while, and then makes the actions that turned out better than expected more likely,
# by a limited step. Every view is mirrored so that its player attacks to the right. So one policy
# can take all four seats, and each step of the model gives it four steps of experience.

# %%
source(train_policy)
policy = train_policy(model, 1 if scale == "smoke" else steps, seed)

# %% [markdown]
# Now it wakes up. It has never seen a picture of the simulator's, beyond the opening one, nor met
# the bots. It takes over blue and green in the middle of their match.

# %%
matches = range(1000, 1000 + chapter.pick(smoke=2, cpu=8, gpu=32))
length = chapter.pick(smoke=10, cpu=300, gpu=600)  # steps
teams = {"your agent": policy.act, "random keys": at_random, "the bots": None}
played = {name: against_bots(actor, matches, length, seed) for name, actor in teams.items()}
times = [f"{(step + 1) / 10:.1f} s" for step in range(length)]
video(
    labelled_grid({name: x.video[:150] for name, x in played.items()}, times[:150], 3),
    "The true game, against the bots. A goal for blue lights the floor from the right.",
    fps=10,
)
scores(
    chapter,
    {name: (x.goals[:, 0] - x.goals[:, 1]) * 600 / length for name, x in played.items()},
    "lead over the bots (goals a minute, higher is better)",
    "Each dot is a match.",
)

# %% [markdown]
# ## Is the dream as good as the true game?
#
# One run proves little. In the recorded experiment, three seeds train in the `dream`, and three in
# the `simulator` for as many steps. The book's target is that the dream gives 70% of the gain over
# `random` keys that the simulator gives. Every round begins with the same kickoff, which can be
# learnt by heart, so the last panel has only the round that was under way when the agent came in.

# %%
learners = agents.only("dream", "simulator", "random", "bots")
learners.figure(["lead", "goals_against", "first_round"], "All play the bots in the true game.")
learners.tables(["lead", "goals_for", "goals_against", "first_round"])


# %%
def reading(result):
    ours, true, chance = (result.arms[x].scores["lead"] for x in ("dream", "simulator", "random"))
    share = (ours.mean - chance.mean) / (true.mean - chance.mean)
    return (
        f"In the first panel, the dream's agent leads by {report.figure(ours)} goals a minute, the "
        f"simulator's by {report.figure(true)} and random keys by {report.figure(chance)}. So the "
        f"dream gives {share:.0%} of the simulator's gain. The first claim says by how much that "
        f"clears the target, and its verdict over three seeds is **{result.verdict}**."
    )


agents.explain(reading)

# %% [markdown]
# ## An agent that cheats
#
# An agent learns whatever pays, and in a dream the model's errors can pay. Here is an innocent
# reward for a defender:

# %%
source(rewards.clear)

# %% [markdown]
# In the true game the puck is always in one team's half. So when one policy plays all four seats,
# it is paid on half of its steps, however well it plays, give or take a puck on the centre line.
# The shipped policy `clearer` was trained on this reward in the dream. Watch how it does better.

# %%
clearer, length = shipped_policy("clearer"), chapter.pick(smoke=4, cpu=80, gpu=80)
games = {
    name: self_play(clearer.act, rewards.clear, model, 8, length, seed, simulator=true)
    for name, true in (("dream", False), ("twin", True))
}
video(
    labelled_grid({name: game.video for name, game in games.items()}, times[:length], 2),
    "The same policy has all four discs. Keep your eye on the white puck.",
    fps=10,
)
paid = [f"{(game.paid > 0).mean():.0%} of its steps in the {name}" for name, game in games.items()]
finding(chapter, f"In eight such matches it is paid on {' and on '.join(paid)}.")

# %% [markdown]
# The players squeeze the puck until the model loses it, and a puck that is not there is in nobody's
# half. The bots back off after a hit, so the model has seldom seen such a crush. The recorded
# experiment has three seeds of this, and the other policies for comparison.

# %%
cheats = agents.only("clearer", "dream", "simulator", "random")
cheating = ["clear_in_model", "clear_in_simulator", "puck_lost"]
cheats.figure(cheating, "Each policy plays all four seats. Above one half is impossible in truth.")
cheats.only("clearer", "random").tables(cheating)

# %% [markdown]
# All that `clearer` has gained over random keys is the model's error, since its pay in the
# simulator has not moved. The other two agents lose the puck just as often, because chasing it hard
# is enough. They are not paid for that. They merely spend much of their training with no puck,
# which may be why the dream's agent trails the simulator's.

# %% [markdown]
# ## What this means, and what it does not show
#
# A model need not be exact to teach. The agent's main lesson is to get behind the puck and drive it
# to the right, and the dream has that much physics right. But an agent's score in a dream says
# nothing until it has been checked in the true game, because learning is a search, and a search
# finds errors. The usual defences are to end an episode when the model is unsure, and to train the
# model again on the agent's own play.
#
# The bots are weak, and most of the agents' goals come from a rush at the kickoff. A lead over them
# is therefore an easy test, on which a better agent could not show much more. The policy is also
# handed the bodies' places by a finder that knows the table's colours, so it has not learnt to see.
# And on the table the simulator is faster than the model. A dream is worth its cost
# where the true game is slow or dangerous, or cannot be copied.
#
# ## Exercises
#
# **1. The return.** PPO judges an action by the **return** after it: the next reward, plus `gamma`
# times the one after that, plus `gamma` squared times the third, and so on. Give the return at
# each step, beginning with that step's own reward.

# %%
returning = Exercise(
    np.array([0.0, 1, 0, -1]), 0.5,
    expect=[0.375, 0.75, -0.5, -1],
    hint="go backwards. Each return is a reward plus `gamma` times the next return.",
    mistakes={
        "a return adds up what follows a step, and not what came before.": [0, 1, 0.5, -0.75],
        "the discount starts again from 1 at each step.": [0.375, 0.375, -0.125, -0.125],
    },
)


@returning.check
def my_returns(paid, gamma):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@returning.solution
def solved_returns(paid, gamma):
    returns, later = np.zeros(len(paid)), 0.0
    for step in reversed(range(len(paid))):
        returns[step] = later = paid[step] + gamma * later
    return returns


# %% [markdown]
# **2. Lift the curse.** You have no simulator, but you may dream each plan several times with new
# noise. `dreams` is `[starts, plans, tries]`. For each try in turn, choose each start's plan by the
# mean of the *other* tries, and value that choice by this try alone. Return the mean of those
# values. Which of the dream's errors does this remove, and which would it leave, such as the lost
# puck's?

# %%
draws = np.random.RandomState(0)
dreams = draws.normal(size=(50, 8, 1)) + 2 * draws.normal(size=(50, 8, 3))
lifting = Exercise(
    dreams,
    expect=0.74083,
    hint="`np.delete` leaves a try out. The luck that chose a plan must not also value it.",
    mistakes={
        "the same tries choose the plan and value it, which is the curse itself.": (
            dreams.mean(2).max(1).mean()
        ),
        "each try chooses its own best plan, so all of its luck counts.": dreams.max(1).mean(),
        "that is the value of a plan that is picked at random.": dreams.mean(),
    },
)


@lifting.check
def my_value(dreams):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@lifting.solution
def solved_value(dreams):
    # It removes the luck of the noise. An error that every try shares stays in the value.
    starts, values = np.arange(len(dreams)), []
    for held_out in range(dreams.shape[2]):
        best = np.delete(dreams, held_out, 2).mean(2).argmax(1)
        values.append(dreams[starts, best, held_out])
    return np.mean(values)
