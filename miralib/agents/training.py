"""Train one policy for all four players with PPO, in a model of the table or in its simulator."""

import math
from collections.abc import Callable

from miralib.agents.policy import Policy, PolicyConfig
from miralib.agents.practice import Practice
from miralib.agents.rewards import Reward, attack
from miralib.data.checks import whole
from miralib.envs import BatchedWorldEnv
from miralib.errors import needs
from miralib.model import Model

MATCHES, PLAYERS = 16, (0, 1, 2, 3)
ROUND = 32  # steps that each player plays between two rounds of learning
STEPS_A_ROUND = MATCHES * len(PLAYERS) * ROUND


def train_policy(
    model: Model,
    steps: int,
    seed: int = 0,
    simulator: bool = False,
    reward: Reward = attack,
    watch: Callable[[int, int], None] | None = None,
) -> Policy:
    """`steps` counts every player's, and is rounded up to a multiple of 2,048.

    With `simulator` the true game takes the model's place. After each round of play, `watch`
    is told how many rounds are done, and how many there will be.
    """
    with needs("stable_baselines3"):
        from stable_baselines3 import PPO

        from miralib.envs.stable_baselines import StableBaselinesEnv

    rounds = math.ceil(whole("steps", steps, 1) / STEPS_A_ROUND)
    envs = BatchedWorldEnv(MATCHES, model, PLAYERS, reward="goals", simulator=simulator)
    policy = Policy(PolicyConfig())
    ppo = PPO(
        "MlpPolicy",
        StableBaselinesEnv(Practice(envs, reward)),
        learning_rate=lambda left: 0.002 * min(1, 2 * left + 0.05),
        n_steps=ROUND,
        batch_size=256,
        n_epochs=5,
        gamma=0.9,
        gae_lambda=0.7,
        ent_coef=0.005,
        policy_kwargs={"net_arch": [policy.cfg.width] * 2},
        seed=seed,
        device="cpu",  # so small a network is slower on a GPU
    )

    def after_step(*_: object) -> bool:
        done, rest = divmod(ppo.num_timesteps, STEPS_A_ROUND)
        if watch and not rest:
            watch(done, rounds)
        return True

    ppo.learn(rounds * STEPS_A_ROUND, after_step)
    policy.hidden.load_state_dict(ppo.policy.mlp_extractor.policy_net.state_dict())
    policy.logits.load_state_dict(ppo.policy.action_net.state_dict())
    return policy
