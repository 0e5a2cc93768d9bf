"""Counterfactuals: give the model and the simulator the same new keys, and compare what follows.

A case has two branches from one frame, which differ in one player's keys. Both are drawn from the
same noise, so whatever differs between them is the work of those keys.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from miralib.arena import VIEW_SIZE
from miralib.data.checks import Size
from miralib.errors import MiraError
from miralib.metrics.clips import TEST_SEED
from miralib.metrics.counterfactuals_cases import Case, hit_cases, steering_cases
from miralib.metrics.intervals import share, summary
from miralib.metrics.objects import Imagines, in_batches
from miralib.metrics.spotter import load_spotter
from miralib.metrics.spotter_geometry import ball_places, wrapped

TURNED, STILL = 20.0, 10.0  # degrees between the two branches of a view


def imagine(model: Imagines, cases: Sequence[Case]) -> np.ndarray:
    """Uint8 [B, 2, P, n, H, W, 3]: both branches of each case, as the model draws them."""
    contexts = [case.context for case in cases for _ in case.keys]
    keys = [branch for case in cases for branch in case.keys]
    drawn = in_batches(model, contexts, keys, [number // 2 for number in range(len(keys))])
    return drawn.reshape(len(cases), 2, *drawn.shape[1:])


def turns(endings: np.ndarray) -> np.ndarray:
    """[B, P]: how many degrees further right each view points in the second branch than the first.

    `endings` are the branches' last frames, uint8 [B, 2, P, H, W, 3].
    """
    yaw = load_spotter().poses(endings)[..., 3]
    return np.degrees(wrapped(yaw[:, 1] - yaw[:, 0]))


def steering_trials(cases: Sequence[Case], endings: np.ndarray) -> dict[str, np.ndarray]:
    """[B] each: whether the steered view turns, whether the others stay, both, and the turn."""
    turned = turns(_checked(cases, endings))
    steered = np.eye(turned.shape[1], dtype=bool)[[case.fork.car for case in cases]]
    own, still = turned[steered] > TURNED, ((abs(turned) < STILL) | steered).min(1)
    return {"right": own & still, "own_turns": own, "others_stay": still, "turn": turned[steered]}


def score_steering(cases: Sequence[Case], endings: np.ndarray) -> dict[str, Any]:
    """Shares for the model's `endings` [B, 2, P, H, W, 3], and for the simulator and a frozen clip.

    `ratio` is the model's share of `right` over the simulator's. Its interval is that of the
    model's share, scaled: the simulator's verdicts on these cases are taken as given.
    """
    found: dict[str, Any] = {}
    for arm, frames in {"model": endings, **_references(cases)}.items():
        trials = steering_trials(cases, frames)
        turn = summary(trials.pop("turn"))
        found[arm] = {name: share(values) for name, values in trials.items()} | {"degrees": turn}
    ours, true = found["model"]["right"], found["simulator"]["right"]["mean"]
    if not true:
        return found | {"ratio": None}
    scaled = {name: round(ours[name] / true, 4) for name in ("mean", "margin", "low", "high")}
    return found | {"ratio": ours | scaled}


def steering(
    model: Imagines, count: int, seed: int = TEST_SEED, size: Size = VIEW_SIZE
) -> dict[str, Any]:
    """Does steering one car for 0.5 s turn its view the right way, and not the others'?"""
    cases = steering_cases(count, seed, size)
    return score_steering(cases, imagine(model, cases)[:, :, :, -1])


def drawn_ball(frames: np.ndarray) -> np.ndarray:
    """[..., 3]: the median of where the views [..., P, H, W, 3] put the ball. NaN if none does."""
    places = np.ma.masked_invalid(ball_places(*load_spotter()(frames)))
    return np.ma.median(places, axis=-2).filled(np.nan)


def hit_trials(cases: Sequence[Case], endings: np.ndarray) -> dict[str, np.ndarray]:
    """Judge `endings` [B, 2, P, H, W, 3], of which the first branch is the hit.

    A branch is right if its ball is off by less than half the way between the two true balls. No
    one place is right for both, so a model that ignores the keys gets half of them at best.
    """
    drawn, true = drawn_ball(_checked(cases, endings)), np.stack([case.balls for case in cases])
    apart = np.linalg.norm(true[:, :1] - true[:, 1:], axis=-1)
    right = np.linalg.norm(drawn - true, axis=-1) < apart / 2
    return {
        "right": right,
        "hit_right": right[:, 0],
        "miss_right": right[:, 1],
        "both_right": right.all(1),
        "ball_found": ~np.isnan(drawn[..., 0]),
    }


def score_hits(cases: Sequence[Case], endings: np.ndarray) -> dict[str, Any]:
    """Shares for the model's `endings` [B, 2, P, H, W, 3], the simulator's, and three controls."""
    arms = {"model": endings, **_references(cases)}
    arms["always_hit"], arms["always_miss"] = (arms["simulator"][:, [n, n]] for n in (0, 1))
    return {
        arm: {name: share(values) for name, values in hit_trials(cases, frames).items()}
        for arm, frames in arms.items()
    }


def hits(
    model: Imagines, count: int, seed: int = TEST_SEED, size: Size = VIEW_SIZE
) -> dict[str, Any]:
    """Does a hit or a miss leave the ball, after 1 s, where physics does? A case has both."""
    cases = hit_cases(count, seed, size)
    return score_hits(cases, imagine(model, cases)[:, :, :, -1])


def _references(cases: Sequence[Case]) -> dict[str, np.ndarray]:
    if not cases:
        raise MiraError("There are no cases to score.")
    return {
        "simulator": np.stack([case.endings for case in cases]),
        "frozen": np.stack([case.context[:, [-1, -1]].swapaxes(0, 1) for case in cases]),
    }


def _checked(cases: Sequence[Case], endings: np.ndarray) -> np.ndarray:
    if np.ndim(endings) != 6 or endings.shape[:3] != (len(cases), 2, 4):
        wanted = f"[{len(cases)}, 2, 4, H, W, 3]"
        raise MiraError(f"The last frames must have shape {wanted}, not {list(np.shape(endings))}.")
    return endings
