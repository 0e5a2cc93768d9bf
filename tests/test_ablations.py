"""The ablations: their arms, the forms of their claims, and their measure."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from miralib.arena import VIEW_SIZE
from miralib.config import changed
from miralib.data.rendered import Rendered
from miralib.errors import MiraError
from miralib.experiments import Arm, arm_model, rules, run
from miralib.experiments.paper import NAMES, OF_CODECS, ablation, define, generation
from miralib.experiments.paper.reconstruction import Reconstruction
from miralib.experiments.paper.truth import truth
from miralib.experiments.plan import jobs
from miralib.experiments.videos import draw
from miralib.loading import load
from miralib.metrics.arr import arr, precisions
from miralib.metrics.clips import CONTEXT

pytestmark = pytest.mark.usefixtures("seeded", "home")
ABLATIONS = [name for name in NAMES if isinstance(define(name).measure, generation.Generation)]
CLIPS, CPU = range(1000, 1002), torch.device("cpu")


@pytest.fixture(scope="module")
def shipped():
    return load(device="cpu")


@pytest.mark.parametrize("name", ABLATIONS)
def test_every_arm_is_trained_thrice_and_differs_from_the_others(name, shipped):
    experiment = define(name)
    planned = jobs(experiment, shipped, 0)
    rules.check(experiment, planned, shipped)
    hashes = [job.hash for arm in experiment.arms for job in planned[arm]]
    assert len(set(hashes)) == len(hashes) == 3 * len(experiment.arms)


def test_experiments_share_the_baseline_and_the_codecs_that_they_have_in_common(shipped):
    def links(name, arm):
        return [job.links for job in jobs(define(name), shipped, 0)[arm]]

    assert links("latent-vs-pixels", "latent") == links("few-step", "plain, 2")
    assert links("forcing", "diffusion") == links("perceptual-losses", "both")
    plain = jobs(replace(define("forcing"), baseline=ablation.baseline("cpu")), shipped, 0)
    assert [job.links for job in plain["diffusion"]] == links("multiplayer-budget", "100%")
    assert links("bottleneck", "learned") == links("decoder-size", "medium")
    own, brief = (links("extractor-pretraining", arm) for arm in ("scratch", "scratch, brief"))
    assert [a[0] for a in own] == [a[0] for a in brief] and len({a[0] for a in own}) == 3
    assert links("context-noise", "scratch, 0") == links("context-noise", "scratch, 0.2")
    half, whole = links("controllability", "1/2"), links("controllability", "all")
    assert [each[:-1] for each in whole] == half


def test_a_short_run_halves_training_at_cpu_scale_alone_and_keeps_the_clips():
    def sizes(name, scale):
        experiment = define(name, scale)
        base = experiment.baseline
        fits = base.codec_stage.fit, base.stages[0].fit
        return [base.data.matches, *(fit.steps for fit in fits)], experiment.clips

    (short, clips), (whole, same) = sizes("bottleneck", "cpu"), sizes("forcing", "cpu")
    assert [2 * n for n in short] == whole and clips == same
    assert sizes("bottleneck", "gpu") == sizes("forcing", "gpu")


@pytest.mark.parametrize("name", OF_CODECS)
def test_an_ablation_has_world_models_and_its_codec_form_has_none(name):
    for scale in ("smoke", "cpu", "gpu"):
        whole, alone = define(name, scale), define(f"{name}-codec", scale)
        assert isinstance(whole.measure, generation.Generation) and alone.name == f"{name}-codec"
        assert all(arm.world for arm in whole.arms.values())
        assert {(arm.world, arm.codec) for arm in alone.arms.values()} == {(False, "own")}


def test_codecs_alone_are_trained_and_scored_with_no_world_model(dino):
    experiment = define("upsample-placement-codec", "smoke").only(["before"])
    codec = tiny.recipe(dino)["codec"] | {"size": VIEW_SIZE, "extractor_size": (8, 28)}
    small = {"codec": codec, "codec_stage": {"loss": {"perceptual": "none"}}}
    measure = Reconstruction(frames=4, every=2)
    experiment = replace(experiment, baseline=changed(experiment.baseline, small), measure=measure)
    arms = run(experiment, tiny.model()).arms
    assert list(arms["before"].losses[0]) == ["codec"]
    assert 0 < arms["before"].scores["codec_psnr"].mean < arms["frozen"].scores["codec_psnr"].mean
    assert arms["real"].scores["codec_ssim"].mean > 0.999
    with pytest.raises(MiraError, match="no model to drive"):
        arm_model(experiment, "before", tiny.model())
    with pytest.raises(MiraError, match="without a world model"):
        Arm(world=False)


def test_each_amount_of_data_is_the_beginning_of_the_next(shipped):
    experiment = define("data-scaling")
    planned = jobs(experiment, shipped, 0)
    amounts = {arm: planned[arm][0].recipe.data for arm in experiment.arms}
    assert all(arm == f"{data.matches * data.seconds:g} s" for arm, data in amounts.items())
    first, *others = (
        Rendered(data.matches, data.seconds, data.seed, workers=1).clip(0, 198, 2)
        for data in amounts.values()
    )
    for clip in others:
        assert np.array_equal(clip.frames, first.frames) and np.array_equal(clip.keys, first.keys)


def holds(claim, **scores):
    total = sum(weight * scores[arm] for (arm, _), weight in claim.terms.items())
    return claim.above < total < claim.below


def test_claims_point_the_way_that_their_scores_do():
    assert holds(ablation.better("", "a", "b", "frames"), a=1, b=2)
    assert holds(ablation.better("", "a", "b", "arr"), a=2, b=1)
    close = ablation.about_as_good("", "a", "b")
    assert holds(close, a=112, b=110, real=100) and not holds(close, a=113, b=110, real=100)


def test_the_measure_ranks_real_play_above_a_frozen_frame():
    measure = generation.Generation(seconds=1, late=2)
    real, frozen = (measure(control, CLIPS, 0) for control in ("real", "frozen"))
    assert real["arr"].mean() == pytest.approx(1) and frozen["arr"].mean() < 0.9
    assert real["clips"].mean() < frozen["clips"].mean()
    assert (real["psnr"] > frozen["psnr"]).all() and "codec_psnr" not in real


def test_arr_on_all_matches_is_the_instruments_own():
    real = truth(CLIPS, 1, 5, CPU)
    late, keys, both = np.roll(real.video, 3, 2), real.keys[:, :, CONTEXT:], np.arange(2)
    each_key = precisions(late, keys)(both) / real.copies(None).precisions(both)
    whole = arr(late, real.video, list(keys))["arr"]["mean"]
    assert np.nanmean(each_key) == pytest.approx(whole, abs=1e-3)


@pytest.mark.parametrize("players, other_keys", [(4, 0), (1, 0), (1, 3)])
def test_each_view_is_drawn_from_its_own_frames_and_keys(players, other_keys):
    played, keys = (real := truth(CLIPS, 1, 5, CPU)).played, real.keys

    class Echo:
        """Shows its last frame, with the view's own keys in a corner."""

        codec, world = tiny.codec(), tiny.world(players=players, other_keys=other_keys)

        def _steps(self, frames, rows, seeds, shown):
            assert rows.shape[1] == players + other_keys and len(seeds) == len(rows)
            for n, row in enumerate(range(CONTEXT, rows.shape[2], 2)):
                pair = frames[:, :, [-1, -1]]
                pair[..., 0, :9, 0] = rows[:, :players, row : row + 2]
                if shown is None or n in shown:
                    yield pair

    Echo.players = players
    drawn = draw(Echo(), played, keys, 0)
    assert np.array_equal(drawn[..., 0, :9, 0], keys[:, :, CONTEXT:])
    assert np.array_equal(drawn[1, :, 5, 1:], played[1].frames[:, CONTEXT - 1, 1:])
    longer = np.concatenate([~keys, keys[:, :, CONTEXT:]], 2)
    assert np.array_equal(draw(Echo(), played, longer, 0, seconds=[2]), drawn)


def test_latents_that_are_not_decoded_change_no_frame_that_is(dino):
    model = tiny.model(dino)
    asked = tiny.frames(1, model.players, 4), tiny.keys(1, model.players, 44), [3]
    every, shown = list(model._steps(*asked)), [0, 11, 12, 19]
    some = list(model._steps(*asked, shown=shown))
    assert np.abs(np.int16(some) - np.int16(every)[shown]).max() <= 1


def test_an_ablation_runs_from_nothing_to_its_findings(dino, shipped):
    experiment = define("model-scaling", "smoke")
    codec = tiny.recipe(dino)["codec"] | {"size": VIEW_SIZE, "extractor_size": (8, 28)}
    small = {"codec": codec, "data": {"matches": 1, "seconds": 1}}
    baseline = changed(
        experiment.baseline, small | {"codec_stage": {"loss": {"perceptual": "none"}}}
    )
    arms = {name: replace(experiment.arms[name], codec="shared") for name in ("tiny", "large")}
    measure = changed(experiment.measure, {"late": 2, "probe": 1, "each_key": True})
    result = run(replace(experiment, baseline=baseline, arms=arms, measure=measure), shipped)
    assert result.arms["large"].scores.keys() == measure.scores.keys()
    assert result.arms["large"].budget["flops"] > result.arms["tiny"].budget["flops"]
    assert all(finding.found for finding in result.findings)
