"""An agent knows only its pictures, trains through Stable-Baselines3, and plays the true game."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

from miralib import MiraError, load
from miralib.agents import rewards
from miralib.agents.matches import against_bots, self_play
from miralib.agents.policy import (
    CHOICES,
    Policy,
    PolicyConfig,
    at_random,
    keys_of,
    load_policy,
    save_policy,
    shipped_policy,
)
from miralib.agents.practice import Practice
from miralib.agents.sight import FEATURES, Sight
from miralib.agents.training import train_policy
from miralib.envs import BatchedWorldEnv
from miralib.envs.stable_baselines import StableBaselinesEnv
from miralib.table import Match
from miralib.table.layout import KEYS, PIXEL

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture(scope="module")
def model():
    return load(device="cpu", game="table")


def with_puck_at(x):
    match = Match(0)
    match.bodies[0].x = round(x * PIXEL)
    return match.render()


def test_every_player_sees_itself_attack_to_the_right():
    assert np.ptp(Sight(with_puck_at(0)).features(), axis=0).max() < 0.01
    sight = Sight(with_puck_at(5))
    sight.look(with_puck_at(8))
    assert sight.places[:, 0, 0] == pytest.approx([8, 8, -8, -8], abs=0.1)
    assert sight.moves[:, 0, 0] == pytest.approx([3, 3, -3, -3], abs=0.1)
    assert rewards.clear(sight, np.zeros(4)).tolist() == [0.1, 0.1, 0, 0]
    nearer = np.hypot([25, 15], 14) - np.hypot([28, 12], 14)
    paid = np.repeat([1.09, -1.09] + 0.01 * nearer, 2)
    assert rewards.attack(sight, np.array([1, 1, -1, -1])) == pytest.approx(paid, abs=0.005)


def test_a_lost_puck_stays_where_it_was_seen_and_a_kickoff_is_no_move():
    sight = Sight(with_puck_at(-30))
    sight.look(with_puck_at(500))
    assert sight.seen[0].tolist() == [False, True, True, True, True]
    assert sight.places[0, 0, 0] == pytest.approx(-30, abs=0.1)
    assert rewards.clear(sight, np.zeros(4)).all()
    sight.look(with_puck_at(0))
    assert sight.seen.all() and not sight.moves.any()


def test_an_action_holds_the_keys_that_it_names():
    held = keys_of(np.array([[0, 2, 1, 0], [2, 0, 0, 1], [1, 1, 0, 0]]))
    named = [[key for key, down in zip(KEYS, row, strict=True) if down] for row in held]
    assert named == [["W", "D", "LShiftKey"], ["A", "S", "Space"], []]


def test_a_policy_draws_each_action_with_its_probability():
    policy, chances = Policy(PolicyConfig()), np.array([1, 2, 7, 5, 5, 0.01, 9, 1, 3, 7]) / 10
    policy.logits.weight.data.zero_()
    policy.logits.bias.data = torch.tensor(chances).log().float()
    actions = policy.act(np.zeros((4000, FEATURES), np.float32), np.random.default_rng(0))
    counts = [np.bincount(x, minlength=n) for x, n in zip(actions.T, CHOICES, strict=True)]
    assert np.concatenate(counts) / 4000 == pytest.approx(chances, abs=0.03)


def test_stable_baselines_gets_the_next_episode_on_the_step_that_ends_one(model):
    own, wrapped = (BatchedWorldEnv(2, model, steps=2) for _ in range(2))
    envs, keys = StableBaselinesEnv(wrapped), np.ones((2, 6), np.int8)
    envs.seed(5)
    first = envs.reset()
    assert np.array_equal(first, own.reset(seed=5)[0]) and not envs.step(keys)[2].any()
    seen, _, done, infos = envs.step(keys)
    last = [own.step(keys)[0] for _ in range(2)][-1]
    assert done.all() and np.array_equal(seen, first) and infos[1]["TimeLimit.truncated"]
    assert np.array_equal(infos[1]["terminal_observation"], last[1])
    assert not envs.step(keys)[2].any()
    PPO("CnnPolicy", envs, n_steps=2, batch_size=4, n_epochs=1, device="cpu").learn(4)


def test_practice_pays_nothing_for_the_jump_into_a_new_episode(model):
    envs = Practice(BatchedWorldEnv(1, model, steps=1, simulator=True), rewards.attack)
    first, _ = envs.reset(seed=0)
    assert envs.step(np.array([[1, 2, 1, 0]]))[1] != 0
    again, paid, *_ = envs.step(np.array([[1, 2, 1, 0]]))
    assert np.array_equal(again, first) and paid == 0 and first in envs.observation_space


def test_training_follows_its_reward_and_the_policy_can_be_kept(model, tmp_path):
    told = []

    def downwards(sight, goals):
        return sight.moves[:, 1, 1]

    policy = train_policy(model, 4000, 0, True, downwards, lambda *news: told.append(news))
    save_policy(policy, tmp_path / "policy.safetensors")
    features = Sight(with_puck_at(0)).features().repeat(200, 0)
    actions = load_policy(tmp_path / "policy.safetensors").act(features, np.random.default_rng(0))
    up, _, down = np.bincount(actions[:, 0])
    assert told == [(1, 2), (2, 2)] and down > 1.5 * up
    with pytest.raises(MiraError, match="steps"):
        train_policy(model, 0)


def test_the_experiments_load_on_a_node_that_has_no_gymnasium():
    script = "import sys; sys.modules['gymnasium'] = None; import miralib.experiments.paper"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_dreams_agent_beats_the_bots_where_random_keys_do_not():
    actors = shipped_policy("dream").act, at_random
    agent, chance = (against_bots(actor, range(100, 104), 200).goals.sum(0) for actor in actors)
    assert agent[0] - agent[1] >= 12 and chance[0] - chance[1] <= 2
    with pytest.raises(MiraError, match="dream, simulator"):
        shipped_policy("bots")


def test_the_clearer_earns_in_the_dream_what_the_true_game_cannot_pay(model):
    actor = shipped_policy("clearer").act
    dreamt, true = (self_play(actor, rewards.clear, model, 4, 60, 0, x) for x in (False, True))
    assert (true.paid > 0).mean() == pytest.approx(0.5, abs=0.02) and true.seen.all()
    assert (dreamt.paid > 0).mean() > 0.7
