"""A size that could never run is refused at once, before anything is built."""

import json
from dataclasses import asdict

import pytest
import tiny
import torch

from miralib import MiraError, cli, limits, load
from miralib.codec import Codec
from miralib.config import changed, parse
from miralib.recipes.recipe import NAMES, Recipe, changed_recipe
from miralib.training import load_recipe, train
from miralib.world import WorldModel

pytestmark = pytest.mark.usefixtures("home", "seeded")
# These cost no memory, and no time that a user has not asked for.
FREE = {"seed", "warmup", "blocks"}


def with_each_integer_huge(value, name=""):
    """Copies of JSON values, each with one whole number made a billion, and that one's name."""
    if type(value) is int and name not in FREE:
        yield name, 10**9
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from ((n, value | {key: x}) for n, x in with_each_integer_huge(part, key))
    elif isinstance(value, tuple):
        for place, part in enumerate(value):
            for found, x in with_each_integer_huge(part, name):
                yield found, (*value[:place], x, *value[place + 1 :])


def test_every_whole_number_of_a_recipe_has_a_limit():
    cases = list(with_each_integer_huge(asdict(load_recipe("shipped"))))
    assert len(cases) > 80
    for name, settings in cases:
        with pytest.raises(MiraError, match=name):
            parse(Recipe, settings, "mine.json")


def stack(**sizes):
    return {"world": {"stack": sizes}}


@pytest.mark.parametrize(
    "changes, cause",
    [
        (stack(width=1048576), "width: .* 16384"),
        (stack(mlp=1e9), "mlp: .* 64"),
        ({"data": {"seconds": 1e12}}, "seconds: .* 3600"),
        (stack(width=16384, layers=256), "world model's weights come to"),
        ({"codec": {"decoder": {"width": 16000, "layers": 256}}}, "codec's weights come to"),
        ({"codec": {"size": [4096] * 2, "extractor_size": [7168] * 2}}, "tokens of a latent"),
        (stack(width=2048, layers=64, window=4096, time_every=1), "stream's windows"),
        ({"stages": {"*": {"latents": 4096, "fit": {"batch": 4096}}}}, "tokens of a batch"),
        ({"codec_stage": {"latents": 4096, "fit": {"batch": 4096}}}, "pixels of a batch"),
        ({"stages": {"finish": {"critic": {"width": 16384, "layers": 256}}}}, "its weights"),
        ({"guide": {"networks": {"reader": {"width": 16384, "layers": 256}}}}, "its weights"),
        ({"guide": {"driver": {"latents": 4096, "fit": {"batch": 65536}}}}, "batch in 'driver'"),
    ],
)
def test_sizes_and_their_products_are_limited(changes, cause):
    with pytest.raises(MiraError, match=cause):
        changed_recipe(load_recipe("shipped"), changes)


def test_a_model_of_twice_the_papers_depth_and_batch_is_allowed():
    larger = stack(layers=32, window=78) | {"stages": {"*": {"fit": {"batch": 64}}}}
    assert changed_recipe(load_recipe("paper"), larger).world.stack.layers == 32


@pytest.mark.parametrize("scale", NAMES)
def test_the_estimates_of_weights_are_lower_bounds_and_near(scale):
    recipe = load_recipe(scale)
    with torch.device("meta"):
        codec, world = Codec(recipe.codec), WorldModel(recipe.world, recipe.codec)
    for net, estimate in (
        (codec, limits.codec_weights(recipe.codec)),
        (world, limits.world_weights(recipe.world, recipe.codec)),
    ):
        assert 0.3 < estimate / sum(p.numel() for p in net.parameters()) <= 1


@pytest.fixture
def nothing_is_built(monkeypatch):
    def build(*args, **options):
        raise AssertionError("a network was built")

    return lambda: monkeypatch.setattr(torch.nn.Module, "__init__", build)


@pytest.mark.parametrize(
    "changes, cause",
    [
        (stack(layers=10**8), "layers: .* 256"),
        ({"sampling": {"steps": 10**9}}, "sampling.steps: .* 1024"),
        (stack(width=16384, layers=256), "weights come to"),
        (stack(width=4096, layers=16), "world.safetensors do not fit"),
    ],
)
def test_a_slip_in_model_json_builds_nothing(tmp_path, nothing_is_built, changes, cause):
    tiny.model().save(tmp_path)
    settings = json.loads((tmp_path / "model.json").read_text())
    for part, edits in changes.items():
        target = settings[part]["stack"] if part == "world" else settings[part]
        target.update(edits.get("stack", edits))
    (tmp_path / "model.json").write_text(json.dumps(settings))
    nothing_is_built()
    with pytest.raises(MiraError, match=cause):
        load(tmp_path, "cpu")


def test_what_cannot_fit_this_machine_is_refused(tmp_path, monkeypatch, nothing_is_built):
    monkeypatch.setattr(limits, "memory", lambda device: 16e9)
    nothing_is_built()
    for recipe, stage in (
        (changed(load_recipe("cpu"), stack(width=4096, layers=16)), "single"),
        (changed(load_recipe("cpu"), {"codec_stage": {"fit": {"batch": 65536}}}), "codec"),
    ):
        with pytest.raises(MiraError, match=f"stage '{stage}' needs .* GB or more.* has 16.0 GB"):
            train(recipe, tmp_path / "out", device="cpu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line, cause",
    [
        ("evaluate model --seconds 1e12", "seconds may be 86,400 at most"),
        ("evaluate model --clips 900000", "clips may be 10,000 at most"),
        ("evaluate model --matches 900000", "matches may be 10,000 at most"),
        ("evaluate model --rollouts 900000", "rollouts may be 10,000 at most"),
        ("evaluate model --matches 10000 --only objects", "needs .* GB or more"),
        ("rollout a.mp4 --model model --seconds 1e12", "seconds may be 86,400 at most"),
        (f"rollout a.mp4 --model model --seed {10**30}", "seed may be"),
        ("bench model --steps 1000000000", "steps may be 100,000 at most"),
        ("serve model --port 0 --guests 1000000000", "guests may be 1,000 at most"),
        ("generate data --matches 5000 --workers 5000", "workers may be 1,024 at most"),
        (f"generate data --seed {10**30}", "seed may be"),
    ],
)
def test_a_commands_arguments_are_limited(tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "memory", lambda device: 4e9)
    tiny.model().save("model")
    with pytest.raises(SystemExit, match=f"^miralib: .*{cause}"):
        cli.main(line.split())


def test_a_failed_allocation_is_one_line_and_another_fault_is_not_hidden(monkeypatch):
    monkeypatch.setattr("miralib.classroom.fetch", lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="^miralib: Out of memory"):
        cli.main(["fetch"])
    monkeypatch.setattr("miralib.classroom.fetch", lambda _: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="size of tensor"):
        cli.main(["fetch"])
