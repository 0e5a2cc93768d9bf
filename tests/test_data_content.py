"""Data is known by its content, and a run that knew it only by its sizes still goes on."""

import json
import shutil
import sys
from contextlib import suppress

import pytest
import tiny
from test_import import take

from miralib import MiraError, load, open_dataset
from miralib.config import changed
from miralib.data import content, generate
from miralib.data.importer import import_videos
from miralib.training import load_recipe, train
from miralib.training.identity import as_in_version_1, data_identity
from miralib.training.loop import OutOfTime

pytestmark = pytest.mark.usefixtures("seeded", "home")


def go(dino, out, data, **rest):
    changes = tiny.recipe(dino)
    changes["stages"] = changes["stages"][:1]
    changes["world"]["players"] = 1
    recipe = changed(load_recipe("smoke"), changes | {"guide": None})
    train(recipe, out, data=data, device="cpu", precision="fp32", **rest)
    return load(out, "cpu").world


def test_one_video_with_two_logs_trains_two_models(tmp_path, dino):
    one, other = (
        import_videos(take(tmp_path / key, f"time,{key}\n0.2,1\n"), tmp_path / f"data {key}")
        for key in "WA"
    )
    assert one.outline() == other.outline()
    assert not tiny.same_weights(go(dino, tmp_path / "1", one), go(dino, tmp_path / "2", other))
    with pytest.raises(MiraError, match="other settings .data was"):
        go(dino, tmp_path / "1", other)


def test_any_byte_counts_and_neither_the_place_nor_the_indexs_layout_does(tmp_path):
    data = import_videos(take(tmp_path / "in", "time,W\n0.9,1\n"), tmp_path / "out")
    copy = shutil.copytree(data.path, tmp_path / "copy")
    index = json.loads((copy / "index.json").read_text())
    (copy / "index.json").write_text(json.dumps(index, indent=1), newline="\r\n")
    assert open_dataset(copy).fingerprint() == data.fingerprint()
    shard = copy / data.matches[0].shard
    shard.write_bytes(shard.read_bytes().replace(b'"W"', b'"A"', 1))
    assert open_dataset(copy).fingerprint() != data.fingerprint()


def test_beyond_the_limit_the_indexs_checksums_stand_for_what_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "READ_BYTES", 1)
    logs = {key: take(tmp_path / key, f"time,{key}\n0.2,1\n") for key in "WA"}
    one, other = (import_videos(source, tmp_path / f"data {key}") for key, source in logs.items())
    assert one.fingerprint() != other.fingerprint()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
def test_a_terabyte_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "READ_BYTES", 1 << 20)
    paths = [tmp_path / name for name in "abcd"]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(1 << 38)
    before = content.files_digest(paths)
    with paths[-1].open("rb+") as file:
        file.seek((1 << 38) * 9 // 10)  # the last of its five blocks
        file.write(b"x")
    assert content.files_digest(paths) != before


def test_the_outline_is_the_identity_that_version_1_gave():
    assert as_in_version_1(data_identity(open_dataset())) == "bf7668ff32ecbf98"


def test_a_run_of_version_1_goes_on_with_its_data_and_no_other(tmp_path, dino, monkeypatch):
    data = generate(tmp_path / "data", 1, 1, size=tiny.SIZE, workers=1)
    out = tmp_path / "old"
    with monkeypatch.context() as patch:
        for module in ("codec", "latents", "run"):
            name = f"miralib.training.{module}.data_identity"
            patch.setattr(name, lambda data: as_in_version_1(data_identity(data)))
        while not (out / "checkpoints/single.safetensors").exists():
            with suppress(OutOfTime):
                go(dino, out, data, minutes=1e-9)
    with pytest.raises(MiraError, match="other settings .data was"):
        go(dino, out, generate(tmp_path / "other", 1, 1, seed=1, size=tiny.SIZE, workers=1))
    assert tiny.same_weights(go(dino, out, data), go(dino, tmp_path / "new", data))
