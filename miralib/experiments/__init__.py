"""The paper's experiments as data, and the runner that trains, scores and judges them."""

from miralib.experiments.definition import Arm, Claim, Experiment
from miralib.experiments.own import compare
from miralib.experiments.results import Result, recorded
from miralib.experiments.runner import arm_model, run
from miralib.experiments.scores import Score
from miralib.experiments.shipped import shipped_arm
from miralib.experiments.staleness import stale, why_stale
from miralib.experiments.tidy import loss_table, score_table

__all__ = [
    "Arm",
    "Claim",
    "Experiment",
    "Result",
    "Score",
    "arm_model",
    "compare",
    "loss_table",
    "recorded",
    "run",
    "score_table",
    "shipped_arm",
    "stale",
    "why_stale",
]
