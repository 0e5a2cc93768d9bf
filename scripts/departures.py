"""Measure each departure from the paper: set it back to the paper's value, and train again.

    python scripts/departures.py codec --data FOLDER
    python scripts/departures.py world --data FOLDER

The runs are short and have one seed, so a second seed of the baseline shows what is chance.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro

import miralib
from miralib.book.inside import encode, velocity
from miralib.codec import Codec
from miralib.config import changed
from miralib.data import Dataset
from miralib.device import training_dtype
from miralib.markdown import markdown_table, table_row
from miralib.metrics import ball_kept, psnr
from miralib.metrics.clips import CONTEXT, HORIZON, predict, reconstruct, unseen_clip
from miralib.training import load_recipe
from miralib.training.codec import train_codec
from miralib.training.latents import cache_latents
from miralib.training.world import train_world
from miralib.world import WorldModel, flow

Arm = tuple[dict[str, Any], dict[str, Any]]  # changes to the network, and to its training
BOTH: dict[str, Arm] = {
    "Baseline": ({}, {}),
    "Baseline, another seed": ({}, {"fit": {"seed": 1}}),
    "`muon` off": ({}, {"fit": {"muon": False, "learning_rate": 2e-3}}),
    "`place_embedding` off": ({"place_embedding": False}, {}),
}
# The baseline is the shipped recipe at a size for a CPU, and the paper's way: with no guide.
DECODER = {"width": 128, "layers": 4, "heads": 4, "kv_heads": 4, "time_every": 4}
NETWORK = {"stack": {"width": 128, "layers": 4}, "predict": "velocity"}
FIT = {
    "batch": 2,
    "warmup": 20,
    "decay": 0.5,
    "final_rate": 0.05,
    "weight_decay": 0.02,
    "ema": 0.99,
}
OBJECTIVE = {
    "noise_shift": 2,
    "ball_weight": 3,
    "guided": 0,
    "spoiled_views": 0,
    "loss_on": "velocity",
}
CODEC: dict[str, Arm] = BOTH | {
    "`blocks` 6 to 12": ({"blocks": (6, 7, 8, 9, 10, 11, 12)}, {}),
    "`ball_weight`, `car_weight` 1": ({}, {"loss": {"ball_weight": 1, "car_weight": 1}}),
    "`l2_weight` 0": ({}, {"loss": {"l2_weight": 0}}),
    "`latent_noise` 0": ({}, {"loss": {"latent_noise": 0}}),
    "Perceptual weights 1": ({}, {"loss": {"perceptual_weight": 1, "dino_weight": 1}}),
    "`perceptual_frames` 0.25": ({}, {"loss": {"perceptual_frames": 0.25}}),
}
WORLD: dict[str, Arm] = BOTH | {
    "`previous` 0": ({"previous": 0}, {}),
    "`previous` 1": ({"previous": 1}, {}),
    "`own_keys` off": ({"own_keys": False}, {}),
    "`modulate_attention` off": ({"stack": {"modulate_attention": False}}, {}),
    "`noise_shift` 1": ({}, {"objective": {"noise_shift": 1}}),
    "`ball_weight` 1": ({}, {"objective": {"ball_weight": 1}}),
    "`previous_noise` 0": ({}, {"objective": {"previous_noise": 0}}),
    "`absent_clips` 0": ({}, {"objective": {"absent_clips": 0, "absent_steps": 0.1}}),
    "`skip_replays` off": ({}, {"skip_replays": False}),
}


def codec_rows(data: Dataset, steps: int, clips: int, dtype: torch.dtype) -> Iterator[list[str]]:
    recipe, shipped = load_recipe("shipped"), miralib.load(device="cpu", guide=False)
    tests = [unseen_clip(seed, 2, shipped.size) for seed in range(clips)]
    frames = np.concatenate([clip.frames for clip in tests])
    masks = np.concatenate([clip.masks for clip in tests])
    yield ["Codec", "PSNR (dB)", "Ball kept"]
    for name, (network, training) in CODEC.items():
        stage = changed(recipe.codec_stage, {"fit": {"steps": steps, "batch": 4, "warmup": 20}})
        stage = changed(stage, training)
        torch.manual_seed(stage.fit.seed)
        codec = Codec(changed(changed(recipe.codec, {"decoder": DECODER}), network))
        train_codec(codec, data, stage, dtype=dtype)
        shown = reconstruct(replace(shipped, codec=codec), frames)
        kept = np.nanmean(ball_kept(shown, frames, masks))
        yield [name, f"{psnr(shown, frames).mean():.1f}", f"{kept:.0%}"]


def world_rows(data: Dataset, steps: int, clips: int, dtype: torch.dtype) -> Iterator[list[str]]:
    recipe, shipped = load_recipe("shipped"), miralib.load(device="cpu", guide=False)
    small = changed(recipe.world, NETWORK)
    files = cache_latents(shipped.codec, data, dtype)
    tests = [unseen_clip(seed, CONTEXT + HORIZON, shipped.size) for seed in range(clips)]
    z, keys = map(torch.cat, zip(*(encode(shipped, clip) for clip in tests), strict=True))
    yield ["World model", "PSNR at 0.5 s (dB)", "Flow loss"]
    for name, (network, training) in WORLD.items():
        base = {"fit": FIT | {"steps": steps}, "objective": OBJECTIVE, "skip_replays": True}
        stage = changed(changed(recipe.stages[0], base | {"own_past": 0}), training)
        torch.manual_seed(stage.fit.seed)
        world = WorldModel(changed(small, network), shipped.codec.cfg)
        train_world(world, files, stage, dtype=dtype)
        model = replace(shipped, world=world.requires_grad_(False))
        db = [psnr(predict(model, c, c.keys, CONTEXT, 0)[:, -1], c.frames[:, -1]) for c in tests]
        torch.manual_seed(0)  # every arm meets the same noise
        error = flow.flow_matching_error(velocity(model, z, keys), z, torch.rand(z.shape[:2]))
        yield [name, f"{np.mean(db):.2f}", f"{error[:, 1:].mean():.3f}"]


def main(part: Literal["codec", "world"], /, data: Path, steps: int = 300, clips: int = 12) -> None:
    """Print a Markdown table."""
    rows = codec_rows if part == "codec" else world_rows
    dtype = training_dtype("auto", torch.device("cpu"))
    for number, row in enumerate(rows(miralib.open_dataset(data), steps, clips, dtype)):
        print(table_row(row) if number else markdown_table(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
