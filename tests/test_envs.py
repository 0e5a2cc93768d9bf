"""The environments pass their libraries' own checks, and give the stream what they are given."""

import gymnasium
import numpy as np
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
