"""`miralib import`, on files as people save them."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import tiny
import torch

from miralib import KEYS, MiraError, cli, load, open_dataset
from miralib.data import importer
from miralib.data.importer import import_videos
from miralib.data.keylog import read_log
from miralib.data.video import read_video
from miralib.play.controller import Controller
from miralib.training import load_recipe

pytestmark = pytest.mark.usefixtures("seeded", "home")
TIMES = np.arange(6) / 10
HELD = [[], ["W"], ["W", "Space"], ["Space"], [], []]
PRESSES = "time,key,event\n0.1,W,down\n0.2,Space,down\n0.25,W,up\n0.4,Space,up\n"
FORMS = {
    "presses.csv": PRESSES,
    "excel.CSV": "\ufeff" + PRESSES.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "case.csv": PRESSES.upper().replace(",W,", ",w,"),
    "titled.csv": "Séance du 3 mai, à Orléans\n\n" + PRESSES.replace("up\n", "up\n\n,,\n"),
    "titled-semicolons.csv": "Keys;;\n" + PRESSES.replace(",", ";").replace(".", ","),
    "sep.csv": "sep=;\n" + PRESSES.replace(",", "; "),
    "quoted.csv": 'time,key,state\n"0,1",W,1\n"0,2",Space,1\n"0,25",W,0\n"0,4",Space,0',
    "tabs.tsv": PRESSES.replace(",", "\t"),
    "ms.csv": "Key,Time (ms),Type\nSpace,400,keyup\n"
    "W,100,keydown\nSpace,200,keydown\nW,250,keyup\n",
    "epoch.csv": "timestamp,key,event\n1700000000,,start\n"
    + PRESSES.partition("\n")[2].replace("0.", "1700000000."),
    "by-number.csv": "frame,key,pressed\n1,W,true\n2,Space,true\n3,W,false\n4,Space,false\n",
    "changes.csv": "t,keys\n0.1,W\n0.2,W+Space\n0.3,Space\n0.4,\n",
    "rows.csv": "frame,keys\n" + "".join(f'{n + 1},"{x}"\n' for n, x in enumerate(HELD)),
    "one-column.csv": "keys\n" + "".join(" ".join(x) + "\n" for x in HELD),
    "flags.csv": "My keys\nw,space\n" + "".join(f"{+('W' in x)},{+('Space' in x)}\n" for x in HELD),
    "pandas.csv": ",W,Space\n"
    + "".join(f"{n},{'W' in x},{'Space' in x}\n" for n, x in enumerate(HELD)),
    "rows.jsonl": "".join(json.dumps({"keys": x}) + "\r\n" for x in HELD) + "\r\n",
    "blanks.jsonl": "".join((json.dumps({"Keys": x}) if x else "") + "\n" for x in HELD),
    "presses.jsonl": '\ufeff{"t": 0.1, "key": "w", "down": true}\n'
    '{"t": 0.2, "key": " ", "down": true}\n\n'
    '{"t": 0.25, "key": "w", "down": false}\n{"t": 0.4, "key": " ", "down": false}',
}


def held(path):
    rows = read_log(path, TIMES, "sync").sample(TIMES, 0.1, KEYS)
    return [[KEYS[key] for key in np.flatnonzero(row)] for row in rows]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_log_says_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name].encode())
    assert held(tmp_path / name) == HELD


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_say_the_same(tmp_path, encoding):
    (tmp_path / "log.csv").write_bytes(FORMS["titled.csv"].encode(encoding))
    assert held(tmp_path / "log.csv") == HELD


@pytest.mark.parametrize(
    "text, cause",
    [
        ("frame,keys\n0,W\n1,W\n", "2 rows, and its video has 6 frames"),
        ("frame,keys\n0,\n1,\n2,\n9,\n4,\n5,\n", "Line 5 .* frame 9"),
        ("time,key,event\n0,5,W,down\n", "Line 2 .* more cells"),
        ("time_ms;key;event\n1,200;W;down\n", "decimals or thousands"),
        ("time,key,event\nnan,W,down\n", "Line 2 .* not a plain number"),
        ("time,key,event\n0.1,W,sideways\n", "neither down nor up"),
        ("time,key,event\n1700000000,W,down\n", "another clock"),
        ("time,key\n0.1,W\n", "needs a time or frame, and an event"),
        ("time,W,w\n0,1,0\n", "two columns"),
        ("dear diary\n", "no header"),
        ("", "no header"),
    ],
)
def test_an_unclear_log_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(MiraError, match=cause) as error:
        held(tmp_path / "log.csv")
    assert "log.csv" in str(error.value)


def test_any_presses_in_any_dialect_are_read_back(tmp_path):
    rng, names = np.random.default_rng(0), ["A", "FIRE", "Space"]
    for _ in range(25):
        times, keys = np.arange(40) / 20, rng.random((40, 3)) < 0.4
        part, comma = rng.choice([",.", ";.", ";,", "\t,"])
        rows = [["Time", "Key", "Event"]]
        for frame, key in np.argwhere(np.diff(keys, axis=0, prepend=False)):
            when = f"{max(0, times[frame] - rng.uniform(0, 0.04)):.3f}".replace(".", comma)
            rows.append([when, names[key].lower(), "down" if keys[frame, key] else "UP"])
        text = rng.choice(["", "log\n"]) + rng.choice(["\n", "\r\n"]).join(map(part.join, rows))
        (tmp_path / "log.csv").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
        assert np.array_equal(
            read_log(tmp_path / "log.csv", times, "x").sample(times, 0.05, names), keys
        )


def film(path, times, begun=0.0, turned=False, size=(32, 48)):
    """Its top left quarter's brightness tells the time on a clock that all players share."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"crf": "2"})
        stream.height, stream.width = size[::-1] if turned else size
        stream.codec_context.time_base = Fraction(1, 1000)
        stream.set_display_rotation(90 * turned)
        for time in times:
            image = np.zeros((*size, 3), np.uint8)
            image[: size[0] // 2, : size[1] // 2] = round(36 * (begun + time))
            frame = av.VideoFrame.from_ndarray(np.rot90(image, -turned).copy())
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.fixture
def source(tmp_path):
    """Three players begin to record at other times, and all press fire from 2 s to 3 s."""
    folder = tmp_path / "mes parties d'été" / "match 1"
    uneven = np.cumsum([0, *np.random.default_rng(0).uniform(0.02, 0.05, 170)])
    for name, begun, times in [
        ("Player 1.MP4", 0.0, np.arange(180) / 30),
        ("player 2.mov", 0.5, uneven),
        ("player 10.mkv", 0.2, np.arange(300) / 50),
    ]:
        film(folder / name, times, begun, turned=name.endswith("mov"))
        rows = [(1, "", "sync"), (2, "fire", "down"), (3, "fire", "up"), (4, name[7:-4], "down")]
        lines = [f"{time - begun},{key},{event}\n" for time, key, event in rows]
        (folder / name.lower()).with_suffix(".csv").write_text("time,key,event\n" + "".join(lines))
    (folder / "._player 2.mov").write_text("what macOS leaves behind")
    return folder.parent


def test_views_are_aligned_upright_and_in_step_with_their_keys(source, tmp_path):
    data = import_videos(source, tmp_path / "out", fps=10, warmup=0.3)
    clip, times = data.clip(0, 0, 50), 0.8 + np.arange(50) / 10
    assert (data.key_names, clip.frames.shape[2:], clip.fps) == (
        ("1", "10", "2", "FIRE"),
        (64, 96, 3),
        10,
    )
    assert np.abs(clip.frames[:, :, 8, 8, 0] / 36 - times).max() < 0.1
    assert clip.frames[:, :, 56, 88].max() < 9
    assert (clip.keys[..., 3] == ((1.99 < times) & (times < 2.99))).all()
    assert clip.keys[:, -1, :3].argmax(1).tolist() == [0, 2, 1] and len(data.chunks(0)) == 2


def test_a_tap_between_the_frames_that_are_kept_is_not_lost(tmp_path):
    film(tmp_path / "in" / "a.mp4", np.arange(12) / 30)
    (tmp_path / "in" / "a.jsonl").write_text("{}\n" * 4 + '{"keys": ["w"]}\n' + "null\n" * 7)
    data = import_videos(tmp_path / "in", tmp_path / "out", fps=10)
    assert data.key_names == KEYS and data.clip(0, 0, 4).keys[0, :, 0].tolist() == [0, 1, 0, 0]


def test_a_fault_writes_nothing_and_a_stopped_import_resumes(source, tmp_path, monkeypatch):
    out, log = tmp_path / "out", source / "match 1" / "player 2.csv"
    with pytest.raises(MiraError, match="player 1.csv has the key '1'"):
        import_videos(source, out, keys=["fire"])
    with pytest.raises(MiraError, match="before the match begins"):
        import_videos(source, out, warmup=9)
    text = log.read_text()
    log.write_text(text.replace("sync", "start"))
    with pytest.raises(MiraError, match="player 2.csv has no event 'sync'"):
        import_videos(source, out)
    log.write_text(text)
    shutil.copytree(source / "match 1", source / "match 2")
    (source / "match 2" / "extra.mp4").write_text("no video")
    with pytest.raises(MiraError, match="match 2 has 4 videos"):
        import_videos(source, out)
    with pytest.raises(MiraError, match="extra.mp4 cannot be read"):
        import_videos(source, out, separate=True)
    (source / "match 2" / "extra.mp4").unlink()
    assert not out.exists()

    import_videos(source, out, fps=5)
    whole = {path.name: path.read_bytes() for path in out.iterdir()}
    (out / "index.json").unlink(), (out / "dataset_00001.tar").unlink()
    written, write = [], importer.write_shard
    monkeypatch.setattr(importer, "write_shard", lambda *a: written.append(write(*a)))
    import_videos(source, out, fps=5)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == whole and len(written) == 1
    log.write_text(text.replace("fire", "1"))
    with pytest.raises(MiraError, match="holds other data"):
        import_videos(source, out, fps=5)


def test_another_game_trains_and_plays_from_the_command_line(source, tmp_path, dino, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    cli.main(["import", str(source), "data", "--fps", "12", "--size", "32", "32"])
    recipe = load_recipe("cpu", data=open_dataset("data"))
    assert (recipe.codec.size, recipe.codec.grid, recipe.codec.fps) == ((32, 32), (2, 2), 12)
    assert [(x.players, x.fit.batch) for x in recipe.stages] == [(1, 8), (3, 3), (3, 3)]

    small = tiny.recipe(dino)
    small["stages"][1]["players"] = 3
    del small["world"]["players"], small["world"]["key_names"], small["codec"]["fps"]
    (tmp_path / "small.json").write_text(json.dumps(small))
    cli.main(
        "train --scale smoke --data data --recipe small.json --out model --tensorboard".split()
    )
    cli.main("rollout out.mp4 --model model --seconds 0.5 --zoom 1".split())
    model, sent = load("model"), []
    assert (model.players, model.fps, model.key_names) == (3, 12, ("1", "10", "2", "FIRE"))
    assert read_video("out.mp4").shape == (6, 32, 48, 3)
    curve = EventAccumulator("model/tensorboard/single").Reload().Scalars("loss")
    history = json.loads((tmp_path / "model/history/single.json").read_text())["steps"]
    assert tiny.close(
        torch.tensor([x.value for x in curve]), torch.tensor([x["loss"] for x in history])
    )

    player = Controller(model, lambda message, jpeg: sent.append(message), car=2)
    player.receive({"type": "hello"})
    player.drive([("fire 10", 0.5)])
    player.close()
    assert [key["cap"] for key in sent[0]["keys"]] == [*"WASD"] and len(sent[0]["cars"]) == 3
    assert [x for x in sent if x["type"] == "frame"][-1]["keys"] == ["10", "FIRE"]
    with pytest.raises(SystemExit, match="The data has the keys"):
        cli.main("train --scale smoke --start model --out other".split())
