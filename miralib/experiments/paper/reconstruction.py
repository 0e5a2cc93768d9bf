"""The measure of a codec alone: how well it copies the arena's pictures."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from miralib.arena import VIEW_SIZE
from miralib.codec import Codec
from miralib.config import Count, config
from miralib.experiments.paper.common import each_clip
from miralib.experiments.scores import SAMPLE, Control, Score, higher
from miralib.experiments.videos import SHOWN, arena_clips
from miralib.metrics.clips import reconstruct
from miralib.metrics.pixels import ball_kept, psnr, ssim


@config
class Reconstruction:
    """Of all four views of a clip. The frozen frame is the clip's first."""

    frames: Count = 20  # of a clip
    every: Count = 5  # frames between those that are scored

    scores: ClassVar[Mapping[str, Score]] = {
        "codec_psnr": higher("PSNR of the codec's copies", "dB"),
        "codec_ssim": higher("SSIM of the codec's copies", "up to 1"),
        "codec_ball": higher("Copies that keep the ball", "share"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Codec | Control, clips: range, seed: int) -> dict[str, np.ndarray]:
        played = arena_clips(clips, self.frames, VIEW_SIZE)
        real = np.stack([clip.frames for clip in played])  # [M, 4, T, H, W, 3]
        masks = np.stack([clip.masks for clip in played if clip.masks is not None])
        if isinstance(subject, Codec):
            copies = np.stack([reconstruct(subject, views) for views in real])
        else:
            copies = real if subject == "real" else real[:, :, [0] * self.frames]
        scored = np.s_[:, :, self.every - 1 :: self.every]
        pairs = list(zip(copies[scored], real[scored], strict=True))
        found = {
            "codec_ssim": np.array([ssim(*pair).mean() for pair in pairs]),
            "codec_ball": each_clip(ball_kept(copies[scored], real[scored], masks[scored])),
        }
        if subject != "real":  # whose PSNR is infinite
            found["codec_psnr"] = np.array([psnr(*pair).mean() for pair in pairs])
        return found | {SAMPLE: copies[SHOWN]}
