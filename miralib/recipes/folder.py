"""The folder of a run: what may be trained into it, and what a user's hand has changed there."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from miralib.config import parse
from miralib.data.index import INDEX
from miralib.errors import MiraError
from miralib.formats import MODEL, RECIPE
from miralib.model import CONFIG, Model
from miralib.recipes.recipe import Recipe
from miralib.store import read_json, read_settings, write_json
from miralib.stream import Sampling
from miralib.training.stages import CHECKPOINTS, STAGES

RECORD = "recipe.json"  # in the folder, and a copy in STAGES by which edits are told


def check_folder(out: Path, trains_codec: bool) -> None:
    """Refuse a run that would overwrite a model, a dataset's files, or a world model's codec."""
    folders = [folder for folder in (out / CHECKPOINTS, out / STAGES) if folder.is_dir()]
    if (out / CONFIG).exists() and not folders:
        raise MiraError(f"{out} holds a model that was not trained there. Choose another folder.")
    if (out / INDEX).exists() and not folders:
        raise MiraError(f"{out} holds a dataset. Choose another folder for the model.")
    begun = {path.stem for folder in folders for path in folder.glob("*.safetensors")}
    if trains_codec and begun and "codec" not in begun:
        raise MiraError(
            f"The world model in {out} needs its codec. "
            f"Bring {STAGES}/codec.safetensors too, or choose another folder."
        )
    _stored_sampling(out)  # a slip in an edit is better found now than after the training


def save_run(model: Model, recipe: Recipe, out: Path) -> None:
    """Save the model and its recipe, but for a `sampling` or a recipe.json that a user wrote."""
    record, copy = out / RECORD, out / STAGES / RECORD
    earlier = None  # the recipe that the model in the folder was trained by
    if (out / CONFIG).exists():
        earlier = _whole_recipe(copy if copy.exists() else record)
    if edits := _edits(_stored_sampling(out), (earlier or recipe).sampling):
        print(f"Keeping your changes to `sampling` in {out / CONFIG}: {edits}")
    replace(model, sampling=replace(model.sampling, **edits)).save(out)

    if copy.exists():
        untouched = not record.exists() or record.read_bytes() == copy.read_bytes()
    else:  # 0.1.0 kept no copy
        untouched = not record.exists() or earlier is not None
    if untouched:
        write_json(record, asdict(recipe), RECIPE)
    else:
        print(f"Leaving your {record} as it is. The whole recipe is in {copy}")
    write_json(copy, asdict(recipe), RECIPE)


def _whole_recipe(path: Path) -> Recipe | None:
    """None unless the file has a version and every setting, as one that `train` wrote has."""
    try:
        return parse(Recipe, read_json(path, format=RECIPE), path)
    except MiraError:
        return None


def _stored_sampling(out: Path) -> Sampling | None:
    path = out / CONFIG
    if not path.exists():
        return None
    return parse(Sampling, read_settings(path, format=MODEL).get("sampling"), f"{path}, `sampling`")


def _edits(stored: Sampling | None, trained: Sampling) -> dict[str, Any]:
    found = asdict(stored or trained)
    return {name: value for name, value in found.items() if value != getattr(trained, name)}
