"""The table's rules, bots and pictures."""

import hashlib
import pickle
from itertools import combinations

import numpy as np
import pytest

from miralib import MiraError
from miralib.table import FPS, KEYS, Match, drawing, find_bodies, layout
from miralib.table.finder import RADIUS
from miralib.table.layout import BLOW, DOWN, MIRRORS, PIXEL, RIGHT, SPRINT
from miralib.table.match import CELEBRATION, CURTAIN, ROUND
from miralib.table.physics import Body

IDLE = np.zeros((4, len(KEYS)), bool)
EVENTFUL = 0  # a seed with both kinds of noise, and a goal and a curtain in 600 frames


def holding(player, *keys):
    held = IDLE.copy()
    held[player, list(keys)] = True
    return held


def run(match, frames, keys=None):
    """The places after each frame."""
    return np.array([(match.step(keys), match.places())[1] for _ in range(frames)])


def least_gap(path):
    apart = np.linalg.norm(path[..., None, :] - path[..., None, :, :], axis=-1)
    return (apart - RADIUS - RADIUS[:, None])[..., ~np.eye(5, dtype=bool)].min()


@pytest.fixture(scope="module")
def played():
    """Five matches of a minute, their places [5, T, 5, 2] and their keys [5, T, 4, 6]."""
    matches = [Match(seed) for seed in range(5)]
    rows = [[(m.places(), m.bot_keys(), m.step()) for _ in range(60 * FPS)] for m in matches]
    return matches, *(np.array([[row[i] for row in match] for match in rows]) for i in (0, 1))


def test_a_seed_gives_the_same_match_and_pixels_on_every_processor():
    """If this changes on purpose, so must WORLD_VERSION."""
    match, digest, phases = Match(EVENTFUL), hashlib.sha256(), set()
    for _ in range(600):
        for part in (*match.render_with_masks(), match.bot_keys()):
            digest.update(part.tobytes())
        digest.update(repr(match.physics_row()).encode())
        phases.add(match.phase)
        match.step()
    digest.update(match.render((96, 160)).tobytes())
    assert phases == {"play", "goal", "time"} and {"noop", "random"} <= {*match.noise}
    assert (layout.WORLD_VERSION, digest.hexdigest()[:16]) == ("table-1", "5fb46e994ff86831")


def test_both_teams_score_every_key_is_used_and_one_is_rare(played):
    matches, _, keys = played
    assert np.sum([match.score for match in matches], 0).min() >= 4
    shares = keys.mean((0, 1, 2))
    assert 0.005 < shares[BLOW] < 0.03 and np.delete(shares, BLOW).min() > 0.15


@pytest.mark.parametrize("team", [0, 1])
def test_bots_score_far_more_against_idle_players_than_against_bots(played, team):
    match = Match(team, noise=False)
    for _ in range(60 * FPS):
        match.step(match.bot_keys() & (np.array(layout.TEAMS) == team)[:, None])
    usual = np.mean([other.score for other in played[0]])
    assert match.score[team] > 3 * usual > match.score[1 - team]


def test_the_puck_keeps_moving(played):
    puck = played[1][:, :, 0]
    assert (np.linalg.norm(puck[:, FPS:] - puck[:, :-FPS], axis=-1) < 6).mean() < 0.3


def test_bodies_keep_a_gap_and_stay_on_the_table_even_in_a_scrum(played):
    match, scrum = Match(0), []
    for _ in range(1000):  # all sprint at the puck
        way = (match.places()[0] - match.places()[1:]) * MIRRORS
        keys = np.c_[way[:, ::-1] < -2, way[:, ::-1] > 2, np.ones(4), np.zeros(4)]
        scrum += [*run(match, 1, keys)]
    for path in (played[1], np.array(scrum)):
        assert least_gap(path) > 0.25
        assert (abs(path) + RADIUS[:, None] < (38.75, 22.75)).all()


@pytest.mark.parametrize("other", [1, 2, 3])
def test_no_seat_differs_from_another(other):
    """Players who swap keys swap views, bit for bit."""
    a, b, seats = Match(EVENTFUL), Match(0), np.arange(4) ^ other
    for _ in range(600):
        b.step(a.bot_keys()[seats])
        a.step()
        assert np.array_equal(a.render(), b.render()[seats])
    assert sum(b.score)


@pytest.mark.parametrize("player", range(4))
def test_keys_move_the_blue_disc_as_its_player_sees_it(player):
    def blue_after(*keys):
        run(match := Match(0), 6, holding(player, *keys))
        return np.argwhere((match.render()[player] == layout.COLOURS[1]).all(-1)).mean(0)

    start = blue_after()
    assert start.tolist() == [9.5, 19.5]
    assert blue_after(RIGHT) - start == pytest.approx((0, 3.3), abs=0.4)
    assert blue_after(RIGHT, SPRINT) - start == pytest.approx((0, 5), abs=0.4)
    assert blue_after(DOWN) - start == pytest.approx((3.3, 0), abs=0.4)


def test_blowing_shows_and_sends_the_puck_away_without_a_touch():
    match = Match(0)
    match.bodies[1] = Body(-12 * PIXEL, -12 * PIXEL)
    path = run(match, 10, holding(0, BLOW))
    assert (path[-1, 0] > 3).all() and path[-1, 1].tolist() == [-12, -12]
    quiet = match.branch()
    match.step(holding(0, BLOW))
    quiet.step(IDLE)
    assert ((match.render() != quiet.render()).any(-1).sum((1, 2)) > 200).all()


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("wait", [0, 1])
def test_a_goal_shows_its_progress_and_then_all_are_put_back(side, wait):
    match = Match(0)
    run(match, wait, IDLE)
    match.bodies[0] = Body(side * 31 * PIXEL, 0, side * 3 * PIXEL // 2, 0)
    match.step(IDLE)
    assert match.score == [side > 0, side < 0] and match.events[-1] == ("GoalScored", wait + 1)
    lit = []
    while match.phase == "goal":
        lit.append((match.render()[:, 17, :, 2] > 100).sum(-1))
        match.step(IDLE)
    assert len(lit) in (CELEBRATION, CELEBRATION + 1) and match.frame % 2 == 0
    assert (np.diff(lit[1:13], axis=0) >= 4).all()  # in every view, at every frame
    assert match.events[-1] == ("KickoffEnded", match.frame) and sum(match.score) == 1
    assert np.array_equal(match.render(), Match(1).render())  # and no trace of the score


def test_the_clock_shows_every_frame_of_a_round_that_ends_in_a_kickoff():
    match, seen = Match(0), set()
    for _ in range(ROUND + CURTAIN):
        seen.add(match.render()[0].tobytes())
        match.step(IDLE)
    assert len(seen) == ROUND + CURTAIN and match.events[-1] == ("KickoffEnded", match.frame)


def test_a_branch_is_exact_and_independent():
    run(match := Match(3), 50)
    branch, before = match.branch(), pickle.dumps(match)
    ahead = run(branch, 300)
    assert pickle.dumps(match) == before
    assert np.array_equal(ahead, run(match, 300)) and match.events == branch.events


def test_a_nudge_is_half_a_pixel():
    match = Match(3)
    moves = [match.nudged(seed).places() - match.places() for seed in (0, 0, 1)]
    assert np.linalg.norm(moves, axis=-1) == pytest.approx(0.5, abs=1e-3)
    assert np.array_equal(moves[0], moves[1]) and not np.array_equal(moves[0], moves[2])


def test_noise_replaces_keys_only_where_it_is_said_to():
    match, clean, noisy = Match(EVENTFUL), Match(EVENTFUL, noise=False), np.zeros(4)
    for _ in range(400):
        keys, mask = match.bot_keys(), match.noisy()
        assert np.array_equal(keys[~mask], clean.bot_keys()[~mask]) and not clean.noisy().any()
        assert not keys[mask & (np.array(match.noise) == "noop")].any()
        noisy += mask
        match.step(keys)
        clean.step(keys)
    assert (noisy > 0).tolist() == [kind != "none" for kind in match.noise]


def test_no_body_has_a_colour_that_two_others_can_mix():
    scenery = layout.FLOOR, layout.NEON, drawing.LINES, drawing.RAIL, drawing.CLOCK, drawing.CURTAIN
    shares = np.linspace(0, 1, 101)[:, None]
    for colour in layout.COLOURS:
        others = np.array([x for x in (*layout.COLOURS, *scenery) if x != colour])
        for a, b in combinations(others, 2):
            assert np.linalg.norm(a + shares * (b - a) - colour, axis=-1).min() > 100


@pytest.mark.parametrize("zoom", [1, 3])
def test_masks_and_physics_rows_say_where_the_bodies_are(zoom):
    run(match := Match(2), 70)
    row, (_, masks) = match.physics_row(), match.render_with_masks((48 * zoom, 80 * zoom))
    places = np.array([[x["location"][k] for k in "xy"] for x in (row["ball"], *row["cars"])])
    assert np.abs(find_bodies(match.render()) - places).max() < 0.2
    assert np.unique(masks).tolist() == [0, 1, 2, 3, 4, 5]
    for mask, mirror in zip(masks, MIRRORS, strict=True):
        centres = [np.argwhere(mask == 1 + body).mean(0)[::-1] + 0.5 for body in range(5)]
        assert np.abs((np.divide(centres, zoom) - (40, 24)) * mirror - places).max() < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Match(-1), "seed"),
        (lambda: Match(0).step(np.zeros((4, 9))), r"\[4, 6\]"),
        (lambda: Match(0).render((64, 112)), "48x80"),
        (lambda: Match(0).render((0, 0)), "48x80"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(MiraError, match=message):
        call()
