"""A guided model and a dataset that miralib 0.1.0 stored give the frames that it gave.

The model is `tiny.guided` with noise in its sampling. frames.npz holds what 0.1.0 returned for the
calls below, in fp32.
"""

from pathlib import Path

import numpy as np
import pytest
import tiny

import miralib
from miralib import intentions, memory
from miralib.extras import save_network

FOLDER = Path(__file__).parent / "released" / "guided"


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.chdir(FOLDER)  # the model names its extractor by a relative path
    return np.load("frames.npz")


def same_frames(ours, theirs):
    """Rounding differs between processors, and moves a few values by one level."""
    gaps = abs(ours.astype(int) - theirs)
    return ours.shape == theirs.shape and gaps.max() <= 1 and gaps.mean() < 0.02


def test_the_dataset_reads_the_same(stored):
    clip = miralib.open_dataset("data").clip(0, 0, 10)
    assert np.array_equal(clip.frames[:, :2], stored["clip"])
    assert np.array_equal(clip.keys, stored["keys"])


@pytest.mark.parametrize("name", ["guided", "plain"])
def test_the_model_plays_the_same_also_once_saved_again(stored, name, tmp_path):
    miralib.load("model", "cpu").save(tmp_path)
    for folder in ("model", tmp_path):
        stream = miralib.load(folder, "cpu", "fp32", guide=name == "guided").start(seed=3)
        for t in range(3):
            stream.step(stored["keys"][:, t], absent=[1, 2])
        assert same_frames(stream.frames, stored[name])
    assert not same_frames(stored["guided"], stored["plain"])


def test_the_model_goes_on_from_the_dataset_in_the_same_way(stored):
    clip = miralib.open_dataset("data").clip(0, 0, 10)
    stream = miralib.load("model", "cpu", "fp32").stream(clip.frames[:, :6], clip.keys[:, :6], 4)
    assert same_frames(stream.step(clip.keys[:, 5:7]), stored["primed"])
    assert np.allclose(stream.state, stored["state"], atol=1e-3)


def test_the_other_papers_world_models_open_and_are_saved_again(tmp_path):
    """The bundled ones are as 0.1.0 wrote them, with a `sketch` in their config."""
    model = miralib.load(device="cpu", guide=False)
    for paper in (memory, intentions):
        net = paper.load(model=model).net
        save_network(net, tmp_path / "net.safetensors", model.codec)
        assert tiny.same_weights(paper.load(tmp_path / "net.safetensors", model).net, net)
