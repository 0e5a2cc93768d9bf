"""A result is a small JSON file. The book's are in `notebooks/results`, and a reader's apart.

A .json.gz of the same name has each seed's and clip's scores, and the loss curves. An .mp4 has the
arms' samples, from top to bottom, if the measure gives any.
"""

import gzip
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, field
from pathlib import Path
from typing import Any

import numpy as np

from miralib.arena import FPS
from miralib.config import config, parse
from miralib.data.video import encode_h264, read_video
from miralib.errors import MiraError
from miralib.experiments.definition import check_scale
from miralib.experiments.evidence import UNSURE, Estimate, overall
from miralib.experiments.scores import Direction
from miralib.files import atomic, bundled, home
from miralib.formats import RESULT
from miralib.game import ARENA, get_game
from miralib.store import read_json, write_json

Curve = tuple[tuple[int, ...], tuple[float, ...]]  # updates made, and the mean loss up to each
DETAILS = "values", "losses"  # the fields of a `Row` that are stored compressed


@config
class Finding:
    """A claim, and the estimate of its sum. A bound of None is no bound."""

    says: str  # in words
    terms: tuple[tuple[str, str, float], ...]  # arm, score and weight
    above: float | None  # the claim holds if the sum is above this
    below: float | None  # and below this
    aside: bool  # it has no say in the experiment's verdict
    found: Estimate | None  # None where too few clips had anything to measure
    by_seed: tuple[float, ...]  # the sum's mean over clips, for each seed


@config
class Row:
    """One arm."""

    hashes: tuple[str, ...]  # of its jobs
    seeds: tuple[int, ...]  # one, or several if it is trained
    config: dict[str, Any]  # what the arm changes
    budget: dict[str, int] | None  # of one seed's training
    seconds: float  # of training and scoring all its seeds, whoever else shares in that
    scores: dict[str, Estimate | None]  # by name, and None with too few clips
    # Each score's [seeds][clips], with None for nothing to measure. Version 1 kept none.
    values: dict[str, tuple[tuple[float | None, ...], ...]] = field(default_factory=dict)
    losses: tuple[dict[str, Curve], ...] = ()  # of each seed, by stage. Version 1 kept none.


@config
class Result:
    """One run of an experiment."""

    name: str  # the experiment's
    paper: str  # where the paper has it, or ""
    game: str  # in which it ran
    scale: str  # at which it ran
    seed: int  # the first
    hash: str  # of its jobs and claims, which names a reader's file
    commit: str | None  # None outside a git checkout
    machine: dict[str, str | int]  # that did most of the work. The notes name any other.
    seconds: float  # of all training and scoring, each part counted once
    config: dict[str, Any]  # without the options that are at their defaults
    scores: dict[str, tuple[str, str]]  # what each one is, and its unit
    arms: dict[str, Row]  # by name, with the controls
    findings: tuple[Finding, ...]  # one for each claim
    notes: tuple[str, ...]  # what a reader of it must know
    settings: str | None = None  # their hash, which 0.1.0 did not store
    rehearsal: dict[str, tuple[float, ...]] = field(default_factory=dict)  # each scene's numbers
    better: dict[str, Direction] = field(default_factory=dict)  # of the scores that have a way

    def judge(self, finding: Finding) -> str:
        """Smoke scale proves the path, and can tell nothing."""
        if finding.found is None or self.scale == "smoke":
            return UNSURE
        above = -math.inf if finding.above is None else finding.above
        return finding.found.judge(above, math.inf if finding.below is None else finding.below)

    @property
    def contenders(self) -> list[str]:
        """The arms that are not controls."""
        return [name for name, row in self.arms.items() if "control" not in row.config]

    def means(self, score: str) -> dict[str, float]:
        """Of each contender that has that score."""
        return {arm: x.mean for arm in self.contenders if (x := self.arms[arm].scores.get(score))}

    def label(self, score: str, bare: bool = False) -> str:
        """Such as "Players placed, at 1 s (share, higher is better)". `bare` is the brackets'."""
        about, unit = self.scores[score]
        way = f"{self.better[score]} is better" if score in self.better else ""
        reading = ", ".join(filter(None, [unit, way]))
        return reading if bare else f"{about} ({reading})" if reading else about

    @property
    def verdict(self) -> str:
        return overall(self.judge(finding) for finding in self.findings if not finding.aside)

    def save(self, path: Path) -> None:
        """The verdict is there for other programs. It is computed again when the file is read."""
        stored = asdict(self)
        details = {arm: {x: row.pop(x) for x in DETAILS} for arm, row in stored["arms"].items()}
        with atomic(_details_path(path)) as partial:
            text = json.dumps(details, separators=(",", ":"))
            partial.write_bytes(gzip.compress(text.encode(), mtime=0))
        write_json(path, {"verdict": self.verdict, **stored}, RESULT)


def read(path: Path) -> Result:
    stored = read_json(path, format=RESULT)
    if (beside := _details_path(path)).exists():
        try:
            details = json.loads(gzip.decompress(beside.read_bytes()))
            stored["arms"] = {arm: row | details[arm] for arm, row in stored["arms"].items()}
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
            raise MiraError(f"{beside} is damaged, or is not that of {path}: {error!r}") from error
    return parse(Result, {k: v for k, v in stored.items() if k != "verdict"}, path)


def _details_path(path: Path) -> Path:
    return path.with_suffix(".json.gz")


def save_samples(path: Path, videos: Sequence[np.ndarray]) -> None:
    """Beside the result at `path`: each arm's [T, H, W, 3]. A smaller one is padded with black."""
    largest = np.max([video.shape for video in videos], 0)
    padded = [np.pad(video, [(0, more) for more in largest - video.shape]) for video in videos]
    with atomic(path.with_suffix(".mp4")) as partial:
        encode_h264(partial, np.concatenate(padded, 1), FPS, "yuv444p", {"crf": "22"})


def read_samples(path: Path) -> dict[str, np.ndarray]:
    """Each arm's video [T, H, W, 3], of the result at `path`."""
    arms = read(path).arms
    return dict(
        zip(arms, np.split(read_video(path.with_suffix(".mp4")), len(arms), 1), strict=True)
    )


def _shelf(root: Path, scale: str, game: str) -> Path:
    """The arena's results lie in `results/SCALE`, and another game's in `results/GAME/SCALE`."""
    check_scale(scale)
    return root / "results" / ("" if game == ARENA else get_game(game).name) / scale


def recorded_path(name: str, scale: str, game: str = ARENA) -> Path:
    return _shelf(bundled("notebooks"), scale, game) / f"{name}.json"


def own_folder(name: str, scale: str, game: str = ARENA) -> Path:
    return _shelf(home() / "experiments", scale, game) / name


def own_path(result: Result) -> Path:
    """A run with other arms, another seed or on another kind of device has a file of its own."""
    device = "".join(filter(str.isalnum, str(result.machine["device"])))
    run = f"seed{result.seed}-{device}-{result.machine['precision']}-{result.hash}"
    return own_folder(result.name, result.scale, result.game) / f"{run}.json"


def recorded(name: str, scale: str = "cpu", game: str = ARENA) -> Result | None:
    """The book's own result, if it has one at that scale and in that game."""
    path = recorded_path(name, scale, game)
    return read(path) if path.exists() else None


def own_names(scale: str, game: str) -> list[str]:
    """The experiments that the reader has run, their own among them."""
    paths = _shelf(home() / "experiments", scale, game).glob("*/seed*.json")
    return sorted({path.parent.name for path in paths})


def recorded_names(scale: str, game: str) -> list[str]:
    return sorted(path.stem for path in _shelf(bundled("notebooks"), scale, game).glob("*.json"))


def latest(name: str, scale: str = "cpu", game: str = ARENA) -> Result | None:
    """That of the reader's last run."""
    paths = list(own_folder(name, scale, game).glob("seed*.json"))
    return read(max(paths, key=lambda path: path.stat().st_mtime_ns)) if paths else None
