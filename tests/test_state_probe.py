"""The game-state probe and its drawings."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from miralib import table
from miralib.arena import Match
from miralib.book import minimap, table_marks
from miralib.data import Clip, record
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL
from miralib.metrics import state_probe
from miralib.metrics.activations import plain
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.metrics.state_probe import (
    errors,
    fit,
    pooled,
    read_state,
    real_features,
    rollout_features,
    state_errors,
    state_probes,
    true_states,
)
from miralib.table.layout import PIXEL


@pytest.fixture(autouse=True)
def narrow(monkeypatch, seeded):
    monkeypatch.setattr(state_probe, "HIDDEN", 64)
    monkeypatch.setattr(state_probe, "CLIPS_A_MATCH", 3)


def test_the_true_state_is_the_simulators():
    match = Match(1)
    for _ in range(60):
        match.step()
    now = match.state
    (state,) = true_states(clip := record(match, 1, tiny.SIZE))
    assert np.allclose(state[:, :3], now.position, atol=0.01)
    assert np.allclose(state[:, 7:], now.velocity, atol=0.01)
    nose = now.axes[:, 0, :2] / np.linalg.norm(now.axes[:, 0, :2], axis=1, keepdims=True)
    assert np.allclose(minimap.headings(state), nose, atol=1e-3) and (state[:, 6] >= 0).all()
    with pytest.raises(MiraError, match="physics"):
        true_states(replace(clip, physics=None))


def test_errors_are_distances_and_angles():
    truth = np.zeros((5, 10))
    truth[:, 6] = 1
    read = truth.copy()
    read[0, :2], read[1, 7] = (3, 4), 8
    read[1:, 5:7] = -2  # a quarter turn, of any length and sign
    assert errors(read, truth) == pytest.approx(
        dict(ball_position=5, ball_velocity=0, car_position=0, car_velocity=2, car_rotation=90)
    )


def test_the_probe_finds_a_state_that_is_there_and_none_in_shuffled_labels():
    features = torch.randn(1200, 8)
    states = (1000 * features @ torch.randn(8, 50)).view(-1, 5, 10)

    def error(probe, blur=0):
        read = probe.read(features[1000:] + blur * torch.randn(200, 8))
        return errors(read, states[1000:].numpy())["ball_position"].mean()

    true, shuffled = fit(features[:1000], states[:1000], 40), fit(features[:1000], states[200:])
    guess = (states[1000:] - true.mean)[:, 0, :3].norm(dim=-1).mean()
    assert error(true) < error(true, 0.5) < error(true, 1) and error(true) < 0.5 * guess
    assert error(shuffled) > 0.9 * guess


def test_a_linear_probe_reads_a_place_that_the_mean_of_a_view_has_lost():
    model = SimpleNamespace(game="table", codec=SimpleNamespace(cfg=SimpleNamespace(grid=(3, 5))))
    cells = torch.randint(15, (200,))
    tokens = torch.eye(15)[cells].view(1, 200, 1, 15, 1) + 0.001 * torch.randn(1, 200, 1, 15, 1)
    states = 16 * torch.stack([cells % 5, cells // 5] * 2, -1)[:, None].expand(-1, 5, -1).float()

    def error(features):
        read = fit(features[:160], states[:160], hidden=0).read(features[160:])
        return errors(read, states[160:].numpy())["ball_position"].mean()

    assert error(state_probe.pool(model, tokens)[0]) < 1 and error(tokens.mean(3)[0, :, 0]) > 15


def test_a_real_clip_gives_the_features_that_a_stream_has(dino):
    model = plain(tiny.model(dino, context_noise=0, previous_noise=0))
    clip = unseen_clip(0, 8, tiny.SIZE)
    with pooled(model) as passes:
        model.stream(clip.frames, clip.keys)
    assert tiny.close(torch.cat(passes, 1)[0], real_features(model, clip))


def test_a_rollout_is_read_without_a_look_at_the_true_future(dino):
    model, clip = tiny.model(dino), unseen_clip(0, CONTEXT + 4, tiny.SIZE)
    features, frames = rollout_features(model, clip)
    assert np.array_equal(
        frames, plain(model).rollouts([clip.frames[:, :CONTEXT]], [clip.keys], [0])[0]
    )
    clip.frames[:, CONTEXT:] = 0
    assert torch.equal(features, rollout_features(model, clip)[0]) and len(features) == 2
    with pytest.raises(MiraError, match="multiple of 2"):
        rollout_features(model, replace(clip, keys=clip.keys[:, 1:]))


def test_probes_are_fitted_once_for_each_set_of_weights(dino, home):
    model, clip = tiny.model(dino), unseen_clip(0, CONTEXT + 4, tiny.SIZE)
    reading = read_state(model, first := state_probes(model, 1), clip)
    assert np.array_equal(reading.truth[-1], true_states(clip)[-1])
    assert state_errors([reading] * 3)["frozen"]["car_position"].shape == (3, 2)
    (path,) = home.glob("state_probes/*/*.safetensors")
    written = path.stat().st_mtime_ns
    again = read_state(model, state_probes(model, 1), clip)
    assert all(np.array_equal(again.states[arm], state) for arm, state in reading.states.items())
    assert [x.stat().st_mtime_ns for x in home.glob("state_probes/*/*.safetensors")] == [written]
    tiny.randomised(model.world, seed=1)
    assert not tiny.same_weights(state_probes(model, 1).true, first.true)


def test_the_true_state_puts_its_ring_around_the_ball():
    clip = record(Match(0), 2)  # the kickoff, at which all face the ball
    states = true_states(clip)
    drawn = minimap.ringed(0 * clip.frames[:, 1], states[1], states[0])
    for view, mask in zip(drawn, clip.masks[:, 1], strict=True):
        ring, ball = np.argwhere((view == 255).all(-1)), np.argwhere(mask == BALL_LABEL)
        assert np.allclose(ring.mean(0) / minimap.ZOOM, ball.mean(0) + 0.5, atol=1.5)
    assert minimap.annotated(clip.frames, states[1:], states[1:]).shape[:2] == (1, 384)


def test_a_rollout_is_read_in_the_pass_that_remembers_each_latent(dino):
    model, passes = plain(tiny.model(dino, context_noise=0.25)), []
    length = CONTEXT + 6
    clip = Clip(tiny.frames(4, length).numpy(), tiny.keys(4, length).numpy(), None, None, 20)

    def listen(_, args, rest):
        passes.append((int(rest["cache"].position), float(args[1][0, 0])))

    model.world.register_forward_pre_hook(listen, with_kwargs=True)
    with state_probe.pooled(model) as outputs:
        features, _ = state_probe.rollout_features(model, clip)
    first = passes[-1][0] - 2
    wanted = [outputs[passes.index((first + n, 0.75))][0, 0] for n in range(3)]
    assert torch.equal(features, torch.stack(wanted))


def test_the_tables_state_is_places_and_velocities(dino, home):
    model = tiny.table_model(dino)
    match = table.Match(1)
    for _ in range(30):
        match.step()
    places, speeds = match.places(), np.array([(x.vx, x.vy) for x in match.bodies]) / PIXEL
    clip = record(match, CONTEXT + 4)
    assert np.allclose(true_states(clip)[0], np.hstack([places, table.FPS * speeds]), atol=1e-3)
    found = state_errors([read_state(model, state_probes(model, 1), clip)])["rollout"]
    assert [*found] == ["ball_position", "ball_velocity", "car_position", "car_velocity"]

    places[1:] = np.nan  # their rings would cross the puck's
    drawn = table_marks.ringed(0 * clip.frames[:, 0], places)
    for view, mask in zip(drawn, clip.masks[:, 0], strict=True):
        ring, puck = np.argwhere((view == 255).all(-1)), np.argwhere(mask == BALL_LABEL)
        assert np.allclose((ring.mean(0) + 0.5) / table_marks.ZOOM, puck.mean(0) + 0.5, atol=0.5)
