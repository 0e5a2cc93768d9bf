"""Each option that an ablation turns changes what it says, trains, and streams."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from tiny import apart, close

import miralib
from miralib.codec import Codec, to_pixels, to_uint8
from miralib.codec.extractor import Extractor
from miralib.codec.losses import CodecLoss, CodecLossConfig
from miralib.config import changed
from miralib.data import generate
from miralib.errors import MiraError
from miralib.model import Model, Opening
from miralib.stream import Runtime, Sampling
from miralib.training import codec as training_codec
from miralib.training import load_recipe, train
from miralib.training.codec import train_codec
from miralib.world import WorldModel
from miralib.world.objective import Batch, ObjectiveConfig, world_loss

pytestmark = pytest.mark.usefixtures("seeded", "home")
PIXELS = {"features": "pixels", "channels": 384}
FOLDED = {"extractor_size": (16, 24), "space_stride": 2, "space_fold": 2, "time_fold": 2}
FOLDED |= {"channels": 16}
JIT = {"predict": "clean", "input_rank": 4}
ONE_VIEW = {"players": 1, "other_keys": 3, "own_keys": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), 1, 2.25, size=tiny.SIZE, workers=1)


@pytest.fixture(scope="module")
def recipe(dino):
    return changed(load_recipe("smoke"), tiny.recipe(dino))


@pytest.fixture
def pixels(data):
    return to_pixels(torch.from_numpy(data.clip(0, 0, 44).frames))


def trained(recipe, data, steps=3, **options):
    torch.manual_seed(0)
    codec = Codec(changed(recipe.codec, options))
    before = {name: x.clone() for name, x in codec.state_dict().items()}
    history = train_codec(codec, data, changed(recipe.codec_stage, {"fit": {"steps": steps}}))
    moved = {name for name, x in codec.state_dict().items() if not x.equal(before[name])}
    return codec, moved, history


def test_a_latent_of_pixels_is_its_own_part_of_the_picture(pixels):
    codec = Codec(changed(tiny.CODEC, PIXELS))
    z = codec.encode(pixels)
    assert z[1, 3, 1, 2].equal(pixels[1, 6:8, 8:, 16:].flatten())
    assert codec.decode(z).equal(pixels) and not list(codec.parameters())


@pytest.mark.parametrize("features", ["scratch", "distilled"])
def test_an_extractor_from_scratch_is_trained_and_the_pretrained_one_is_not(
    recipe, data, pixels, features
):
    frozen = Codec(recipe.codec).features(pixels)
    codec, moved, history = trained(recipe, data, 12, features=features)
    assert {f"encoder.{n}" for n, p in codec.encoder.named_parameters() if p.requires_grad} <= moved
    assert apart(codec.features(pixels), frozen) and codec.features(pixels, True).equal(frozen)
    assert 0.5 < codec.encode(pixels).flatten(0, -2).var(0).mean() < 2
    assert ("distillation" in history[0]) == (features == "distilled")


def test_distillation_pulls_the_latents_towards_the_pretrained_features(recipe, data, pixels):
    errors = []
    for features in ("scratch", "distilled"):
        codec, _, _ = trained(recipe, data, 30, features=features)
        z = codec.encode(pixels).detach().flatten(0, -2)
        wanted = codec.cells(codec.features(pixels, True)).flatten(0, -2)
        z, wanted = z - z.mean(0), (wanted - wanted.mean(0)) / wanted.std(0)
        errors.append((z @ torch.linalg.lstsq(z, wanted).solution - wanted).square().mean())
    assert errors[1] < errors[0]


def test_every_trained_weight_of_an_extractor_gets_a_gradient(recipe, pixels):
    codec = Codec(changed(recipe.codec, {"features": "distilled"}))
    CodecLoss(CodecLossConfig(perceptual="none"), codec)(pixels[:, :4], None)[0].backward()
    assert all(p.grad is not None for p in codec.parameters() if p.requires_grad and p.numel())


def test_a_plain_vit_reads_a_picture_of_another_shape(tmp_path, pixels):
    from transformers import ViTConfig, ViTModel

    shape = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    ViTModel(ViTConfig(**shape, intermediate_size=8, patch_size=4, image_size=12)).save_pretrained(
        tmp_path
    )
    blocks = Extractor(str(tmp_path), (0, 2), (8, 12))(pixels[0, :5])
    assert blocks.shape == (2, 5, 2, 3, 8) and apart(*blocks)


def test_only_a_learned_bottleneck_learns(recipe, data):
    assert "bottleneck.weight" in trained(recipe, data)[1]
    moved = trained(recipe, data, bottleneck="random")[1]
    assert "bottleneck.weight" not in moved and "head.weight" in moved


def test_pooling_keeps_the_mean_and_pca_its_largest_directions(recipe, data, pixels, monkeypatch):
    def latents(**options):
        codec = trained(recipe, data, **options)[0]
        return codec, (codec.encode(pixels) * codec.latent_std + codec.latent_mean).detach()

    codec, pooled = latents(bottleneck="pool", channels=16)
    features = (codec.features(pixels) - codec.feature_mean) / codec.feature_std
    assert close(pooled, features.unflatten(1, (-1, 2)).mean(2))

    # On the features that training fitted it to, no four directions leave less behind.
    fitted, fit = [], training_codec.set_bottleneck
    monkeypatch.setattr(
        training_codec, "set_bottleneck", lambda c, x, y: fitted.append(x) or fit(c, x, y)
    )
    codec = latents(bottleneck="pca")[0]
    pooled = fitted[0].unflatten(1, (-1, 2)).mean(2).flatten(0, -2)
    z = codec.bottleneck(codec.cells(fitted[0])).detach().flatten(0, -2)
    left = (pooled - z @ torch.linalg.lstsq(z, pooled).solution).square().sum()
    assert left.item() == pytest.approx(
        torch.linalg.svdvals(pooled)[4:].square().sum().item(), rel=1e-3
    )


@pytest.mark.parametrize("options, tokens", [({"upsample_last": True}, 6), (FOLDED, 24)])
def test_a_token_is_painted_in_its_own_place(options, tokens):
    codec = tiny.codec(**options)
    codec.stack.blocks = torch.nn.ModuleList()
    z = torch.randn(1, 2, *tiny.GRID, codec.cfg.channels)
    other = z.clone()
    other[0, 1, 0, 2] += 1
    wanted = torch.zeros(1, 4, *tiny.SIZE, dtype=torch.bool)
    wanted[0, 2:, :8, 16:] = True
    assert (codec.decode(z) != codec.decode(other)).any(-1).equal(wanted)
    assert codec.tokens(z).shape[3] == tokens


def test_a_folded_latent_is_of_one_frame_and_one_patch(dino):
    codec, features = tiny.codec(extractor=dino, **FOLDED), torch.randn(1, 2, 4, 6, 16)
    codec.stack.blocks = torch.nn.ModuleList()
    other = features.clone()
    other[0, 1, 2, 5] += 1
    z, changed_z = codec.compress(features), codec.compress(other)
    assert ((z - changed_z).abs() > 1e-5).sum() == 2
    wanted = torch.zeros(1, 2, *tiny.SIZE, dtype=torch.bool)
    wanted[0, 1, 8:12, 20:] = True
    assert ((codec.decode(z) - codec.decode(changed_z)).abs() > 1e-5).any(-1).equal(wanted)


def batch(players=4, streams=4):
    z = tiny.latents(3, 4, players)
    return Batch(z[:, 1:], z[:, :1], tiny.keys(3, 3, streams, 2), z[:, 1:, ..., 0] > 0)


def test_teacher_forcing_scores_the_last_latent_after_a_clean_past():
    clips, world, seen = batch(), tiny.world(), []
    world.register_forward_hook(lambda _, given, v: seen.append((*given, v)) or v.retain_grad())
    world_loss(world, clips, ObjectiveConfig(teacher_forcing=True))[0].backward()
    ((z, tau, _, v),) = seen
    assert close(z[:, :-1], clips.z[:, :-1]) and (tau[:, :-1] == 1).all() and (tau[:, -1] < 1).all()
    assert not v.grad[:, :-1].any() and v.grad[:, -1].all()


def test_a_model_that_predicts_the_clean_latent_heads_straight_for_it():
    clips, world = batch(), tiny.world(**JIT)
    with torch.no_grad():
        world.head.weight.zero_()
    tau, absent = 0.9 * torch.rand(3, 3), torch.zeros(3, 3, 4, dtype=torch.bool)
    v = world(clips.z, tau, 0 * tau, previous=clips.z, keys=clips.keys, absent=absent)
    assert close(clips.z + (1 - tau).view(3, 3, 1, 1, 1, 1) * v, world.head.bias.expand_as(v))
    narrow = tiny.world(input_rank=2).embed
    assert torch.linalg.matrix_rank(narrow(torch.eye(4)) - narrow(torch.zeros(4))) == 2


def model_with(codec_options, world_options):
    codec = tiny.codec(**codec_options) if codec_options != PIXELS else None
    codec = codec or Codec(changed(tiny.CODEC, PIXELS))
    world = tiny.randomised(WorldModel(changed(tiny.WORLD, world_options), codec.cfg))
    z = torch.randn(3, world.cfg.players, *tiny.GRID, codec.cfg.channels)
    opening = Opening(z, tiny.keys(3, world.cfg.key_streams, codec.cfg.time_stride), 1, 6)
    return Model(codec, world, Sampling(steps=3, context_noise=0.2), opening, game="arena")


def test_one_view_heeds_the_other_players_keys():
    model, keys = model_with({}, ONE_VIEW), np.zeros((4, 9), bool)
    frames = model.start().step(keys)
    keys[3] = True
    assert len(frames) == 1 and not np.array_equal(frames, model.start().step(keys))


OPTIONS = [
    (PIXELS, JIT),
    (FOLDED, {}),
    ({"upsample_last": True, "time_stride": 1}, ONE_VIEW),
    ({"features": "distilled", "bottleneck": "pca"}, {}),
]


@pytest.mark.parametrize("options", OPTIONS[:3])
@pytest.mark.parametrize("kernels", ["reference", "torch", "numba"])
def test_it_streams_as_a_whole_clip_is_decoded(options, kernels):
    model = model_with(*options)
    keys = tiny.keys(5, 1, 4, model.codec.cfg.time_stride)

    def run(kernels):
        streams = replace(model, runtime=Runtime(kernels=kernels)).start()._batch
        for rows in keys:
            z = streams.draw(rows, torch.zeros(1, 4, dtype=torch.bool))
            yield z[0], streams.show(z)[0]

    z = torch.cat([model.opening.z, *(z for z, _ in run("reference"))])
    frames = np.concatenate([frames for _, frames in run(kernels)], 1)
    with torch.no_grad():
        whole = to_uint8(model.codec.decode(z.transpose(0, 1)))[:, -frames.shape[1] :].numpy()
    gap = np.abs(frames.astype(int) - whole)
    assert gap.max() <= 1 and gap.mean() < 0.01


@pytest.mark.parametrize("codec, world", OPTIONS)
def test_it_trains_resumes_loads_and_plays(recipe, data, tmp_path, codec, world):
    players = world.get("players", 4)
    stage = tiny.recipe("")["stages"][0] | {"players": players}
    own = changed(recipe, {"codec": codec, "world": world, "stages": [stage]})
    first, again = (train(own, tmp_path, data=data.path, device="cpu") for _ in range(2))
    model, clip = miralib.load(tmp_path, "cpu"), data.clip(0, 0, 8)
    drawn = model.rollouts([clip.frames[:players, :4]], [clip.keys], [0])
    assert first == again and drawn.shape == (1, players, 4, *tiny.SIZE, 3)
    assert model.codec.cfg == own.codec and model.start().frames.std() > 0


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"codec": {"features": "pixels"}}, "384 channels"),
        ({"codec": {"bottleneck": "pool"}}, "all 16 channels"),
        ({"codec": {"bottleneck": "pca", "channels": 17}}, "at most 16"),
        ({"codec": {"space_fold": 2}}, "multiple of its fold"),
        ({"codec": {"time_fold": 2, "channels": 5}}, "2 folded latents"),
        ({"codec": FOLDED | {"upsample_last": True}}, "nothing to upsample"),
        ({"world": {"other_keys": 3}}, "one view"),
    ],
)
def test_options_that_do_not_go_together_are_refused(recipe, changes, cause):
    with pytest.raises(MiraError, match=cause):
        changed(recipe, changes)
