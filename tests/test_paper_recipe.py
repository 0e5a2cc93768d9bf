"""The `paper` recipe against the paper's Tables 9 to 11."""

import pytest

from miralib import KEYS
from miralib.training import load_recipe
from miralib.world.objective import ObjectiveConfig

RECIPE = load_recipe("paper")


def has(cfg, **wanted):
    assert {name: getattr(cfg, name) for name in wanted} == wanted


def test_the_codec_is_that_of_table_9():
    codec = RECIPE.codec
    has(codec, size=(288, 512), extractor_size=(288, 512), fps=20, channels=32, grid=(9, 16))
    has(codec, space_stride=2, time_stride=2, extractor_patch=16, decoder_grid=(18, 32))
    has(codec, features="frozen", bottleneck="learned", normalise_blocks=True, folds=1)
    has(codec, place_embedding=False, upsample_last=False, extractor_width=1024)
    assert "dinov3-vitl16" in codec.extractor
    # The paper counts blocks from the first transformer block, and we from the patch embedding.
    assert [block - 1 for block in codec.blocks] == [11, 13, 15, 17, 19, 21, 23]
    has(codec.decoder, width=1152, layers=28, heads=16, kv_heads=16, time_every=1, window=3)
    assert codec.decoder.mlp == pytest.approx(4 * 2 / 3, 1e-4)  # the authors' SwiGLU of "4"


def test_the_codec_trains_as_in_table_9_for_the_steps_of_appendix_a1():
    stage, fit = RECIPE.codec_stage, RECIPE.codec_stage.fit
    assert stage.latents * RECIPE.codec.time_stride == 40 and RECIPE.decoder_stage is None
    has(fit, steps=400_000, batch=32, learning_rate=2e-4, betas=(0.9, 0.95), weight_decay=0)
    has(fit, warmup=1000, ema=0, muon=False)
    assert fit.schedule(1000) == pytest.approx(1) and fit.schedule(2000) < 1
    assert fit.learning_rate * fit.schedule(fit.steps) == pytest.approx(1e-6)
    quarter = fit.schedule(1000 + 399_000 // 4)  # the authors' code has a cosine
    assert quarter == pytest.approx(0.005 + 0.995 * (1 + 0.5**0.5) / 2)
    has(stage.loss, perceptual="lpips", perceptual_weight=1, dino_weight=1, adaptive=True)
    has(stage.loss, perceptual_frames=0.25, l2_weight=0, latent_noise=0)
    has(stage.loss, ball_weight=1, car_weight=1)


def test_the_world_model_is_that_of_table_11():
    world = RECIPE.world
    has(world.stack, width=4096, layers=16, heads=32, kv_heads=8, window=20, registers=1)
    has(world.stack, time_every=4, time_last=False, modulate_attention=False)  # Table 10
    has(world, players=4, key_names=KEYS, previous=0, own_keys=False, place_embedding=False)
    has(RECIPE, guide=None, data=None, held_out=pytest.approx(1 - 0.995))
    has(RECIPE.sampling, steps=10, context_noise=0.2, previous_noise=0)  # Section 6


@pytest.mark.parametrize("number, views, steps, batch", [(0, 1, 30_000, 16), (1, 4, 100_000, 32)])
def test_the_world_model_trains_as_in_table_11_with_the_batches_of_table_10(
    number, views, steps, batch
):
    stage = RECIPE.stages[number]
    has(stage, players=views, latents=80 // 2, critic=None, skip_replays=False, matches=None)
    has(stage.fit, steps=steps, batch=batch, learning_rate=1e-4, betas=(0.9, 0.99), muon=False)
    has(stage.fit, weight_decay=0.1, clip_norm=1, warmup=1000, decay=0, ema=0.999)
    assert (
        stage.objective == ObjectiveConfig(absent_steps=0.1, distil=0) and len(RECIPE.stages) == 2
    )
