"""The wheel must work far from the checkout. It borrows this environment's dependencies."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import av
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    out = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out]
    subprocess.run(command, cwd=ROOT, check=True)
    return next(out.glob("*.whl"))


@pytest.fixture(scope="module")
def outside(wheel, tmp_path_factory):
    """Run Python in an empty folder, with the installed wheel first on its path and no network."""
    site, cwd = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("reader")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--target", site, wheel], check=True)
    env = {
        **os.environ,
        "PYTHONPATH": str(site),
        "MIRALIB_HOME": str(cwd / "home"),
        "HF_HOME": str(cwd / "hub"),
        "HF_HUB_OFFLINE": "1",
    }

    def python(*args):
        command = [sys.executable, *args]
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    found = python("-c", "from miralib.files import bundled; print(bundled('notebooks'))")
    assert Path(found.strip()).is_relative_to(site)
    return python, site


def test_it_holds_the_package_weights_samples_and_chapters_and_nothing_else(wheel):
    expected = {f"miralib/_bundled/docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    expected |= {f"miralib/_bundled/solutions/{path.name}" for path in ROOT.glob("solutions/*.py")}
    for folder, prefix in [
        ("miralib", ""),
        ("notebooks", "miralib/_bundled/"),
        ("data_samples", "miralib/_bundled/"),
    ]:
        for path in (ROOT / folder).rglob("*"):
            name = path.relative_to(ROOT).as_posix()
            if path.is_file() and "/." not in name and "__pycache__" not in name:
                expected.add(prefix + name)
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == expected
    assert "miralib/_bundled/notebooks/01_play.ipynb" in names
    assert any(n.startswith("miralib/weights/") and n.endswith(".safetensors") for n in names)
    assert wheel.stat().st_size < 50e6


def test_the_samples_open_outside_the_checkout(outside):
    python, _ = outside
    code = "import miralib; print(miralib.open_dataset().clip(0, 0, 2).keys.shape[1:])"
    assert python("-c", code).strip() == "(2, 9)"


@pytest.mark.skipif(sys.platform == "win32", reason="the command is an .exe there")
def test_rollout_works_outside_the_checkout(outside, tmp_path):
    python, site = outside
    python(site / "bin" / "miralib", "rollout", tmp_path / "match.mp4", "--seconds", "1")
    with av.open(tmp_path / "match.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert len(frames) >= 20
    assert (frames[0] != frames[-1]).any()
