# %% [markdown]
# # 4. Flow matching and diffusion forcing
#
# How can a network *draw* one future, when many are possible? You will build the answer on points
# in a plane, make it fast, make it last, and then watch the real model do the same to a latent.

# %% tags=["parameters"]
scale = "cpu"  # "smoke", "cpu", "gpu" or "paper"
device = "auto"  # "auto", "cpu", "cuda" or "mps"
weights = None  # a model's folder; None is the table's shipped model

# %%
import math
from functools import partial

import numpy as np
import torch
from torch import nn

import miralib
from miralib.book import begin
from miralib.book.exercise import Exercise
from miralib.book.history import history, world_stages
from miralib.book.inside import decode, encode, velocity
from miralib.book.media import slider
from miralib.book.pictures import gallery
from miralib.book.plots import clouds
from miralib.book.results import scores, trends, verdict
from miralib.book.text import source
from miralib.data.video import tile
from miralib.loading import shipped
from miralib.metrics.clips import TEST_SEED, unseen_clip
from miralib.world import flow
from miralib.world.objective import flow_times

chapter = begin("04_flow", scale, device, minutes={"smoke": 0.35, "cpu": 1})
STEPS = chapter.pick(smoke=20, cpu=1500, gpu=5000)  # the toys are tiny, and stay on the CPU
SEEDS = range(chapter.pick(smoke=2, cpu=5, gpu=12))


# %% [markdown]
# ## From noise to data
#
# A car reaches the ball, which may bounce left or right. A network that is trained to predict the
# next frame by squared error will predict the average: half a ball on each side. We want it to pick
# one. Our toy has six possible futures, each a small cloud of points. Their average is the empty
# centre.
#
# **Flow matching** starts from a point of pure noise $z_0$ and moves it until it is a point of data
# $z_1$. To train, pair any noise with any data, and pick a **flow time** $\tau$ from 0 to 1. That
# gives a point on the line between them. The network $v_\theta$ sees only that point and $\tau$,
# and must guess the line's direction, the **velocity**:
#
# $$z_\tau = \tau z_1 + (1 - \tau) z_0, \qquad
#   \mathcal L = \mathbb E\, \lVert v_\theta(z_\tau, \tau) - (z_1 - z_0) \rVert^2.$$
#
# Flow time has nothing to do with the time of the game. Here is all of it by hand. Ignore `delta`
# and `context` for now: both will be zero or empty until we need them.

# %%
def on_circle(angle):
    return 1.6 * torch.stack([angle.cos(), angle.sin()], dim=-1)


def futures(count):
    return on_circle(math.tau / 6 * torch.randint(6, (count,))) + 0.08 * torch.randn(count, 2)


class Toy(nn.Sequential):
    """v(z [N, 2], tau [N], delta [N]), which may also be told `extra` numbers of context."""

    def __init__(self, extra=0):
        hidden = [nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()]
        super().__init__(nn.Linear(4 + extra, 64), *hidden, nn.Linear(64, 2))

    def forward(self, z, tau, delta, context=()):
        return super().forward(torch.column_stack([z, 4 * tau, 4 * delta, *context]))


def flow_loss(v, z1, tau):
    z0 = torch.randn_like(z1)
    z_tau = tau[:, None] * z1 + (1 - tau[:, None]) * z0
    return (v(z_tau, tau, 0 * tau) - (z1 - z0)).square().mean()


# %%
def train(loss, seed, extra=0):
    torch.manual_seed(seed)
    v = Toy(extra)
    adam = torch.optim.Adam(v.parameters(), lr=0.01, fused=True)
    for step in range(STEPS):
        adam.param_groups[0]["lr"] = 0.01 * (1 - step / STEPS)
        adam.zero_grad()
        loss(v).backward()
        adam.step()
    return v.requires_grad_(False)


plain = [train(lambda v: flow_loss(v, futures(256), torch.rand(256)), seed) for seed in SEEDS]

data, tau = futures(1000), torch.rand(1000)
with torch.random.fork_rng():  # so that both losses draw the same noise
    by_hand = flow_loss(plain[0], data, tau)
assert torch.allclose(by_hand, flow.flow_matching_error(plain[0], data, tau).mean())

# %% [markdown]
# Many lines pass through each point, so the network cannot know which one it is on. What does it
# learn instead? Write $u = z_1 - z_0$ for a line's velocity, and $\bar u$ for the mean of $u$ over
# the lines that are at the point $z$ at time $\tau$. That is a **conditional mean**,
# $\bar u(z, \tau) = \mathbb E[u \mid z_\tau = z]$. Over those lines, an answer $v$ has the loss
#
# $$\mathbb E\, \lVert v - u \rVert^2 = \lVert v - \bar u \rVert^2
#   + 2\, (v - \bar u) \cdot \mathbb E[\bar u - u] + \mathbb E\, \lVert \bar u - u \rVert^2.$$
#
# The middle term is zero, by the definition of $\bar u$, and the last does not depend on $v$. So
# the best answer is $v = \bar u$, and the last term is a loss that no network can remove.
#
# An average of futures was the very thing that we set out to avoid. Why is an average of velocities
# harmless? Picture a crowd of points, each moving along its own line. Its density $p_\tau$ is the
# noise's at $\tau = 0$ and the data's at $\tau = 1$. The number of points in a small region changes
# only by the net flow across its border. That flow is the sum of the velocities of the points
# there, which is their density times their *mean* velocity. This is the **continuity equation**,
# in which the divergence $\nabla \cdot$ measures the net flow out of a place:
#
# $$\frac{\partial p_\tau}{\partial \tau} = -\nabla \cdot (p_\tau\, \bar u).$$
#
# Now picture a second crowd, which starts from the same noise, and in which every point follows
# $\bar u$. Its density obeys the same equation from the same start. For a smooth $\bar u$ that
# equation has only one solution, so the two crowds have the same density at every $\tau$. Single
# points take other paths, but the second crowd too ends with the distribution of the data.
#
# So to **sample**, we take a small step along the learned velocity and ask again. Each step commits
# the point a little more to one cloud, and the noise that it started from decides which. The steps
# must be small. At $\tau = 0$ a point says nothing about its $z_1$, so
# $\bar u = \mathbb E\, z_1 - z$, and one step of length 1 takes all noise to the mean of the data.

# %%
source(flow.integrate)


def sample(v, noise, steps):
    return flow.integrate(v, noise, np.linspace(0, 1, steps + 1).tolist(), noise.shape[:1])


def ignoring_delta(v):
    """These networks were only ever trained with `delta` at zero."""
    return lambda z, tau, delta: v(z, tau, 0 * delta)


noise = torch.randn(500, 2)
path = [noise[:80]]
for k in range(32):
    path.append(flow.integrate(ignoring_delta(plain[0]), path[-1], [k / 32, (k + 1) / 32], [80]))
clouds(
    {"noise": noise, "paths": torch.stack(path)},
    data,
    "Grey is the data. A path first heads for the centre, and then bends towards one cloud.",
)
clouds(
    {f"steps: {n}": sample(ignoring_delta(plain[0]), noise, n) for n in (1, 2, 4, 32)},
    data,
    "The paths bend, so long steps miss. A single step lands on the average of all futures.",
)

# %% [markdown]
# ## Experiment: can it learn to take long steps?
#
# Every step is a pass through the network, and in play we have time for very few. So the paper
# tells the network the size $\Delta$ of the step that it is about to take, and asks for the
# *average* velocity over that step. Nobody knows that average, but the network can teach itself:
# one step must land where two steps of half the size do. This is **self-distillation**. With
# $\Delta = 0$ it is plain flow matching, which anchors the rest.
#
# As in the paper, one update in ten is of the new kind. The variants that an experiment compares
# are its **arms**. Here they are the plain network and the distilled one, and both get the same
# number of updates.

# %%
source(flow.distillation_error)


def distilling_loss(v):
    if torch.rand(()) >= 0.1:
        return flow_loss(v, futures(256), torch.rand(256))
    start, end = torch.rand(2, 256).sort(dim=0).values
    return flow.distillation_error(v, futures(256), start, end).mean()


distilled = [train(distilling_loss, seed) for seed in SEEDS]
clouds(
    {f"steps: {n}": sample(distilled[0], noise, n) for n in (1, 2, 4, 32)},
    data,
    "The same noise through a self-distilled network. Compare its panels with those above.",
)


# %%
def miss(points):
    """The mean distance from a point to the nearest point of data."""
    return torch.cdist(points, data).amin(1).mean().item()


misses = {
    f"{name}, steps: {n}": np.array([miss(sample(v, noise, n)) for v in networks])
    for n in (1, 2, 8)
    for name, networks in {"plain": map(ignoring_delta, plain), "distilled": distilled}.items()
}
scores(chapter, misses, "distance to the data", "Lower is better. A grey dot is one training run.")
verdict(
    chapter,
    misses["plain, steps: 2"] - misses["distilled, steps: 2"],
    paper="A self-distilled model beats a plain one, and by most when steps are few (Figure 11).",
    ours="On the toy, with two steps: the plain network's distance to the data, minus the "
    "distilled one's",
    unit="units",
    over="seeds",
)

# %% [markdown]
# ## Experiment: can it live with its own mistakes?
#
# A world model draws a whole sequence, each latent given those before it. Our second toy is a point
# that runs round a circle, and the network's **context** is the point before.
#
# The obvious way to train is **teacher forcing**: the context is always the true, clean past. But
# in a rollout the context is the network's own work, a little off the circle, where it has never
# been. **Diffusion forcing** gives every member of a training sequence a flow time of its own. The
# network then meets pasts that are clean, blurred and useless, and is told which is which. In a
# rollout we can add a little **context noise** to the past and say so, which hides its mistakes.
# The paper measures such drift by gFID, the Fréchet distance between generated and real frames
# ([chapter 9](09_distances.ipynb)).

# %%
source(flow_times)


def with_context(v, past, tau_past):
    noisy = flow.interpolate(torch.randn_like(past), past, tau_past)
    return partial(v, context=(noisy, 4 * tau_past))


def sequence_loss(v, forcing):
    angle = math.tau * torch.rand(256)
    past, present = on_circle(angle), on_circle(angle + 0.3)
    tau_past, tau = flow_times(torch.stack([past, present], dim=1), shift=1).T
    return flow_loss(with_context(v, past, tau_past if forcing else 0 * tau + 1), present, tau)


def roll(v, context_noise, length=100):
    """[length, 64, 2]: rollouts that start on the circle."""
    points = [on_circle(math.tau * torch.rand(64))]
    for _ in range(length):
        field = with_context(v, points[-1], torch.full((64,), 1.0 - context_noise))
        points.append(sample(ignoring_delta(field), torch.randn(64, 2), steps=4))
    return torch.stack(points[1:])


# %%
teacher, forced = (
    [train(partial(sequence_loss, forcing=forcing), seed, extra=3) for seed in SEEDS]
    for forcing in (False, True)
)
rollouts = {
    "teacher forcing": [roll(v, 0.0) for v in teacher],
    "diffusion forcing": [roll(v, 0.0) for v in forced],
    "and context noise": [roll(v, 0.1) for v in forced],
}
clouds(
    {name: runs[0][:, :12] for name, runs in rollouts.items()},
    on_circle(torch.linspace(0, math.tau, 300)),
    "Twelve rollouts of 100 steps from each arm. They should stay on the grey circle.",
)
drift = {
    name: np.array([(run.norm(dim=-1) - 1.6).abs().mean(1) for run in runs])
    for name, runs in rollouts.items()
}
trends(chapter, range(1, 101), drift, "step", "distance from the circle", "Drift in a rollout.")
verdict(
    chapter,
    drift["teacher forcing"][:, -1] - drift["diffusion forcing"][:, -1],
    paper="Over a long rollout, teacher forcing drifts about ten times as far as diffusion forcing "
    "(Figure 9, by gFID).",
    ours="On the toy, after 100 steps with no context noise: teacher forcing's distance from the "
    "circle, minus diffusion forcing's",
    unit="units",
    over="seeds",
)

# %% [markdown]
# ## The same thing, with latents
#
# In the real model a "point" is the latent of all four views, and the context is the latents before
# it and the keys. Nothing else changes: it trains and samples with the functions that you have just
# read. From here to chapter 7 we use the table's model, because it is the paper's: it learned air
# hockey from pixels and keys alone. The first figure is one clip as diffusion forcing presents it.
# The second is the loss in the three stages of training: `single` is on one view, `hard` favours
# the clips that the model predicts worst, and `multi` is on all four views.

# %%
weights = weights or shipped("table")
model = miralib.load(weights, chapter.device, guide=False)  # the transformer alone, as in the paper
z, keys = encode(model, unseen_clip(TEST_SEED + 4, 10, model.size, game=model.game))
torch.manual_seed(0)
z0 = torch.randn_like(z)
times = torch.tensor([[0.9, 0.3, 1.0, 0.6, 0.1]]).to(z)
gallery(
    {
        "clean": decode(model, z)[0, 1::2],
        "as trained on": decode(model, flow.interpolate(z0, z, times))[0, 1::2],
    },
    [f"latent {k}, τ = {tau:.1f}" for k, tau in enumerate(times[0])],
    "One view of five latents in a row. Each is a target to clean, and context for the next.",
)
history(
    weights,
    list(world_stages(weights)),
    "flow matching loss",
    "The world model's training, in its stages. The loss cannot reach zero, because the noise and "
    "the future are partly unknowable. Stages can weigh it differently, so it may jump.",
)

# %% [markdown]
# Now we keep the past clean and draw the last latent from noise. At each flow time the velocity
# also gives the model's best guess at the end of the path, $z_\tau + (1 - \tau)\, v$.

# %%
field, now, states, guesses = velocity(model, z, keys), z.clone(), {}, {}
now[:, -1] = z0[:, -1]
for tau in (0.0, 0.2, 0.4, 0.6, 0.8):
    times = torch.tensor([[1, 1, 1, 1, tau]]).to(z)
    with torch.no_grad():
        v = field(now, times, 0 * times)
    states[f"τ = {tau}"] = decode(model, now)[:, -1]
    guesses[f"τ = {tau}"] = decode(model, now + flow.broadcast(1 - times, z) * v)[:, -1]
    now[:, -1] += 0.2 * v[:, -1]
slider("flow time", {label: tile(views[:, None])[0] for label, views in states.items()})
gallery(
    {"the latent": [x[0] for x in states.values()], "best guess": [x[0] for x in guesses.values()]},
    list(states),
    "Drawing one latent. The first guess is the average of all futures, and would blur whatever "
    "the past and the keys leave open. On the table they leave little.",
)

# %% [markdown]
# ## What this means, and what it does not show
#
# Flow matching turns "draw a future" into plain regression, and pays with several passes for each
# draw. Self-distillation tries to buy those passes back. Diffusion forcing teaches the model how
# far to trust its past. On the toy that is enough to hold the circle, so context noise has nothing
# left to mend, and those two lines of the drift figure lie on top of each other.
#
# Both verdicts are about toys. A point in a plane has few ways to go wrong, and a latent has
# thousands. Our distances also reward any point near the data, so they would not notice a network
# that always picks the same cloud: check the figures for that. And the shipped model does not rest
# on diffusion forcing alone. It also reads the previous latent directly, as
# [the next chapter](05_transformer.ipynb) shows. And in part of its training that latent is its own
# estimate, so that it meets its real mistakes and not only noise. The arena's model meets them
# through a **critic**: a second network that learns to tell its rollouts from real play.
#
# ## Exercises
#
# **1. Where did it start?** Given $z_\tau$, the true velocity and $\tau$, return the noise $z_0$.

# %%
start, end = torch.randn(2, 5, 2)
middle = flow.interpolate(start, end, torch.full((5,), 0.3))
origin = Exercise(
    middle,
    end - start,
    0.3,
    expect=start,
    hint="the point has moved along a straight line at a constant velocity.",
    mistakes={
        "that is the data. The noise is at the other end of the line, at flow time 0.": end,
        "you went forwards. The velocity points from the noise to the data.": 2 * middle - start,
        "the time since the start is tau. 1 - tau is the time that is left.": (
            torch.lerp(start, end, 0.3 - 0.7)
        ),
    },
)


@origin.check
def my_noise(z_tau, v, tau):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 1
@origin.solution
def solved_noise(z_tau, v, tau):
    return z_tau - tau * v


# %% [markdown]
# **2. A perfect field.** If the data is the single point `target`, the best velocity is known
# exactly. Return it. The checker integrates your field, which must carry all noise to that point.

# %%
target = torch.tensor([1.0, -2.0])


def arrives(v, steps, points=noise):
    try:
        return torch.allclose(sample(v, points, steps), target, atol=1e-4)
    except RuntimeError:  # shapes that do not fit
        return False


perfect = Exercise(
    expect=lambda v: arrives(v, 7),
    hint="what distance is left, and how much time is left to cover it?",
    mistakes={
        "this works for one point but not for many. `tau` is [N], and needs a second axis.": (
            lambda v: arrives(v, 7, noise[:1]) and not arrives(v, 7)
        ),
        "this is right at flow time 0. Later there is less time to cover what is left.": (
            lambda v: arrives(v, 1) and not arrives(v, 7, noise[:1])
        ),
    },
)


@perfect.check
def my_field():
    return ...  # a function of z [N, 2], tau [N] and delta [N]


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 2
@perfect.solution
def solved_field():
    return lambda z, tau, delta: (target - z) / (1 - tau[:, None])


# %% [markdown]
# **3. The best field for several futures.** Now the data is one of the numbers `ends` `[K]`, each
# as likely as the others, and the noise is a standard normal number. Return the exact conditional
# mean $\bar u$ at each of the places `z` `[N]`, for one flow time `tau`. The checker draws a
# million lines, and averages the velocities of those that pass close to each place.

# %%
ends, places = torch.tensor([-2.0, 0.5, 2.0]), torch.tensor([-1.0, -0.5, -0.25, 0.5, 0.75, 1.0])
torch.manual_seed(0)
line_starts, line_ends = torch.randn(10**6), ends[torch.randint(3, (10**6,))]
passing = [(torch.lerp(line_starts, line_ends, 0.6) - place).abs() < 0.02 for place in places]
measured = torch.stack([(line_ends - line_starts)[near].mean() for near in passing])


def close(found, wanted):
    return np.shape(found) == places.shape and np.allclose(found, wanted, atol=0.15)


def aim(v):
    """Where the velocities `v` would take the places, in the time that is left."""
    return places + 0.4 * torch.as_tensor(v)


best = Exercise(
    places,
    0.6,
    ends,
    expect=lambda v: close(v, measured),
    hint="for each end, only one noise puts the line at z. How likely is that noise?",
    mistakes={
        "the ends are equally likely only until you see z. Weigh each by how well it explains z.": (
            lambda v: close(aim(v), ends.mean())
        ),
        "you head for a single end, but lines to the others pass through z too.": (
            lambda v: ((aim(v)[:, None] - ends).abs().amin(1) < 1e-3).all()
        ),
        "that is the mean end of the lines. Return the velocity that leads there.": (
            lambda v: close(v, aim(measured))
        ),
    },
)


@best.check
def my_mean_velocity(z, tau, ends):
    return ...


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Solution to exercise 3
@best.solution
def solved_mean_velocity(z, tau, ends):
    z0 = (z[:, None] - tau * ends) / (1 - tau)  # [N, K]: the noise that each end would need
    likelihood = torch.exp(-z0.square() / 2)  # its normal density, up to a constant factor
    chance = likelihood / likelihood.sum(1, keepdim=True)  # Bayes' rule, with equal priors
    velocities = ends - z0
    return (chance * velocities).sum(1)
