"""The ablations of the decoder and of the losses that train it."""

from dataclasses import replace
from typing import Any

from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    LEARNED,
    PAPER_LOSSES,
    Setting,
    ablation,
    better,
    generates_better,
    resized,
    shortened,
)
from miralib.experiments.paper.table import QUALITY

STAND_IN = "The perceptual loss is that of ResNet-18, where the paper has LPIPS."
SHAPED = "Every bottleneck is learned, as the paper's is, so that the losses shape the latent."
BOTH_LOSSES = {  # the paper's, which the arena's baseline has already
    "codec_stage": {"loss": PAPER_LOSSES | {"perceptual": "resnet18", "adaptive": True}}
}


def loss(**fields: Any) -> Arm:
    return Arm(recipe={"codec_stage": {"loss": fields}})


def perceptual_losses(on: Setting) -> Experiment:
    arms = {
        "both": BASELINE,
        "perceptual": loss(dino_weight=0),
        "p-dino": loss(perceptual="none"),
        "none": loss(perceptual="none", dino_weight=0),
    }
    arena = [
        better("Without P-DINO, generation is worse.", "both", "perceptual", "frames"),
        better("So it is without the perceptual loss.", "both", "p-dino", "frames"),
        *generates_better("And with neither.", "both", "none"),
        better("Yet PSNR is best with neither.", "none", "both", "codec_psnr"),
    ]
    table = [
        better("Generation is worse with neither loss.", "both", "none", QUALITY),
        better("So it is without P-DINO.", "both", "perceptual", QUALITY),
        better("And without the perceptual loss.", "both", "p-dino", QUALITY),
        better("Yet PSNR is best with neither.", "none", "both", "codec_psnr"),
    ]
    arms = on.pick(arms, {name: replace(arm, codec="own") for name, arm in arms.items()})
    notes = STAND_IN, on.pick("The codec and P-DINO read DINO's third block.", SHAPED)
    claims, base = on.pick(arena, table), on.pick(DEEPER, BOTH_LOSSES | LEARNED)
    return ablation("perceptual-losses", "Table 6", on, arms, claims, *notes, base=base)


def loss_balancing(on: Setting) -> Experiment:
    arms = {"adaptive": BASELINE, "fixed": loss(adaptive=False)}
    arena = [
        better("Adaptive weights reconstruct better.", "adaptive", "fixed", "codec_frames"),
        better("They generate better.", "adaptive", "fixed", "frames"),
    ]
    table = [
        better("Adaptive weights generate better.", "adaptive", "fixed", QUALITY),
    ]
    claims, base = on.pick(arena, table), on.pick({}, BOTH_LOSSES)
    return shortened(ablation("loss-balancing", "Table 24", on, arms, claims, STAND_IN, base=base))


def decoder_size(on: Setting) -> Experiment:
    stack = on.baseline.codec.decoder
    small, large = (Arm(recipe={"codec": {"decoder": resized(stack, x)}}) for x in (0.5, 1.25))
    less = {("medium", "codec_psnr"): 2, ("small", "codec_psnr"): -1, ("large", "codec_psnr"): -1}
    claims = [
        better("A small decoder reconstructs worse.", "medium", "small", "codec_psnr"),
        Claim("The next step up gains less.", less),
    ]
    arms = {"small": small, "medium": BASELINE, "large": large}
    note = "As in the paper, the first step up is the larger one."
    return shortened(ablation("decoder-size", "Table 7", on, arms, claims, note))


def upsample_placement(on: Setting) -> Experiment:
    arms = {"before": BASELINE, "after": Arm(recipe={"codec": {"upsample_last": True}})}
    arena = [
        better("Upsampling first reconstructs better.", "before", "after", "codec_psnr"),
        *generates_better("It generates better.", "before", "after"),
    ]
    table = [
        better("Upsampling first generates better.", "before", "after", QUALITY),
    ]
    note = "With equal updates, as in the paper. 'after' attends to a quarter of the tokens."
    return shortened(
        ablation("upsample-placement", "Table 25", on, arms, on.pick(arena, table), note)
    )
