import json
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import miralib
from miralib.arena import Event, Match
from miralib.codec import Codec, to_pixels, to_uint8
from miralib.config import changed, parse
from miralib.data import generate, open_dataset, record
from miralib.errors import MiraError
from miralib.files import PACKAGE
from miralib.formats import CHECKPOINT
from miralib.labels import BALL_LABEL
from miralib.model import load_weights
from miralib.recipes import NAMES
from miralib.recipes.matches import make_opening
from miralib.store import read_tensors, write_tensors
from miralib.training import Recipe, clips, latents, load_recipe, loop, optimiser, train
from miralib.training.clips import Clips
from miralib.training.codec import train_codec
from miralib.training.identity import data_identity
from miralib.training.latents import Latents, cache_latents
from miralib.training.loop import Monitor, OutOfTime, fit
from miralib.training.optimiser import FitConfig, Muon, optimisers, orthogonalise
from miralib.training.world import train_world
from miralib.world import WorldModel

pytestmark = pytest.mark.usefixtures("seeded", "home")
CPU = torch.device("cpu")
FIT = FitConfig(steps=20, batch=8, learning_rate=0.05, warmup=3, decay=0.5, weight_decay=0.1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), 2, 2.25, size=tiny.SIZE, workers=1)


@pytest.fixture(scope="module")
def recipe(dino):
    return changed(load_recipe("smoke"), tiny.recipe(dino))


@pytest.fixture(scope="module")
def trained(recipe, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(tmp_path_factory.mktemp("home")))
        train(recipe, out, data=data.path, device="cpu", precision="fp32")
    return out


@pytest.fixture
def go(recipe, data, tmp_path):
    """Train the tiny recipe into `tmp_path / "out"`."""

    def go(changes=None, **rest):
        given = {"out": tmp_path / "out", "data": data.path, "device": "cpu", "precision": "fp32"}
        return train(changed(recipe, changes or {}), **given | rest)

    return go


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


# The loop


def toy(stop=None):
    """A regression on random batches, which is interrupted at step `stop`."""
    torch.manual_seed(0)
    model, steps = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), []

    def loss(step):
        if step == stop:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.randn(32, 3)
        value = (model(x) - x[:, :1]).square().mean()
        return value, {"loss": value.item(), "x": x[0, 0].item()}

    return model, loss, steps


def untimed(history):
    return [{name: x for name, x in row.items() if name != "seconds"} for row in history]


@pytest.mark.parametrize("muon", [False, True])
def test_ten_steps_a_stop_and_ten_more_are_twenty_steps(tmp_path, monkeypatch, muon):
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    cfg, path = changed(FIT, {"muon": muon}), tmp_path / "toy.safetensors"
    whole, loss, _ = toy()
    history = fit(whole, loss, cfg)
    assert history[-1]["loss"] < 0.5 * history[0]["loss"]
    assert len({row["x"] for row in history}) == 20  # a new batch for each step
    with pytest.raises(KeyboardInterrupt):
        fit(*toy(stop=10)[:2], cfg, path)
    for left in (range(10, 20), []):
        model, loss, steps = toy()
        assert untimed(fit(tiny.randomised(model), loss, cfg, path)) == untimed(history)
        assert steps == list(left) and tiny.same_weights(model, whole)


def test_a_checkpoint_from_before_there_were_shards_resumes(tmp_path):
    """The file is the toy's first ten steps, as miralib 0.1.0 wrote them."""
    path = Path(shutil.copy(Path(__file__).parent / "toy-0.1.0.safetensors", tmp_path))
    cfg, (whole, loss, _) = changed(FIT, {"muon": True}), toy()
    history = fit(whole, loss, cfg)
    model, loss, steps = toy()
    resumed = fit(tiny.randomised(model), loss, cfg, path)
    assert steps == list(range(10, 20))
    assert [row["loss"] for row in resumed] == pytest.approx([r["loss"] for r in history], 1e-3)
    assert all(map(tiny.close, model.parameters(), whole.parameters()))


def test_fit_trains_a_network_with_batch_norm():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    fit(model, lambda _: (model(torch.randn(4, 2))[0].sum(), {}), FIT)
    assert model[1].num_batches_tracked == FIT.steps and model[1].running_mean.any()


def test_a_run_that_is_always_out_of_time_gains_a_step_each_try(tmp_path):
    cfg, path = changed(FIT, {"steps": 3}), tmp_path / "toy.safetensors"
    whole, loss, _ = toy()
    history, late = fit(whole, loss, cfg), Monitor(deadline=0)
    for step in (1, 2):
        with pytest.raises(OutOfTime, match=f"step {step} of 3 in toy"):
            fit(*toy()[:2], cfg, path, monitor=late)
    model, loss, steps = toy()
    assert untimed(fit(model, loss, cfg, path, monitor=late)) == untimed(history)
    assert steps == [2] and tiny.same_weights(model, whole)


def test_reports_are_read_in_bulk_and_reach_the_history_as_numbers(monkeypatch):
    read, sizes, (model, loss, _) = loop._read, [], toy()
    monkeypatch.setattr(loop, "READ_SECONDS", 1000)
    monkeypatch.setattr(loop, "_read", lambda new, old: sizes.append(len(new)) or read(new, old))
    history = fit(model, lambda n: (loss(n)[0], {"a": torch.tensor(n), f"b{n % 2}": n / 3}), FIT)
    wanted = [{"a": n, f"b{n % 2}": n / 3, "step": n + 1} for n in range(20)]
    assert json.loads(json.dumps(untimed(history))) == wanted and sizes == [1, 19]


def test_the_model_is_left_with_the_moving_average_of_its_weights(tmp_path):
    (model, loss, _), seen = toy(), []

    def watched(step):
        seen.append(model[0].weight.detach().clone())
        return loss(step)

    fit(model, watched, changed(FIT, {"ema": 0.5}), tmp_path / "toy.safetensors")
    last = read_tensors(tmp_path / "toy.safetensors", CHECKPOINT)[0]["weights/0.weight"]
    average = seen[0]
    for step, weight in enumerate([*seen[1:], last]):
        memory = min(0.5, (1 + step) / (10 + step))
        average = memory * average + (1 - memory) * weight
    assert tiny.close(model[0].weight, average) and tiny.apart(average, last)


def test_a_checkpoint_with_other_settings_is_refused_and_kept(tmp_path):
    path, cfg = tmp_path / "toy.safetensors", changed(FIT, {"steps": 2})
    fit(*toy()[:2], cfg, path, {"data": "a"})
    saved = path.read_bytes()
    with pytest.raises(MiraError, match="fit.steps was 2, and is now 20; data was a, and is now b"):
        fit(*toy()[:2], FIT, path, {"data": "b"})
    assert len(fit(*toy()[:2], cfg, path, {"data": "a", "added later": 1})) == 2
    assert path.read_bytes() == saved
    path.write_bytes(saved[:-5])
    with pytest.raises(MiraError, match="toy.safetensors is missing, damaged"):
        fit(*toy()[:2], cfg, path, {"data": "a"})


def test_divergence_stops_the_run_and_spares_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    (model, loss, _), path = toy(), tmp_path / "toy.safetensors"
    with pytest.raises(MiraError, match="diverged at step 3"):
        fit(model, lambda step: (loss(step)[0] * (math.nan if step == 3 else 1), {}), FIT, path)
    assert all(x.isfinite().all() for x in read_tensors(path, CHECKPOINT)[0].values())


def test_the_rate_warms_up_holds_and_falls():
    cfg = FitConfig(steps=10, batch=1, learning_rate=2, warmup=3, decay=0.4, final_rate=0.2)
    wanted = [0.5, 1, 1.5, 2, 2, 2, 2, 1.6, 1.2, 0.8]
    assert [2 * cfg.schedule(step) for step in range(10)] == pytest.approx(wanted)
    assert changed(cfg, {"decay": 0}).schedule(9) == 1


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalising_keeps_directions_and_evens_out_their_sizes(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = u.T @ orthogonalise(u * torch.logspace(0, 1.5, 8) @ v) @ v.T
    assert tiny.close(sizes, sizes.diag().diag())
    assert 0.6 < sizes.diag().min() and sizes.max() < 1.3


@pytest.mark.parametrize("momentum", [0.5, 0.95])
def test_muon_follows_pytorchs(momentum):
    cfg = FitConfig(steps=4, batch=1, learning_rate=0.1, weight_decay=0.1, momentum=momentum)
    start = torch.randn(8, 12)
    ours, theirs = (nn.Parameter(start.clone()) for _ in range(2))
    solvers = (
        Muon([ours], cfg, torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.1, momentum, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        ours.grad = torch.randn(8, 12)
        theirs.grad = ours.grad.clone()
        for solver in solvers:
            solver.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # theirs works in bfloat16


@pytest.mark.parametrize("most", [200, 2**26])
def test_muon_treats_stacked_matrices_as_it_treats_each_alone(monkeypatch, most):
    monkeypatch.setattr(optimiser, "STACK_VALUES", most)
    starts = [torch.randn(shape) for shape in [(8, 12), (12, 8)] * 3]
    together, apart = ([nn.Parameter(x.clone()) for x in starts] for _ in range(2))
    solvers = [Muon(matrices, FIT, torch.float32) for matrices in [together, *zip(apart)]]
    for _ in range(2):
        for size, (a, b) in enumerate(zip(together, apart, strict=True)):
            a.grad = b.grad = 10**size * torch.randn_like(a)
        for solver in solvers:
            solver.step()
    assert all(map(tiny.close, together, apart)) and all(map(tiny.apart, together, starts))


def test_given_solvers_keep_their_own_rates_and_follow_the_schedule():
    model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
    solvers = [torch.optim.SGD([p], rate) for p, rate in zip(model, (1, 10), strict=True)]
    cfg = FitConfig(steps=2, batch=1, warmup=1, ema=0, clip_norm=9)
    fit(model, lambda step: (-sum(model), {}), cfg, solvers=solvers)
    assert [p.item() for p in model] == [1.5, 15]


@pytest.mark.parametrize("muon", [False, True])
def test_each_weight_has_one_optimiser_and_only_matrices_decay(muon):
    model = tiny.world(**tiny.EXTRAS)
    names = {p: name for name, p in model.named_parameters()}
    found = [
        (names[p], type(solver), group["weight_decay"])
        for solver in optimisers(model, changed(FIT, {"muon": muon}), torch.float32)
        for group in solver.param_groups
        for p in group["params"]
    ]
    assert sorted(name for name, _, _ in found) == sorted(names.values())
    for name, kind, decay in found:
        assert (decay > 0) == name.endswith(".weight")
        assert (kind is Muon) == (muon and decay > 0 and name != "head.weight")


# Batches


def test_a_codec_batch_is_real_clips_and_a_function_of_its_step(data, monkeypatch):
    monkeypatch.setattr(clips, "POOL_BYTES", 0)
    a, b, other = (Clips(data, tiny.CODEC, 4, 2, 100, seed) for seed in (0, 0, 1))
    late = a.lifetime + 1
    batches = [a(step) for step in range(late + 1)]
    for step in (late, 1):
        assert all(map(torch.equal, b(step), batches[step]))
    assert not torch.equal(other(1)[0], batches[1][0])
    assert len({pixels.numpy().tobytes() for pixels, _ in batches}) > late / 2
    whole = [data.clip(match, 0, 45) for match in range(2)]
    real = {
        clip.frames[p, t : t + 4].tobytes() + clip.masks[p, t : t + 4].tobytes()
        for clip in whole
        for p in range(4)
        for t in range(42)
    }
    for pixels, masks in batches:
        for frames, mask in zip(to_uint8(pixels).numpy(), masks.numpy(), strict=True):
            assert frames.tobytes() + mask.tobytes() in real


def test_data_that_does_not_suit_the_codec_is_refused(data):
    with pytest.raises(MiraError, match="the 46 frames that a clip needs"):
        Clips(data, tiny.CODEC, 46, 1, 1, 0)
    with pytest.raises(MiraError, match="20 fps, not 30"):
        Clips(data, changed(tiny.CODEC, {"fps": 30}), 2, 1, 1, 0)
    with pytest.raises(MiraError, match="20 fps, not 30"):
        cache_latents(tiny.codec(fps=30), data)


def test_cached_latents_are_the_encoded_match(data, dino, monkeypatch):
    monkeypatch.setattr(latents, "PIECE", 8)
    codec, clip = tiny.codec(extractor=dino), data.clip(1, 0, 44)
    cached, _ = read_tensors(cache_latents(codec, data)[1])
    z = codec.encode(to_pixels(torch.from_numpy(clip.frames))).transpose(0, 1)
    assert torch.allclose(cached["z"].float(), z, atol=0.01) and not cached["replay"].any()
    ball = (clip.masks == BALL_LABEL).reshape(4, 22, 2, 2, 8, 3, 8).any((2, 4, 6))
    assert ball.any() and np.array_equal(cached["ball"], ball.swapaxes(0, 1))


def test_training_and_the_stream_give_each_latent_the_same_two_rows(data, dino):
    model, clip, told = tiny.model(dino, steps=1), data.clip(0, 0, 44), {}
    trained_on = read_tensors(cache_latents(model.codec, data)[0])[0]["keys"]
    assert (trained_on[:, :, 0] != trained_on[:, :, 1]).any()
    for k in range(1, 22):  # latent k holds frames 2k and 2k + 1
        assert np.array_equal(trained_on[k], clip.keys[:, 2 * k - 1 : 2 * k + 1])

    def listen(_, args, rest):
        for k, rows in enumerate(rest["keys"][0], int(rest["cache"].position)):
            assert torch.equal(told.setdefault(k, rows), rows)  # in every pass over that latent

    model.world.register_forward_pre_hook(listen, with_kwargs=True)
    for primed in (10, 24):
        told.clear()
        stream = model.stream(clip.frames[:, :primed], clip.keys[:, :primed])
        for t in range(primed, 44, 2):
            stream.step(clip.keys[:, t - 1 : t + 1])
        assert len(told) > (44 - primed) / 2
        assert torch.equal(torch.stack(list(told.values())), trained_on[-len(told) :])


def test_latents_are_cached_once_for_each_codec_and_dataset(data, dino, tmp_path, home):
    codec = tiny.codec(extractor=dino)
    files = cache_latents(codec, data)
    kept, lost = files[0].stat(), files[1].read_bytes()
    files[1].unlink()
    assert (
        cache_latents(codec, open_dataset(shutil.copytree(data.path, tmp_path / "copy"))) == files
    )
    assert files[0].stat().st_ino == kept.st_ino and files[1].read_bytes() == lost
    codec.latent_std *= 2
    assert not {*cache_latents(codec, data)} & {*files} and home in files[0].parents
    assert data_identity(data) != data_identity(open_dataset())


def test_a_stage_can_learn_from_the_first_matches_alone(recipe, data, dino):
    files = cache_latents(tiny.codec(extractor=dino), data)

    def trained_on(files, matches):
        torch.manual_seed(0)
        model = WorldModel(recipe.world, recipe.codec)
        train_world(model, files, changed(recipe.stages[-1], {"matches": matches}))
        return model

    limited = trained_on(files, 1)
    assert tiny.same_weights(limited, trained_on(files[:1], None))
    assert not tiny.same_weights(limited, trained_on(files, None))


def test_the_latents_of_a_replay_are_marked(data, dino, monkeypatch):
    events = [Event("GoalScored", 4), Event("GoalReplayStarted", 10), Event("GoalReplayEnded", 16)]
    events += [Event("GoalReplayStarted", 41)]
    monkeypatch.setattr(type(data.matches[0]), "events", lambda self: events)
    cached, _ = read_tensors(cache_latents(tiny.codec(extractor=dino), data)[0])
    assert cached["replay"].nonzero()[:, 0].tolist() == [5, 6, 7, 20, 21]


@pytest.fixture
def numbered(tmp_path):
    """Three files whose latents hold 100 * file + 10 * view + time. Times 3 and 4 are a replay."""
    for file, length in enumerate([7, 2, 3]):
        z = (100 * file + 10 * torch.arange(4) + torch.arange(length)[:, None]).view(-1, 4, 1, 1, 1)
        replay = torch.isin(torch.arange(length), torch.tensor([3, 4]))
        keys = (z[..., 0] % 2 == 1).expand(-1, -1, 2, 9)
        tensors = {"z": z.half(), "keys": keys, "ball": z[..., 0] % 3 == 0, "replay": replay}
        write_tensors(tmp_path / f"{file}.latents", tensors)
    return sorted(tmp_path.glob("*.latents"))


@pytest.mark.parametrize("players", [1, 4])
@pytest.mark.parametrize(
    "skip, times",
    [(False, [(t, t + 1, t + 2) for t in range(5)]), (True, [(0, 1, 2), (1, 2, 5), (2, 5, 6)])],
)
def test_world_batches_hold_every_clip_and_nothing_else(numbered, players, skip, times):
    batch = Latents(numbered, players, 2, skip).sample(200, CPU)
    found = torch.cat([batch.before, batch.z], 1)[..., 0, 0, 0]
    assert found.shape == (200, 3, players) and (found.diff(dim=2) == 10).all()
    views = range(0, 40, 10) if players == 1 else [0]
    wanted = {tuple(t + v for t in clip) for clip in [*times, (200, 201, 202)] for v in views}
    assert {tuple(clip) for clip in found[..., 0].tolist()} == wanted
    assert torch.equal(batch.keys[..., 0, 0], found[:, 1:] % 2 == 1)
    assert torch.equal(batch.ball[..., 0, 0], found[:, 1:] % 3 == 0)


@pytest.mark.parametrize("room", [0, 2**30])
def test_one_view_can_have_every_players_keys_with_its_own_first(tmp_path, monkeypatch, room):
    monkeypatch.setattr(latents, "HELD_BYTES", room)
    z = torch.arange(4.0).view(1, 4, 1, 1, 1).expand(3, -1, -1, -1, -1)
    keys = torch.eye(4, 9, dtype=torch.bool)[None, :, None].expand(3, -1, 2, -1)
    tensors = {"z": z, "keys": keys, "ball": z[..., 0] > 0, "replay": torch.zeros(3).bool()}
    write_tensors(tmp_path / "0.latents", tensors)

    def clips(**changes):
        world = replace(tiny.WORLD, players=1, **changes)
        return Latents([tmp_path / "0.latents"], 1, 2, False, world)

    in_turn = [[(view + n) % 4 for n in range(4)] for view in range(4)]
    by_role = [[view ^ n for n in range(4)] for view in range(4)]
    for latent_clips, order in (clips(other_keys=3), in_turn), (clips(key_order=by_role), by_role):
        batch = latent_clips.sample(40, CPU)
        own, whose = batch.z[:, 0, 0, 0, 0, 0], batch.keys[:, 0, :, 0].int().argmax(-1)
        assert batch.z.shape[2] == batch.ball.shape[2] == 1 and len(own.unique()) == 4
        assert whose.equal(torch.tensor(order)[own.long()])
    with pytest.raises(MiraError, match="keys of 4 players, not 5"):
        clips(other_keys=4)
    with pytest.raises(MiraError, match="keys of 4 players, not 2"):
        clips(key_order=[[0, 1], [1, 0]])


def test_latents_that_do_not_suit_a_stage_are_refused(numbered):
    with pytest.raises(MiraError, match="2 views cannot learn from 4"):
        Latents(numbered, 2, 2, False)
    with pytest.raises(MiraError, match="long enough for a clip of 8"):
        Latents(numbered, 4, 7, False)


def test_a_codec_learns_and_leaves_with_standard_latents(recipe, data):
    codec = Codec(recipe.codec)
    history = train_codec(codec, data, changed(recipe.codec_stage, {"fit": {"steps": 20}}))
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]
    z = codec.encode(to_pixels(torch.from_numpy(data.clip(0, 0, 44).frames))).flatten(0, -2)
    assert z.mean(0).abs().max() < 0.7 and 0.5 < z.var(0).mean() < 2


# Recipes


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_parses_builds_and_survives_json(name):
    recipe = load_recipe(name)
    assert parse(Recipe, json.loads(json.dumps(asdict(recipe))), name) == recipe
    with torch.device("meta"):
        codec, world = Codec(recipe.codec), WorldModel(recipe.world, recipe.codec)
    assert codec.bottleneck.out_features == world.head.out_features and world.cfg.players == 4
    assert {path.stem for path in (PACKAGE / "recipes").glob("*.json")} == set(NAMES)


def test_a_recipe_file_merges_objects_and_replaces_lists(tmp_path):
    base, path = load_recipe("smoke"), tmp_path / "mine.json"
    path.write_text(
        json.dumps({"world": {"stack": {"layers": 7}}, "stages": [asdict(base.stages[-1])]})
    )
    recipe = load_recipe("smoke", path)
    assert recipe.world == changed(base.world, {"stack": {"layers": 7}})
    assert recipe.stages == base.stages[-1:] and recipe.codec == base.codec


def stages(*plan):
    fit = {"steps": 1, "batch": 1}
    return {"stages": [{"name": n, "players": p, "latents": 2, "fit": fit} for n, p in plan]}


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"world": {"stack": {"depth": 3}}}, "world.stack.depth"),
        ({"codec_stage": {"fit": {"steps": 0}}}, "codec_stage.fit.steps"),
        ({"codec_stage": {"fit": {"betas": [0.9, 1]}}}, "codec_stage.fit.betas"),
        ({"codec_stage": {"loss": {"perceptual": "vgg"}}}, "perceptual"),
        ({"format_version": 3}, "format version 3"),
        ([], "JSON object"),
        (stages(), "stages of one view come first"),
        (stages(("a", 1)), "stages of one view come first"),
        (stages(("a", 4), ("b", 1), ("c", 4)), "stages of one view come first"),
        (stages(("a", 2), ("b", 4)), "stages of one view come first"),
        (stages(("a", 1), ("a", 4)), "name of its own"),
        (stages(("codec", 4)), "name of its own"),
        (stages(("a/b", 4)), "stages.0.name"),
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, content, cause):
    (tmp_path / "mine.json").write_text(json.dumps(content))
    with pytest.raises(MiraError, match=f"mine.json.*{cause}"):
        load_recipe("smoke", tmp_path / "mine.json")


def test_an_unknown_scale_is_refused():
    with pytest.raises(MiraError, match="Unknown scale 'huge'"):
        load_recipe("huge")


# Whole runs


def test_a_run_leaves_a_model_its_recipe_and_its_history(trained, recipe):
    model = miralib.load(trained)
    assert (model.codec.cfg, model.world.cfg) == (recipe.codec, recipe.world)
    assert model.start().step(np.zeros((4, 9))).shape == (4, 2, *tiny.SIZE, 3)
    assert load_recipe("cpu", trained / "recipe.json") == recipe
    for name in ("codec", "single", "multi"):
        steps = json.loads((trained / "history" / f"{name}.json").read_text())["steps"]
        assert [row["step"] for row in steps] == [1, 2, 3]


def test_the_opening_is_the_start_of_the_match_that_it_names(trained):
    model = miralib.load(trained, "cpu")
    match = Match(model.opening.match_seed, noise=False)
    clip = record(match, model.opening.frames, tiny.SIZE)
    z = model.codec.encode(to_pixels(torch.from_numpy(clip.frames))).transpose(0, 1)
    assert tiny.close(model.opening.z, z) and clip.keys[:, -3:-1].any()
    assert np.array_equal(model.opening.keys[-1], clip.keys[:, -3:-1])


def test_the_opening_of_another_games_data_is_cut_from_that_data(data, dino, monkeypatch):
    monkeypatch.setattr(data, "game", None)
    codec = tiny.codec(extractor=dino)
    opening = make_opening(codec, data, 1)
    frames = torch.from_numpy(data.clip(0, 0, opening.frames).frames[:1])
    assert opening.match_seed is None
    assert tiny.close(opening.z, codec.encode(to_pixels(frames)).transpose(0, 1))


def test_a_run_that_is_stopped_in_every_stage_ends_as_an_unbroken_one(
    go, trained, tmp_path, monkeypatch
):
    save, stops = loop.save, []

    def save_and_stop(path, run, history, *rest):
        save(path, run, history, *rest)
        if len(history) == 2:
            stops.append(path.stem)
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    monkeypatch.setattr(loop, "save", save_and_stop)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            go()
    go()
    assert stops == ["codec", "single", "multi"] and weights(tmp_path / "out") == weights(trained)


def test_the_codec_and_then_the_world_equal_both_at_once(go, trained, tmp_path):
    assert list(go(part="codec")) == ["codec"] and not (tmp_path / "out" / "model.json").exists()
    assert list(go(part="world")) == ["single", "multi"]
    assert weights(tmp_path / "out") == weights(trained)


def test_other_settings_or_data_are_refused_and_the_model_is_kept(go, trained, recipe, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    longer = [asdict(changed(stage, {"latents": 3})) for stage in recipe.stages]
    for changes, rest, cause in [
        ({"codec": {"channels": 8}}, {}, "codec.channels was 4, and is now 8"),
        ({"world": {"previous": 0}}, {}, "world.previous was 3, and is now 0"),
        ({"stages": longer}, {}, "latents was 2, and is now 3"),
        ({}, {"data": open_dataset().path}, "data was"),
        ({}, {"start": trained}, "start was None"),
    ]:
        with pytest.raises(MiraError, match=cause):
            go(changes, **rest)
        assert weights(out) == weights(trained)


def test_a_start_gives_its_weights_and_shapes_and_its_codec_is_kept(go, trained, recipe, tmp_path):
    slow = [asdict(changed(stage, {"fit": {"learning_rate": 1e-3}})) for stage in recipe.stages]
    changes = {"world": {"stack": {"layers": 1}}, "stages": slow}
    assert list(go(changes, part="world", start=trained)) == ["multi"]
    old, new = miralib.load(trained), miralib.load(tmp_path / "out")
    assert new.world.cfg == old.world.cfg and tiny.same_weights(new.codec, old.codec)
    assert 0 < (new.world.embed.weight - old.world.embed.weight).abs().max() < 0.01


def test_bf16_trains_to_finite_weights(go, trained, tmp_path):
    go(precision="bf16")
    model = miralib.load(tmp_path / "out")
    assert all(p.isfinite().all() for p in [*model.codec.parameters(), *model.world.parameters()])
    assert weights(tmp_path / "out") != weights(trained)


def test_a_failed_download_stops_the_run_before_anything_is_made(offline, home, tmp_path):
    with pytest.raises(MiraError, match="Cannot load the feature extractor"):
        train(load_recipe("smoke"), tmp_path / "out")
    assert not home.exists() and not (tmp_path / "out").exists()


def test_a_run_that_cannot_work_is_refused(go, tmp_path):
    tiny.model().save(tmp_path / "model")
    (tmp_path / "file").touch()
    before = weights(tmp_path / "model")
    for changes, rest, cause in [
        ({}, {"part": "both"}, "Unknown part"),
        ({}, {"part": "world"}, "has no codec"),
        ({}, {"out": tmp_path / "model"}, "not trained there"),
        ({}, {"out": tmp_path / "file"}, "Cannot train into"),
        ({}, {"start": tmp_path / "nowhere"}, "no model at"),
        ({}, {"data": tmp_path / "nowhere"}, "no dataset at"),
        ({"data": None}, {"data": None}, "--data"),
    ]:
        with pytest.raises(MiraError, match=cause):
            go(changes, **rest)
    assert weights(tmp_path / "model") == before and not (tmp_path / "out").exists()


def test_a_decoder_stage_improves_the_picture_and_changes_no_latent(go, recipe, data, tmp_path):
    pixels = to_pixels(torch.from_numpy(data.clip(0, 0, 8).frames))

    def after(changes):
        stages, codec = go(changes, part="codec"), Codec(recipe.codec)
        load_weights(codec, tmp_path / "out" / "codec.safetensors")
        z = codec.encode(pixels)
        return list(stages), z, (codec.decode(z) - pixels).abs().mean()

    _, z, error = after({})
    stage = asdict(changed(recipe.codec_stage, {"fit": {"steps": 20}}))
    stages, same, less = after({"decoder_stage": stage})
    assert stages == ["codec", "decoder"] and same.equal(z) and less < 0.9 * error


@pytest.mark.parametrize("part", ["codec", "all"])
def test_a_new_codec_never_replaces_the_one_that_a_world_model_needs(go, trained, tmp_path, part):
    go(part="world", start=trained)
    before = weights(tmp_path / "out")
    with pytest.raises(MiraError, match="needs its codec"):
        go({"codec_stage": {"fit": {"seed": 1}}}, part=part)
    assert weights(tmp_path / "out") == before
