"""Copy the arms of `forcing` into the package, from the cache in which they were recorded."""

from miralib.experiments import arm_model
from miralib.experiments.paper import define
from miralib.experiments.shipped import ARMS, EXPERIMENT, FOLDER
from miralib.game import TABLE
from miralib.model import save_weights

if __name__ == "__main__":
    first, second = (arm_model(define(EXPERIMENT, game=TABLE), arm) for arm in ARMS)
    first.save(FOLDER)
    save_weights(second.world, FOLDER / f"{ARMS[1]}.safetensors")
