"""Copy the shipped arms of an experiment into the package, from the cache of its recording."""

from typing import Any, Literal

import tyro

from miralib.agents.policy import SHIPPED, save_policy
from miralib.experiments import arm_model
from miralib.experiments.paper import define
from miralib.experiments.shipped import ARMS, FOLDER
from miralib.game import TABLE
from miralib.model import save_weights


def ship(name: Literal["forcing", "agent"], /) -> None:
    experiment = define(name, game=TABLE)
    if name == "agent":
        for arm, path in SHIPPED.items():
            agent: Any = arm_model(experiment, arm)
            save_policy(agent.policy, path)
        return
    first, second = (arm_model(experiment, arm) for arm in ARMS)
    first.save(FOLDER)
    save_weights(second.world, FOLDER / f"{ARMS[1]}.safetensors")


if __name__ == "__main__":
    tyro.cli(ship)
