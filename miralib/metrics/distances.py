"""How far a model's reconstructions and generations are from real play, in the window 3 to 4 s."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from miralib.metrics.bank import Bank
from miralib.metrics.clips import CONTEXT
from miralib.metrics.frechet import ratio, unpaired
from miralib.metrics.intervals import jackknife, summary
from miralib.metrics.networks import features
from miralib.metrics.perceptual import perceptual
from miralib.metrics.pixels import psnr, ssim

FEW, MANY = 2, 10  # the sampling steps that are compared


def windows(bank: Bank, steps: bool = False) -> dict[str, np.ndarray]:
    """The last second [M, P, 20, H, W, 3] of each version of the bank's clips."""
    fps = bank.model.fps
    videos = {"reconstructed": bank.reconstructed, "generated": bank.generated}
    if steps:
        videos |= {"two_steps": bank.sampled(FEW), "ten_steps": bank.sampled(MANY)}
    return {
        "real": np.stack([clip.frames[:, -fps:] for clip in bank.clips]),
        "frozen": np.stack([clip.frames[:, [CONTEXT - 1] * fps] for clip in bank.clips]),
        **{name: video[:, :, -fps:] for name, video in videos.items()},
    }


def codec_scores(bank: Bank, names: Sequence[str], every: int = 10) -> dict[str, Any]:
    """PSNR, SSIM and the perceptual distances `names`, on each `every`-th frame of that window.

    Each has a summary for the "codec", and one for the "previous" real frame in its place.
    """
    scores: dict[str, dict[str, list[float]]] = {}
    times = np.arange(-1, -bank.model.fps - 1, -every)
    for clip, decoded in zip(bank.clips, bank.reconstructed, strict=True):
        true = clip.frames[:, times]
        for arm, copy in {
            "codec": decoded[:, times],
            "previous": clip.frames[:, times - 1],
        }.items():
            found = {"psnr": psnr(copy, true).mean(), "ssim": ssim(copy, true).mean()}
            found |= {name: perceptual(name, copy, true, bank.device) for name in names}
            for name, value in found.items():
                scores.setdefault(name, {}).setdefault(arm, []).append(float(value))
    return {name: {arm: summary(x) for arm, x in arms.items()} for name, arms in scores.items()}


def frechet_scores(bank: Bank, name: str, every: int = 10, steps: bool = False) -> dict[str, Any]:
    """`compare` in the network `name`. With `steps`, two sampling steps meet ten as well."""
    sets = {arm: features(name, x, every, bank.device) for arm, x in windows(bank, steps).items()}
    others = [features(name, x[: bank.matches], every, bank.device) for x in bank.others]
    return compare(sets, np.stack(others))


def compare(sets: Mapping[str, np.ndarray], others: np.ndarray) -> dict[str, Any]:
    """Fréchet distances of the features `sets`, [M, S, D] each, and their ratios.

    "ARM_paired" is the distance to the "real" set, which shows the same moments: the paper's
    protocol. "ARM_unpaired" is that to other moments, `others` [K, M, S, D], and the "floor" is
    what the real set itself scores there. A ratio comes paired, unpaired, and "above_floor".
    """
    arms = [arm for arm in sets if arm != "real"]
    pairs = {"generation": ("generated", "reconstructed"), "steps": ("two_steps", "ten_steps")}

    def statistics(some: np.ndarray) -> dict[str, float]:
        real, reals = sets["real"][some], list(others[:, some])
        found = {"floor": unpaired(real, reals)}
        for arm in arms:
            found[f"{arm}_paired"] = unpaired(sets[arm][some], [real])
            found[f"{arm}_unpaired"] = unpaired(sets[arm][some], reals)
        for name, pair in pairs.items():
            if set(pair) <= set(arms):
                for way in ("paired", "unpaired"):
                    above, below = (found[f"{arm}_{way}"] for arm in pair)
                    found[f"{name}_ratio_{way}"] = ratio(above, below)
                found[f"{name}_ratio_above_floor"] = ratio(above, below, found["floor"])
        return found

    matches, samples, _ = sets["real"].shape
    return jackknife(statistics, matches) | {"samples": matches * samples}
