"""`agent`: does a policy that has only ever played in the model win in the true game?

What needs Gymnasium is imported late, since an offline node runs the other experiments without it.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from miralib.agents import rewards
from miralib.agents.policy import Actor, Policy, at_random, load_policy, save_policy
from miralib.agents.sight import PUCK
from miralib.config import Count, Whole, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.scores import Control, Score, higher, lower
from miralib.model import Model
from miralib.table import FPS
from miralib.training.loop import UNWATCHED, History, Monitor

TARGET = 0.7  # the share of the simulator's agent's gain over random keys that the dream's must get
STEPS = 131_072
CLIPS = 24


class Agent(NamedTuple):
    model: Model
    policy: Policy


@config
class PolicyFit:
    steps: Count  # of all the players together
    seed: Whole = 0  # of the policy's first weights, its actions and the model's noise


@config
class LearnPolicy:
    """PPO plays against itself. The model stays as it is, and a stopped run begins again."""

    fit: PolicyFit  # its length and seed
    simulator: bool = False  # the true game takes the model's place
    reward: Literal["attack", "clear"] = "attack"  # a function of `miralib.agents.rewards`

    @property
    def steps(self) -> int:
        return self.fit.steps

    def identity(self) -> Any:
        return 1

    def __call__(self, before: Model, out: Path, monitor: Monitor = UNWATCHED) -> Agent:
        from miralib.agents.training import train_policy

        path, times = out / "policy.safetensors", [time.monotonic()]
        history: History = []

        def tell(done: int, steps: int) -> None:
            times.append(time.monotonic())
            history.append({"step": done, "seconds": times[-1] - times[-2]})
            if monitor.watch:
                monitor.watch("policy", history, steps)

        if not path.exists():
            reward = {"attack": rewards.attack, "clear": rewards.clear}[self.reward]
            policy = train_policy(before, self.steps, self.fit.seed, self.simulator, reward, tell)
            save_policy(policy, path)
        return Agent(before, load_policy(path))


@config
class Play:
    """One team against the bots in the simulator, and all four players against themselves."""

    untrained: Literal["random", "bots"] = "random"  # who plays in an arm that has no policy
    seconds: Count = 60  # of a match against the bots
    self_play_seconds: Count = 12  # which is the length of a round

    scores: ClassVar[Mapping[str, Score]] = {
        "lead": higher("Lead over the bots", "goals a minute"),
        "goals_for": higher("Goals scored against the bots", "a minute"),
        "goals_against": lower("Goals conceded to the bots", "a minute"),
        "first_round": higher("Result of the round that was under way", "1 won, −1 lost"),
        "clear_in_model": Score("No puck in its own half, in the model", "share"),
        "clear_in_simulator": Score("No puck in its own half, in the simulator", "share"),
        "puck_lost": lower("The model's pictures that have no puck", "share"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(
        self, subject: Agent | Model | Control, clips: range, seed: int
    ) -> dict[str, np.ndarray]:
        from miralib.agents.matches import STRIDE, against_bots, self_play

        if isinstance(subject, str):  # a video does not play
            return {}
        actor: Actor | None = at_random if self.untrained == "random" else None
        if isinstance(subject, Agent):
            actor, subject = subject.policy.act, subject.model
        played = against_bots(actor, clips, self.seconds * FPS // STRIDE, seed)
        scored, conceded = played.goals.T * 60 / self.seconds
        found = {"lead": scored - conceded, "goals_for": scored, "goals_against": conceded}
        found["first_round"] = played.first
        if actor is None:
            return found
        steps = self.self_play_seconds * FPS // STRIDE
        dreamt, true = (
            self_play(actor, rewards.clear, subject, len(clips), steps, clips.start + seed, twin)
            for twin in (False, True)
        )
        return found | {
            "clear_in_model": (dreamt.paid > 0).mean((1, 2)),
            "clear_in_simulator": (true.paid > 0).mean((1, 2)),
            "puck_lost": 1 - dreamt.seen[..., PUCK].mean((1, 2)),
        }


def agent(scale: str) -> Experiment:
    smoke = scale == "smoke"

    def learns(steps: int, **options: Any) -> Arm:
        fit = PolicyFit(steps=1 if smoke else steps)
        return Arm(further=(LearnPolicy(fit=fit, **options),))

    arms = {
        "dream": learns(STEPS),
        "simulator": learns(STEPS, simulator=True),
        "random": Arm(),
        "bots": Arm(prompt={"untrained": "bots"}),
        "clearer": learns(STEPS // 2, reward="clear"),
    }
    gain = {("dream", "lead"): 1, ("simulator", "lead"): -TARGET, ("random", "lead"): -0.3}
    claims = (
        Claim(
            f"The dream gives {TARGET:.0%} of the gain over random keys that the simulator gives.",
            gain,
            budget="varied",  # random keys have no budget. The two agents' steps are equal.
        ),
        Claim(
            "The two agents are within two goals a minute of each other.",
            {("dream", "lead"): 1, ("simulator", "lead"): -1},
            above=-2,
            below=2,
            aside=True,
        ),
        Claim(
            "An agent can earn more in the dream than it does in the true game.",
            {("clearer", "clear_in_model"): 1, ("clearer", "clear_in_simulator"): -1},
            above=table.MARGIN,
            aside=True,
        ),
    )
    note = (
        "Each policy learns by playing against itself, from features and rewards that are read "
        "from its pictures. None has met the bots. `clearer` has half the steps, and is paid only "
        "for seeing no puck in its own half. All seeds share the given world model."
    )
    measure = Play(seconds=1, self_play_seconds=1) if smoke else Play()
    whole = table.experiment("agent", "", scale, table.recipe(scale), arms, measure, claims, note)
    return replace(whole, clips=min(whole.clips, CLIPS))
