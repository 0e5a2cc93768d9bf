"""The unseen clips that a model is scored on, and what it makes of them."""

from collections.abc import Sequence

import numpy as np
import torch

from miralib.codec import Codec, to_pixels, to_uint8
from miralib.data import Clip, record
from miralib.errors import MiraError
from miralib.game import ARENA, TABLE, Match, get_game
from miralib.model import Model

CONTEXT, HORIZON = 16, 10  # frames: a rollout is primed on 0.8 s, and judged 0.5 s later
TEST_SEED = 1000
GAP = 100  # frames, after which the cars are somewhere else
LONGEST_ON_TABLE = 160  # frames: a round lasts 240 at most


def unseen_clip(
    seed: int, frames: int, size: tuple[int, int], players: int = 4, game: str = ARENA
) -> Clip:
    """Play, with no countdown, goal or replay in it, from a random moment of that `seed`'s match.

    No generated dataset holds a match whose seed is under a million.
    """
    return unseen_clips(seed, [frames], size, players, game)[0]


def unseen_clips(
    seed: int, lengths: Sequence[int], size: tuple[int, int], players: int = 4, game: str = ARENA
) -> list[Clip]:
    """`unseen_clip`, and later ones of the same match: one of each length, 5 s or more apart."""
    match, clips = get_game(game).match(seed, True), []
    wait = int(np.random.default_rng(seed).integers(20, 600))
    for frames in lengths:
        for _ in range(wait):
            match.step()
        clips.append(next_play(match, frames, size, players))
        wait = GAP
    return clips


def next_play(match: Match, frames: int, size: tuple[int, int], players: int) -> Clip:
    """The next so many frames that are all play. The match moves on."""
    if match.game == TABLE and frames > LONGEST_ON_TABLE:
        raise MiraError(
            f"Unbroken play on the table has {LONGEST_ON_TABLE} frames at most, not {frames}."
        )
    while True:
        start = match.frame
        clip = record(match, frames, size)
        rules = [event for event in match.events if event.name != "Demolition"]
        if rules[-1].name == "KickoffEnded" and rules[-1].frame <= start:
            assert clip.masks is not None
            views = clip.frames[:players], clip.keys[:players], clip.masks[:players]
            return Clip(*views, clip.physics, clip.fps)


@torch.no_grad()
def reconstruct(model: Model | Codec, frames: np.ndarray) -> np.ndarray:
    """Uint8 [P, T, H, W, 3] through the codec and back."""
    codec = model if isinstance(model, Codec) else model.codec
    pixels = to_pixels(torch.from_numpy(frames).to(codec.latent_std.device))
    return to_uint8(codec.decode(codec.encode(pixels))).cpu().numpy()


def predict(model: Model, clip: Clip, keys: np.ndarray, context: int, seed: int) -> np.ndarray:
    """The frames after the first `context` of `clip`, had `keys` [P, T, 9] been pressed."""
    stream = model.stream(clip.frames[:, :context], clip.keys[:, :context], seed)
    stride = model.codec.cfg.time_stride
    rows = range(context - 1, keys.shape[1] - stride, stride)
    return np.concatenate([stream.step(keys[:, row : row + stride]) for row in rows], 1)
