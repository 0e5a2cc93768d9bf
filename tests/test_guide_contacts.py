"""The gaps that the dynamics are told, and the mirrored match, against the simulator."""

import numpy as np
import pytest
import tiny
import torch
from test_guide import CPU, exact_reading, stage

from miralib import bodies as B
from miralib.arena import field
from miralib.arena.physics import Physics
from miralib.arena.rows import body_rows
from miralib.guide.axes import frame
from miralib.guide.contacts import Contacts, ContactsConfig
from miralib.guide.mirror import mirrored, mirrored_keys, mirrored_reading
from miralib.guide.played import Played, play
from miralib.guide.reader import Reading
from miralib.guide.training.motion import BUMPING, Moves
from miralib.keys import BOOST, JUMP, A, Q, W

CONTACTS = Contacts(ContactsConfig(), 0.1)


@pytest.fixture(scope="module")
def game():
    return Played(*(torch.from_numpy(part)[None] for part in play(700, 3)))


def standing(*places):
    """[1, 5, FIELDS]: the ball and cars that face along x, at rest. The others are far apart."""
    state = torch.zeros(1, 5, B.FIELDS)
    places = [*places, *[(-2.0, y, 0.0) for y in (-2, -1, 1, 2)]][:5]
    state[0, :, B.POSITION] = torch.tensor(places)
    state[0, 1:, B.FORWARD.start] = state[0, 1:, B.UP.stop - 1] = 1
    return state


def test_the_default_shapes_are_the_arenas():
    cfg = ContactsConfig()
    ours = [*cfg.field, cfg.corner, *cfg.goal, cfg.radius, *cfg.centre, *(2 * x for x in cfg.box)]
    theirs = [field.HALF_WIDTH, field.HALF_LENGTH, field.CEILING, field.CORNER]
    theirs += [field.GOAL_HALF_WIDTH, field.GOAL_HEIGHT, field.BALL_RADIUS]
    assert B.UNIT * np.array(ours) == pytest.approx([*theirs, *field.CAR_CENTRE, *field.CAR_SIZE])


@pytest.mark.parametrize("gap, touch", [(-0.1, 1), (0, 0.5), (0.1, 0)])
def test_a_touch_is_half_on_where_the_shapes_meet(gap, touch):
    def first(feature, state, bodies=slice(None)):
        return feature(state[:, bodies], frame(state[:, 1:]))[0, 0]

    ball = standing((0.155 + 0.24 + gap, 0, 0.05), (0, 0, 0))
    cars = standing((2, 2, 1), (0, 0, 0), (0, 0.2 + gap, 0))
    wall = standing((0, 0, 1), (2.9 - 0.155 - gap, 0, 0))
    found = [
        first(CONTACTS._ball, ball)[0],
        first(CONTACTS._car, cars, slice(1, None))[0],
        first(CONTACTS._walls, wall, slice(1, None))[6],
        CONTACTS.of_ball(torch.tensor([[2.9 - 0.24 - gap, 0, 1]]), torch.zeros(1, 3))[0, 0],
    ]
    assert torch.stack(found).tolist() == pytest.approx([touch] * 4, abs=0.03)


def test_a_body_that_is_away_touches_nothing():
    state, far = standing((0.3, 0, 0.05), (0, 0, 0), (0, 0.1, 0)), standing((2, 2, 1), (0, 0, 0))
    state[0, [0, 2], B.AWAY] = 0.1
    found, alone = (CONTACTS.of_cars(x, frame(x[:, 1:]))[0, 0] for x in (state, far))
    assert torch.allclose(found, alone, atol=1e-5)


def test_clips_can_be_drawn_around_cars_that_touch(game):
    def bumping(share):
        place = Moves(game, 2, stage(latents=2, near_car=share), CPU)()[0][:, 1, 1:, B.POSITION]
        return ((torch.cdist(place, place) + torch.eye(4)).amin((1, 2)) < BUMPING + 0.15).sum()

    torch.manual_seed(0)
    assert bumping(1.0) == 32 and bumping(0.0) < 16
    with pytest.raises(ValueError, match="add up to more than 1"):
        stage(near_ball=0.6, near_car=0.6)


def test_the_simulator_plays_a_mirrored_match_in_the_mirror():
    def played(side, keys):
        physics = Physics()
        physics.place_ball(side * 700, 900)
        for car in range(4):
            yaw = np.pi / 2 - side * 0.3 * (car + 1)
            physics.place_car(car, side * (900.0 * car - 1400), -1500, yaw)
        for rows in keys.numpy():
            physics.step(rows)
        now = physics.snapshot()
        ends = body_rows(now, np.arctan2(now.axes[1:, 0, 1], now.axes[1:, 0, 0]), now.spin[1:, 2])
        return torch.from_numpy(ends)

    keys = torch.zeros(10, 4, 9, dtype=torch.bool)
    keys[..., W] = keys[:, :2, A] = keys[:, 3, BOOST] = keys[4:8, 1:3, JUMP] = keys[:, 2, Q] = True
    plain = played(1, keys)
    assert plain[1:, B.SPIN].abs().amax(0).min() > 0.3
    assert torch.allclose(played(-1, mirrored_keys(keys)), mirrored(plain), atol=0.03)


def test_a_mirrored_reading_is_the_reading_of_the_mirrored_match(game):
    state = game.state[0, 100:400:30].float()
    ours, exact = mirrored_reading(exact_reading(state)), exact_reading(mirrored(state))
    assert all(map(tiny.close, ours, exact))


def test_a_guide_with_a_mirror_favours_neither_side(game):
    state, keys = game.state[0, 100:116:2].float(), game.keys[0, 98:114].view(8, 2, 4, 9)
    state[..., B.POSITION] += 0.001  # off the lines between the quarters
    keys, nobody = keys.transpose(1, 2), torch.zeros(1, 8, 4, dtype=torch.bool)
    reading = Reading(*(part[None] for part in exact_reading(state)))

    def lopsided(mirror):
        guide = tiny.guide(contacts={}, mirror=mirror)
        guide.dynamics.low.fill_(-9), guide.dynamics.high.fill_(9)
        ends = []
        for read, rows in ((reading, keys), (mirrored_reading(reading), mirrored_keys(keys))):
            belief = guide._follow(
                Reading(*(x[:, :1] for x in read)), rows[None, :1], nobody[:, :1]
            )[1]
            belief = belief._replace(state=belief.state.index_fill(-1, torch.arange(18, 22), 0))
            ends.append(guide.step(belief, rows[1:2], nobody[:, 0], torch.zeros(1, 4, 1)).state)
        return (mirrored(ends[0]) - ends[1])[..., : B.TANK.start].abs().max()

    assert lopsided(True) < 1e-3 < 0.01 < lopsided(False)
