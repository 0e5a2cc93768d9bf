"""An experiment on ideas of one's own, beside the baseline of the book's ablations."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from miralib.errors import MiraError
from miralib.experiments.definition import Arm, Claim, Experiment, check_scale
from miralib.experiments.paper.ablation import Setting, ablation
from miralib.experiments.videos import VideoScore
from miralib.game import ARENA, check_game


def compare(
    name: str,
    arms: Mapping[str, Arm],
    claims: Iterable[Claim] = (),
    *,
    scores: Iterable[VideoScore] = (),
    standard_scores: bool = True,
    scale: str = "cpu",
    game: str = ARENA,
    budget: float = 1.0,
    clips: int | None = None,
    base: Mapping[str, Any] | None = None,
) -> Experiment:
    """An experiment to `run`. `Arm(recipe={})` is its baseline, after any changes in `base`.

    `scores` are functions of your own. The `standard_scores` are those of the ablations, which take
    most of a short run's time. Every stage gets `budget` times its updates. It is scored on
    `clips` unseen matches, by default as many as the ablations are in that `game`.
    """
    check_scale(scale)
    if scale == "paper":
        raise MiraError("This needs a simulator. Choose smoke, cpu or gpu scale.")
    made = ablation(name, "", Setting(scale, check_game(game)), arms, (), base=base)
    made = replace(made, scores=(*scores,), budget=budget)
    if not standard_scores:
        if not made.own_measure:
            raise MiraError("Without the standard scores, an experiment needs `scores` of yours.")
        made = replace(made, measure=made.own_measure, scores=())
    return replace(made, claims=tuple(claims), clips=made.clips if clips is None else clips)
