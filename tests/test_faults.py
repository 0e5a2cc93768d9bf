"""Runs that are killed, and disks that are full."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from miralib import MiraError, cli, load
from miralib.data.video import read_video
from miralib.play.rollout import rollout
from miralib.play.saving import write_new

pytestmark = [
    pytest.mark.usefixtures("seeded", "home"),
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits the size of files"),
]


def test_generation_training_and_an_experiment_end_alike_however_they_are_killed(tmp_path, dino):
    alone = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    alone["NUMBA_THREADING_LAYER"] = "workqueue"  # the one that survives a fork
    command = [sys.executable, Path(__file__).with_name("killing.py"), tmp_path, dino]
    done = subprocess.run(command, env=alone, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and done.stdout.count("was killed") == 3, done.stderr[-3000:]


@pytest.fixture
def full_disk():
    """Call it, and writing fails after a file's first 2,000 bytes."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def during(action):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
        try:
            action()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return during


def test_a_full_disk_names_the_file_and_spares_the_old_one(full_disk, tmp_path):
    model = tiny.model()
    model.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(MiraError, match="Cannot write .*codec.safetensors"):
        full_disk(lambda: tiny.model(options={}).save(tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert load(tmp_path).players == 4


@pytest.mark.parametrize(
    "line, name",
    [
        ("generate out --matches 1 --seconds 1 --workers 1", "dataset_00000.tar"),
        ("rollout out.mp4 --model model --seconds 1", "out.mp4"),
    ],
)
def test_a_command_on_a_full_disk_leaves_no_part_of_a_file(
    full_disk, tmp_path, monkeypatch, capsys, line, name
):
    monkeypatch.chdir(tmp_path)
    tiny.model().save("model")
    with pytest.raises(SystemExit, match=f"^miralib: .*{name}") as stop:
        full_disk(lambda: cli.main(line.split()))
    assert "partial" not in str(stop.value) and not list(tmp_path.rglob(f"*{name}*"))
    cli.main(line.split())
    assert len(list(tmp_path.rglob(f"*{name}*"))) == 1


def test_a_killed_rollout_leaves_nothing_in_the_way_of_its_rerun(tmp_path):
    out = tmp_path / "my [first] match.mp4"
    code = f"""
import os, pathlib, numpy
from miralib.play.saving import write_new
def pictures():
    yield from numpy.zeros((30, 8, 8, 3), "uint8")
    os.kill(os.getpid(), 9)
write_new(pathlib.Path({str(out)!r}), pictures(), 20)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    assert rollout(out, 0.1, tiny.model()) == out
    assert list(tmp_path.iterdir()) == [out] and len(read_video(out)) == 2


def test_a_file_that_appears_while_a_video_is_written_is_spared(tmp_path):
    def pictures():
        (tmp_path / "a.mp4").write_text("mine")
        yield from tiny.frames(3).numpy()

    assert len(read_video(write_new(tmp_path / "a.mp4", pictures(), 20))) == 3
    assert (tmp_path / "a.mp4").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-2.mp4", "a.mp4"]
