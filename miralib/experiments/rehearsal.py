"""Tiny seeded runs of the code behind a result, which tell a change of behaviour from a move.

Each scene gives a few numbers of about unit size. It runs on the CPU in float32, needs no download,
and is too short for the arena's chaos or for training to magnify a processor's rounding.
"""

import io
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from miralib.arena import VIEW_SIZE, Match
from miralib.codec import Codec
from miralib.config import changed, parse
from miralib.data import record
from miralib.data.rendered import Rendered
from miralib.experiments.evidence import over_seeds_and_clips, pseudo_values
from miralib.experiments.plan import Job
from miralib.files import home
from miralib.fingerprint import fingerprint
from miralib.game import ARENA, TABLE
from miralib.kernels import ops
from miralib.loading import load
from miralib.metrics import action_probe, frechet, pixels, spotter
from miralib.model import Model
from miralib.recipes.matches import make_opening
from miralib.store import read_json, read_tensors, write_json
from miralib.stream import Runtime
from miralib.table import moments, scores
from miralib.training import Recipe, train
from miralib.training.loop import Monitor

TOLERANCE = 0.01
Numbers = tuple[float, ...]
Scene = Callable[[], list[float]]

SIZE = 16, 32
STACK = {"width": 16, "layers": 2, "heads": 2, "kv_heads": 1, "window": 2, "registers": 1}
FIT = {"steps": 3, "batch": 2, "learning_rate": 0.02, "warmup": 1, "decay": 0.5, "muon": True}
STAGE = {"name": "single", "players": 1, "latents": 3, "fit": FIT, "objective": {"ball_weight": 3}}
EXTRACTOR = {"extractor_size": (8, 16), "extractor_patch": 4, "extractor_width": 16}
RECIPE = {
    "data": None,
    "codec": {"decoder": STACK, "size": SIZE, "channels": 8, "place_embedding": True, **EXTRACTOR},
    "codec_stage": {
        "fit": FIT,
        "loss": {"perceptual": "none", "l2_weight": 4, "ball_weight": 4, "car_weight": 2},
        "latents": 2,
    },
    "world": {"stack": STACK | {"modulate_attention": True}, "players": 1, "place_embedding": True},
    "stages": [STAGE],
    "sampling": {"steps": 2, "knee": 0.5, "context_noise": 0.2},
}
PIXELS = {"codec": {"features": "pixels", "extractor_size": (16, 32), "channels": 96}}


def _objective(**options: Any) -> dict[str, Any]:
    return {"stages": [STAGE | {"objective": options}]}


# For each scene: which recipes it stands for, and its changes to the tiny one.
Variant = tuple[Callable[[Recipe], Any], Mapping[str, Any]]
CODECS: dict[str, Variant] = {
    "training a codec": (lambda r: True, {}),
    "an extractor from scratch": (
        lambda r: r.codec.features != "frozen",
        {"codec": {"features": "distilled"}},
    ),
    "a random bottleneck": (
        lambda r: r.codec.bottleneck == "random",
        {"codec": {"bottleneck": "random"}},
    ),
    "a least-squares bottleneck": (
        lambda r: r.codec.bottleneck == "least_squares",
        {"codec": {"bottleneck": "least_squares"}},
    ),
    "a pooled bottleneck": (
        lambda r: r.codec.bottleneck == "pool",
        {"codec": {"bottleneck": "pool", "channels": 16}},
    ),
    "upsampling last": (lambda r: r.codec.upsample_last, {"codec": {"upsample_last": True}}),
    "folded latents": (
        lambda r: r.codec.folds > 1,
        {"codec": {"time_fold": 2, "space_fold": 2, "space_stride": 2}},
    ),
}
WORLDS: dict[str, Variant] = {
    "training a world model": (lambda r: True, {}),
    "training on four views": (
        lambda r: r.world.players > 1,
        {"world": {"players": 4}, "stages": [STAGE, STAGE | {"name": "multi", "players": 4}]},
    ),
    "spoiling views": (
        lambda r: any(stage.objective.spoiled_views for stage in r.stages),
        {
            "world": {"players": 4, "previous": 3},
            "stages": [STAGE | {"players": 4, "objective": {"spoiled_views": 0.5}}],
        },
    ),
    "each view's order of keys": (
        lambda r: r.world.key_order,
        {"world": {"key_order": [[view ^ n for n in range(4)] for view in range(4)]}},
    ),
    "training on its own past": (
        lambda r: any(stage.own_past for stage in r.stages),
        {"world": {"previous": 3}, "stages": [STAGE | {"own_past": 0.5}]},
    ),
    "a loss on the clean latent": (
        lambda r: any(stage.objective.loss_on == "clean" for stage in r.stages),
        _objective(loss_on="clean"),
    ),
    "teacher forcing": (
        lambda r: any(stage.objective.teacher_forcing for stage in r.stages),
        _objective(teacher_forcing=True),
    ),
    "self-distillation": (
        lambda r: any(stage.objective.distil for stage in r.stages),
        {"stages": [STAGE | {"fit": FIT | {"steps": 8}, "objective": {"distil": 0.4}}]},
    ),
    "reading the previous latent": (
        lambda r: r.world.previous,
        {"world": {"previous": 3, "own_keys": True}, **_objective(previous_noise=0.4)},
    ),
    "predicting the clean latent": (
        lambda r: r.world.predict == "clean",
        {"world": {"predict": "clean", "input_rank": 8}},
    ),
}

_alone = threading.Lock()  # a scene seeds torch, and silences the process


def scenes(jobs: Iterable[Job], model: Model, game: str) -> dict[str, Scene]:
    """By name, those of the code that these jobs run."""
    games: dict[str, dict[str, Scene]] = {
        ARENA: {"the arena": _arena, "scoring": _scoring},
        TABLE: {"the table": _table, "scoring on the table": _table_scoring},
    }
    found = games[game]
    for job in jobs:
        arm, recipe = job.arm, job.recipe
        if not arm.control and (recipe is None or arm.codec == "given"):
            found["the given model"] = partial(_given, replace(model, guide=None))
            found["encoding"] = partial(_encoding, model.codec.cfg.normalise_blocks)
        if recipe is None and arm.guide and model.guide:
            found["the guide"] = partial(_given, model)
        if job.further:
            found["training a world model"] = partial(_world, {})
        if recipe and arm.world:
            found |= {name: partial(_world, x) for name, (has, x) in WORLDS.items() if has(recipe)}
        if recipe and recipe.codec_stages and arm.codec != "given":
            found |= {name: partial(_codec, x) for name, (has, x) in CODECS.items() if has(recipe)}
    return found


def rehearse(scene: Scene) -> Numbers:
    """Its numbers, which are kept on disk for as long as its code stays the same."""
    path = home() / "experiments" / "rehearsals" / f"{fingerprint(scene, torch.__version__)}.json"
    with _alone:
        if not path.exists():
            unseen = io.StringIO()
            with (
                torch.random.fork_rng(devices=[]),
                ops.using("torch"),  # the kernels would first have to be compiled
                redirect_stdout(unseen),
                redirect_stderr(unseen),
            ):
                torch.default_generator.manual_seed(0)
                write_json(path, {"numbers": [round(float(x), 4) for x in scene()]})
    return tuple(read_json(path)["numbers"])


def alike(first: Numbers, second: Numbers) -> bool:
    return len(first) == len(second) and np.allclose(first, second, TOLERANCE, TOLERANCE)


def _glance(values: Any, unit: float = 1.0) -> list[float]:
    """Three random projections. A change of the values moves each by about its root mean square."""
    flat = np.asarray(values, float).ravel() / unit
    directions = np.random.RandomState(0).normal(size=(3, len(flat)))  # NumPy never alters it
    return list(directions @ flat / len(flat) ** 0.5)


def _video(frames: np.ndarray) -> list[float]:
    return _glance(frames - 128.0, 64)


def _arena() -> list[float]:
    """A kickoff, and the first second of driving."""
    match = Match(3)
    for _ in range(28):
        match.step()
    clip = record(match, 2, VIEW_SIZE)
    blurred = clip.frames.reshape(4, 2, VIEW_SIZE[0] // 8, 8, -1, 8, 3).mean((3, 5))
    return _video(blurred) + _glance(clip.keys) + _glance(match.bodies(), 1000)


def _scoring() -> list[float]:
    rng = np.random.RandomState(0)
    video = rng.randint(256, size=(1, 16, 4, 7, 3)).astype(np.uint8).repeat(16, 2).repeat(16, 3)
    a, b = rng.normal(size=(2, 8, 6, 4))
    distances = pseudo_values(lambda some: frechet.unpaired(a[some], [b[some]]), len(a))
    found = over_seeds_and_clips(a[:3, :, 0])
    assert found is not None
    pair = video[0, :2], video[0, :2] // 2 + video[0, 2:4] // 8
    return [
        *_glance(pixels.psnr(*pair), 10),
        *_glance(distances),
        *(found.mean, found.margin),
        *_glance(action_probe.shipped_probe().read(video)),
        *_glance(spotter.load_spotter().labels(video[0, :2]) > 0, 10),
    ]


def _table() -> list[float]:
    moment = moments.moment_at(3, 41, 8)
    return _video(moment.video[:, -1]) + _glance(moment.keys) + _glance(moment.truth, 10)


def _table_scoring() -> list[float]:
    """The nudged match, whose errors are small but not none."""
    trials = scores.prediction(moments.nudged, [moments.moment_at(3, 41)], [1])
    found = over_seeds_and_clips(np.random.RandomState(0).normal(size=(3, 6)))
    assert found is not None
    figures = ("players_placed_1s", "players_error_1s", "puck_error_1s", "wrong_keys_cost")
    return [*(scores.by_match(trials[name])[0] for name in figures), found.mean, found.margin]


def _given(model: Model) -> list[float]:
    parts = {name: x for name, x in vars(model).items() if isinstance(x, torch.nn.Module)}
    on_cpu: dict[str, Any] = {name: deepcopy(part).cpu() for name, part in parts.items()}
    return _drive(replace(model, **on_cpu))


def _drive(model: Model) -> list[float]:
    stream = replace(model, runtime=Runtime(kernels="reference")).start(0)
    keys = np.random.RandomState(0).rand(2, model.key_streams, len(model.key_names)) < 0.4
    return [x for held in keys for x in _video(stream.step(held))]


def _world(changes: Mapping[str, Any]) -> list[float]:
    """On pixels, so that no change of the codec's shows here."""
    recipe = changed(changed(parse(Recipe, RECIPE, "the rehearsal"), PIXELS), changes)
    with TemporaryDirectory() as folder:
        losses, model = _losses(recipe, Path(folder), "all"), load(folder, "cpu", "fp32")
    # No result depends on which match a model opens with.
    opening = make_opening(model.codec, Rendered(1, 1), model.players, model.key_streams, 1)
    return losses + _drive(replace(model, opening=opening))


def _codec(changes: Mapping[str, Any]) -> list[float]:
    with TemporaryDirectory() as folder:
        out, recipe = Path(folder) / "run", changed(_with_extractor(Path(folder)), changes)
        losses, codec = _losses(recipe, out, "codec"), Codec(recipe.codec)
        codec.load_state_dict(read_tensors(out / "codec.safetensors")[0])
        return losses + _coded(codec)


def _encoding(normalise_blocks: bool) -> list[float]:
    with TemporaryDirectory() as folder:
        cfg = replace(_with_extractor(Path(folder)).codec, normalise_blocks=normalise_blocks)
        torch.default_generator.manual_seed(0)
        return _coded(Codec(cfg))


@torch.no_grad()
def _coded(codec: Codec) -> list[float]:
    video = np.random.RandomState(0).uniform(-1, 1, (1, 4, *SIZE, 3))
    z = codec.encode(torch.from_numpy(video).float())
    return _glance(z / z.std()) + _glance(codec.decode(z / z.std()), 0.25)


def _losses(recipe: Recipe, out: Path, part: Any) -> list[float]:
    data = Rendered(1, 1, 0, SIZE, workers=1)
    histories = train(recipe, out, part, data, None, "cpu", "fp32", monitor=Monitor(bar=False))
    rows = [row for history in histories.values() for row in history]
    return [row["loss"] if "loss" in row else row["distillation"] ** 0.5 for row in rows]


def _with_extractor(folder: Path) -> Recipe:
    """The tiny recipe, on a DINOv2 with random weights that is saved in `folder`."""
    from transformers import Dinov2Config, Dinov2Model  # slow to import

    shape = Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=16
    )
    network, rng = Dinov2Model(shape), np.random.RandomState(0)
    for weight in network.parameters():
        weight.data = torch.from_numpy(rng.normal(weight.ndim == 1, 0.2, weight.shape)).float()
    network.save_pretrained(folder)
    return changed(parse(Recipe, RECIPE, "the rehearsal"), {"codec": {"extractor": str(folder)}})
