"""Budgets, news and samples, and runs in other processes: workers, and the panel's."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch
from test_experiments import CALLS, Brightness, brighter, toy, trained

from miralib.book.panel import estimate, panel
from miralib.config import config
from miralib.errors import MiraError
from miralib.experiments import Arm, Claim, recorded, results, rules, run, runner
from miralib.experiments.background import Background
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import define
from miralib.experiments.plan import jobs
from miralib.experiments.progress import News, Progress
from miralib.experiments.workers import run_in_workers
from miralib.loading import load
from miralib.locks import Busy, locked
from miralib.store import write_json
from miralib.training.loop import Monitor, OutOfTime
from scripts import handover

pytestmark = pytest.mark.usefixtures("seeded", "home", "unrehearsed")
posix = pytest.mark.skipif(os.name == "nt", reason="submitit does not run on Windows")


@pytest.fixture
def weights(tmp_path, seeded, monkeypatch):
    """A model's folder. Other processes find this file's measures too."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    tiny.model().save(tmp_path / "model")
    return tmp_path / "model"


def test_only_keeps_the_claims_that_its_arms_can_answer():
    experiment = toy(claims=(brighter("lit", "base"), brighter("lit", "real")))
    assert [c.terms for c in experiment.only(["lit"]).claims] == [brighter("lit", "real").terms]
    alone = run(experiment.only(["one"]), tiny.model())
    assert list(alone.arms) == ["one", "real", "frozen"] and "can't tell" in alone.verdict
    for wrong in ([], ["lti"], "lit"):
        with pytest.raises(MiraError, match="one or more"):
            experiment.only(wrong)


def test_a_budget_scales_every_stage_and_keeps_the_rules():
    model, whole = load(), define("latent-vs-pixels")
    full = rules.budget(jobs(whole, model, 0)["latent"][0])
    half = rules.budget(jobs(replace(whole, budget=0.5), model, 0)["latent"][0])
    assert {name: 2 * x for name, x in half.items()} == full
    odd = replace(whole, budget=0.0007)  # rounding parts the arms by a step
    rules.check(odd, jobs(odd, model, 0), model)
    with pytest.raises(MiraError, match="positive"):
        replace(whole, budget=0)


def test_the_time_left_goes_by_what_has_been_timed():
    model = tiny.model()
    cache, planned = ExperimentCache(model), jobs(trained(), model, 0)
    first, progress = planned["base"][0], Progress(sum(planned.values(), []), cache, print)
    assert progress.left() == "Left: 1 codec and 6 world models and 3 scorings."
    for link, seconds in zip(first.links[:2], (500, 60), strict=True):
        write_json(cache.root / "models" / link / "done.json", {"seconds": seconds})
    # Two more stages of one view at 60 s, and three of four views at 240 s.
    assert progress.left() == "Left: 14 min, and 3 scorings not yet timed."
    write_json(cache.root / "scores" / first.hash / "done.json", {"seconds": {first.hash: 90}})
    assert progress.left() == "About 17 min left."
    assert progress.left({first.links[2]: 240}, gone=120) == "About 15 min left."


def test_a_cache_that_may_not_wait_says_that_it_is_busy():
    model = tiny.model()
    cache, job = ExperimentCache(model, wait=False), jobs(toy(), model, 0)["base"][0]
    with locked(cache.root / "scores" / f"{job.hash}.lock"), pytest.raises(Busy):
        cache.scores(job)
    assert cache.spent(job.hash) is None and cache.scores(job) and cache.spent(job.hash) > 0


@config
class Filmed(Brightness):
    def __call__(self, subject, clips, seed):
        video = np.full((2 + int(self.lamp), 16, 32, 3), 50 + 100 * self.lamp, np.uint8)
        return Brightness.__call__(self, subject, clips, seed) | {"sample": video}


def test_each_arms_sample_is_kept_beside_the_result():
    result = run(replace(toy(), measure=Filmed()), tiny.model())
    videos = results.read_samples(results.own_path(result))
    assert list(videos) == list(result.arms) and videos["lit"].shape == (3, 16, 32, 3)
    assert videos["lit"].mean((1, 2, 3)) == pytest.approx([150] * 3, abs=3)
    assert videos["base"].mean((1, 2, 3)) == pytest.approx([50, 50, 0], abs=3)


def test_a_recording_goes_on_where_another_machine_left_it(tmp_path, monkeypatch):
    whole, model, folder = replace(toy(), measure=Filmed()), tiny.model(), tmp_path / "unfinished"
    cache = ExperimentCache(model)
    run(whole.only(["base", "lit"]), model)
    assert handover.pack([whole], cache, folder) == 0  # the last arm might meet other matches
    here = run(whole, model)
    assert handover.pack([whole], cache, folder) == 5  # with the two controls
    assert handover.unpack([whole], cache, folder) == 0

    monkeypatch.setenv("MIRALIB_HOME", str(tmp_path / "busy machine"))
    cache.scores(jobs(whole, model, 0)["real"][0])
    with pytest.raises(MiraError, match=r"Part of seed 0 of .* was scored here"):
        handover.unpack([whole], cache, folder)

    monkeypatch.setenv("MIRALIB_HOME", str(tmp_path / "other machine"))
    CALLS.clear()
    assert handover.unpack([whole], cache, folder) == 5
    there = run(whole, model)
    assert not CALLS and there.findings == here.findings
    assert there.arms == here.arms and there.machine == here.machine
    videos = results.read_samples(results.own_path(there))
    assert videos["lit"].mean((1, 2, 3)) == pytest.approx([150] * 3, abs=3)
    assert handover.pack([], cache, folder) == 0 and not list(folder.iterdir())


def test_a_cached_score_keeps_the_machine_that_made_it():
    model, threads = tiny.model(), torch.get_num_threads()
    first = run(toy().only(["base", "lit"]), model)
    torch.set_num_threads(threads + 1)
    try:
        again, mixed = run(toy().only(["base", "lit"]), model), run(toy(), model)
    finally:
        torch.set_num_threads(threads)
    assert again == first and first.machine["threads"] == threads
    other = {threads: f"{threads + 1},.*: one .seed 0..$", threads + 1: f"{threads},.*: base.*lit"}
    assert re.search("threads " + other[mixed.machine["threads"]], mixed.notes[-1])


def test_a_finished_seed_is_handed_over_and_a_begun_one_is_not(tmp_path):
    experiment, cache = define("forcing"), ExperimentCache(tiny.model())
    planned = jobs(experiment, cache.model, 0)
    finished = [planned[arm][1] for arm in ("diffusion", "teacher")]
    begun = [planned["real"][0], planned["frozen"][0], planned["teacher"][2]]
    for job in finished + begun:
        write_json(cache.entry(job) / "done.json", {"scores": {}, "seconds": {job.hash: 1}})
    handover.pack([experiment], cache, tmp_path / "packed")
    assert {path.stem for path in (tmp_path / "packed").iterdir()} == {j.hash for j in finished}


def test_the_time_left_has_no_model_whose_scores_were_handed_over():
    cache = ExperimentCache(tiny.model())
    planned = jobs(trained(), cache.model, 0)["base"]
    entry = {"seconds": {planned[0].hash: 30}}
    write_json(cache.entry(planned[0]) / "done.json", entry)
    left = Progress(planned, cache, print).left()
    assert left == "Left: 60 s, and 1 codec and 4 world models not yet timed."


@posix
def test_local_workers_fill_the_cache_that_a_plain_run_reads(weights, home):
    experiments = [toy(), toy(clips=9)]
    made = list(run_in_workers(experiments, 2, weights, device="cpu"))
    assert len(list(home.glob("experiments/workers/*/*_log.err"))) == 2
    news = []
    again = [run(each, load(weights, "cpu"), 0, news.append) for each in experiments]
    assert not news and {r.hash: r.arms for r in made} == {r.hash: r.arms for r in again}


@config
class Fatal(Brightness):
    """It kills the run's caller, and would then go on for long."""

    caller: int = 0

    def __call__(self, subject, clips, seed):
        Path("worker").write_text(str(os.getpid()))
        psutil.Process(self.caller).kill()
        time.sleep(120)


@posix
def test_a_local_worker_ends_when_its_caller_is_killed(weights, tmp_path):
    script = (
        "from test_experiments_running import *\n"
        "experiment = replace(toy(), measure=Fatal(caller=os.getpid()))\n"
        "list(run_in_workers([experiment], 1, sys.argv[1], device='cpu'))"
    )
    assert subprocess.run([sys.executable, "-c", script, weights], cwd=tmp_path).returncode == -9
    pid = int((tmp_path / "worker").read_text())
    assert not psutil.wait_procs([p for p in psutil.process_iter() if p.pid == pid], 60)[1]


@posix
def test_a_workers_error_is_reported(weights):
    unanswered = toy(claims=(Claim("x", {("base", "dino"): 1}),))
    with pytest.raises(MiraError, match="has no score 'dino'"):
        list(run_in_workers([unanswered], 1, weights, device="cpu"))


@posix
def test_slurm_is_asked_for_a_gpu_in_the_partition(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MiraError, match="Slurm is not at hand"):
        next(run_in_workers([toy()], 2, weights, partition="learn"))
    for name in ("srun", "sbatch"):
        (tmp_path / name).write_text(f'#!/bin/sh\n/bin/cp "$1" "{tmp_path}/asked"\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    with pytest.raises(MiraError, match="refused"):
        next(run_in_workers([toy()], 2, weights, partition="learn"))
    asked = (tmp_path / "asked").read_text()
    assert "--partition=learn" in asked and "--gpus-per-node=1" in asked


def test_the_panel_says_beforehand_how_long_the_books_run_took():
    minutes = recorded("forcing", game="table").arms["teacher"].seconds / 60 / 4
    said = estimate(define("forcing", game="table"), ["teacher"], 0.25)
    assert f"roughly {minutes:.0f} min of 1 CPU" in said


def test_a_cancelled_stage_goes_on_from_its_last_update(weights):
    pixels = {"codec": {"features": "pixels", "channels": tiny.CODEC.token_values}}
    endless = replace(trained(pixels=Arm(recipe=pixels)).only(["pixels"]), budget=10**5)
    background = Background(endless, weights, 0, "cpu")
    for news in background.news():
        if isinstance(news, News) and news.steps:
            background.cancel()
    saved = int(re.fullmatch(r"update (\d+) of single, in pixels, seed 0", background.saved)[1])
    model, resumed = load(weights, "cpu"), []
    cache = ExperimentCache(model, monitor=Monitor(stop=lambda: True))
    with pytest.raises(OutOfTime):
        runner.finish(endless, runner.prepare(endless, model, 0), cache, resumed.append)
    assert resumed[-1].step == saved + 1


def test_the_panel_cancels_and_then_trains_what_is_ticked(weights, dino):
    board = panel(trained(dino, other=Arm(recipe={}, sampling={"steps": 1})), "cpu", weights)
    for box in board.arms:
        box.value = False
    board.start.click()
    assert "Tick one" in board.status.value and not board.follower

    board.arms[0].value, board.seed.value, board.budget.label = True, 7, "twice"
    assert "the cache has them: 3. The book has not timed" in board.detail.value
    details = []
    board.detail.observe(lambda change: details.append(change.new), "value")
    before = {*psutil.Process().children()}
    board.start.click()
    assert board.start.disabled and {*psutil.Process().children()} - before
    board.cancel.click()
    board.follower.join()
    assert "Cancelled" in board.status.value and not {*psutil.Process().children()} - before

    board.start.click()
    board.follower.join()
    assert board.status.value == "Finished.", board.report.outputs
    assert any(line.startswith("Training on") for line in details)
    assert list(board.result.arms) == ["base", "real", "frozen"]
    row = board.result.arms["base"]
    assert row.seeds == (7, 8, 9) and row.budget["world_steps"] == 12
    assert bytes(board.curves.value).startswith(b"\x89PNG") and not board.start.disabled
    assert "2 times" in board.report.outputs[0]["data"]["text/markdown"]
