"""The table's measure: where a model draws the bodies, against where the simulator has them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from miralib.config import Count, Whole, config
from miralib.data.video import tile
from miralib.experiments.paper.common import ball_errors
from miralib.experiments.scores import SAMPLE, Score, Subject, higher, lower
from miralib.experiments.videos import table_moments, table_predictor
from miralib.game import TABLE
from miralib.metrics.clips import CONTEXT, reconstruct, unseen_clip
from miralib.metrics.pixels import psnr
from miralib.model import Model
from miralib.table import FPS, find_bodies
from miralib.table.instruments import errors
from miralib.table.moments import AHEAD, Moment, Predictor, video_of
from miralib.table.scores import BATCH, FIGURES, HORIZONS, Trials, by_match, prediction
from miralib.table.watching import EVERY, Watched, watch_frames

PREDICTED = (  # of `FIGURES`
    "players_placed_1s",
    "players_placed_4s",
    "players_error_1s",
    "moved_puck_placed_1s",
    "puck_error_1s",
    "hit_error",
    "wrong_keys_cost",
    "five_there_4s",
    "views_agree_4s",
    "views_agree_moving_1s",
    "views_agree_moving_2s",
    "views_agree_moving_4s",
)
COPIED = 4  # frames of each moment that the codec copies
STRETCH = 2  # seconds of a long rollout that each of its scores covers


def described(names: Iterable[str]) -> dict[str, Score]:
    """Those of the table's `FIGURES`, as scores."""
    figures = {name: FIGURES[name] for name in names}
    return {
        name: (higher if x.higher_is_better else lower)(x.words, x.unit)
        for name, x in figures.items()
    }


@config
class AgainstSimulator:
    """Rollouts of 4 s with the true keys. A model of one view draws each of the four on its own."""

    late: Whole = 0  # seconds of the long rollouts, if any
    late_matches: Count = 32  # how many of the clips get a long rollout
    tiled: bool = False  # its sample has all four views, and not the first alone
    probe: Whole = 0  # matches that a state probe is fitted on, if any

    @property
    def marks(self) -> dict[str, int]:
        """The second with which each score of a long rollout ends, evenly on a log scale."""
        if not self.late:
            return {}
        times = np.geomspace(min(HORIZONS[-1], self.late), self.late, 5).round().astype(int)
        earlier = {f"playing_{t}s": t for t in times.tolist() if t < self.late}
        return earlier | {"playing_late": self.late}

    @property
    def scores(self) -> Mapping[str, Score]:
        playing = "All five bodies there and the puck moving, after"
        probed = lower("The state probe's error in the puck's place", "pixels")
        return described(PREDICTED) | {
            "bodies_placed": higher("Players and puck placed, mean of 0.5, 1, 2 and 4 s", "share"),
            "bodies_kept": higher(f"{playing} 0.5, 1, 2 and 4 s, as a mean", "share"),
            "bodies_there_4s": higher("Bodies that are there exactly once, at 4 s", "share"),
            "codec_psnr": higher("PSNR of the codec's copies", "dB"),
            "codec_error": lower("Bodies' error in the codec's copies", "pixels"),
            **{
                name: higher(f"{playing} {seconds} s", "share")
                for name, seconds in self.marks.items()
            },
            **({"puck_probe_error": probed} if self.probe else {}),
        }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> dict[str, np.ndarray]:
        predict, moments = table_predictor(subject, seed), table_moments(clips)
        figures = prediction(predict, moments)
        trials = {name: figures[name] for name in PREDICTED} | {
            "bodies_placed": np.stack([_bodies(figures, f"placed_{t:g}s") for t in HORIZONS], 1),
            "bodies_kept": np.stack([figures[f"five_there_moving_{t:g}s"] for t in HORIZONS], 1),
            "bodies_there_4s": 1.0 * np.isfinite(_bodies(figures, "error_4s")),
        }
        if not isinstance(subject, str):
            trials |= _copies(subject, moments)
            if self.probe:
                played = [unseen_clip(n, CONTEXT, subject.size, game=TABLE) for n in clips]
                trials["puck_probe_error"] = ball_errors(subject, played, self.probe)
        if self.late:
            trials |= self._lasting(predict, clips[: self.late_matches])
        found = {name: by_match(each) for name, each in trials.items()}
        (views,) = video_of(predict, moments[:1], range(AHEAD))
        return found | {SAMPLE: tile(views) if self.tiled else views[0]}

    def _lasting(self, predict: Predictor, clips: range) -> Trials:
        """On the keys that the bots press in the true match."""
        stretches = {
            name: range(max(0, end - STRETCH) * FPS, end * FPS, EVERY)
            for name, end in self.marks.items()
        }
        frames, trials = sorted(set().union(*stretches.values())), {}
        seen = watch_frames(predict, table_moments(clips, self.late * FPS), frames)
        for name, stretch in stretches.items():
            looks = np.searchsorted(frames, stretch)
            state = Watched(seen.found[:, :, looks], seen.lit[:, :, looks]).state()
            moving = state["puck_moving"]  # it lacks the first looks
            trials[name] = moving * state["five_there"][..., -moving.shape[-1] :]
        return trials


def _bodies(figures: Trials, name: str) -> np.ndarray:
    """[M, 4, 5]: that figure of the puck, and of the players."""
    return np.concatenate([figures[f"puck_{name}"][..., None], figures[f"players_{name}"]], -1)


def _copies(model: Model, moments: Sequence[Moment]) -> Trials:
    ratios, distances = [], []
    for some in (moments[at : at + BATCH] for at in range(0, len(moments), BATCH)):
        copies = reconstruct(model, np.concatenate([x.video[:, -COPIED:] for x in some]))
        for moment, copy in zip(some, np.split(copies[:, -1], len(some)), strict=True):
            ratios.append(psnr(copy, moment.video[:, -1]))
            distances.append(errors(find_bodies(copy), moment.match.places()))
    return {"codec_psnr": np.array(ratios), "codec_error": np.array(distances)}
