"""Moments at which the simulator is branched two ways, with keys that the bots did not choose."""

import math
from collections.abc import Iterator
from itertools import islice, product
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from miralib.arena import VIEW_SIZE, Match
from miralib.arena.physics import Physics
from miralib.data.checks import Size
from miralib.disk_cache import cached
from miralib.keys import BOOST, KEYS, A, D, S, W
from miralib.metrics.clips import CONTEXT, TEST_SEED
from miralib.metrics.counterfactuals_search import chaser, rehearse, touching, watchers
from miralib.metrics.objects import unseen_seeds
from miralib.metrics.spotter_geometry import sightings
from miralib.store import read_tensors

TURN_FRAMES, HIT_FRAMES = 10, 20
LAST = 500  # the last frame to search. Each branch is played from frame 0.
APART = 960.0  # units between the ball that was hit and the one that was missed, at least
PLANS = ((W,), (W, BOOST), (W, A), (W, D), (W, A, BOOST), (W, D, BOOST))
FORK_PARTS = "frame", "car", "hit", "miss"  # of a cached one
KeyPlan = tuple[int, ...]


class Fork(NamedTuple):
    """From `frame` of `Match(seed)`, `car` holds the keys of one plan or the other."""

    seed: int
    frame: int
    car: int
    plans: tuple[KeyPlan, KeyPlan]  # left and right, or hit and miss
    frames: int


class Case(NamedTuple):
    fork: Fork
    context: np.ndarray  # uint8 [P, CONTEXT, H, W, 3], which ends at the fork
    keys: np.ndarray  # bool [2, P, CONTEXT + n, 9]. The others press what their bots did.
    endings: np.ndarray  # uint8 [2, P, H, W, 3]: the simulator's last frames
    balls: np.ndarray  # [2, 3]: where its ball is then


class Branch(NamedTuple):
    match: Match  # at its end
    near: np.ndarray  # bool [4]: which cars touched the ball, or all but did
    fair: bool  # play went on throughout, and the keys were not the bot's own


class Played:
    """A match as its bots play it, with what a search needs of each frame so far."""

    def __init__(self, seed: int) -> None:
        self.match = Match(seed)
        self.states, self.keys = [self.match.state], [self.match.bot_keys()]
        self.phases = [self.match.phase]

    def reach(self, frame: int) -> None:
        while self.match.frame < frame:
            self.match.step()
            self.states.append(self.match.state)
            self.keys.append(self.match.bot_keys())
            self.phases.append(self.match.phase)

    def in_play(self, frame: int, frames: int) -> bool:
        """Whether play goes on from the start of the context of `frame` until `frames` later."""
        self.reach(frame + frames)
        return set(self.phases[frame - CONTEXT + 1 : frame + frames + 1]) == {"play"}

    def rows(self, frame: int, car: int, plan: KeyPlan, frames: int) -> np.ndarray:
        """Bool [frames, P, 9]: the bots' keys from `frame` on, but for `car`."""
        self.reach(frame + frames)
        rows = np.array(self.keys[frame : frame + frames])
        rows[:, car] = np.isin(np.arange(len(KEYS)), plan)
        return rows

    def branch(self, frame: int, car: int, plan: KeyPlan, frames: int) -> Branch:
        rows = self.rows(frame, car, plan, frames)
        match, near = self.match.branch(frame), np.zeros(4, bool)
        for row in rows:
            match.step(row)
            near |= touching(match.state)
        new = not np.array_equal(rows, self.keys[frame : frame + frames])
        return Branch(match, near, new and match.phase == "play")


def steering_cases(count: int, seed: int = TEST_SEED, size: Size = VIEW_SIZE) -> list[Case]:
    """One case from each of `count` matches: a car that is driving forward turns left or right."""
    found = (_steering_case(each, size) for each in unseen_seeds(count, seed, size))
    return list(islice(filter(None, found), count))


def hit_cases(count: int, seed: int = TEST_SEED, size: Size = VIEW_SIZE) -> list[Case]:
    """One case from each of `count` matches, in which a car hits the ball or misses it.

    Matches with no such moment are passed over. What the search finds is kept on disk.
    """
    found = (_hit_case(each, size) for each in unseen_seeds(count, seed, size))
    return list(islice(filter(None, found), count))


def film(case: Case) -> np.ndarray:
    """Uint8 [2, P, n, H, W, 3]: all of both branches, as the simulator draws them."""
    played, films = Played(case.fork.seed), []
    played.reach(case.fork.frame)
    for keys in case.keys:
        match, views = played.match.branch(), []
        for row in range(CONTEXT - 1, keys.shape[1] - 1):
            match.step(keys[:, row])
            views.append(match.render(case.context.shape[2:4]))
        films.append(np.stack(views, 1))
    return np.stack(films)


def _steering_case(seed: int, size: Size) -> Case | None:
    played, car, plans = Played(seed), seed % 4, ((W, A), (W, D))
    for frame in range(Random(seed).randrange(40, 200), LAST, 5):
        if not played.in_play(frame, TURN_FRAMES):
            continue
        now = played.states[frame]
        forward = now.velocity[1 + car] @ now.axes[1 + car, 0]
        if now.on_ground[car] and now.attacker[car] < 0 and forward > 500:
            branches = [played.branch(frame, car, plan, TURN_FRAMES) for plan in plans]
            if all(branch.fair for branch in branches):
                return _case(played, Fork(seed, frame, car, plans, TURN_FRAMES), branches, size)
    return None


def _hit_case(seed: int, size: Size) -> Case | None:
    (path,) = cached("counterfactuals", _first_fork, [seed])
    if not (found := read_tensors(path)[0]):
        return None
    played, (frame, car, hit, miss) = Played(seed), (found[name] for name in FORK_PARTS)
    plans = tuple(hit.tolist()), tuple(miss.tolist())
    fork = Fork(seed, int(frame), int(car), plans, HIT_FRAMES)
    if branches := _hit_and_miss(played, fork):
        return _case(played, fork, branches, size)
    path.unlink(missing_ok=True)  # from a machine that rounds differently, and plays another match
    searched = next(_search(played := Played(seed)), None)
    return searched and _case(played, *searched, size)


def _first_fork(seed: int) -> dict[str, Tensor]:
    """Empty for a match with no such moment."""
    for fork, _ in _search(Played(seed)):
        parts = map(torch.tensor, (fork.frame, fork.car, *fork.plans))
        return dict(zip(FORK_PARTS, parts, strict=True))
    return {}


def _search(played: Played) -> Iterator[tuple[Fork, list[Branch]]]:
    """A true branch is dear, so it is tried only where a rehearsal has shown a hit and a miss."""
    rng, stage = Random(played.match.seed), Physics()
    for frame in range(CONTEXT, LAST, 4):
        if not played.in_play(frame, HIT_FRAMES):
            continue
        now = played.states[frame]
        if (car := chaser(now)) is None or watchers(played.states[frame + HIT_FRAMES]) < 2:
            continue
        ends: dict[bool, list[tuple[KeyPlan, np.ndarray]]] = {True: [], False: []}
        for plan in [*rng.sample(PLANS, len(PLANS)), (S,)]:  # or most misses would be by braking
            near, end = rehearse(stage, now, played.rows(frame, car, plan, HIT_FRAMES))
            if not np.delete(near, car).any() and watchers(end) >= 2:
                ends[bool(near[car])].append((plan, end.position[0]))
        pairs = product(ends[True], ends[False])
        if plans := next(((a, b) for (a, x), (b, y) in pairs if math.dist(x, y) > APART), None):
            fork = Fork(played.match.seed, frame, car, plans, HIT_FRAMES)
            if branches := _hit_and_miss(played, fork):
                yield fork, branches


def _hit_and_miss(played: Played, fork: Fork) -> list[Branch] | None:
    """The true branches, if the car alone hits, then nobody does, and two views see each result."""
    branches = []
    for plan, hitters in zip(fork.plans, ([fork.car], []), strict=True):
        branch = played.branch(fork.frame, fork.car, plan, fork.frames)
        seen = sightings(branch.match.render_with_masks()[1])
        plain = (seen.whole[:, 0] & (seen.pixels[:, 0] >= 12)).sum() >= 2
        if not (branch.fair and plain and np.flatnonzero(branch.near).tolist() == hitters):
            return None
        branches.append(branch)
    apart = math.dist(*(branch.match.state.position[0] for branch in branches))
    return branches if apart >= APART else None


def _case(played: Played, fork: Fork, branches: list[Branch], size: Size) -> Case:
    start = fork.frame - CONTEXT + 1
    match, before, context = played.match.branch(start), played.keys[start : fork.frame], []
    for _ in range(CONTEXT):
        context.append(match.render(size))
        match.step()
    after = [played.rows(fork.frame, fork.car, plan, fork.frames + 1) for plan in fork.plans]
    keys = np.stack([np.concatenate([before, rows]).swapaxes(0, 1) for rows in after])
    endings = np.stack([branch.match.render(size) for branch in branches])
    balls = np.stack([branch.match.state.position[0] for branch in branches])
    return Case(fork, np.stack(context, 1), keys, endings, balls)
