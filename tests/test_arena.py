import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from miralib.arena import CAR_COLOURS, FPS, TEAMS, VIEW_SIZE, Match, field, hud, scene
from miralib.arena import match as rules
from miralib.arena.looks import LOOKS
from miralib.arena.physics import Physics, heading
from miralib.arena.rows import quaternion
from miralib.errors import MiraError
from miralib.keys import BOOST, JUMP, KEYS, SLIDE, A, D, E, Q, S, W
from miralib.labels import BALL_LABEL, FIRST_CAR_LABEL, HUD_LABEL

FORWARD, RIGHT, UP = range(3)


def press(*down, car=0):
    keys = np.zeros((4, len(KEYS)), bool)
    keys[car, list(down)] = True
    return keys


def played(match, frames, keys=None):
    for _ in range(frames):
        match.step(keys)
    return match


def kicked_off(seed=0):
    return played(Match(seed, noise=False), rules.COUNTDOWN)


def same(a, b):
    return a.physics_row() == b.physics_row() and np.array_equal(a.render(), b.render())


@pytest.fixture(scope="module")
def games():
    """A minute of each of three matches: the match, and each frame's state, keys and noise tags."""
    games = []
    for seed in range(3):
        match, rows = Match(seed), []
        for _ in range(60 * FPS):
            rows.append((match.state, match.bot_keys(), match.noisy()))
            match.step()
        states, keys, noisy = zip(*rows, strict=True)
        games.append((match, states, np.array(keys), np.array(noisy)))
    return games


# Repeatability


def test_a_seed_gives_one_match_and_another_seed_another(games):
    for match, states, _, _ in games:
        again = played(Match(match.seed), match.frame)
        assert same(again, match) and again.events == match.events
        assert not np.array_equal(played(Match(match.seed + 1), 99).state.spin, states[99].spin)


def test_a_seed_gives_the_same_match_in_another_process(games):
    match = games[0][0]
    code = (
        f"from miralib.arena import Match; match = Match({match.seed})\n"
        f"for _ in range({match.frame}): match.step()\n"
        "print(match.physics_row(), match.events, match.render().tobytes().hex())"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    here = f"{match.physics_row()} {match.events} {match.render().tobytes().hex()}"
    assert out.stdout.splitlines()[-1] == here


def test_cars_that_touch_end_alike_wherever_they_lie_in_memory():
    arenas, ends = [Physics() for _ in range(24)], set()
    for physics in arenas:
        physics.place_ball(0, 3000)
        for car, (x, y) in enumerate([(-700, 30), (720, 0), (10, -690), (-40, 730)]):
            physics.place_car(car, x + 2100, y, np.arctan2(-y, -x), boost=0.3)
        for _ in range(40):  # they meet on a boost pad
            physics.step(np.tile(press(W, BOOST)[0], (4, 1)))
        ends.add(physics.snapshot().position.tobytes() + physics.snapshot().boost.tobytes())
    assert len(ends) == 1


def test_a_branch_follows_the_original_on_the_same_keys_and_leaves_it_on_others():
    rng, match = np.random.default_rng(0), Match(3)
    keys = []
    for _ in range(120):
        keys.append(match.bot_keys())
        keys[-1][0] = rng.random(9) < 0.3  # a branch must replay these, not the bot's
        match.step(keys[-1])
    before = match.physics_row()
    twin, other = match.branch(60), match.branch(60)
    assert twin.frame == 60
    for row in keys[60:]:
        twin.step(row)
        other.step(~row)
    assert same(twin, match) and np.array_equal(twin.bot_keys(), match.bot_keys())
    assert other.physics_row() != before and not np.array_equal(other.render(), match.render())
    assert match.physics_row() == before
    assert same(match.branch(), match) and same(match.branch(0), Match(3))


def test_looking_at_a_match_does_not_change_it():
    watched = Match(4)
    for _ in range(40):
        watched.render((8, 14))[:] = 0
        watched.bot_keys()[:] = True
        watched.physics_row()
        watched.step()
    assert same(watched, played(Match(4), 40))


# Keys


@pytest.mark.parametrize("key", range(9), ids=KEYS)
def test_a_key_first_down_in_row_t_first_shows_in_frame_t_plus_one(key):
    rows = np.array([press()] * 10 + [press(W)] * 20 + [press()] * 2)
    if key in (Q, E):
        rows[24:28, 0, JUMP] = True
    if key == SLIDE:
        rows[24:, 0, D] = True
    t, changed = 30, rows.copy()
    changed[t:, 0, key] = True
    a, b = Match(0), Match(0)
    for row in range(t):
        a.step(rows[row])
        b.step(changed[row])
    assert a.frame == t and same(a, b)
    a.step(rows[t])
    b.step(changed[t])
    assert a.physics_row()["cars"][0] != b.physics_row()["cars"][0]
    assert a.physics_row()["cars"][1:] == b.physics_row()["cars"][1:]


def drive(*plan):
    """Car 0 from rest, facing along x, after each `(frames, *keys)` of the plan."""
    physics = Physics()
    physics.place_ball(0, 3000)
    for car in range(4):
        physics.place_car(car, -1500, -1000 * car, 0)
    for frames, *down in [(4,), *plan]:
        for _ in range(frames):
            physics.step(press(*down))
    return physics.snapshot()


def test_keys_on_the_ground():
    rest, ahead = drive((15,)), drive((15, W))
    assert np.abs(rest.velocity[1, :2]).max() < 1 and rest.on_ground[0]
    assert ahead.velocity[1, 0] > 500 and drive((15, S)).velocity[1, 0] < -500
    assert rest.axes[1, RIGHT, 1] > 0.99
    assert drive((15, W, D)).position[1, 1] > 50 and drive((15, W, A)).position[1, 1] < -50
    for idle in [(Q,), (E,), (W, S), (A, D)]:
        assert np.abs(drive((15, *idle)).position[1] - rest.position[1]).max() < 1
    jumped = drive((5, JUMP))
    assert jumped.position[1, 2] > rest.position[1, 2] + 50 and not jumped.on_ground[0]

    def skid(*down):
        now = drive((25, W), (8, W, D, *down))
        return abs(now.velocity[1] @ now.axes[1, RIGHT])

    assert skid(SLIDE) > 3 * skid()


def test_boost_is_fast_and_a_tank_lasts_five_seconds():
    plain, boosted = drive((FPS, W)), drive((FPS, W, BOOST))
    assert boosted.velocity[1, 0] > plain.velocity[1, 0] + 300
    assert plain.boost[0] - boosted.boost[0] == pytest.approx(1 / 5, abs=0.01)
    assert boosted.boosting.tolist() == [True, False, False, False] and not plain.boosting.any()


@pytest.mark.parametrize(
    "key, axis, towards, sign",
    [
        (W, FORWARD, 2, -1),  # the nose goes down
        (S, FORWARD, 2, 1),
        (A, FORWARD, 1, -1),  # the nose goes left
        (D, FORWARD, 1, 1),
        (Q, UP, 1, -1),  # the roof goes left
        (E, UP, 1, 1),
    ],
)
def test_keys_in_the_air(key, axis, towards, sign):
    now = drive((4, JUMP), (7, key))
    assert not now.on_ground[0] and sign * now.axes[1, axis, towards] > 0.3
    assert np.abs(now.velocity[1, :2]).max() < 50


def test_jump_in_the_air_is_a_second_jump_or_a_flip():
    rising = (4, JUMP), (1,)
    assert drive(*rising, (2, JUMP)).velocity[1, 2] > drive(*rising, (2,)).velocity[1, 2] + 200
    flip = drive(*rising, (2, JUMP, W))
    assert flip.velocity[1, 0] > 400 and abs(flip.spin[1, 1]) > 3


# The field and the bots


def inside(position):
    x, y, z = np.abs(position[..., 0]), np.abs(position[..., 1]), position[..., 2]
    pitch = (x < field.HALF_WIDTH) & (y < field.HALF_LENGTH)
    pitch &= x + y < field.HALF_WIDTH + field.HALF_LENGTH - field.CORNER
    goal = (x < field.GOAL_HALF_WIDTH) & (y < field.HALF_LENGTH + field.GOAL_DEPTH)
    return (pitch | goal & (z < field.GOAL_HEIGHT)) & (-50 < z) & (z < field.CEILING)


def test_nothing_leaves_the_arena_in_play(games):
    for _, states, _, _ in games:
        assert inside(np.array([now.position for now in states])).all()


def test_nothing_leaves_the_arena_at_full_speed():
    physics, rng = Physics(), np.random.default_rng(0)
    for angle in np.linspace(0, 2 * np.pi, 32, endpoint=False):
        physics.place_ball(0, 0)
        ball = physics.arena.ball.get_state()
        ball.vel = type(ball.vel)(2800 * np.cos(angle), 2800 * np.sin(angle), rng.uniform(0, 2500))
        physics.arena.ball.set_state(ball)
        for car, yaw in enumerate(angle + np.arange(4) * np.pi / 2 + 0.3):
            physics.place_car(car, 1200 * np.cos(yaw), 1200 * np.sin(yaw), yaw, boost=1)
        for _ in range(3 * FPS):
            physics.step(np.tile(press(W, BOOST)[0], (4, 1)))
            assert inside(physics.snapshot().position).all()


def test_bots_use_all_nine_keys_hit_the_ball_and_score():
    match, keys, hits = Match(0, noise=False), [], Counter()
    for _ in range(120 * FPS):
        keys.append(match.bot_keys())
        before = match.state
        match.step()
        gaps = np.linalg.norm(match.state.position[1:] - match.state.position[0], axis=1)
        if np.linalg.norm(match.state.velocity[0] - before.velocity[0]) > 400 and gaps.min() < 500:
            hits[gaps.argmin()] += 1
        assert not match.noisy().any()
    assert np.any(keys, 0).all() and not np.all(keys, 0).any()
    assert min(hits[car] for car in range(4)) >= 3 and sum(match.score) >= 2


def test_noise_is_tagged_and_is_of_its_kind(games):
    kinds = set()
    for match, _, keys, noisy in games:
        for car, kind in enumerate(match.noise):
            kinds.add(kind)
            noise, own = keys[noisy[:, car], car], keys[~noisy[:, car], car]
            assert own.any() and (len(noise) == 0) == (kind == "none")
            assert noise.any() == (kind == "random")
            assert kind != "random" or len(np.unique(noise, axis=0)) > 10
    assert kinds == {"none", "noop", "random"}


def test_keys_are_the_bots_own_until_the_first_noise_tag(games):
    match, _, keys, noisy = next(game for game in games if game[3].any())
    clean, first = Match(match.seed, noise=False), noisy.any(1).argmax()
    for row in keys[:first]:
        assert np.array_equal(clean.bot_keys(), row)
        clean.step()
    untagged = ~noisy[first]
    assert np.array_equal(clean.bot_keys()[untagged], keys[first, untagged])


def test_seeds_reach_every_arena_and_half_the_players_have_noise():
    matches = [Match(seed) for seed in range(30)]
    assert {match.arena for match in matches} == set(LOOKS)
    assert 0.35 < np.mean([np.array(match.noise) != "none" for match in matches]) < 0.65


# The rules


def scored(team):
    """A match at the frame of a goal by `team`."""
    match = kicked_off()
    match._physics.place_ball(0, (1 - 2 * team) * 3700)
    played(match, 60, press())
    match._physics.place_ball(0, (1 - 2 * team) * (field.HALF_LENGTH + field.BALL_RADIUS + 50))
    return played(match, 1, press())


def test_the_countdown_holds_the_cars_and_the_clock():
    match = Match(0)
    start = match.physics_row()
    assert start["game"]["time_remaining"] == 300 and match.events == [("KickoffStarted", 0)]
    assert played(match, rules.COUNTDOWN, press(W, BOOST)).physics_row() == start
    assert match.events[1:] == [("KickoffEnded", rules.COUNTDOWN)]
    assert played(match, FPS, press()).physics_row()["game"]["time_remaining"] == 299
    positions = match.state.position[1:]
    assert (
        np.allclose(positions[:2, :2], -positions[2:, :2], atol=1) and (positions[:2, 1] < 0).all()
    )


@pytest.mark.parametrize("team", [0, 1])
def test_a_goal_is_celebrated_replayed_and_followed_by_a_kickoff(team):
    match = scored(team)
    goal, game = match.frame, match.physics_row()["game"]
    assert (game["score_blue"], game["score_orange"]) == (1 - team, team) == tuple(match.score)
    played(match, 80, press())
    replay = goal + FPS + goal % 2  # a cut never falls inside a latent
    assert match.events[2:] == [
        ("GoalScored", goal),
        ("GoalReplayStarted", replay),
        ("GoalReplayEnded", replay + 2 * FPS),
        ("KickoffStarted", replay + 2 * FPS),
        ("KickoffEnded", replay + 2 * FPS + FPS // 2),
    ]
    ran = (match.frame - match.events[-1].frame) / FPS
    assert match.physics_row()["game"] == game | {
        "time_remaining": pytest.approx(game["time_remaining"] - ran)
    }
    assert not match.state.position[0, :2].any()


def test_a_ball_on_the_line_is_no_goal():
    match = kicked_off()
    match._physics.place_ball(0, field.HALF_LENGTH + field.BALL_RADIUS - 20)
    assert played(match, 5, press()).score == [0, 0]


def test_a_replay_shows_the_ball_again_and_ignores_keys():
    match = scored(0)
    assert BALL_LABEL not in played(match, 2, press()).render_with_masks()[1]
    played(match, 20, press())
    assert match.events[-1].name == "GoalReplayStarted"
    still, (views, labels) = match.physics_row(), match.render_with_masks()
    assert BALL_LABEL in labels and (views == views[0]).all()
    assert not match.bot_keys().any()
    assert played(match, 35, press(W, JUMP)).physics_row() == still
    assert not np.array_equal(match.render(), views)


@pytest.mark.parametrize("victim", [1, 2])
def test_a_supersonic_car_wrecks_an_opponent_but_no_team_mate(victim):
    match = kicked_off()
    match._physics.place_car(0, 1000, -3500, np.pi / 2, boost=1)
    match._physics.place_car(victim, 1000, 1200, 0)
    match._physics.place_car(3 - victim, -1000, 0, 0)
    match._physics.place_car(3, -1000, 1000, 0)
    states = [played(match, 1, press(W, BOOST)).state for _ in range(110)]
    wrecked = [now for now in states if now.attacker[victim] == 0]
    demolitions = [event for event in match.events if event.name == "Demolition"]
    assert any(now.supersonic[0] for now in states)
    if TEAMS[victim] == TEAMS[0]:
        assert not wrecked and not demolitions and states[-1].position[1 + victim, 1] > 1500
    else:
        (event,) = demolitions
        first = event.frame - rules.COUNTDOWN - 1
        assert states[first] is wrecked[0] and len(wrecked) == 1.5 * FPS
        assert states[first + len(wrecked)].position[1 + victim, 1] == 3300


def test_a_pad_fills_the_tank_and_goes_dark():
    match = kicked_off()
    match._physics.place_car(0, *field.PADS[4], 0, boost=0)
    now = played(match, 1, press()).state
    assert now.boost[0] == 1 and np.flatnonzero(~now.pads).tolist() == [4]


def test_overtime_follows_when_the_clock_runs_out(monkeypatch):
    monkeypatch.setattr(rules, "MATCH_SECONDS", 1)
    match = played(kicked_off(), FPS, press())
    assert not match.physics_row()["game"]["is_overtime"]
    game = played(match, FPS, press()).physics_row()["game"]
    assert game["is_overtime"] and game["time_remaining"] == 0
    assert read(match.render()[0]) == "0 0:01 0"


def test_the_events_of_real_play_agree_with_the_score(games):
    for match, states, _, _ in games:
        goals = [e.frame for e in match.events if e.name == "GoalScored" and e.frame < len(states)]
        by_orange = sum(states[frame].position[0, 1] < 0 for frame in goals)
        assert match.score == [len(goals) - by_orange, by_orange]
    assert any(sum(game[0].score) for game in games)


def test_a_quaternion_turns_the_worlds_axes_into_the_bodys(games):
    for axes in np.concatenate([now.axes for now in games[0][1][::40]]):
        *v, w = quaternion(axes)
        turned = np.eye(3) + 2 * np.cross(v, np.cross(v, np.eye(3)) + w * np.eye(3))
        assert np.allclose(turned, axes, atol=1e-4)


# Pictures


def read(view):
    """The score and the clock, from the pixels at the top of a view of the standard size."""
    ink = (view[1:6, (VIEW_SIZE[1] - 27) // 2 :] == hud.INK).all(-1)
    letters = {rows: letter for letter, rows in hud.FONT.items()}
    cells = [ink[:, left : left + 3] @ [4, 2, 1] for left in (1, 6, 10, 14, 18, 23)]
    return "{} {}{}{}{} {}".format(*(letters["".join(map(str, cell))] for cell in cells))


def test_the_hud_shows_the_score_and_the_clock():
    assert len(set(hud.FONT.values())) == len(hud.FONT)
    assert {read(view) for view in Match(0).render()} == {"0 5:00 0"}
    assert read(scored(0).render()[0]) == "1 4:57 0"
    assert read(scored(1).render()[3]) == "0 4:57 1"


def test_each_gauge_shows_its_own_cars_boost():
    views, labels = np.zeros((4, *VIEW_SIZE, 3), np.uint8), np.zeros((4, *VIEW_SIZE), np.uint8)
    hud.draw(views, labels, [0, 12], 65, np.array([0, 0.5, 1, 1 / 3]), replay=False)
    assert (views == hud.GAUGE).all(-1).sum((1, 2)).tolist() == [0, 18, 36, 12]
    assert np.array_equal(labels == HUD_LABEL, views.any(-1))


def test_masks_lie_on_their_objects():
    match = played(Match(0), 40)
    views, labels = match.render_with_masks((128, 224))
    assert labels.dtype == np.uint8 and np.unique(labels).tolist() == list(range(HUD_LABEL + 1))
    assert np.array_equal(views, match.render((128, 224)))
    assert np.median(views[labels == BALL_LABEL], 0).min() > 170
    for car in range(4):
        own = labels[car] == FIRST_CAR_LABEL + car
        rows, columns = np.nonzero(own)
        assert rows.mean() > 64 and abs(columns.mean() - 112) < 16
        colour = views[car][own].mean(0)
        assert np.argmax(CAR_COLOURS @ colour / np.linalg.norm(CAR_COLOURS, axis=1)) == car


def shown(match, **state):
    """Views and labels of a match's present moment with some of its state replaced."""
    moment = scene.Scene(replace(match.state, **state), match._yaw, True, (), match.frame)
    return scene.draw(moment, match.arena, VIEW_SIZE, [0, 0], 0, False)


def test_what_lies_to_a_cars_right_is_on_the_right_of_its_view():
    match = Match(0)
    assert match._yaw[0] == pytest.approx(heading(match.state.axes[1]), abs=1e-5)
    for side in (-1, 1):
        position = match.state.position.copy()
        position[0] = position[1] + [900, side * 500, 240] @ match.state.axes[1]
        _, columns = np.nonzero(shown(match, position=position)[1][0] == BALL_LABEL)
        assert len(columns) and (side * (columns - VIEW_SIZE[1] / 2) > 0).all()


def test_a_wrecked_car_is_not_drawn_and_a_flame_is():
    match = Match(0)
    views, labels = shown(match)
    assert FIRST_CAR_LABEL in labels
    assert FIRST_CAR_LABEL not in shown(match, attacker=np.array([2, -1, -1, -1]))[1]
    lit, lit_labels = shown(match, boosting=np.ones(4, bool))
    assert (lit != views).any((1, 2, 3)).all() and np.array_equal(lit_labels, labels)


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (79, 105), (3, 4096), (np.int64(9), 16), [9, 16]])
def test_any_resolution_renders(size):
    views, labels = Match(0).render_with_masks(size)
    assert views.shape == (4, *size, 3) and labels.shape == (4, *size) and views.dtype == np.uint8
    assert views.any() and labels.max() <= HUD_LABEL


def test_a_larger_view_is_the_same_picture():
    match = played(Match(2), 50)
    large = match.render((192, 336)).reshape(4, 64, 3, 112, 3, 3).mean((2, 4))
    assert np.abs(large - match.render()).mean() < 2


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: Match(-1), "seed"),
        (lambda: Match(1.5), "seed"),
        (lambda: Match(0).step(np.zeros(9)), r"\[4, 9\], not \[9\]"),
        (lambda: Match(0).step([[0] * 9] * 3 + [[0]]), r"\[4, 9\]"),
        (lambda: Match(0).branch(1), "frame 1"),
        (lambda: Match(0).branch(-1), "frame -1"),
        (lambda: played(Match(0), 2).branch(0.5), "frame 0.5"),
        (lambda: Match(0).render((0, 10)), "size"),
        (lambda: Match(0).render((10, 4097)), "size"),
        (lambda: Match(0).render((10, 10, 3)), "size"),
        (lambda: Match(0).render((10.5, 10)), "size"),
        (lambda: Match(0).render(64), "size"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(MiraError, match=cause):
        call()
