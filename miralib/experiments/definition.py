"""An experiment is data: arms, a measure and claims."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from torch import nn

from miralib.config import parse
from miralib.data.checks import whole
from miralib.data.generate import MAX_MATCHES
from miralib.errors import MiraError
from miralib.experiments.scores import Control, Measure, Score
from miralib.experiments.videos import VideoScore, VideoScores
from miralib.game import ARENA, TABLE, get_game
from miralib.layers.stack import Block
from miralib.metrics.clips import TEST_SEED
from miralib.training import Recipe
from miralib.training.loop import Monitor
from miralib.world.flow import Sampler
from miralib.world.objective import LossTerm

Budget = Literal["steps", "flops", "varied"]
SCALES = ("smoke", "cpu", "gpu", "paper")
CONTROLS: dict[str, tuple[Control, ...]] = {  # the rows that every experiment in a game has
    ARENA: ("real", "frozen"),
    TABLE: ("real", "nudged", "frozen"),
}


class Further(Protocol):
    """A config for training that no recipe describes. Each `fit` in it is seeded and scaled."""

    @property
    def steps(self) -> int: ...

    def identity(self) -> Any:
        """All else that decides its weights, as `Measure.identity`."""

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
    world:    False trains the recipe's codec alone, and the measure is given that codec.
    sampling: changes to the model's `Sampling`.
    prompt:   changes to the options of the experiment's measure.
    guide:    keep the model's guide. Without it, it is the paper's plain transformer.
    control:  no model at all.
    further:  training that follows, from the recipe's model or from the given one.
    block:    a class of your own in place of the world model's `Block`. It needs a recipe.
    loss:     a term of your own that is added to the world model's loss. It needs a recipe.
    sampler:  a function of your own in place of `flow.integrate`.
    """

    recipe: Mapping[str, Any] | None = None
    codec: Literal["shared", "own", "given"] = "shared"
    world: bool = True
    sampling: Mapping[str, Any] = field(default_factory=dict)
    prompt: Mapping[str, Any] = field(default_factory=dict)
    guide: bool = False
    control: Control | None = None
    further: tuple[Further, ...] = ()
    block: type[Block] | None = None
    loss: LossTerm | None = None
    sampler: Sampler | None = None

    @property
    def trained(self) -> bool:
        return self.recipe is not None or bool(self.further)

    def __post_init__(self) -> None:
        if self.codec not in ("shared", "own", "given"):
            raise MiraError(f"An arm's codec is shared, own or given, not {self.codec!r}.")
        if self.recipe is None and self.codec != "shared":
            raise MiraError("Only an arm with a recipe has a choice of codec.")
        drawing = self.sampling or self.further or self.block or self.loss or self.sampler
        if not self.world and (self.recipe is None or self.codec == "given" or drawing):
            raise MiraError("An arm without a world model has a recipe for a codec, and no more.")
        if self.control not in (None, *get_args(Control)):
            raise MiraError(f"A control is real, frozen or nudged, not {self.control!r}.")
        if self.control and (self.trained or self.sampling or self.sampler or self.guide):
            raise MiraError("A control has no model, and so no recipe, sampling or guide.")
        if self.recipe is None and (self.block or self.loss):
            raise MiraError("A block or a loss must be trained. Give the arm `recipe={}` too.")
        if self.block and not (isinstance(self.block, type) and issubclass(self.block, nn.Module)):
            raise MiraError(f"A block is a class such as `Block`, not {self.block!r}.")
        for kind, code in {"loss": self.loss, "sampler": self.sampler}.items():
            if code is not None and not callable(code):
                raise MiraError(f"A {kind} is a function, not {code!r}.")


@dataclass(frozen=True)
class Claim:
    """What the paper `says`, as a weighted sum of scores that lies between two bounds.

    `{("latent", "arr"): 1, ("pixels", "arr"): -1}` with the default bounds is a direction: the
    first is higher. Other bounds make it a margin.

    budget: what trained arms that are compared must have equal, unless the claim is about that.
    aside:  it is shown and judged, but has no say in the experiment's verdict.
    """

    says: str  # in words
    terms: Mapping[tuple[str, str], float]  # the weight of each (arm, score)
    above: float = 0.0
    below: float = math.inf
    budget: Budget = "steps"
    aside: bool = False

    def __post_init__(self) -> None:
        bounded = math.isfinite(self.above) or math.isfinite(self.below)
        if not (self.terms and bounded and self.above < self.below):
            raise MiraError(f"The claim {self.says!r} needs terms, and bounds with above < below.")
        if self.budget not in get_args(Budget):
            raise MiraError(f"A claim's budget is steps, flops or varied, not {self.budget!r}.")


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """At one scale, in one game. Every arm is scored on the same `clips` unseen matches."""

    name: str  # in lower case with hyphens, which names its results' folder
    paper: str  # where the paper has it, or "" for an idea of one's own
    scale: str  # one of `SCALES`
    baseline: Recipe  # which the arms' recipes change
    arms: Mapping[str, Arm]  # by name
    measure: Measure  # which scores every arm
    clips: int  # the number of unseen matches
    claims: tuple[Claim, ...]  # which decide its verdict
    scores: tuple[VideoScore, ...] = ()  # plain functions of your own, beside the measure's scores
    notes: tuple[str, ...] = ()  # what a reader of the result must know
    budget: float = 1.0  # every stage of every arm gets this many times its updates
    game: str = ARENA  # of its baseline, its given model and its matches
    seeds: int = 3  # of each arm that is trained. Smoke scale has one.
    first_clip: int = TEST_SEED  # the seed of the first unseen match

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", self.name):
            raise MiraError(f"Name an experiment in lower case with hyphens, not {self.name!r}.")
        check_scale(self.scale)
        if not isinstance(self.clips, int) or not 2 <= self.clips <= 1000:
            raise MiraError(f"An experiment takes 2 to 1000 clips, not {self.clips!r}.")
        whole("seeds", self.seeds, 3, 100)
        # A generated dataset's matches have the seeds from `MAX_MATCHES` on.
        whole("first_clip", self.first_clip, 0, MAX_MATCHES - self.clips)
        controls = CONTROLS[get_game(self.game).name]
        if taken := self.arms.keys() & controls:
            raise MiraError(
                f"Every experiment has its own arm {min(taken)!r}. Choose another name."
            )
        if lacking := {arm.control for arm in self.arms.values() if arm.control} - {*controls}:
            raise MiraError(f"The {self.game} has no control {min(lacking)!r}.")
        if not (isinstance(self.budget, int | float) and 0 < self.budget < math.inf):
            raise MiraError(f"A budget is a positive number, not {self.budget!r}.")
        if self.own_measure and (twice := self.own_measure.scores.keys() & self.measure.scores):
            raise MiraError(f"The measure has a score {min(twice)!r} already. Choose another name.")
        for arm, score in (term for claim in self.claims for term in claim.terms):
            if arm not in self.rows or score not in self.columns:
                raise MiraError(
                    f"A claim of {self.name} names {(arm, score)}. The arms are {list(self.rows)}, "
                    f"and the scores {list(self.columns)}."
                )

    @property
    def rows(self) -> dict[str, Arm]:
        """The arms, and the game's controls."""
        return {**self.arms, **{name: Arm(control=name) for name in CONTROLS[self.game]}}

    @property
    def matches(self) -> range:
        """The seeds of the unseen matches."""
        return range(self.first_clip, self.first_clip + self.clips)

    @property
    def own_measure(self) -> VideoScores | None:
        seconds = 0.2 if self.scale == "smoke" else VideoScores.seconds
        options = {"functions": self.scores, "seconds": seconds, "game": self.game}
        return parse(VideoScores, options, f"the scores of {self.name}") if self.scores else None

    @property
    def columns(self) -> dict[str, Score]:
        """The measure's scores, and the reader's own."""
        return {**self.measure.scores, **(self.own_measure.scores if self.own_measure else {})}

    def only(self, arms: Collection[str]) -> "Experiment":
        """With those arms alone, and the claims that need no other."""
        if not arms or isinstance(arms, str) or not {*arms} <= self.arms.keys():
            raise MiraError(f"Choose a list of one or more of {list(self.arms)}, not {arms!r}.")
        chosen = {name: arm for name, arm in self.arms.items() if name in arms}
        kept = {*chosen, *CONTROLS[self.game]}
        claims = (claim for claim in self.claims if all(arm in kept for arm, _ in claim.terms))
        return replace(self, arms=chosen, claims=tuple(claims))


def check_scale(scale: str) -> None:
    if scale not in SCALES:
        raise MiraError(f"Unknown scale {scale!r}. Choose one of: {', '.join(SCALES)}.")
