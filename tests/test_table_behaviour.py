"""The table's forms of the experiments on a given model: their scenes, scores and claims."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from miralib.experiments import run
from miralib.experiments.paper import define
from miralib.experiments.paper.others import table_reward
from miralib.experiments.paper.others.table_generalisation import TableTransfer, held_out
from miralib.experiments.paper.others.table_reward import Rewarded, TableSelection
from miralib.experiments.paper.table_emergent import TableEmergent
from miralib.experiments.paper.table_failures import TableFailures, held_back
from miralib.metrics.table.predictors import rollouts
from miralib.reward.table import FAULTS, HALF, stage
from miralib.table import Match, find_bodies, moments
from miralib.table.finder import find_clock
from miralib.table.layout import BLOW, SPRINT
from miralib.table.match import ROUND

pytestmark = pytest.mark.usefixtures("seeded", "home")
CLIPS = range(100, 102)


@pytest.mark.parametrize(
    "name", ["cross-view-attention", "emergent", "failures", "generalisation", "reward"]
)
def test_one_claim_decides(name):
    assert sum(not claim.aside for claim in define(name, "cpu", "table").claims) == 1


def test_bots_touch_the_puck_more_often_than_random_keys_do():
    found = TableEmergent(seconds=6, tests=("withheld",))("real", range(100, 106), 0)
    assert found["touches"].mean() > found["touches_aimless"].mean() + 0.1 > 0.3


def test_the_clock_is_read_to_a_pixel():
    match = Match(100)
    for _ in range(ROUND // 4):
        match.step(moments.no_keys(1)[:, 0])
    assert find_clock(match.render()) == pytest.approx([0.75] * 4, abs=1 / 80)


def test_the_simulator_has_no_failure_and_a_model_that_presses_keys_has_them(monkeypatch):
    measure = TableFailures(seconds=2)
    real = {name: np.nanmean(x) for name, x in measure("real", CLIPS, 0).items()}
    assert [real[x] for x in ("puck_leaves", "sets_off", "blows", "clock_error")] == [0] * 4
    assert [real[x] for x in ("puck_kept", "players_kept", "goal_shown")] == [1] * 3
    frozen = measure("frozen", CLIPS, 0)
    assert frozen["puck_leaves"].max() == frozen["sets_off"].max() == 0
    assert np.nanmean(frozen["clock_error"]) == pytest.approx(2, abs=0.2)
    assert held_back(100).match.frame == held_back(100).match.events[-1].frame + 1

    def wilful(starts, frames):
        keys = moments.no_keys(frames[-1] + 1)
        keys[0, :, 2:] = True  # one player sprints at the centre, and blows
        return moments.simulated([x.given(keys) for x in starts], frames)

    monkeypatch.setattr(moments, "nudged", wilful)
    found = measure("nudged", CLIPS, 0)
    assert found["sets_off"].min() >= 0.25 and 0.1 < found["blows"].mean() <= 0.25
    assert found["puck_leaves"].max() == 1


def test_each_kind_of_play_has_its_own_keys_and_standing_still_scores_little():
    walker = np.concatenate([x.pressed for x in held_out("walker", CLIPS, 80)])
    assert walker.any() and not walker[..., [SPRINT, BLOW]].any()
    assert np.array_equal(walker[:, 0::2], walker[:, 1::2])  # one action for each latent
    cycle, reverse = (x.pressed for x in held_out("repeats", CLIPS, 80))
    assert np.array_equal(cycle[:, 48:], cycle[:, :32]) and (cycle.any(1).sum(1) == 4).all()
    assert np.array_equal(reverse[:, 24:], reverse[:, :56]) and (reverse.any(1).sum(1) == 2).all()
    real, frozen = (TableTransfer(seconds=1)(x, CLIPS, 0) for x in ("real", "frozen"))
    for kind in ("bots", "walker", "repeats"):
        assert real[kind].tolist() == [1, 1] and frozen[kind].mean() < 0.7


def test_a_staged_fault_begins_at_the_hit_and_changes_only_the_puck():
    scene = stage(101)
    real = find_bodies(scene["real"][None])[0]
    assert all(np.array_equal(video[:HALF], scene["real"][:HALF]) for video in scene.values())
    teleport, vanish, through = (find_bodies(scene[x][None])[0] for x in FAULTS)
    assert np.nanmedian(abs(teleport - real)[HALF:, 0, 0]) == pytest.approx(20, abs=1)
    assert np.isnan(vanish[HALF:, 0]).all() and np.allclose(vanish[:, 1:], real[:, 1:], atol=0.3)
    assert np.allclose(
        through[HALF, 0] - real[HALF - 1, 0], np.diff(real[:, 0], axis=0)[HALF - 2], atol=0.5
    )


def test_a_reward_for_stillness_picks_the_future_with_the_worse_physics(monkeypatch):
    def motion(pixels):
        return pixels.diff(dim=1).abs().flatten(1).mean(1)

    futures = moments.simulated, moments.frozen
    monkeypatch.setattr(table_reward, "table_predictor", lambda _, seed: futures[seed])
    measure = TableSelection(frames=20, count=2)
    still, lively = (measure(Rewarded(None, x), CLIPS, 0) for x in (motion, lambda v: -motion(v)))
    assert [np.nanmean(still[x]) for x in ("best_of_2", "random", "oracle")] == [0, 0.5, 1]
    assert np.nanmean(lively["best_of_2"]) == 1
    assert still["frozen"].tolist() == [1, 1] and lively["frozen"].tolist() == [0, 0]


@pytest.mark.parametrize(("name", "arm"), [("reward", "small-jepa"), ("generalisation", "both")])
def test_a_trained_arm_runs_and_leaves_the_given_model_alone(dino, name, arm):
    model = tiny.table_model(dino)
    before = torch.nn.utils.parameters_to_vector(model.world.parameters())
    result = run(replace(define(name, "smoke", "table").only([arm]), first_clip=100), model)
    assert result.arms[arm].budget["world_steps"] == 2 and len(result.arms[arm].losses[0]) == 1
    score = "random" if name == "reward" else "bots"
    assert result.arms["real"].values[score][0][0] == 1 > result.arms[arm].values[score][0][0]
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(model.world.parameters()))


def test_each_seed_of_a_predictor_has_its_own_noise(dino):
    model, starts = tiny.table_model(dino), [moments.moment_at(100, 15, 2)]
    first, again, other = (moments.video_of(rollouts(model, s), starts, [1]) for s in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
