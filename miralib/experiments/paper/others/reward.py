"""`reward`: does a surprised network notice broken physics, and does it pick the truer future?"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from miralib.arena import VIEW_SIZE
from miralib.config import Count, config
from miralib.data import Clip
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import baseline
from miralib.experiments.scores import SAMPLE, Score, Subject, higher, lower
from miralib.files import file_hash
from miralib.fingerprint import fingerprint
from miralib.labels import BALL_LABEL
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.metrics.pixels import psnr
from miralib.model import Model
from miralib.reward import Reward, Steering, Windows, jepa, rate, reward, steer
from miralib.reward.rewards import predictor
from miralib.reward.search import candidates, expected_best, with_lead
from miralib.reward.staged import FAULTS, stage

COUNTS = 1, 2, 4, 8, 16
AHEAD = 16  # frames that are drawn
SWEEP = (8, 4, 4), (16, 8, 4), (16, 4, 8), (16, 12, 4), (24, 12, 12)  # window, context, stride
_drawn: dict[Any, np.ndarray] = {}  # the last candidates, which every reward then rates


@lru_cache(maxsize=1)
def _played(clips: range) -> list[tuple[Clip, int]]:
    """Each with the view that sees most of the ball."""
    played = [unseen_clip(seed, CONTEXT + AHEAD, VIEW_SIZE) for seed in clips]
    return [(c, int(np.sum(c.masks == BALL_LABEL, (1, 2, 3)).argmax())) for c in played]


def fault_scores(faults: Sequence[str]) -> dict[str, Score]:
    """Those of `faults_noticed`."""
    return {
        **{
            x: higher(f"Scenes in which the fault '{x}' costs more than none", "share")
            for x in faults
        },
        "faults": higher("Scenes in which a fault costs more than none", "share"),
        "frozen": lower("Scenes in which a frozen picture costs less than the real one", "share"),
    }


def faults_noticed(
    cost: Reward, scenes: Sequence[Mapping[str, np.ndarray]], faults: Sequence[str]
) -> dict[str, np.ndarray]:
    """Each of the `scenes` has a video for "real", "frozen" and each fault. A tie counts half."""
    rated = {x: rate(cost, np.stack([scene[x] for scene in scenes])) for x in scenes[0]}
    found = {x: (1 + np.sign(rated[x] - rated["real"])) / 2 for x in faults}
    found["faults"] = np.mean([found[x] for x in faults], 0)
    return found | {"frozen": (1 + np.sign(rated["real"] - rated["frozen"])) / 2}


@config
class Selection:
    reward: str = "small-jepa"  # or "oracle", which is told each candidate's true error
    windows: Windows = Windows()  # over which surprise is measured
    side: Count = 128  # of the square at which V-JEPA 2 sees a frame
    count: Count = COUNTS[-1]  # futures that are drawn for each clip
    steering: Steering | None = None  # draw one future with this guidance, and select nothing

    scores: ClassVar[Mapping[str, Score]] = {
        **fault_scores(FAULTS),
        "psnr": higher("PSNR of a future that nothing chose", "dB"),
        **{f"best_of_{n}": higher(f"PSNR of the best of {n} futures", "dB") for n in COUNTS[1:]},
        "surprise": lower("Surprise at a guided future", "1 - cosine"),
        "seconds": lower("Time to rate one future, or to draw a guided one", "s"),
    }

    def identity(self) -> Any:
        return 2, self.reward == "small-jepa" and file_hash(jepa.PATH)

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        played = _played(clips)
        pasts = np.stack([clip.frames[view, :CONTEXT] for clip, view in played])
        true = np.stack([clip.frames[view, CONTEXT:] for clip, view in played])
        if isinstance(subject, str):
            drawn = true if subject == "real" else pasts[:, [-1] * AHEAD]
            return {"psnr": psnr(drawn, true).mean(1), SAMPLE: np.concatenate(drawn[:4])}
        if self.steering:
            return self._steered(subject, played, pasts, true, seed)
        drawn = self._candidates(subject, clips, seed)
        quality = np.stack([psnr(*pair).mean(1) for pair in zip(drawn, true, strict=True)])
        found, costs = {"psnr": quality.mean(1)}, -quality
        if self.reward != "oracle":
            cost = self._cost(subject)
            found |= faults_noticed(cost, [stage(each) for each in clips], FAULTS)
            times = [time.monotonic()]
            for number, pair in enumerate(zip(pasts, drawn, strict=True)):
                costs[number] = rate(cost, with_lead(*pair))
                times.append(time.monotonic())
            found["seconds"] = np.diff(times) / self.count
        for n in (n for n in COUNTS[1:] if n <= self.count):
            pairs = zip(costs, quality, strict=True)
            found[f"best_of_{n}"] = np.array([expected_best(*pair, n) for pair in pairs])
        best = drawn[np.arange(len(clips)), costs.argmin(1)]
        return found | {SAMPLE: np.concatenate(best[:4])}

    def _cost(self, model: Model) -> Reward:
        device = model.codec.latent_std.device
        return reward(self.reward, self.windows, self.side, device, model.runtime.precision)

    def _candidates(self, model: Model, clips: range, seed: int) -> np.ndarray:
        """[M, count, AHEAD, H, W, 3]."""
        key = fingerprint(model, candidates, _played), clips, seed, self.count
        if key not in _drawn:
            _drawn.clear()
            each = (
                candidates(model, c.frames[:, :CONTEXT], c.keys, self.count, 1000 * seed + n)[
                    :, view
                ]
                for n, (c, view) in enumerate(_played(clips))
            )
            _drawn[key] = np.stack(list(each))
        return _drawn[key]

    def _steered(
        self,
        model: Model,
        played: list[tuple[Clip, int]],
        pasts: np.ndarray,
        true: np.ndarray,
        seed: int,
    ) -> dict[str, np.ndarray]:
        device, videos, times = model.codec.latent_std.device, [], [time.monotonic()]
        predict = predictor(self.reward, self.side, device, model.runtime.precision)
        for number, (clip, view) in enumerate(played):
            some, place = (slice(None), view) if model.players > 1 else ([view], 0)
            asked = clip.frames[some, :CONTEXT], clip.keys[some], predict, self.steering
            videos.append(steer(model, *asked, place, (seed << 32) + number)[place])
            times.append(time.monotonic())
        cost, drawn = self._cost(model), np.stack(videos)
        leading = [
            with_lead(past, video[None])[0] for past, video in zip(pasts, drawn, strict=True)
        ]
        found = {"psnr": psnr(drawn, true).mean(1), "surprise": rate(cost, np.stack(leading))}
        return found | {"seconds": np.diff(times), SAMPLE: np.concatenate(drawn[:4])}


def rewards(scale: str) -> Experiment:
    def steered(recipe: Any = None, **options: Any) -> Arm:
        return Arm(recipe=recipe, prompt={"steering": asdict(Steering(**options))})

    arms = {
        name: Arm(prompt={"reward": name}) for name in ("oracle", "small-jepa", "vjepa2", "smolvlm")
    }
    for window, context, stride in SWEEP:
        windows = {"window": window, "context": context, "stride": stride}
        arms[f"small-jepa {window}/{context}/{stride}"] = Arm(prompt={"windows": windows})
    arms |= {
        "unguided": steered(scale=0),
        "gradient": steered(),
        "gradient, every 2": steered(every=2),
        "context 1.5": steered(scale=0, context=1.5),
        "gradient, context 1.5": steered(context=1.5),
        "whole, unguided": steered({}, whole=True, scale=0),
        "whole, gradient": steered({}, whole=True),
    }

    def picks(says: str, arm: str, aside: bool = False) -> Claim:
        return Claim(says, {(arm, "best_of_16"): 1, (arm, "psnr"): -1}, aside=aside)

    def lead(says: str, arm: str, other: str, score: str = "psnr", **more: Any) -> Claim:
        return Claim(says, {(arm, score): 1, (other, score): -1}, **more)

    claims = (
        Claim("V-JEPA 2 is surprised by broken physics.", {("vjepa2", "faults"): 1}, above=0.5),
        picks("Its best of 16 beats a random pick.", "vjepa2"),
        lead("And a vision-language model's pick.", "vjepa2", "smolvlm", "best_of_16"),
        Claim(
            "The small JEPA is surprised too.", {("small-jepa", "faults"): 1}, above=0.5, aside=True
        ),
        picks("Its best of 16 beats a random pick.", "small-jepa", aside=True),
        lead("Its gradient helps, latent by latent.", "gradient", "unguided"),
        lead("And on a whole clip.", "whole, gradient", "whole, unguided"),
        *(
            Claim(
                f"{name} is not taken in by a frozen clip.",
                {(name, "frozen"): -1},
                -0.5,
                aside=True,
            )
            for name in ("vjepa2", "small-jepa")
        ),
    )
    experiment = Experiment(
        name="reward",
        paper="Appendices A and B (WMReward)",
        scale=scale,
        baseline=baseline(scale),
        arms=arms,
        measure=Selection(side=256) if scale == "gpu" else Selection(),
        clips={"smoke": 2, "cpu": 16, "gpu": 128}[scale],
        claims=claims,
        notes=(
            "Futures of 0.8 s come from the plain transformer, and one view of each is rated. "
            "Gradients are the small JEPA's. The whole-clip arms are the baseline of `forcing`, "
            "which reads no previous latent. At cpu scale V-JEPA 2 sees 128 pixels, not 256.",
        ),
    )
    if scale != "smoke":
        return experiment
    quick = ["oracle", "small-jepa", "gradient, context 1.5", "whole, gradient"]
    return replace(experiment.only(quick), measure=Selection(count=2), claims=claims[3:4])
