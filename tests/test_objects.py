import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from miralib.arena import VIEW_SIZE, Match
from miralib.arena.raycast import FOCAL
from miralib.errors import MiraError
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL
from miralib.metrics import counterfactuals, counterfactuals_cases, objects
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.metrics.counterfactuals_cases import film, hit_cases, steering_cases
from miralib.metrics.damage import blurred, frozen
from miralib.metrics.intervals import share
from miralib.metrics.objects_rule import is_there, should_show
from miralib.metrics.spotter import WEIGHTS, load_spotter
from miralib.metrics.spotter_check import check, moments, without_ball
from miralib.metrics.spotter_geometry import ball_places, heading, in_picture, sightings
from miralib.store import read_tensors, write_tensors
from scripts import train_spotter


def sphere(right, radius, size=VIEW_SIZE):
    """The mask of a ball that lies `right` degrees off the axis, with a `radius` in degrees."""
    row, column = np.indices(size) + 0.5 - np.reshape(size, (2, 1, 1)) / 2
    rays = np.stack([np.full(size, FOCAL * size[1]), column, -row], -1)
    axis = np.cos(np.radians(right)), np.sin(np.radians(right)), 0
    inside = rays @ axis / np.linalg.norm(rays, axis=-1) > np.cos(np.radians(radius))
    return (BALL_LABEL * inside).astype(np.uint8)


def playing(video):
    """A model whose rollout is `video(frames, keys)`, and which notes how it was called."""
    calls = []

    def rollouts(frames, keys, seeds, absent=()):
        calls.append((list(seeds), list(absent)))
        return np.stack([video(*pair) for pair in zip(frames, keys, strict=True)])

    return SimpleNamespace(rollouts=rollouts, calls=calls)


def standing(frames, keys):
    return frames[:, -1:].repeat(keys.shape[1] - frames.shape[1], 1)


@pytest.fixture(scope="module")
def truth():
    return moments(4, 5, seed=0)


@pytest.fixture(scope="module")
def clips():
    return [unseen_clip(seed, CONTEXT + 40, VIEW_SIZE) for seed in range(3)]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Hit cases, and the folder that they are cached in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(folder := tmp_path_factory.mktemp("home")))
        return hit_cases(2, seed=2), folder


@pytest.mark.parametrize("passed, tried", [(0, 5), (7, 20), (19, 20), (8, 8)])
def test_a_share_of_single_trials_has_wilsons_interval(passed, tried):
    found, wanted = share(np.arange(tried) < passed), binomtest(passed, tried)
    interval = tuple(wanted.proportion_ci(method="wilson"))
    assert (found["low"], found["high"]) == pytest.approx(interval, abs=1e-3)
    assert (found["mean"], found["count"]) == (pytest.approx(passed / tried), tried)


def test_repeating_a_matchs_trials_narrows_nothing_and_nan_is_no_trial():
    once = np.array([[1.0], [0], [1], [1], [np.nan]])
    assert share(once.repeat(9, 1)) == share(once) | {"count": 36}
    assert share(once)["n"] == 4 and share(once[4:]) is None


@pytest.mark.parametrize("size", [VIEW_SIZE, (128, 224)])
@pytest.mark.parametrize("right", [0, -33])
def test_a_sphere_gives_its_direction_and_radius_even_where_it_is_stretched(right, size):
    seen = sightings(sphere(right, 9, size))
    assert np.degrees(np.arctan2(*seen.direction[0, [1, 0]])) == pytest.approx(right, abs=0.2)
    assert np.degrees(seen.radius[0]) == pytest.approx(9, abs=0.15)
    place = 32, 56 + FOCAL * 112 * np.tan(np.radians(right))
    assert in_picture(seen.direction[0]) == pytest.approx(place, abs=0.3)
    assert seen.patches.tolist() == [1, 0, 0, 0, 0] and seen.whole.tolist() == [1, 0, 0, 0, 0]


def test_the_rule_takes_a_near_ball_of_the_right_size_and_only_the_largest():
    drawn = [(14, 5), (16, 5), (0, 7), (0, 8), (0, 3)]
    masks = [sphere(*ball) for ball in drawn] + [sphere(0, 5) | sphere(30, 6), sphere(0, 0)]
    seen = sightings(np.stack(masks))
    assert is_there(seen, sightings(sphere(0, 5)))[:, 0].tolist() == [1, 0, 1, 0, 0, 0, 0]
    assert seen.patches[:, 0].tolist() == [1, 1, 1, 1, 1, 2, 0]
    slivers = sightings(np.stack([sphere(0, 5), sphere(0, 1), sphere(44, 8), sphere(53, 8)]))
    assert should_show(slivers)[:, 0].tolist() == [1, 0, 1, 0]
    assert slivers.whole[:, 0].tolist() == [1, 1, 0, 0]


def test_true_masks_and_cameras_put_the_ball_where_the_simulator_has_it(truth):
    cameras = truth.poses.copy()
    cameras[..., :2] -= 680 * heading(cameras)
    errors = ball_places(sightings(truth.masks), cameras) - truth.balls[:, :, None]
    assert np.nanmedian(np.linalg.norm(errors, axis=-1)) < 50


def test_the_spotter_reads_real_frames_and_less_of_damaged_ones(truth):
    real, blur = (check(truth, frames) for frames in (truth.frames, blurred(truth.frames, 16)))
    assert real["ball_there"]["mean"] > 0.95 and real["ball_there"]["count"] > 25
    # It finds 88% of cars in a large sample, and these few matches differ between processors.
    assert real["cars_there"]["mean"] > 0.75 and real["views_agree"]["mean"] > 0.85
    assert real["yaw_error"]["median"] < 3 and real["ball_error"]["median"] < 300
    assert blur["cars_there"]["mean"] < real["cars_there"]["mean"] - 0.1
    assert blur["car_error"]["median"] > real["car_error"]["median"]
    assert WEIGHTS.stat().st_size < 1.2e6


def test_the_spotter_is_not_fooled_by_a_shadow_or_by_strangers(truth):
    gone = check(truth, without_ball(truth))
    assert gone["ball_there"]["mean"] < 0.03 and gone["ball_anywhere"]["mean"] < 0.1
    strangers = np.stack([np.roll(truth.frames[:, :, p], p, 0) for p in range(4)], 2)
    assert check(truth, strangers)["views_agree"]["mean"] < 0.4
    assert check(truth, np.roll(truth.frames, 1, 0))["ball_there"]["mean"] < 0.3


def test_the_spotter_counts_balls_and_reads_larger_views():
    frames, masks = Match(0).render_with_masks()
    rows, columns = np.nonzero(masks[0] == BALL_LABEL)
    twice = frames[0].copy()
    twice[rows + 6, columns - 30] = twice[rows, columns]
    seen = load_spotter()(torch.from_numpy(np.stack([frames[0], twice]))).objects
    assert seen.patches[:, 0].tolist() == [1, 2]
    labels = load_spotter().labels(Match(0).render((144, 256)))
    assert (labels == masks)[(masks >= BALL_LABEL) & (masks < FIRST_CAR_LABEL + 4)].mean() > 0.8


def test_rollouts_are_judged_at_the_right_frame_beside_their_baselines(clips, monkeypatch):
    monkeypatch.setattr(objects, "unseen_clip", lambda seed, frames, size: clips[seed])
    real = np.stack([clip.frames[:, CONTEXT:] for clip in clips])
    real[:, :, :19] = real[:, :, 20:] = 0
    perfect = objects.score_rollouts(clips, real, seconds=[1])["1 s"]
    assert perfect["model"] == perfect["real"]
    assert perfect["model"]["ball_there"]["mean"] > 0.5  # any other frame is black
    still = objects.objects(playing(standing), 3, seed=0, seconds=[2])["2 s"]
    assert still["model"] == still["frozen"] and still["frozen"]["cars_there"]["mean"] < 0.5
    json.dumps(still, allow_nan=False)


def test_speed_from_pixels_is_the_true_speed_and_none_when_frozen(clips, monkeypatch):
    real = np.stack([clip.frames[:, CONTEXT:] for clip in clips])
    match, speeds, views = Match(1), [], []
    for _ in range(60):
        match.step()
        facing = np.stack([np.cos(match.cameras), np.sin(match.cameras)], 1)
        speeds.append((match.state.velocity[1:, :2] * facing).sum(1))
        views.append(match.render())
    read = objects.driving_trials(np.stack(views[15:], 1)[None])
    assert read["speed"][0] == pytest.approx(np.mean(speeds[15:]), rel=0.15)
    assert abs(objects.score_driving(frozen(real), real)["ratio"]["speed"]["mean"]) < 0.01
    monkeypatch.setattr(objects, "unseen_clip", lambda seed, frames, size: clips[seed])
    futures = iter(real)
    model = playing(lambda frames, keys: next(futures))
    found = objects.driving(model, 3, seed=0, seconds=2, absent=[1, 2])
    assert found["model"] == found["bots"] and found["ratio"]["speed"]["mean"] == 1
    assert model.calls == [([0, 1, 2], [1, 2])]


def test_steering_holds_in_the_simulator_and_fails_its_controls():
    cases = steering_cases(4, seed=0)
    true = np.stack([case.endings for case in cases])
    found = counterfactuals.score_steering(cases, true)
    assert found["ratio"]["mean"] == 1 and found["simulator"]["right"]["mean"] >= 0.75
    assert found["frozen"]["own_turns"]["mean"] == 0 == 1 - found["frozen"]["others_stay"]["mean"]
    assert not counterfactuals.steering_trials(cases, true[:, ::-1])["own_turns"].any()
    wrong_car = counterfactuals.steering_trials(cases, np.roll(true, 1, 2))
    assert not wrong_car["right"].any() and wrong_car["others_stay"].mean() <= 0.25


def test_a_cases_keys_replay_to_its_endings_and_differ_for_one_car_alone(searched):
    case = searched[0][0]
    assert np.array_equal(film(case)[:, :, -1], case.endings)
    differs = (case.keys[0] != case.keys[1]).any(-1)
    assert np.flatnonzero(differs.any(1)).tolist() == [case.fork.car]
    assert differs.any(0).argmax() == CONTEXT - 1  # the row that causes the first new frame
    match = Match(case.fork.seed)
    while match.frame < case.fork.frame - 1:
        match.step()
    assert np.array_equal(match.bot_keys(), case.keys[0, :, CONTEXT - 2])
    match.step()
    assert np.array_equal(match.render(), case.context[:, -1])


def test_hits_are_balanced_and_come_from_the_cache(searched, monkeypatch):
    cases, folder = searched
    monkeypatch.setenv("MIRALIB_HOME", str(folder))
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    model = playing(standing)
    found = counterfactuals.hits(model, 2, seed=2)
    right = {arm: scores["right"]["mean"] for arm, scores in found.items()}
    assert right["simulator"] == 1 and right["always_hit"] == right["always_miss"] == 0.5
    assert right["model"] == right["frozen"] <= 0.5 and model.calls == [([0, 0, 1, 1], [])]
    assert written == {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    blank = counterfactuals.hit_trials(cases, 0 * np.stack([case.endings for case in cases]))
    assert not blank["right"].any() and not blank["ball_found"].any()
    json.dumps(found, allow_nan=False)


def test_a_cached_case_that_does_not_hold_is_searched_again(searched, home):
    fork = searched[0][0].fork
    (good,) = searched[1].glob(f"*/*/{fork.seed}.safetensors")
    path = home / good.relative_to(searched[1])
    path.parent.mkdir(parents=True)
    parts = read_tensors(good)[0]
    write_tensors(path, parts | {"hit": parts["miss"], "miss": parts["hit"]})
    assert counterfactuals_cases._hit_case(fork.seed, VIEW_SIZE).fork == fork
    path.write_text("{")
    assert hit_cases(2, fork.seed)[0].fork == fork and path.read_bytes() == good.read_bytes()


BLACK = np.zeros((2, 4, *VIEW_SIZE, 3), np.uint8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: load_spotter()(BLACK / 255), "uint8"),
        (lambda: load_spotter()(BLACK[:0]), "uint8"),
        (lambda: load_spotter()(BLACK[..., :64, :]), "not 64x64"),
        (lambda: objects.object_scores(BLACK, BLACK[0, ..., 0]), "masks"),
        (lambda: objects.objects(None, 1), "count"),
        (lambda: objects.objects(None, 2, seconds=[-1]), "seconds"),
        (lambda: objects.objects(None, 2, seconds=[300]), "20 s or less"),
        (lambda: objects.driving(None, 2, absent=()), "absent player"),
        (lambda: counterfactuals.steering(None, 2, size=(16, 24)), "not 16x24"),
        (lambda: counterfactuals.hits(None, 2, seed=10**6), "datasets"),
        (lambda: counterfactuals.hit_trials([], BLACK), "last frames"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(MiraError, match=message):
        call()


def test_training_moves_every_weight_and_writes_what_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(train_spotter, "FRAMES", 8)
    train_spotter.train(path := tmp_path / "spotter.safetensors", 1, 2, 2)
    torch.manual_seed(0)
    pairs = zip(load_spotter(path).parameters(), type(load_spotter())().parameters(), strict=True)
    assert not any(
        torch.equal(trained, new.half().float()) for trained, new in pairs if new.ndim > 1
    )
    write_tensors(old := tmp_path / "old.safetensors", {}, {"world_version": 0})
    with pytest.raises(MiraError, match="train_spotter"):
        load_spotter(old)
