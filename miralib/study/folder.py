"""A study is a folder: `study.json`, the videos, and the votes that have been cast."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from io import BytesIO
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from miralib.config import Positive, config, parse
from miralib.data.checks import positive
from miralib.data.video import encode_h264, read_video
from miralib.errors import MiraError
from miralib.files import atomic
from miralib.keys import KEYS
from miralib.store import read_json, write_json
from miralib.study import protocols
from miralib.study.votes import Vote, rater_name, read

PLAN, VOTES = "study.json", "votes.jsonl"


class Scene(NamedTuple):
    """Videos of one shape, uint8 [T, H, W, 3], and the bool `keys` [T, 9] shown below them."""

    reference: np.ndarray
    arms: Mapping[str, np.ndarray]
    keys: np.ndarray


@config
class StoredScene:
    reference: str  # a video is named by a hash of its content, which says nothing of its arm
    arms: dict[str, str]  # each arm's video
    keys: tuple[str, ...]  # for each frame, the names of those that are down


@config
class StudyPlan:
    protocol: str  # a name in `PROTOCOLS`
    fps: Positive  # of its videos
    scenes: tuple[StoredScene, ...]  # votes refer to them by position


class Comparison(NamedTuple):
    scene: int
    left: str
    right: str


class Study:
    """The study that `create` has made in `folder`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not (path := self.folder / PLAN).is_file():
            raise MiraError(f"There is no study at {self.folder}: it has no {PLAN}.")
        self.plan = parse(StudyPlan, read_json(path), path)
        self.protocol = protocols.find(self.plan.protocol)
        self.id = _hash(json.dumps(asdict(self.plan), sort_keys=True).encode())

    def __repr__(self) -> str:
        return f"Study({self.plan.protocol}, {len(self.plan.scenes)} scenes)"

    def order(self, rater: str) -> list[Comparison]:
        """Each pair of arms in each scene, shuffled, with its sides drawn by a coin.

        A hash is the coin, so a rater who comes back, on any machine, meets the same order.
        """
        drawn = []
        for number, scene in enumerate(self.plan.scenes):
            for a, b in combinations(sorted(scene.arms), 2):
                lot = _hash(json.dumps([self.id, rater_name(rater), number, a, b]).encode())
                drawn.append((lot, Comparison(number, *((a, b) if int(lot, 16) % 2 else (b, a)))))
        return [comparison for _, comparison in sorted(drawn)]

    def frames(self, comparison: Comparison) -> list[np.ndarray]:
        """The reference, the left video and the right one, each uint8 [T, H, W, 3]."""
        scene = self.plan.scenes[comparison.scene]
        names = scene.reference, scene.arms[comparison.left], scene.arms[comparison.right]
        return [read_video(self.folder / "videos" / f"{name}.mp4") for name in names]

    def votes(self, *files: str | Path, quiet: bool = False) -> list[Vote]:
        """The votes in the folder's `.jsonl` files and in any other `files`, oldest first.

        Copies of a vote count once. A warning names whatever else is not counted, unless `quiet`.
        No file is changed.
        """
        found, notes = [], []
        own = sorted(path for path in self.folder.glob("*.jsonl") if path.name[0] != ".")
        for path in [*own, *(Path(file).expanduser() for file in files)]:
            votes, damaged = read(path)
            ours = [replace(v, rater=rater_name(v.rater)) for v in votes if self._holds(v)]
            if damaged:
                notes.append(f"{path} has no whole vote on line {', '.join(map(str, damaged))}.")
            if others := len(votes) - len(ours):
                notes.append(f"{others} votes in {path} are simulated, or not of this study.")
            found += ours
        latest: dict[object, Vote] = {}
        repeating = set()
        for vote in sorted(found, key=lambda vote: vote.moment):
            earlier = latest.get(key := (vote.rater, vote.comparison), vote)
            if earlier.moment != vote.moment or replace(earlier, time=vote.time) != vote:
                repeating.add(vote.rater)
            latest[key] = vote
        if repeating:
            notes.append(
                f"{sorted(repeating)} judged a comparison twice, and the later vote counts. "
                "If two people share a name, change it in the votes of one."
            )
        for note in [] if quiet else notes:
            warnings.warn(note, stacklevel=2)
        return list(latest.values())

    def _holds(self, vote: Vote) -> bool:
        if vote.simulated or vote.study != self.id or vote.scene >= len(self.plan.scenes):
            return False
        pair = {vote.left, vote.right} & set(self.plan.scenes[vote.scene].arms)
        return len(pair) == 2 and vote.choices.keys() == self.protocol.criteria.keys()


def create(folder: str | Path, protocol: str, scenes: Iterable[Scene], fps: float = 20) -> Study:
    """Store `scenes`, such as `film` gives, in a folder that holds no study yet."""
    folder, fps = Path(folder).expanduser(), positive("fps", fps)
    protocols.find(protocol)
    if (folder / PLAN).exists():
        raise MiraError(f"{folder} holds a study. Open it with Study, or choose another folder.")

    def store(frames: np.ndarray) -> str:
        video = BytesIO()
        encode_h264(video, frames, fps, "yuv444p", {"crf": "10"})
        name = _hash(video.getvalue())
        with atomic(folder / "videos" / f"{name}.mp4") as partial:
            partial.write_bytes(video.getvalue())
        return name

    stored = []
    try:
        for number, scene in enumerate(scenes):
            _check(number, scene)
            keys = tuple(" ".join(KEYS[k] for k in np.flatnonzero(row)) for row in scene.keys)
            arms = {name: store(frames) for name, frames in scene.arms.items()}
            stored.append(StoredScene(reference=store(scene.reference), arms=arms, keys=keys))
        if not stored:
            raise MiraError("A study needs at least one scene.")
        write_json(
            folder / PLAN, asdict(StudyPlan(protocol=protocol, fps=fps, scenes=tuple(stored)))
        )
    except OSError as error:
        raise MiraError(f"Cannot write the study to {folder}: {error}") from error
    return Study(folder)


def _check(number: int, scene: Scene) -> None:
    if len(scene.arms) < 2 or not all(isinstance(name, str) for name in scene.arms):
        raise MiraError(f"Scene {number} needs two or more arms, each named by a string.")
    shape = np.shape(scene.reference)
    for video in map(np.asarray, (scene.reference, *scene.arms.values())):
        # A video of another size or length would give its arm away.
        if video.shape != shape or video.dtype != np.uint8 or shape[3:] != (3,) or 0 in shape:
            raise MiraError(
                f"The videos of scene {number} must be uint8 [T, H, W, 3] and all of one shape. "
                f"One is {video.dtype} {list(video.shape)}, and the reference is {list(shape)}."
            )
    if np.shape(scene.keys) != (shape[0], len(KEYS)):
        raise MiraError(f"The keys of scene {number} must have the shape [{shape[0]}, 9].")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
