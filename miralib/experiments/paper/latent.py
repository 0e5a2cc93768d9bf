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
    Changes,
    Setting,
    ablation,
    about_as_good,
    better,
    drifts_less,
    generates_better,
    of_codecs,
    own_codecs,
    sharper,
    shortened,
    training,
)
from miralib.experiments.paper.table import LASTS, OBEYS, wins, within_margin
from miralib.game import TABLE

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
    arms = own_codecs(on, {"latent": BASELINE})
    arms |= {"pixels": Arm(recipe=pixels), "jit": Arm(recipe=pixels | jit)}
    arena = [
        *generates_better("A latent generates better than plain pixels.", "latent", "pixels"),
        *generates_better("It generates better than the JiT recipe.", "latent", "jit"),
        better("It obeys keys better than plain pixels.", "latent", "pixels", "arr"),
        better("And better than the JiT recipe.", "latent", "jit", "arr"),
    ]
    table = [
        wins("A latent generates better than pixels with JiT.", "latent", "jit"),
        wins("It obeys keys better.", "latent", "jit", OBEYS),
        wins("It generates better than plain pixels.", "latent", "pixels"),
    ]
    note = "The pixel arms get the codec's updates as well as the world model's."
    narrow = on.pick(
        NARROW.format(arms="plain pixels") + "The paper's do too.",
        "Like the baseline, both predict clean tokens: a velocity of pixels would not fit through "
        "the transformer's width. So JiT adds only its narrow first layer.",
    )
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
    name, paper = "extractor-pretraining", "Table 3, Figures 7 and 8"
    sharp = sharper("From scratch reconstructs more sharply.", "scratch", "pretrained")
    deep = "Every extractor has three blocks, and is read at the last. "
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], deep.strip(), base=DEEPER)
    for arm in ("pretrained", "scratch"):
        brief = {"codec": {"features": FEATURES[arm]}} | training(fit={"steps": on.steps // 4})
        arms[f"{arm}, brief"] = Arm(recipe=brief, codec="own", prompt={"late": 0})
    if on.game == TABLE:
        arms["pretrained, solved"] = replace(codec(bottleneck="least_squares"), codec="own")
    arena = [
        sharp,
        *generates_better("Yet frozen generates better.", "pretrained", "scratch"),
        better("Distillation wins some of that back.", "distilled", "scratch", "frames"),
        better("Frozen learns sooner.", "pretrained, brief", "scratch, brief", "frames"),
        drifts_less("Frozen drifts less in five minutes.", "pretrained", "scratch"),
    ]
    table = [
        wins("A frozen extractor generates better than one from scratch.", "pretrained", "scratch"),
        wins("Distillation generates better than scratch.", "distilled", "scratch"),
        wins("Frozen learns sooner.", "pretrained, brief", "scratch, brief"),
        wins("Frozen is in better shape after five minutes.", "pretrained", "scratch", LASTS),
    ]
    note = on.pick(
        deep,
        "Every extractor has one block. Bottlenecks are learned, as the paper's is, except in "
        "'pretrained, solved', which is the baseline with its least-squares one. ",
    )
    note += "A brief arm's world model has a quarter of the updates."
    return ablation(
        name,
        paper,
        on,
        arms,
        on.pick(arena, table),
        note,
        base=on.pick(DEEPER, LEARNED),
        late=FIVE_MINUTES[on.scale],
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
        ablation(
            "extractor-choice", "Table 21", on, own_codecs(on, arms), on.pick(arena, table), note
        )
    )


def extractor_layers(on: Setting) -> Experiment:
    arms = {"several": codec(blocks=(0, 1, 2, 3)), "last": codec(blocks=(3,))}
    sharp = sharper("Several blocks reconstruct better.", "several", "last")
    arena = [sharp, *generates_better("They generate better.", "several", "last")]
    table = [
        wins("Several blocks generate better.", "several", "last"),
    ]
    note = "The arms read blocks 0 to 3, or 3 alone."
    note += on.pick(" The paper's deep blocks lose our ball.", "")
    name, paper = "extractor-layers", "Table 22"
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], note)
    return ablation(name, paper, on, own_codecs(on, arms), on.pick(arena, table), note)


def bottleneck(on: Setting) -> Experiment:
    cfg = on.baseline.codec
    pool: Changes = {"codec": {"bottleneck": "pool", "channels": cfg.extractor_width}}
    if on.game == TABLE:  # a transformer that is as wide as those tokens, and half as deep
        stack = on.baseline.world.stack
        wide = {"width": cfg.extractor_width, "layers": max(1, stack.layers // 2)}
        pool["world"] = {"stack": wide | {"heads": 3 * stack.heads}}
    shift = round((cfg.extractor_width / cfg.channels) ** 0.5, 1)
    shift *= on.baseline.stages[0].objective.noise_shift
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
    table = [
        within_margin("A random bottleneck trails a learned one by little.", "random", "learned"),
        within_margin("So does PCA.", "pca", "learned"),
        wins("A learned one beats pooling alone.", "learned", "pool"),
        wins("It still does when the noise is shifted.", "learned", "pool, shifted"),
    ]
    narrow = on.pick(
        NARROW.format(arms="the pooled latents") + "The paper's fit within its width.",
        "The pooled arms have a transformer as wide as their tokens, and half as deep.",
    )
    note = "The noise is shifted by the root of the ratio of channels."
    return shortened(
        ablation(
            "bottleneck", "Table 4", on, own_codecs(on, arms), on.pick(arena, table), narrow, note
        )
    )


def latent_rate(on: Setting) -> Experiment:
    base = on.baseline
    full = {
        "codec": {"time_stride": 1, "decoder": {"window": 2 * base.codec.decoder.window}},
        "codec_stage": {"latents": 2 * base.codec_stage.latents},
        "world": {"stack": {"window": 2 * base.world.stack.window}},
    }
    full |= training(latents=2 * base.stages[0].latents)
    sharp = sharper("The full rate reconstructs better.", "20 Hz", "10 Hz")
    arena = [
        sharp,
        about_as_good("Half the rate costs generation nothing.", "10 Hz", "20 Hz"),
        about_as_good("The same in motion.", "10 Hz", "20 Hz", "clips"),
    ]
    table = [
        within_margin("Half the rate costs generation nothing.", "10 Hz", "20 Hz"),
    ]
    arms = {"10 Hz": BASELINE, "20 Hz": Arm(recipe=full)}
    note = "Both see as many seconds."
    name, paper = "latent-rate", "Table 5"
    if on.codecs_alone:
        return of_codecs(name, paper, on, arms, [sharp], note)
    return ablation(name, paper, on, own_codecs(on, arms), on.pick(arena, table), note)


def compression_placement(on: Setting) -> Experiment:
    cfg = on.baseline.codec
    time = {"time_fold": 2, "decoder": {"window": 2 * cfg.decoder.window}}
    width = on.baseline.world.stack.width
    most = on.pick(8 * cfg.channels, min(8 * cfg.channels, width))
    arms = {
        "codec": BASELINE,
        "time in world": codec(channels=2 * cfg.channels, **time),
        "both in world": codec(channels=most, space_fold=2, **time),
    }
    arena = [
        about_as_good("Time can be compressed in the world model.", "time in world", "codec"),
        about_as_good("Or in the codec.", "codec", "time in world"),
        *generates_better("Space belongs in the codec.", "codec", "both in world"),
    ]
    table = [
        wins("Space belongs in the codec.", "codec", "both in world"),
        within_margin("Time can be compressed in the world model.", "time in world", "codec"),
    ]
    finer = {"extractor_size": [2 * cfg.extractor_patch * n for n in cfg.grid], "space_stride": 2}
    note = "Every arm's extractor has 2×2 patches for each token, so there is space to compress."
    narrow = on.pick(
        NARROW.format(arms="the tokens of 'both in world' may") + "The paper's fit.",
        f"A token of 'both in world' has {most} channels, so that it fits the transformer.",
    )
    arms = own_codecs(on, arms)
    name, base = "compression-placement", {"codec": finer | LEARNED["codec"]}
    return shortened(
        ablation(name, "Table 23", on, arms, on.pick(arena, table), note, narrow, base=base)
    )
