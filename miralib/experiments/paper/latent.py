"""The ablations of the latent: whether there is one, what it is made of, and how it is cut."""

from dataclasses import replace
from typing import Any

from miralib.experiments.definition import Arm, Experiment
from miralib.experiments.paper.ablation import (
    BASELINE,
    DEEPER,
    FIVE_MINUTES,
    LEARNED,
    PREVIOUS,
    Setting,
    ablation,
    about_as_good,
    better,
    drifts_less,
    generates_better,
    shortened,
    training,
)
from miralib.experiments.paper.table import LASTS, OBEYS, QUALITY, within_margin

FEATURES = {"pretrained": "frozen", "scratch": "scratch", "distilled": "distilled"}  # by arm
NARROW = (
    "A token's velocity comes out of the transformer's width, which {arms} exceed here, so part of "
    "their noise can never be removed. "
)


def codec(**fields: Any) -> Arm:
    return Arm(recipe={"codec": fields})


def latent_vs_pixels(on: Setting) -> Experiment:
    base = on.baseline
    pixels = {"codec": {"features": "pixels", "channels": base.codec.token_values}}
    longer = {"steps": base.codec_stage.fit.steps + on.steps}
    pixels |= training(fit=longer)
    jit = {"world": {"predict": "clean", "input_rank": base.world.stack.width // 2}}
    plain = pixels | {"world": {"predict": "velocity"}}  # the table's baseline has "clean"
    plain |= training(fit=longer, objective={"loss_on": "velocity"})
    arms = {"latent": BASELINE, "pixels": Arm(recipe=plain), "jit": Arm(recipe=pixels | jit)}
    arena = [
        *generates_better("A latent generates better than plain pixels.", "latent", "pixels"),
        *generates_better("It generates better than the JiT recipe.", "latent", "jit"),
        better("It obeys keys better than plain pixels.", "latent", "pixels", "arr"),
        better("And better than the JiT recipe.", "latent", "jit", "arr"),
    ]
    table = [
        better("A latent generates better than pixels with JiT.", "latent", "jit", QUALITY),
        better("It obeys keys better.", "latent", "jit", OBEYS),
        better("It generates better than plain pixels.", "latent", "pixels", QUALITY),
    ]
    note = "The pixel arms get the codec's updates as well as the world model's."
    narrow = NARROW.format(arms="plain pixels") + "The paper's do too."
    return ablation(
        "latent-vs-pixels",
        "Table 2",
        on,
        arms,
        on.pick(arena, table),
        note,
        narrow,
        base=on.pick(PREVIOUS, {}),
    )


def extractor_pretraining(on: Setting) -> Experiment:
    arms = {arm: replace(codec(features=kind), codec="own") for arm, kind in FEATURES.items()}
    for arm in ("pretrained", "scratch"):
        brief = {"codec": {"features": FEATURES[arm]}} | training(fit={"steps": on.steps // 4})
        arms[f"{arm}, brief"] = Arm(recipe=brief, codec="own", prompt={"late": 0})
    arena = [
        better("From scratch reconstructs more sharply.", "scratch", "pretrained", "codec_psnr"),
        *generates_better("Yet frozen generates better.", "pretrained", "scratch"),
        better("Distillation wins some of that back.", "distilled", "scratch", "frames"),
        better("Frozen learns sooner.", "pretrained, brief", "scratch, brief", "frames"),
        drifts_less("Frozen drifts less in five minutes.", "pretrained", "scratch"),
    ]
    table = [
        better(
            "A frozen extractor generates better than one from scratch.",
            "pretrained",
            "scratch",
            QUALITY,
        ),
        better("From scratch reconstructs more sharply.", "scratch", "pretrained", "codec_psnr"),
        better("Distillation generates better than scratch.", "distilled", "scratch", QUALITY),
        better("Frozen learns sooner.", "pretrained, brief", "scratch, brief", QUALITY),
        better("Frozen is in better shape after five minutes.", "pretrained", "scratch", LASTS),
    ]
    note = on.pick(
        "Every extractor has three blocks, and is read at the last. ",
        "Every extractor has one block, and every bottleneck is learned, as the paper's is. ",
    )
    note += "A brief arm's world model has a quarter of the updates."
    name, paper, late = "extractor-pretraining", "Table 3, Figures 7 and 8", FIVE_MINUTES[on.scale]
    return ablation(
        name,
        paper,
        on,
        arms,
        on.pick(arena, table),
        note,
        base=on.pick(DEEPER, LEARNED),
        late=late,
    )


def extractor_choice(on: Setting) -> Experiment:
    cfg = on.baseline.codec
    vit = {"extractor_patch": 16, "extractor_size": [16 * cfg.space_stride * n for n in cfg.grid]}
    arms = {
        "dinov2-small": BASELINE,
        "dinov2-base": codec(extractor="facebook/dinov2-base", extractor_width=768),
        "vit-base": codec(extractor="google/vit-base-patch16-224", extractor_width=768, **vit),
    }
    arena = [
        about_as_good("A smaller DINO trails only a little.", "dinov2-small", "dinov2-base"),
        about_as_good("So does a network of another family.", "vit-base", "dinov2-base"),
    ]
    table = [
        within_margin("A smaller DINO trails only a little.", "dinov2-small", "dinov2-base"),
        within_margin("So does a network of another family.", "vit-base", "dinov2-base"),
    ]
    note = (
        "Each arm's P-DINO loss uses its own extractor. The ViT was trained on ImageNet's labels."
    )
    return shortened(
        ablation("extractor-choice", "Table 21", on, arms, on.pick(arena, table), note)
    )


def extractor_layers(on: Setting) -> Experiment:
    arms = {"several": codec(blocks=(0, 1, 2, 3)), "last": codec(blocks=(3,))}
    arena = [
        better("Several blocks reconstruct better.", "several", "last", "codec_psnr"),
        *generates_better("They generate better.", "several", "last"),
    ]
    table = [
        better("Several blocks generate better.", "several", "last", QUALITY),
    ]
    note = "The arms read blocks 0 to 3, or 3 alone."
    note += on.pick(" The paper's deep blocks lose our ball.", "")
    return shortened(
        ablation("extractor-layers", "Table 22", on, arms, on.pick(arena, table), note)
    )


def bottleneck(on: Setting) -> Experiment:
    cfg = on.baseline.codec
    pool = {"codec": {"bottleneck": "pool", "channels": cfg.extractor_width}}
    shift = round((cfg.extractor_width / cfg.channels) ** 0.5, 1)
    arms = {
        "learned": Arm(recipe=LEARNED),
        "random": codec(bottleneck="random"),
        "pca": codec(bottleneck="pca"),
        "pool": Arm(recipe=pool),
        "pool, shifted": Arm(recipe=pool | training(objective={"noise_shift": shift})),
    }
    arena = [
        *(better(f"Learned beats {arm}.", "learned", arm, "frames") for arm in list(arms)[1:]),
        about_as_good("Its lead over a random one is small.", "random", "learned"),
        about_as_good("And so is its lead over PCA.", "pca", "learned"),
    ]
    table = [better(f"Learned beats {arm}.", "learned", arm, QUALITY) for arm in list(arms)[1:]]
    narrow = NARROW.format(arms="the pooled latents") + "The paper's fit within its width."
    note = "The noise is shifted by the root of the ratio of channels."
    return shortened(
        ablation("bottleneck", "Table 4", on, arms, on.pick(arena, table), narrow, note)
    )


def latent_rate(on: Setting) -> Experiment:
    base = on.baseline
    full = {
        "codec": {"time_stride": 1, "decoder": {"window": 2 * base.codec.decoder.window}},
        "codec_stage": {"latents": 2 * base.codec_stage.latents},
        "world": {"stack": {"window": 2 * base.world.stack.window}},
    }
    full |= training(latents=2 * base.stages[0].latents)
    arena = [
        better("The full rate reconstructs better.", "20 Hz", "10 Hz", "codec_psnr"),
        about_as_good("Half the rate costs generation nothing.", "10 Hz", "20 Hz"),
        about_as_good("The same in motion.", "10 Hz", "20 Hz", "clips"),
    ]
    table = [
        within_margin("Half the rate costs generation nothing.", "10 Hz", "20 Hz"),
    ]
    arms = {"10 Hz": BASELINE, "20 Hz": Arm(recipe=full)}
    note = "Both see as many seconds."
    return shortened(ablation("latent-rate", "Table 5", on, arms, on.pick(arena, table), note))


def compression_placement(on: Setting) -> Experiment:
    cfg = on.baseline.codec
    time = {"time_fold": 2, "decoder": {"window": 2 * cfg.decoder.window}}
    arms = {
        "codec": BASELINE,
        "time in world": codec(channels=2 * cfg.channels, **time),
        "both in world": codec(channels=8 * cfg.channels, space_fold=2, **time),
    }
    arena = [
        about_as_good("Time can be compressed in the world model.", "time in world", "codec"),
        about_as_good("Or in the codec.", "codec", "time in world"),
        *generates_better("Space belongs in the codec.", "codec", "both in world"),
    ]
    table = [
        better("Space belongs in the codec.", "codec", "both in world", QUALITY),
        within_margin("Time can be compressed in the world model.", "time in world", "codec"),
    ]
    finer = {"extractor_size": [2 * cfg.extractor_patch * n for n in cfg.grid], "space_stride": 2}
    note = "Every arm's extractor has 2×2 patches for each token, so there is space to compress."
    narrow = NARROW.format(arms="the tokens of 'both in world' may") + "The paper's fit."
    name, base = "compression-placement", {"codec": finer | LEARNED["codec"]}
    return shortened(
        ablation(name, "Table 23", on, arms, on.pick(arena, table), note, narrow, base=base)
    )
