"""Let the model play every seat, and write what it sees to a video."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from einops import rearrange
from tqdm.auto import tqdm

import miralib
from miralib.data.checks import MAX_ROLLOUT_SECONDS, positive, whole
from miralib.data.video import layout, mosaic, read_video
from miralib.errors import MiraError
from miralib.game import get_game
from miralib.play.saving import ZOOM, write_new

if TYPE_CHECKING:
    from miralib.model import Model

PRIMING_SECONDS = 1.0  # how much of a user's video the model is shown
AGREEMENT = 1 / 8  # of a view's height: views that put a body so near each other agree
MAX_ZOOM = 16


def rollout(
    out: str | Path,
    seconds: float,
    model: "Model | None" = None,
    seed: int = 0,
    video: str | Path | None = None,
    zoom: int = ZOOM,
) -> Path:
    """Write `seconds` of generated frames to the new file `out`, the views in a grid.

    The match starts from the bundled opening, or from the first second of `video`. Each pixel is
    written as a square `zoom` wide. Frames go to disk as they are made.
    """
    seconds, seed = positive("seconds", seconds, MAX_ROLLOUT_SECONDS), whole("seed", seed, 0)
    whole("zoom", zoom, 1, MAX_ZOOM)
    model = miralib.load() if model is None else model
    frames = max(1, round(seconds * model.fps))
    pictures = _pictures(model, seed, None if video is None else _priming(model, video))
    return write_new(Path(out).expanduser(), _counted(pictures, frames), model.fps, zoom)


def _priming(model: "Model", video: str | Path) -> np.ndarray:
    """The start of a video as the players' views, uint8 [P, T, H, W, 3] with T even.

    Any video will do as every player's view, unless each view shows all bodies, as the table's do.
    Equal views then contradict each other, so the video must hold a match's views in their grid.
    """
    game = get_game(model.game) if model.game else None
    if game is None or game.find_bodies is None:
        return _views(video, 1, model.size, model.fps).repeat(model.players, 0)
    places = game.find_bodies(_views(video, model.players, game.size, model.fps))
    agreed = np.ptp(places, axis=0).max(-1) < AGREEMENT * game.size[0]  # not where one is NaN
    if agreed.mean() < 0.5:
        raise MiraError(
            f"{video} does not begin with a match on the {game.name}. This model starts from a "
            "video of all its views in a grid, as `miralib rollout` writes it."
        )
    return _views(video, model.players, model.size, model.fps)


def _views(video: str | Path, players: int, size: tuple[int, int], fps: float) -> np.ndarray:
    """The start of a video, cut into the grid of so many views: uint8 [P, T, H, W, 3]."""
    rows, columns = layout(players)
    grid = rows * size[0], columns * size[1]
    try:
        clip = read_video(video, frames=round(PRIMING_SECONDS * fps), size=grid, fps=fps)
    except MiraError:  # a shorter video is taken whole; any other fault is raised again here
        clip = read_video(video, size=grid, fps=fps)
    if len(clip) % 2:  # a latent holds two frames
        clip = np.concatenate([clip[:1], clip])
    return rearrange(clip, "t (r h) (c w) rgb -> (r c) t h w rgb", r=rows, c=columns)[:players]


def _pictures(model: "Model", seed: int, priming: np.ndarray | None) -> Iterator[np.ndarray]:
    """The views in a grid, without end."""
    stream = model.start(seed=seed) if priming is None else model.stream(priming, seed=seed)
    no_keys = np.zeros((model.key_streams, len(model.key_names)), bool)
    while True:
        yield from mosaic(stream.step(no_keys, absent=range(len(no_keys))))


def _counted(pictures: Iterator[np.ndarray], frames: int) -> Iterator[np.ndarray]:
    """The first `frames` pictures. The bar appears with the first, once the file is open."""
    yield from tqdm(islice(pictures, frames), "Rolling out", total=frames, unit="frame")
