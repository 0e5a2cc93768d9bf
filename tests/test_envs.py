"""The environments pass their libraries' own checks, and give the stream what they are given."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import tiny
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

from miralib import MiraError, load
from miralib.envs import BatchedWorldEnv, ParallelWorldEnv, WorldEnv
from miralib.table import find_bodies

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.filterwarnings("error::UserWarning")
def test_gymnasium_accepts_it():
    check_env(gymnasium.make("MIRA-v0", model=tiny.model(), player=2, steps=5).unwrapped)


@pytest.mark.filterwarnings("error::UserWarning")
def test_pettingzoo_accepts_it():
    model = tiny.model()
    parallel_api_test(ParallelWorldEnv(model, steps=5), 8)
    parallel_seed_test(lambda: ParallelWorldEnv(model, steps=5), 8)


def test_a_step_is_the_streams_and_an_agent_with_no_action_is_absent():
    model, keys = tiny.model(), tiny.keys(4).numpy()
    env = ParallelWorldEnv(model, 1, lambda stream, player: stream.frames[player].mean())
    env.reset(seed=3)
    with pytest.raises(MiraError, match="no agent 'player_4'"):
        env.step({"player_4": keys[0]})
    seen, rewards, _, truncated, _ = env.step({"player_1": keys[1]})
    frames = model.start(int(np.random.default_rng(3).integers(2**63))).step(keys, (0, 2, 3))
    assert np.array_equal(seen["player_1"], frames[1, 1]) and all(truncated.values())
    assert rewards["player_3"] == frames[3].mean()
    with pytest.raises(MiraError, match="reset"):
        env.step({})


def test_a_game_chooses_the_shipped_model_and_must_be_that_of_a_given_one():
    env = gymnasium.make("MIRA-v0", game="table")
    assert env.action_space.n == 6 and env.reset(seed=0)[0].shape == (48, 80, 3)
    assert env.step(env.action_space.sample())[0] in env.observation_space
    with pytest.raises(MiraError, match="on the arena, and not on the table"):
        ParallelWorldEnv(tiny.model(), game="table")


@pytest.fixture(scope="module")
def table():
    return load(device="cpu", game="table")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("game", ["arena", "table"])
def test_the_simulator_has_the_models_spaces_and_gymnasium_accepts_it(game):
    dream = gymnasium.make("MIRA-v0", game=game)
    real = gymnasium.make("MIRA-v0", game=game, steps=5, starts="varied", simulator=True)
    assert (real.observation_space, real.action_space) == (
        dream.observation_space,
        dream.action_space,
    )
    check_env(real.unwrapped)


@pytest.mark.parametrize("starts", ["opening", "varied"])
def test_one_seed_starts_the_model_and_the_simulator_at_one_moment(table, starts):
    dream, real = (ParallelWorldEnv(table, starts=starts, simulator=x) for x in (False, True))
    firsts = []
    for seed in (0, 1):
        places = []
        for env in (dream, real):
            first, _ = env.reset(seed)
            for _ in range(3):  # all go down
                last, *_ = env.step(dict.fromkeys(env.agents, [0, 0, 1, 0, 0, 0]))
            places.append(find_bodies(np.stack([first["player_0"], last["player_0"]])[None])[0])
        apart = np.linalg.norm(places[0] - places[1], axis=-1)
        assert apart[0].max() < 0.7 and np.median(apart[1]) < 1.5
        firsts.append(places[1][0])
    assert np.array_equal(*firsts) == (starts == "opening")


def test_the_reward_for_goals_follows_the_simulators_score(table):
    env = ParallelWorldEnv(table, 900, "goals", starts="varied", simulator=True)
    env.reset(seed=2)
    match, rng, paid = env.stream.match, np.random.default_rng(0), []
    scores = [np.array(match.score)]
    while env.agents:  # with many halos, which have a goal's colour
        paid.append([*env.step({f"player_{n}": rng.random(6) < 0.4 for n in (0, 3)})[1].values()])
        scores.append(np.array(match.score))
    goals, paid = np.diff(scores, axis=0) @ [1, -1], np.array(paid)
    scored, rewarded = np.flatnonzero(goals[:-8]), np.flatnonzero(paid.any(1))
    assert {*goals[scored]} == {1, -1}
    assert np.array_equal(paid[rewarded], goals[scored, None] * [1, 1, -1, -1])
    assert {*(rewarded - scored)} <= {3, 4, 5, 6}


@pytest.mark.parametrize("simulator", [False, True])
def test_a_batch_is_its_matches_side_by_side_and_then_starts_again(table, simulator):
    options = {"steps": 2, "reward": "goals", "starts": "varied", "simulator": simulator}
    envs, one = BatchedWorldEnv(2, table, (2, 1), **options), ParallelWorldEnv(table, **options)
    actions = np.random.default_rng(0).random((4, 6)) < 0.5
    with pytest.raises(MiraError, match="reset"):
        envs.step(actions)
    first, _ = envs.reset(seed=5)
    steps = [envs.step(actions) for _ in range(3)]
    assert [truncated.all() for *_, truncated, _ in steps] == [False, True, False]
    assert first in envs.observation_space and not np.array_equal(first, steps[2][0])
    for match in range(2):
        one.reset(None if match else 5)
        for _ in range(2):
            seen, *_ = one.step(
                {"player_2": actions[2 * match], "player_1": actions[2 * match + 1]}
            )
        alone = np.stack([seen["player_2"], seen["player_1"]]).astype(int)
        assert abs(steps[1][0][2 * match :][:2] - alone).mean() < 0.1


def test_a_model_of_one_view_that_reads_all_keys_plays_the_others(table, dino):
    one = tiny.table_model(dino, players=1, key_order=table.world.cfg.key_order)
    for simulator in (False, True):
        env = WorldEnv(one, simulator=simulator)
        env.reset(seed=0)
        assert env.step(env.action_space.sample())[0] in env.observation_space


def test_bad_options_are_refused_at_once(table):
    unknown = replace(table, game=None)
    for refused, words in [
        (lambda: WorldEnv(tiny.model(), reward="goals"), "table's pictures"),
        (lambda: WorldEnv(table, reward="goal"), "'goals', a function or None"),
        (lambda: WorldEnv(table, starts="random"), "'opening' or 'varied'"),
        (lambda: WorldEnv(table, simulator="False"), "True or False"),
        (lambda: WorldEnv(unknown, simulator=True), "another game"),
        (lambda: WorldEnv(unknown, starts="varied"), "another game"),
        (lambda: BatchedWorldEnv(2, table, reward=print), "'goals' or None"),
        (lambda: BatchedWorldEnv(2, table, players=(1, 1)), "each once"),
        (lambda: BatchedWorldEnv(2, table, players=(4,)), "3 at most"),
        (lambda: BatchedWorldEnv(10**6, table), "4,096 at most"),
    ]:
        with pytest.raises(MiraError, match=words):
            refused()


def test_async_workers_step_after_the_parent_has_started_its_threads():
    code = """
import gymnasium, numpy, tiny, torch, miralib.envs
torch.set_num_threads(2)
model, reward = tiny.model(), lambda *_: torch.ones(2**20).sum()  # enough work for both threads
seen = []
for mode in ("sync", "async"):
    envs = gymnasium.make_vec("MIRA-v0", 2, vectorization_mode=mode, model=model, reward=reward)
    envs.reset(seed=0)
    seen.append(envs.step(numpy.ones((2, 9), "int8"))[0].astype(int))
    envs.close()
assert abs(seen[0] - seen[1]).mean() < 0.1 and torch.get_num_threads() == 2
"""
    env = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=env, cwd=Path(__file__).parent
    ) as process:
        try:
            assert process.wait(300) == 0
        except subprocess.TimeoutExpired:
            for hung in psutil.Process(process.pid).children(recursive=True) + [process]:
                hung.kill()
            raise
