"""The ablations of how the world model is trained and sampled."""

from dataclasses import asdict
from typing import Any

from miralib.config import changed
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    FIVE_MINUTES,
    PREVIOUS,
    SLACK,
    STEPS,
    ablation,
    about_as_good,
    baseline,
    better,
    drifts_less,
    generates_better,
    training,
)
from miralib.experiments.paper.latent import FEATURES

BYPASS = "No arm reads the clean previous latent, which would bypass the noise on its context."


def forcing(scale: str) -> Experiment:
    teacher = training(objective={"teacher_forcing": True})
    arms = {"diffusion": BASELINE, "teacher": Arm(recipe=teacher, sampling={"context_noise": 0})}
    flat = {("diffusion", "early"): 1 + SLACK, ("diffusion", "late"): -1, ("real", "early"): -SLACK}
    claims = [
        *generates_better("Diffusion forcing generates better.", "diffusion", "teacher"),
        Claim("It stays flat for five minutes.", flat),
        drifts_less("Teacher forcing drifts more.", "diffusion", "teacher"),
    ]
    clean = "Teacher forcing is sampled on a clean context, the only kind that it has seen."
    notes = BYPASS, clean, "The codec reads DINO's third block."
    paper, late = "Table 8, Figure 9", FIVE_MINUTES[scale]
    return ablation("forcing", paper, scale, arms, claims, *notes, base=DEEPER, late=late)


def context_noise(scale: str) -> Experiment:
    arms = {
        f"{arm}, {noise:g}": Arm(
            recipe={"codec": {"features": kind}}, codec="own", sampling={"context_noise": noise}
        )
        for arm, kind in FEATURES.items()
        for noise in (0, 0.2, 0.5)
    }
    claims = [
        about_as_good("A frozen codec needs no noise.", "pretrained, 0", "pretrained, 0.2", "late"),
        about_as_good(
            "Nor does noise cost it anything.", "pretrained, 0.2", "pretrained, 0", "late"
        ),
        about_as_good("One from scratch needs none.", "scratch, 0", "scratch, 0.2", "late"),
        better("Noise rescues the distilled one.", "distilled, 0.2", "distilled, 0", "late"),
    ]
    late: dict[str, Any] = {"late": 2} if scale == "smoke" else {"late": 12, "late_matches": 24}
    paper = "Figures 10 and 24 to 26"
    return ablation("context-noise", paper, scale, arms, claims, BYPASS, **late)


def few_step(scale: str) -> Experiment:
    recipes = {"plain": {}, "distilled": training(objective={"distil": 0.1})}
    arms = {
        f"{kind}, {steps}": Arm(recipe=recipe, sampling={"steps": steps})
        for kind, recipe in recipes.items()
        for steps in (1, 2, 4, 8)
    }
    signs = {"plain, 2": 1, "distilled, 2": -1, "plain, 8": -1, "distilled, 8": 1}
    claims = [
        *generates_better("Distillation wins at two steps.", "distilled, 2", "plain, 2"),
        better("It wins at eight too.", "distilled, 8", "plain, 8", "frames"),
        Claim("It wins by more at two.", {(arm, "frames"): sign for arm, sign in signs.items()}),
    ]
    note = "A tenth of the distilled model's updates are self-distillation, from the start. "
    note += "The steps are even, where the paper's begin short."
    return ablation("few-step", "Figure 11", scale, arms, claims, note, base=PREVIOUS)


def controllability(scale: str) -> Experiment:
    (stage,), stages, arms = baseline(scale).stages, [], {}
    for number, (name, eighths) in enumerate({"1/8": 1, "1/4": 1, "1/2": 2, "all": 4}.items()):
        fit = {"steps": 2 * STEPS[scale] * eighths // 8, "decay": 0, "seed": number}
        stages.append(asdict(changed(stage, {"name": f"part-{number}", "fit": fit})))
        arms[name] = Arm(recipe={"stages": list(stages)})
    claims = [
        about_as_good("Image quality has settled by half way.", "1/2", "all", budget="varied"),
        better("ARR still rises after that.", "all", "1/2", "arr", "varied"),
        Claim("Rare keys lag.", {("all", "arr_common"): 1, ("all", "arr_rare"): -1}),
    ]
    note = (
        "The arms are points along one run of twice the usual length, at a constant learning rate. "
        "Its optimiser begins anew after each."
    )
    return ablation("controllability", "Figure 13", scale, arms, claims, note, each_key=True)
