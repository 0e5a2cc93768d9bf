"""`cross-view-attention`: does a token on an object attend to that object in the other views?"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from miralib.config import Share, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.scores import Score, Subject
from miralib.metrics.attention import cross_view
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.training import load_recipe

TIMES = "times an even spread"


@config
class CrossView:
    tau: Share = 0.5  # the flow time of the latent whose attention is read

    scores: ClassVar[Mapping[str, Score]] = {
        "ball": Score("attention from the ball to the ball in other views", TIMES),
        "ball_control": Score("the same tokens' attention in another match", TIMES),
        "cars": Score("attention from a car to that car in other views", TIMES),
        "cars_control": Score("the same tokens' attention in another match", TIMES),
        "elsewhere": Score("attention that leaves its own view", "of all attention"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> Mapping[str, np.ndarray]:
        if isinstance(subject, str):  # a video has no attention
            return {}
        played = [unseen_clip(each, CONTEXT, subject.size, subject.players) for each in clips]
        found = cross_view(subject, played, self.tau)
        return {name: found[name] for name in self.scores}


def cross_view_attention(scale: str) -> Experiment:
    return Experiment(
        name="cross-view-attention",
        paper="Figure 17",
        scale=scale,
        baseline=load_recipe(scale),
        arms={"plain": Arm()},
        measure=CrossView(),
        clips={"smoke": 2, "cpu": 128, "gpu": 512}[scale],
        claims=(
            Claim("The ball draws more attention than chance.", {("plain", "ball"): 1}, above=1),
            Claim(
                "It is the ball that draws it, and not its usual place.",
                {("plain", "ball"): 1, ("plain", "ball_control"): -1},
            ),
            Claim(
                "A car is picked out in the other views that see it.",
                {("plain", "cars"): 1, ("plain", "cars_control"): -1},
            ),
        ),
        notes=(
            "There is no guided arm: attention is read from the transformer alone.",
            "Attention is the mean of all layers and heads, on real clips. The paper reads four "
            "layers, on a rollout. Its third query, the clock, never moves and so has no control.",
        ),
    )
