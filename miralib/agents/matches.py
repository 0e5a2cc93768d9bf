"""Play a policy on the table: for one team against the game's bots, or for all four players."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from miralib.agents.policy import Actor, keys_of
from miralib.agents.rewards import Reward
from miralib.agents.sight import Sight
from miralib.data.checks import whole
from miralib.envs import BatchedWorldEnv
from miralib.model import Model
from miralib.table import Match
from miralib.table.moments import moment_of

TEAM, STRIDE = slice(0, 2), 2  # the agent's players, and the frames for which it holds its keys


class Played(NamedTuple):
    """M matches against the bots."""

    goals: np.ndarray  # [M, 2]: for the agent's team and against it, by the simulator's count
    first: np.ndarray  # [M]: the round that was under way, as 1 for won, -1 for lost, or 0
    video: np.ndarray  # uint8 [steps, 48, 80, 3]: player 0's view of the first match


def against_bots(actor: Actor | None, seeds: Sequence[int], steps: int, seed: int = 0) -> Played:
    """In the simulator, `actor` takes over one team from the bots, in the middle of each match.

    With None the bots keep it. They play without the action noise that their datasets have.
    """
    matches, rng = [_under_way(each) for each in seeds], np.random.default_rng(seed)
    before, events = np.array([x.score for x in matches]), [len(x.events) for x in matches]
    sight, video = Sight(_views(matches)), []
    first = np.full(len(matches), np.nan)
    for _ in range(whole("steps", steps, 1)):
        held = keys_of(actor(sight.features(), rng)).reshape(len(matches), 2, -1) if actor else None
        for n, match in enumerate(matches):
            for _ in range(STRIDE):
                keys = match.bot_keys()
                if held is not None:
                    keys[TEAM] = held[n]
                match.step(keys)
            if np.isnan(first[n]) and len(match.events) > events[n]:  # a goal, or a kickoff
                first[n] = np.subtract(*(match.score - before[n]))
        sight.look(views := _views(matches))
        video.append(views[0].copy())
    return Played(np.array([x.score for x in matches]) - before, first, np.stack(video))


def _under_way(seed: int) -> Match:
    match = moment_of(seed, 1, partial(Match, noise=False)).match  # type: ignore[arg-type]
    while match.phase != "play" or match.frame % STRIDE == 0:
        match.step()
    return match


def _views(matches: Sequence[Match]) -> np.ndarray:
    return np.concatenate([match.render()[TEAM] for match in matches])


class SelfPlay(NamedTuple):
    """M matches of T steps, in which one policy has all four players."""

    paid: np.ndarray  # [M, 4, T]
    seen: np.ndarray  # bool [M, 4, T, 5]: whether each body is in each view
    video: np.ndarray  # uint8 [T, 48, 80, 3]: player 0's view of the first match


def self_play(
    actor: Actor,
    reward: Reward,
    model: Model,
    matches: int,
    steps: int,
    seed: int = 0,
    simulator: bool = False,
) -> SelfPlay:
    """From the model's opening, in the model or with `simulator` in the true game."""
    envs = BatchedWorldEnv(matches, model, range(4), steps, "goals", simulator=simulator)
    sight, rng = Sight(envs.reset(seed=seed)[0]), np.random.default_rng(seed)
    paid, seen, video = [], [], []
    for _ in range(steps):
        views, goals, *_ = envs.step(keys_of(actor(sight.features(), rng)))
        sight.look(views)
        paid.append(reward(sight, goals).reshape(matches, 4))
        seen.append(sight.seen.reshape(matches, 4, -1))
        video.append(views[0].copy())
    return SelfPlay(np.stack(paid, 2), np.stack(seen, 2), np.stack(video))
