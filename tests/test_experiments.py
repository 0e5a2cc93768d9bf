"""The runner, on a toy experiment with tiny shapes."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

from miralib import arena
from miralib.config import changed, config
from miralib.errors import MiraError
from miralib.experiments import (
    Arm,
    Claim,
    Experiment,
    Score,
    recorded,
    results,
    run,
    runner,
    stale,
    training,
)
from miralib.experiments import cache as caching
from miralib.experiments.evidence import over_seeds_and_clips, overall, pseudo_values
from miralib.experiments.hashing import digest
from miralib.experiments.plan import jobs
from miralib.experiments.report import markdown
from miralib.experiments.rules import budget
from miralib.loading import load
from miralib.training import load_recipe, train
from miralib.training.loop import OutOfTime
from miralib.training.optimiser import FitConfig

pytestmark = pytest.mark.usefixtures("seeded", "home", "unrehearsed")


class Log(list):
    """What it holds is no part of the code that appends to it."""

    def __reduce_ex__(self, protocol):
        return Log, ()


CALLS = Log()


@config
class Brightness:
    """Clips differ by hundreds, so that only pairing can show an effect of 1."""

    lamp: float = 0.0
    scores: ClassVar = {"light": Score("of a frame", "levels"), "dino": Score("x", "y", "judge")}

    def identity(self):
        return 1

    def __call__(self, subject, clips, seed):
        CALLS.append((subject, seed))
        light = 0 if isinstance(subject, str) else subject.start(seed).step(np.ones((4, 9))).mean()
        return {"light": light + self.lamp + 100.0 * (np.array(clips) % 7)}


def brighter(arm, than, **more):
    return Claim(f"{arm} is brighter", {(arm, "light"): 1, (than, "light"): -1}, **more)


@pytest.fixture
def model(seeded):
    CALLS.clear()
    return tiny.model()


def toy(arms=None, claims=None, extractor="none", **more):
    recipe = tiny.recipe(extractor)
    recipe["stages"][1] |= {"critic": None}
    return Experiment(
        name="toy",
        paper="nowhere",
        baseline=changed(load_recipe("smoke"), recipe),
        arms=arms
        or {"base": Arm(), "lit": Arm(prompt={"lamp": 1}), "one": Arm(sampling={"steps": 1})},
        measure=Brightness(),
        claims=claims or (brighter("lit", "base"),),
        **{"scale": "cpu", "clips": 8} | more,
    )


def trained(extractor="none", claim=None, **arms):
    arms = {"base": Arm(recipe={}), **arms}
    return toy(arms, (brighter(list(arms)[-1], "base", **claim or {}),), extractor)


def test_arms_that_sample_or_prompt_are_paired_judged_and_kept(model):
    result = run(toy(), model)
    (finding,) = result.findings
    assert result.arms["lit"].scores["light"].margin > 100
    assert finding.found.mean == 1 and finding.found.margin < 1e-6 and result.verdict == "agrees"
    assert [s if isinstance(s, str) else s.sampling.steps for s, _ in CALLS] == [
        2,
        2,
        1,
        "real",
        "frozen",
    ]
    assert results.latest("toy") == result and results.latest("toy", "gpu") is None
    stored = json.loads(results.own_path(result).read_text())
    assert stored["format_version"] == 2 and stored["verdict"] == "agrees"
    assert stored["machine"]["precision"] == "fp32" and stored["arms"]["lit"]["seeds"] == [0]
    assert "| **agrees** |" in markdown(result) and "| real | frozen |" in markdown(result)

    margins = brighter("lit", "base", above=-2, below=2), brighter("base", "lit", aside=True)
    assert run(toy(claims=margins), model).verdict == "agrees"
    assert run(toy(claims=(brighter("lit", "base", above=2),)), model).verdict == "disagrees"
    assert len(CALLS) == 5


def test_smoke_scale_tells_nothing(model):
    result = run(toy(scale="smoke"), model)
    assert result.verdict == "can't tell at this scale" and "±" not in markdown(result)
    assert results.latest("toy", "cpu") is None


def test_trained_arms_share_what_they_can_resume_and_equal_a_plain_run(
    model, dino, home, monkeypatch
):
    made, limits = [], [1e-9]

    def counted(recipe, out, part, **options):
        histories = train(recipe, out, part, minutes=limits.pop() if limits else None, **options)
        made.append(next(iter(histories)))
        return histories

    monkeypatch.setattr(training, "train", counted)
    fast = Arm(recipe={"stages": {"multi": {"fit": {"learning_rate": 0.1}}}})
    experiment = trained(dino, one=Arm(recipe={}, sampling={"steps": 1}), fast=fast)
    with pytest.raises(OutOfTime):
        run(experiment, model)
    assert list(home.rglob("checkpoints/codec.safetensors")) and not made
    result = run(experiment, model)
    assert [made.count(name) for name in ("codec", "single", "multi")] == [1, 3, 6]
    assert result.arms["fast"].seeds == (0, 1, 2) and len(set(result.findings[0].by_seed)) == 3
    assert result.arms["fast"].budget["world_steps"] == 6 and "share one codec" in result.notes[0]
    assert 0 < result.arms["fast"].seconds < sum(row.seconds for row in result.arms.values())

    train(experiment.baseline, home / "plain", precision=model.runtime.precision)
    first, second, plain = CALLS[0][0], CALLS[1][0], load(home / "plain")
    assert tiny.same_weights(first.world, plain.world) and tiny.same_weights(
        first.codec, plain.codec
    )
    assert tiny.same_weights(first.codec, second.codec)
    assert not tiny.same_weights(first.world, second.world)

    given = jobs(trained(dino, given=Arm(recipe={}, codec="given")), model := tiny.model(dino), 0)
    subject = caching.ExperimentCache(model).subject(given["given"][0])
    assert torch.equal(subject.codec.head.weight, model.codec.head.weight.half().float())


def test_two_runs_at_once_score_each_arm_once(model):
    with ThreadPoolExecutor(2) as pool:
        a, b = pool.map(run, [toy()] * 2, [model] * 2)
    assert a == b and len(CALLS) == 5


def test_seeds_and_codecs(model):
    planned = jobs(trained(own=Arm(recipe={}, codec="own")), model, 7)
    assert [job.seed for job in planned["own"]] == [7, 8, 9]
    assert [len({job.links[0] for job in planned[arm]}) for arm in ("base", "own")] == [1, 3]
    assert {job.clips for seeds in planned.values() for job in seeds} == {range(1000, 1008)}


def test_an_option_at_its_default_changes_no_hash():
    @config
    class Old:
        width: int

    @config
    class New:
        width: int
        added: float = 0.5

    assert digest([Old(width=3)]) == digest([New(width=3)]) != digest([New(width=3, added=1)])


def test_a_result_goes_stale_with_what_decides_it(model, monkeypatch):
    result = run(toy(), model, seed=3)
    reworded = toy(claims=(replace(brighter("lit", "base"), says="other words"),), notes=("new",))
    spelt_out = toy({**toy().arms, "base": Arm(sampling={"steps": 2}, prompt={"lamp": 0})})
    assert not any(stale(result, each, model) for each in (toy(), reworded, spelt_out))
    assert stale(result, toy(clips=9), model)
    assert stale(result, toy(claims=(brighter("lit", "base", above=0.5),)), model)
    assert stale(result, toy(), replace(model, world=tiny.randomised(tiny.model().world, 1)))
    before = jobs(trained(), model, 0)["base"][0]
    monkeypatch.setattr(arena, "WORLD_VERSION", -1)
    assert stale(result, toy(), model)
    assert not {*before.links} & {*jobs(trained(), model, 0)["base"][0].links}


def test_only_a_committed_experiment_is_recorded_and_no_rerun_touches_it(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(results, "bundled", lambda name: tmp_path / name)
    monkeypatch.setattr(runner, "PACKAGE", tmp_path / "miralib")
    claims = tmp_path / "miralib/experiments/toy.py"
    claims.parent.mkdir(parents=True)
    claims.write_text("")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for word, command in [
        ("checkout", ["init"]),
        ("Commit", ["add", claims]),
        ("Commit", ["commit", "-m", "x"]),
    ]:
        with pytest.raises(MiraError, match=word):
            runner.check_recordable([toy()])
        subprocess.run([*git, *command], check=True, capture_output=True)
    with pytest.raises(MiraError, match="Smoke"):
        runner.check_recordable([toy(scale="smoke")])
    assert recorded("toy") is None
    runner.check_recordable([toy()])
    result = runner.publish(run(toy(), model))
    assert len(result.commit) == 40
    assert run(toy(clips=4), model) != result
    assert recorded("toy") == result and recorded("toy", "gpu") is None


LONGER = Arm(recipe={"stages": {"*": {"fit": {"steps": 6}}}})


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: trained(long=LONGER), "equal steps"),
        (
            lambda: trained(
                claim={"budget": "flops"}, deep=Arm(recipe={"world": {"stack": {"layers": 4}}})
            ),
            "equal flops",
        ),
        (lambda: trained(shipped=Arm()), "equal steps"),
        (lambda: trained(typo=Arm(recipe={"world": {"widht": 3}})), "'typo'.*widht"),
        (lambda: trained(typo=Arm(recipe={"stages": {"distil": None}})), "no stage 'distil'"),
        (lambda: trained(typo=Arm(prompt={"lmap": 1})), "lmap"),
        (
            lambda: toy({"a": Arm(recipe={})}, (Claim("x", {("a", "dino"): 1}),), "judge"),
            "built on",
        ),
        (lambda: toy(claims=(brighter("lit", "nobody"),)), "nobody"),
        (lambda: toy({"real": Arm()}), "own arm"),
        (lambda: toy(claims=(brighter("lit", "base", above=-math.inf),)), "bounds"),
        (lambda: toy(scale="huge"), "huge"),
    ],
)
def test_a_broken_rule_stops_the_run_before_any_work(make, word, model, home):
    with pytest.raises(MiraError, match=word):
        run(make(), model)
    assert not home.exists()


def test_flops_follow_steps_and_stages(model):
    no_single = Arm(recipe={"stages": {"single": None}}, codec="given")
    planned = jobs(trained(given=Arm(recipe={}, codec="given"), multi=no_single), model, 0)
    weights = sum(p.numel() for p in tiny.world(**tiny.EXTRAS).stack.parameters())
    tokens = 3 * 2 * 2 * 6  # steps, clips, latents and cells, of one view
    assert budget(planned["multi"][0])["flops"] == 6 * weights * tokens * 4
    assert budget(planned["given"][0])["flops"] == 6 * weights * tokens * 5


def test_one_seed_gives_students_interval():
    values = np.random.default_rng(0).normal(size=12)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    found = over_seeds_and_clips(np.append(values, np.nan)[None])
    assert (found.margin, found.n) == (pytest.approx((high - low) / 2, 1e-4), 12)
    assert over_seeds_and_clips(np.array([[1, np.nan]])) is None
    assert over_seeds_and_clips(np.zeros((1, 30)), share=True).margin == 0.1


@pytest.mark.parametrize("spreads", [(0, 0, 1), (1, 0, 1), (0.2, 0, 1), (0, 1, 1), (0.3, 1, 1)])
def test_an_interval_covers_both_seeds_and_clips(spreads):
    rng, shapes = np.random.default_rng(0), [(3, 1), (1, 32), (3, 32)]
    draws = (sum(map(rng.normal, [0] * 3, spreads, shapes)) for _ in range(400))
    assert (
        0.88 < np.mean([abs(e.mean) < e.margin for e in map(over_seeds_and_clips, draws)]) < 0.995
    )


def test_the_pseudo_values_of_a_mean_are_the_scores():
    values = np.random.default_rng(0).normal(size=9)
    assert pseudo_values(lambda some: values[some].mean(), 9) == pytest.approx(values)


def test_every_claim_must_agree_and_one_may_disagree():
    unsure = "can't tell at this scale"
    assert [overall(["agrees", v]) for v in ("agrees", unsure)] == ["agrees", unsure]
    assert overall(["agrees", unsure, "disagrees"]) == "disagrees"


def test_an_arm_has_no_guide_unless_it_asks(seeded):
    guided = tiny.guided()
    planned = jobs(toy(toy().arms | {"guided": Arm(guide=True)}), guided, 0)
    plain, kept = (planned[arm][0] for arm in ("base", "guided"))
    assert plain.hash != kept.hash
    assert [caching.ExperimentCache(guided).subject(job).guide for job in (plain, kept)] == [
        None,
        guided.guide,
    ]


@config
class Dim:
    """Further training, which darkens the decoder by its updates and its seed."""

    fit: FitConfig = FitConfig(steps=4, batch=1)
    steps = property(lambda self: self.fit.steps)

    def identity(self):
        return 1

    def __call__(self, before, out, monitor):
        if not (out / "weights").exists():
            out.mkdir(parents=True, exist_ok=True)
            (out / "weights").write_text(str(self.steps / 50 + self.fit.seed / 1e5))
            CALLS.append(out)
        codec = deepcopy(before.codec)
        codec.head.bias.data -= float((out / "weights").read_text())
        return replace(before, codec=codec)


def test_further_training_has_three_seeds_a_budget_and_a_shared_cache(model):
    arms = {"base": Arm(), "once": Arm(further=(Dim(),)), "twice": Arm(further=(Dim(), Dim()))}
    with pytest.raises(MiraError, match="need equal steps"):
        run(toy(arms, (brighter("once", "twice"),)), model)
    experiment = toy(arms, (brighter("once", "twice", budget="varied"),))
    result = run(experiment, model)
    (finding,) = result.findings
    assert result.arms["twice"].budget["world_steps"] == 8 and result.arms["base"].budget is None
    assert 0 < finding.by_seed[0] < finding.by_seed[1] < finding.by_seed[2]
    assert sum(isinstance(call, Path) for call in CALLS) == 6
    assert jobs(replace(experiment, budget=0.5), model, 0)["once"][0].further[0].steps == 2
    assert stale(result, experiment, tiny.model(options={}))
