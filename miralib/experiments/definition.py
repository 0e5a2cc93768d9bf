"""An experiment is data: arms, a measure and claims."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from miralib.errors import MiraError
from miralib.model import Model
from miralib.training import Recipe
from miralib.training.loop import Monitor

SCALES = ("smoke", "cpu", "gpu", "paper")
SEEDS = 3  # of each arm that is trained. Smoke scale has one.
SAMPLE = "sample"  # a measure may give a video under this name, beside its scores
Control = Literal["real", "frozen"]  # the simulator's own video, and its last frame held still
Subject = Model | Control


class Further(Protocol):
    """A config for training that no recipe describes. Each `fit` in it is seeded and scaled."""

    @property
    def steps(self) -> int: ...

    def identity(self) -> Any:
        """All else that decides its weights: a version of its code, and any instrument's hash."""

    def __call__(self, before: Any, out: Path, monitor: Monitor) -> Any:
        """What it makes of the model `before`. It trains whatever the folder `out` still lacks.

        It hands `monitor` to each `fit`.
        """


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One row of an experiment. With no `recipe` it is the given model, such as the shipped one.

    recipe:   changes to the baseline, which is then trained. {} is the baseline itself. `stages`
              may be changes by name, with None to drop a stage and "*" for all of them.
    codec:    of a trained arm: one for all its seeds, one for each, or the given model's.
    sampling: changes to the model's `Sampling`.
    prompt:   changes to the options of the experiment's measure.
    guide:    keep the model's guide. Without it, it is the paper's plain transformer.
    control:  no model at all.
    further:  training that follows, from the recipe's model or from the given one.
    """

    recipe: Mapping[str, Any] | None = None
    codec: Literal["shared", "own", "given"] = "shared"
    sampling: Mapping[str, Any] = field(default_factory=dict)
    prompt: Mapping[str, Any] = field(default_factory=dict)
    guide: bool = False
    control: Control | None = None
    further: tuple[Further, ...] = ()

    @property
    def trained(self) -> bool:
        return self.recipe is not None or bool(self.further)

    def __post_init__(self) -> None:
        if self.codec not in ("shared", "own", "given"):
            raise MiraError(f"An arm's codec is shared, own or given, not {self.codec!r}.")
        if self.recipe is None and self.codec != "shared":
            raise MiraError("Only an arm with a recipe has a choice of codec.")
        if self.control not in (None, "real", "frozen"):
            raise MiraError(f"A control is real or frozen, not {self.control!r}.")
        if self.control and (self.trained or self.sampling or self.guide):
            raise MiraError("A control has no model, and so no recipe, sampling or guide.")


CONTROLS = {"real": Arm(control="real"), "frozen": Arm(control="frozen")}


class Score(NamedTuple):
    about: str
    unit: str  # "share" is from 0 to 1
    judge: str | None = None  # the pretrained network that it is read from, as its source names it


class Measure(Protocol):
    """A config, whose fields are the options that an arm's `prompt` may change."""

    scores: ClassVar[Mapping[str, Score]]

    def identity(self) -> Any:
        """All else that decides its numbers: a version of its code, and any instrument's hash."""

    def __call__(self, subject: Any, clips: range, seed: int) -> Mapping[str, np.ndarray]:
        """Each score [len(clips)] on the unseen matches with those seeds. `seed` is of the noise.

        `subject` is a `Subject`, or what the arm's `further` training has made of one.
        NaN is a clip with nothing to measure. A score that the subject cannot have is left out.
        "sample" may be a uint8 video [T, H, W, 3], of which the result keeps each arm's first.
        """


@dataclass(frozen=True)
class Claim:
    """What the paper `says`, as a weighted sum of scores that lies between two bounds.

    `{("latent", "arr"): 1, ("pixels", "arr"): -1}` with the default bounds is a direction: the
    first is higher. Other bounds make it a margin.

    budget: what trained arms that are compared must have equal, unless the claim is about that.
    aside:  it is shown and judged, but has no say in the experiment's verdict.
    """

    says: str
    terms: Mapping[tuple[str, str], float]  # the weight of each (arm, score)
    above: float = 0.0
    below: float = math.inf
    budget: Literal["steps", "flops", "varied"] = "steps"
    aside: bool = False

    def __post_init__(self) -> None:
        bounded = math.isfinite(self.above) or math.isfinite(self.below)
        if not (self.terms and bounded and self.above < self.below):
            raise MiraError(f"The claim {self.says!r} needs terms, and bounds with above < below.")
        if self.budget not in ("steps", "flops", "varied"):
            raise MiraError(f"A claim's budget is steps, flops or varied, not {self.budget!r}.")


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """At one scale. Every arm is scored on the same `clips` unseen matches."""

    name: str
    paper: str  # where the paper has it
    scale: str
    baseline: Recipe
    arms: Mapping[str, Arm]
    measure: Measure
    clips: int
    claims: tuple[Claim, ...]
    notes: tuple[str, ...] = ()  # what a reader of the result must know
    budget: float = 1.0  # every stage of every arm gets this many times its updates

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", self.name):
            raise MiraError(f"Name an experiment in lower case with hyphens, not {self.name!r}.")
        check_scale(self.scale)
        if not isinstance(self.clips, int) or not 2 <= self.clips <= 1000:
            raise MiraError(f"An experiment takes 2 to 1000 clips, not {self.clips!r}.")
        if taken := CONTROLS.keys() & self.arms.keys():
            raise MiraError(
                f"Every experiment has its own arm {min(taken)!r}. Choose another name."
            )
        if not (isinstance(self.budget, int | float) and 0 < self.budget < math.inf):
            raise MiraError(f"A budget is a positive number, not {self.budget!r}.")
        for arm, score in (term for claim in self.claims for term in claim.terms):
            if arm not in self.rows or score not in self.measure.scores:
                raise MiraError(
                    f"A claim of {self.name} names {(arm, score)}. The arms are {list(self.rows)}, "
                    f"and the scores {list(self.measure.scores)}."
                )

    @property
    def rows(self) -> dict[str, Arm]:
        """The arms, and the two controls that every table has."""
        return {**self.arms, **CONTROLS}

    def only(self, arms: Collection[str]) -> "Experiment":
        """With those arms alone, and the claims that need no other."""
        if not arms or isinstance(arms, str) or not {*arms} <= self.arms.keys():
            raise MiraError(f"Choose a list of one or more of {list(self.arms)}, not {arms!r}.")
        kept = {name: arm for name, arm in self.arms.items() if name in arms}
        claims = (c for c in self.claims if all(a in kept or a in CONTROLS for a, _ in c.terms))
        return replace(self, arms=kept, claims=tuple(claims))


def check_scale(scale: str) -> None:
    if scale not in SCALES:
        raise MiraError(f"Unknown scale {scale!r}. Choose one of: {', '.join(SCALES)}.")
