"""What the ablations share: their baseline, their measure, and the forms that their claims take."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from miralib.config import changed
from miralib.experiments.definition import Arm, Budget, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.paper.generation import Generation
from miralib.experiments.paper.reconstruction import Reconstruction
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.plan import CODEC_FIELDS, scaled
from miralib.game import ARENA, TABLE
from miralib.layers import StackConfig
from miralib.recipes.recipe import changed_recipe
from miralib.training import Recipe, load_recipe

T = TypeVar("T")
Changes = dict[str, Any]  # to a recipe
BASELINE = Arm(recipe={})
CLIPS = {"smoke": 2, "cpu": 32, "gpu": 256}
STEPS = {"smoke": 16, "cpu": 1120, "gpu": 4800}  # multiples of 16, so that budgets split evenly
BRIEF: dict[str, Any] = {"seconds": 1, "every": 20}  # the measure at smoke scale
FIVE_MINUTES = {"smoke": 2, "cpu": 300, "gpu": 300}  # in seconds
SLACK = 0.25  # a distance is "about as good" if it is at most this much further above the floor
PREVIOUS: Changes = {"world": {"previous": 1}}  # the previous latent, as the authors' code has it
DEEPER: Changes = {"codec": {"blocks": (3,)}}  # in the arena, its rollouts keep more
LEARNED: Changes = {"codec": {"bottleneck": "learned"}}  # the paper's. The table has another.
NO_PREVIOUS: Changes = {  # all of the past then comes through attention, so it gets little noise
    "world": {"previous": 0},
    "stages": {"*": {"own_past": 0}},
    "sampling": {"context_noise": 0.2},
}
CODEC = "-codec"  # ends the name of an experiment that trains an ablation's codecs alone
CODECS: Changes = {  # at `cpu` scale, where no world model follows them
    "data": {"matches": 64, "render": True},
    "codec_stage": {"fit": {"steps": 1000, "batch": 20}},
}
CODEC_PARTS = "codec", *CODEC_FIELDS
SHARPER = 0.1  # dB, the least that counts as a better reconstruction
GIVEN = "Every arm has the given model's codec, and trains a world model alone."
PAPER_LOSSES = {"perceptual_weight": 1, "dino_weight": 1, "perceptual_frames": 0.25}


@dataclass(frozen=True)
class Setting:
    """Where an experiment runs."""

    scale: str
    game: str = ARENA
    codecs_alone: bool = False  # in the arena: its claims on reconstruction, with no world model

    @cached_property
    def baseline(self) -> Recipe:
        """The ablations' model, which has one view and one stage."""
        return self.pick(baseline, table.baseline)(self.scale)

    @property
    def steps(self) -> int:
        """Of the baseline's world model."""
        return self.baseline.stages[0].fit.steps

    def pick(self, arena: T, table: T) -> T:
        return table if self.game == TABLE else arena


def baseline(scale: str) -> Recipe:
    """In the arena: the paper's model, with the departures that keep the ball at a small scale."""
    recipe = load_recipe(scale)
    fit = asdict(recipe.stages[0].fit) | {"steps": STEPS[scale], "decay": 0.7, "final_rate": 0.05}
    if scale == "cpu":  # for the same time as AdamW's, it obeys the keys better
        fit |= {"muon": True, "batch": 16, "learning_rate": 0.004}
    stage = {"name": "single", "players": 1, "latents": recipe.world.stack.window, "fit": fit}
    loss = PAPER_LOSSES | {"latent_noise": 0}
    steps = 2 if scale == "smoke" else 4
    changes = {
        "codec_stage": {"loss": loss, "fit": {"batch": recipe.codec_stage.fit.batch // 2}},
        "decoder_stage": None,
        "world": {"players": 1, "previous": 0, "own_keys": False, "predict": "velocity"},
        "stages": [stage | {"skip_replays": True, "objective": {"ball_weight": 3}}],
        "sampling": {"steps": steps, "knee": 0.5, "previous_noise": 0, "guided_noise": 0},
        "guide": None,
    }
    recipe = changed(recipe, changes)
    brief = {"data": {"matches": 1, "seconds": 1}, "codec_stage": {"fit": {"steps": 2}}}
    return changed(recipe, brief) if scale == "smoke" else recipe


def ablation(
    name: str,
    paper: str,
    on: Setting,
    arms: Mapping[str, Arm],
    claims: Iterable[Claim],
    *notes: str,
    base: Mapping[str, Any] | None = None,
    **measure: Any,
) -> Experiment:
    """`base` changes the baseline of every arm, and `measure` the options of the game's measure.

    On the table the first of the `claims` is the main one, and the others have no say.
    """
    recipe, scale = changed_recipe(on.baseline, base or {}), on.scale
    if on.game == TABLE:
        scoring = AgainstSimulator(**measure)
        claims = _first_decides(claims)
        return table.experiment(name, paper, scale, recipe, arms, scoring, claims, *notes)
    return Experiment(
        name=name,
        paper=paper,
        scale=scale,
        baseline=recipe,
        arms=arms,
        measure=Generation(**(BRIEF if scale == "smoke" else {}) | measure),
        clips=CLIPS[scale],
        claims=tuple(claims),
        notes=notes,
    )


def of_codecs(
    name: str,
    paper: str,
    on: Setting,
    arms: Mapping[str, Arm],
    claims: Iterable[Claim],
    *notes: str,
    base: Mapping[str, Any] | None = None,
) -> Experiment:
    """In the arena, with a codec for each seed and no world model. The first claim is the main one.

    Of an arm's changes, only those to its codec are kept.
    """
    recipe = changed_recipe(on.baseline, CODECS if on.scale == "cpu" else {})
    changes = {
        arm: {part: x for part, x in (each.recipe or {}).items() if part in CODEC_PARTS}
        for arm, each in arms.items()
    }
    return Experiment(
        name=name + CODEC,
        paper=paper,
        scale=on.scale,
        baseline=changed_recipe(recipe, base or {}),
        arms={arm: Arm(recipe=x, codec="own", world=False) for arm, x in changes.items()},
        measure=Reconstruction(),
        clips=CLIPS[on.scale],
        first_clip=table.FIRST_CLIP,
        claims=_first_decides(claims),
        notes=notes,
    )


def _first_decides(claims: Iterable[Claim]) -> tuple[Claim, ...]:
    return tuple(replace(claim, aside=True) if n else claim for n, claim in enumerate(claims))


def own_codecs(on: Setting, arms: Mapping[str, Arm]) -> dict[str, Arm]:
    """For claims about the codec. On the table, each seed of these arms trains one."""
    return {name: on.pick(arm, replace(arm, codec="own")) for name, arm in arms.items()}


def shortened(experiment: Experiment) -> Experiment:
    """For the codec's details. In the arena at `cpu` scale, it halves the updates and matches."""
    if (experiment.game, experiment.scale) != (ARENA, "cpu"):
        return experiment
    recipe = scaled(experiment.baseline, 0.5)
    recipe = changed(recipe, {"data": {"matches": recipe.data.matches // 2}})
    note = "A short run: the codec and the world model get half the usual updates and matches."
    return replace(experiment, baseline=recipe, notes=(*experiment.notes, note))


def training(**fields: Any) -> dict[str, Any]:
    """A recipe's changes to every stage of the world model."""
    return {"stages": {"*": fields}}


def resized(stack: StackConfig, factor: float) -> dict[str, int]:
    """Changes that make a transformer about `factor` times as wide and as deep."""
    unit = 4 * stack.heads
    width, layers = round(factor * stack.width / unit), round(factor * stack.layers)
    return {"width": unit * max(1, width), "layers": max(1, layers)}


def better(says: str, winner: str, loser: str, score: str, budget: Budget = "steps") -> Claim:
    way = {**Generation.scores, **AgainstSimulator(late=1).scores}[score].better
    sign = {"higher": 1, "lower": -1}[str(way)]
    return Claim(says, {(winner, score): sign, (loser, score): -sign}, budget=budget)


def sharper(says: str, winner: str, loser: str) -> Claim:
    return replace(better(says, winner, loser, "codec_psnr"), above=SHARPER)


def generates_better(says: str, winner: str, loser: str, budget: Budget = "steps") -> list[Claim]:
    """A frozen frame does well in a network of frames, so motion is judged too."""
    both = {"frames": says, "clips": "The same in motion."}
    return [better(words, winner, loser, score, budget) for score, words in both.items()]


def about_as_good(
    says: str, arm: str, other: str, score: str = "frames", budget: Budget = "steps"
) -> Claim:
    """For a distance from real play. The floor is taken off, or it would make all arms alike."""
    terms = {(arm, score): 1, (other, score): -1 - SLACK, ("real", score): SLACK}
    return Claim(says, terms, above=-math.inf, below=0, budget=budget)


def drifts_less(says: str, steady: str, other: str) -> Claim:
    terms = {(other, "late"): 1, (other, "early"): -1, (steady, "late"): -1, (steady, "early"): 1}
    return Claim(says, terms)
