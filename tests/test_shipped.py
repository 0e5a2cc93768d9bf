"""The weights in the package are trained. docs/results.md has the full measurement."""

import numpy as np
import pytest

import miralib
from miralib.keys import A, D, W
from miralib.metrics import evaluate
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
    assert model.sampling == recipe.sampling
    steps = {stage.name: stage.fit.steps for stage in recipe.stages}
    for name, count in (steps | {"codec": recipe.codec_stage.fit.steps}).items():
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
