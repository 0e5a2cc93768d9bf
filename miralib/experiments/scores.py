"""What a score is, and what a measure must provide."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from miralib.model import Model

SAMPLE = "sample"  # a measure may give a video under this name, beside its scores
# The simulator's own video, its last frame held still, and on the table its video from places
# that are half a pixel out.
Control = Literal["real", "frozen", "nudged"]
Direction = Literal["higher", "lower"]
Subject = Model | Control


class Score(NamedTuple):
    about: str  # its name in figures and tables, which says what it is
    unit: str  # "share" is from 0 to 1
    judge: str | None = None  # the pretrained network that it is read from, as its source names it
    better: Direction | None = None  # None where neither way is


def higher(about: str, unit: str, judge: str | None = None) -> Score:
    """A score of which more is better."""
    return Score(about, unit, judge, "higher")


def lower(about: str, unit: str, judge: str | None = None) -> Score:
    return Score(about, unit, judge, "lower")


class Measure(Protocol):
    """A config, whose fields are the options that an arm's `prompt` may change."""

    @property
    def scores(self) -> Mapping[str, Score]: ...

    def identity(self) -> Any:
        """All else that decides its numbers: any instrument's hash, and a version.

        The cache sees a change of its code anyway. Raise the version to mark results as stale.
        """

    def __call__(self, subject: Any, clips: range, seed: int) -> Mapping[str, np.ndarray]:
        """Each score [len(clips)] on the unseen matches with those seeds. `seed` is of the noise.

        `subject` is a `Subject`, or what the arm's `further` training has made of one.
        NaN is a clip with nothing to measure. A score that the subject cannot have is left out.
        "sample" may be a uint8 video [T, H, W, 3], of which the result keeps each arm's first.
        """
