# %% [markdown]
# # Assignment 4. Four players
#
# Four copies of your model would soon show four different matches. MIRA draws all views in one
# network, whose space attention spans them (chapter 6). Each view is told everybody's keys, and
# the model plays for whoever is absent. Nothing tells it that the views are mirror images of each
# other. It has to learn that they show one table.

# %%
from copy import deepcopy
from functools import partial

import torch
from a1_codec import BODIES, Codec, fit
from a2_flow import Clips, clip_loss
from a3_transformer import WIDTH, CachedStream, Transformer
from IPython.display import display
from torch import nn

from miralib.assignments import check, report
from miralib.play import OwnModel, Player

# %% [markdown]
# ## 1. Everybody's keys
#
# Players 0 and 1 play against 2 and 3. Colours go by role: in every view your own disc is blue,
# your team-mate's green, the opponent in your place red, and the other one yellow. If each view
# reads the keys in that order, what one view learns holds in all four.


# %%
def by_role(x):
    """[B, T, 4, D] to [B, T, 4, 4 D]: for each view, the vectors of all players in its order."""
    ### BEGIN SOLUTION
    players = torch.arange(4)
    return x[:, :, players[:, None] ^ players].flatten(-2)
    ### END SOLUTION


check(by_role)

# %% [markdown]
# ## 2. Absent players
#
# To press no key is to stand still. An absent player is something else: one whose keys are unknown.
# Embed each player's keys with `own`, put the learned vector `unknown` in the place of each absent
# player's, and `mix` the four by role.
#
# In training, withhold a player's keys for a whole clip with some `chance`, so that the model
# learns what the bots would do.


# %%
class AllKeys(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.own, self.mix = own, nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.unknown = nn.Parameter(0.3 * torch.randn(WIDTH))

    def forward(self, keys, absent):
        """Bool `keys` [B, T, 4, 2, 6] and `absent` [B, T, 4] to [B, T, 4, WIDTH]."""
        ### BEGIN SOLUTION
        return self.mix(by_role(torch.where(absent[..., None], self.unknown, self.own(keys, None))))
        ### END SOLUTION


def withhold(keys, chance):
    """Who is absent, bool [B, T, 4], for `keys` [B, T, 4, 2, 6]."""
    ### BEGIN SOLUTION
    return (torch.rand(len(keys), 1, 4) < chance).expand(keys.shape[:3])
    ### END SOLUTION


check(AllKeys, withhold)

# %% [markdown]
# ## 3. The warm start
#
# Begin from all that the model of one view has learned. Copy it, and give it `AllKeys`, with a
# `mix` that at first passes on a view's own keys alone. Repeat its `identities` for four views, and
# add to each view's a random vector of deviation 0.2, so that attention can tell the views apart.


# %%
def warm_start(single):
    """A `Transformer` of four views. `single` is left as it is."""
    ### BEGIN SOLUTION
    net = deepcopy(single)
    net.keys = AllKeys(net.keys)
    nn.init.eye_(net.keys.mix.weight)
    net.identities = nn.Parameter(net.identities.detach() + 0.2 * torch.randn(4, 1, WIDTH))
    return net
    ### END SOLUTION


check(warm_start)

# %% [markdown]
# ## 4. Views that agree
#
# In real play the views always agree, so the model never sees a disagreement being mended, and its
# own small ones add up. Show it some. With some `chance` for each view of each clip, move each body
# by a normal offset of deviation `size` in x and in y, and let that shrink by a tenth with every
# frame. Only the other views can tell the model which way the body will slide.


# %%
def spoil(places, chance, size):
    """[B, F, 4, 5, 2] to the same. The first frame has the whole offset."""
    ### BEGIN SOLUTION
    clips, frames = places.shape[:2]
    offset = size * torch.randn_like(places[:, :1]) * (torch.rand(clips, 1, 4, 1, 1) < chance)
    return places + offset * 0.9 ** torch.arange(frames)[:, None, None, None]
    ### END SOLUTION


check(spoil)

# %% [markdown]
# ## Play it


# %%
def train_players(single, clips, steps=4000):
    net = warm_start(single)

    def next_loss():
        places, keys = clips.draw(6, players=4)
        return clip_loss(net, spoil(places, chance=0.3, size=2), keys, withhold(keys, chance=0.4))

    fit(net, next_loss, steps, rate=0.002)
    return net


# %%
if __name__ == "__main__":
    torch.manual_seed(0)
    saved = torch.load("one_view.pt")
    codec, single = Codec(torch.zeros(48, 80, 3), torch.zeros(BODIES, 3)), Transformer()
    codec.requires_grad_(False).load_state_dict(saved["codec"])
    single.load_state_dict(saved["net"])
    net = train_players(single, Clips(codec))
    torch.save({"codec": codec.state_dict(), "net": net.state_dict()}, "four_views.pt")
    model = OwnModel(partial(CachedStream, codec, net), players=4)
    print(report(model))
    display(Player(model))

# %% [markdown]
# Take each seat in turn, and watch your disc in the other views. Then train again with no spoiled
# views, and compare the two reports. What would change if every view drew the same noise?
