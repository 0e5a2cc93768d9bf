"""Changing a recipe, and what `train` leaves alone or refuses in a user's folders."""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import tiny

import miralib
from miralib import MiraError, cli
from miralib.config import changed
from miralib.data import generate, open_dataset
from miralib.data.importer import import_videos
from miralib.data.video import write_video
from miralib.files import PACKAGE
from miralib.recipes import changed_recipe, load_recipe, train

pytestmark = pytest.mark.usefixtures("home")


def test_a_file_changes_one_stage_by_its_name(tmp_path):
    stages = {"*": {"latents": 7}, "multi": {"latents": 5, "fit": {"steps": 9}}, "distil": None}
    (tmp_path / "mine.json").write_text(json.dumps({"stages": stages}))
    single, multi, _ = load_recipe("cpu").stages
    assert load_recipe("cpu", tmp_path / "mine.json").stages == (
        replace(single, latents=7),
        replace(multi, latents=5, fit=replace(multi.fit, steps=9)),
    )


def test_a_list_of_stages_replaces_them_all():
    only = {"name": "multi", "players": 4, "latents": 2, "fit": {"steps": 1, "batch": 1}}
    (stage,) = changed_recipe(load_recipe("cpu"), {"stages": [only]}).stages
    assert stage.fit.learning_rate == 1e-4 and not stage.skip_replays


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"mutli": {}}, "no stage 'mutli'.*'multi'"),
        ({"multi": 3}, "stages.multi"),
        ({"*": None}, r"stages\.\*"),
        ({"multi": {"fit": {"step": 1}}}, "stage 'multi'.*fit.step"),
    ],
)
def test_a_bad_change_to_a_stage_is_named(stages, message):
    with pytest.raises(MiraError, match=message):
        changed_recipe(load_recipe("cpu"), {"stages": stages})


@pytest.mark.parametrize("scale", ["smoke", "gpu"])
def test_a_recipe_repeats_nothing_of_its_parent(scale):
    own = json.loads((PACKAGE / "recipes" / f"{scale}.json").read_text())
    parent = json.loads(json.dumps(asdict(load_recipe(own.pop("parent")))))
    parent["stages"] = {stage["name"]: stage for stage in parent["stages"]}
    del own["format_version"]

    def repeats(new, old):
        if isinstance(new, dict) and isinstance(old, dict):
            return any(repeats(value, old[name]) for name, value in new.items())
        return new == old

    assert not repeats(own, parent)


@pytest.mark.parametrize(
    ("stored", "trained"),
    [((48, 80), (48, 80)), ((50, 90), (48, 80)), ((64, 112), (64, 112)), ((144, 256), (64, 112))],
)
def test_imported_views_are_never_enlarged(stored, trained, tmp_path):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in" / "a.mp4", np.zeros((4, *stored, 3), np.uint8))
    (tmp_path / "in" / "a.jsonl").write_text('{"keys": ["W"]}\n' * 4)
    import_videos(tmp_path / "in", tmp_path / "data", size=stored)
    codec = load_recipe("cpu", data=open_dataset(tmp_path / "data")).codec
    assert (codec.size, codec.grid) == (trained, (trained[0] // 16, trained[1] // 16))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), 1, 1, size=tiny.SIZE, workers=1)


@pytest.fixture(scope="module")
def changes(dino):
    small = tiny.recipe(dino)
    return small | {"stages": [small["stages"][1] | {"critic": None}]}


@pytest.fixture(scope="module")
def recipe(changes):
    return changed(load_recipe("smoke"), changes)


def test_a_recipe_that_was_written_by_hand_is_left_alone(changes, recipe, data, tmp_path):
    mine = tmp_path / "recipe.json"
    mine.write_text(json.dumps(changes))
    for _ in range(2):
        cli.main(f"train --scale smoke --data {data.path} --recipe {mine} --out {tmp_path}".split())
        assert mine.read_text() == json.dumps(changes)
    assert load_recipe("cpu", tmp_path / "stages" / "recipe.json") == recipe


@pytest.mark.parametrize("older", [False, True])
def test_a_second_run_keeps_edits_and_takes_the_recipes_news(recipe, data, older, tmp_path):
    train(recipe, tmp_path, data=data)
    if older:  # as 0.1.0 left it
        (tmp_path / "stages" / "recipe.json").unlink()
    stored = json.loads((tmp_path / "model.json").read_text())
    stored["sampling"]["steps"] = 5
    (tmp_path / "model.json").write_text(json.dumps(stored))
    newer = changed(recipe, {"sampling": {"knee": 0.25}})
    for _ in range(2):
        train(newer, tmp_path, data=data)
        assert miralib.load(tmp_path).sampling == replace(newer.sampling, steps=5)
    assert load_recipe("cpu", tmp_path / "recipe.json") == newer

    edited = (tmp_path / "recipe.json").read_text().replace('"knee": 0.25', '"knee": 0.75')
    (tmp_path / "recipe.json").write_text(edited)
    train(newer, tmp_path, data=data)
    assert (tmp_path / "recipe.json").read_text() == edited


def test_a_datasets_folder_is_not_trained_into(recipe, data, tmp_path):
    folder = shutil.copytree(data.path, tmp_path / "data")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(MiraError, match="holds a dataset"):
        train(recipe, folder, data=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "longer", [{"latents": 10}, {"critic": {"sampling": {"steps": 1}, "life": 10}}]
)
def test_episodes_that_are_too_short_are_refused_before_the_codec(recipe, data, longer, tmp_path):
    with pytest.raises(MiraError, match="stage 'multi': it needs 22 frames.*longest has 20"):
        train(changed_recipe(recipe, {"stages": {"multi": longer}}), tmp_path / "out", data=data)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damage", [lambda x: x[:-99], lambda x: x[:-999] + bytes(999)])
def test_damaged_latents_are_made_again(recipe, data, damage, tmp_path, home):
    longest = changed_recipe(recipe, {"stages": {"multi": {"latents": 9}}})
    train(longest, tmp_path / "a", data=data)
    (cached,) = (home / "latents").rglob("*.safetensors")
    whole = cached.read_bytes()
    cached.write_bytes(damage(whole))
    train(longest, tmp_path / "b", data=data)
    assert cached.read_bytes() == whole != damage(whole)


def test_spoiled_views_need_two_clips():
    with pytest.raises(MiraError, match="batch of 2"):
        changed_recipe(
            load_recipe("smoke"), {"stages": {"*": {"objective": {"spoiled_views": 0.2}}}}
        )
