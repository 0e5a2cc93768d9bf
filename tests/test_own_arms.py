"""Ideas and patches from a cell as arms, at the cpu scale's width, and their cache."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from test_experiments import toy

import miralib
from miralib import MiraError, cli
from miralib.arena import hud
from miralib.book.panel import panel
from miralib.codec import Codec
from miralib.config import changed
from miralib.experiments import Arm, Claim, arm_model, compare, report, run, training
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.plan import jobs, outline
from miralib.experiments.rules import budget
from miralib.experiments.videos import VideoScores
from miralib.experiments.workers import run_in_workers
from miralib.fingerprint import Survey
from miralib.stream import Runtime
from miralib.training.loop import Monitor, OutOfTime
from miralib.world import WorldModel, flow, objective

pytestmark = pytest.mark.usefixtures("seeded", "home", "unrehearsed")
CELL = '''
import torch
from miralib.layers.stack import Block
from miralib.world import objective

GAIN = 1.0

class Mixing(Block):
    def __init__(self, cfg, timed, conditioned):
        super().__init__(cfg, timed, conditioned)
        self.mix = torch.nn.Conv1d(cfg.width, cfg.width, 3, padding=1, bias=False)

    def forward(self, x, c, context):
        return super().forward(x + self.mix(x.flatten(0, 2).mT).mT.reshape(x.shape), c, context)

def slowness(prediction):
    return 10 * prediction.velocity.square().mean()

def leap(v, z, times, shape):
    return z + GAIN * v(z, z.new_zeros(shape), z.new_ones(shape))

def error(drawn, real):
    """The mean error of a pixel."""
    return abs(drawn - real.astype(float)).mean()

def negated(*arguments, original=objective.world_loss):
    loss, report = original(*arguments)
    return -loss, report
'''
BASE = Arm(recipe={}, codec="given")


@pytest.fixture
def cell():
    space = {"__name__": "__main__"}
    exec(CELL, space)
    return space


@pytest.fixture
def model(dino, seeded):
    return replace(tiny.model(dino), runtime=Runtime(kernels="reference"))


def experiment(cell, **arms):
    """One seed, of three updates."""
    made = toy({"base": BASE, **arms}, (Claim("x", {("base", "light"): 1}),), scale="smoke")
    world = {"players": 1, "stack": {"width": 128, "heads": 4, "layers": 1}}
    baseline = changed(made.baseline, {"world": world, "stages": made.baseline.stages[:1]})
    measure = VideoScores(functions=(cell["error"],), seconds=0.1)
    return replace(made, baseline=baseline, measure=measure, clips=2, claims=())


def ideas(cell):
    return experiment(
        cell,
        block=replace(BASE, block=cell["Mixing"]),
        loss=replace(BASE, loss=cell["slowness"]),
        sampler=replace(BASE, sampler=cell["leap"]),
    )


def errors(result):
    return {name: row.scores["error"].mean for name, row in result.arms.items()}


def models(home):
    return {path.parent.name for path in home.glob("experiments/cache/*/models/*/world.*")}


def test_each_idea_is_an_arm_whose_model_is_saved_and_loaded(cell, model, home, tmp_path):
    mine = ideas(cell)
    result = run(mine, model)
    assert len({*errors(result).values()}) == 6 and errors(result)["real"] == 0
    assert len(models(home)) == 3  # the sampler's arm has the baseline's weights
    assert result.arms["block"].config["block"] == "Mixing"
    assert "| The mean error of a pixel |" in report.markdown(replace(result, scale="cpu"))

    trained = arm_model(mine, "block", model)
    assert trained.runtime == model.runtime and len(models(home)) == 3
    assert arm_model(mine, "sampler", model).sampler is cell["leap"]
    trained.save(tmp_path / "mine")
    again = replace(miralib.load(tmp_path / "mine", block=cell["Mixing"]), runtime=model.runtime)
    assert np.array_equal(*(m.start().step(np.ones((1, 9))) for m in (trained, again)))

    cell["GAIN"] = 0.5  # an edit of the sampler, and a new score, train nothing
    spread = {}
    exec("def spread(drawn, real): return drawn.std()", spread)
    edited = run(replace(mine, scores=(spread["spread"],)), model)
    assert [a for a, x in errors(edited).items() if x != errors(result)[a]] == ["sampler"]
    assert edited.arms["base"].hashes[0] == result.arms["base"].hashes[0]
    assert edited.arms["base"].scores["spread"].mean > 0 and len(models(home)) == 3


def test_a_patch_has_its_own_entries_and_checkpoints(cell, model, home, monkeypatch):
    mine = experiment(cell)
    with monkeypatch.context() as patch:
        patch.setattr(objective, "world_loss", cell["negated"])
        with pytest.raises(OutOfTime):  # it leaves a checkpoint
            stopped = ExperimentCache(model, monitor=Monitor(deadline=0))
            stopped.subject(jobs(mine, model, 0)["base"][0])
    (checkpoint,) = home.rglob("checkpoints/single.safetensors")
    sound = errors(run(mine, model))
    with monkeypatch.context() as patch:
        patch.setattr(objective, "world_loss", cell["negated"])
        assert checkpoint.exists() and errors(run(mine, model))["base"] != sound["base"]
        broken = arm_model(mine, "base", model, seed=5)
    assert not tiny.same_weights(broken.world, arm_model(mine, "base", model, seed=5).world)
    assert errors(run(mine, model)) == sound and len(models(home)) == 4

    with monkeypatch.context() as patch:
        patch.setattr(flow, "integrate", cell["leap"])
        assert errors(run(mine, model))["base"] != sound["base"] and len(models(home)) == 4


def test_a_patch_to_the_arena_makes_new_matches(cell, model, home, monkeypatch):
    before = arm_model(experiment(cell), "base", model)
    monkeypatch.setattr(hud, "draw", lambda views, *rest: views.fill(0))
    after = arm_model(experiment(cell), "base", model)
    assert len(list(home.glob("experiments/data/*/index.json"))) == 2
    assert not tiny.same_weights(before.world, after.world)


def test_all_the_code_that_trains_is_in_the_hash(cell, model):
    """The hash leaves out streams, and a codec's leaves out the world model's training."""
    mine, ran = experiment(cell, own=Arm(recipe={})), set()
    mine = replace(
        mine, baseline=changed(mine.baseline, {"codec": {"extractor": model.codec.cfg.extractor}})
    )
    job, before = outline(mine, model, 0)["own"][0], None

    def note(frame, event, _):
        if event == "call" and (module := frame.f_globals.get("__name__", "")).startswith(
            "miralib"
        ):
            ran.add(f"{module}.{frame.f_code.co_qualname.split('.')[0]}")

    for world in (False, True):
        hashed = Survey([training.train_link], training.not_run(world, drawing=False)).hashes
        out = miralib.files.home() / str(world)
        ran.clear()
        sys.setprofile(note)
        try:
            training.train_link(out, job.recipe, job.arm, before, model, Monitor())
        finally:
            sys.setprofile(None)
        before = out
        assert (
            len(ran) > 50
            and {x for x in ran - hashed.keys() if "<" not in x and "__" not in x} == set()
        )


def test_a_rerun_takes_nothing_from_the_cache(cell, model, home, monkeypatch):
    def written():
        return {path: path.stat().st_mtime_ns for path in home.glob("**/cache/**/done.json")}

    mine = experiment(cell)
    first, before = run(mine, model), written()
    assert run(mine, model) == first and written() == before
    assert errors(run(mine, model, rerun=True)) == errors(first)
    assert written().keys() == before.keys() and not written().items() & before.items()

    controls = experiment(cell, still=Arm(control="frozen")).only(["still"])
    monkeypatch.setattr("miralib.experiments.paper.define", lambda name, scale, game: controls)
    before = written()
    cli.main(["experiment", "toy"])
    before = dict(written().items() - before.items())
    cli.main(["experiment", "toy", "--rerun"])
    assert before and before.keys() <= written().keys() and not written().items() & before.items()


def test_a_hook_on_the_given_model_counts_or_is_refused(cell, model):
    mine = experiment(cell, given=Arm())
    plain = errors(run(mine.only(["given"]), model))
    with model.codec.head.register_forward_hook(lambda module, x, y: 0 * y):
        assert errors(run(mine.only(["given"]), model))["given"] != plain["given"]
        with pytest.raises(MiraError, match=r"codec\.head has a hook.*'base'"):
            run(mine, model)


@pytest.mark.parametrize("way", ["panel", "workers"])
def test_ideas_patches_and_hooks_reach_another_process(way, cell, home, monkeypatch):
    """This process hashes them all. It finds every entry only if the other had them all too."""
    if way == "workers" and sys.platform == "win32":
        pytest.skip("submitit does not run on Windows")
    codec = Codec(changed(tiny.CODEC, {"features": "pixels", "channels": 384}))  # quick to load
    world = tiny.randomised(WorldModel(tiny.WORLD, codec.cfg))
    model = replace(tiny.model(), codec=codec, world=world, runtime=Runtime(kernels="reference"))
    every = replace(BASE, block=cell["Mixing"], loss=cell["slowness"], sampler=cell["leap"])
    mine = experiment(cell, every=every, given=Arm()).only(["every", "given"])
    monkeypatch.setattr(objective, "world_loss", cell["negated"])
    exec("def hook(module, x, y): return 0 * y", cell)
    model.world.head.register_forward_hook(cell["hook"])
    if way == "panel":
        board = panel(mine, "cpu", model)
        board.start.click()
        board.follower.join()
        assert (result := board.result), board.report.outputs
    else:
        (result,) = run_in_workers([mine], 1, model, device="cpu")
    news = []
    assert run(mine, model, watch=news.append).arms == result.arms and not news
    assert errors(run(mine, model, rerun=True)) == pytest.approx(errors(result), abs=0.1)


def test_flops_count_the_readers_block(cell, model):
    planned = outline(ideas(cell), model, 0)
    more = budget(planned["block"][0])["flops"] - budget(planned["base"][0])["flops"]
    assert more == 6 * (3 * 128 * 128) * (3 * 2 * 2 * 6)  # weights, and tokens in all updates


def frames(drawn, real):
    return drawn


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: Arm(block=torch.nn.Linear), "recipe="),
        (lambda: Arm(recipe={}, block=torch.nn.Identity()), "is a class"),
        (lambda: Arm(sampler="heun"), "is a function"),
        (lambda: compare("x", {}, scores=[lambda drawn, real: 0]), "from `def`"),
        (lambda: compare("x", {}, scores=[frames]), "'frames' already"),
        (lambda: compare("x", {}, standard_scores=False), "needs `scores`"),
        (lambda: arm_model(toy(), "real"), "one of the arms"),
        (
            lambda: run(experiment({"error": frames}, a=Arm(control="real")).only(["a"])),
            "one finite",
        ),
    ],
)
def test_a_mistake_is_named(make, word):
    with pytest.raises(MiraError, match=word):
        make()
