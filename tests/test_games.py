"""Both games come through one interface, and a table's data is never taken for the arena's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

from miralib import KEYS, MiraError, cli, load, open_dataset, table
from miralib.config import changed
from miralib.data import generate, record
from miralib.data.rendered import Rendered
from miralib.game import GAMES, check_arena, game_of, get_game
from miralib.guide.truth import check_replayable
from miralib.training import load_recipe, train

RELEASED = Path(__file__).parent / "released/guided/data"
SECONDS, SEED = 6, 20  # the first match has a goal


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    out = tmp_path_factory.mktemp("table")
    options = f"--game table --matches 2 --seconds {SECONDS} --seed {SEED} --workers 1"
    cli.main(["generate", str(out), *options.split()])
    return open_dataset(out)


@pytest.mark.parametrize("name", GAMES)
def test_a_game_describes_its_matches(name):
    game = get_game(name)
    match = game.match(3, True)
    branch, clip = match.branch(), record(match, 12)
    assert match.game == game.name == name and clip.fps == game.fps
    assert clip.frames.shape == (len(game.teams), 12, *game.size, 3)
    assert clip.keys.shape == (len(game.teams), 12, len(game.keys))
    assert tuple(car["team"] for car in clip.physics[0]["cars"]) == game.teams
    assert np.array_equal(record(branch, 12).frames, clip.frames)


def test_a_dataset_of_the_table_holds_its_matches(data):
    assert (data.game, data.key_names) == ("table", table.KEYS)
    match, frames = table.Match(data.matches[0].seed), 20 * SECONDS
    true, stored = record(match, frames), data.clip(0, 0, frames)
    assert np.array_equal(stored.keys, true.keys) and np.array_equal(stored.masks, true.masks)
    assert list(stored.physics) == true.physics
    assert data.matches[0].events() == match.events and sum(match.score)
    find = get_game(data.game).find_bodies
    assert np.abs(find(stored.frames[:, ::9]) - find(true.frames[:, ::9])).max() < 0.2


def test_rendered_matches_are_the_generated_ones(data):
    rendered = Rendered(2, SECONDS, SEED, workers=1, game="table")
    assert (rendered.game, rendered.key_names) == (data.game, data.key_names)
    assert rendered.matches[0].match_id == data.matches[0].match_id
    assert rendered.matches[0].events() == data.matches[0].events()
    assert np.array_equal(rendered.clip(1, 70, 20).masks, data.clip(1, 70, 20).masks)
    arena = Rendered(2, SECONDS, SEED, table.VIEW_SIZE)
    assert arena.fingerprint() != rendered.fingerprint()
    assert arena.matches[0].match_id != rendered.matches[0].match_id


def test_data_from_before_there_were_two_games_is_the_arenas_and_can_be_added_to(tmp_path):
    old = open_dataset(shutil.copytree(RELEASED, tmp_path / "old"))
    assert (old.game, old.key_names) == ("arena", KEYS)
    was = json.loads((old.path / "recipe.json").read_text())
    settings = was["frames"] / 20, was["seed"], was["size"], was["noise"], 1, was["physics"]
    assert len(generate(old.path, len(old) + 1, *settings)) == len(old) + 1


def test_a_folder_holds_one_game(data, tmp_path):
    with pytest.raises(MiraError, match="game table, not arena"):
        generate(data.path, 2, SECONDS, SEED, table.VIEW_SIZE)
    with pytest.raises(MiraError, match="arena, table"):
        generate(tmp_path / "out", game="chess")
    with pytest.raises(MiraError, match="48x80"):
        generate(tmp_path / "out", size=(64, 112), game="table")
    assert not (tmp_path / "out").exists()


def test_no_guide_learns_from_the_table(data):
    recipe = load_recipe("shipped", data=data)
    assert (recipe.guide, recipe.codec.size, recipe.world.key_names) == (None, (48, 80), table.KEYS)
    with pytest.raises(MiraError, match="true states"):
        check_replayable(data)


def small_recipe(dino, size=table.VIEW_SIZE):
    small = tiny.recipe(dino)
    small["stages"][1].pop("critic")
    small["world"]["key_names"] = table.KEYS
    small["codec"] |= {"size": size, "extractor_size": (size[0] // 4, size[1] // 4)}
    small["data"] = {"game": "table", "matches": 2, "seconds": 2, "render": True}
    return changed(load_recipe("smoke"), small)


@pytest.mark.parametrize("given", [False, True])
def test_a_model_of_the_table_knows_its_game(data, given, dino, tmp_path, capsys):
    train(small_recipe(dino), tmp_path, data=data if given else None, device="cpu")
    assert "Holding out" not in capsys.readouterr().out
    model = load(tmp_path, "cpu", game="table")
    assert (model.game, model.key_names, model.trained_on) == ("table", table.KEYS, None)
    kickoff = record(table.Match(model.opening.match_seed, False), model.opening.frames)
    assert np.array_equal(model.opening.keys[-1], kickoff.keys[:, -3:-1])
    assert game_of(model, "This").name == "table"
    with pytest.raises(MiraError, match="trained on the table"):
        check_arena(model, "This")
    with pytest.raises(MiraError, match="on the table, and not on the arena"):
        load(tmp_path, "cpu", game="arena")


def test_views_that_the_game_cannot_draw_are_refused_before_training(data, dino, tmp_path):
    with pytest.raises(MiraError, match="48x80"):
        train(small_recipe(dino, (32, 48)), tmp_path / "out", data=data, device="cpu")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("seed", "game"), [(1, "arena"), (None, None)])
def test_a_model_that_was_stored_with_no_game_gets_it_from_its_opening(seed, game, tmp_path):
    model = tiny.model()
    replace(model, opening=model.opening._replace(match_seed=seed)).save(tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    del stored["game"]
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format_version": 2}))
    load(tmp_path, "cpu").save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["game"] == game
    assert load(RELEASED.parent / "model", "cpu").game == "arena"
    with pytest.raises(MiraError, match="not on the table"):
        load(tmp_path, "cpu", game="table")
    with pytest.raises(MiraError, match="arena, table"):
        load(game="chess")
