import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from inspect import signature
from typing import get_args

import numpy as np
import pytest
import tiny

import miralib
from miralib import cli
from miralib.data import open_dataset
from miralib.data.video import read_video
from miralib.errors import needs
from miralib.recipes import NAMES
from miralib.training import load_recipe

pytestmark = pytest.mark.usefixtures("seeded", "home")
COMMANDS = ("lab", "generate", "train", "rollout", "evaluate", "bench", "serve", "handout")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(dino, here, seeded):
    tiny.model(dino, steps=1).save("model")


def run(line):
    cli.main(line.split())


def test_help_lists_the_commands_and_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "miralib", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert all(name in done.stdout for name in COMMANDS)
    assert "miralib.cli" in imported and not {"torch", "numba"} & imported


def test_an_error_is_one_line_and_no_traceback():
    command = [sys.executable, "-m", "miralib", "generate", "out", "--matches", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stdout
    assert done.stderr == "miralib: matches must be a whole number of at least 1, not 0\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_lists_its_arguments(name, capsys):
    with pytest.raises(SystemExit) as stop:
        run(f"{name} --help")
    text = capsys.readouterr().out
    options = list(signature(getattr(cli, name)).parameters)[1:]
    assert stop.value.code == 0 and all(f"--{option}" in text for option in options)


def test_every_recipe_is_a_scale():
    assert get_args(signature(cli.train).parameters["scale"].annotation) == NAMES


def test_lab_passes_its_arguments_on(monkeypatch):
    calls = []
    monkeypatch.setattr("miralib.lab.lab", lambda path, **rest: calls.append((str(path), rest)))
    run("lab book --port 9001 --no-browser")
    assert calls == [("book", {"port": 9001, "browser": False})]


def test_generate_writes_the_dataset_asked_for(capsys):
    run("generate out --matches 2 --seconds 0.5 --seed 3 --size 16 24 --no-physics --workers 1")
    data = open_dataset("out")
    clip = data.clip(1, 0, 10)
    assert [match.frames for match in data.matches] == [10, 10] and clip.physics is None
    assert clip.frames.shape == (4, 10, 16, 24, 3) and data.matches[1].seed == 4_000_001
    assert "2 matches" in capsys.readouterr().out


def test_the_smoke_recipe_trains_from_nothing_to_a_model_that_plays(home, capsys):
    """With the real DINOv2 and ResNet-18."""
    run("train --scale smoke --device cpu")
    out, recipe = home / "runs" / "smoke", load_recipe("smoke")
    assert f"The model is in {out}" in capsys.readouterr().out
    for name, stage in [("codec", recipe.codec_stage), *((s.name, s) for s in recipe.stages)]:
        steps = json.loads((out / "history" / f"{name}.json").read_text())["steps"]
        assert len(steps) == stage.fit.steps
        assert all(np.isfinite(value) for row in steps for value in row.values())
    clip = open_dataset().clip(0, 40, 4)
    frames = miralib.load(out).stream(clip.frames, clip.keys).step(clip.keys[:, -1])
    assert frames.shape == (4, 2, 64, 112, 3) and frames.std() > 0


def test_train_takes_a_part_a_recipe_data_and_a_start(model, dino, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(tiny.recipe(dino)))
    run("generate data --matches 1 --seconds 0.5 --size 32 48 --workers 1")
    run("train world --recipe mine.json --data data --start model --out out --precision fp32")
    old, new = miralib.load("model"), miralib.load("out")
    assert tiny.same_weights(old.codec, new.codec) and not tiny.same_weights(old.world, new.world)


def test_train_follows_the_game_and_gives_each_a_folder(home, monkeypatch):
    calls = []
    monkeypatch.setattr("miralib.recipes.train", lambda *given, **_: calls.append(given[:2]))
    run("generate data --game table --matches 1 --seconds 0.5 --workers 1")
    replace(tiny.model(), game="table").save("start")
    for options in ("", "--game table", "--data data", "--start start"):
        run(f"train --scale smoke {options}")
    table = load_recipe("smoke", game="table"), home / "runs" / "table-smoke"
    assert calls == [(load_recipe("smoke"), home / "runs" / "smoke"), table, table, table]
    with pytest.raises(SystemExit, match="data is not of the arena"):
        run("train --game arena --data data")


def test_rollout_writes_a_video_from_the_opening_or_from_another_video(model, capsys):
    run("rollout a.mp4 --model model --seconds 0.25 --zoom 2")
    run("rollout b.mp4 --model model --seconds 0.25 --zoom 2 --seed 1")
    run("rollout c.mp4 --model model --seconds 0.25 --zoom 2 --video a.mp4")
    a, b, c = (read_video(f"{name}.mp4") for name in "abc")
    assert a.shape == b.shape == c.shape == (5, 64, 96, 3) and (a != b).any() and (a != c).any()
    assert capsys.readouterr().out.count("Wrote") == 3


def test_evaluate_prints_a_table_or_json(model, capsys):
    line = "evaluate model --clips 2 --rollouts 1 --seconds 0.2 --seed 7 --precision bf16"
    run(f"{line} --json")
    result = json.loads(capsys.readouterr().out)
    assert result["format_version"] == 1 and result["fps"] > 0
    assert result["machine"]["precision"] == "bf16"
    assert result["settings"] == {"clips": 2, "rollouts": 1, "seconds": 0.2, "seed": 7}
    run(line)
    score = result["scores"]["codec_psnr"]["mean"]
    assert f"| Codec PSNR (dB) | {score:.2f} ±" in capsys.readouterr().out


@pytest.mark.parametrize(
    "line, cause",
    [
        ("generate out --seconds nan", "seconds"),
        ("generate model", "already holds other files"),
        ("train --recipe nowhere.json", "Cannot read nowhere.json"),
        ("train --device tpu", "Unknown device"),
        ("train --out model", "not trained there"),
        ("train world --out out", "has no codec"),
        ("rollout out.mp4 --model nowhere", "no model at nowhere"),
        ("rollout out.mp4 --model model --seconds 0", "seconds"),
        ("rollout out.mp4 --model model --zoom 0", "at least 1, not 0"),
        ("rollout out.mp4 --model model --video nowhere.mp4", "nowhere.mp4"),
        ("rollout model/model.json/out.mp4 --model model", "model.json"),
        ("rollout out.mp4 --model model --game table", "not on the table"),
        ("serve model --game table", "not on the table"),
        ("evaluate model --game table", "not on the table"),
        ("evaluate nowhere", "no model at nowhere"),
        ("evaluate model --clips 1", "clips"),
        ("train --game table --start model", "not on the table"),
        ("bench model --game table", "not on the table"),
        ("bench nowhere", "no model at nowhere"),
        ("bench model --steps 0", "steps"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(model, tmp_path, line, cause):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=f"^miralib: .*{cause}"):
        run(line)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "line", ["fly", "generate", "train --scale huge", "train both", "evaluate --clips many"]
)
def test_a_line_that_does_not_parse_ends_with_status_2(line):
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert stop.value.code == 2


def test_an_interrupt_ends_with_status_130(monkeypatch, capsys):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("miralib.recipes.train", interrupt)
    with pytest.raises(SystemExit) as stop:
        run("train")
    assert stop.value.code == 130 and capsys.readouterr().err == "miralib: interrupted\n"


def test_a_missing_extra_is_named_and_no_other_failed_import_is_taken_for_one(monkeypatch):
    monkeypatch.delitem(sys.modules, "miralib.play.web.export", raising=False)
    monkeypatch.delitem(sys.modules, "miralib.play.web.graph", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(SystemExit, match="pip install onnx onnxscript"):
        cli.main(["export", "page"])
    with pytest.raises(ImportError), needs("onnx"):
        import_module("no_such_package")
