"""What the ablations share: their baseline, their measure, and the forms that their claims take."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

from miralib.config import changed
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.generation import Generation
from miralib.experiments.plan import scaled
from miralib.layers import StackConfig
from miralib.training import Recipe, load_recipe

Budget = Literal["steps", "flops", "varied"]
BASELINE = Arm(recipe={})
CLIPS = {"smoke": 2, "cpu": 32, "gpu": 256}
STEPS = {"smoke": 16, "cpu": 1120, "gpu": 4800}  # multiples of 16, so that budgets split evenly
BRIEF: dict[str, Any] = {"seconds": 1, "every": 20}  # the measure at smoke scale
FIVE_MINUTES = {"smoke": 2, "cpu": 300, "gpu": 300}  # in seconds
SLACK = 0.25  # a distance is "about as good" if it is at most this much further above the floor
PREVIOUS = {"world": {"previous": 1}}  # the clean previous latent, as the authors' code reads it
DEEPER = {"codec": {"blocks": (3,)}}  # its rollouts keep more, so `frames` can tell codecs apart
GIVEN = "Every arm has the given model's codec, and trains a world model alone."
LOWER_IS_BETTER = ("codec_frames", "codec_clips", "frames", "clips", "early", "late", "ball_error")


def baseline(scale: str) -> Recipe:
    """The paper's model of one view, with the departures that keep the ball at a small scale."""
    recipe = load_recipe(scale)
    fit = asdict(recipe.stages[0].fit) | {"steps": STEPS[scale], "decay": 0.7, "final_rate": 0.05}
    if scale == "cpu":  # for the same time as AdamW's, it obeys the keys better
        fit |= {"muon": True, "batch": 16, "learning_rate": 0.004}
    stage = {"name": "single", "players": 1, "latents": recipe.world.stack.window, "fit": fit}
    loss = {"perceptual_weight": 1, "dino_weight": 1, "perceptual_frames": 0.25, "latent_noise": 0}
    steps = 2 if scale == "smoke" else 4
    changes = {
        "codec_stage": {"loss": loss, "fit": {"batch": recipe.codec_stage.fit.batch // 2}},
        "decoder_stage": None,
        "world": {"players": 1, "previous": 0, "own_keys": False},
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
    scale: str,
    arms: Mapping[str, Arm],
    claims: Iterable[Claim],
    *notes: str,
    base: Mapping[str, Any] | None = None,
    **measure: Any,
) -> Experiment:
    """`base` changes the baseline of every arm, and `measure` the options of `Generation`."""
    return Experiment(
        name=name,
        paper=paper,
        scale=scale,
        baseline=changed(baseline(scale), base or {}),
        arms=arms,
        measure=Generation(**(BRIEF if scale == "smoke" else {}) | measure),
        clips=CLIPS[scale],
        claims=tuple(claims),
        notes=notes,
    )


def shortened(experiment: Experiment) -> Experiment:
    """For the codec's details. At `cpu` scale it trains half as long, on half the matches."""
    if experiment.scale != "cpu":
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
    sign = -1 if score in LOWER_IS_BETTER else 1
    return Claim(says, {(winner, score): sign, (loser, score): -sign}, budget=budget)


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
