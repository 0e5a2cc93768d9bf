"""Train the small networks that ship with the other papers' modules, into miralib/weights/papers.

`memory` and `intentions` are seed 0 of their experiments at `cpu` scale, and share their cache.
They need `pose` and `motion-critic`. Stop it at any time, and run it again to go on.
"""

from typing import Literal

import tyro

from miralib import load
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import define
from miralib.experiments.paper.others import memory
from miralib.experiments.paper.others.common import schedule
from miralib.experiments.plan import jobs
from miralib.extras import WEIGHTS, save_network
from miralib.files import home
from miralib.intentions.critics import train_critic
from miralib.memory.poses import fit_probe
from miralib.reward.jepa import train_jepa

Name = Literal["pose", "motion-critic", "small-jepa", "memory", "intentions"]
ARMS = {"memory": "retrieval", "intentions": "self-play"}


def main(names: list[Name], /) -> None:
    model = load(guide=False)
    for name in names:
        path, out = WEIGHTS / f"{name}.safetensors", home() / "runs" / name
        if name == "pose":
            tracks = memory.stage("cpu").tracks(model.codec)
            save_network(fit_probe(tracks["z"], tracks["poses"]), path, model.codec)
        elif name == "motion-critic":
            save_network(train_critic(out, schedule("cpu", 2000, 12, 0.002), 96), path)
        elif name == "small-jepa":
            save_network(train_jepa(out, schedule("cpu", 1500, 8, 0.001), 96), path)
        else:
            experiment = define(name).only([ARMS[name]])
            ExperimentCache(model).subject(jobs(experiment, model, 0)[ARMS[name]][0]).save(path)


if __name__ == "__main__":
    tyro.cli(main)
