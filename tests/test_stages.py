"""A run that is stopped by its time limit, or carried to another machine as its stage files."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import tiny
import torch

import miralib
from miralib.arena import Match
from miralib.cli import main
from miralib.codec import to_uint8
from miralib.config import changed
from miralib.data import generate, record
from miralib.data.rendered import Rendered
from miralib.errors import MiraError
from miralib.formats import CHECKPOINT
from miralib.guide import truth
from miralib.guide.sketch import with_sketch
from miralib.store import read_json, read_tensors
from miralib.training import latents, load_recipe, train
from miralib.training.clips import Clips
from miralib.training.identity import weights_identity
from miralib.training.latents import Latents, cache_latents
from miralib.training.loop import OutOfTime
from miralib.training.optimiser import FitConfig
from miralib.training.stages import Stage, remainder
from miralib.world import WorldModel

pytestmark = pytest.mark.usefixtures("home")
CPU = torch.device("cpu")
INSTANT = 1e-9  # minutes: time for one step, or for one match's latents


@pytest.fixture(scope="module", autouse=True)
def one_core():
    """Starting workers would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("miralib.data.rendered.cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def recipe(dino):
    data = {"matches": 2, "seconds": 1, "render": True}
    return changed(load_recipe("smoke"), tiny.recipe(dino) | {"data": data})


def go(recipe, out, **rest):
    return train(recipe, out, device="cpu", precision="fp32", **rest)


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(tmp_path_factory.mktemp("home")))
        go(recipe, out)
    return out


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def carry(source, target, *names):
    (target / "stages").mkdir(parents=True)
    for name in names:
        shutil.copy(source / "stages" / f"{name}.safetensors", target / "stages")
    return target


def steps(out, name):
    return [row["step"] for row in read_json(out / "history" / f"{name}.json")["steps"]]


def test_a_run_with_no_time_makes_progress_and_ends_as_an_unbroken_one(recipe, whole, tmp_path):
    stops = []
    for _ in range(10):
        try:
            go(recipe, tmp_path / "out", minutes=INSTANT)
            break
        except OutOfTime as stop:
            stops.append(str(stop).removeprefix("Out of time "))
    at = [f"at step {n} of 3 in {name}." for name in ("codec", "single", "multi") for n in (1, 2)]
    assert stops == [*at[:2], "with 1 of 2 files of latents made.", *at[2:]]
    assert weights(tmp_path / "out") == weights(whole)


@pytest.mark.parametrize("names", [["codec"], ["codec", "single"]])
def test_finished_stages_alone_give_the_same_model(recipe, whole, tmp_path, names):
    out = carry(whole, tmp_path / "out", *names)
    go(recipe, out)
    assert weights(out) == weights(whole)
    assert not {path.stem for path in (out / "checkpoints").iterdir()} & {*names}


def test_the_codec_and_the_last_stage_make_the_model_with_no_data(recipe, whole, tmp_path, home):
    out = carry(whole, tmp_path / "out", "codec", "multi")
    assert list(go(recipe, out)) == ["codec", "multi"] and steps(out, "multi") == [1, 2, 3]
    assert weights(out) == weights(whole) and not home.exists()
    stored, _ = read_tensors(out / "stages" / "multi.safetensors", CHECKPOINT)
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16, torch.uint8}


def test_checkpoints_alone_give_the_same_model(recipe, whole, tmp_path):
    shutil.copytree(whole / "checkpoints", tmp_path / "out/checkpoints")
    assert go(recipe, tmp_path / "out")["multi"] == read_json(whole / "history/multi.json")["steps"]
    assert weights(tmp_path / "out") == weights(whole)
    single = WorldModel(changed(recipe.world, {"players": 1}), recipe.codec)
    stored, _ = read_tensors(whole / "stages/single.safetensors", CHECKPOINT)
    single.load_state_dict({name: stored[f"weights/{name}"] for name in single.state_dict()})
    assert read_tensors(whole / "checkpoints/multi.safetensors", CHECKPOINT)[1][
        "start"
    ] == weights_identity(single)


@pytest.mark.parametrize("name, done", [("codec", []), ("multi", ["codec", "single"])])
def test_an_unfinished_stage_goes_on_from_its_weights(recipe, whole, tmp_path, capsys, name, done):
    first = carry(whole, tmp_path / "first", *done)
    with pytest.raises(OutOfTime, match=f"step 1 of 3 in {name}"):
        for _ in range(2):  # the first call may have time for latents alone
            try:
                go(recipe, first, minutes=INSTANT)
            except OutOfTime as stop:
                if "latents" not in str(stop):
                    raise
    second, third = (carry(first, tmp_path / n, *{"codec", name}) for n in ("second", "third"))
    with pytest.raises(OutOfTime, match=f"step 2 of 3 in {name}"):
        go(recipe, second, minutes=INSTANT)
    assert f"{name!r} goes on from its weights after step 1" in capsys.readouterr().out
    before, after = (
        read_tensors(x / "stages" / f"{name}.safetensors", CHECKPOINT)[0] for x in (first, second)
    )
    moved = max((before[k] - after[k]).abs().max() for k in before if k.endswith(".weight"))
    assert 0 < moved < 0.05  # one update, and not new weights
    go(recipe, second)
    go(recipe, third)
    assert weights(second) == weights(third) and steps(second, name) == [1, 2, 3]
    assert miralib.load(second).start().step(np.zeros((4, 9))).shape == (4, 2, *tiny.SIZE, 3)


@pytest.mark.parametrize("done", [1, 40, 41, 77, 99])
@pytest.mark.parametrize("decay", [0, 0.6])
def test_the_rest_of_a_stage_keeps_its_learning_rates(done, decay):
    cfg = FitConfig(steps=100, batch=1, warmup=0, decay=decay, final_rate=0.15)
    rest = remainder(cfg, done)
    rates = [rest.learning_rate * rest.schedule(step) for step in range(rest.steps)]
    assert rates == pytest.approx([cfg.learning_rate * cfg.schedule(n) for n in range(done, 100)])
    assert rest.seed != cfg.seed and remainder(cfg, 0) == cfg


def test_stage_files_of_another_run_are_refused_and_kept(recipe, whole, tmp_path):
    out = carry(whole, tmp_path / "out", "codec", "multi")
    single, multi = (asdict(stage) for stage in recipe.stages)
    for changes, cause in [
        ({"data": {"seed": 1}}, "data was"),
        ({"stages": [single | {"latents": 3}, multi]}, "before.single.latents was 2"),
        ({"stages": [single, multi | {"name": "new"}, multi]}, "order was"),
    ]:
        with pytest.raises(MiraError, match=cause):
            go(changed(recipe, changes), out)
    with pytest.raises(MiraError, match="needs its codec"):
        go(recipe, carry(whole, tmp_path / "lone", "multi"))
    assert weights(out / "stages").items() <= weights(whole / "stages").items()
    cut = out / "stages" / "multi.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(MiraError, match="multi.safetensors is missing, damaged"):
        go(recipe, out)


def test_only_the_matches_that_some_stage_reads_are_encoded(recipe, tmp_path, home):
    limited = [asdict(stage) | {"matches": 1} for stage in recipe.stages]
    go(changed(recipe, {"stages": limited}), tmp_path / "out")
    assert [path.name for path in home.rglob("*.safetensors")] == ["000000-000000.safetensors"]


def test_the_command_says_to_run_it_again(dino, tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny.recipe(dino)))
    command = f"train --scale smoke --recipe {tmp_path}/tiny.json --out {tmp_path}/out".split()
    for flags, cause in [("--minutes 0", "minutes must"), ("--render --data x", "--render needs")]:
        with pytest.raises(SystemExit, match=cause):
            main([*command, *flags.split()])
    assert not (tmp_path / "out").exists()
    with pytest.raises(SystemExit) as stop:
        main([*command, "--render", "--minutes", str(INSTANT)])
    assert stop.value.code == 75 and "Run the same command again" in capsys.readouterr().out


def test_the_gpu_recipe_makes_a_model_of_the_shipped_shapes_in_small_files():
    gpu, shipped = load_recipe("gpu"), load_recipe("shipped")
    assert gpu.codec == changed(shipped.codec, {"normalise_blocks": True})
    assert (gpu.world, gpu.sampling) == (shipped.world, shipped.sampling)
    assert gpu.data.render and gpu.guide.networks == shipped.guide.networks
    with torch.device("meta"):
        world = with_sketch(WorldModel(gpu.world, gpu.codec), gpu.guide.sketch)
        values = sum(x.numel() for x in world.state_dict().values())
    for stage in gpu.stages:  # 16-bit weights, and a row of history for each step
        assert 2 * values + 150 * stage.fit.steps < 16 * 2**20


# Batches


def test_a_rendered_codec_batch_is_real_clips_and_a_function_of_its_step():
    data = Rendered(2, 2.25, size=tiny.SIZE)
    a, b = (Clips(data, tiny.CODEC, 4, 6, 100, 0) for _ in range(2))
    batches = {step: a(step) for step in (0, 1, a.lifetime)}
    assert all(all(map(torch.equal, b(step), batches[step])) for step in reversed(batches))
    real = {
        clip.frames[p, t : t + 4].tobytes() + clip.masks[p, t : t + 4].tobytes(): p
        for clip in (record(Match(match.seed), 45, tiny.SIZE) for match in data.matches)
        for p in range(4)
        for t in range(42)
    }
    views = {
        real[frames.tobytes() + mask.tobytes()]
        for pixels, masks in batches.values()
        for frames, mask in zip(to_uint8(pixels).numpy(), masks.numpy(), strict=True)
    }
    assert views == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def goal(tmp_path_factory):
    """A match with a replay, rendered and as a dataset."""
    same = {"matches": 1, "seconds": 9, "seed": 8, "size": tiny.SIZE}
    return Rendered(**same), generate(tmp_path_factory.mktemp("goal"), **same)


def test_rendered_latents_have_the_keys_balls_and_replays_of_generated_ones(goal, dino):
    codec = tiny.codec(extractor=dino)
    ours, theirs = (read_tensors(cache_latents(codec, data)[0])[0] for data in goal)
    for name in ("keys", "ball", "replay"):
        assert ours[name].any() and torch.equal(ours[name], theirs[name])
    error = (ours["z"] - theirs["z"]).float().abs().mean()
    assert 0 < error < 0.5 * (ours["z"][1:] - theirs["z"][:-1]).float().abs().mean()


@pytest.mark.parametrize("players", [1, 4])
def test_latents_that_do_not_fit_in_memory_give_the_same_batches(dino, monkeypatch, players):
    files = cache_latents(
        tiny.codec(extractor=dino), Rendered(2, 9, 8, tiny.SIZE), states=truth.states
    )
    opened, safe_open = [], latents.safe_open
    monkeypatch.setattr(latents, "safe_open", lambda *a: opened.append(a) or safe_open(*a))

    def sample():
        source = Latents(files, players, 3, True)
        source.sample(1, CPU)
        opened.clear()
        torch.manual_seed(0)
        parts = [*source.sample(100, CPU), *source.sample(5, CPU, length=1)]
        return [part for part in parts if part is not None], len(opened)

    held, quick = sample()
    monkeypatch.setattr(latents, "HELD_BYTES", 0)
    mapped, slow = sample()
    assert all(map(torch.equal, held, mapped)) and (quick, slow) == (0, 105)


def test_of_two_runs_at_one_stage_one_trains_it_and_both_get_its_weights(tmp_path):
    stage, trained = Stage(tmp_path, "shared", FitConfig(steps=1, batch=1), {}), []

    def run(net):
        def steps(cfg):
            trained.append(net)
            time.sleep(0.2)  # so that the other comes meanwhile
            return [{"step": 1}]

        return stage.run(net, steps)

    nets = [torch.nn.Linear(2, 2) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, nets)) == [[{"step": 1}]] * 2
    assert len(trained) == 1 and nets[0].weight.equal(nets[1].weight)
