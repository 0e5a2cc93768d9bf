# %% [markdown]
# # Assignment 3. The transformer, and its cache
#
# The MLP has to learn what a collision is for every pair of bodies anew. In a transformer each body
# is a **token**, and one set of weights serves them all. You will build MIRA's block (chapter 5):
# attention over space, causal attention over time, and a feed-forward layer, with the keys and the
# flow time coming in through AdaLN. Then a cache will let it run one latent at a time (chapter 7).

# %%
from functools import partial

import torch
import torch.nn.functional as F
from a1_codec import BODIES, fit, train_codec
from a2_flow import LATENTS, SCALE, Clips, Stream, clip_loss
from IPython.display import display
from torch import nn

from miralib.assignments import check, report
from miralib.play import OwnModel, Player

WIDTH, HEADS, HEAD, LAYERS = 64, 4, 16, 3

# %% [markdown]
# ## 1. Attention
#
# Return $\operatorname{softmax}(q k^\top / \sqrt{d})\,v$, where $d$ is the size of a head, without
# PyTorch's own attention. A query sees only the keys for which the `mask` is true. In time, a
# latent sees itself and the `window - 1` before it.


# %%
def attend(q, k, v, mask=None):
    """`q` is [S, heads, N, d], `k` and `v` are [S, heads, M, d], and `mask` is bool [N, M]."""
    ### BEGIN SOLUTION
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v
    ### END SOLUTION


def window_mask(steps, window):
    """Bool [steps, steps]: row t is true for the latents that latent t may see."""
    ### BEGIN SOLUTION
    age = torch.arange(steps)[:, None] - torch.arange(steps)
    return (age >= 0) & (age < window)
    ### END SOLUTION


check(attend, window_mask)

# %% [markdown]
# ## 2. Rotary positions
#
# RoPE takes channels $i$ and $i + d/2$ as a point in the plane, and turns it anticlockwise by an
# angle in proportion to the token's position. The product of a query and a key then depends only on
# how far apart they are. In space, a token's position is its body's place on the table.


# %%
def rotate(x, angles):
    """Turn `x` [..., d] by `angles` [..., d / 2]."""
    ### BEGIN SOLUTION
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    ### END SOLUTION


def angles_of(positions, rates):
    """[..., axes] to [..., HEAD / 2]. Half of the pairs stay still, to match tokens by content."""
    return F.pad((positions[..., None] * torch.tensor(rates)).flatten(-2), (0, HEAD // 4))


check(rotate)

# %% [markdown]
# ## 3. AdaLN
#
# The condition does not enter as a token. It sets the scale and the shift of a layer norm:
# $(1 + \gamma)\operatorname{LN}(x) + \beta$.


# %%
def adaln(x, gamma, beta):
    """`x` is [..., N, D]. `gamma` and `beta` are [..., D], the same for all N tokens."""
    ### BEGIN SOLUTION
    return (1 + gamma[..., None, :]) * F.layer_norm(x, x.shape[-1:]) + beta[..., None, :]
    ### END SOLUTION


check(adaln)

# %% [markdown]
# ## 4. The cache
#
# The keys and values of past latents never change, so a stream can keep them. But it runs the
# network several times on each latent, as the noise clears, and only the last run may stay. So keep
# `window` slots in a ring, and always write latent number `position` to slot `position % window`.
# Keys are stored already turned, so the order of the slots does not matter.


# %%
class Ring:
    def __init__(self, window):
        self.window, self.slots = window, {}

    def write(self, position, k, v):
        """Store one latent's `k` and `v` [S, heads, 1, d]. Return all that it may see, its own
        included: two tensors [S, heads, window or fewer, d]."""
        ### BEGIN SOLUTION
        self.slots[position % self.window] = k, v
        return tuple(torch.cat(parts, 2) for parts in zip(*self.slots.values(), strict=True))
        ### END SOLUTION


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, angles, mask=None, write=None):
        """[S, N, WIDTH] to the same. `project` gives q, then k, then v, each head after head.

        Turn q and k. If there is a `write`, attend to what `write(k, v)` returns.
        """
        ### BEGIN SOLUTION
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, angles), rotate(k, angles)
        if write:
            k, v = write(k, v)
        return self.out(attend(q, k, v, mask).transpose(1, 2).flatten(2))
        ### END SOLUTION


check(Ring, Attention)

# %% [markdown]
# ## 5. The block
#
# Each of its three parts reads an AdaLN of `x`, and adds its answer to `x`. For `space`, a sequence
# is all tokens of one latent, in all views: [B T, P N, WIDTH]. For `time`, it is one token through
# the latents: [B P N, T, WIDTH].


# %%
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.space, self.time = Attention(), Attention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 3 * WIDTH), nn.SiLU(), nn.Linear(3 * WIDTH, WIDTH)
        )
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)  # gamma and beta for each part in turn

    def forward(self, x, c, space_angles, time_angles, mask, write):
        """`x` [B, T, P, N, WIDTH] to the same, under the condition `c` [B, T, P, WIDTH]."""
        ### BEGIN SOLUTION
        b, t, p, n, _ = x.shape
        space, time, mlp = (pair.chunk(2, -1) for pair in self.modulation(c).chunk(3, -1))
        x = x + self.space(adaln(x, *space).view(b * t, p * n, -1), space_angles).view(x.shape)
        y = self.time(adaln(x, *time).movedim(1, 3).flatten(0, 2), time_angles, mask, write)
        x = x + y.view(b, p, n, t, -1).movedim(3, 1)
        return x + self.mlp(adaln(x, *mlp))
        ### END SOLUTION


class OwnKeys(nn.Linear):
    def __init__(self):
        super().__init__(12, WIDTH)

    def forward(self, keys, absent):
        return super().forward(keys.flatten(-2).float())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4)
        self.identities = nn.Parameter(0.5 * torch.randn(1, BODIES, WIDTH))  # by view and body
        self.keys, self.flow_time = OwnKeys(), nn.Linear(1, WIDTH)
        self.keys_to_bodies = nn.Linear(WIDTH, BODIES * WIDTH)  # a short cut that MIRA lacks
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, z, tau, starts, keys, absent, rings=None, position=0):
        """The velocity of a whole clip, or with `rings` that of one latent, number `position`."""
        held = self.keys(keys, absent)
        x = self.embed(torch.cat([z, starts / SCALE], -1)) + self.identities
        x = x + self.keys_to_bodies(held).view(x.shape)
        c = F.silu(self.flow_time(2 * tau[..., None, None] - 1) + held)
        space = angles_of(starts[..., :2].flatten(2, 3).flatten(0, 1)[:, None], [0.05, 0.13])
        time = angles_of(position + torch.arange(z.shape[1])[:, None], [0.2, 0.4, 0.8, 1.6])
        mask = None if rings else window_mask(z.shape[1], LATENTS)
        for layer, block in enumerate(self.blocks):
            x = block(x, c, space, time, mask, rings and partial(rings[layer].write, position))
        return self.head(x)


check(Block, Transformer)

# %% [markdown]
# ## Drive it
#
# The stream no longer keeps past latents. To remember one, it runs the network once more, for what
# that leaves in the rings.


# %%
class CachedStream(Stream):
    def __init__(self, codec, net, kickoff):
        super().__init__(codec, net, kickoff)
        self.rings, self.position = [Ring(LATENTS) for _ in net.blocks], 0

    def velocity(self, *latent):
        return self.net(*latent, self.rings, self.position)

    def remember(self, *latent):
        self.velocity(*latent)
        self.position += 1


def train_transformer(clips, steps=3000):
    net = Transformer()
    fit(net, lambda: clip_loss(net, *clips.draw(24, players=1)), steps, rate=0.004)
    return net


# %%
if __name__ == "__main__":
    torch.manual_seed(0)
    codec = train_codec()
    net = train_transformer(Clips(codec))
    torch.save({"codec": codec.state_dict(), "net": net.state_dict()}, "one_view.pt")
    model = OwnModel(partial(CachedStream, codec, net), players=1)
    print(report(model))
    display(Player(model))

# %% [markdown]
# Assignment 4 begins from the file that this has saved. Before you go on: with three layers and a
# window of four, how many latents back can something affect the next frame? Did training ever show
# the network so long a past?
