"""The rehearsal of `scripts/node.py`, on an imitation of a bare machine with no network."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata, util
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import miralib
from miralib.codec import resnet, to_pixels
from miralib.codec.extractor import Extractor
from miralib.codec.pixels import for_imagenet
from miralib.errors import MiraError
from miralib.store import read_json
from miralib.training import load_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a bundle is for Linux")
SCRIPTS = Path(__file__).parents[1] / "scripts"
PYTHON = "{}.{}".format(*sys.version_info)
NO_NETWORK = """\
import os, sys

def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        os.write(2, b"This machine has no network.")
        os._exit(99)

sys.addaudithook(refuse)
"""


def script(name):
    spec = util.spec_from_file_location(name, SCRIPTS / f"{name}.py")
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "bundle.zip"
    script("bundle").main(path, PYTHON, platform.machine())
    return path


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An interpreter with torch, transformers, numba and what they require, and no more."""
    folder = tmp_path_factory.mktemp("machine")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (site / "no_network.py").write_text(NO_NETWORK)
    (site / "no_network.pth").write_text("import no_network\n")
    wanted, seen = [Requirement(name) for name in ("torch", "transformers", "numba")], set()
    for need in wanted:
        if (key := (canonicalize_name(need.name), *need.extras)) in seen:
            continue
        seen.add(key)
        package = metadata.distribution(need.name)
        for more in map(Requirement, package.requires or []):
            if not more.marker or any(more.marker.evaluate({"extra": x}) for x in ["", *key[1:]]):
                wanted.append(more)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists() and not top.startswith(("pydantic", "annotated_types")):
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def node(python, machine, *arguments):
    """Run the command with `machine` as its only writable folder."""
    machine.mkdir(exist_ok=True)
    env = {"HOME": str(machine), "PATH": os.defpath, "OMP_NUM_THREADS": "1"}
    command = [python, SCRIPTS / "node.py", *arguments]
    return subprocess.run(command, cwd=machine, env=env, capture_output=True, text=True)


def test_the_imitation_lacks_what_a_bare_machine_lacks(python):
    names = "av PIL timm torchvision lpips matplotlib IPython pip pydantic tyro einops RocketSim"
    code = f"import importlib.util as u; print([n for n in {names.split()} if u.find_spec(n)])"
    assert subprocess.check_output([python, "-I", "-c", code], text=True).strip() == "[]"
    code = "import sys; sys.audit('socket.connect', None, None)"
    assert subprocess.run([python, "-c", code], capture_output=True).returncode == 99


def test_a_bare_machine_trains_a_model_and_another_takes_over(bundle, python, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    (tmp_path / "short.json").write_text('{"data": {"seconds": 1}}')
    command = bundle, "--scale", "smoke", "--recipe", tmp_path / "short.json", "--out", "run"
    stopped = node(python, first, *command, "--minutes", "1e-9")
    assert stopped.returncode == 75, stopped.stderr
    assert "step 1 of 6 in codec. Run the same command again" in stopped.stdout
    finished = node(python, first, *command)
    assert finished.returncode == 0, finished.stderr
    assert not [*first.rglob("*.tar"), *first.rglob("*.mp4")]

    (second / "run/stages").mkdir(parents=True)
    for name in ("codec", "multi"):
        shutil.copy(first / f"run/stages/{name}.safetensors", second / "run/stages")
    carried = node(python, second, *command)
    assert carried.returncode == 0, carried.stderr
    left = sorted(path.name for path in (second / "run/checkpoints").iterdir())
    assert left == ["distil.lock", "distil.safetensors"]
    for name in ("codec.safetensors", "world.safetensors", "opening.safetensors", "model.json"):
        assert (first / "run" / name).read_bytes() == (second / "run" / name).read_bytes()

    model, clip = miralib.load(second / "run", "cpu"), miralib.open_dataset().clip(0, 0, 4)
    assert model.codec.cfg == load_recipe("smoke").codec  # and so names no path
    assert model.codec.cfg.extractor == "facebook/dinov2-small"
    for stream in (model.start(), model.stream(clip.frames, clip.keys)):
        assert stream.step(clip.keys[:, -1]).shape == (4, 2, 64, 112, 3)
    assert "critic" in read_json(second / "run/history/distil.json")["steps"][-1]
    ship = script("ship")
    ship.shipped = lambda game: tmp_path / game
    ship.main(second / "run")
    assert miralib.load(tmp_path / "arena").world.cfg == model.world.cfg


def test_the_bundle_is_small_and_its_networks_see_what_the_whole_ones_do(
    bundle, tmp_path, monkeypatch
):
    import timm

    assert bundle.stat().st_size < 18e6
    with ZipFile(bundle) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name[:4] == "hub/"])
    pixels = to_pixels(torch.from_numpy(miralib.open_dataset().clip(0, 30, 1).frames[:, 0]))
    cfg, images = load_recipe("gpu").codec, for_imagenet(pixels)

    @torch.no_grad()
    def features():
        dino = Extractor(cfg.extractor, cfg.blocks, cfg.extractor_size)
        return [*dino(pixels), *resnet.pretrained_trunk()(images)]

    whole = features()
    published = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    assert all(map(torch.equal, whole[-3:], published(images)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for cut, full in zip(features(), whole, strict=True):
        assert 0 < (cut - full).norm() / full.norm() < 2e-3


def test_a_bundle_that_does_not_suit_is_refused(bundle, python, tmp_path):
    (tmp_path / "cut.zip").write_bytes(bundle.read_bytes()[:100_000])
    about = {"format_version": 1, "python": "3.4", "machine": platform.machine()}
    for name, content in [("old", about), ("newer", about | {"format_version": 2})]:
        with ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("bundle.json", json.dumps(content))
    for name, cause in [
        ("cut", "is damaged"),
        ("old", f"--python {PYTHON}"),
        ("newer", "Make it again"),
        ("absent", "No such file"),
    ]:
        refused = node(python, tmp_path / "machine", tmp_path / f"{name}.zip")
        assert refused.returncode == 1 and cause in refused.stderr
        assert "Traceback" not in refused.stderr and not any((tmp_path / "machine").iterdir())


def test_a_bundle_that_cannot_be_made_leaves_nothing(bundle, tmp_path, dino):
    make, out, changes = script("bundle").main, tmp_path / "new" / "b.zip", tmp_path / "r.json"
    for path, python, recipe, cause in [
        (bundle, PYTHON, {}, "exists already"),
        (out, "three", {}, "such as 3.12"),
        (out, PYTHON, {"codec_stage": {"loss": {"perceptual": "lpips"}}}, "LPIPS"),
        (out, PYTHON, {"codec": {"extractor": dino}}, "is a folder"),
    ]:
        changes.write_text(json.dumps(recipe))
        with pytest.raises(MiraError, match=cause):
            make(path, python, recipe=changes)
    assert not list(out.parent.glob("*"))


def test_a_bundle_holds_each_extractor_of_its_experiments_as_deep_as_it_is_read(
    tmp_path, monkeypatch
):
    packing, asked = script("bundle"), {}
    monkeypatch.setattr(packing, "extractor", lambda name, deep: asked.update({name: deep}) or ())
    monkeypatch.setattr(packing, "model", lambda *_: ())
    monkeypatch.setattr(packing, "packages", lambda *_: ())
    packing.main(tmp_path / "b.zip", experiments=("extractor-layers-codec", "extractor-choice"))
    others = {"facebook/dinov2-base": 1, "google/vit-base-patch16-224": 1}
    assert asked == {"facebook/dinov2-small": 3, **others}
