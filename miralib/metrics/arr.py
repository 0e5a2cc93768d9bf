"""The action recoverability ratio: can the keys be read back from the video that they caused?

Every function takes one entry for each match: videos are uint8 [P, T, H, W, 3], and keys bool
[P, T, K], whose row t causes frame t + 1. Unless a probe is given, the arena's nine keys are read
by its action probe, and the table's six by the colour probe. A figure is a dict of `mean`, and the
`low` and `high` ends of its 95% bootstrap interval over matches. It is None for a key that nobody
pressed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from tqdm.auto import trange

from miralib.data.checks import positive, whole
from miralib.data.generate import MAX_SECONDS
from miralib.errors import MiraError
from miralib.game import game_of
from miralib.metrics.action_probe import WINDOW, ActionProbe, pressed, shipped_probe
from miralib.metrics.clips import CONTEXT, TEST_SEED, reconstruct, unseen_clip
from miralib.metrics.table.probe import ColourProbe, colour_probe
from miralib.model import Model

RESAMPLES = 1000
Probe = ActionProbe | ColourProbe
Figure = dict[str, float] | None


def average_precision(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The area under the precision-recall curve of `scores` for bool `labels`, both [M, N].

    A row of `counts` [R, M] says how often each match is in a resample, and the result is [R]:
    NaN where no label is true. A library's version would sort all windows again for each row.
    """
    bars = np.unique(-scores[labels])

    def reaching(matches: Iterable[np.ndarray]) -> np.ndarray:
        each = [np.searchsorted(np.sort(-match), bars, "right") for match in matches]
        return counts.astype(np.float32) @ np.array(each, np.float32)

    hits = reaching(match[true] for match, true in zip(scores, labels, strict=True))
    area = (np.diff(hits, prepend=np.float32(0)) * hits / reaching(scores).clip(1)).sum(1)
    total = counts @ labels.sum(1)
    return area / np.where(total > 0, total, np.nan)


def accuracy(
    videos: Iterable[np.ndarray], keys: Sequence[np.ndarray], probe: Probe | None = None
) -> dict[str, Any]:
    """How well the probe reads `videos`: `map`, and each key's `rate` and `ap` under `keys`.

    `shuffled_keys` is the mAP against the next match's keys, and `frozen` that of each video's
    first frame, held still. Both should be near `chance`, the mean of the rates.
    """
    probe = probe or _probe_for(keys)
    labels = _labels(keys, probe)
    scores, frozen = _read(videos, keys, probe)
    ap, rates = _each_key(scores, labels), labels.mean((0, 1))
    return {
        "map": _figure(_over_keys(ap)),
        "shuffled_keys": _figure(_over_keys(_each_key(scores, np.roll(labels, 1, 0)))),
        "frozen": _figure(_over_keys(_each_key(frozen, labels))),
        "chance": round(float(rates[rates > 0].mean()), 4) if rates.any() else None,
        "keys": {
            name: {"rate": round(float(rates[key]), 4), "ap": _figure(ap[:, key])}
            for key, name in enumerate(probe.key_names)
        },
        "matches": len(labels),
        "windows": labels[..., 0].size,
    }


def arr(
    generated: Iterable[np.ndarray],
    reconstructed: Iterable[np.ndarray],
    keys: Sequence[np.ndarray],
    probe: Probe | None = None,
) -> dict[str, Any]:
    """The probe's AP on rollouts over its AP on the codec's copy of the true frames.

    `arr` is the mean over the keys that were pressed, and `keys` has each one's. The floor is not
    0 but that of the controls: `shuffled_keys` scores the rollouts against another match's keys,
    and `frozen` holds the first reconstructed frame still.
    """
    probe = probe or _probe_for(keys)
    labels = _labels(keys, probe)
    scores, _ = _read(generated, keys, probe)
    best, frozen = _read(reconstructed, keys, probe)
    ap, ceiling = _each_key(scores, labels), _each_key(best, labels)
    return {
        "arr": _figure(_over_keys(ap / ceiling)),
        "shuffled_keys": _figure(_over_keys(_each_key(np.roll(scores, 1, 0), labels) / ceiling)),
        "frozen": _figure(_over_keys(_each_key(frozen, labels) / ceiling)),
        "map_generated": _figure(_over_keys(ap)),
        "map_reconstructed": _figure(_over_keys(ceiling)),
        "keys": {
            name: {
                "rate": round(float(labels[..., key].mean()), 4),
                "arr": _figure(ap[:, key] / ceiling[:, key]),
                "ap_generated": _figure(ap[:, key]),
                "ap_reconstructed": _figure(ceiling[:, key]),
            }
            for key, name in enumerate(probe.key_names)
        },
        "matches": len(labels),
        "windows": labels[..., 0].size,
    }


def precisions(videos: np.ndarray, keys: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from the numbers of some matches to each key's AP on those, [K], or NaN."""
    probe = _probe_for(list(keys))
    labels = _labels(list(keys), probe)
    scores = probe.read(videos).reshape(labels.shape)
    return lambda some: _each_key(scores, labels, np.bincount(some, minlength=len(labels))[None])[0]


def model_arr(
    model: Model, matches: int = 32, seconds: float = 2, seed: int = TEST_SEED
) -> dict[str, Any]:
    """`arr` of one rollout of `seconds`, with the true keys, from each of some unseen matches."""
    game = game_of(model, "ARR").name
    matches, seed = whole("matches", matches, 2), whole("seed", seed, 0)
    stride = model.codec.cfg.time_stride
    frames = stride * round(positive("seconds", seconds, MAX_SECONDS) * model.fps / stride)
    if frames < WINDOW:
        raise MiraError(f"ARR needs at least {WINDOW / model.fps:g} seconds, not {seconds}.")
    generated, reconstructed, keys = [], [], []
    for number in trange(matches, desc="ARR", leave=False):
        clip = unseen_clip(seed + number, CONTEXT + frames, model.size, model.players, game)
        generated.append(model.rollouts([clip.frames[:, :CONTEXT]], [clip.keys], [number])[0])
        reconstructed.append(reconstruct(model, clip.frames)[:, CONTEXT:])
        keys.append(clip.keys[:, CONTEXT:])
    return arr(generated, reconstructed, keys)


def _probe_for(keys: Sequence[np.ndarray]) -> Probe:
    table = len(keys) and np.shape(keys[0])[-1:] == (len(ColourProbe.key_names),)
    return colour_probe() if table else shipped_probe()


def _labels(keys: Sequence[np.ndarray], probe: Probe) -> np.ndarray:
    """Bool [M, windows, K]."""
    count = len(probe.key_names)
    shapes = sorted({np.shape(rows) for rows in keys})
    if len(keys) < 2:
        raise MiraError(f"An interval over matches needs two or more, not {len(keys)}.")
    if len(shapes) > 1 or len(shapes[0]) != 3 or shapes[0][1] < WINDOW or shapes[0][2] != count:
        raise MiraError(
            f"All matches' keys must have one shape [P, T, {count}], with a T of {WINDOW} or "
            f"more, not {', '.join(str(list(shape)) for shape in shapes)}."
        )
    return pressed(np.stack(keys)).reshape(len(keys), -1, count)


def _read(
    videos: Iterable[np.ndarray], keys: Sequence[np.ndarray], probe: Probe
) -> tuple[np.ndarray, np.ndarray]:
    """The logits [M, windows, K] of the videos, and those of their first frames, frozen."""
    moving, still = [], []
    for video in map(np.asarray, videos):
        if video.shape[:-3] != (wanted := np.shape(keys[0])[:2]):
            raise MiraError(
                f"Keys for {wanted[0]} views of {wanted[1]} frames do not fit a video of shape "
                f"{list(video.shape)}."
            )
        moving.append(probe.read(video))
        held = probe.read(video[:, :1].repeat(WINDOW, 1))
        still.append(np.broadcast_to(held, moving[-1].shape))
    if len(moving) != len(keys):
        raise MiraError(f"There are {len(moving)} videos, but keys for {len(keys)} matches.")
    shape = len(keys), -1, len(probe.key_names)
    return np.reshape(moving, shape), np.reshape(still, shape)


def _each_key(
    scores: np.ndarray, labels: np.ndarray, counts: np.ndarray | None = None
) -> np.ndarray:
    """AP [R, K] for each row of `counts`: by default the matches as they are, then resamples."""
    if counts is None:
        count = len(labels)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        counts = np.vstack([np.ones(count), draws])
    keys = range(labels.shape[-1])
    return np.stack([average_precision(scores[..., k], labels[..., k], counts) for k in keys], 1)


def _over_keys(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(1).filled(np.nan)


def _figure(values: np.ndarray) -> Figure:
    if np.isnan(values[0]):
        return None
    low, high = np.nanpercentile(values[1:], [2.5, 97.5])
    return {k: round(float(v), 4) for k, v in {"mean": values[0], "low": low, "high": high}.items()}
