# %% [markdown]
# # Assignment 2. Flow matching, with diffusion forcing
#
# The future is uncertain: an opponent may go up or down. A network that is trained to guess it
# learns the mean, and goes neither way. **Flow matching** (chapter 4) learns to draw one of the
# possible futures. Here you train a small network in that way, and then drive a disc in it.
#
# Tensors have these axes: B clips, T latents, P views, and then 5 bodies. P is 1 until assignment
# 4.

# %%
from functools import partial

import torch
from a1_codec import BODIES, fit, play_round, to_frames, to_pixels, train_codec
from IPython.display import display
from torch import nn

from miralib.assignments import check, report
from miralib.play import OwnModel, Player

LATENTS = 4  # in a training clip
CONTEXT_TIME = 0.95  # the flow time at which a stream keeps its past
SCALE = torch.tensor([10.0, 10.0, 0.5, 0.5])  # the usual size of the values in a start
EDGE = torch.tensor([33.0, 17.0])  # no body gets further from the centre

# %% [markdown]
# ## 1. Latents
#
# As in MIRA, a latent holds two frames. Ours holds how far each body moves in them: x and y in the
# first, then x and y in the second. Those **moves** are about one pixel, the size of the noise that
# they will be mixed with.
#
# The network is also told how the latent **starts**: each body's place, and then its move in the
# frame before. So a clip needs two frames before its first latent. MIRA's code likewise gives the
# network the previous latent, with no noise.


# %%
def to_latents(places):
    """Places [B, 2 T + 2, P, 5, 2] to moves and starts, each [B, T, P, 5, 4]."""
    ### BEGIN SOLUTION
    moves = places.diff(dim=1)
    starts = torch.cat([places[:, 1:-1:2], moves[:, :-1:2]], -1)
    return torch.cat([moves[:, 1::2], moves[:, 2::2]], -1), starts
    ### END SOLUTION


def to_places(start, move):
    """One latent's `start` and `move`, each [P, 5, 4], to its frames' places [P, 2, 5, 2]."""
    ### BEGIN SOLUTION
    return start[:, None, :, :2] + torch.stack(move.chunk(2, -1), 1).cumsum(1)
    ### END SOLUTION


check(to_latents, to_places)

# %% [markdown]
# ## 2. From noise to data
#
# Draw a straight line from noise $z_0$ to a real latent $z_1$, and stand on it at **flow time**
# $\tau$:
#
# $$z_\tau = (1 - \tau)\,z_0 + \tau\,z_1.$$
#
# In **diffusion forcing** every latent of a clip has a flow time of its own. So the network learns
# to predict from a past of any quality, which is what its own output will be. Near $\tau = 1$ the
# answer is given away, and the keys teach nothing. So favour noisy times: draw $u$ uniformly from 0
# to 1, and take $\tau = u / (2 - u)$.


# %%
def flow_times(z):
    """[B, T], for latents [B, T, ...]."""
    ### BEGIN SOLUTION
    u = torch.rand(z.shape[:2])
    return u / (2 - u)
    ### END SOLUTION


def interpolate(z0, z1, tau):
    """`z0` and `z1` are [B, T, P, 5, 4], and `tau` is [B, T]."""
    ### BEGIN SOLUTION
    return torch.lerp(z0, z1, tau[..., None, None, None])
    ### END SOLUTION


check(flow_times, interpolate)

# %% [markdown]
# ## 3. The loss and the sampler
#
# The network $v(z_\tau, \tau)$ should give the line's velocity, $z_1 - z_0$. Many lines pass
# through one point, so under a squared error it learns their mean. That is enough. In a short time,
# the probability that crosses any small surface is the density there times the mean velocity of
# what is there. So points that follow the mean keep the same density as points on the lines, all
# the way to the data at $\tau = 1$.
#
# To sample, begin at noise and follow $v$ in equal Euler steps.


# %%
def flow_loss(v, z0, z1, tau):
    """The mean squared error of `v(z, tau)`, a scalar."""
    ### BEGIN SOLUTION
    return (v(interpolate(z0, z1, tau), tau) - (z1 - z0)).square().mean()
    ### END SOLUTION


def integrate(v, z, steps):
    """Carry noise `z` [B, T, ...] from flow time 0 to 1. `v` takes its times as [B, T]."""
    ### BEGIN SOLUTION
    for step in range(steps):
        z = z + v(z, torch.full(z.shape[:2], step / steps)) / steps
    return z
    ### END SOLUTION


check(flow_loss, integrate)

# %% [markdown]
# ## 4. A first network
#
# It is an MLP that reads one latent, the one before it, and your keys. It must never read a later
# one, which a stream would not have. The first latent of a clip gets zeros as its past.


# %%
def with_previous(x):
    """[B, T, P, D] to [B, T, P, 2 D]: each latent's values, and then its predecessor's."""
    ### BEGIN SOLUTION
    return torch.cat([x, torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)], -1)
    ### END SOLUTION


class MLP(nn.Sequential):
    def __init__(self, width=256):
        hidden = [layer for _ in range(2) for layer in (nn.SiLU(), nn.Linear(width, width))]
        inputs = 2 * (8 * BODIES + 12 + 1)
        super().__init__(nn.Linear(inputs, width), *hidden, nn.SiLU(), nn.Linear(width, 4 * BODIES))

    def forward(self, z, tau, starts, keys, absent):
        """The velocity of `z`. `keys` is [B, T, P, 2, 6]. Nobody is `absent` until assignment 4."""
        parts = z, starts / SCALE, keys.float(), 4 * tau[..., None, None, None] - 2
        x = torch.cat([part.flatten(3) for part in parts], -1)
        return super().forward(with_previous(x)).view(z.shape)


check(with_previous)

# %% [markdown]
# ## 5. Training
#
# The bots' rounds are encoded once. A batch is some clips from them, each seen by one of the
# players.


# %%
class Clips:
    def __init__(self, codec, rounds=200):
        places, keys, firsts = [], [], []
        for frames, rows in map(play_round, range(rounds)):
            firsts.append(sum(map(len, keys)) + torch.arange(len(rows) - 2 * LATENTS - 1))
            places += [codec.encode(to_pixels(some)) for some in frames.split(8)]
            keys.append(rows)
        self.places, self.keys, self.firsts = map(torch.cat, (places, keys, firsts))

    def draw(self, batch, players):
        """Places [B, 2 T + 2, P, 5, 2], and the keys of each latent, [B, T, P, 2, 6]."""
        first = self.firsts[torch.randint(len(self.firsts), (batch, 1, 1))]
        times = first + torch.arange(2 * LATENTS + 2)[:, None]
        views = torch.randint(4, (batch, 1, 1)) if players == 1 else torch.arange(players)
        keys = self.keys[times[:, 1:-1], views].unflatten(1, (LATENTS, 2)).transpose(2, 3)
        return self.places[times, views], keys


def clip_loss(net, places, keys, absent=None):
    """The flow loss of `net` on a batch of clips, with fresh noise and flow times."""
    ### BEGIN SOLUTION
    moves, starts = to_latents(places)
    v = partial(net, starts=starts, keys=keys, absent=absent)
    return flow_loss(v, torch.randn_like(moves), moves, flow_times(moves))
    ### END SOLUTION


check(clip_loss)

# %% [markdown]
# ## Drive it
#
# A stream draws one latent at a time. `velocity` runs the network on the recent past and the new
# latent together, and `remember` adds a finished latent to that past, with a little noise.


# %%
class Stream:
    def __init__(self, codec, net, kickoff):
        self.codec, self.net, self.past = codec, net, []
        self.start = nn.functional.pad(codec.encode(to_pixels(kickoff)), (0, 2))  # at rest

    def velocity(self, *latent):
        clip = (torch.cat(parts, 1) for parts in zip(*self.past, latent, strict=True))
        return self.net(*clip)[:, -1:]

    def remember(self, *latent):
        self.past = [*self.past, latent][1 - LATENTS :]

    def step(self, keys, absent):
        """The next frames [P, 2, H, W, 3], for `keys` [P, 2, 6] and `absent` [P]."""
        given = [x[None, None] for x in (self.start, keys, absent)]
        noise = torch.randn(1, 1, len(self.start), BODIES, 4)
        z = integrate(lambda z, tau: self.velocity(z, tau, *given), noise, steps=4)
        tau = torch.full((1, 1), CONTEXT_TIME)
        self.remember(interpolate(torch.randn_like(z), z, tau), tau, *given)
        places = to_places(self.start, z[0, 0]).clamp(-EDGE, EDGE)
        self.start = torch.cat([places[:, 1], places[:, 1] - places[:, 0]], -1)
        return to_frames(self.codec.decode(places))


def train_mlp(clips, steps=3000):
    net = MLP()
    fit(net, lambda: clip_loss(net, *clips.draw(32, players=1)), steps, rate=0.003)
    return net


# %%
if __name__ == "__main__":
    torch.manual_seed(0)
    codec = train_codec()
    model = OwnModel(partial(Stream, codec, train_mlp(Clips(codec))), players=1)
    print(report(model))
    display(Player(model))

# %% [markdown]
# Your disc should obey you. Now run into the puck, and into another player. Then try one sampling
# step in place of four. How do the other players change, and why?
