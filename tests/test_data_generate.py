import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO

import av
import numpy as np
import psutil
import pytest

from miralib import arena
from miralib.arena import Match
from miralib.data import chunk, generate, open_dataset, record
from miralib.data.checks import whole
from miralib.data.folder import LOCK
from miralib.data.generate import MAX_MATCHES, match_seed
from miralib.data.shard import Shard
from miralib.data.video import encode_h264
from miralib.data.workers import ONE_THREAD, run_each
from miralib.errors import MiraError

TINY = {"seconds": 0.3, "seed": 5, "size": (16, 28), "workers": 1}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != LOCK}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), matches=1, seconds=4.5, seed=3, workers=1)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return contents(generate(tmp_path_factory.mktemp("three"), 3, **TINY).path)


def test_the_files_hold_what_the_simulator_showed(data):
    match = Match(data.matches[0].seed)
    truth, clip = record(match, 90), data.clip(0, 0, 90)
    assert clip.frames.shape == (4, 90, *arena.VIEW_SIZE, 3)
    assert truth.keys.any() and np.array_equal(clip.keys, truth.keys)
    assert np.array_equal(clip.masks, truth.masks)
    assert list(clip.physics) == truth.physics
    error = clip.frames.astype(float) - truth.frames
    assert 10 * np.log10(255**2 / np.mean(error**2)) > 38
    assert np.abs(error.mean((0, 1, 2, 3))).max() < 0.5  # no colour cast
    assert data.matches[0].events() == [event for event in match.events if event.frame < 90]
    assert (data.matches[0].arena, clip.fps) == (match.arena, arena.FPS)


def test_key_row_t_causes_frame_t_plus_one(data):
    clip, match = data.clip(0, 0, 40), Match(data.matches[0].seed)
    for t in range(39):
        match.step(clip.keys[:, t])
        assert match.physics_row() == clip.physics[t + 1]
    assert clip.physics[39]["cars"] != clip.physics[0]["cars"]


def test_any_clip_is_a_slice_of_the_whole(data):
    whole = data.clip(0, 0, 90)
    for start, frames in [(79, 2), (80, 10), (33, 4), (89, 1)]:
        clip, times = data.clip(0, start, frames, players=[2]), slice(start, start + frames)
        for name in ("frames", "keys", "masks"):
            assert np.array_equal(getattr(clip, name), getattr(whole, name)[[2], times])
        assert clip.physics[:] == whole.physics[times]
    assert data.clip(0, 78, 4, size=(32, 56)).masks.shape == (4, 4, 32, 56)


def test_the_layout_is_the_mira_format(data):
    index, entry = json.loads((data.path / "index.json").read_text()), data.matches[0]
    assert (index["total_samples"], index["format_version"], index["seed"]) == (1, 1, 3)
    assert data.world_version == arena.WORLD_VERSION
    assert (entry.chunk_frames, entry.teams) == ([80, 10], arena.TEAMS)
    shard, kinds = Shard(data.path / entry.shard), ("mp4", "jsonl", "physics.jsonl", "mask.npz")
    members = ["meta.json", *(f"p{i}.{kind}" for i in range(4) for kind in kinds)]
    assert list(shard.members) == [f"seed3-00000_c0000{c}.{m}" for c in (0, 1) for m in members]
    with av.open(BytesIO(shard.read("seed3-00000_c00000.p1.mp4"))) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.average_rate) == ("h264", 20)
        assert not stream.codec_context.has_b_frames
    row = json.loads(shard.read("seed3-00000_c00000.p1.physics.jsonl").splitlines()[0])
    assert [car["is_local"] for car in row["cars"]] == [False, True, False, False]


def test_noisy_frames_are_tagged(tmp_path):
    data = generate(tmp_path, 2, **TINY | {"seconds": 20, "physics": False})
    assert data.clip(0, 0, 1).physics is None
    for entry in data.matches:
        match, metas = Match(entry.seed), data.meta(entry)
        tags = {(p, t) for m in metas for p in range(4) for t in m["noise"][p]["frames"]}
        assert tuple(player["kind"] for player in metas[-1]["noise"]) == match.noise
        for t in range(entry.frames):
            assert [(p, t) in tags for p in range(4)] == match.noisy().tolist()
            match.step()
    assert tags


def test_noise_can_be_left_out(tmp_path):
    (meta,) = generate(tmp_path, 1, **TINY, noise=False).meta(0)
    assert meta["noise"] == [{"kind": "none", "frames": []}] * 4


def test_different_seeds_share_no_match():
    seeds = [match_seed(seed, n) for seed in range(50) for n in (*range(50), MAX_MATCHES - 1)]
    assert len(set(seeds)) == len(seeds) and min(seeds) >= MAX_MATCHES


def test_workers_write_the_same_bytes_from_a_script_with_no_main_guard(tmp_path, three):
    script = tmp_path / "script.py"
    call = f"generate('out', 3, **{TINY | {'workers': 2}})"
    script.write_text(f"from miralib.data import generate\nprint(len({call}))\n")
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.strip() == "3", run.stderr
    assert contents(tmp_path / "out") == three


def test_workers_run_a_patch_that_was_made_here(monkeypatch):
    monkeypatch.setattr(sys.modules[match_seed.__module__], "MAX_MATCHES", 7)
    seeds = list(run_each(partial(match_seed, 0), [0, 1], 2))
    assert seeds == [match_seed(0, 0), match_seed(0, 1)] and max(seeds) < MAX_MATCHES


def test_a_workers_failure_reaches_the_caller():
    with pytest.raises(MiraError, match="seed"):
        list(run_each(partial(whole, "seed", least=0), [0, -1, 1], 2))
    with pytest.raises(MiraError, match=r"EXIT\(7\)"):
        list(run_each(os._exit, [7] * 5, 2))


def test_workers_do_not_outlive_a_killed_caller(tmp_path):
    code = (
        "import time; from miralib.data.workers import run_each\n"
        "for _ in run_each(time.sleep, [0, 0, 600, 600], 2): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        assert len(psutil.Process(caller.pid).children()) >= 2
        caller.kill()
        caller.communicate(timeout=120)  # the pipe closes when the last of them has ended


def test_an_interrupted_run_resumes(tmp_path, three, monkeypatch):
    def interrupted(clip, meta, names, encode=chunk.encode_chunk):
        yield from encode(clip, meta, names)
        if meta["match_id"].endswith("1"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chunk, "encode_chunk", interrupted)
        generate(tmp_path, 3, **TINY)
    assert set(contents(tmp_path)) == {"recipe.json", "dataset_00000.tar"}
    with pytest.raises(MiraError, match="run it again"):
        open_dataset(tmp_path)
    (tmp_path / ".dataset_00001.tar.0123abcd.partial").write_text("left by a power cut")
    first = (tmp_path / "dataset_00000.tar").stat().st_mtime_ns
    generate(tmp_path, 3, **TINY)
    assert contents(tmp_path) == three
    assert (tmp_path / "dataset_00000.tar").stat().st_mtime_ns == first


@pytest.mark.parametrize("indexed", [True, False])
def test_a_damaged_shard_is_written_again(tmp_path, three, indexed):
    for name, content in three.items():
        if indexed or name != "index.json":
            (tmp_path / name).write_bytes(content)
    for name, filling in (("dataset_00000.tar", b""), ("dataset_00002.tar", b"\0")):
        half = len(three[name]) // 2
        (tmp_path / name).write_bytes(three[name][:half] + filling * half)
    generate(tmp_path, 3, **TINY)
    assert contents(tmp_path) == three


def test_two_runs_into_one_folder_both_succeed(tmp_path, three):
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(generate, tmp_path, 3, **TINY) for _ in range(2)]
    assert [len(run.result()) for run in runs] == [3, 3] and contents(tmp_path) == three


def test_the_encoders_bytes_owe_nothing_to_vector_instructions(data):
    """Those are what read memory that was never set."""
    frames, videos = data.clip(0, 0, 20, players=[0]).frames[0], [BytesIO(), BytesIO()]
    for video, options in zip(videos, ({}, {"x264opts": "asm=0"}), strict=True):
        encode_h264(video, frames, 20, chunk.PIXEL_FORMAT, chunk.X264 | options)
    assert videos[0].getvalue() == videos[1].getvalue()


def test_a_dataset_grows_and_is_never_overwritten(tmp_path, three, monkeypatch):
    generate(tmp_path, 1, **TINY)
    generate(tmp_path, 3, **TINY)
    for change in [{"seed": 6}, {"seconds": 1}, {"size": (8, 8)}, {"noise": False}]:
        with pytest.raises(MiraError, match="holds other data"):
            generate(tmp_path, 3, **TINY | change)
    with pytest.raises(MiraError, match="already holds 3 matches"):
        generate(tmp_path, 2, **TINY)
    monkeypatch.setattr(arena, "WORLD_VERSION", -1)
    with pytest.raises(MiraError, match="world_version"):
        generate(tmp_path, 3, **TINY)
    assert contents(tmp_path) == three


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "index.json").write_text("mine")
    with pytest.raises(MiraError, match="already holds other files"):
        generate(tmp_path, 1, **TINY)
    with pytest.raises(MiraError, match="cannot write"):
        generate(tmp_path / "index.json", 1, **TINY)
    assert contents(tmp_path) == {"index.json": b"mine"}


@pytest.mark.parametrize(
    "change",
    [
        {"matches": 0},
        {"matches": MAX_MATCHES + 1},
        {"seconds": 0.001},
        {"seconds": float("inf")},
        {"seed": -1},
        {"size": (64,)},
        {"size": (4000, 4000)},
        {"size": (1, 8192)},
        {"workers": 0},
    ],
)
def test_bad_arguments_write_nothing(tmp_path, change):
    with pytest.raises(MiraError):
        generate(tmp_path / "out", **TINY | change)
    assert not (tmp_path / "out").exists()


def test_a_worker_that_cannot_start_is_an_error_however_large_its_function(monkeypatch):
    assert list(run_each(abs, [-1, -2], 2)) == [1, 2]  # starts the pool's own helpers
    monkeypatch.setitem(ONE_THREAD, "PYTHONHOME", "nowhere")
    with pytest.raises(MiraError, match="worker"):
        list(run_each(bytes(2**20).count, [0, 1], 2))
