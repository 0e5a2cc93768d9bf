"""The weights in the package are trained. docs/figures.md has the full measurement."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import miralib
from miralib import bodies, table
from miralib.arena import Match
from miralib.arena.hud_reading import read_scoreboard, shows_replay
from miralib.data import record
from miralib.keys import A, D, W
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
    steps |= {name: getattr(recipe.guide, name).fit.steps for name in recipe.guide.stages}
    steps |= {name: stage.fit.steps for name, stage in recipe.codec_stages.items()}
    for name, count in steps.items():
        assert read_json(SHIPPED / "history" / f"{name}.json")["steps"][-1]["step"] == count


def test_it_reconstructs_predicts_obeys_and_lasts(model):
    result = evaluate(model, clips=12, rollouts=2, seconds=15)
    mean = {name: score["mean"] for name, score in result["scores"].items()}
    assert mean["codec_psnr"] > 28.5
    assert result["codec_ball"]["kept"] > 0.9 * result["codec_ball"]["frames"]
    # So few clips pin a gain down to about 1 dB only. Without its guide it has 2.4 and 1.9.
    assert mean["gain_over_frozen"] > 6 and mean["gain_over_wrong_keys"] > 5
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
        for step in range(28):
            keys[0, [W, A]] = True, step < steers
            views = stream.step(keys)[:, -1]
        return load_spotter().labels(views[1:]) == BALL_LABEL

    rests, moved = last_views(6), last_views(0)  # in the simulator too, a miss and a hit
    assert (rests.sum((1, 2)) >= 6).all() and (moved.sum((1, 2)) >= 6).sum() >= 2
    assert ((rests & moved).sum((1, 2)) < 0.5 * (rests | moved).sum((1, 2))).all()


def test_holding_w_hits_the_ball_though_the_model_drives_the_others(model):
    z, keys = (x.expand(32, *x.shape) for x in model.opening[:2])
    absent, held = torch.arange(4).expand(32, 4) > 0, torch.zeros_like(keys[:, 0])
    held[..., W], hit, rng = True, torch.zeros(32, dtype=bool), torch.Generator().manual_seed(0)
    with torch.no_grad():
        belief = model.guide.prime(z, keys, torch.zeros(z.shape[:3], dtype=bool))[1]
        for _ in range(30):
            before = belief.state[:, 0]
            belief = model.guide.step(belief, held, absent, torch.rand(32, 4, 1, generator=rng))
            ball, blue = belief.state[:, 0], belief.state[:, 1]
            struck = (ball - before)[:, bodies.VELOCITY][:, :2].norm(dim=-1) > 0.3
            hit |= struck & ((blue - ball)[:, bodies.POSITION].norm(dim=-1) < 0.6)
    assert hit.float().mean() > 0.8


@pytest.fixture(scope="module")
def goal():
    """From 0.8 s of play before a goal to the next countdown, and the state there."""
    match = Match(100)
    while match.phase != "goal":
        match.step()
    start = match.frame - 32
    while match.phase != "countdown":
        match.step()
    return record(match.branch(start), match.frame + 6 - start).frames, match.bodies()


@pytest.mark.parametrize("start", [26, 34, 60], ids=["goal", "late in it", "replay"])
def test_primed_while_play_is_stopped_it_warns_and_goes_on_from_a_kickoff(model, goal, start):
    frames = goal[0][:, start : start + 16]
    with pytest.warns(UserWarning, match="next kickoff"):
        stream = model.stream(frames)
    assert np.abs(stream.state[0, :2]).max() < 0.01  # the ball is on its spot
    shown = read_scoreboard(stream.step(np.zeros((4, 9), bool)))
    assert (shown[..., ::2] == read_scoreboard(frames[0, -1])[::2]).all()


def test_primed_in_play_or_after_a_replay_it_reads_the_state_without_a_warning(model, goal):
    frames, kickoff = goal
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*guide")
        model.stream(frames[:, :16])
        state = model.stream(frames[:, -16:]).state
    assert np.abs(state - kickoff)[:, bodies.POSITION].max() < 0.15


def test_primed_on_another_game_it_says_so_and_plays_unguided(model):
    frames = record(table.Match(0, True), 16, (96, 160)).frames[:, :, 16:80, 24:136]
    with pytest.warns(UserWarning, match="no scoreboard.*plays without it"):
        stream = model.stream(frames)
    alone, keys = replace(model, guide=None).stream(frames), np.ones((4, 9), bool)
    assert np.array_equal(stream.step(keys), alone.step(keys))


@pytest.mark.parametrize(
    "score, played",
    [
        ([0, 6], 4301),
        ([0, 2], 2841),
        ([6, 7], 2241),
        ([12, 3], 601),
        ([8, 10], 5001),
        ([21, 17], 41),
    ],
)
def test_the_score_that_it_draws_does_not_depend_on_the_clock(model, score, played):
    stream = model.start()
    batch = stream._batch
    now = {"score": torch.tensor([score]).float(), "played": torch.tensor([[played]]).float()}
    belief = batch.conditioner_state
    batch.conditioner_state = belief._replace(progress=belief.progress._replace(**now))
    frames = [stream.step(np.zeros((4, 9), bool)) for _ in range(4)][-1]
    assert (read_scoreboard(frames) == [score[0], 300 - played // 20, score[1]]).all()


def test_a_goal_is_counted_and_shown_again_in_every_view(model):
    stream, keys = model.start(), np.zeros((4, 9), bool)
    state = stream.state
    state[0, :6] = 0, 3.0, 0.5, 0, 2.0, 0  # the ball flies towards Orange's goal
    stream.state = state
    video = np.concatenate([stream.step(keys) for _ in range(48)], 1)
    blue, clock, orange = np.moveaxis(read_scoreboard(video), -1, 0)
    assert (blue[:, 0] == 0).all() and (blue[:, 30:] == 1).all() and (orange == 0).all()
    # The clock waits until play restarts, and then ticks once, with no frame that blends two times.
    assert (clock[:, -4:] == 299).all() and {*clock[:, 70:].ravel()} == {299, 300}
    assert shows_replay(video).all(0).sum() >= 38
