"""A model of another game is scored on matches of its own, and never in the arena."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny

from miralib import MiraError, cli, experiments, load
from miralib.bench import run as benchmark
from miralib.config import changed
from miralib.data import Dataset, open_dataset
from miralib.data.importer import import_videos
from miralib.data.split import for_training
from miralib.data.video import write_video
from miralib.experiments.paper import NAMES, define
from miralib.metrics import arr, evaluate, networks, objects, state_probe
from miralib.metrics.bank import Bank
from miralib.metrics.card import report_card
from miralib.metrics.held_out import held_out
from miralib.metrics.report import table
from miralib.play.game import Game
from miralib.study import film
from miralib.training import load_recipe, train

FPS, FRAMES = 6, 132


def imported(folder, levels, frames=FRAMES):
    """A match for each level. Its red is that level, and its green counts the frames."""
    for number, level in enumerate(levels):
        video = np.zeros((frames, *tiny.SIZE, 3), np.uint8)
        video[..., 0], video[..., 1] = level, np.arange(frames)[:, None, None]
        path = write_video(folder / "recorded" / f"run {number}.mp4", video, FPS)
        path.with_suffix(".csv").write_text("time,key,event\n1,fire,down\n2,fire,up\n")
    return import_videos(folder / "recorded", folder / "data", FPS, tiny.SIZE, separate=True)


def recipe_for(data, dino, **changes):
    small = tiny.recipe(dino)
    small["stages"] = small["stages"][:1]
    small["world"] |= {"players": 1, "key_names": data.key_names}
    small["codec"]["fps"] = FPS
    return changed(load_recipe("smoke"), small | changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory, dino):
    """The folder of a dataset and a model, and the matches that training read."""
    folder, read, clip = tmp_path_factory.mktemp("game"), set(), Dataset.clip

    def watched(self, match, *args, **options):
        read.add(self._entry(match).match_id)
        return clip(self, match, *args, **options)

    data = imported(folder, [40, 120, 200])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(folder / "home"))
        patch.setattr(Dataset, "clip", watched)
        train(recipe_for(data, dino), folder / "model", data=data, device="cpu")
    return folder, read


@pytest.fixture
def model(run):
    return load(run[0] / "model", "cpu")


def reds(unseen):
    return {round(unseen.data.clip(m, 0, 1).frames[..., 0].mean(), -1) for m in unseen.data.matches}


@pytest.mark.parametrize("count, share, kept", [(1, 0.1, 1), (2, 0.1, 1), (40, 0.1, 36), (3, 0, 3)])
def test_the_last_matches_are_held_out_and_one_always_stays(count, share, kept):
    data = open_dataset()
    data.matches = tuple(range(count))
    assert for_training(data, share).matches == tuple(range(kept)) and len(data) == count


def test_training_reads_no_match_that_is_scored(run, model):
    unseen, ids = (
        held_out(model, None, 0),
        [m.match_id for m in open_dataset(run[0] / "data").matches],
    )
    assert run[1] == set(ids[:2]) and [m.match_id for m in unseen.data.matches] == ids[2:]
    starts = sorted(start for _, start in unseen._starts([26]))
    assert starts == [0, 26, 52, 78, 104]


def test_the_card_has_what_needs_no_simulator_and_no_targets(run, model, dino, monkeypatch):
    monkeypatch.setattr("miralib.metrics.clips.Match", None)
    small = networks.JUDGES["dinov2-small"]._replace(source=dino)
    monkeypatch.setitem(networks.JUDGES, "dinov2-small", small)
    result = report_card(model, seconds=5, networks=["dinov2-small"], perceptual=["resnet18"])
    sections = result["card"]["sections"]
    assert list(sections) == ["basics", "reconstruction", "distances", "drift"]
    assert [each["note"] for each in sections.values()] == [""] * 4
    assert all(each["rows"] for each in sections.values())
    assert result["card"]["targets"] == [] and result["settings"]["clips"] == 5
    text = table(result)
    assert "1 of the matches in" in text and "PSNR at 1.667 s" in text and "Verdict" not in text
    # The true green rises by 10 levels over the horizon, and nothing else changes.
    frozen = 10 * np.log10(255**2 / (10**2 / 3))
    assert result["scores"]["psnr_frozen"]["mean"] == pytest.approx(frozen, abs=1)


def test_the_command_finds_moved_data_only_when_told(run, model, tmp_path, capsys):
    moved = replace(model.trained_on, path=str(tmp_path / "gone"))
    replace(model, trained_on=moved).save(tmp_path / "model")
    line = ["evaluate", str(tmp_path / "model"), "--json", "--rollouts", "0", "--only", "basics"]
    with pytest.raises(SystemExit, match="has left .*gone. Say where it is, with --data"):
        cli.main(line)
    cli.main([*line, "--data", str(shutil.copytree(run[0] / "data", tmp_path / "copy"))])
    assert json.loads(capsys.readouterr().out)["data"]["matches"] == 1


def test_a_learned_match_is_known_under_another_name_and_a_new_one_under_its(model, tmp_path):
    assert reds(held_out(model, imported(tmp_path, [80, 40]), 0)) == {80}
    with pytest.raises(MiraError, match="has learned from every match"):
        held_out(model, imported(tmp_path / "again", [120]), 0)
    with pytest.raises(MiraError, match="too short"):
        evaluate(model, data=imported(tmp_path / "short", [80], frames=30))
    with pytest.raises(MiraError, match="is of the arena"):
        evaluate(model, data=open_dataset())
    with pytest.raises(MiraError, match="takes no --data"):
        evaluate(tiny.model(), data=open_dataset())


def test_further_training_remembers_what_its_start_learned(run, dino, tmp_path, home):
    data = imported(tmp_path, [80, 160, 40])
    recipe = recipe_for(data, dino, held_out=0.67)
    train(recipe, tmp_path / "more", "world", data, start=run[0] / "model", device="cpu")
    assert reds(held_out(load(tmp_path / "more", "cpu"), None, 0)) == {160}


def test_a_run_that_began_on_all_its_data_goes_on_so(run, dino, tmp_path, home):
    data = open_dataset(run[0] / "data")
    train(recipe_for(data, dino, held_out=0), tmp_path / "out", "codec", data, device="cpu")
    train(recipe_for(data, dino), tmp_path / "out", data=data, device="cpu")
    with pytest.raises(MiraError, match="has learned from every match"):
        evaluate(load(tmp_path / "out", "cpu"))


def test_a_model_that_kept_no_list_needs_other_data(run, model, tmp_path):
    model.save(tmp_path / "model")
    replace(model, trained_on=None).save(tmp_path / "model")
    old = load(tmp_path / "model", "cpu")
    with pytest.raises(MiraError, match="does not know where.*--data"):
        report_card(old)
    with pytest.raises(MiraError, match="was trained on .*data. Give it"):
        report_card(old, data=run[0] / "data")
    result = report_card(old, rollouts=0, only=["basics"], data=imported(tmp_path, [220]))
    assert "taken to be unseen" in table(result)


def test_a_pushed_model_keeps_its_list_and_not_its_path(model, monkeypatch):
    pushed = []
    monkeypatch.setattr("miralib.hub.upload", lambda folder, *_: pushed.append(load(folder, "cpu")))
    model.push("someone/model")
    assert pushed[0].trained_on == replace(model.trained_on, path=None)


def test_its_speed_needs_no_simulator(run, monkeypatch):
    monkeypatch.setattr(benchmark.authors, "installed", lambda: False)
    monkeypatch.setattr(benchmark.streaming, "first_frame", lambda *_: {})  # it compiles afresh
    result = benchmark.bench(run[0] / "model", "smoke", steps=1, device="cpu")
    assert result["shape"]["players"] == 1 and result["training"] and result["growth"]


@pytest.mark.parametrize(
    "use",
    [
        Bank,
        lambda model: experiments.run(define(NAMES[0], "smoke"), model),
        lambda model: report_card(model, only=["hits"]),
        lambda model: Game(model, 0, compare=True),
        lambda model: next(film({"a": model, "b": model}, "quality")),
        arr.model_arr,
        lambda model: objects.in_batches(model, [], [], []),
        lambda model: state_probe.state_probes(model, 2),
    ],
)
def test_whatever_needs_the_simulator_refuses_it(model, use):
    with pytest.raises(MiraError, match="needs the arena's simulator"):
        use(model)
