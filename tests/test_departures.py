"""The options that the table's recipes add to the paper's."""

import time

import numpy as np
import pytest
import tiny
import torch
from tiny import apart, close

from miralib.codec import Codec
from miralib.codec.bottlenecks import least_squares
from miralib.codec.pixels import patches
from miralib.config import changed
from miralib.data.rendered import Rendered
from miralib.errors import MiraError
from miralib.recipes import changed_recipe, load_recipe
from miralib.store import write_tensors
from miralib.table.layout import KEYS, ROLES
from miralib.training import hard_clips
from miralib.training.graphs import EAGER
from miralib.training.latents import Latents
from miralib.training.loop import Monitor, OutOfTime
from miralib.training.own_past import WAIT, OwnPast
from miralib.training.world import train_world
from miralib.world.objective import Batch, ObjectiveConfig, pseudo_huber, world_loss
from miralib.world.transformer import warm_start

pytestmark = pytest.mark.usefixtures("seeded")
ORDER = [[view ^ n for n in range(4)] for view in range(4)]
LENGTH = 12


@pytest.fixture
def numbered(tmp_path):
    """Two matches, whose latents hold 100 * their match's number + their own."""
    for match in range(2):
        z = torch.arange(LENGTH).view(-1, 1, 1, 1, 1) + 100.0 * match
        tensors = {
            "z": z.expand(-1, 4, *tiny.GRID, tiny.CHANNELS).contiguous(),
            "keys": tiny.keys(LENGTH, 4, 2),
            "ball": torch.zeros(LENGTH, 4, *tiny.GRID, dtype=torch.bool),
            "replay": torch.zeros(LENGTH, dtype=torch.bool),
        }
        write_tensors(tmp_path / f"{match}-0", tensors)
    return [tmp_path / "0-0", tmp_path / "1-0"]


def test_a_clip_comes_back_one_latent_on_with_its_estimates_as_its_past(numbered):
    past, batches = OwnPast(Latents(numbered, 4, 2, False), 50, 0.7), []
    for step in range(6 * WAIT):
        batches.append(past.sample(step))
        past.keep(torch.tensor(step), batches[-1].z + 0.5)
    own = [(batch.previous % 1 == 0.5).flatten(1).all(1) for batch in batches]
    assert not any(each.any() for each in own[:WAIT])
    for step, batch in enumerate(batches):
        assert (batch.z % 100 < LENGTH).all()
        assert torch.equal(batch.previous.floor(), batch.z - 1)
        assert torch.equal(batch.z[own[step]], batches[step - WAIT].z[own[step]] + 1)
    could = torch.cat([batch.z[:, -1, 0, 0, 0, 0] % 100 < LENGTH - 1 for batch in batches[:-WAIT]])
    assert torch.cat(own[WAIT:])[could].float().mean() == pytest.approx(0.7, abs=0.04)


def test_the_model_reads_the_given_past_and_its_estimate_is_kept(monkeypatch):
    model, kept, seen = tiny.world(previous=1, predict="clean"), [], {}
    monkeypatch.setattr(model, "START_SHARE", 0)
    z, past = tiny.latents(3, 2, 4), tiny.latents(3, 2, 4)
    clip = Batch(z, z[:, :1], tiny.keys(3, 2, 4, 2), z[..., 0] > 0, previous=past)
    model.embed_previous.register_forward_hook(lambda _, x, y: seen.update(previous=x[0]))
    model.head.register_forward_hook(lambda _, x, y: seen.update(clean=y.view(z.shape)))
    cfg = ObjectiveConfig(loss_on="clean", noise_shift=20)
    loss, _ = world_loss(model, clip, cfg, keep=kept.append)
    assert torch.equal(seen["previous"], past)
    assert close(kept[0], seen["clean"]) and not kept[0].requires_grad
    assert close(loss, (seen["clean"] - z).square().mean())


def test_a_stage_on_its_own_past_and_hard_clips_resumes_to_the_same_weights(numbered, tmp_path):
    stage = load_recipe("smoke", game="table").stages[1]
    stage = changed(stage, {"fit": {"steps": WAIT + 2}})
    whole, resumed, plain = (tiny.world(players=1, previous=1) for _ in range(3))
    train_world(whole, numbered, stage)
    train_world(plain, numbered, changed(stage, {"own_past": 1e-9}))
    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(OutOfTime):
        train_world(resumed, numbered, stage, path, monitor=Monitor(time.monotonic()))
    train_world(resumed, numbered, stage, path)
    assert tiny.same_weights(whole, resumed) and not tiny.same_weights(whole, plain)


def test_hard_clips_are_drawn_as_the_power_of_their_error(numbered):
    clips, model = (
        Latents(numbered, 1, 2, False),
        tiny.world(players=1, previous=1, predict="clean"),
    )
    for weight in model.head.parameters():  # so its error is the square of what a latent holds
        weight.data.zero_()
    file, start, view = clips.every().T
    errors = hard_clips.errors(model, clips)
    assert errors.tolist() == pytest.approx((100 * file + start + 1) ** 2)
    assert np.bincount(view).tolist() == [5] * 4

    errors = torch.ones(len(errors))
    errors[[3, 13]] = 2  # each is in two clips
    clips.favour(hard_clips.odds(errors, 2, 3))
    file, start, view = clips.draw(20_000).T
    shares = np.bincount(10 * file + start) / 20_000
    assert shares == pytest.approx(np.tile([2, 2, 9, 9, 2, 2, 2, 2, 2, 2], 2) / 68, abs=0.008)
    assert np.bincount(view) == pytest.approx(5000, rel=0.05)


def test_one_huge_error_does_not_fill_the_batches():
    errors = torch.ones(100)
    errors[7] = 1e6
    assert hard_clips.odds(errors, 1, 3).std() == 0
    assert (hard_clips.odds(0 * errors, 2, 3) > 0).all()


def test_the_huber_loss_prefers_the_likelier_future_to_a_blend():
    futures, guesses = torch.tensor([0.0, 0, 1]), torch.linspace(0, 1, 101)
    error = (guesses[:, None] - futures).square()[..., None, None, None].expand(-1, -1, 2, 3, 4)
    assert guesses[error.flatten(1).mean(1).argmin()] == pytest.approx(0.33)
    assert guesses[pseudo_huber(error, 0.05).flatten(1).mean(1).argmin()] == pytest.approx(0.03)
    assert close(pseudo_huber(error, 1e4), error)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("number, players", [(0, 1), (-1, 4)])
def test_cuda_graphs_learn_as_eager_updates_do(numbered, tmp_path, monkeypatch, number, players):
    stage = load_recipe("smoke", game="table").stages[number]
    stage = changed(stage, {"fit": {"steps": 3 * WAIT, "warmup": 0, "learning_rate": 1e-3}})
    eager, graphed = (tiny.world(players=players, previous=1).cuda() for _ in range(2))
    wanted = [row["loss"] for row in train_world(eager, numbered, stage)]
    monkeypatch.setenv("MIRALIB_CUDA_GRAPHS", "1")
    passes, path = [], tmp_path / "checkpoint.safetensors"
    graphed.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    steps = iter(range(3 * WAIT))
    with pytest.raises(OutOfTime):
        train_world(graphed, numbered, stage, path, monitor=Monitor(stop=lambda: next(steps) > 9))
    found = [row["loss"] for row in train_world(graphed, numbered, stage, path)]
    assert sum(passes) == 2 * (EAGER + 1) and found == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=2e-4, rtol=0)


def test_each_of_four_views_reads_the_keys_as_the_one_view_did():
    single = tiny.world(players=1, key_order=ORDER)
    four, keys, absent = warm_start(single, 4), tiny.keys(2, 3, 4, 2), torch.rand(2, 3, 4) < 0.3
    mixed = four.keys(keys, absent)
    for view, order in enumerate(ORDER):
        assert close(
            mixed[:, :, view], single.keys(keys[:, :, order], absent[:, :, order])[:, :, 0]
        )
    assert apart(mixed[:, :, 0], mixed[:, :, 1])


@pytest.mark.parametrize(
    "changes",
    [
        {"key_order": []},
        {"key_order": ORDER[::-1]},
        {"key_order": [*ORDER[:3], [3, 3, 1, 0]]},
        {"key_order": [[0, 1], [1, 0]]},
        {"key_order": ORDER, "own_keys": True},
    ],
)
def test_an_order_of_keys_that_does_not_fit_is_refused(changes):
    with pytest.raises(MiraError, match="key_order"):
        changed(tiny.WORLD, changes)


def test_the_least_squares_bottleneck_finds_what_the_features_know_of_the_picture():
    """Two of 16 features are the red and green of a token's pixels, and the rest are loud noise."""
    codec = Codec(changed(tiny.CODEC, {"bottleneck": "least_squares", "channels": 2}))
    colours = torch.randn(400, 1, *tiny.GRID, 3) * torch.tensor([1, 0.5, 0])
    pixels = colours.repeat_interleave(8, 2).repeat_interleave(8, 3).expand(-1, 2, -1, -1, -1)
    features = 5 * torch.randn(400, 2, *tiny.GRID, 16)
    features[..., :2] = colours[..., :2]
    z = (codec.cells(features) @ least_squares(codec, features, pixels).float().T).flatten(0, -2)
    target = patches(pixels, codec.cfg).flatten(0, -2)
    left = target - z @ torch.linalg.lstsq(z, target).solution
    assert left.square().mean() < 0.01 * target.square().mean()
    assert z.var(0).mean() == pytest.approx(1, abs=0.05) and z[:, 0].var() > z[:, 1].var()


def test_the_tables_recipe_has_its_keys_and_reads_them_in_the_order_of_its_colours():
    recipe = load_recipe(game="table")
    assert recipe.world.key_names == KEYS and recipe.data.game == "table" and not recipe.guide
    for view, order in enumerate(recipe.world.key_order):
        assert [ROLES[view][1 + player] for player in order] == [1, 2, 3, 4]
    assert load_recipe(data=Rendered(1, 1, game="table")) == recipe


def test_a_stage_is_added_like_another():
    recipe = load_recipe(game="table")
    more = changed_recipe(recipe, {"stages": {"more": {"like": "multi", "fit": {"seed": 7}}}})
    wanted = changed(recipe.stages[2], {"name": "more", "fit": {"seed": 7}})
    assert more.stages == (*recipe.stages, wanted)
    with pytest.raises(MiraError, match="no stage 'mutli'"):
        changed_recipe(recipe, {"stages": {"more": {"like": "mutli"}}})


def test_a_recipe_that_cannot_be_is_refused():
    with pytest.raises(MiraError, match="not of the arena"):
        load_recipe(data=Rendered(1, 1, game="table"), game="arena")
    with pytest.raises(MiraError, match="'paper' for the table"):
        load_recipe("paper", game="table")
    with pytest.raises(MiraError, match=r"needs world\.previous"):
        changed_recipe(load_recipe(game="table"), {"world": {"previous": 0}})
