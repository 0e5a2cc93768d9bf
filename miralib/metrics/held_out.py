"""Unseen clips for a model of another game: they are cut from recorded matches."""

from collections.abc import Sequence
from itertools import accumulate, chain, zip_longest
from pathlib import Path

import numpy as np

from miralib.data import Clip, Dataset, open_dataset
from miralib.data.index import Entry
from miralib.data.split import unseen
from miralib.errors import MiraError
from miralib.game import ARENA
from miralib.model import Model, encode_clip
from miralib.training.clips import check_rate

OTHER_DATA = "Give it recordings that it has not learned from, with --data."


class HeldOut:
    """The matches of `data`, as clips for `model` that share no frame."""

    def __init__(self, model: Model, data: Dataset, seed: int) -> None:
        self.model, self.data, self.seed = model, data, seed
        self._places: dict[tuple[int, ...], list[tuple[Entry, int]]] = {}

    def count(self, lengths: Sequence[int]) -> int:
        """How many numbers `clips` takes with these `lengths`."""
        return len(self._starts(lengths))

    def clips(self, number: int, lengths: Sequence[int]) -> list[Clip]:
        """One of each length from one match, a second apart. The matches take turns."""
        if number >= self.count(lengths):
            raise MiraError(
                f"The unseen matches are too short: they hold {self.count(lengths)} stretches of "
                f"{self._offsets(lengths)[-1] - self.model.fps} frames, and this needs more."
            )
        (match, start), model = self._starts(lengths)[number], self.model
        streams, clips = range(model.key_streams), []
        for offset, frames in zip(self._offsets(lengths), lengths, strict=False):
            clip = self.data.clip(match, start + offset, frames, players=streams, size=model.size)
            clips.append(Clip(clip.frames[: model.players], clip.keys, None, None, clip.fps))
        return clips

    def _offsets(self, lengths: Sequence[int]) -> list[int]:
        return list(accumulate((frames + self.model.fps for frames in lengths), initial=0))

    def _starts(self, lengths: Sequence[int]) -> list[tuple[Entry, int]]:
        if (key := tuple(lengths)) not in self._places:
            frames, rng = self._offsets(key)[-1] - self.model.fps, np.random.default_rng(self.seed)
            by_match = []
            for number in rng.permutation(len(self.data)):
                match = self.data.matches[number]
                starts = [
                    start
                    for span in self.data.spans(match)
                    for start in range(span.start, span.stop - frames + 1, frames)
                ]
                by_match.append([(match, int(start)) for start in rng.permutation(starts)])
            self._places[key] = list(filter(None, chain(*zip_longest(*by_match))))
        return self._places[key]


def held_out(model: Model, data: str | Path | Dataset | None, seed: int) -> HeldOut | None:
    """The matches of `data`, or else of its own dataset, that `model` has not learned from.

    None for a model of the arena or the table, which is scored on new matches from the simulator.
    """
    if model.game:
        if data is not None:
            raise MiraError(
                f"A model of the {model.game} is scored on new matches, and takes no --data."
            )
        return None
    trained = model.trained_on
    if data is None:
        if trained is None or trained.path is None:
            raise MiraError(
                f"This model was trained on another game, and does not know where. {OTHER_DATA}"
            )
        if not Path(trained.path).is_dir():
            raise MiraError(f"Its dataset has left {trained.path}. Say where it is, with --data.")
        data = open_dataset(trained.path, trained.shards)
    data = data if isinstance(data, Dataset) else open_dataset(data)
    _check_fit(model, data)
    if trained is None and _opens_alike(model, data):
        raise MiraError(f"This model was trained on {data.path}. {OTHER_DATA}")
    if not (rest := data if trained is None else unseen(data, trained)).matches:
        raise MiraError(f"This model has learned from every match in {data.path}. {OTHER_DATA}")
    return HeldOut(model, rest, seed)


def _check_fit(model: Model, data: Dataset) -> None:
    if data.game == ARENA:
        raise MiraError(f"{data.path} is of the arena, and this model was trained on another game.")
    if not data.has_keys(model.key_names):
        raise MiraError(
            f"The data has the keys {data.key_names}, and the model has {model.key_names}. "
            f"Import it with --keys {' '.join(model.key_names)}."
        )
    check_rate(data, model.codec.cfg)
    if (views := min(match.n_players for match in data.matches)) < model.key_streams:
        raise MiraError(f"The data has {views} players, which is too few for this model.")


def _opens_alike(model: Model, data: Dataset) -> bool:
    """A model's opening was cut from the start of its dataset. That is all that 0.1.0 kept."""
    opening = model.opening
    if len(data.spans(0)[0]) < opening.frames:
        return False
    clip = data.clip(0, 0, opening.frames, players=range(model.players), size=model.size)
    z = encode_clip(model.codec, clip.frames, None, len(opening.z))[0].cpu()
    return z.shape == opening.z.shape and bool((z - opening.z).abs().mean() < 0.01)
