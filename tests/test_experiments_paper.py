"""The paper's experiments: their situations, their readers, and a run of each with tiny shapes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny

from miralib import cli
from miralib.arena import VIEW_SIZE, Match, hud
from miralib.book import Chapter
from miralib.book.recorded import find_results, show_part, warn
from miralib.config import changed
from miralib.errors import MiraError
from miralib.experiments import paper, results, rules, run
from miralib.experiments.paper import NAMES, define, situations
from miralib.experiments.paper.emergent import Emergent
from miralib.experiments.paper.failures import Failures, comings
from miralib.experiments.paper.hud import read_clock, read_goals, read_replay
from miralib.experiments.plan import jobs, outline
from miralib.keys import BOOST, JUMP
from miralib.loading import load
from miralib.model import Model, Opening
from miralib.stream import Sampling
from miralib.world import WorldModel

pytestmark = pytest.mark.usefixtures("seeded", "home")


@pytest.fixture
def model(dino, seeded):
    """Tiny, with views of the size that the instruments read."""
    codec = tiny.codec(extractor=dino, size=VIEW_SIZE, extractor_size=(8, 28))
    world = tiny.randomised(WorldModel(tiny.WORLD, codec.cfg))
    opening = Opening(tiny.torch.zeros(1, 4, 2, 7, tiny.CHANNELS), tiny.keys(1, 4, 2), 1, 2)
    return Model(codec, world, Sampling(steps=1), opening, game="arena")


def test_every_experiment_keeps_the_rules_and_judges_the_plain_model():
    shipped = load()
    for experiment in (define(name, scale) for name in NAMES for scale in ("cpu", "gpu")):
        rules.check(experiment, outline(experiment, shipped, 0), shipped)
        judged = {arm for claim in experiment.claims if not claim.aside for arm, _ in claim.terms}
        assert not any(experiment.rows[a].guide for a in judged)
    (clean, *_) = jobs(define("emergent"), shipped, 0)["clean"]
    assert not clean.recipe.data.noise and not clean.recipe.guide


@pytest.mark.parametrize("name", ["emergent", "failures"])
def test_it_runs_at_smoke_scale(name, model, capsys):
    experiment = define(name, "smoke")
    small = changed(experiment.baseline, {"world": {"stack": {"width": 16, "layers": 1}}})
    arms = dict(experiment.arms)
    if "clean" in arms:
        recipe = arms["clean"].recipe
        arms["clean"] = replace(
            arms["clean"], recipe=recipe | {"data": recipe["data"] | {"seconds": 1}}
        )
    result = run(replace(experiment, baseline=small, arms=arms), model)
    assert result.arms["plain"].scores.keys() == experiment.measure.scores.keys()
    assert len(result.findings) == len(experiment.claims)
    show_part({"recorded": replace(result, scale="cpu")}, list(result.scores)[:2], "A caption.")
    assert result.findings[0].says in capsys.readouterr().out
    real, frozen = (result.arms[arm].scores for arm in ("real", "frozen"))
    if name == "emergent":
        assert result.arms["clean"].scores.keys() == {"idle_move", "driven_move"}
        assert real["heading"].mean == 0 < result.arms["plain"].scores["heading"].mean
        assert real["speed"].mean > 300 and frozen["speed"].mean == frozen["driven_move"].mean == 0
    else:
        assert real["score_after_goal"].mean == 0 and frozen["score_after_goal"].mean == 1


def test_the_commands_run_list_and_keep_a_recorded_result(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(results, "bundled", lambda name: tmp_path / name)
    monkeypatch.setattr("miralib.experiments.paper.load", lambda **_: load(tmp_path / "model"))
    model.save(tmp_path / "model")

    def listed():
        capsys.readouterr()
        cli.main(["experiments", "--json", "--scale", "smoke"])
        found = json.loads(capsys.readouterr().out)
        assert [each["name"] for each in found] == list(NAMES)
        return tuple(found[0][key] for key in ("verdict", "scale", "stale", "source"))

    assert listed() == (None, "smoke", False, None)
    chapter = Chapter("smoke", "cpu", tmp_path)
    assert find_results(chapter, NAMES[0], False, 0, model) == {}
    warn(NAMES[0], "arena", None)
    assert "no recorded result yet" in capsys.readouterr().out
    cli.main(["experiment", NAMES[0], "--scale", "smoke", "--model", str(tmp_path / "model")])
    assert "The result is in" in capsys.readouterr().out
    assert listed() == ("can't tell at this scale", "smoke", False, "yours")
    own = results.latest(NAMES[0], "smoke")
    assert 0 < own.arms["plain"].scores["elsewhere"].mean < 1
    replace(own, settings="older").save(results.recorded_path(NAMES[0], "smoke"))
    assert listed()[2:] == (True, "recorded")
    cli.main(["experiments", "--scale", "smoke", "--game", "arena"])
    assert "recorded, stale (changed: its settings)" in capsys.readouterr().out
    book = find_results(chapter, NAMES[0], True, 1, model)["recorded"]
    warn(NAMES[0], "arena", book)
    assert book.settings == "older"
    assert "is stale" in capsys.readouterr().out and results.latest(NAMES[0], "smoke").seed == 1
    for line, word in [("emergnt", "Choose one of"), ("emergent --record --seed 1", "seed 0")]:
        with pytest.raises(SystemExit, match=word):
            cli.main(["experiment", *line.split()])
    with pytest.raises(MiraError, match="people"):
        paper.define("preference")


def played(situation, frame):
    match = Match(situation.seed)
    for row in situation.keys.swapaxes(0, 1)[:frame]:
        match.step(row)
    return match


def test_the_situations_are_what_they_say():
    still = situations.standstill(3, 8)
    assert abs(played(still, still.start).state.velocity[:, :2]).max() < 20
    assert not still.keys[:, still.start :].any()
    start = situations.kickoff(3, 8)
    assert played(start, start.fork - 1).phase == "countdown"
    assert not start.keys[..., [BOOST, JUMP]].any()
    goal = situations.goal(3, 8)
    assert [sum(played(goal, goal.fork + n).score) for n in (1, 2)] == [0, 1]
    bots, slow = (situations.in_play(3, 40, slow) for slow in (False, True))
    changes = [np.diff(s.keys[:, s.fork :], axis=1).sum() for s in (bots, slow)]
    assert changes[1] < changes[0] / 2 and played(slow, slow.fork + 39).phase == "play"


def test_a_perfect_model_is_lined_up_with_the_truth():
    case = situations.in_play(3, 8)

    class Simulator:
        size, players = (16, 28), 4

        def rollouts(self, frames, keys, seeds, absent):
            match = played(case, case.start + frames.shape[2] - 1)
            assert np.array_equal(match.render(self.size), frames[0, :, -1])
            rows = keys[0].swapaxes(0, 1)[frames.shape[2] - 1 : -1]
            return np.stack([match.step(row) or match.render(self.size) for row in rows], 1)[None]

    drawn = situations.go_on(Simulator(), [case], 4)
    assert np.array_equal(drawn, situations.truth([case], 4, (16, 28))[0])


def test_the_hud_is_read_through_noise():
    rng = np.random.default_rng(0)
    for score, clock, replay in [([0, 0], 300, False), ([3, 8], 187, True), ([1, 2], 9, False)]:
        views = rng.integers(256, size=(4, *VIEW_SIZE, 3), dtype=np.uint8)
        hud.draw(views, views[..., 0].copy(), score, clock, np.ones(4), replay)
        views = (views + rng.normal(0, 30, views.shape)).clip(0, 255).astype(np.uint8)
        assert (read_clock(views) == clock).all() and (read_goals(views) == score).all()
        assert (read_replay(views) == replay).all()


def test_a_car_returns_only_after_a_second_away():
    seen = np.zeros((1, 4, 8, 4), int)
    seen[0, 0, :, 0] = seen[0, 0, :, 1] = 1  # the view's own car, and one that stays
    seen[0, 0, [0, 6, 7], 2] = seen[0, 0, [0, 5], 3] = seen[0, 1, 7, 0] = 1
    stay, back = comings(seen > 0, seen)
    assert stay[0, 0].sum(0).tolist() == [0, 8, 1, 1]
    assert np.argwhere(back).tolist() == [[0, 0, 6, 2], [0, 0, 7, 2]]


def test_a_misspelt_test_is_refused():
    for measure in (Emergent(), Failures()):
        with pytest.raises(MiraError, match="tests"):
            changed(measure, {"tests": ["__call__"]})
