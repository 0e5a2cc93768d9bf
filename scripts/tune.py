"""Compare ways to train the world model, by held-out loss after the same arithmetic.

    python scripts/tune.py --data FOLDER

Each arm changes one thing in the first stage of the `cpu` recipe, and gets as many updates as fit
the budget. The optimiser's own matrix products count towards it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import miralib
from miralib.book.inside import encode
from miralib.config import changed
from miralib.markdown import markdown_table, table_row
from miralib.metrics.clips import unseen_clip
from miralib.training import load_recipe
from miralib.training.latents import cache_latents
from miralib.training.world import WorldStage, train_world
from miralib.world import WorldModel, flow

# Spelt out, so that the table means the same when the recipe takes over a winner.
BASELINE = {
    "latents": 4,
    "fit": {
        "batch": 16,
        "muon": True,
        "learning_rate": 0.003,
        "warmup": 20,
        "decay": 0.5,
        "final_rate": 0.05,
    },
    "objective": {"noise_shift": 2, "logit_normal": False},
}
ARMS: dict[str, dict[str, Any]] = {
    "Baseline": {},
    "Muon, rate 0.006": {"fit": {"learning_rate": 0.006}},
    "Muon, rate 0.012": {"fit": {"learning_rate": 0.012}},
    "AdamW, rate 0.003": {"fit": {"muon": False}},
    "AdamW, rate 0.006": {"fit": {"muon": False, "learning_rate": 0.006}},
    "AdamW, rate 0.012": {"fit": {"muon": False, "learning_rate": 0.012}},
    "`init` normal": {"init": "normal"},
    "`init` zero": {"init": "zero"},
    "Constant rate": {"fit": {"decay": 0}},
    "Decay in the last fifth": {"fit": {"decay": 0.2}},
    "Decay from the start": {"fit": {"decay": 1}},
    "Uniform flow times": {"objective": {"noise_shift": 1}},
    "Logit-normal flow times": {"objective": {"noise_shift": 1, "logit_normal": True}},
    "Clips of 2, batch 32": {"latents": 2, "fit": {"batch": 32}},
    "Clips of 8, batch 8": {"latents": 8, "fit": {"batch": 8}},
    "Batch 8": {"fit": {"batch": 8}},
    "Batch 32": {"fit": {"batch": 32}},
}
CLIPS, LATENTS = 24, 8  # held out: four views of each of the matches with seeds 0 to 23


@torch.no_grad()
def held_out(world: WorldModel, z: torch.Tensor, keys: torch.Tensor) -> float:
    """The flow loss at evenly drawn flow times. Every arm meets the same times and noise."""
    torch.manual_seed(0)
    absent = torch.zeros(z.shape[:3], dtype=torch.bool)

    def v(*point: torch.Tensor) -> torch.Tensor:
        return world(*point, previous=world.shifted(z), keys=keys, absent=absent)

    return flow.flow_matching_error(v, z, torch.rand(z.shape[:2]))[:, 1:].mean().item()


def main(
    data: Path, teraflops: float = 3, seeds: tuple[int, ...] = (0,), arms: tuple[str, ...] = ()
) -> None:
    """Print a Markdown table.

    Args:
        data: A dataset to train on.
        teraflops: The budget of each run.
        seeds: Each arm is run once with each.
        arms: The names of some arms. Join names with "+" to make their changes together.
    """
    recipe, shipped = load_recipe("cpu"), miralib.load(device="cpu", guide=False)
    files = cache_latents(shipped.codec, miralib.open_dataset(data))
    clips = [encode(shipped, unseen_clip(seed, 2 * LATENTS, shipped.size)) for seed in range(CLIPS)]
    z, keys = (torch.cat(torch.cat(part).split(1, 2)) for part in zip(*clips, strict=True))

    def trained(stage: WorldStage, init: str, steps: int, seed: int) -> WorldModel:
        torch.manual_seed(seed)
        cfg = changed(recipe.world, {"players": 1, "stack": {"init": init}})
        world = WorldModel(cfg, shipped.codec.cfg)
        train_world(world, files, replace(stage, fit=replace(stage.fit, steps=steps, seed=seed)))
        return world

    print(markdown_table(["Arm", "Updates", "Held-out loss", "By seed"]))
    for name in arms or ARMS:
        stage, init = changed(recipe.stages[0], BASELINE), "uniform"
        for part in name.split("+"):
            changes = dict(ARMS[part])
            init = changes.pop("init", init)
            stage = changed(stage, changes)
        with FlopCounterMode(display=False) as counter:
            trained(stage, init, 1, 0)
        steps = round(teraflops * 1e12 / counter.get_total_flops())
        losses = [held_out(trained(stage, init, steps, seed), z, keys) for seed in seeds]
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(table_row([name, steps, f"{np.mean(losses):.3f}", each]), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
