"""A stored result goes stale when its code behaves otherwise, and not when that code moves."""

import json
from dataclasses import replace

import pytest
import tiny
import torch.nn.functional as F
from test_experiments import toy

from miralib import load
from miralib.arena import field
from miralib.experiments import recorded, rehearsal, results, run, why_stale
from miralib.experiments.paper import NAMES, define, statuses
from miralib.layers.stack import SwiGLU
from miralib.world import flow, objective

# Each of these trained a codec, before new codecs came to apply DINO's final LayerNorm.
# Take a name out when its result has been recorded again. Nothing else may be stale.
STALE = {
    "latent-vs-pixels",
    "extractor-pretraining",
    "perceptual-losses",
    "forcing",
    "few-step",
    "multiplayer-budget",
    "extractor-choice",
    "extractor-layers",
    "bottleneck",
    "latent-rate",
    "compression-placement",
    "loss-balancing",
    "decoder-size",
    "upsample-placement",
    "context-noise",
    "controllability",
    "reward",
}


@pytest.fixture(scope="module", autouse=True)
def one_home(tmp_path_factory):
    """So that these tests share their rehearsals."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(tmp_path_factory.mktemp("rehearsals")))
        yield


def test_only_the_results_that_trained_a_codec_are_stale():
    found = {each["name"]: each for each in statuses()}
    assert all(found[name]["source"] == "recorded" for name in NAMES)
    changed = {name: {*each["changed"]} for name, each in found.items() if each["stale"]}
    assert changed.keys() == STALE, changed
    assert all({"training a codec"} <= why <= rehearsal.CODECS.keys() for why in changed.values())


def test_the_tables_results_are_current():
    found = [each for each in statuses(game="table") if each["source"] == "recorded"]
    assert {each["name"]: each["changed"] for each in found} == {
        "spoiled-views": [],
        "departures": [],
    }


def test_the_layer_norm_is_all_that_makes_them_stale(monkeypatch):
    monkeypatch.setitem(rehearsal.RECIPE["codec"], "normalise_blocks", False)
    assert {each["name"]: each["changed"] for each in statuses() if each["stale"]} == {}


def test_code_that_moves_leaves_a_result_fresh(monkeypatch):
    def same(self, x):
        both = self.up(x)
        half = both.shape[-1] // 2
        return self.out(both[..., half:] * both[..., :half] * F.sigmoid(both[..., :half]))

    monkeypatch.setattr(SwiGLU, "forward", same)
    assert why_stale(recorded("data-scaling"), define("data-scaling")) == []


def negated(*arguments, original=objective.world_loss):
    loss, report = original(*arguments)
    return -loss, report


@pytest.mark.parametrize(
    ("owner", "name", "value", "scenes"),
    [
        (objective, "world_loss", negated, {"training a world model"}),
        (flow, "integrate", lambda v, z, *_: z, {"training a world model", "the given model"}),
        (field, "TEAMS", (1, 1, 0, 0), {"the arena"}),
    ],
)
def test_code_that_behaves_otherwise_is_named(owner, name, value, scenes, monkeypatch):
    model = load(device="cpu")
    monkeypatch.setattr(owner, name, value)
    found = {*why_stale(recorded("data-scaling"), define("data-scaling"), model)}
    assert scenes <= found and not found & {"its settings", "scoring"}


def test_a_new_result_holds_its_rehearsal_and_an_old_one_still_opens(seeded, tmp_path):
    model = tiny.model()
    result = run(toy(), model)
    assert len(result.rehearsal["the given model"]) == 6 and not why_stale(result, toy(), model)
    assert why_stale(replace(result, rehearsal={}), toy(), model) == list(result.rehearsal)

    stored = json.loads(results.own_path(result).read_text())
    del stored["settings"], stored["rehearsal"]  # as 0.1.0 wrote it
    (tmp_path / "old.json").write_text(json.dumps(stored))
    old = results.read(tmp_path / "old.json")
    assert old.findings == result.findings and why_stale(old, toy(), model)
