"""The ablations of how the world model is trained and sampled."""

from dataclasses import asdict
from typing import Any

from miralib.config import changed
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    FIVE_MINUTES,
    NO_PREVIOUS,
    PREVIOUS,
    SLACK,
    Changes,
    Setting,
    ablation,
    about_as_good,
    better,
    drifts_less,
    generates_better,
    training,
)
from miralib.experiments.paper.latent import FEATURES
from miralib.experiments.paper.table import KEPT, LASTS, OBEYS, wins, within_margin

BYPASS = "No arm reads the clean previous latent, which would bypass the noise on its context."
EVEN: dict[str, Any] = {"sampling": {"knee": 0.5}}  # steps in flow time


def attending(on: Setting) -> Changes:
    """On the table: no previous latent, and in its place the paper's attention over time."""
    (stage,) = on.baseline.stages
    longer = {"own_past": 0, "latents": 2 * stage.latents, "fit": {"batch": stage.fit.batch // 2}}
    stack = {"window": 2 * stage.latents, "time_every": 2}
    return NO_PREVIOUS | {"world": {"previous": 0, "stack": stack}} | training(**longer)


def forcing(on: Setting) -> Experiment:
    teacher = training(objective={"teacher_forcing": True})
    arms = {"diffusion": BASELINE, "teacher": Arm(recipe=teacher, sampling={"context_noise": 0})}
    flat = {("diffusion", "early"): 1 + SLACK, ("diffusion", "late"): -1, ("real", "early"): -SLACK}
    arena = [
        *generates_better("Diffusion forcing generates better.", "diffusion", "teacher"),
        Claim("It stays flat for five minutes.", flat),
        drifts_less("Teacher forcing drifts more.", "diffusion", "teacher"),
    ]
    table = [
        wins("Diffusion forcing generates better.", "diffusion", "teacher"),
        wins("It keeps the bodies better.", "diffusion", "teacher", KEPT),
        wins("It is in better shape after five minutes.", "diffusion", "teacher", LASTS),
    ]
    clean = "Teacher forcing is sampled on a clean context, the only kind that it has seen."
    notes = BYPASS, clean, *on.pick(["The codec reads DINO's third block."], [])
    claims, base = on.pick(arena, table), on.pick(DEEPER, attending(on))
    paper, late = "Table 8, Figure 9", FIVE_MINUTES[on.scale]
    return ablation("forcing", paper, on, arms, claims, *notes, base=base, late=late)


def context_noise(on: Setting) -> Experiment:
    trained = {"bottleneck": "learned"}  # an extractor that is trained needs the paper's
    codecs = {arm: {"codec": {"features": kind} | trained} for arm, kind in FEATURES.items()}
    codecs["pretrained"] = {}
    arms = {
        f"{arm}, {noise:g}": Arm(recipe=recipe, codec="own", sampling={"context_noise": noise})
        for arm, recipe in codecs.items()
        for noise in (0, 0.2, 0.5)
    }
    arena = [
        about_as_good("A frozen codec needs no noise.", "pretrained, 0", "pretrained, 0.2", "late"),
        about_as_good(
            "Nor does noise cost it anything.", "pretrained, 0.2", "pretrained, 0", "late"
        ),
        about_as_good("One from scratch needs none.", "scratch, 0", "scratch, 0.2", "late"),
        better("Noise rescues the distilled one.", "distilled, 0.2", "distilled, 0", "late"),
    ]
    table = [
        within_margin("A frozen codec needs no noise.", "pretrained, 0", "pretrained, 0.2"),
        wins("Noise rescues the distilled one.", "distilled, 0.2", "distilled, 0", LASTS),
    ]
    late: dict[str, Any] = {"late": 12, "late_matches": on.pick(24, 64)}
    late = {"late": 2} if on.scale == "smoke" else late
    paper = "Figures 10 and 24 to 26"
    return ablation(
        "context-noise",
        paper,
        on,
        arms,
        on.pick(arena, table),
        BYPASS,
        base=on.pick({}, attending(on)),
        **late,
    )


def few_step(on: Setting) -> Experiment:
    recipes = {"plain": {}, "distilled": training(objective={"distil": 0.1})}
    arms = {
        f"{kind}, {steps}": Arm(recipe=recipe, sampling={"steps": steps})
        for kind, recipe in recipes.items()
        for steps in (1, 2, 4, 8)
    }
    signs = {"plain, 2": 1, "distilled, 2": -1, "plain, 8": -1, "distilled, 8": 1}
    arena = [
        *generates_better("Distillation wins at two steps.", "distilled, 2", "plain, 2"),
        better("It wins at eight too.", "distilled, 8", "plain, 8", "frames"),
        Claim("It wins by more at two.", {(arm, "frames"): sign for arm, sign in signs.items()}),
    ]
    table = [
        wins("Distillation wins at two steps.", "distilled, 2", "plain, 2"),
        wins("It wins at eight too.", "distilled, 8", "plain, 8"),
    ]
    note = "A tenth of the distilled model's updates are self-distillation, from the start. "
    note += "The steps are even, where the paper's begin short."
    return ablation(
        "few-step", "Figure 11", on, arms, on.pick(arena, table), note, base=on.pick(PREVIOUS, EVEN)
    )


def controllability(on: Setting) -> Experiment:
    (stage,), stages, arms = on.baseline.stages, [], {}
    for number, (name, eighths) in enumerate({"1/8": 1, "1/4": 1, "1/2": 2, "all": 4}.items()):
        fit = {"steps": 2 * on.steps * eighths // 8, "decay": 0, "seed": number}
        stages.append(asdict(changed(stage, {"name": f"part-{number}", "fit": fit})))
        arms[name] = Arm(recipe={"stages": list(stages)})
    arena = [
        about_as_good("Image quality has settled by half way.", "1/2", "all", budget="varied"),
        better("ARR still rises after that.", "all", "1/2", "arr", "varied"),
        Claim("Rare keys lag.", {("all", "arr_common"): 1, ("all", "arr_rare"): -1}),
    ]
    table = [
        wins("Obedience to the keys still rises after half way.", "all", "1/2", OBEYS, "varied"),
    ]
    note = (
        "The arms are points along one run of twice the usual length, at a constant learning rate. "
        "Its optimiser begins anew after each."
    )
    claims = on.pick(arena, table)
    options: dict[str, Any] = on.pick({"each_key": True}, {})
    return ablation("controllability", "Figure 13", on, arms, claims, note, **options)
