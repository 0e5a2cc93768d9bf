"""A stored result goes stale when its code behaves otherwise, and not when that code moves."""

import json
from dataclasses import replace

import pytest
import tiny
import torch.nn.functional as F
from test_experiments import toy

from miralib import cli, load
from miralib.arena import field
from miralib.experiments import recorded, results, run, why_stale
from miralib.experiments.paper import define, statuses
from miralib.layers.stack import SwiGLU
from miralib.world import flow, objective

# The stale results had other shipped weights, or trained a codec without DINO's final LayerNorm.
# Add a name here when its result has been recorded again.
CURRENT = {
    "arena": {
        "extractor-layers-codec",
        "loss-balancing-codec",
        "decoder-size-codec",
        "upsample-placement-codec",
    },
    "table": {
        "spoiled-views",
        "departures",
        "cross-view-attention",
        "failures",
        "latent-vs-pixels",
        "extractor-pretraining",
        "extractor-choice",
        "few-step",
        "forcing",
        "context-noise",
        "bottleneck",
        "latent-rate",
        "compression-placement",
        "perceptual-losses",
        "controllability",
        "multiplayer-budget",
        "data-scaling",
        "model-scaling",
        "reward",
        "generalisation",
        "agent",
        "emergent",
    },
}


@pytest.fixture(scope="module", autouse=True)
def one_home(tmp_path_factory):
    """So that these tests share their rehearsals."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(tmp_path_factory.mktemp("rehearsals")))
        yield


@pytest.mark.parametrize("game", CURRENT)
def test_the_results_that_should_be_current_are(game):
    found = {x["name"]: x["changed"] for x in statuses(game=game) if x["source"] == "recorded"}
    assert {name for name, changed in found.items() if not changed} == CURRENT[game], found
    assert sorted(found) == results.recorded_names("cpu", game)
    if game == "table":
        assert found.keys() == CURRENT[game]


def test_a_newcomer_sees_both_games_and_what_counts(monkeypatch, capsys):
    monkeypatch.setattr("miralib.experiments.paper.why_stale", lambda *_: [])
    own = {("forcing", "cpu", "arena"): replace(recorded("forcing", game="table"), game="arena")}
    monkeypatch.setattr("miralib.experiments.paper.latest", lambda *key: own.get(key))
    cli.main(["experiments"])
    on_table, in_arena = capsys.readouterr().out.split("The arena, at cpu scale")
    assert "| few-step | Figure 11 | disagrees | yes | recorded |" in on_table
    assert "| no | yours, between models that fail the gate |" in in_arena
    assert "| few-step | Figure 11 | not run | no |" in in_arena
    assert "main claims" in in_arena.splitlines()[-1]


def why_stale_on_table(name):
    return {*why_stale(recorded(name, game="table"), define(name, game="table"))}


def test_code_that_moves_leaves_a_result_fresh(monkeypatch):
    def same(self, x):
        both = self.up(x)
        half = both.shape[-1] // 2
        return self.out(both[..., half:] * both[..., :half] * F.sigmoid(both[..., :half]))

    monkeypatch.setattr(SwiGLU, "forward", same)
    assert not why_stale_on_table("few-step") | why_stale_on_table("failures")


def negated(*arguments, original=objective.world_loss):
    loss, report = original(*arguments)
    return -loss, report


@pytest.mark.parametrize(
    ("owner", "name", "value", "experiment", "scene"),
    [
        (objective, "world_loss", negated, "few-step", "training a world model"),
        (flow, "integrate", lambda v, z, *_: z, "failures", "the given model"),
    ],
)
def test_code_that_behaves_otherwise_is_named(owner, name, value, experiment, scene, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    found = why_stale_on_table(experiment)
    assert scene in found and not found & {"its settings", "scoring on the table"}


def test_an_arena_that_plays_otherwise_is_named(monkeypatch):
    model = load(device="cpu")
    monkeypatch.setattr(field, "TEAMS", (1, 1, 0, 0))
    assert "the arena" in why_stale(recorded("memory"), define("memory"), model)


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
