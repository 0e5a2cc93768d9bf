"""Draw a model's videos of unseen matches, and score them with a reader's plain functions."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from miralib.arena import FPS, VIEW_SIZE
from miralib.config import Positive, config
from miralib.data import Clip
from miralib.experiments.scores import SAMPLE, Score, Subject
from miralib.fingerprint import fingerprint
from miralib.game import ARENA, TABLE, GameName
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.metrics.table.predictors import rollouts
from miralib.model import Model
from miralib.names import name_of
from miralib.table import moments
from miralib.table.scores import videos

VIEWS = 32  # drawn at once
SHOWN = 1, 0  # the sample's match and view: in daylight, with the ball and a goal in sight
Video = np.ndarray  # uint8 [matches, 4, T, H, W, 3]
# Of one match: the drawn views and the true ones, both uint8 [4, T, H, W, 3]. NaN is no result.
VideoScore = Callable[[np.ndarray, np.ndarray], float]


@config
class VideoScores:
    """A measure that gives each of its `functions` a rollout with the true keys."""

    functions: tuple[VideoScore, ...]  # each is a score, with its name and its docstring
    seconds: Positive = 2.0  # of the rollout
    game: GameName = ARENA  # whose matches they are

    @property
    def scores(self) -> dict[str, Score]:
        about = ((name_of(f), inspect.getdoc(f) or name_of(f)) for f in self.functions)
        return {name: Score(words.splitlines()[0].rstrip("."), "") for name, words in about}

    def __post_init__(self) -> None:
        if len(self.scores) < len(self.functions) or {"<lambda>", SAMPLE} & self.scores.keys():
            raise ValueError(f"each score needs a name of its own, from `def`, other than {SAMPLE}")

    def identity(self) -> Any:
        return fingerprint(self.functions)

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        both = _on_table if self.game == TABLE else _in_arena
        drawn, real = both(subject, clips, 2 * max(1, round(self.seconds * FPS / 2)), seed)
        found = {SAMPLE: drawn[SHOWN]}
        for function in self.functions:
            pairs = zip(drawn, real, strict=True)
            found[name_of(function)] = np.array([function(a.copy(), b.copy()) for a, b in pairs])
        return found


def _in_arena(subject: Subject, clips: range, frames: int, seed: int) -> tuple[Video, Video]:
    """The drawn video and the true one."""
    size = VIEW_SIZE if isinstance(subject, str) else subject.size
    played = arena_clips(clips, CONTEXT + frames, size)
    drawn = real = np.stack([clip.frames[:, CONTEXT:] for clip in played])
    if not isinstance(subject, str):
        drawn = draw(subject, played, np.stack([clip.keys for clip in played]), seed)
    elif subject == "frozen":
        drawn = np.stack([clip.frames[:, [CONTEXT - 1] * frames] for clip in played])
    return drawn, real


def _on_table(subject: Subject, clips: range, frames: int, seed: int) -> tuple[Video, Video]:
    starts = table_moments(clips, frames)
    drawn, real = (
        np.stack([*videos(table_predictor(x, seed), starts, range(frames))])
        for x in (subject, "real")
    )
    return drawn, real


def table_predictor(subject: Subject, seed: int) -> moments.Predictor:
    controls = {"real": moments.simulated, "nudged": moments.nudged, "frozen": moments.frozen}
    return controls[subject] if isinstance(subject, str) else rollouts(subject, seed)


@lru_cache(maxsize=4)
def table_moments(clips: range, frames: int = moments.AHEAD) -> list[moments.Moment]:
    """One of each match, with the bots' keys for so many `frames`."""
    return [moments.moment_of(seed, frames) for seed in clips]


@lru_cache(maxsize=1)
def arena_clips(clips: range, frames: int, size: tuple[int, int]) -> list[Clip]:
    """So many `frames` of unbroken play from each match."""
    return [unseen_clip(seed, frames, size) for seed in clips]


def draw(
    model: Model,
    played: list[Clip],
    keys: np.ndarray,
    seed: int,
    seconds: Sequence[int] | None = None,
) -> np.ndarray:
    """[M, 4, n, H, W, 3], for `keys` [M, 4, CONTEXT + n, 9]. Or only those `seconds`, from 1."""
    frames = np.stack([clip.frames[:, :CONTEXT] for clip in played])
    if model.players == 1:  # each view is a clip, whose own player's keys come first
        order = np.array(model.world.cfg.keys_of_views(4))
        frames = frames.reshape(-1, 1, *frames.shape[2:])
        keys = keys[:, order].reshape(len(frames), -1, *keys.shape[2:])
    count, seeds = VIEWS // model.players, range(seed << 32, (seed << 32) + len(frames))
    rate, drawn = FPS // model.codec.cfg.time_stride, []
    shown = None if seconds is None else {t * rate - 1 - n for t in seconds for n in range(rate)}
    for part in (slice(at, at + count) for at in range(0, len(frames), count)):
        steps = model._steps(frames[part], keys[part], seeds[part], shown=shown)
        drawn.append(np.concatenate(list(steps), 2))
    return np.concatenate(drawn).reshape(len(played), 4, *drawn[0].shape[2:])
