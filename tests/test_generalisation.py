"""The walker, its converter, the matches that repeat, and fine-tuning on them."""

import numpy as np
import pytest
import tiny

from miralib import MiraError
from miralib.data import record
from miralib.experiments.paper.others.generalisation import held_out
from miralib.generalisation import Walk, to_actions, to_keys
from miralib.generalisation.tuning import FineTune
from miralib.keys import BOOST, A, D, S, W
from miralib.metrics.clips import CONTEXT
from miralib.metrics.pixels import psnr
from miralib.training.optimiser import FitConfig
from miralib.world.conditioning import keys_by_latent

pytestmark = pytest.mark.usefixtures("seeded", "home")


def test_actions_survive_the_converter_and_other_keys_do_not():
    actions = np.random.default_rng(0).integers(-1, 2, (3, 20, 2))
    assert np.array_equal(to_actions(to_keys(actions)), actions)
    assert [list(np.flatnonzero(row)) for row in to_keys([[1, -1], [-1, 1]])[1:3]] == [
        [W, A],
        [S, D],
    ]
    keys = np.zeros((2, 9), bool)
    keys[0, [W, A, BOOST]], keys[1, D] = True, True
    assert to_actions(keys).tolist() == [[1, 0]]
    with pytest.raises(MiraError, match="-1, 0 or 1"):
        to_keys([[2, 0]])
    with pytest.raises(MiraError, match="even"):
        to_actions(keys[:1])


def test_a_walker_gives_each_latent_one_action():
    match = Walk(4)
    keys = record(match, 120, (4, 4)).keys
    rows = keys_by_latent(tiny.torch.from_numpy(keys), 2)[6:].numpy()
    assert np.array_equal(to_keys(to_actions(rows)), rows)
    assert len(np.unique(to_actions(rows).reshape(-1, 2), axis=0)) > 6
    assert np.array_equal(match.branch().bodies(), match.bodies())


def test_the_frames_that_must_repeat_do_in_the_simulator():
    clips, partners = held_out("repeats", range(2), 70)
    for clip, earlier in zip(clips, partners, strict=True):
        frames, car, time = clip.frames[:, CONTEXT:], *np.nonzero(earlier >= 0)
        same, other = (
            psnr(frames[car, time], frames[car, t]) for t in (earlier[car, time], time - 10)
        )
        assert len(same) > 40 and same.mean() > 24 and same.mean() > other.mean() + 5


def test_tuning_leaves_the_given_model_alone_and_learns_from_what_it_is_told(dino, tmp_path):
    model, fit = tiny.guided(dino), FitConfig(steps=2, batch=1, warmup=0, learning_rate=0.01)
    kinds = ["walker"], ["bots"], ["walker"]
    first, second, third = (
        FineTune(on=on, fit=fit, matches=1, seconds=2)(model, tmp_path / str(number))
        for number, on in enumerate(kinds)
    )
    assert tiny.same_weights(model.world, tiny.guided(dino).world) and first.guide is None
    assert tiny.same_weights(first.world, third.world)
    assert not tiny.same_weights(first.world, second.world)
