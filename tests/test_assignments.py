"""The solutions pass and train, the blanks fail, and a class is marked."""

import importlib
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch

from miralib import MiraError, cli
from miralib.assignments import check, report
from miralib.assignments.blanks import blank_files
from miralib.assignments.checking import BLANK, PASSED, STEPS, verdict
from miralib.assignments.marking import mark
from miralib.data.video import read_video
from miralib.files import bundled
from miralib.play import OwnModel
from miralib.play.controller import Controller
from miralib.table import Match, find_bodies

SOLUTIONS = bundled("solutions")
EVERY_STEP = [step for steps in STEPS.values() for step in steps]


@pytest.fixture(scope="module")
def solved():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOLUTIONS)
        modules = [importlib.import_module(name) for name in STEPS]
    yield SimpleNamespace(**{name: x for module in modules for name, x in vars(module).items()})
    for name in STEPS:
        del sys.modules[name]


@pytest.mark.parametrize("step", EVERY_STEP)
def test_each_solution_passes(solved, step):
    assert verdict(step, getattr(solved, step)) == PASSED


@pytest.mark.parametrize("step", EVERY_STEP)
def test_an_answer_of_the_wrong_kind_is_told_so(step):
    for answer in (lambda *given: None, lambda *given: torch.zeros(3), lambda: 0):
        assert verdict(step, answer).startswith("Not yet.")


@pytest.mark.parametrize(
    "assignment, step, right, wrong, hint",
    [
        ("a1_codec", "to_frames", ".round().clamp", ".clamp", "nearest level"),
        ("a1_codec", "fit", "        schedule.step()\n", "", "never falls"),
        ("a1_codec", "fit", "        optimiser.zero_grad()\n", "", "add up"),
        ("a1_codec", "paint", "return picture", "return pitcure", "In `paint`, line"),
        ("a2_flow", "interpolate", "lerp(z0, z1", "lerp(z1, z0", "0 is the noise"),
        ("a2_flow", "flow_loss", "(z1 - z0)", "(z0 - z1)", "from the data to the noise"),
        ("a2_flow", "flow_times", "rand(z.shape[:2])", "rand(len(z), 1).repeat(1, 4)", "its own"),
        ("a2_flow", "clip_loss", "randn_like(moves)", "rand_like(moves)", "standard normal"),
        ("a3_transformer", "attend", " / q.shape[-1] ** 0.5", "", "root of d"),
        ("a3_transformer", "Ring", "position % self.window", "position", "After latent 4"),
        ("a3_transformer", "Transformer", "mask, write)\n        x", "mask)\n        x", "cache"),
        ("a4_players", "warm_start", "deepcopy(single)", "single", "deep copy"),
    ],
)
def test_a_usual_mistake_gets_its_own_hint(solved, assignment, step, right, wrong, hint):
    source = (SOLUTIONS / f"{assignment}.py").read_text(encoding="utf-8")
    assert source.count(right) == 1
    exec(source.replace(right, wrong), names := {"__name__": assignment})
    assert hint in verdict(step, names[step])


def test_check_prints_only_in_the_students_own_notebook(solved, capsys):
    def window_mask(steps, window):
        return torch.eye(steps) > 0

    check(window_mask)
    window_mask.__module__ = "__main__"
    check(window_mask)
    said = "window_mask: Not yet. The result is 0 at [1, 0], and should be 1.\n"
    assert capsys.readouterr().out == said
    with pytest.raises(MiraError, match="No step is called 'print'"):
        check(print)


def test_the_codec_keeps_every_body_in_its_place(solved, seeded):
    codec = solved.train_codec(steps=20)
    stream, match = OwnModel(lambda kickoff: solved.ThroughCodec(codec), 4).start(), Match(0)
    for _ in range(10):
        frames = stream.step(np.zeros((4, 2, 6)), absent=range(4))
        match.step()
        match.step()
    assert np.abs(find_bodies(frames[:, -1]) - match.places()).max() < 0.5


def test_the_solutions_train_a_model_that_can_be_driven(solved, seeded, tmp_path):
    codec = solved.train_codec(steps=20)
    clips = solved.Clips(codec, rounds=6)
    mlp = solved.train_mlp(clips, steps=500)
    stream = OwnModel(partial(solved.Stream, codec, mlp), players=1).start()
    keys = np.isin(np.arange(6), [3])[None, None].repeat(2, 1)  # D, for half a second
    right = find_bodies([stream.step(keys) for _ in range(5)][-1])[0, -1, 1, 0]
    assert right > Match(0).places()[1, 0] + 4

    net = solved.train_players(solved.train_transformer(clips, steps=2), clips, steps=2)
    model = OwnModel(partial(solved.CachedStream, codec, net), players=4)
    assert "all views agree" in report(model, matches=1)
    player, sent = Controller(model, lambda message, image: sent.append(message)), []
    player.reset(compare=True)
    player.drive([("D", 0.2)])
    player.receive({"type": "hello"})
    assert len(read_video(player.save(tmp_path / "match.mp4"))) == 4
    assert sent[0]["title"] == "Air hockey"
    player.close()
    first, again, other = (model.start(seed).step(np.zeros((4, 2, 6))) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_the_report_gives_the_real_game_full_marks():
    class Real:
        def __init__(self, kickoff):
            self.match = Match(0)

        def step(self, keys, absent):
            rows = keys.numpy().swapaxes(0, 1)
            return np.stack([self.match.step(row) or self.match.render() for row in rows], 1)

    rows = report(OwnModel(Real, 4), matches=2).splitlines()[2:]
    assert len(rows) == 4 and all(row.count("| 100%") == 3 for row in rows)
    with pytest.raises(MiraError, match=r"must return uint8 \[1, 2, 48, 80, 3\]"):
        stream = SimpleNamespace(step=lambda keys, absent: torch.zeros(3))
        OwnModel(lambda kickoff: stream, 1).start().step(np.zeros((1, 2, 6)))


def test_a_class_is_marked(tmp_path, capsys):
    blank, mixed = tmp_path / "class/=blank", tmp_path / "class/Zoë/unzipped"
    blank.mkdir(parents=True)
    for name, content in blank_files().items():
        assert b"SOLUTION" not in content
        (blank / name).write_bytes(content)
    # The first as a notebook alone, with a student's litter. The last has a step that hangs up.
    shutil.copytree(SOLUTIONS, mixed)
    first = (mixed / "a1_codec.py").rename(tmp_path / "first.py").read_text(encoding="utf-8")
    cells = ["%matplotlib inline", "def broken(:", first, "while True: pass"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbformat.write(notebook, mixed / "a1_codec.ipynb")
    with (mixed / "a4_players.py").open("a") as last:
        last.write("\n# %%\ndef spoil(*given):\n    raise SystemExit\n")

    cli.main(["mark", str(tmp_path / "class"), "--out", str(out := tmp_path / "marks.csv")])
    nothing, most = (row for _, row in pd.read_csv(out).iterrows())
    assert (nothing.student, nothing.total) == ("'=blank", 0)
    assert all(nothing[step].startswith(BLANK) for step in EVERY_STEP)
    assert (most.student, most.total) == ("Zoë", len(EVERY_STEP) - 1)
    assert "Not reached" in most.spoil and "Zoë" in capsys.readouterr().out
    with pytest.raises(MiraError, match="exists already"):
        mark(tmp_path / "class", out)
    with pytest.raises(MiraError, match="a folder for each student"):
        mark(blank, tmp_path / "other.csv")
    assert mark(tmp_path / "class", tmp_path / "slow.csv", 0.01).fit[0] == "Not reached in 0.01 s."
