"""The table's weights in the package are trained. docs/table.md has the full measurement."""

import pytest

import miralib
from miralib.loading import shipped
from miralib.metrics.table.predictors import rollouts
from miralib.recipes import load_recipe
from miralib.store import read_json
from miralib.table import moments, scores


@pytest.fixture(scope="module")
def model():
    return miralib.load(device="cpu", game="table")


def test_it_is_what_the_shipped_recipe_trains_and_has_no_guide(model):
    recipe, folder = load_recipe("shipped", game="table"), shipped("table")
    assert load_recipe("shipped", folder / "recipe.json", game="table") == recipe
    assert (model.codec.cfg, model.world.cfg) == (recipe.codec, recipe.world)
    assert model.sampling == recipe.sampling and model.codec.cfg.features == "frozen"
    assert model.guide is None and model.world.conditioning is None
    steps = {stage.name: stage.fit.steps for stage in recipe.stages}
    histories = {path.stem: read_json(path)["steps"] for path in folder.glob("history/*.json")}
    done = {name: rows[-1]["step"] for name, rows in histories.items()}
    assert done == steps | {"codec": recipe.codec_stage.fit.steps}


def test_it_follows_the_keys_and_its_views_agree(model):
    some = [moments.moment_of(seed) for seed in range(100, 108)]
    trials = scores.prediction(rollouts(model), some, horizons=[1])
    mean = {name: scores.by_match(trials[name]).mean() for name in trials}
    # A frozen frame places about a third of the players, and ignores the keys.
    assert mean["players_placed_1s"] > 0.9 and mean["wrong_keys_cost"] > 5
    assert mean["five_there_1s"] > 0.85 and mean["views_agree_1s"] > 0.85
