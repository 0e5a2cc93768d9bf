"""The guide's parts against the simulator and against closed forms, and a guided stream."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import miralib
from miralib import bodies as B
from miralib.arena import Match
from miralib.codec import CodecConfig
from miralib.config import changed
from miralib.errors import MiraError
from miralib.guide import Belief
from miralib.guide.camera import Camera, picture_points, unturned
from miralib.guide.played import Played, play
from miralib.guide.reader import VECTORS, Reading
from miralib.guide.sketch import Sketch, SketchConfig, seen, with_sketch
from miralib.guide.training.motion import MotionStage, Moves, dynamics_loss, train_motion
from miralib.labels import BALL_LABEL
from miralib.stream import Runtime
from miralib.training import load_recipe, train

CPU = torch.device("cpu")
STAGES = ["dynamics", "driver", "reader", "tracker"]


@pytest.fixture(scope="module")
def game():
    """A match with a goal in it."""
    made = Played(*(torch.from_numpy(part)[None] for part in play(700, 3)))
    assert made.state[0, :, 0, B.AWAY].max() > 0.9
    return made


def stage(**changes):
    fit = {"steps": 40, "batch": 32, "learning_rate": 0.01, "warmup": 0, "ema": 0.5}
    return MotionStage(fit=fit, **changes)


def test_the_camera_puts_the_ball_where_the_renderer_does():
    match, errors, points = Match(2), [], picture_points((64, 112), 64, 112)
    for frame in range(120):
        match.step()
        if frame % 10 or match.phase != "play":
            continue
        state, masks = torch.from_numpy(match.bodies()), match.render_with_masks()[1]
        at, depth = Camera().project(state[1:], state[0, B.POSITION])
        for view, ball in enumerate(masks == BALL_LABEL):
            whole = ball.sum() > 0.9 * np.pi * (112 * 0.46 * 0.24 / depth[view].item()) ** 2
            if whole and depth[view] > 1.5 and at[view, 0].abs() < 0.3:
                errors.append(112 * (points[ball].mean(0) - at[view]).norm())
    assert len(errors) > 10 and max(errors) < 1


def test_a_ray_leads_back_to_the_point_that_it_came_from(game):
    cars, point = game.state[0, 50, 1:].float(), torch.rand(4, 2) - 0.5
    found, depth = Camera().project(cars, Camera().eye(cars) + 2 * Camera().ray(cars, point))
    assert torch.allclose(found, point, atol=0.01) and torch.allclose(
        depth, torch.tensor(2.0), 0.01
    )


def test_a_sketch_of_the_ball_touches_only_the_tokens_near_it(game):
    sketch = Sketch(SketchConfig(), CodecConfig(decoder=tiny.STACK), 8)
    state = game.state[0, 0].float().repeat(2, 1, 1)
    spot = torch.tensor([[-3 / 7, -1 / 14]])  # the centre of row 1, column 0
    for side, way in zip(state, (5, -5), strict=True):  # ahead of the camera, and behind it
        side[0, B.POSITION] = Camera().eye(side[1]) + way * Camera().ray(side[1:2], spot)[0]
    with_ball, without = sketch(seen(state)[:, 0])
    change = (with_ball - without).norm(dim=-1)
    assert divmod(change.argmax().item(), 7) == (1, 0) and change[:, 3:].max() < 1e-3


def test_moves_pair_each_state_with_the_rows_that_caused_it(game):
    frames = torch.arange(700.0)
    state = game.state.float().clone()
    state[0, :, 0, B.TANK] = frames[:, None]
    states, keys = Moves(game._replace(state=state), 2, stage(latents=3, near_ball=0.5), CPU)()
    for times, rows in zip(states[:, :, 0, B.TANK.start].long(), keys, strict=True):
        assert game.live[0, times[0] : times[-1] + 1].all() and (times.diff() == 2).all()
        for t, pair in zip(times, rows, strict=True):
            assert pair.equal(game.keys[0, t - 2 : t].transpose(0, 1))


def test_the_dynamics_learn_and_treat_the_four_quarters_alike(game):
    dynamics = tiny.guide(random=False).dynamics
    states, keys = Moves(game, 2, stage(), CPU)()
    before = dynamics_loss(dynamics, states, keys, 0)[0]
    train_motion(dynamics, game, 2, stage())
    assert dynamics_loss(dynamics, states, keys, 0)[0] < 0.8 * before

    def half_turn(state):
        state = state.clone()
        for part in (B.POSITION, *VECTORS, B.CAMERA):
            state[..., part.start : part.start + 2] *= -1
        return state

    dynamics.low.fill_(-9), dynamics.high.fill_(9)
    state, rows = states[:, 0], torch.cat([keys[:, 0], keys[:, 1]], 2)
    state[..., B.POSITION] += 0.001  # off the lines between the quarters
    assert tiny.close(dynamics(half_turn(state), rows)[0], half_turn(dynamics(state, rows)[0]))


def test_a_wreck_comes_back_and_a_goal_ends_in_a_kickoff(game):
    dynamics = tiny.guide(random=False).dynamics
    train_motion(dynamics, game, 2, changed(stage(), {"fit": {"steps": 1}}))
    with torch.no_grad():
        dynamics.car.head.bias[-1] = dynamics.ball.head.bias[-1] = -9  # nothing else leaves
        state, keys = game.state[0, [40, 40]].float(), torch.zeros(2, 4, 4, 9, dtype=torch.bool)
        state[0, 0, B.AWAY], state[1, 2, B.AWAY] = dynamics.absence[[0, 2]] - 0.55
        for step in range(6):
            assert state[0, 0, B.AWAY] > 0 and state[1, 2, B.AWAY] > 0, step
            state = dynamics.step(state, keys, torch.zeros(2))
    assert state[0].equal(dynamics.kickoffs[0]) and state[0, 0, :2].abs().max() == 0
    assert state[1, 2].equal(dynamics.returns[2]) and not state[1, 1].equal(dynamics.returns[1])


def test_the_driver_draws_each_set_of_keys_as_often_as_it_says(game):
    driver = tiny.guide().driver
    state, held = game.state[0, [60] * 2000].float(), torch.zeros(2000, 4, 2, 9, dtype=torch.bool)
    keys = driver.choose(state, held, torch.linspace(0, 1, 2000).view(-1, 1, 1).expand(-1, 4, 1))
    shares = torch.bincount(driver.number(keys[:, 0]), minlength=512) / 2000
    assert torch.allclose(shares, driver(state[:1], held[:1])[0, 0].softmax(-1), atol=0.002)


def exact_reading(state):
    """What a perfect reader would say of `state` [B, 5, FIELDS]."""
    cars = state[:, 1:].clone()
    point, depth = Camera().project(cars, state[:, :1, B.POSITION])
    for part in VECTORS:
        cars[..., part] = unturned(cars[..., part], cars[..., B.CAMERA])
    ball = torch.cat([point, depth.abs().log()], -1)
    return Reading(cars, 0 * cars, ball, 0 * ball, 30 * (depth - 0.5).sign())


def test_a_tracker_that_trusts_a_perfect_reader_finds_the_state_and_one_that_does_not_stays(game):
    tracker, truth = tiny.guide(random=False).tracker, game.state[0, [30, 60, 90]].float()
    reading, wrong = exact_reading(truth), game.state[0, [40, 70, 100]].float()
    memory = tracker.first(reading)[1]
    for trust, wanted in ((9, truth), (-9, wrong)):
        with torch.no_grad():
            for net, gains in ((tracker.car, slice(B.FIELDS)), (tracker.ball, slice(1, 4))):
                net.head.weight.zero_()
                net.head.bias[gains] = trust
        error = (tracker(wrong, memory, reading)[0] - wanted).abs()
        # A view that does not see the ball still has a small vote, for leaving it where it is.
        gap = (wrong - truth)[:, 0, B.POSITION].abs()
        assert error[:, 1:].max() < 0.01 and (error[:, 0, B.POSITION] < 0.02 + 0.15 * gap).all()


def test_an_estimate_depends_on_earlier_latents_and_keys_and_on_no_later_ones():
    guide, z, keys = tiny.guide(), tiny.latents(1, 4, 4), tiny.keys(1, 4, 4, 2)
    nobody, middle = torch.zeros(1, 4, 4, dtype=torch.bool), torch.arange(4) == 2
    states = guide.track(z, keys, nobody)[0]
    for change in (z + middle.view(4, 1, 1, 1, 1), keys), (z, keys ^ middle.view(4, 1, 1, 1)):
        other = guide.track(*change, nobody)[0]
        assert other[:, :2].equal(states[:, :2]) and tiny.apart(other[:, 3], states[:, 3])


def test_an_absent_players_keys_are_the_drivers(game):
    guide, belief = tiny.guide(), Belief(game.state[0, [60]].float(), tiny.keys(1, 4, 2))
    absent, luck = torch.tensor([[False, True, False, False]]), torch.rand(1, 4, 1)
    keys = tiny.keys(1, 4, 2)
    other = keys ^ absent[..., None, None]
    a, b = (guide.step(belief, rows, absent, luck) for rows in (keys, other))
    assert a.state.equal(b.state) and a.held[0, 0].equal(keys[0, 0])
    assert tiny.apart(a.state, guide.step(belief, other, absent & False, luck).state)


def frames_of(model, steps=5):
    stream, keys = model.start(seed=1), torch.rand(4, 9, generator=torch.manual_seed(0)) < 0.5
    return np.stack([stream.step(keys, absent=[2]) for _ in range(steps)]).astype(int)


def test_a_guided_stream_is_the_same_on_both_paths_and_after_saving(tmp_path):
    tiny.guided().save(tmp_path)
    model = miralib.load(tmp_path, precision="fp32")
    fast = frames_of(model)
    assert abs(fast - frames_of(replace(model, runtime=Runtime(kernels="reference")))).max() <= 1
    plain = miralib.load(tmp_path, precision="fp32", guide=False)
    assert plain.guide is None and abs(fast - frames_of(plain)).max() > 10
    stripped = replace(plain, world=with_sketch(plain.world, None))
    assert np.array_equal(frames_of(plain), frames_of(stripped))


def test_a_stream_goes_on_from_a_state_that_is_set():
    model, keys = tiny.guided(), tiny.keys(4)
    kept, moved = model.start(), model.start()
    kept.state[0, B.POSITION] += 1  # a copy
    assert np.array_equal(kept.state, moved.state)
    moved.state = moved.state[::-1]
    assert not np.array_equal(kept.step(keys), moved.step(keys))
    for bad in (np.zeros(5), np.full((5, B.FIELDS), np.nan), "ball"):
        with pytest.raises(MiraError, match="state must be finite numbers"):
            moved.state = bad
    with pytest.raises(MiraError, match="no guide"):
        _ = tiny.model().start().state


def test_guided_rollouts_in_a_batch_are_the_separate_streams(dino):
    model, frames, keys = tiny.guided(dino), tiny.frames(2, 4, 4), tiny.keys(2, 4, 8)
    together = model.rollouts(frames, keys, [5, 6], absent=[0])
    stream = model.stream(frames[1], keys[1, :, :4], 6)
    alone = np.concatenate([stream.step(keys[1, :, t : t + 2], [0]) for t in (3, 5)], 1)
    assert abs(together[1].astype(int) - alone).max() <= 1


def test_a_new_sketch_changes_nothing_until_it_is_trained():
    plain = tiny.model()
    grown = with_sketch(plain.world, SketchConfig())
    assert not grown.sketch(torch.rand(3, 6, B.FIELDS)).any()
    assert tiny.same_weights(with_sketch(grown, None), plain.world)


def guided_recipe(dino):
    changes = tiny.recipe(dino)
    changes["stages"][1]["objective"] = {"guided": 0.5}
    changes["data"] = {"matches": 1, "seconds": 1, "render": True}
    fit = {"fit": {"steps": 2, "batch": 2}}
    changes["guide"] = {"networks": tiny.GUIDE, "matches": 1, "seconds": 5}
    changes["guide"] |= {"dynamics": fit, "driver": fit, "reader": fit, "tracker": fit}
    return changed(load_recipe("smoke"), changes)


def test_a_recipe_with_a_guide_trains_resumes_and_can_be_trained_on_without_one(dino, tmp_path):
    recipe = guided_recipe(dino)
    histories = train(recipe, tmp_path / "a")
    assert list(histories) == ["codec", "single", "multi", *STAGES]
    first = miralib.load(tmp_path / "a")
    assert first.world.sketch.embed.weight.any() and first.start().step(tiny.keys(4)).any()
    assert train(recipe, tmp_path / "a") == histories
    assert tiny.same_weights(miralib.load(tmp_path / "a").guide, first.guide)

    train(replace(recipe, guide=None), tmp_path / "b", "world", start=tmp_path / "a")
    assert (plain := miralib.load(tmp_path / "b")).guide is None and not plain.world.conditioning


def test_a_guide_that_is_trained_further_keeps_its_parts_whatever_the_recipe_has(dino, tmp_path):
    recipe, stage = guided_recipe(dino), {"fit": {"steps": 2, "batch": 2}, "matches": 1}
    train(recipe, tmp_path / "a")
    more = {"lens": stage, "referee": stage, "drawing": stage, "sketch": {"scoreboard": True}}
    more["networks"] = {"lens": tiny.LENS, "referee": {"width": 8, "layers": 1}, "marks": {}}
    histories = train(changed(recipe, {"guide": more}), tmp_path / "b", start=tmp_path / "a")
    assert list(histories) == ["codec", "multi", *STAGES]
    assert miralib.load(tmp_path / "b").guide.cfg == recipe.guide.networks


def test_stages_that_are_trained_apart_make_the_same_model(dino, tmp_path):
    recipe, whole, apart = guided_recipe(dino), tmp_path / "whole", tmp_path / "apart"
    train(recipe, whole)
    assert list(train(recipe, apart, only=["driver"])) == ["codec", "driver"]
    assert list(train(recipe, apart, only=["tracker"])) == ["codec", *STAGES]
    assert list(train(recipe, apart, only=["single"])) == ["codec", "single"]
    assert not (apart / "model.json").exists()
    train(recipe, apart)
    for part in ("codec", "world", "guide"):
        assert tiny.same_weights(*(getattr(miralib.load(x), part) for x in (whole, apart)))
    with pytest.raises(MiraError, match="list of stages, of .'single', 'multi', 'dynamics'"):
        train(recipe, apart, only=["drawing"])


def test_data_without_true_states_is_refused_before_any_training(dino, tmp_path, monkeypatch):
    monkeypatch.setattr("miralib.guide.truth.WORLD_VERSION", -1)
    with pytest.raises(MiraError, match='cannot be played again.*"guide": null'):
        train(guided_recipe(dino), tmp_path / "run")
    assert not (tmp_path / "run").exists()
