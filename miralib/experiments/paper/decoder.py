"""The ablations of the decoder and of the losses that train it."""

from typing import Any

from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    ablation,
    baseline,
    better,
    generates_better,
    resized,
    shortened,
)

STAND_IN = "The perceptual loss is that of ResNet-18, where the paper has LPIPS."


def loss(**fields: Any) -> Arm:
    return Arm(recipe={"codec_stage": {"loss": fields}})


def perceptual_losses(scale: str) -> Experiment:
    arms = {
        "both": BASELINE,
        "perceptual": loss(dino_weight=0),
        "p-dino": loss(perceptual="none"),
        "none": loss(perceptual="none", dino_weight=0),
    }
    claims = [
        better("Without P-DINO, generation is worse.", "both", "perceptual", "frames"),
        better("So it is without the perceptual loss.", "both", "p-dino", "frames"),
        *generates_better("And with neither.", "both", "none"),
        better("Yet PSNR is best with neither.", "none", "both", "codec_psnr"),
    ]
    notes = STAND_IN, "The codec and P-DINO read DINO's third block."
    return ablation("perceptual-losses", "Table 6", scale, arms, claims, *notes, base=DEEPER)


def loss_balancing(scale: str) -> Experiment:
    arms = {"adaptive": BASELINE, "fixed": loss(adaptive=False)}
    claims = [
        better("Adaptive weights reconstruct better.", "adaptive", "fixed", "codec_frames"),
        better("They generate better.", "adaptive", "fixed", "frames"),
    ]
    return shortened(ablation("loss-balancing", "Table 24", scale, arms, claims, STAND_IN))


def decoder_size(scale: str) -> Experiment:
    stack = baseline(scale).codec.decoder
    small, large = (Arm(recipe={"codec": {"decoder": resized(stack, x)}}) for x in (0.5, 1.25))
    less = {("medium", "codec_psnr"): 2, ("small", "codec_psnr"): -1, ("large", "codec_psnr"): -1}
    claims = [
        better("A small decoder reconstructs worse.", "medium", "small", "codec_psnr"),
        Claim("The next step up gains less.", less),
    ]
    arms = {"small": small, "medium": BASELINE, "large": large}
    note = "As in the paper, the first step up is the larger one."
    return shortened(ablation("decoder-size", "Table 7", scale, arms, claims, note))


def upsample_placement(scale: str) -> Experiment:
    arms = {"before": BASELINE, "after": Arm(recipe={"codec": {"upsample_last": True}})}
    claims = [
        better("Upsampling first reconstructs better.", "before", "after", "codec_psnr"),
        *generates_better("It generates better.", "before", "after"),
    ]
    note = "With equal updates, as in the paper. 'after' attends to a quarter of the tokens."
    return shortened(ablation("upsample-placement", "Table 25", scale, arms, claims, note))
