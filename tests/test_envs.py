"""The environments pass their libraries' own checks, and give the stream what they are given."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import tiny
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

from miralib import MiraError
from miralib.envs import ParallelWorldEnv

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
