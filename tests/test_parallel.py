"""Two processes on the loopback interface, against one."""

import json
import multiprocessing.forkserver
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.distributed as dist

import miralib
from miralib import cli, disk_cache, ranks
from miralib.codec import Codec
from miralib.config import changed
from miralib.data import Dataset, generate, open_dataset
from miralib.errors import MiraError
from miralib.formats import CHECKPOINT
from miralib.store import read_tensors, write_tensors
from miralib.training import checkpoint, load_recipe, loop, train
from miralib.training.clips import Clips
from miralib.training.codec import train_codec
from miralib.training.latents import Latents, cache_latents
from miralib.training.loop import Monitor, OutOfTime
from miralib.training.parallel import distributed
from miralib.training.world import train_world
from miralib.world import WorldModel
from miralib.world.objective import Batch, ObjectiveConfig, world_loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the interface `lo` is Linux's")
MODES = ("ddp", "fsdp")
CASES = ("codec", "codec-one-frame", "adamw", "critic")
PAIRS = [(mode, case) for mode in MODES for case in ("codec", "critic")]
PAIRS += [("ddp", "codec-one-frame"), ("fsdp", "adamw")]
STEPS = 4


def recipe_for(dino):
    """Stages with everything that could depend on the number of ranks."""
    changes = tiny.recipe(dino)
    fit = changes["codec_stage"]["fit"] | {"steps": STEPS, "batch": 4, "clip_norm": 0.1}
    changes["codec_stage"]["fit"] = fit
    changes["codec_stage"]["loss"] |= {"perceptual_frames": 0.3}
    single, multi = changes["stages"]
    single["fit"], multi["fit"] = fit | {"muon": False}, fit | {"seed": 1}
    multi["objective"] |= {"ball_weight": 5, "absent_clips": 0.3, "spoiled_views": 0.4}
    multi |= {"own_past": 0.7, "hard_clips": 2}
    multi["objective"]["huber"] = 0.1
    multi["critic"] |= {"rollouts": 4, "life": 3}
    return changed(load_recipe("smoke"), changes)


def run_case(case, shared, path, **how):
    """Train one stage from fixed weights. Returns its history and the weights that it leaves."""
    recipe = shared.recipe
    torch.manual_seed(0)
    if case.startswith("codec"):
        # With one frame, one of the ranks has none to show to the networks.
        stage = changed(recipe.codec_stage, {"loss": {"perceptual_frames": 0}})
        stage = recipe.codec_stage if case == "codec" else stage
        model = tiny.randomised(Codec(recipe.codec))
        history = train_codec(model, open_dataset(shared.data), stage, path, **how)
    else:
        model = tiny.world(**tiny.EXTRAS) if case == "critic" else tiny.world(players=1)
        history = train_world(model, shared.files, recipe.stages[case == "critic"], path, **how)
    assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in model.parameters())
    return history, model.state_dict()


def stop_after_a_step(case, shared, path, seconds=0, **how):
    with pytest.raises(OutOfTime):
        run_case(case, shared, path, monitor=Monitor(time.monotonic() + seconds), **how)


def command(shared, out, *flags):
    given = ["--recipe", shared.folder / "recipe.json", "--data", shared.data, "--out", out]
    cli.main(["train", "--precision", "fp32", "--device", "cpu", *map(str, given), *flags])


def launch(job, shared, *args):
    """Run `job` as two ranks, with what torchrun would give them, and return their exit codes."""
    context = multiprocessing.get_context("forkserver")
    # Given this socket, the store listens on loopback alone.
    listener = socket.create_server(("127.0.0.1", 0))
    port, wait = listener.getsockname()[1], timedelta(seconds=60)
    store = dist.TCPStore(
        "127.0.0.1", port, None, True, wait, False, master_listen_fd=listener.detach()
    )
    processes = [
        context.Process(target=as_rank, args=(rank, port, job, shared, *args)) for rank in (0, 1)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
        del store


def history_in(path):
    return json.loads(read_tensors(path, CHECKPOINT)[0]["history"].numpy().tobytes())


def as_rank(rank, port, job, shared, *args):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo",
        MIRALIB_HOME=str(shared.folder / "home"),
    )
    torch.set_num_threads(1)
    # The ranks mostly wait for each other. On a busy machine that is far quicker on one core.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with open(shared.folder / f"{job.__name__}-{rank}.log", "w", buffering=1) as log:
        sys.stdout = log
        job(shared, *args)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def server():
    """Ranks are forked from this process, so that the slow imports are made only once."""
    slow = ["transformers.models.dinov2.modeling_dinov2", "transformers.models.auto.modeling_auto"]
    slow += ["torch.distributed.fsdp", "torch._dynamo", "miralib.arena.match", "miralib.cli"]
    multiprocessing.forkserver.set_forkserver_preload([*slow, "miralib.training", "pytest"])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="module")
def shared(server, dino, tmp_path_factory):
    folder, recipe = tmp_path_factory.mktemp("parallel"), recipe_for(dino)
    short = asdict(recipe)  # for whole runs
    for stage, steps in zip([short["codec_stage"], *short["stages"]], (1, 1, 2), strict=True):
        stage["fit"]["steps"] = steps
    (folder / "recipe.json").write_text(json.dumps(short))
    data = generate(folder / "data", 2, 2.25, size=tiny.SIZE, workers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRALIB_HOME", str(folder / "alone"))
        files = cache_latents(tiny.codec(extractor=dino), data)
    return SimpleNamespace(folder=folder, recipe=recipe, data=data.path, files=files)


@pytest.fixture(scope="module")
def alone(shared):
    """Each case in one process."""
    return {case: run_case(case, shared, shared.folder / f"{case}.safetensors") for case in CASES}


def assert_same(found, wanted):
    """Two results of `run_case` differ by rounding alone."""
    for row, other in zip(found[0], wanted[0], strict=True):
        assert row | {"seconds": 0} == pytest.approx(other | {"seconds": 0}, rel=1e-4)
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-4, atol=1e-4)


def whole(path):
    """Every float tensor of a checkpoint, with its shards joined."""
    tensors, _ = read_tensors(path, CHECKPOINT)
    if "shards" in tensors:
        about = json.loads(tensors["shards"].numpy().tobytes())
        parts = [read_tensors(path.with_suffix(".shards") / name)[0] for name in about["files"]]
        tensors |= {n: torch.cat([p[n] for p in parts], axis) for n, axis in about["axes"].items()}
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


# Stages


def stages(shared):
    ranks.initialise("cpu")
    folder, rank, notes = shared.folder, ranks.rank(), {}

    def keep(name, history, weights):
        write_tensors(folder / f"{name}-{rank}.result", weights, history)

    for mode, case in PAIRS:
        path = folder / f"{case}-{mode}.safetensors"
        keep(path.stem, *run_case(case, shared, path, parallel=mode))
    for mode in MODES:
        # One process has made this run's first step. Only rank 1 is short of time.
        path, seconds = folder / "relay.safetensors", [float("inf"), 0][rank]
        stop_after_a_step("critic", shared, path, seconds, parallel=mode, recompute=True)
    how = {"parallel": "fsdp", "recompute": True, "dtype": torch.bfloat16}
    stop_after_a_step("critic", shared, folder / "bf16.safetensors", **how)

    with pytest.MonkeyPatch.context() as patch:

        def count(owner, name, size):
            plain, notes[name] = getattr(owner, name), []
            patch.setattr(
                owner, name, lambda *a, **k: notes[name].append(size(*a)) or plain(*a, **k)
            )

        count(disk_cache, "write_tensors", lambda path, _: path.name)
        cache_latents(
            tiny.codec(extractor=shared.recipe.codec.extractor), open_dataset(shared.data)
        )
        count(Latents, "read", lambda self, places, *_: len(places))
        run_case("adamw", shared, None)
        count(Dataset, "clip", lambda *_: 1)
        notes["clips"] = len(first_batch(shared))

    notes["refused"] = []
    odd, stages = {"fit": {"batch": 3}}, shared.recipe.stages
    for changes, device in [
        ({"codec_stage": odd}, "cpu"),
        ({"stages": [asdict(changed(stage, odd)) for stage in stages]}, "cpu"),
        ({"stages": [asdict(changed(stages[1], {"critic": {"rollouts": 1}}))]}, "cpu"),
        ({}, "cpu:0"),
    ]:
        with pytest.raises(MiraError) as error:
            train(changed(shared.recipe, changes), folder / "refused", device=device)
        notes["refused"].append(str(error.value))
    with pytest.raises(MiraError) as error:
        run_case("adamw", shared, folder / ["adamw-fsdp.safetensors", "unseen.safetensors"][rank])
    notes["refused"].append(str(error.value))
    (folder / f"notes-{rank}.json").write_text(json.dumps(notes))


def first_batch(shared):
    return Clips(open_dataset(shared.data), tiny.CODEC, 4, 4, 100, 0)(0)[0]


@pytest.fixture(scope="module")
def notes(shared):
    """What each of the two ranks noted as it ran `stages`."""
    stop_after_a_step("critic", shared, shared.folder / "relay.safetensors")
    assert launch(stages, shared) == [0, 0]
    return [json.loads((shared.folder / f"notes-{rank}.json").read_text()) for rank in (0, 1)]


def result(shared, name, rank=0):
    return read_tensors(shared.folder / f"{name}-{rank}.result")[::-1]


@pytest.mark.parametrize("mode, case", PAIRS)
def test_two_processes_match_one(shared, alone, notes, mode, case):
    first, second = (result(shared, f"{case}-{mode}", rank) for rank in (0, 1))
    assert_same(first, alone[case])
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    # The optimisers ignore the size of a gradient, but their moments show it.
    found = whole(shared.folder / f"{case}-{mode}.safetensors")
    for name, tensor in whole(shared.folder / f"{case}.safetensors").items():
        if name in found or tensor.ndim and tensor.numel():  # an empty weight gets no optimiser
            assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


def test_the_cases_cover_distillation_the_critic_and_adaptive_weights(alone):
    assert {"loss", "distillation", "critic"} <= {
        name for row in alone["critic"][0] for name in row
    }
    assert len({row["p-dino weight"] for row in alone["codec"][0]}) == STEPS


def test_fsdp_trains_in_bf16(shared, alone, notes):
    (row,), exact = history_in(shared.folder / "bf16.safetensors"), alone["critic"][0][0]
    assert row | {"seconds": 0} == pytest.approx(exact | {"seconds": 0}, rel=0.1)
    assert row["critic"] != exact["critic"]


def test_under_fsdp_a_rank_holds_half_of_the_weights_the_average_and_the_moments(shared, notes):
    path = shared.folder / "critic-fsdp.safetensors"
    total = sum(tensor.numel() for tensor in whole(path).values())
    shards = sorted(path.with_suffix(".shards").iterdir())
    assert [shard.name for shard in shards] == [f"{STEPS}-{r}-of-2.safetensors" for r in (0, 1)]
    for shard in shards:
        assert 0.45 < sum(x.numel() for x in read_tensors(shard)[0].values()) / total < 0.55
    assert all(
        x.numel() <= 1 for name, x in read_tensors(path, CHECKPOINT)[0].items() if "/" in name
    )


def test_each_rank_loads_and_encodes_only_its_share(notes):
    assert all(n["read"] == [2] * STEPS and n["clips"] == 2 >= len(n["clip"]) for n in notes)
    (first,), (second,) = (n["write_tensors"] for n in notes)
    assert first != second


def test_a_run_passes_from_one_process_to_ddp_to_fsdp_and_back(shared, alone, notes, tmp_path):
    """A step at a time, and with activation checkpointing in the middle two."""
    path = Path(shutil.copy(shared.folder / "relay.safetensors", tmp_path))
    assert len(history_in(path)) == 3
    with pytest.raises(MiraError, match="3-0-of-2.safetensors is missing"):
        run_case("critic", shared, path)
    shutil.copytree(shared.folder / "relay.shards", path.with_suffix(".shards"))
    assert_same(run_case("critic", shared, path), alone["critic"])
    assert list(tmp_path.iterdir()) == [path]


def test_a_finished_codec_is_exactly_the_same_for_another_number_of_processes(shared, notes):
    _, weights = run_case("codec", shared, shared.folder / "codec-fsdp.safetensors")
    torch.testing.assert_close(weights, result(shared, "codec-fsdp")[1], rtol=0, atol=0)


def test_what_two_processes_cannot_do_is_refused_at_once(shared, notes):
    causes = [
        "codec's batch of 3",
        "'single', a batch of 3",
        "rollouts of 1",
        "not 'cpu:0'",
        "same",
    ]
    for found in notes:
        assert all(cause in text for cause, text in zip(causes, found["refused"], strict=True))
    assert not (shared.folder / "refused").exists()


@pytest.mark.parametrize("parallel, cause", [("fsdp", "torchrun"), ("zero", "Unknown parallel")])
def test_one_process_refuses_to_be_parallel(shared, tmp_path, parallel, cause):
    with pytest.raises(MiraError, match=cause):
        train(shared.recipe, tmp_path / "out", parallel=parallel)
    assert not (tmp_path / "out").exists()


# Whole runs


def killed(shared, mode):
    """Rank 1 dies in the last stage's second save, when rank 0 may have written its shard."""

    def write_or_die(path, *rest):
        if path.parent.name == "multi.shards" and path.name == "2-1-of-2.safetensors":
            os.kill(os.getpid(), signal.SIGKILL)
        write_tensors(path, *rest)

    loop.SAVE_SECONDS, checkpoint.write_tensors = -1, write_or_die
    with suppress(RuntimeError):  # gloo finds that its peer has gone
        command(shared, shared.folder / f"broken-{mode}", "--parallel", mode)
    os._exit(1)


def resumed(shared):
    for mode in MODES:
        for name in ("broken", "unbroken"):
            command(shared, shared.folder / f"{name}-{mode}", "--parallel", mode)


def test_a_run_resumes_to_the_same_weights_after_one_process_is_killed(shared):
    for mode in MODES:
        assert launch(killed, shared, mode) == [1, -signal.SIGKILL]
        assert len(history_in(shared.folder / f"broken-{mode}/checkpoints/multi.safetensors")) == 1
    assert launch(resumed, shared) == [0, 0]
    for mode in MODES:
        broken, unbroken = (shared.folder / f"{name}-{mode}" for name in ("broken", "unbroken"))
        for name in ("codec.safetensors", "world.safetensors"):
            assert (broken / name).read_bytes() == (unbroken / name).read_bytes()
        assert len(list((broken / "checkpoints/multi.shards").iterdir())) == 2
        assert miralib.load(broken, "cpu").world.cfg == shared.recipe.world
    said = [(shared.folder / f"resumed-{rank}.log").read_text() for rank in (0, 1)]
    assert "2 processes (fsdp)" in said[0] and not said[1]


# Activation checkpointing


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_recomputing_keeps_fewer_activations_and_changes_no_gradient(dropout):
    model, z = tiny.world(**tiny.EXTRAS), tiny.latents(2, 3, 4)
    model.stack.blocks[0].mlp.register_forward_hook(lambda _, x, y: torch.dropout(y, dropout, True))
    batch = Batch(z, z[:, :1], tiny.keys(2, 3, 4, 2), z[..., 0] > 1)
    blocks = list(model.stack.blocks)

    def gradients(recompute):
        torch.manual_seed(0)
        kept, objective = [], ObjectiveConfig()
        note = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
        with distributed(
            model, lambda _: world_loss(model, batch, objective), [], None, recompute
        ) as on:
            with note:
                value, _ = on[0](0)
            found = torch.autograd.grad(value, [p for p in model.parameters() if p.numel()])
        return found, sum(x.numel() for x in kept)

    (plain, many), (again, few) = gradients(False), gradients(True)
    assert all(map(torch.equal, plain, again)) and few < many / 3
    assert list(model.stack.blocks) == blocks


@pytest.mark.parametrize("case", ["codec", "critic"])
def test_recomputing_changes_no_weight(shared, alone, case):
    _, weights = run_case(case, shared, None, recompute=True)
    torch.testing.assert_close(weights, alone[case][1], rtol=0, atol=0)


# The paper's sizes


def billions(module):
    return sum(p.numel() for p in module.parameters()) / 1e9


def test_the_papers_models_have_the_papers_sizes():
    recipe = load_recipe("paper")
    table_10 = changed(recipe.world, {"stack": {"width": 2048, "heads": 16, "kv_heads": 4}})
    with torch.device("meta"):
        demo, baseline = (WorldModel(cfg, recipe.codec) for cfg in (recipe.world, table_10))
        codec = Codec(recipe.codec)
    assert billions(demo) == pytest.approx(5, rel=0.1)
    assert billions(baseline) == pytest.approx(1, rel=0.2)
    # The paper gives 600M for the codec, and 0.45B for its decoder. The latter is the count of a
    # ViT of that shape, which has no attention over time.
    in_time = sum(billions(block.time) for block in codec.stack.blocks)
    assert billions(codec) == pytest.approx(0.6, rel=0.01)
    assert billions(codec.stack) - in_time == pytest.approx(0.45, rel=0.01)
