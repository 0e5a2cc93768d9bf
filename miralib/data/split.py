"""Hold matches out of training, and remember which ones a model has learned from."""

import hashlib
from collections.abc import Iterable
from copy import copy

from miralib.config import Count, config
from miralib.data import chunk
from miralib.data.dataset import Dataset
from miralib.data.index import Entry
from miralib.data.shard import Shard


@config
class TrainingData:
    """What a model has learned from, where there is no simulator to make new matches."""

    path: str | None  # of the dataset, on the machine that trained it
    shards: Count  # the first so many were there
    learned: tuple[str, ...]  # the `mark` of every match that any stage was given


def mark(data: Dataset, match: Entry) -> str:
    """Tells a match from every other, in whichever dataset it lies.

    An imported one is named after a folder, which other recordings may be too. So it goes by the
    video in its middle.
    """
    content = match.match_id.encode()
    if data.imported:
        middle = match.chunk_numbers[len(match.chunk_numbers) // 2]
        member = chunk.member_name(match.match_id, middle, chunk.VIDEO.format(0))
        content = Shard(data.path / match.shard).read(member)
    return hashlib.sha256(content).hexdigest()[:16]


def subset(data: Dataset, matches: Iterable[Entry]) -> Dataset:
    part = copy(data)
    part.matches = tuple(matches)
    return part


def for_training(data: Dataset, held_out: float) -> Dataset:
    """`data` without that share of its matches, the last. One or more go, and one or more stay."""
    count = min(max(1, round(held_out * len(data))), len(data) - 1) if held_out else 0
    return subset(data, data.matches[: len(data) - count])


def describe_training(whole: Dataset, used: Dataset, before: Iterable[str] = ()) -> TrainingData:
    """For a model that learned from the part `used` of `whole`, and from the marks `before`."""
    marks = {*before, *(mark(used, match) for match in used.matches)}
    shards = len({match.shard for match in whole.matches})
    path = None if whole.rendered else str(whole.path)
    return TrainingData(path=path, shards=shards, learned=tuple(sorted(marks)))


def unseen(data: Dataset, trained: TrainingData) -> Dataset:
    """The matches of `data` that were not learned from."""
    learned = set(trained.learned)
    return subset(data, (match for match in data.matches if mark(data, match) not in learned))
