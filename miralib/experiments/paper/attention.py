"""`cross-view-attention`: does a token on an object attend to that object in the other views?"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from miralib.config import Share, config
from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.paper import table
from miralib.experiments.scores import Score, Subject
from miralib.game import ARENA, TABLE, game_of
from miralib.metrics.attention import cross_view
from miralib.metrics.clips import CONTEXT, unseen_clip
from miralib.training import load_recipe

TIMES = "times an even spread"
MARGIN = 0.25  # of an even spread: on the table, the least that counts as more attention


@config
class CrossView:
    tau: Share = 0.5  # the flow time of the latent whose attention is read

    scores: ClassVar[Mapping[str, Score]] = {
        "ball": Score("Attention from the ball to the ball in other views", TIMES),
        "ball_control": Score("The ball's attention, taken from another match", TIMES),
        "cars": Score("Attention from a player to that player in other views", TIMES),
        "cars_control": Score("A player's attention, taken from another match", TIMES),
        "elsewhere": Score("Attention that leaves its own view", "of all attention"),
    }

    def identity(self) -> Any:
        return 1

    def __call__(self, subject: Subject, clips: range, seed: int) -> Mapping[str, np.ndarray]:
        if isinstance(subject, str):  # a video has no attention
            return {}
        game = game_of(subject, "Attention to the ball").name
        played = [unseen_clip(n, CONTEXT, subject.size, subject.players, game) for n in clips]
        found = cross_view(subject, played, self.tau)
        return {name: found[name] for name in self.scores}


def cross_view_attention(scale: str, game: str = ARENA) -> Experiment:
    name, paper, arms = "cross-view-attention", "Figure 17", {"plain": Arm()}
    player = "A player" if game == TABLE else "A car"
    on_table = game == TABLE
    margin = MARGIN if on_table else 0.0
    claims = (
        Claim(
            "The ball draws more attention than chance.",
            {("plain", "ball"): 1},
            above=1 + margin,
        ),
        Claim(
            "It is the ball that draws it, and not its usual place.",
            {("plain", "ball"): 1, ("plain", "ball_control"): -1},
            above=margin,
            aside=on_table,
        ),
        Claim(
            f"{player} is picked out in the other views that see it.",
            {("plain", "cars"): 1, ("plain", "cars_control"): -1},
            above=margin,
            aside=on_table,
        ),
    )
    method = (
        "Attention is the mean of all layers and heads, on real clips. The paper reads four "
        "layers, on a rollout. Its third query, the clock, never moves and so has no control."
    )
    if on_table:
        mirrors = (
            "The ball is the puck. Views are mirror images, so a token finds its object by place "
            "alone, as no token of the paper's can. The claims against the control ask for more "
            "than that, and have no say. The shipped model was trained with spoiled views."
        )
        notes = method, mirrors
        recipe = table.recipe(scale)
        return table.experiment(name, paper, scale, recipe, arms, CrossView(), claims, *notes)
    return Experiment(
        name=name,
        paper=paper,
        scale=scale,
        baseline=load_recipe(scale),
        arms=arms,
        measure=CrossView(),
        clips={"smoke": 2, "cpu": 128, "gpu": 512}[scale],
        claims=claims,
        notes=("There is no guided arm: attention is read from the transformer alone.", method),
    )
