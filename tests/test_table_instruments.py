"""Each instrument of the table passes true video, also when damaged, and fails false video."""

import numpy as np
import pytest

from miralib import MiraError
from miralib.table import Match, find_bodies, instruments, layout, moments, scores
from miralib.table.finder import find_goals
from miralib.table.forks import find_fork, fork_trials
from miralib.table.layout import PIXEL
from miralib.table.physics import Body
from miralib.table.watching import Watched, watch
from scripts.check_table import like_a_codec, score

IDLE = np.zeros((4, 6), bool)
EVENTFUL = 0  # a seed with both kinds of noise, and a goal and a curtain in 600 frames


@pytest.fixture(scope="module")
def figures():
    return {name: {k: np.nanmean(v) for k, v in x.items()} for name, x in score(range(3)).items()}


@pytest.mark.parametrize("video", ["Real", "H.264", "Blur and noise"])
def test_true_video_is_near_perfect(figures, video):
    ours = figures[video]
    kinds = {name: scores.FIGURES[name][1:] for name in ours if "moving" not in name}
    distances = [ours[name] for name, kind in kinds.items() if kind == ("pixels", False)]
    shares = [ours[name] for name, kind in kinds.items() if kind == ("share", True)]
    assert len(distances) == 12 and max(distances) < 0.2
    assert len(shares) == 21 and min(shares) == 1
    assert ours["hit_error"] < 3 and ours["wrong_keys_cost"] > 5
    assert ours["views_agree_moving_1s"] > 0.5


def test_a_frozen_frame_fails(figures):
    ours = figures["Frozen"]
    assert ours["players_placed_1s"] < 0.6 and ours["moved_puck_placed_1s"] == 0
    assert min(ours["players_error_1s"], ours["puck_error_1s"]) > 5
    assert (ours["hit_error"], ours["wrong_keys_cost"], ours["goal_shown"]) == (180, 0, 0)
    assert (ours["views_agree_4s"], ours["views_agree_moving_4s"]) == (1, 0)


def test_a_nudge_shows_and_grows(figures):
    ours = figures["Nudged"]
    assert 0.3 < ours["players_error_0.5s"] < 1
    assert ours["puck_error_4s"] > ours["puck_error_0.5s"]


def test_a_long_match_gives_up_its_goals_and_kickoffs():
    start = moments.moment_at(EVENTFUL, 15).given(None)
    match = start.match.branch()
    for _ in range(599):
        match.step()
    events = [event.name for event in match.events if event.frame > 15]
    watched = watch(moments.simulated, [start], 30)
    play = {name: value[0] / 2 for name, value in watched.play().items()}
    assert play["goals"] == play["scored"] == events.count("GoalScored") > 0
    assert play["kickoffs"] == events.count("KickoffEnded") > play["goals"]
    assert play["touches"] > 15
    state = {name: trials.mean() for name, trials in watched.between(10, 30).state().items()}
    assert state.pop("puck_moving") > 0.7 and set(state.values()) == {1}

    # A goal's light counts once though it flickers, and is not scored with the puck elsewhere.
    flickering = watched.lit & (np.arange(300) % 2 == 0)
    assert Watched(watched.found, flickering).play()["goals"] == 2 * play["goals"]
    assert Watched(watched.found / 2, watched.lit).play()["scored"] == 0
    still = watch(moments.frozen, [start], 2)
    assert not any(still.play()[name] for name in ("goals", "kickoffs", "touches"))
    assert not still.state()["puck_moving"].any()


def test_only_a_predictor_that_follows_the_keys_gets_both_branches_of_a_fork():
    forks = [find_fork(seed) for seed in range(2)]
    for player, hit, miss in forks:
        assert np.flatnonzero((hit.future != miss.future).any((1, 2))).tolist() == [player]

    def always_hits(some, frames):
        return moments.simulated([fork.hit for fork in forks for _ in "ab"], frames)

    assert fork_trials(moments.simulated, forks).all()
    assert fork_trials(always_hits, forks).mean((0, 2)).tolist() == [1, 0]
    assert not fork_trials(moments.frozen, forks).all(1).any()


def test_idle_players_stay_and_those_who_drift_do_not():
    still = [moments.idle_kickoff(0, 20)]

    def drifting(some, frames):
        return moments.simulated(
            [x.given(np.eye(6, dtype=bool)[[[3] * 20] * 4]) for x in some], frames
        )

    assert all(x.all() for x in scores.idle(moments.simulated, still).values())
    assert not scores.idle(drifting, still)["idle_players"].any()


def test_every_frame_of_a_goal_and_a_curtain_gives_up_its_bodies():
    match, phases = Match(EVENTFUL), set()
    for _ in range(600):
        match.step()
        if match.phase != "play" or match.frame % 25 == 0:
            views = like_a_codec(match.render())
            assert instruments.errors(find_bodies(views), match.places()).max() < 0.5
            assert match.phase == "goal" or not find_goals(views).any()
            phases.add(match.phase)
    assert len(phases) == 3


@pytest.mark.parametrize("body", range(5))
@pytest.mark.parametrize("fault", ["gone", "faded", "halved", "twice", "smeared", "neon"])
def test_a_body_that_is_not_there_exactly_once_is_not_found(body, fault):
    views, masks = Match(0).render_with_masks()
    rows, columns = np.nonzero(masks[0] == 1 + body)
    colour, floor = np.array(layout.COLOURS[body]), np.array(layout.FLOOR)
    if fault == "twice":
        views[0, rows - rows.min() + 3, columns - columns.min() + 34] = colour
    elif fault == "smeared":
        views[0, rows, columns + 7] = colour
    elif fault == "halved":
        views[0, rows[: len(rows) // 2], columns[: len(rows) // 2]] = floor
    else:
        shades = {"gone": floor, "faded": (colour + 2 * floor) // 3, "neon": layout.NEON}
        views[0, rows, columns] = shades[fault]
    found = find_bodies(views)
    assert np.argwhere(~instruments.present(found)).tolist() == [[0, body]]
    assert np.isinf(instruments.disagreement(found)).tolist() == [x == body for x in range(5)]


def test_views_that_differ_disagree_by_that_much():
    match, other = Match(0), Match(0)
    other.bodies[0].y += 7 * PIXEL
    views = np.concatenate([match.render()[:3], other.render()[3:]])
    assert instruments.disagreement(find_bodies(views)) == pytest.approx([7, 0, 0, 0, 0], abs=0.1)


def test_constant_velocity_goes_straight_to_the_rail():
    found = np.zeros((1, 2, 5, 2))
    found[0, 1, 0] = 2, -1
    ahead = instruments.constant_velocity(found, 20)[0, :, 0]
    assert ahead[[0, 2, 19]].tolist() == [[4, -2], [8, -4], [33, -17]]


def test_a_puck_that_passes_through_a_disc_fails_the_hit():
    match, truth = Match(0), []
    match.bodies[0] = Body(0, match.bodies[3].y, PIXEL, 0)
    for _ in range(20):
        match.step(IDLE)
        truth.append(match.places())
    truth = np.array(truth)
    frame = instruments.first_hit(truth)
    through = instruments.constant_velocity(truth[None, :2], 18)
    through = np.concatenate([truth[None, :2], through], 1)
    assert frame == 6 and instruments.first_hit(truth[:8]) is None
    assert instruments.hit_error(truth[None], truth, frame) == pytest.approx(0, abs=1e-3)
    assert instruments.hit_error(through, truth, frame) == pytest.approx(180)


def test_a_goal_needs_every_view_and_a_restart():
    match, frames = Match(0), []
    match.bodies[0] = Body(30 * PIXEL, 0, PIXEL, 0)
    for _ in range(24):
        match.step(IDLE)
        frames.append(match.render())
    video = np.stack(frames, 1)
    assert instruments.goal_shown(video)
    assert not instruments.goal_shown(video[:, np.minimum(np.arange(24), 15)])
    video[2, :20] = video[2, 0]
    assert not instruments.goal_shown(video)


def test_halos_are_no_goal():
    match = Match(0)
    match.step(np.ones((4, 6), bool))
    assert not find_goals(like_a_codec(match.render())).any()


def test_a_moment_has_the_keys_that_led_to_it():
    moment, earlier = moments.moment_at(5, 45), moments.moment_at(5, 31)
    video = moments.video_of(moments.simulated, [earlier.given(moment.keys[:, 1:])], range(14))
    assert np.array_equal(video[0], moment.video[:, 2:])
    assert np.array_equal(earlier.future[:, :14], moment.keys[:, 1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_bodies(np.zeros((4, 64, 112, 3), np.uint8)), "48, 80"),
        (lambda: find_bodies(np.zeros((4, 48, 80, 3))), "uint8"),
        (lambda: find_bodies(np.zeros((9, 48, 80, 3), np.uint8)), "1 to 4 views"),
        (lambda: moments.moment_at(0, 20), "odd frame"),
        (lambda: scores.prediction(lambda x, _: x[0].video, [moments.moment_at(0, 15)]), "shape"),
        (lambda: scores.prediction(lambda x, _: [], [moments.moment_at(0, 15)]), "0 frames"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(MiraError, match=message):
        call()
