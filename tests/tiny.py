"""Networks small enough to test in milliseconds, with no weight left at zero."""

from dataclasses import asdict, replace

import torch

from miralib import table
from miralib.codec import Codec, CodecConfig
from miralib.config import changed, parse
from miralib.guide import Guide, GuideConfig
from miralib.guide.camera import Camera
from miralib.guide.sketch import SketchConfig, with_sketch
from miralib.layers import StackConfig
from miralib.model import Model, Opening
from miralib.stream import Runtime, Sampling
from miralib.world import WorldConfig, WorldModel

SIZE, GRID, CHANNELS = (16, 24), (2, 3), 4
STACK = StackConfig(width=16, layers=2, heads=2, kv_heads=1, window=3, mlp=2)
CODEC = CodecConfig(
    decoder=changed(STACK, {"window": 2}),
    size=SIZE,
    extractor="no such extractor",  # a test that encodes passes the `dino` fixture
    extractor_size=(8, 12),
    extractor_patch=4,
    extractor_width=16,
    channels=CHANNELS,
)
WORLD = WorldConfig(stack=STACK)
LENS = {"width": 8, "layers": 1, "atlas": {"texels": 8, "channels": 2}}
GUIDE = dict.fromkeys(["reader", "dynamics", "driver", "tracker"], {"width": 16, "layers": 1})
# Every departure from the paper at once.
EXTRAS = {
    "previous": 3,
    "own_keys": True,
    "place_embedding": True,
    "stack": {"registers": 1, "modulate_attention": True},
}


def randomised(module, seed=0):
    """A new network ignores its conditions, and so would pass most tests whatever it did."""
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=rng)
            if name.endswith("q_gain"):
                weight.copy_(1 + 0.2 * noise)
            else:
                weight.copy_(noise * (weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.3))
    return module


def codec(**changes):
    made = randomised(Codec(changed(CODEC, changes)))
    with torch.no_grad():
        for weight in made.head.parameters():
            weight *= 0.3  # so that few pixels are clipped
        made.latent_mean += torch.linspace(-0.5, 0.5, made.cfg.channels)
        made.latent_std *= 1.5
    return made


def world(**changes):
    return randomised(WorldModel(changed(WORLD, changes), CODEC))


def latents(*shape):
    return torch.randn(*shape, *GRID, CHANNELS)


def keys(*shape):
    return torch.rand(*shape, 9) < 0.5


def frames(*shape):
    return torch.randint(256, (*shape, *SIZE, 3), dtype=torch.uint8)


def model(extractor=CODEC.extractor, options=EXTRAS, **sampling):
    net = world(**options)
    opening = Opening(latents(2, net.cfg.players), keys(2, net.cfg.players, 2), 1, 4)
    sampling = Sampling(**{"steps": 2} | sampling)
    return Model(codec(extractor=extractor), net, sampling, opening, game="arena")


def table_model(extractor, **options):
    """Of the table, with its shipped model's 3x5 tokens."""
    coder = codec(extractor=extractor, size=table.VIEW_SIZE, extractor_size=(12, 20))
    cfg = changed(WORLD, {"previous": 3, "key_names": table.KEYS} | options)
    net = randomised(WorldModel(cfg, coder.cfg))
    z, keys = (
        torch.zeros(2, cfg.players, 3, 5, 4),
        torch.zeros(2, cfg.key_streams, 2, 6, dtype=bool),
    )
    opening = Opening(z, keys, 1, 4)
    return Model(coder, net, Sampling(steps=1), opening, Runtime(kernels="reference"), game="table")


def guide(random=True, **more):
    made = Guide(parse(GuideConfig, GUIDE | more, "tiny"), CODEC, Camera())
    if random:  # gently, or the bodies would fly apart and rounding would grow
        for weight in randomised(made).dynamics.parameters():
            weight.data *= 0.5
    return made


def guided(extractor=CODEC.extractor):
    plain = model(extractor)
    sketched = randomised(with_sketch(plain.world, SketchConfig(texels=4)))
    return replace(plain, world=sketched, guide=guide())


def close(a, b):
    """Equal but for the rounding of float32."""
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4)


def apart(a, b):
    """Different by far more than rounding."""
    return bool((a - b).abs().max() > 1e-3)


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def recipe(extractor):
    """Changes to the smoke recipe that make it train in a second."""
    fit = {"steps": 3, "batch": 2, "learning_rate": 0.01, "warmup": 0, "muon": True}
    stage = {"players": 4, "latents": 2, "fit": fit, "skip_replays": True}
    chancy = {"distil": 0.5, "previous_noise": 0.2}
    critic = {"sampling": {"steps": 2}, "rollouts": 2, "life": 4, "width": 8, "layers": 1}
    return {
        "data": {"matches": 1, "seconds": 1},
        "codec": asdict(CODEC) | {"extractor": extractor},
        "codec_stage": {"fit": fit, "loss": {"perceptual": "none"}},
        "world": asdict(changed(WORLD, EXTRAS)),
        "stages": [
            stage | {"name": "single", "players": 1},
            stage | {"name": "multi", "objective": chancy, "critic": critic},
        ],
    }
