# %% [markdown]
# # Assignment 1. A codec
#
# In four assignments you write a world model of air hockey in plain PyTorch, train it from pixels
# and keys, and play in it. You import only the game, the player and the checker. Fill in each
# function and run its cell: `check` compares it with the library, and says what differs.
#
# A world model does not predict pixels. It predicts a **latent**, a short description of the
# picture, and a **codec** translates between the two. The choice of latent decides how hard the
# prediction is. MIRA's is a grid of features (chapter 3), which suits any game and takes long to
# learn. Yours will train in seconds, because it assumes that a picture is five round things before
# a background. It must find out what they look like, and its latent is where they are.
#
# Later assignments import this file, so save it. Cells that begin with
# `if __name__ == "__main__":` run here, and not on import.

# %%
import numpy as np
import torch
from torch import nn

from miralib.assignments import check
from miralib.play import OwnModel, Player
from miralib.table import Match

HEIGHT, WIDTH, BODIES = 48, 80, 5
# The x and y of every pixel, in pixels from the picture's centre: [H, W, 2].
GRID = torch.stack(
    torch.meshgrid(torch.arange(WIDTH) - 39.5, torch.arange(HEIGHT) - 23.5, indexing="xy"), -1
)


def play_round(seed):
    """The bots play until a goal or for 12 s: frames [F, 4, H, W, 3] and keys [F, 4, 6].

    Row t of the keys causes frame t + 1.
    """
    match, frames, keys = Match(seed), [], []
    while match.phase == "play":
        frames.append(match.render())
        keys.append(match.bot_keys())
        match.step()
    return torch.tensor(np.array(frames)), torch.tensor(np.array(keys))


# %% [markdown]
# ## 1. Pixels
#
# Networks like inputs near zero. Map 0 to -1 and 255 to 1. On the way back, round to the nearest
# level, and remember that a network's output can leave the range.


# %%
def to_pixels(frames):
    """Uint8 to floats from -1 to 1."""
    ### BEGIN SOLUTION
    return frames.float() / 127.5 - 1
    ### END SOLUTION


def to_frames(pixels):
    """Floats to uint8."""
    ### BEGIN SOLUTION
    return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
    ### END SOLUTION


check(to_pixels, to_frames)

# %% [markdown]
# ## 2. What moves?
#
# From random colours, gradient descent often sends two of the five slots after one disc, and none
# after another. So start them well. Give each pixel an error, its squared distance from the
# background at that place. Then, five times: draw some 64 pixels as candidates, with chances in
# proportion to their errors; take the candidate with the most error in the pixels within 0.2 of its
# colour; and lower each pixel's error to its squared distance from that colour, where that is less.


# %%
def palette(pixels, background, count):
    """The `count` colours [count, 3] that best explain how `pixels` [N, H, W, 3] differ from the
    `background` [H, W, 3]."""
    ### BEGIN SOLUTION
    error = (pixels - background).square().sum(-1).flatten()
    points, chosen = pixels.reshape(-1, 3), []
    for _ in range(count):
        candidates = points[torch.multinomial(error, 64)]
        distances = torch.cdist(candidates, points)
        best = ((distances < 0.2) * error).sum(1).argmax()
        chosen.append(candidates[best])
        error = torch.minimum(error, distances[best].square())
    return torch.stack(chosen)
    ### END SOLUTION


check(palette)

# %% [markdown]
# ## 3. From a map to a place
#
# The place of a map's largest score has no gradient, and is a whole number. The **soft argmax** has
# neither fault. Take a softmax over all pixels, and with those weights the mean of `GRID`.


# %%
def soft_argmax(scores):
    """Maps [..., H, W] to places [..., 2]."""
    ### BEGIN SOLUTION
    return scores.flatten(-2).softmax(-1) @ GRID.view(-1, 2)
    ### END SOLUTION


check(soft_argmax)

# %% [markdown]
# ## 4. From places to a picture
#
# Paint the discs over the background, one after another. A pixel at distance $d$ from a disc of
# radius $r$ moves towards its colour by the share $\operatorname{sigmoid}(3\,(r - d))$. That soft
# edge is what gives a place its gradient.


# %%
def paint(background, places, colours, radii):
    """Pixels [..., H, W, 3], from `places` [..., K, 2], `colours` [K, 3] and `radii` [K]."""
    ### BEGIN SOLUTION
    picture = background
    for place, colour, radius in zip(places.unbind(-2), colours, radii, strict=True):
        distance = (GRID - place[..., None, None, :]).norm(dim=-1, keepdim=True)
        picture = picture + torch.sigmoid(3 * (radius - distance)) * (colour - picture)
    return picture
    ### END SOLUTION


check(paint)

# %% [markdown]
# ## 5. The codec
#
# To encode, give each pixel a score for each slot: minus `sharpness` times its squared distance
# from the slot's colour. The soft argmax of that map is the slot's place.


# %%
class Codec(nn.Module):
    def __init__(self, background, colours):
        super().__init__()
        self.background, self.colours = nn.Parameter(background), nn.Parameter(colours)
        self.radii = nn.Parameter(torch.full((len(colours),), 5.0))
        self.sharpness = nn.Parameter(torch.tensor(15.0))

    def encode(self, pixels):
        """[..., H, W, 3] to places [..., K, 2]."""
        ### BEGIN SOLUTION
        distances = torch.cdist(self.colours, pixels.flatten(-3, -2)).square()
        return soft_argmax(-self.sharpness * distances.unflatten(-1, (HEIGHT, WIDTH)))
        ### END SOLUTION

    def decode(self, places):
        """[..., K, 2] to pixels [..., H, W, 3]."""
        ### BEGIN SOLUTION
        return paint(self.background, places, self.colours, self.radii)
        ### END SOLUTION


check(Codec)

# %% [markdown]
# ## 6. Training
#
# Write the loop that the other assignments will use too: AdamW at that `rate`, which falls in a
# straight line to zero, with the gradient's norm clipped to 1.


# %%
def fit(net, next_loss, steps, rate):
    """Train `net` in place. Each `next_loss()` is that of a new batch. Returns them as floats."""
    ### BEGIN SOLUTION
    optimiser, losses = torch.optim.AdamW(net.parameters(), rate, (0.9, 0.95), fused=True), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    for _ in range(steps):
        loss = next_loss()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return losses
    ### END SOLUTION


check(fit)


# %%
def train_codec(steps=150):
    pixels = to_pixels(torch.cat([play_round(seed)[0][::8].flatten(0, 1) for seed in range(8)]))
    background = pixels.median(0).values
    codec = Codec(background, palette(pixels[:: len(pixels) // 32], background, BODIES))

    def next_loss():
        batch = pixels[torch.randint(len(pixels), (8,))]
        return (codec.decode(codec.encode(batch)) - batch).square().mean()

    fit(codec, next_loss, steps, rate=0.02)
    return codec.requires_grad_(False)


# %% [markdown]
# ## Play through it
#
# This is the real game, but each view is squeezed into ten numbers on its way to you. Press
# Simulator to see the original beside it. What is lost? Your world model cannot know of those
# things. What would you add to the latent so that it could show a goal?


# %%
class ThroughCodec:
    def __init__(self, codec):
        self.codec, self.match = codec, Match(0)

    def step(self, keys, absent):
        frames = []
        for row in keys.unbind(1):
            self.match.step(np.where(absent[:, None], self.match.bot_keys(), row))
            frames.append(torch.tensor(self.match.render()))
        return to_frames(self.codec.decode(self.codec.encode(to_pixels(torch.stack(frames, 1)))))


# %%
if __name__ == "__main__":
    from IPython.display import display

    torch.manual_seed(0)
    codec = train_codec()
    display(Player(OwnModel(lambda kickoff: ThroughCodec(codec), players=4)))
