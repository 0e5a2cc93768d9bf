"""Counterfactuals on the table: one player hits the puck with some keys, and misses with others."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from miralib.errors import MiraError
from miralib.table.finder import find_bodies
from miralib.table.instruments import PLACED, TOUCH, errors
from miralib.table.layout import DOWN, FPS, KEYS, LEFT, RIGHT, UP
from miralib.table.match import Match
from miralib.table.moments import Moment, Predictor, bot_keys, moment_at
from miralib.table.scores import videos

APART = 2 * PLACED  # the least pixels between the two pucks at the end
DIRECTIONS = [x + y for x, y in product([[], [LEFT], [RIGHT]], [[], [UP], [DOWN]]) if x + y]


class Fork(NamedTuple):
    """Two moments with one past. For a second, `player` holds other keys in each."""

    player: int
    hit: Moment
    miss: Moment


def find_fork(seed: int) -> Fork:
    """The match's first, from 2 s on. The other players press what their bots would have."""
    match = Match(seed)
    while match.frame < 120 * FPS:
        match.step()
        if match.frame > 2 * FPS and match.frame % (FPS // 2) == 1:
            if found := _branches(match):
                moment, (player, hit, miss) = moment_at(seed, match.frame, 0), found
                return Fork(player, moment.given(hit), moment.given(miss))
    raise MiraError(f"In two minutes of match {seed}, no player can both hit and miss the puck.")


def fork_trials(predict: Predictor, forks: Sequence[Fork]) -> np.ndarray:
    """Bool [forks, 2, views]: whether the puck ends where physics has it, on a hit and on a miss.

    It must be nearer than half the way between the two true ends, so no place is right for both.
    """
    branches = [moment for fork in forks for moment in (fork.hit, fork.miss)]
    shown = [find_bodies(video[:, 0])[:, 0] for video in videos(predict, branches, [FPS - 1])]
    true = np.reshape([moment.truth[-1, 0] for moment in branches], (len(forks), 2, 1, 2))
    off = errors(np.reshape(shown, (len(forks), 2, -1, 2)), true)
    return off < errors(true[:, :1], true[:, 1:]) / 2


def _branches(match: Match) -> tuple[int, np.ndarray, np.ndarray] | None:
    """The player who is nearest to the puck, and all four players' keys for a hit and a miss."""
    places = match.places()
    distances = errors(places[1:], places[0])
    player = int(distances.argmin())
    if match.phase != "play" or distances[player] < TOUCH + 2:
        return None
    others = bot_keys(match, FPS)
    ends: dict[bool, list[tuple[np.ndarray, np.ndarray]]] = {True: [], False: []}
    for direction in DIRECTIONS:
        keys, branch, touched = others.copy(), match.branch(), False
        keys[player] = np.isin(range(len(KEYS)), direction)
        for held in keys.swapaxes(0, 1):
            branch.step(held)
            places = branch.places()
            touched |= bool(errors(places[1 + player], places[0]) < TOUCH)
        if branch.phase == "play" and len(branch.events) == len(match.events):
            ends[touched].append((keys, places[0]))
    for (hit, struck), (miss, passed) in product(ends[True], ends[False]):
        if errors(struck, passed) >= APART:
            return player, hit, miss
    return None
