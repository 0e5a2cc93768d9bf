"""The table's card: its predictors are the model's own video, and its rows follow the truth."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny

from miralib import MiraError
from miralib.metrics import report
from miralib.metrics.action_probe import load_probe
from miralib.metrics.arr import accuracy
from miralib.metrics.card import report_card
from miralib.metrics.clips import reconstruct
from miralib.metrics.intervals import share, summary
from miralib.metrics.table import sections
from miralib.metrics.table.card import figures, table_card
from miralib.metrics.table.predictors import reconstructions, rollouts
from miralib.metrics.table.probe import UNSEEN, ColourProbe, colour_probe
from miralib.table import moments, scores
from miralib.table.moments import video_of
from scripts import train_colour_probe


@pytest.fixture(scope="module")
def model(dino):
    return tiny.table_model(dino)


@pytest.fixture(scope="module")
def some():
    return [moments.moment_at(seed, 21, ahead=12) for seed in (3, 4)]


def near(a, b):
    return a.shape == b.shape and abs(a.astype(int) - b).max() <= 1


def test_rollouts_are_those_of_a_stream(model, some):
    frames, moment = [0, 3, 10], some[1]
    past = np.concatenate([moment.keys, moment.future[:, :1]], 1)
    for future, absent in ((moment.future, ()), (None, range(4))):
        stream = model.stream(moment.video, past, seed=4 * moment.match.seed)
        steps = [stream.step(moment.future[:, t : t + 2], absent) for t in range(0, 12, 2)]
        drawn = video_of(rollouts(model), [x.given(future) for x in some], frames)
        assert near(drawn[1], np.concatenate(steps, 1)[:, frames])


def test_a_model_of_one_view_draws_each_with_its_own_keys_first(dino, some):
    single, moment = tiny.table_model(dino, players=1, other_keys=3), some[0]
    keys = np.concatenate([moment.keys, moment.future[:, :3]], 1)[[2, 3, 0, 1]]
    alone = single.rollouts([moment.video[2:3]], [keys], [4 * moment.match.seed + 2])
    assert near(video_of(rollouts(single), some, [0, 1])[0, 2], alone[0, 0])


def test_reconstructions_are_those_of_the_whole_clip(model, some):
    true = video_of(moments.simulated, some, range(12))[1]
    whole = reconstruct(model, np.concatenate([some[1].video, true], 1))[:, moments.CONTEXT :]
    assert near(video_of(reconstructions(model), some, [1, 10])[1], whole[:, [1, 10]])


def test_the_colour_probe_reads_real_play_and_fails_on_the_controls():
    played = [moments.moment_of(seed, ahead=120) for seed in range(4)]
    videos = video_of(moments.simulated, played, range(120))
    found = accuracy(videos, [x.causes() for x in played])
    each = {name: key["ap"]["mean"] for name, key in found["keys"].items()}
    assert each.pop("LShiftKey") > 0.75  # it does nothing without a direction
    assert min(each.values()) > 0.95
    assert found["map"]["mean"] > 0.95
    assert max(found[control]["mean"] for control in ("frozen", "shuffled_keys")) < 0.55
    videos[0, 0, 9] = 0
    lost = (colour_probe().read(videos[0, 0, :20]) == UNSEEN).all(-1)
    assert np.flatnonzero(lost).tolist() == [*range(2, 10)]


def test_a_colour_probe_can_be_trained(tmp_path):
    train_colour_probe.train(tmp_path / "probe.safetensors", steps=40, matches=1)
    probe, moment = load_probe(tmp_path / "probe.safetensors", ColourProbe), moments.moment_of(0)
    videos = [video_of(moments.simulated, [moment], range(80))[0]] * 2
    assert accuracy(videos, [moment.causes()] * 2, probe)["keys"]["D"]["ap"]["mean"] > 0.8


def test_two_rollouts_that_happen_to_be_alike_do_not_settle_a_share():
    trials = np.arange(1000) < np.array([[490], [510]])
    found = sections._row("", scores.BY_HORIZON["five_there"], {"model": trials}).score
    assert found["margin"] > summary(trials.mean(1))["margin"]
    assert found["low"] == pytest.approx(share(np.ones((2, 1000)), few=True)["low"])


def verdicts(result, kind="targets"):
    return {row["name"]: row["verdict"].split(",")[0] for row in result["card"][kind]}


def card_of(predictor, model, monkeypatch):
    monkeypatch.setattr(sections, "rollouts", lambda model: predictor)
    monkeypatch.setattr(sections, "reconstructions", lambda model: moments.simulated)
    return table_card(model, matches=3, rollouts=1, seconds=30, seed=0, baselines=False)


def test_the_true_game_meets_every_target(model, monkeypatch):
    result = card_of(moments.simulated, model, monkeypatch)
    found = verdicts(result) | verdicts(result, "reader_targets")
    assert found.pop("self_play_five_there_300s") == "not measured"
    assert set(found.values()) == {"met"}
    values = figures(result)
    assert values["self_play_five_there_30s"] == values["scored_ratio"] == values["idle_puck"] == 1


def test_a_frozen_frame_misses_those_that_need_motion(model, monkeypatch):
    result = card_of(moments.frozen, model, monkeypatch)
    found = verdicts(result) | verdicts(result, "reader_targets")
    met = {name for name, verdict in found.items() if verdict not in ("missed", "not measured")}
    assert met == {"views_agree_4s", "five_there_4s"}


def test_a_model_of_noise_gets_a_whole_card(model):
    result = report_card(model, matches=2, rollouts=1, seconds=1, seed=0)
    notes = {name: x["note"] for name, x in result["card"]["sections"].items() if x["note"]}
    assert [*notes] == ["keys"] and "cannot read this codec" in notes["keys"]
    assert "met" not in verdicts(result).values()
    row = result["card"]["targets"][0]
    assert [*row["baselines"]] == ["real", "reconstructed", "nudged", "frozen", "constant velocity"]
    assert (row["score"]["mean"], row["baselines"]["real"]["mean"]) == (0, 1)
    assert "## Self-play" in report.table(json.loads(json.dumps(result, allow_nan=False)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["hits"]}, "prediction, keys"),
        ({"clips": 4}, "no --clips"),
        ({"data": "folder"}, "no --data"),
        ({"matches": 1}, "matches"),
        ({"seconds": 0}, "seconds"),
        ({"seed": 10**6}, "belong to datasets"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(MiraError, match=message):
        report_card(model, **options)


def test_other_models_are_refused():
    with pytest.raises(MiraError, match="a model of the table"):
        table_card(tiny.model())
    with pytest.raises(MiraError, match="draws 4 of 16x24"):
        report_card(replace(tiny.model(), game="table"))


def test_one_failed_picture_does_not_make_a_few_matches_surer():
    trials = np.ones((4, 1200))
    perfect = share(trials, few=True)
    trials[0, 0] = 0
    assert share(trials, few=True)["low"] == perfect["low"] == pytest.approx(0.51, abs=0.001)
    assert share(1 - trials, few=True)["high"] == pytest.approx(0.49, abs=0.001)
