"""The benchmark's bookkeeping. No test here depends on how fast anything is."""

import json
from itertools import islice

import pytest
import tiny
import torch

from miralib.bench import authors, machine, streaming
from miralib.bench.report import tables
from miralib.bench.run import TRAINING_BYTES, bench
from miralib.bench.subjects import random_model
from miralib.cli import main
from miralib.errors import MiraError
from miralib.recipes import load_recipe
from miralib.stream import Runtime

pytestmark = pytest.mark.usefixtures("seeded")
CPU = torch.device("cpu")


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(authors, "installed", lambda: False)


def test_a_scale_without_weights_is_timed_with_random_ones(alone, capsys):
    main("bench --scale smoke --steps 3 --json --device cpu".split())
    result = json.loads(capsys.readouterr().out)
    stack = {"width": 32, "layers": 2, "heads": 2, "kv_heads": 1, "time_every": 3, "window": 3}
    rest = {"latent_channels": 32, "grid": [4, 7], "players": 4, "steps": 2, "context_noise": 0.2}
    assert result["shape"] == stack | rest
    assert result["weights"] == "random" and result["format_version"] == 1
    ms = result["ms"]
    assert 0 < max(ms["world"], ms["decode"], ms["jpeg"]) <= ms["step"] <= ms["p99"]
    assert list(result["world_ms"]) == ["ours", "ours with a hook", "our reference path"]
    assert {row["what"] for row in result["growth"]} == {"players", "window", "resolution", "batch"}
    assert result["training"]["tokens_per_update"] == 3 * 4 * 28
    assert result["small_training"]["tokens_per_update"] == 960 and "960 tokens" in tables(result)
    assert f"| One step, median | {ms['step']:.1f} ms |" in tables(result)
    assert "| resolution 128x224 |" in tables(result)


def test_a_saved_model_is_also_timed_from_import(alone, tmp_path, monkeypatch):
    (model := tiny.model()).save(tmp_path)
    room = (TRAINING_BYTES - 1) * sum(p.numel() for p in model.world.parameters())
    monkeypatch.setattr("miralib.limits.memory", lambda device: room)
    result = bench(tmp_path, "smoke", steps=1, growth=False, device="cpu")
    assert list(result["seconds"]) == ["warm_up", "first_frame_ever", "first_frame"]
    warm, cold = (result["seconds"][name] for name in ("first_frame", "first_frame_ever"))
    rows = f"first frame | {warm:.1f} s |\n| ... with nothing compiled yet | {cold:.1f} s |"
    assert rows in tables(result)
    assert result["shape"]["grid"] == [2, 3] and result["weights"] == "trained"
    assert result["training"] is None and "Not timed. Training: it needs" in tables(result)


@pytest.mark.filterwarnings("error:.*slower than a replay")
def test_the_tables_model_is_replayed_and_can_be_given_other_shapes():
    recipe = load_recipe("smoke", game="table")
    model = random_model(recipe.codec, recipe.world, recipe.sampling, Runtime(kernels="torch"), CPU)
    assert streaming.step_flops(model) > 0
    assert [row["value"] for row in islice(streaming.growth(model, 1), 2)] == [1, 2]


def test_a_scale_that_cannot_fit_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr("miralib.limits.memory", lambda device: 16e9)
    with pytest.raises(MiraError, match=r"too large.* \d\d GB, and there are 16"):
        bench(scale="paper", device="cpu")


def test_the_figures_are_those_of_the_clock(monkeypatch):
    ticks = iter([0.010, 0.002, 0.001] * 99 + [0.110, 0.002, 0.001])
    monkeypatch.setattr(streaming, "seconds", lambda work, device: next(ticks))
    found = streaming.step_times(streaming.Steps(tiny.model()), 100)
    assert found == {"world": 10, "decode": 2, "jpeg": 1, "step": 13, "mean": 14, "p99": 14}
    monkeypatch.setattr(machine, "seconds", lambda work, device: 0.5)
    assert machine.matmul_peak(CPU, torch.float32) == 4 * 1024**3
    assert machine.bandwidth(CPU) == 16 * 2**25


def test_one_more_sampling_step_costs_the_arithmetic_of_one_pass():
    few, more = (streaming.step_flops(tiny.model(options={}, steps=n)) for n in (2, 3))
    width, tokens, window, channels, layers = 16, 4 * 6, 3, 4, 2
    attention = width * (width + 2 * 8 + 2) + width * width
    block = 2 * attention + 3 * width * 2 * width + 2 * width * (tokens + window)
    conditioning = (layers + 1) * width * 2 * width  # the flow time's embedding is a constant
    assert more - few == 2 * (tokens * (layers * block + 2 * width * channels) + conditioning)


@pytest.mark.skipif(not authors.installed(), reason="needs the authors' package")
def test_the_authors_code_is_timed_where_it_is_installed():
    result = bench(None, "smoke", 1, growth=False, compile=False, device="cpu", precision="fp32")
    names = ["ours", "ours at their shape", "authors' fp32"]
    assert set(result["world_ms"]) == {*names, "ours with a hook"}
    assert set(result["training"]["tokens_per_second"]) == {*names, "ours with AdamW"}
