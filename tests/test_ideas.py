"""A reader's block, loss term and sampler, at the cpu scale's width."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import miralib
from miralib import MiraError
from miralib.config import changed
from miralib.layers.stack import Block
from miralib.training import load_recipe, train
from miralib.world import WorldModel, flow, objective
from miralib.world.objective import Batch, ObjectiveConfig

WIDE = {"stack": {"width": 128, "heads": 4, "layers": 1}}


class Mixing(Block):
    def __init__(self, cfg, timed, conditioned):
        super().__init__(cfg, timed, conditioned)
        self.mix = nn.Conv1d(cfg.width, cfg.width, 3, padding=1, groups=cfg.width)

    def forward(self, x, c, context):
        mixed = self.mix(x.flatten(0, 2).mT).mT.reshape(x.shape)
        return super().forward(x + mixed, c, context)


class Halved(Block):
    """It has no weights of its own, so only its name tells that a model needs it."""

    def forward(self, x, c, context):
        return (x + super().forward(x, c, context)) / 2


def slowness(prediction):
    return prediction.velocity.square().mean()


def heun(v, z, times, shape):
    for s, t in pairwise(times):
        start, end, still = (z.new_full(tuple(shape), x) for x in (s, t, 0))
        first = v(z, start, still)
        z = z + (t - s) * (first + v(z + (t - s) * first, end, still)) / 2
    return z


@pytest.fixture(scope="module")
def runs(dino, tmp_path_factory):
    """Trains into a folder with a name, after a codec that all share."""
    root = tmp_path_factory.mktemp("ideas")
    recipe = changed(changed(load_recipe("smoke"), tiny.recipe(dino)), {"world": WIDE})

    def run(name, **idea):
        if not (root / name).exists():
            shutil.copytree(root / "codec", root / name)
        return root / name, train(recipe, root / name, "world", device="cpu", **idea)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(root / "home"))
        train(recipe, root / "codec", "codec", device="cpu")
        yield run


def weights(folder):
    return (folder / "world.safetensors").read_bytes()


def frames(model):
    return model.start().step(np.ones((4, 9)))


def test_a_block_leaves_the_other_weights_as_the_seed_drew_them():
    made = []
    for block in (None, Mixing):
        torch.manual_seed(0)
        cfg = changed(changed(tiny.WORLD, WIDE), {"stack": {"layers": 2}})
        made.append(WorldModel(cfg, tiny.CODEC, block).state_dict())
    stock, own = made
    assert len(own) == len(stock) + 4 and all(x.equal(own[name]) for name, x in stock.items())


def test_a_block_is_trained_saved_and_played(runs):
    folder, _ = runs("mixing", block=Mixing)
    model = miralib.load(folder, "cpu", block=Mixing)
    torch.manual_seed(0)
    new = WorldModel(replace(model.world.cfg, players=1), model.codec.cfg, Mixing)
    trained, untrained = (net.stack.blocks[0].mix.weight for net in (model.world, new))
    assert 1e-3 < (trained - untrained).abs().max() < 0.1
    before = frames(model)
    trained.data.zero_()
    assert not np.array_equal(frames(model), before)


def test_loading_asks_for_the_code_and_never_takes_the_stock_one(tmp_path):
    plain = tiny.model(options=WIDE)
    world = WorldModel(plain.world.cfg, tiny.CODEC, Halved)
    world.load_state_dict(plain.world.state_dict())
    replace(plain, world=world, sampler=heun).save(tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    assert (stored["block"], stored["sampler"]) == ("Halved", "heun")
    for wrong in (None, Block, Mixing):
        with pytest.raises(MiraError, match="block=Halved"):
            miralib.load(tmp_path, "cpu", block=wrong, sampler=heun)
    with pytest.raises(MiraError, match="sampler=heun"):
        miralib.load(tmp_path, "cpu", block=Halved)
    model = miralib.load(tmp_path, "cpu", "fp32", block=Halved, sampler=heun)
    euler = replace(model, sampler=None)
    assert abs(frames(model).astype(int) - frames(euler)).max() > 10
    assert abs(frames(euler).astype(int) - frames(plain)).max() > 10


def test_a_stock_model_lends_a_block_its_weights(runs):
    start, _ = runs("stock")
    folder, histories = runs("lent", start=start, block=Mixing)
    ours, theirs = miralib.load(folder, "cpu", block=Mixing), miralib.load(start, "cpu")
    assert list(histories) == ["multi"]
    assert (ours.world.embed.weight - theirs.world.embed.weight).abs().max() < 0.05


def test_a_loss_term_changes_the_weights_and_has_a_column(runs):
    folder, histories = runs("slow", loss=slowness)
    assert all(row["slowness"] > 0 for history in histories.values() for row in history)
    assert weights(folder) != weights(runs("stock")[0])


@pytest.mark.parametrize("distil", [0, 1])
def test_a_loss_term_sees_what_the_loss_is_made_of(distil, seeded):
    z = tiny.latents(2, 3, 4)
    batch = Batch(z, z[:, :1], tiny.keys(2, 3, 4, 2), z[..., 0] > 1)
    world, cfg = tiny.world(**WIDE), ObjectiveConfig(distil=distil)

    def loss(seen):
        if not distil:
            assert tiny.close(seen.noisy + (1 - seen.tau.view(2, 3, 1, 1, 1, 1)) * seen.target, z)
        return (seen.velocity - seen.target).square().mean()

    total, report = objective.world_loss(world, batch, cfg, loss)
    paper, own = report.values()
    assert "own loss" in report and tiny.close(paper, own) and tiny.close(total, 2 * own)
    with pytest.raises(MiraError, match="scalar"):
        objective.world_loss(world, batch, cfg, lambda seen: seen.velocity)


def test_the_critic_judges_rollouts_of_the_sampler(runs, monkeypatch):
    own, stock = weights(runs("heun", sampler=heun)[0]), weights(runs("stock")[0])
    monkeypatch.setattr(flow, "integrate", heun)
    assert own == weights(runs("patched sampler")[0]) != stock


def test_a_patched_loss_is_the_one_that_trains(runs, monkeypatch):
    stock, real = weights(runs("stock")[0]), objective.world_loss
    monkeypatch.setattr(objective, "world_loss", lambda *x: (-real(*x)[0], {}))
    assert weights(runs("patched loss")[0]) != stock


@pytest.mark.parametrize("left", ["stages", "checkpoints"])
def test_files_of_another_idea_are_refused(runs, left):
    ideas = {"stock": {}, "mixing": {"block": Mixing}, "slow": {"loss": slowness}}
    for name, idea in ideas.items():
        folder, _ = runs(name, **idea)
        copy = shutil.copytree(folder, folder.with_name(f"{name} {left}"))
        shutil.rmtree(copy / ({"stages", "checkpoints"} - {left}).pop())
        for other in [{"block": Halved}, *(x for x in ideas.values() if x is not idea)]:
            with pytest.raises(MiraError, match=r"other settings \(code"):
                runs(copy.name, **other)


def test_files_are_refused_once_the_term_is_edited(runs):
    runs("slow", loss=slowness)

    def edited(prediction):
        return prediction.velocity.abs().mean()

    edited.__name__ = "slowness"
    with pytest.raises(MiraError, match=r"code\.loss was slowness \w+, and is now slowness"):
        runs("slow", loss=edited)
