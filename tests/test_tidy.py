"""A result keeps every seed's and clip's scores, and gives them as tidy tables."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tiny
from test_experiments import brighter, toy

from miralib import cli
from miralib.errors import MiraError
from miralib.experiments import Arm, loss_table, results, run, score_table
from miralib.experiments.cache import _losses
from miralib.experiments.evidence import over_seeds_and_clips
from miralib.experiments.report import markdown
from miralib.store import write_json

pytestmark = pytest.mark.usefixtures("seeded", "home", "unrehearsed")


def test_a_verdict_can_be_worked_out_again_from_the_file(tmp_path):
    arms = {"base": Arm(), "=1+1, é": Arm(sampling={"steps": 1})}
    result = run(toy(arms, (brighter("=1+1, é", "base"),)), tiny.model())
    cli.main(["experiments", "--yours", "--scores", str(path := tmp_path / "new" / "mine.CSV")])
    table = pd.read_csv(path)
    assert list(table) == ["experiment", "game", "arm", "seed", "clip", "score", "value"]
    assert table.value.tolist() == score_table([result]).value.tolist() and len(table) == 4 * 8
    by_arm = table.pivot(index=["arm", "seed"], columns="clip", values="value")
    again = over_seeds_and_clips((by_arm.loc["'=1+1, é"] - by_arm.loc["base"]).to_numpy())
    assert again.mean == pytest.approx(result.findings[0].found.mean, abs=1e-3)


def test_a_result_of_the_first_version_opens_and_has_no_clips_to_give(tmp_path, monkeypatch):
    old = results.read(Path(__file__).parent / "released" / "result.json")
    assert (old.game, old.verdict) == ("arena", "agrees")
    assert "ball_control: the same tokens' attention" in markdown(old)
    with pytest.raises(MiraError, match="Run it again"):
        score_table([old])
    old.save(results.own_path(old))
    assert results.latest(old.name) == old
    monkeypatch.chdir(tmp_path)
    for line, words in [
        ("--yours --scores x.csv", "No result at cpu scale"),
        ("--scores x.json", "end in .csv"),
        ("--yours", "goes with --scores"),
    ]:
        with pytest.raises(SystemExit, match=words):
            cli.main(["experiments", *line.split()])
    assert not list(tmp_path.glob("x.*"))


def test_a_loss_curve_is_the_means_of_runs_of_updates(tmp_path):
    rows = [{"step": n + 1, "loss": n} for n in range(64)] + [{"step": 65, "distillation": 9}]
    for link in "ab":
        write_json(tmp_path / link / "history" / "single.json", {"steps": rows})
    curves = _losses([tmp_path / "a", tmp_path / "b"])
    assert list(curves) == ["single", "single'"]
    result = run(toy().only(["base"]), tiny.model())
    trained = replace(result.arms["base"], losses=(curves,))
    table = loss_table([replace(result, arms=result.arms | {"base": trained})])
    first = table[table.stage == "single"]
    assert first["update"].tolist() == [*range(2, 65, 2)]
    assert first.loss.tolist() == [n + 0.5 for n in range(0, 64, 2)]
