"""What 0.1.0 stored keeps its behaviour, and a damaged file of tensors is never used."""

import hashlib
import json
import shutil

import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import miralib
from miralib.arena import Match
from miralib.codec import to_pixels
from miralib.config import changed
from miralib.data import record
from miralib.errors import MiraError
from miralib.model import SHIPPED
from miralib.store import SUMS, Format, is_intact, read_json, read_tensors, write_tensors
from miralib.training import load_recipe, train
from miralib.training.loop import OutOfTime

pytestmark = pytest.mark.usefixtures("home")
RAW = {"codec": {"normalise_blocks": False}}


def go(recipe, out, **rest):
    return train(recipe, out, device="cpu", precision="fp32", **rest)


@pytest.fixture
def recipe(dino, monkeypatch):
    monkeypatch.setattr("miralib.data.rendered.cores", lambda: 1)
    data = {"matches": 2, "seconds": 1, "render": True}
    return changed(load_recipe("smoke"), tiny.recipe(dino) | {"data": data})


def as_version_1(folder):
    """Rewrite a run's tensors as 0.1.0 wrote them: with no checksums, and no `normalise_blocks`."""
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["miralib"])["header"]
        if header and isinstance(header.get("codec"), dict):
            del header["codec"]["normalise_blocks"]
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"miralib": json.dumps({"format_version": 1, "header": header})})


def same_model(a, b):
    a, b = miralib.load(a, "cpu"), miralib.load(b, "cpu")
    same = tiny.same_weights(a.codec, b.codec) and tiny.same_weights(a.world, b.world)
    return same and a.codec.cfg == b.codec.cfg


def test_upgrades_run_from_the_files_version_on(tmp_path):
    format = Format((lambda c: c | {"x": c["x"] + 1}, lambda c: c | {"x": c["x"] * 10}))
    path = tmp_path / "file.json"
    for version, wanted in ((1, 20), (1.0, 20), ("2", 10), (3, 1)):
        path.write_text(json.dumps({"format_version": version, "x": 1}))
        assert read_json(path, format=format) == {"x": wanted}
    for version in (0, 4, 1.5, True, None):
        path.write_text(json.dumps({"format_version": version, "x": 1}))
        with pytest.raises(MiraError, match="reads up to version 3"):
            read_json(path, format=format)


def test_the_shipped_codec_still_makes_the_latents_that_it_stored_as_its_opening(tmp_path):
    miralib.load(device="cpu").save(tmp_path)
    for folder in (SHIPPED, tmp_path):
        model = miralib.load(folder, "cpu")
        opening, codec = model.opening, model.codec
        clip = record(Match(opening.match_seed, noise=False), 2, model.size)
        with torch.no_grad():
            z = codec.encode(to_pixels(torch.from_numpy(clip.frames)))
        assert not codec.cfg.normalise_blocks
        assert (z[:, 0] - opening.z[0]).abs().mean() < 0.02  # in their standard deviations


def test_new_codecs_normalise_and_a_stored_recipe_does_not(tmp_path):
    assert all(load_recipe(x).codec.normalise_blocks for x in ("smoke", "cpu", "gpu", "paper"))
    assert not load_recipe("cpu", SHIPPED / "recipe.json").codec.normalise_blocks
    (tmp_path / "mine.json").write_text('{"codec": {"channels": 16}}')
    assert load_recipe("cpu", tmp_path / "mine.json").codec.normalise_blocks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_read_as_people_write_it(tmp_path, encoding):
    path, text = tmp_path / "mine.json", '// für Zoë\r\n{"sampling": {"steps": 3, "knee": .5,},}'
    path.write_text(text, encoding)
    sampling = load_recipe("cpu", path).sampling
    assert (sampling.steps, sampling.knee) == (3, 0.5)
    for text, cause in {
        '{"sampling": {"steps": 3}, "sampling": {"knee": 0.5}}': 'Duplicate key "sampling"',
        '{\n"held_out": 0\n"guide": null}': "line 3",
    }.items():
        path.write_text(text, encoding)
        with pytest.raises(MiraError, match=f"mine.json: {cause}"):
            load_recipe("cpu", path)


def test_a_run_that_version_1_began_goes_on_with_the_same_command(recipe, tmp_path):
    whole, stopped, bare = (tmp_path / name for name in ("whole", "stopped", "bare"))
    go(changed(recipe, RAW), whole)
    with pytest.raises(OutOfTime):
        go(changed(recipe, RAW), stopped, minutes=1e-9)
    as_version_1(stopped)
    go(recipe, stopped)
    assert same_model(stopped, whole)

    bare.mkdir()
    shutil.copy(whole / "codec.safetensors", bare)
    as_version_1(bare)
    go(recipe, bare, part="world")
    assert same_model(bare, whole)


def test_any_changed_byte_of_any_kind_of_tensor_is_found(tmp_path):
    kinds = torch.bool, torch.uint8, torch.half, torch.bfloat16, torch.float, torch.long
    tensors = {str(kind): torch.ones(2).to(kind) for kind in kinds}
    tensors |= {"scalar": torch.ones(()), "empty": torch.ones(0, 3)}
    write_tensors(path := tmp_path / "x.safetensors", tensors)
    assert all(x.equal(tensors[name]) for name, x in read_tensors(path)[0].items())
    assert is_intact(path) and not is_intact(tmp_path / "missing.safetensors")
    whole = path.read_bytes()
    for place in range(len(whole) - sum(x.nbytes for x in tensors.values()), len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert not is_intact(path)
        with pytest.raises(MiraError, match="x.safetensors is damaged"):
            read_tensors(path)


@pytest.mark.parametrize("folder", ["checkpoints", "stages"])
def test_training_does_not_go_on_from_zeroed_weights(recipe, tmp_path, folder):
    with pytest.raises(OutOfTime):
        go(recipe, tmp_path, minutes=1e-9)
    if folder == "stages":
        shutil.rmtree(tmp_path / "checkpoints")
    path = tmp_path / folder / "codec.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-3000] + bytes(2000) + data[-1000:])
    with pytest.raises(MiraError, match="codec.safetensors is damaged"):
        go(recipe, tmp_path)


def test_every_shipped_file_has_a_checksum_in_it_or_beside_it():
    for path in SHIPPED.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if "crc32" not in json.loads(file.metadata()["miralib"]):
                line = f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"
                assert line in path.with_name(SUMS).read_text().splitlines()


def test_a_damaged_copy_of_the_shipped_model_is_refused_and_can_be_saved_over(tmp_path):
    for path in filter(lambda x: x.is_file(), SHIPPED.iterdir()):
        shutil.copy(path, tmp_path)
    data = (tmp_path / "world.safetensors").read_bytes()
    (tmp_path / "world.safetensors").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(MiraError, match="world.safetensors is damaged"):
        miralib.load(tmp_path, "cpu")
    tiny.model().save(tmp_path)
    assert miralib.load(tmp_path, "cpu").size == tiny.SIZE
