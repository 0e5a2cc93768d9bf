"""Each instrument of the table passes true video, also when damaged, and fails false video."""

import numpy as np
import pytest

from miralib import MiraError
from miralib.table import Match, find_bodies, instruments, layout, scores
from miralib.table.finder import find_goals
from miralib.table.layout import PIXEL
from miralib.table.physics import Body
from scripts.check_table import PREDICTORS, like_a_codec

GOAL, HIT = "A goal shows in all views, and play restarts", "A hit's error in degrees"
KEYS_MATTER = "Pixels that wrong keys add to the players' error, 1 s"
IDLE = np.zeros((4, 6), bool)
EVENTFUL = 0  # a seed with both kinds of noise, and a goal and a curtain in 600 frames


@pytest.fixture(scope="module")
def figures():
    results = scores.score(PREDICTORS, range(3))
    return {name: {k: np.mean(v) for k, v in x.items()} for name, x in results.items()}


@pytest.mark.parametrize("video", ["Real", "H.264", "Blur and noise"])
def test_true_video_is_near_perfect(figures, video):
    ours = figures[video]
    distances = [x for name, x in ours.items() if " in pixels" in name]
    shares = [x for name, x in ours.items() if name.startswith(("All", "Views agree", "A goal"))]
    shares += [x for name, x in ours.items() if "placed," in name]
    assert len(distances) == 12 and max(distances) < 0.2
    assert len(shares) == 21 and min(shares) == 1
    assert ours[HIT] < 3 and ours[KEYS_MATTER] > 5


def test_a_frozen_frame_fails(figures):
    ours = figures["Frozen"]
    assert ours["Players placed, 1 s"] < 0.6 and ours["Moved puck placed, 1 s"] == 0
    assert min(ours["Players' error in pixels, 1 s"], ours["Puck's error in pixels, 1 s"]) > 5
    assert (ours[HIT], ours[KEYS_MATTER], ours[GOAL]) == (180, 0, 0)


def test_a_nudge_shows_and_grows(figures):
    ours = figures["Nudged"]
    assert 0.3 < ours["Players' error in pixels, 0.5 s"] < 1
    assert ours["Puck's error in pixels, 4 s"] > ours["Puck's error in pixels, 0.5 s"]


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
    moment, earlier = scores.moment_at(5, 45), scores.moment_at(5, 31)
    assert np.array_equal(scores.simulated(earlier, moment.keys[:, 1:]), moment.video[:, 2:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_bodies(np.zeros((4, 64, 112, 3), np.uint8)), "48, 80"),
        (lambda: find_bodies(np.zeros((4, 48, 80, 3))), "uint8"),
        (lambda: find_bodies(np.zeros((9, 48, 80, 3), np.uint8)), "1 to 4 views"),
        (lambda: scores.moment_at(0, 20), "odd frame"),
        (lambda: scores.score({"short": lambda moment, _: moment.video}, [0]), "shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(MiraError, match=message):
        call()
