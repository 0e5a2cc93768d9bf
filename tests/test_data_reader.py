"""The reader, on a dataset built here with each quirk of the released one."""

import json
import pickle
import subprocess
import sys
import tarfile
from io import BytesIO

import numpy as np
import pytest

from miralib import files
from miralib.data import checks, chunk, dataset, open_dataset
from miralib.data.video import encode_h264
from miralib.errors import MiraError
from miralib.keys import KEYS

MATCH = "2026-05-10T00-00-00Z-abc"
SHARD = "000/dataset_00000.tar"
CHUNKS = {0: range(0, 6), 1: range(6, 11), 3: range(11, 14)}  # chunk 2 is missing
PLAYER_IDS = [3, 7, 20, 100]
FPS = 19.98
HELD = np.random.default_rng(0).random((4, 14, 9)) < 0.3
HELD[:, [0, 2, 3, 4, 5]] = False
NO_KEYS = {0: "", 2: "{}", 3: '{"keys": null}', 4: '{"t": 0.2}', 5: ""}


def grey(view, frame):
    return 10 + 4 * (14 * view + frame)


def key_row(view, t):
    return NO_KEYS.get(t, json.dumps({"keys": [KEYS[k] for k in np.flatnonzero(HELD[view, t])]}))


def physics_row(view, t):
    cars = [
        {"player_id": i, "is_local": i == PLAYER_IDS[view]} for i in np.roll(PLAYER_IDS, t).tolist()
    ]
    game = {"time_remaining": 300.0 - t if view == 2 else 0.0}
    return json.dumps({"game": game, "ball": {"location": {"x": t}}, "cars": cars})


@pytest.fixture(scope="module")
def members():
    members = {}
    for number, frames in CHUNKS.items():
        key = f"{MATCH}_c{number:05d}"
        members[f"{key}.meta.json"] = json.dumps({"chunk": number}).encode()
        for view in range(4):
            video = BytesIO()
            images = [np.full((36, 64, 3), grey(view, t), np.uint8) for t in frames]
            encode_h264(video, images, FPS, "yuv420p", {"crf": "1"})
            members[f"{key}.p{view}.mp4"] = video.getvalue()
            encoding, end = ("utf-8-sig", "\r\n") if view % 2 else ("utf-8", "\n")
            for suffix, row in [("jsonl", key_row), ("physics.jsonl", physics_row)]:
                text = "".join(row(view, t) + end for t in frames)
                members[f"{key}.p{view}.{suffix}"] = text.encode(encoding)
    return members


def write(folder, members, top=None, **changes):
    anchors = [
        {"event_type": 1, "event_name": "GoalScored", "master_sec": 10.6},
        {"event_type": 0, "event_name": "KickoffEnded", "master_sec": 10.2},
    ]
    views = [
        {"player_id": PLAYER_IDS[view], "team": view % 2, "frames": 14, "duration": 14 / FPS}
        | {"recording_offset_sec": 10 + 0.05 * view, "anchors": anchors, "unknown": 1}
        for view in (2, 0, 3, 1)
    ]
    entry = {"match_id": MATCH, "shard": SHARD, "n_players": 4, "perspectives": views}
    entry |= {"chunk_frames": [6, 5, 3], "chunk_indices": [0, 1, 3], "content_id": "x"} | changes
    (folder / "000").mkdir(parents=True, exist_ok=True)
    index = json.dumps({"total_samples": 1, "entries": [entry]} | (top or {}), indent=1)
    (folder / "index.json").write_text(index, "utf-8-sig", newline="\r\n")
    with tarfile.open(folder / SHARD, "w") as tar:
        for name, data in reversed(members.items()):
            header = tarfile.TarInfo(f"./{name}")
            header.size = len(data)
            tar.addfile(header, BytesIO(data))
    return folder


@pytest.fixture
def data(tmp_path, members):
    return open_dataset(write(tmp_path, members))


def test_the_index_describes_the_match(data):
    (match,) = data.matches
    assert (len(data), match.frames, match.fps, match.seed) == (1, 14, FPS, None)
    assert match.teams == (0, 1, 0, 1)
    assert data.chunks(0) == list(CHUNKS.values())
    assert data.spans(MATCH) == data.spans(match) == [range(0, 11), range(11, 14)]
    assert [meta["chunk"] for meta in data.meta(np.int64(0))] == [0, 1, 3]
    assert match.events() == [("KickoffEnded", 4), ("GoalScored", 11)]  # which fell in the gap
    assert match.events(3) == [("KickoffEnded", 1), ("GoalScored", 9)]


@pytest.mark.parametrize(("start", "frames"), [(0, 11), (0, 1), (5, 2), (6, 5), (11, 3), (13, 1)])
def test_frames_keys_and_physics_line_up(data, start, frames):
    clip, times = data.clip(0, start, frames), np.arange(start, start + frames)
    assert (clip.frames.shape, clip.frames.dtype) == ((4, frames, 36, 64, 3), np.uint8)
    assert np.abs(clip.frames.mean((2, 3, 4)) - grey(np.arange(4)[:, None], times)).max() < 1.9
    assert clip.keys.dtype == bool and np.array_equal(clip.keys, HELD[:, times])
    assert (clip.masks, clip.fps, len(clip.physics)) == (None, FPS, frames)
    for t, row in zip(times, clip.physics, strict=True):
        assert row["ball"]["location"]["x"] == t
        assert row["game"]["time_remaining"] == 300 - t
        assert row["cars"] == [{"player_id": i} for i in PLAYER_IDS]


def test_players_and_size_select_and_resize(data):
    whole, part = data.clip(0, 4, 4), data.clip(0, 4, 4, players=np.array([3, 1]), size=(8, 14))
    assert np.array_equal(part.frames, whole.frames[[3, 1], :, :8, :14])
    assert np.array_equal(part.keys, whole.keys[[3, 1]])
    assert list(part.physics) == list(whole.physics)


def test_only_what_is_asked_for_is_decoded(tmp_path, members):
    needed = (f"{MATCH}_c00001.p2.mp4", f"{MATCH}_c00001.p2.jsonl")
    ruined = {name: data if name in needed else b"?\n" * 9 for name, data in members.items()}
    clip = open_dataset(write(tmp_path, ruined)).clip(0, 6, 5, players=[2])
    assert np.array_equal(clip.keys[0], HELD[2, 6:11])
    with pytest.raises(MiraError, match="physics .* is damaged"):
        clip.physics[0]


def test_keys_are_read_in_any_spelling_and_none_is_dropped_unasked(tmp_path, members):
    rows = {f"{MATCH}_c00000.p0.jsonl": b'{"keys": ["w", "space", "ShiftLeft", "Tab"]}\n' * 6}
    with pytest.raises(MiraError, match="p0.jsonl .* the key 'Tab'.*ignored_keys"):
        open_dataset(write(tmp_path, members | rows)).clip(0, 0, 1)
    clip = open_dataset(write(tmp_path, members | rows, {"ignored_keys": ["tab"]})).clip(0, 0, 1)
    assert [KEYS[k] for k in np.flatnonzero(clip.keys[0, 0])] == ["W", "Space", "LShiftKey"]


def test_optional_parts_may_be_absent(tmp_path, members):
    kept = {k.replace("c00003", "c00002"): v for k, v in members.items() if "physics" not in k}
    views = [{"player_id": i, "team": 0, "frames": 14, "duration": 0.7} for i in range(4)]
    data = open_dataset(write(tmp_path, kept, chunk_indices=None, perspectives=views))
    clip = data.clip(0, 0, 14)
    assert (clip.physics, clip.fps, data.matches[0].events()) == (None, 20, [])
    assert np.array_equal(clip.keys, HELD)


def test_datasets_and_clips_can_go_to_other_processes(data):
    clip = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(data)).clip(0, 7, 1)))
    assert clip.physics[0]["ball"]["location"]["x"] == 7


def test_a_replaced_shard_is_read_afresh(tmp_path, members, data):
    before = data.clip(0, 0, 11)
    write(tmp_path, members | {"padding": bytes(20_000)})
    assert np.array_equal(data.clip(0, 0, 11).frames, before.frames)


def test_no_path_opens_the_bundled_samples(tmp_path, members, monkeypatch):
    monkeypatch.setattr(files, "bundled", lambda name: tmp_path / name)
    write(tmp_path / "data_samples", members)
    assert open_dataset().matches[0].match_id == MATCH


def test_reading_loads_neither_torch_nor_the_simulator(data):
    code = (
        "import sys, miralib.data; miralib.data.open_dataset(sys.argv[1]).clip(0, 0, 1); "
        "print({'torch', 'numba', 'RocketSim', 'miralib.arena'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", code, data.path], capture_output=True, text=True)
    assert run.stdout.strip() == "set()", run.stderr


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, 0, 1), {}, "no match 1"),
        (("other", 0, 1), {}, "no match 'other'"),
        ((0, -1, 1), {}, "start"),
        ((0, 0.5, 1), {}, "start"),
        ((0, 0, 0), {}, "frames"),
        ((0, 12, 3), {}, "it has 14 frames"),
        ((0, 10, 2), {}, "gap before frame 11"),
        ((0, 0, 1), {"players": [4]}, "players"),
        ((0, 0, 1), {"players": []}, "players"),
        ((0, 0, 1), {"players": 1}, "players"),
        ((0, 0, 1), {"size": (0, 8)}, "height"),
    ],
)
def test_bad_requests_name_their_cause(data, arguments, options, message):
    with pytest.raises(MiraError, match=message):
        data.clip(*arguments, **options)


def test_a_clip_too_large_for_memory_is_refused(data, monkeypatch):
    monkeypatch.setattr(dataset, "LONG_CLIP", 10)
    monkeypatch.setattr(checks, "MAX_BYTES", 100_000)
    with pytest.raises(MiraError, match="fewer frames or a smaller size"):
        data.clip(0, 0, 11)
    assert data.clip(0, 0, 11, size=(9, 16)).frames.shape == (4, 11, 9, 16, 3)


def test_bad_paths_name_their_cause(tmp_path, members):
    split = write(tmp_path / "train", members)
    assert len(open_dataset(str(split / "index.json"))) == 1
    (tmp_path / "cut.json").write_text('{"entries": [')
    (tmp_path / "list.json").write_text("[]")
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "splits: .*train"),
        (split / "000", "has no index.json"),
        (split / SHARD, "give the folder"),
        (tmp_path / "cut.json", "cannot be read as JSON"),
        (tmp_path / "list.json", "not a MIRA index"),
    ]:
        with pytest.raises(MiraError, match=message):
            open_dataset(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": {"format_version": 2, "entries": "new"}}, "version 2.*Upgrade"),
        ({"chunk_frames": [6, 5, 4]}, "does not sum"),
        ({"chunk_indices": [0, 1]}, "chunk_indices"),
        ({"chunk_indices": []}, "chunk_indices"),
        ({"chunk_indices": [0, 1, 1]}, "chunk_indices"),
        ({"n_players": 3}, "n_players"),
        ({"match_id": None}, "entries.0.match_id"),
        ({"shard": "../other.tar"}, "outside"),
        ({"shard": "/other.tar"}, "outside"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, changes, message):
    with pytest.raises(MiraError, match=message):
        open_dataset(write(tmp_path, {}, **changes))


def test_a_truncated_or_missing_shard_is_named(data):
    path = data.path / SHARD
    content = path.read_bytes()
    with tarfile.open(path) as tar:
        last = tar.getmembers()[-1]
    for length in (0, 700, last.offset, last.offset + 100, last.offset_data + 1):
        path.write_bytes(content[:length])
        with pytest.raises(MiraError, match="dataset_00000.tar is truncated"):
            data.clip(0, 0, 1)
    path.unlink()
    with pytest.raises(MiraError, match="not on disk"):
        data.clip(0, 0, 1)


@pytest.mark.parametrize(
    ("member", "content"),
    [
        (chunk.VIDEO, None),
        (chunk.VIDEO, b""),
        (chunk.VIDEO, b"not a video"),
        (chunk.VIDEO, f"{MATCH}_c00003.p0.mp4"),  # too short
        (chunk.KEY_ROWS, b"{}\n"),
        (chunk.KEY_ROWS, b"{\n" * 6),
        (chunk.KEY_ROWS, b'{"keys": "WASD"}\n' * 6),
        (chunk.KEY_ROWS, b'{"W": true}\n' * 6),
        (chunk.KEY_ROWS, b'{"Keys": ["W"]}\n' * 6),
        (chunk.KEY_ROWS, b'{"keys": [1, 0]}\n' * 6),
        (chunk.MASKS, b""),
        (chunk.MASKS, b"PK\x03\x04 cut"),
    ],
)
def test_a_damaged_member_is_named(tmp_path, members, member, content):
    name = chunk.member_name(MATCH, 0, member.format(0))
    changed = members | {name: members.get(content, content)}
    data = open_dataset(write(tmp_path, {k: v for k, v in changed.items() if v is not None}))
    with pytest.raises(MiraError, match=name):
        data.clip(0, 0, 6, players=[0])
