"""The ablations' one measure: how a model reconstructs, generates, obeys keys and lasts.

All four views of each match are scored. A model of one view draws each of them on its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from miralib.arena import FPS
from miralib.config import Count, Whole, config
from miralib.experiments.evidence import pseudo_values
from miralib.experiments.paper.common import ball_errors, each_clip
from miralib.experiments.paper.truth import NETWORKS, Scores, truth
from miralib.experiments.scores import SAMPLE, Score, Subject, higher, lower
from miralib.experiments.videos import SHOWN, draw
from miralib.files import file_hash
from miralib.guide.played import play
from miralib.keys import BOOST, JUMP, KEYS, A, D, E, Q, W
from miralib.metrics import action_probe, spotter
from miralib.metrics.arr import precisions
from miralib.metrics.clips import CONTEXT, HORIZON
from miralib.metrics.networks import RESNET
from miralib.metrics.objects import object_trials
from miralib.metrics.pixels import psnr

COMMON, RARE = [W, A, D, BOOST], [JUMP, Q, E]  # in the bots' play
DRIFT = {  # `frames` along a long rollout
    "early": "at the start of",
    "drift_1": "at the first mark of",
    "drift_2": "at the second mark of",
    "drift_3": "at the third mark of",
    "late": "at the end of",
}
FRAMES, CLIPS = (f"Fréchet, {name}" for name in NETWORKS.values())


@config
class Generation:
    seconds: Count = 4  # of a rollout with the true keys. Its last second is judged.
    every: Count = 5  # frames between those that a network of frames sees
    late: Whole = 0  # seconds of the long rollouts, if any
    late_matches: Count = 6  # how many of the clips get a long rollout
    probe: Whole = 0  # matches that a state probe is fitted on, if any
    each_key: bool = False  # give each key's ARR too

    scores: ClassVar[Mapping[str, Score]] = {
        "codec_psnr": higher("PSNR of the codec's copies", "dB"),
        "codec_ssim": higher("SSIM of the codec's copies", "up to 1"),
        "codec_frames": lower("Copies' distance from the true frames", FRAMES, RESNET),
        "codec_clips": lower("Copies' distance from the true motion", CLIPS, RESNET),
        "psnr": higher("PSNR of a rollout at 0.5 s", "dB"),
        "ball": higher("Views that have the ball at 1 s", "share"),
        "frames": lower("Distance from real frames", FRAMES, RESNET),
        "clips": lower("Distance from real motion", CLIPS, RESNET),
        "arr": higher("Keys read back from the video", "ARR"),
        "arr_common": higher("The four commonest keys read back", "ARR"),
        "arr_rare": higher("The three rarest keys read back", "ARR"),
        **{f"arr_{key}": higher(f"The key {key} read back", "ARR") for key in KEYS},
        **{
            name: lower(f"Distance from real frames {when} a long rollout", FRAMES, RESNET)
            for name, when in DRIFT.items()
        },
        "ball_error": lower("The state probe's error in the ball's position", "units"),
    }

    def __post_init__(self) -> None:
        if 0 < self.late <= self.seconds:
            raise ValueError("a late rollout must be longer than the usual one")
        if self.late_matches < 2:
            raise ValueError("late rollouts need 2 or more matches")

    @property
    def marks(self) -> dict[str, int]:
        """The second with which each score of `DRIFT` ends, evenly spaced on a log scale."""
        if not self.late:
            return {}
        times = np.geomspace(self.seconds, self.late, len(DRIFT)).round().astype(int)
        return dict(zip(DRIFT, times.tolist(), strict=True))

    @property
    def sampled(self) -> list[int]:
        """The seconds of a rollout that its sample shows, counted from 1."""
        return sorted({*range(1, self.seconds + 1), *self.marks.values()})

    def identity(self) -> Any:
        return 1, [file_hash(action_probe.WEIGHTS), file_hash(spotter.WEIGHTS)]

    def __call__(self, subject: Subject, clips: range, seed: int) -> Scores:
        model = None if isinstance(subject, str) else subject
        device = model.codec.latent_std.device if model else torch.device("cpu")
        real = truth(clips, self.seconds, self.every, device)
        copies, drawn = real.copies(model), real.video
        if model:
            drawn = draw(model, real.played, real.keys, seed)
        elif subject == "frozen":
            drawn = np.stack([c.frames[:, [CONTEXT - 1] * drawn.shape[2]] for c in real.played])

        masks = [c.masks[:, CONTEXT + FPS - 1] for c in real.played if c.masks is not None]
        found = copies.scores | {SAMPLE: drawn[SHOWN]}
        found["psnr"] = psnr(drawn[:, :, HORIZON - 1], real.video[:, :, HORIZON - 1]).mean(1)
        found["ball"] = each_clip(
            object_trials(drawn[:, :, FPS - 1], np.stack(masks))["ball_there"]
        )
        read = precisions(drawn, real.keys[:, :, CONTEXT:])
        found |= self._obedience(lambda some: read(some) / copies.precisions(some), len(clips))
        found |= {score: real.distance(score, drawn[:, :, -FPS:]) for score in NETWORKS}
        if self.late:
            some, seconds = slice(self.late_matches), self.sampled[self.seconds :]
            ends = dict.fromkeys(self.marks.values(), drawn[some, :, -FPS:])
            if model:
                keys = self._long_keys(real.keys[some], clips)
                video = draw(model, real.played[some], keys, seed, seconds)
                ends |= zip(seconds, np.split(video, len(seconds), 2), strict=True)
                found[SAMPLE] = np.concatenate([drawn[SHOWN], video[SHOWN]])
            found |= {name: real.distance("frames", ends[t]) for name, t in self.marks.items()}
        if self.probe and model:
            found["ball_error"] = ball_errors(model, real.played, self.probe)
        return found

    def _obedience(self, each_key: Callable[[np.ndarray], np.ndarray], clips: int) -> Scores:
        def over(chosen: list[int]) -> np.ndarray:
            return pseudo_values(lambda some: each_clip(each_key(some)[None, chosen])[0], clips)

        groups = {"arr": [*range(len(KEYS))], "arr_common": COMMON, "arr_rare": RARE}
        if self.each_key:
            groups |= {f"arr_{key}": [number] for number, key in enumerate(KEYS)}
        return {name: over(chosen) for name, chosen in groups.items()}

    def _long_keys(self, keys: np.ndarray, clips: range) -> np.ndarray:
        """The true keys [M, 4, T, 9], and then the bots' from the start of the same matches."""
        frames = CONTEXT + self.late * FPS
        more = np.stack([play(frames, seed)[1].swapaxes(0, 1) for seed in clips[: len(keys)]])
        return np.concatenate([keys, more], 2)[:, :, :frames]
