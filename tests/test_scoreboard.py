"""The paper's numbers, the scoreboard, and an ablation as a chapter shows it."""

import numpy as np
import pytest
import tiny

from miralib import load
from miralib.book import Chapter, ablations, comparisons, forest, text
from miralib.experiments import recorded, report, results, runner, scoreboard
from miralib.experiments.cache import Scored
from miralib.experiments.evidence import Estimate
from miralib.experiments.paper import COUNTED, EXPERIMENTS, NAMES, below_gate, define, published
from miralib.experiments.paper.generation import DRIFT, Generation
from miralib.files import bundled

pytestmark = pytest.mark.usefixtures("seeded", "home", "unrehearsed")


@pytest.mark.parametrize("name", [name for name in NAMES if published.table(name, "arena")])
def test_the_papers_own_numbers_bear_out_our_claims(name):
    """So each claim points the way that the paper does, and its margin is one that it meets."""
    experiment, rows = define(name), published.table(name, "arena")
    assert rows.keys() <= experiment.arms.keys()
    given = [claim for claim in experiment.claims if published.effect(name, claim)]
    assert given
    for claim in given:
        total = sum(w * rows[a].scores[s] for (a, s), w in claim.terms.items() if a != "real")
        assert claim.above < total < claim.below, claim.says


@pytest.mark.parametrize("name", [x for x in EXPERIMENTS["table"] if x in published.TABLES])
def test_a_win_on_the_table_points_the_way_of_the_papers_numbers(name):
    experiment = define(name, game="table")
    assert published.TABLES[name].keys() <= experiment.arms.keys()
    given = [(claim, published.effect(name, claim, "table")) for claim in experiment.claims]
    assert any(theirs for _, theirs in given)
    for claim, theirs in given:
        if theirs and claim.above > 0:
            weights = [claim.terms[x] * published.sign(x[1]) for x in published.compared(claim)]
            assert np.dot(weights, theirs) > 0, claim.says


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    """`forcing`, recorded from a stand-in for its cache in which the teacher is 30 worse."""

    def scores(self, job):
        teacher = bool(job.recipe and job.recipe.stages[0].objective.teacher_forcing)
        level = 100 + 30 * teacher + 20 * bool(job.recipe) + np.arange(8.0)
        found = dict.fromkeys(("frames", "clips", "arr", *DRIFT), level)
        return Scored(found, {job.hash: 60.0}, {job.hash: self.machine})

    frames = 20 * len(define("forcing").measure.sampled)
    monkeypatch.setattr(runner.ExperimentCache, "scores", scores)
    monkeypatch.setattr(
        runner.ExperimentCache, "sample", lambda *_: np.zeros((frames, 16, 32, 3), np.uint8)
    )
    monkeypatch.setattr(results, "bundled", lambda name: tmp_path / name)
    return runner.publish(runner.run(define("forcing"), tiny.model()))


def test_the_scoreboard_has_each_claim_beside_the_papers(made_up):
    experiment = define("forcing")
    board = scoreboard.claims(experiment, made_up)
    assert (
        "| Distance from real frames: `teacher` − `diffusion` is above 0 | gFID (lower is better): "
        "`diffusion` 10.7; `teacher` 32.5 | `diffusion` 124; `teacher` 154 | 30.0 ± 0.0 | "
        "30.0 ± 0.0 | **agrees** |"
    ) in board
    assert scoreboard.claims(experiment, None).count("not run") == len(experiment.claims)
    row = scoreboard.overview([experiment], {("forcing", "arena"): made_up})
    assert "between models that fail the gate | 8 min of " in row


def test_the_tally_has_one_main_claim_of_each_experiment_whose_models_work():
    assert len({name.removesuffix("-codec") for name, _ in COUNTED}) == len(COUNTED) == 20
    for name, game in COUNTED:
        assert sum(not claim.aside for claim in define(name, game=game).claims) == 1, name
        assert recorded(name, game=game), name
    books = (recorded(name, game=game) for game, names in EXPERIMENTS.items() for name in names)
    assert not [book.name for book in books if book and below_gate(book)]
    uncounted = [("forcing", "arena"), ("failures", "table"), ("decoder-size", "table")]
    verdicts = dict.fromkeys([*uncounted, ("latent-rate-codec", "arena")], "agrees")
    assert "none has been tested" in scoreboard.tally(verdicts)
    verdicts |= {("forcing", "table"): "disagrees", ("decoder-size-codec", "arena"): "agrees"}
    assert scoreboard.tally(verdicts) == (
        "Of MIRA's 20 main claims, 2 have been tested between models that work. We agree with the "
        "paper in 1, disagree in 1, and can't tell in 0."
    )
    assert "claims, all have been tested" in scoreboard.tally(dict.fromkeys(COUNTED, "agrees"))


def test_right_of_zero_agrees_whichever_way_a_claim_points(monkeypatch):
    groups = {
        (name, game): scoreboard.effects(define(name, game=game), book)
        for game, names in EXPERIMENTS.items()
        for name in names
        if (book := recorded(name, game=game))
    }
    for effect in (effect for effects in groups.values() for effect in effects):
        assert effect.verdict == Estimate(effect.ours, effect.margin, 2).judge(above=0)
    (main, *_) = effects = groups["latent-vs-pixels", "table"]
    lead = recorded("latent-vs-pixels", game="table").findings[0].found
    assert (main.ours, main.margin, main.no_difference) == (lead.mean - 0.05, lead.margin, -0.05)
    assert main.paper > main.ours and main.in_units.endswith("points; needs above 5")
    assert groups["cross-view-attention", "table"][0].no_difference is None
    shown = []
    monkeypatch.setattr(forest, "show", lambda figure, caption: shown.extend(figure.axes))
    forest.forest({"latent-vs-pixels": effects, "empty": []}, "")
    drawn = [bars[0].get_xdata()[0] for bars in shown[0].containers]
    assert drawn == pytest.approx([100 * effect.ours for effect in effects])


def test_each_link_leads_to_a_chapter_that_shows_the_experiment():
    assert all(".ipynb" in scoreboard.link(name) for name in NAMES)
    for name, chapter in scoreboard.CHAPTERS.items():
        text = (bundled("notebooks") / f"{chapter}.py").read_text(encoding="utf-8")
        assert f'"{name}"' in text or f'"{name}-codec"' in text


def test_more_lines_than_colours_all_look_different(made_up, monkeypatch):
    shown = []
    monkeypatch.setattr(comparisons.go.Figure, "show", lambda self, how: shown.extend(self.data))
    points = [comparisons.Point(f"line {n}", 1, "teacher", "frames") for n in range(16)]
    comparisons.lines({"recorded": (made_up, points)}, "frames", "x", "", log=False)
    assert len({(line.line.color, line.marker.symbol) for line in shown}) == 16


@pytest.mark.parametrize(("log", "ticks"), [(True, (1, 2, 100)), (False, (1, 100))])
def test_close_points_keep_their_places_and_share_a_label(log, ticks, made_up, monkeypatch):
    shown = []
    monkeypatch.setattr(comparisons.go.Figure, "show", lambda self, how: shown.append(self))
    points = [comparisons.Point("line", x, "teacher", "frames") for x in (1, 1.1, 2, 100)]
    comparisons.lines({"recorded": (made_up, points)}, "frames", "x", "", log)
    assert shown[0].data[0].x == (1, 1.1, 2, 100) and shown[0].layout.xaxis.tickvals == ticks


def test_a_figure_that_rounds_to_nothing_has_no_sign():
    assert report.figure(Estimate(-0.0001, 0.023, 128)) == "0.000 ± 0.023"
    assert report.points(Estimate(-0.0001, 0.023, 128)) == "0.0 ± 2.3 points"
    assert report.points(Estimate(-0.001, 0.023, 128)) == "−0.1 ± 2.3 points"


def test_a_results_means_leave_out_the_controls(made_up):
    assert made_up.means("frames") == {"diffusion": 123.5, "teacher": 153.5}


def test_an_arms_loss_is_drawn_as_the_mean_of_its_seeds(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(ablations, "warn", lambda *_: None)
    monkeypatch.setattr(ablations.plots, "lines", lambda series, *_, log: drawn.update(series))
    chapter, model = Chapter("cpu", "cpu", tmp_path), load(device="cpu", game="table")
    ablations.Ablation(chapter, "data-scaling", False, 0, model).losses("single", "")
    assert list(drawn) == ["60 s", "180 s", "600 s", "1800 s"]
    seeds = [x["single"] for x in recorded("data-scaling", game="table").arms["60 s"].losses]
    updates, loss = drawn["60 s"]
    assert updates[-1] == 1440 and loss[-1] == pytest.approx(sum(x[1][-1] for x in seeds) / 3)


def test_a_rerun_is_drawn_beside_the_recorded_result_and_the_papers(made_up, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(text, "display", lambda data, raw: shown.append(data["text/markdown"]))
    monkeypatch.setattr(ablations, "video", lambda frames, caption: shown.append(frames))
    monkeypatch.setattr(comparisons, "show", lambda figure, caption: shown.append(figure))
    monkeypatch.setattr(comparisons.go.Figure, "show", lambda self, how: shown.append(self))
    opened = ablations.Ablation(Chapter("cpu", "cpu", tmp_path), "forcing", True, 7, tiny.model())
    assert recorded("forcing") == made_up and opened.results["yours"].seed == 7

    assert not shown  # a chapter opens on its question and its rollouts
    opened.rollouts("")
    assert [len(video) for video in shown] == [20 * len(define("forcing").measure.sampled)] * 2
    opened.figure(["frames"], "")
    ours, theirs = shown[-1].axes
    assert [bars[0].get_xdata()[0] for bars in ours.containers] == [123.5, 153.5] * 2
    assert list(theirs.lines[0].get_xdata()) == [10.7, 32.5]
    opened.drift("")
    assert [line.name for line in shown[-2].data][1::2] == ["teacher, recorded", "teacher, yours"]
    assert shown[-2].data[0].x == (4, 12, 35, 102, 300) == (*Generation(late=300).marks.values(),)
    opened.tables(["frames"])
    assert "| teacher | 154 ± 2 | teacher forcing | 32.5 |" in shown[-4]
    assert [line[:12] for line in shown[-2:]] == ["**Recorded:*", "**Yours:** `"]
