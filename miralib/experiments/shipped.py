"""The first seed of both arms of `forcing` on the table, which ship so that anyone can drive them.

They share a codec and an opening. So the folder is the first arm's model, with the other's world
model beside it.
"""

from dataclasses import replace

from miralib.config import changed
from miralib.errors import MiraError
from miralib.experiments.paper import define
from miralib.game import TABLE
from miralib.loading import load, shipped
from miralib.model import Model, load_weights

EXPERIMENT, ARMS = "forcing", ("diffusion", "teacher")
FOLDER = shipped(TABLE) / EXPERIMENT


def shipped_arm(experiment: str, arm: str, device: str = "auto") -> Model:
    """The model that was scored as seed 0 of that arm of the table. Nothing is trained."""
    if experiment != EXPERIMENT or arm not in ARMS:
        raise MiraError(
            f"Only the arms {' and '.join(ARMS)} of {EXPERIMENT} on the table are shipped. "
            "Any other must be trained."
        )
    model = load(FOLDER, device)
    if arm == ARMS[0]:
        return model
    load_weights(model.world, FOLDER / f"{arm}.safetensors")
    sampling = define(EXPERIMENT, game=TABLE).arms[arm].sampling
    return replace(model, sampling=changed(model.sampling, sampling))
