"""The ablations of the decoder and of the losses that train it."""

from typing import Any

from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    LEARNED,
    PAPER_LOSSES,
    SHARPER,
    Setting,
    ablation,
    better,
    generates_better,
    of_codecs,
    own_codecs,
    resized,
    sharper,
)
from miralib.experiments.paper.table import wins

STAND_IN = "The perceptual loss is that of ResNet-18, where the paper has LPIPS."
SHAPED = "Every bottleneck is learned, as the paper's is, so that the losses shape the latent."
BOTH_LOSSES = {  # the paper's, which the arena's baseline has already
    "codec_stage": {"loss": PAPER_LOSSES | {"perceptual": "resnet18", "adaptive": True}}
}


def loss(**fields: Any) -> Arm:
    return Arm(recipe={"codec_stage": {"loss": fields}})


def perceptual_losses(on: Setting) -> Experiment:
    name, paper = "perceptual-losses", "Table 6"
    arms = {
        "both": BASELINE,
        "perceptual": loss(dino_weight=0),
        "p-dino": loss(perceptual="none"),
        "none": loss(perceptual="none", dino_weight=0),
    }
    sharp = sharper("PSNR is best with neither loss.", "none", "both")
    notes = STAND_IN, on.pick("The codec and P-DINO read DINO's third block.", SHAPED)
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], *notes, base=DEEPER)
    arena = [
        better("Without P-DINO, generation is worse.", "both", "perceptual", "frames"),
        better("So it is without the perceptual loss.", "both", "p-dino", "frames"),
        *generates_better("And with neither.", "both", "none"),
        sharp,
    ]
    table = [
        wins("Generation is worse with neither loss.", "both", "none"),
        wins("It is worse without P-DINO.", "both", "perceptual"),
        wins("It is worse without the perceptual loss.", "both", "p-dino"),
    ]
    claims, base = on.pick(arena, table), on.pick(DEEPER, BOTH_LOSSES | LEARNED)
    return ablation(name, paper, on, own_codecs(on, arms), claims, *notes, base=base)


def loss_balancing(on: Setting) -> Experiment:
    name, paper = "loss-balancing", "Table 24"
    arms = {"adaptive": BASELINE, "fixed": loss(adaptive=False)}
    sharp = sharper("Adaptive weights reconstruct better.", "adaptive", "fixed")
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], STAND_IN)
    arena = [sharp, better("They generate better.", "adaptive", "fixed", "frames")]
    table = [wins("Adaptive weights generate better.", "adaptive", "fixed")]
    claims, base = on.pick(arena, table), on.pick({}, BOTH_LOSSES | LEARNED)
    notes = STAND_IN, *on.pick([], [SHAPED])
    return ablation(name, paper, on, own_codecs(on, arms), claims, *notes, base=base)


def decoder_size(on: Setting) -> Experiment:
    name, paper, stack = "decoder-size", "Table 7", on.baseline.codec.decoder
    small, large = (Arm(recipe={"codec": {"decoder": resized(stack, x)}}) for x in (0.5, 1.25))
    arms = {"small": small, "medium": BASELINE, "large": large}
    less = {("medium", "codec_psnr"): 2, ("small", "codec_psnr"): -1, ("large", "codec_psnr"): -1}
    arena = [
        Claim("The second step up in size gains less than the first.", less, above=SHARPER),
        sharper("A small decoder reconstructs worse.", "medium", "small"),
    ]
    table = [wins("A small decoder generates worse.", "medium", "small")]
    note = "As in the paper, the first step up is the larger one."
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, arena, note)
    return ablation(name, paper, on, own_codecs(on, arms), on.pick(arena, table), note)


def upsample_placement(on: Setting) -> Experiment:
    name, paper = "upsample-placement", "Table 25"
    arms = {"before": BASELINE, "after": Arm(recipe={"codec": {"upsample_last": True}})}
    sharp = sharper("Upsampling first reconstructs better.", "before", "after")
    note = "With equal updates, as in the paper. 'after' attends to a quarter of the tokens."
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], note)
    arena = [sharp, *generates_better("It generates better.", "before", "after")]
    table = [wins("Upsampling first generates better.", "before", "after")]
    return ablation(name, paper, on, own_codecs(on, arms), on.pick(arena, table), note)
