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
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.model import Model
from miralib.names import name_of

VIEWS = 32  # drawn at once
SHOWN = 1, 0  # the sample's match and view: in daylight, with the ball and a goal in sight
# Of one match: the drawn views and the true ones, both uint8 [4, T, H, W, 3]. NaN is no result.
VideoScore = Callable[[np.ndarray, np.ndarray], float]


@config
class VideoScores:
    """A measure that gives each of its `functions` a rollout with the true keys."""

    functions: tuple[VideoScore, ...]  # each is a score, with its name and its docstring
    seconds: Positive = 2.0  # of the rollout

    @property
    def scores(self) -> dict[str, Score]:
        about = ((name_of(f), inspect.getdoc(f) or "your own score") for f in self.functions)
        return {name: Score(words.splitlines()[0].rstrip("."), "") for name, words in about}

    def __post_init__(self) -> None:
        if len(self.scores) < len(self.functions) or {"<lambda>", SAMPLE} & self.scores.keys():
            raise ValueError(f"each score needs a name of its own, from `def`, other than {SAMPLE}")

    def identity(self) -> Any:
        return fingerprint(self.functions)

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        size = VIEW_SIZE if isinstance(subject, str) else subject.size
        played = _played(clips, 2 * max(1, round(self.seconds * FPS / 2)), size)
        drawn = real = np.stack([clip.frames[:, CONTEXT:] for clip in played])
        if not isinstance(subject, str):
            drawn = draw(subject, played, np.stack([clip.keys for clip in played]), seed)
        elif subject == "frozen":
            drawn = np.stack([clip.frames[:, [CONTEXT - 1] * real.shape[2]] for clip in played])
        found = {SAMPLE: drawn[SHOWN]}
        for function in self.functions:
            pairs = zip(drawn, real, strict=True)
            found[name_of(function)] = np.array([function(a.copy(), b.copy()) for a, b in pairs])
        return found


@lru_cache(maxsize=1)
def _played(clips: range, frames: int, size: tuple[int, int]) -> list[Clip]:
    return [unseen_clip(seed, CONTEXT + frames, size) for seed in clips]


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
    rate, videos = FPS // model.codec.cfg.time_stride, []
    shown = None if seconds is None else {t * rate - 1 - n for t in seconds for n in range(rate)}
    for part in (slice(at, at + count) for at in range(0, len(frames), count)):
        steps = model._steps(frames[part], keys[part], seeds[part], shown=shown)
        videos.append(np.concatenate(list(steps), 2))
    return np.concatenate(videos).reshape(len(played), 4, *videos[0].shape[2:])
