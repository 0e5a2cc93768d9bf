"""Experiments on the table: their definitions, their measures, and where their results go."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import tiny

from miralib import cli, load
from miralib.book.panel import estimate
from miralib.config import changed
from miralib.data.video import read_video
from miralib.errors import MiraError
from miralib.experiments import (
    Arm,
    compare,
    recorded,
    rehearsal,
    results,
    rules,
    run,
    runner,
    shipped_arm,
    why_stale,
)
from miralib.experiments.evidence import UNSURE, Estimate
from miralib.experiments.paper import EXPERIMENTS, NAMES, ONE_GAME, define, table, tries, untried
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.paper.table_emergent import TableEmergent
from miralib.experiments.plan import jobs, outline
from miralib.experiments.report import markdown
from miralib.play.game import Game
from miralib.play.rollout import rollout
from miralib.recipes.recipe import changed_recipe
from miralib.store import read_json, write_json
from miralib.table import find_bodies, instruments, scores
from scripts import offsite

pytestmark = pytest.mark.usefixtures("seeded", "home")
ON_TABLE, CLIPS = list(EXPERIMENTS["table"]), range(1000, 1002)


@pytest.fixture(scope="module")
def model(dino):
    return tiny.table_model(dino)


def test_every_experiment_keeps_the_rules_and_no_two_of_its_arms_are_the_same(model):
    deciding = {table.QUALITY, table.KEPT, table.OBEYS, table.LASTS, table.AGREE, table.PROBE}
    for experiment in (define(name, "cpu", "table") for name in ON_TABLE):
        assert define(experiment.name, "smoke", "table").scale == "smoke"
        if isinstance(experiment.measure, AgainstSimulator):
            assert {score for claim in experiment.claims for _, score in claim.terms} <= deciding
        planned = outline(experiment, model, 0)
        rules.check(experiment, planned, model)
        assert experiment.game == "table" and any(not claim.aside for claim in experiment.claims)
        arms = [planned[arm][0] for arm in experiment.arms]
        assert len({repr((x.recipe, x.sampling, x.further, x.measure)) for x in arms}) == len(
            arms
        ), experiment.name
        first = 500_000 if experiment.name in ("spoiled-views", "departures") else table.FIRST_CLIP
        assert all(x.clips.start == first for x, *_ in planned.values())


@pytest.mark.parametrize(
    ("lead", "wins", "as_good"),
    [(0.08, "agrees", "disagrees"), (0.05, UNSURE, UNSURE), (0.02, "disagrees", "agrees")],
)
def test_no_lead_is_both_a_win_and_about_as_good(lead, wins, as_good):
    scores = {("a", table.QUALITY): 0.5 + lead, ("b", table.QUALITY): 0.5}
    claims = table.wins("", "a", "b"), table.within_margin("", "b", "a")
    totals = (sum(w * scores[term] for term, w in claim.terms.items()) for claim in claims)
    judged = [Estimate(x, 0.01, 9).judge(c.above) for x, c in zip(totals, claims, strict=True)]
    assert judged == [wins, as_good]


def test_a_win_in_an_error_is_the_lower_one():
    claim = table.wins("", "a", "b", table.PROBE)
    assert claim.terms == {("a", table.PROBE): -1, ("b", table.PROBE): 1} and claim.above == 0.5


def test_a_losing_arm_gets_half_the_rate_only_where_that_was_better(tmp_path, monkeypatch):
    def rates(experiment, arm):
        recipe = changed_recipe(experiment.baseline, experiment.arms[arm].recipe)
        return recipe.codec_stage.fit.learning_rate, recipe.stages[0].fit.learning_rate

    slower, faster = {"usual": 0.5, "halved": 0.6}, {"usual": 0.6, "halved": 0.5}
    known = {"few-step": {"distilled, 2": slower, "plain, 2": faster}}
    write_json(tmp_path / "tries.json", {"table": known})
    monkeypatch.setattr(tries, "TRIES", tmp_path / "tries.json")
    usual, tried = untried("few-step", "cpu", "table"), define("few-step", "cpu", "table")
    codec, world = rates(usual, "plain, 2")
    assert rates(tried, "plain, 2") == (codec, world) and "distilled, 8" in tried.notes[-1]
    assert rates(tried, "distilled, 2") == rates(tried, "distilled, 8") == (codec, world / 2)
    assert define("few-step", "smoke", "table") == untried("few-step", "smoke", "table")

    for name, game, arm, shares in [
        ("extractor-pretraining", "table", "scratch", [0.5, 0.5]),
        ("decoder-size-codec", "arena", "small", [0.5, 1]),
    ]:
        usual = untried(name, "cpu", game)
        half = replace(usual, arms={arm: tries.halved(usual.arms[arm], usual.baseline)}, claims=())
        assert np.divide(rates(half, arm), rates(usual, arm)).tolist() == shares


def test_every_try_is_of_an_arm_that_exists():
    known = read_json(tries.TRIES)
    for game in EXPERIMENTS:
        for name, arms in known[game].items():
            assert arms.keys() <= untried(name, "cpu", game).arms.keys()


def test_an_experiment_that_a_game_lacks_is_refused_with_the_reason(model):
    assert ONE_GAME.keys() == {*NAMES} ^ {*ON_TABLE}
    for name, reason in ONE_GAME.items():
        has, lacks = ("arena", "table") if name in NAMES else ("table", "arena")
        with pytest.raises(SystemExit, match=f"{name} runs only on the {has}: {reason}"):
            cli.main(["experiment", name, "--game", lacks])
    in_arena = Arm(recipe={"data": {"game": "arena"}})
    for refused, words in [
        (lambda: define("forcing", "cpu", "chess"), "Unknown game"),
        (lambda: define("forcing", "gpu", "table"), "smoke or cpu"),
        (lambda: run(define("forcing", "smoke"), model), "--game table"),
        (lambda: run(define("forcing", "smoke", "table"), tiny.model()), "learned the arena"),
        (lambda: run(compare("x", {"a": in_arena}, game="table"), model), "trains on the arena"),
        (lambda: compare("x", {"a": Arm(control="nudged")}), "arena has no control 'nudged'"),
        (lambda: replace(define("forcing"), first_clip=999_999), "first_clip"),
    ]:
        with pytest.raises(MiraError, match=words):
            refused()


def test_the_spoiled_and_unspoiled_arms_part_only_after_their_warm_start(model):
    planned = jobs(define("spoiled-views", "cpu", "table"), model, 0)
    assert [job.seed for job in planned["spoiled"]] == [0, 1, 2]
    for spoiled, plain in zip(planned["spoiled"], planned["unspoiled"], strict=True):
        assert spoiled.links[:3] == plain.links[:3] and spoiled.links[3] != plain.links[3]
        assert [stage.players for stage in spoiled.recipe.stages] == [1, 1, 4]
        one, other = (job.recipe.stages[2] for job in (spoiled, plain))
        assert one != other == changed(one, {"objective": {"spoiled_views": 0}})


def test_a_frozen_frame_fails_every_score_that_decides_a_claim():
    real, frozen = (AgainstSimulator(late=3)(x, CLIPS, 0) for x in ("real", "frozen"))
    assert real[table.PLACED].tolist() == [1, 1] and frozen[table.PLACED].mean() < 0.7
    for score in (table.KEPT, table.OBEYS, table.LASTS, table.AGREE):
        assert frozen[score].tolist() == [0, 0] and real[score].mean() > 0.4, score
    real, frozen = (TableEmergent(seconds=4)(x, CLIPS, 0) for x in ("real", "frozen"))
    for score in ("touches", "mended", "one_moves"):
        assert frozen[score].tolist() == [0, 0] and real[score].mean() > 0.4, score


def test_spoiled_views_runs_from_nothing_to_a_table_of_scores(dino, model, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "bundled", lambda name: tmp_path / name)
    experiment = define("spoiled-views", "smoke", "table")
    small = {
        "data": {"matches": 1, "seconds": 1},
        "codec": tiny.recipe(dino)["codec"] | {"size": model.size, "extractor_size": (12, 20)},
        "codec_stage": {"loss": {"perceptual": "none"}},
    }
    result = run(replace(experiment, baseline=changed(experiment.baseline, small)), model)
    assert list(result.arms) == ["spoiled", "unspoiled", "real", "nudged", "frozen"]
    assert result.arms["spoiled"].scores.keys() == experiment.measure.scores.keys()
    assert {"single", "multi"} < result.arms["spoiled"].losses[0].keys()
    shown = markdown(replace(result, scale="cpu"))
    assert "Players placed, at 1 s (share, higher is better)" in shown and "The table at" in shown
    assert results.read_samples(results.own_path(result))["real"].shape == (80, 96, 160, 3)

    assert results.latest("spoiled-views", "smoke", "table") == result
    assert results.latest("spoiled-views", "smoke") is None
    assert recorded("spoiled-views", "smoke", "table") is None
    runner.publish(result)
    assert recorded("spoiled-views", "smoke", "table") == result
    cli.main(["experiments", "--scale", "smoke", "--scores", str(tmp_path / "scores.csv")])
    found = pd.read_csv(tmp_path / "scores.csv").query(f"arm == 'real' & score == '{table.PLACED}'")
    assert found[["game", "clip", "value"]].values.tolist() == [["table", 0, 1], ["table", 1, 1]]


def test_an_arm_of_one_view_is_saved_by_its_name_and_can_be_driven(dino, tmp_path, monkeypatch):
    one = tiny.table_model(dino, players=1, key_order=table.recipe("cpu").world.key_order)
    monkeypatch.setattr(
        runner.ExperimentCache, "subject", lambda self, job: replace(one, sampling=job.sampling)
    )
    line = ["experiment", "few-step", "--game", "table", "--arm", "plain, 4"]
    cli.main([*line, "--out", str(tmp_path / "arm")])
    saved = load(tmp_path / "arm")
    assert saved.sampling.steps == 4
    for compared in (False, True):
        first, _ = Game(saved, 0, compared).step({0: np.ones((2, 6), bool)})
        assert first.picture.shape == (48, 80 * (1 + compared), 3) and first.keys.shape == (1, 6)
    assert read_video(rollout(tmp_path / "arm.mp4", 0.1, saved, zoom=1)).shape == (2, 48, 80, 3)
    for more, words in [([], "go together"), (["--out", str(tmp_path / "arm")], "exists already")]:
        with pytest.raises(SystemExit, match=words):
            cli.main([*line, *more])


def test_the_shipped_arms_of_forcing_differ_as_their_arms_do_and_both_play(tmp_path):
    line = ["experiment", "forcing", "--arm", "teacher", "--shipped", "--out", str(tmp_path / "t")]
    with pytest.raises(SystemExit, match="--game table"):
        cli.main(line)
    cli.main([*line, "--game", "table"])
    teacher, diffusion = load(tmp_path / "t", "cpu"), shipped_arm("forcing", "diffusion", "cpu")
    assert (teacher.sampling.context_noise, diffusion.sampling.context_noise) == (0, 0.2)
    assert teacher.world.cfg == define("forcing", game="table").baseline.world
    assert not tiny.same_weights(teacher.world, diffusion.world)
    for model in (teacher, diffusion):
        stream, keys = model.start(), np.zeros((4, 6), bool)
        start, keys[0, model.key_names.index("W")] = find_bodies(stream.frames[:, -1])[0], True
        moved = find_bodies([stream.step(keys) for _ in range(5)][-1][:, -1])[0] - start
        assert np.linalg.norm(moved, axis=-1).argmax() == 1  # the player whose key it is
    with pytest.raises(MiraError, match="must be trained"):
        shipped_arm("few-step", "plain, 2")


def test_a_result_made_offsite_is_recorded_as_it_was_made(model, tmp_path, monkeypatch):
    options = {"scores": [difference], "standard_scores": False, "clips": 2}
    mine = compare("mine", {"given": Arm()}, game="table", **options)
    mine = replace(mine, measure=changed(mine.measure, {"seconds": 0.2}))
    monkeypatch.setattr(results, "bundled", lambda name: tmp_path / name)
    monkeypatch.setattr(offsite, "define", lambda *_: mine)
    monkeypatch.setattr(offsite, "load", lambda *_, **__: model)
    offsite.work(["mine"], tmp_path / "out", "abc", "table")
    made = results.read(tmp_path / "out" / "mine" / "result.json")
    with pytest.raises(MiraError):
        offsite.collect(tmp_path / "out")  # this checkout is not at the commit "abc"
    monkeypatch.setattr(runner, "_git", lambda *_: "")
    offsite.collect(tmp_path / "out")
    book = recorded("mine", game="table")
    assert replace(book, rehearsal={}) == made and book.commit == "abc"
    assert why_stale(book, mine, model) == []
    real = results.read_samples(results.recorded_path("mine", "cpu", "table"))["real"]
    assert difference(real, mine.measure("real", mine.matches, 0)["sample"]) < 8
    mine = replace(mine, clips=3)
    with pytest.raises(MiraError, match="other settings"):
        offsite.collect(tmp_path / "out")


def test_the_scenes_of_the_tables_recipe_can_be_rehearsed(model):
    (job, *_) = outline(define("spoiled-views", "cpu", "table"), model, 0)["spoiled"]
    (arena, *_) = outline(define("few-step"), model, 0)["plain, 1"]
    scenes = rehearsal.scenes([job], model, "table")
    own = scenes.keys() - rehearsal.scenes([arena], model, "arena").keys()
    assert {"the table", "spoiling views", "training on its own past"} < own
    numbers = [rehearsal.rehearse(scenes[name]) for name in own]
    assert not any(rehearsal.alike(a, b) for a, b in combinations(numbers, 2))


def difference(drawn, real):
    return abs(drawn - real.astype(float)).mean()


def test_a_score_of_ones_own_goes_stale_with_the_table_and_not_with_the_arena(model, monkeypatch):
    options = {"scores": [difference], "standard_scores": False, "clips": 2}
    mine = compare("mine", {"given": Arm()}, game="table", **options)
    mine = replace(mine, measure=changed(mine.measure, {"seconds": 0.2}))
    result = run(mine, model)
    real, nudged, given = (
        result.arms[x].scores["difference"].mean for x in ("real", "nudged", "given")
    )
    assert 0 == real < nudged < given
    monkeypatch.setattr("miralib.arena.WORLD_VERSION", -1)
    assert why_stale(result, mine, model) == []
    monkeypatch.setattr(scores, "PLACED", instruments.PLACED / 100)
    assert why_stale(result, mine, model) == ["scoring on the table"]
    monkeypatch.setattr("miralib.table.WORLD_VERSION", "table-0")
    assert "its settings" in why_stale(result, mine, model)


def test_the_panel_counts_a_model_once_however_many_arms_sample_it():
    experiment = define("few-step", "cpu", "table")
    assert "cache has them: 6." in estimate(experiment, list(experiment.arms), 1)
