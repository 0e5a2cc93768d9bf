"""The papers' own numbers, under the names of our nearest arms and scores.

Their networks, games and sizes are not ours, so only their order and their ratios compare.
"""

from typing import NamedTuple

from miralib.experiments.definition import CONTROLS, Claim
from miralib.experiments.paper.ablation import CODEC
from miralib.experiments.paper.table import OBEYS, PROBE, QUALITY
from miralib.game import ARENA, TABLE

MEASURES = {
    "codec_psnr": "PSNR",
    "codec_ssim": "SSIM",
    "codec_frames": "rFID",
    "codec_clips": "rFVD",
    "frames": "gFID",
    "clips": "gFVD",
    "arr": "ARR",
    "ball_error": "probe error",
    "bots": "PSNR on human play",
    "walker": "PSNR on its walker",
    "repeats": "PSNR on its repeats",
    "aligned": "IAR",
    **{family: f"{family} IAR" for family in ("translation", "rotation", "compound")},
}
# The table's scores against the simulator, and the paper's that each takes the place of.
ON_TABLE = {QUALITY: "frames", OBEYS: "arr", PROBE: "ball_error"}
ON_TABLE |= {same: same for same in ("codec_psnr", "bots", "walker", "repeats")}
MEASURES |= {ours: MEASURES[theirs] for ours, theirs in ON_TABLE.items()}


class Published(NamedTuple):
    label: str  # what the paper's arm is
    scores: dict[str, float]


def _row(label: str, *values: float) -> Published:
    """A row of a codec's table: PSNR, SSIM, rFID, rFVD, gFID and gFVD."""
    return Published(label, dict(zip(list(MEASURES)[:6], values, strict=True)))


_BASELINE = 29.7, 0.891, 5.4, 38.6, 10.7, 163.1
TABLES = {
    "latent-vs-pixels": {
        "latent": Published("latent", {"frames": 10.7, "clips": 163.1, "arr": 0.91}),
        "pixels": Published("plain pixels", {"frames": 104.9, "clips": 1456.3, "arr": 0.61}),
        "jit": Published("JiT recipe", {"frames": 81.0, "clips": 961.2, "arr": 0.49}),
    },
    "extractor-pretraining": {
        "pretrained": _row("frozen DINOv3-L", *_BASELINE),
        "scratch": _row("from scratch", 32.2, 0.923, 13.1, 23.2, 22.5, 375.0),
        "distilled": _row("with distillation", 31.4, 0.916, 8.8, 26.2, 15.7, 271.5),
    },
    "extractor-choice": {
        "dinov2-small": _row("DINOv3-S", 29.1, 0.880, 7.0, 53.9, 12.3, 190.3),
        "dinov2-base": _row("DINOv3-B", 29.7, 0.891, 5.8, 38.9, 10.9, 178.8),
        "vit-base": _row("EUPE-B", 29.0, 0.876, 6.2, 52.2, 11.4, 180.4),
    },
    "extractor-layers": {
        "several": _row("seven blocks", *_BASELINE),
        "last": _row("the last block", 29.4, 0.887, 7.8, 55.0, 12.2, 172.4),
    },
    "bottleneck": {
        "learned": _row("learned", *_BASELINE),
        "random": _row("random", 28.3, 0.869, 6.6, 65.9, 11.9, 219.9),
        "pca": _row("PCA and pooling", 28.4, 0.869, 6.8, 67.0, 11.7, 182.4),
        "pool": _row("pooling", 29.2, 0.882, 6.0, 46.8, 13.1, 243.4),
        "pool, shifted": Published("with shifted noise", {"frames": 12.7, "clips": 238.1}),
    },
    "latent-rate": {
        "10 Hz": _row("10 Hz", *_BASELINE),
        "20 Hz": _row("20 Hz", 30.6, 0.909, 4.3, 23.0, 10.5, 166.3),
    },
    "compression-placement": {
        "codec": _row("in the codec", *_BASELINE),
        "time in world": _row("time in the world model", 30.6, 0.909, 4.3, 23.0, 10.3, 158.0),
        "both in world": _row("both there", 31.9, 0.926, 3.8, 13.4, 11.8, 214.3),
    },
    "perceptual-losses": {
        "both": _row("LPIPS and P-DINO", *_BASELINE),
        "perceptual": _row("LPIPS", 30.1, 0.899, 10.6, 49.9, 14.4, 175.6),
        "p-dino": _row("P-DINO", 29.8, 0.890, 11.9, 61.4, 16.6, 196.6),
        "none": _row("neither", 30.3, 0.903, 25.0, 72.3, 26.8, 194.1),
    },
    "loss-balancing": {
        "adaptive": _row("adaptive", *_BASELINE),
        "fixed": _row("fixed", 29.1, 0.882, 6.7, 37.7, 11.9, 160.3),
    },
    "decoder-size": {
        "small": _row("Base, 85M", 27.6, 0.842, 8.2, 89.8, 12.5, 201.3),
        "medium": _row("Large, 0.3B", 29.3, 0.882, 5.6, 43.1, 10.5, 169.9),
        "large": _row("XL, 0.45B", *_BASELINE),
    },
    "upsample-placement": {
        "before": _row("before", *_BASELINE),
        "after": _row("after", 27.6, 0.842, 11.6, 125.2, 15.7, 232.2),
    },
    "forcing": {
        "diffusion": Published("diffusion forcing", {"frames": 10.7, "clips": 163.1}),
        "teacher": Published("teacher forcing", {"frames": 32.5, "clips": 944.1}),
    },
    # These two have figures, and the text gives these values of them.
    "multiplayer-budget": {
        "0%, double": Published("from scratch, twice the budget", {"frames": 9.9}),
        "25%, double": Published("25% alone, twice the budget", {"frames": 9.4}),
    },
    "model-scaling": {
        "tiny": Published("100M", {"ball_error": 2130}),
        "large": Published("5B", {"ball_error": 1448}),
    },
    "generalisation": {
        "base": Published("Oasis", {"bots": 18.90, "walker": 10.32, "repeats": 16.76}),
        "walker": Published("WorldMem", {"bots": 13.73, "walker": 15.00, "repeats": 10.44}),
    },
    "intentions": {
        "self-play": Published(
            "AirScape",
            {"aligned": 0.8451, "translation": 0.8444, "rotation": 0.8182, "compound": 0.8727},
        ),
    },
}


def compared(claim: Claim) -> list[tuple[str, str]]:
    """The (arm, score) pairs that a claim compares, without any floor that it takes off."""
    terms = [term for term in claim.terms if term[0] not in CONTROLS[TABLE]]
    return terms if len(terms) > 1 else list(claim.terms)


def table(name: str, game: str) -> dict[str, Published]:
    """The paper's rows for an experiment, under the names of that game's scores."""
    rows = TABLES.get(name.removesuffix(CODEC), {})
    if game != TABLE:
        return rows
    return {
        arm: Published(label, {ours: scores[x] for ours, x in ON_TABLE.items() if x in scores})
        for arm, (label, scores) in rows.items()
    }


def effect(name: str, claim: Claim, game: str = ARENA) -> list[float] | None:
    """The paper's values of what a claim compares, if its text has them all."""
    rows, values = table(name, game), []
    for arm, score in compared(claim):
        if arm not in rows or score not in rows[arm].scores:
            return None
        values.append(rows[arm].scores[score])
    return values


def label(score: str) -> str:
    """The paper's measure that takes the place of our `score`, with its direction."""
    measure = MEASURES[score]
    way = "lower" if measure.endswith(("FID", "FVD", "error")) else "higher"
    return f"{measure} ({way} is better)"


def sign(score: str) -> int:
    """-1 where more of our score is better, and less of the paper's."""
    return -1 if score == QUALITY else 1
