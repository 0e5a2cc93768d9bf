import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file

import miralib
from miralib import store
from miralib.config import changed, parse
from miralib.device import choose, describe, training_dtype
from miralib.errors import MiraError
from miralib.store import read_tensors, write_tensors
from miralib.stream import Sampling

pytestmark = pytest.mark.usefixtures("seeded")
TENSORS = ["codec.safetensors", "opening.safetensors", "world.safetensors"]
KEYS = np.eye(4, 9, dtype=bool)


@pytest.fixture
def model():
    return tiny.model(context_noise=0.2)


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "new" / "model")
    return tmp_path / "new" / "model"


def edit(folder, change):
    content = json.loads((folder / "model.json").read_text())
    change(content)
    (folder / "model.json").write_text(json.dumps(content))


def test_a_loaded_model_is_the_saved_one_at_16_bits(model, folder):
    assert sorted(path.name for path in folder.iterdir()) == sorted([*TENSORS, "model.json"])
    loaded = miralib.load(str(folder), "cpu", model.runtime.precision)
    for old, new in [(model.codec, loaded.codec), (model.world, loaded.world)]:
        old.load_state_dict({name: x.half() for name, x in old.state_dict().items()})
        assert old.cfg == new.cfg and tiny.same_weights(old, new)
    assert loaded.sampling == model.sampling and loaded.opening[2:] == model.opening[2:]
    assert np.array_equal(loaded.start(3).step(KEYS), model.start(3).step(KEYS))
    assert (loaded.players, loaded.size, loaded.fps) == (4, tiny.SIZE, 20)
    assert repr(loaded).startswith("Model(4 views of 16x24")


def test_saving_again_gives_the_same_files_with_ordinary_permissions(folder, tmp_path):
    miralib.load(folder / "model.json").save(tmp_path / "again")
    for path in folder.iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()
        assert path.stat().st_mode == (folder / "model.json").stat().st_mode


def test_loading_leaves_the_callers_random_numbers_alone(folder):
    state = torch.get_rng_state()
    miralib.load(folder)
    assert torch.equal(torch.get_rng_state(), state)


def test_sampling_may_be_edited(folder):
    before = miralib.load(folder).start().step(KEYS)
    edit(folder, lambda content: content.update(sampling={"steps": 5}))
    model = miralib.load(folder)
    assert model.sampling == Sampling(steps=5) and (model.start().step(KEYS) != before).any()


def test_loading_unpickles_nothing_and_starting_downloads_nothing(folder):
    code = f"""
import sys, torch
seen = []
watched = "pickle.find_class", "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: seen.append(event) if event in watched else None)
torch.load = None
import miralib
models = [miralib.load(path, "cpu") for path in ({str(folder)!r}, None)]
watched = watched[1:]  # Numba keeps the kernels that it has compiled itself in pickles
for model in models:
    assert model.start().step([[0] * 9] * 4).shape[:2] == (4, 2)
print(seen, sorted({{"transformers", "huggingface_hub", "RocketSim"}} & set(sys.modules)))
"""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty")}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.strip() == "[] []", done.stderr


@pytest.mark.parametrize("name", [*TENSORS, "model.json"])
def test_a_newer_format_is_refused_by_name(model, folder, tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 8)
        model.save(tmp_path / "newer")
    (tmp_path / "newer" / name).replace(folder / name)
    version = 10 if name == "model.json" else 8
    with pytest.raises(MiraError, match=f"{name} has format version {version}.*upgrade"):
        miralib.load(folder)


def zero_the_second_half(path):
    """As a download leaves it that reserved the space and then stopped."""
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "half zeros": zero_the_second_half,
    "a list": lambda path: path.write_text("[]"),
    "a pickle": lambda path: path.write_bytes(pickle.dumps({"z": 1})),
    "foreign": lambda path: save_file({"z": torch.zeros(1)}, path),
    "no header": lambda path: save_file({}, path, {"miralib": '{"format_version": 1}'}),
    "odd header": lambda path: save_file({}, path, {"miralib": "[]"}),
    "other tensors": lambda path: write_tensors(path, {"z": torch.zeros(1)}),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [*TENSORS, "model.json"])
def test_a_damaged_file_is_named(folder, name, damage):
    DAMAGE[damage](folder / name)
    with pytest.raises(MiraError, match=name):
        miralib.load(folder)


def test_the_opening_of_another_model_is_refused(folder, tmp_path):
    tiny.model(options={"players": 1}).save(tmp_path / "single")
    (tmp_path / "single" / "opening.safetensors").replace(folder / "opening.safetensors")
    with pytest.raises(MiraError, match="opening.safetensors"):
        miralib.load(folder)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda c: c["world"]["stack"].update(width=32), "world.safetensors do not fit"),
        (lambda c: c["codec"].update(place_embedding=True), "codec.safetensors do not fit"),
        (lambda c: c["sampling"].update(steps=0), "model.json. sampling.steps"),
        (lambda c: c["sampling"].update(stpes=2), "sampling.stpes"),
        (lambda c: c.pop("world"), "world: Field required"),
        (lambda c: c.pop("format_version"), "format version None"),
    ],
)
def test_a_bad_config_is_named(folder, change, cause):
    edit(folder, change)
    with pytest.raises(MiraError, match=cause):
        miralib.load(folder)


def test_a_path_without_a_model_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(MiraError, match="There is no model at"):
            miralib.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    path, x = tmp_path / "x.safetensors", torch.rand(2, 3).T
    write_tensors(path, {"x": x}, {"note": [1]})
    monkeypatch.setattr(store, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        write_tensors(path, {"x": 0 * x})
    tensors, header = read_tensors(path)
    assert torch.equal(tensors["x"], x) and header == {"note": [1]}
    assert list(tmp_path.iterdir()) == [path]


def test_a_changed_config_keeps_the_rest_and_an_error_names_every_fault():
    cfg = changed(tiny.WORLD, {"stack": {"layers": 5}})
    assert (cfg.stack.layers, cfg.stack.width, tiny.WORLD.stack.layers) == (5, 16, 2)
    with pytest.raises(MiraError, match=r"mine.json. steps: .*; knee: .*; colour: "):
        parse(Sampling, {"steps": 1.5, "knee": 2, "colour": 0}, "mine.json")


@pytest.mark.parametrize("gpus, auto", [(0, "cpu"), (1, "cuda")])
def test_auto_is_cuda_or_the_cpu_and_never_mps(monkeypatch, gpus, auto):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    monkeypatch.delenv("MIRALIB_DEVICE")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert choose().type == auto and choose("mps").type == "mps"
    assert choose(torch.device("cpu")) == choose("cpu")
    with pytest.raises(MiraError, match="not available"):
        choose(f"cuda:{gpus}")


@pytest.mark.parametrize("name", ["gpu", "", "cuda:x", "cuda:-1", "cpu:", "cpu:00", None, 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(MiraError, match="Unknown device"):
        choose(name)


def test_auto_precision_is_fp32_on_a_cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    dtypes = [training_dtype(name, choose("cpu")) for name in ("auto", "fp32", "bf16")]
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16]
    with pytest.raises(MiraError, match="Unknown precision"):
        training_dtype("fp16", choose("cpu"))


@pytest.mark.skipif(not os.path.exists("/proc/cpuinfo"), reason="it asks Linux")
def test_a_result_names_the_processors_model():
    with open("/proc/cpuinfo") as file:
        names = [line.split(":")[1] for line in file if line.startswith("model name")]
    found = describe(choose("cpu"), "fp32")["processor"]
    brand = found.split()[0]  # PyTorch leaves out words such as "(R)" and "CPU"
    assert all(brand in name for name in names) and brand not in ("x86_64", "aarch64")
