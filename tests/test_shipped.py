"""The weights in the package are trained. docs/figures.md has the full measurement."""

import numpy as np
import pytest

import miralib
from miralib.guide.training.stages import GUIDE_STAGES
from miralib.keys import BOOST, A, D, W
from miralib.labels import BALL_LABEL
from miralib.metrics import evaluate
from miralib.metrics.spotter import load_spotter
from miralib.model import SHIPPED
from miralib.store import read_json
from miralib.training import load_recipe


@pytest.fixture(scope="module")
def model():
    return miralib.load(device="cpu")


def test_it_is_what_the_shipped_recipe_trains(model):
    recipe = load_recipe("shipped")
    assert load_recipe("shipped", SHIPPED / "recipe.json") == recipe
    assert (model.codec.cfg, model.world.cfg) == (recipe.codec, recipe.world)
    assert model.world.sketch.cfg == recipe.guide.sketch
    assert (model.sampling, model.guide.cfg) == (recipe.sampling, recipe.guide.networks)
    steps = {stage.name: stage.fit.steps for stage in recipe.stages}
    steps |= {name: getattr(recipe.guide, name).fit.steps for name in GUIDE_STAGES}
    steps |= {name: stage.fit.steps for name, stage in recipe.codec_stages.items()}
    for name, count in steps.items():
        assert read_json(SHIPPED / "history" / f"{name}.json")["steps"][-1]["step"] == count


def test_it_reconstructs_predicts_obeys_and_lasts(model):
    result = evaluate(model, clips=12, rollouts=2, seconds=15)
    mean = {name: score["mean"] for name, score in result["scores"].items()}
    assert mean["codec_psnr"] > 26.5
    assert result["codec_ball"]["kept"] > 0.9 * result["codec_ball"]["frames"]
    # So few clips pin a gain down to about 0.8 dB only.
    assert mean["gain_over_frozen"] > 0.5 and mean["gain_over_wrong_keys"] > 0.5
    for measure in ("motion", "detail"):
        assert 0.5 < mean[f"{measure}_late"] / mean[f"{measure}_real"] < 1.5


@pytest.mark.parametrize("player", range(4))
@pytest.mark.parametrize("key, sweep", [(A, 1), (D, -1)])
def test_steering_sweeps_the_scenery_the_other_way(model, player, key, sweep):
    stream, keys = model.start(), np.zeros((4, 9), bool)
    keys[player, [W, key]] = True
    views = np.concatenate([stream.step(keys)[player] for _ in range(9)])
    # Late, as the car may have been turning the other way. Between the clock and the car.
    far = views[12:, 10:28].astype(float)
    errors = {
        shift: np.abs(np.roll(far[:-1], shift, axis=2) - far[1:])[:, :, 8:-8].mean()
        for shift in range(-8, 9)
    }
    assert np.sign(min(errors, key=errors.get)) == sweep


def test_driving_into_the_ball_moves_it_in_the_other_players_views(model):
    def last_views(steers):
        stream, keys = model.start(), np.zeros((4, 9), bool)
        for step in range(24):
            keys[0, [W, BOOST, A]] = True, True, step < steers
            views = stream.step(keys)[:, -1]
        return load_spotter().labels(views[1:]) == BALL_LABEL

    rests, moved = last_views(0), last_views(1)  # in the simulator too, a miss and a hit
    assert (rests.sum((1, 2)) >= 6).all() and (moved.sum((1, 2)) >= 6).sum() >= 2
    assert ((rests & moved).sum((1, 2)) < 0.5 * (rests | moved).sum((1, 2))).all()
