"""`miralib import`, on files as people save them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
import tiny
import torch

from miralib import KEYS, MiraError, cli, load, open_dataset
from miralib.data import importer
from miralib.data.importer import import_videos
from miralib.data.video import read_video
from miralib.play.controller import Controller
from miralib.training import load_recipe

pytestmark = pytest.mark.usefixtures("seeded", "home")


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
        (32, 48, 3),
        10,
    )
    assert np.abs(clip.frames[:, :, 8, 8, 0] / 36 - times).max() < 0.1
    assert clip.frames[:, :, 28, 44].max() < 9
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
    with pytest.raises(MiraError, match="extra.mp4 has no log"):
        import_videos(source, out)
    (source / "match 2" / "extra.csv").write_text(text)
    with pytest.raises(MiraError, match="match 2 has 4 videos"):
        import_videos(source, out)
    with pytest.raises(MiraError, match="extra.mp4 cannot be read"):
        import_videos(source, out, separate=True)
    (source / "match 2" / "extra.mp4").unlink()
    with pytest.raises(MiraError, match="extra.csv is a log with no video"):
        import_videos(source, out)
    (source / "match 2" / "extra.csv").unlink()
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


def take(folder, log, name="a.mp4", **options):
    """One second of video, with that log."""
    film(folder / name, np.arange(20) / 20, **options)
    (folder / name).with_suffix(".csv").write_text(log)
    return folder


def test_an_axis_is_two_keys_in_all_logs_and_the_table_says_how_long(tmp_path, capsys):
    take(tmp_path / "in", "time,steer,hp\n0,-0.9,70\n0.25,0,70\n")
    take(tmp_path / "in", "time,steer,hp\n0.1,0.8,70\n0.3,0.1,70\n0.7,1,70\n", "b.flv")
    (tmp_path / "in" / "notes.md").write_text("Two players")
    options = "--axes steer 0.5 --ignore hp *.md".split()
    cli.main(["import", str(tmp_path / "in"), str(tmp_path / "out"), *options])
    data = open_dataset(tmp_path / "out")
    assert data.key_names == ("STEER-", "STEER+")
    assert data.clip(0, 0, 20).keys.sum(1).tolist() == [[5, 0], [0, 10]]
    said = capsys.readouterr().out
    assert "| STEER- | 1 | 0.25 | 12.5% |\n| STEER+ | 2 | 0.50 | 25.0% |" in said
    assert "notes.md is left out" in said


@pytest.mark.parametrize(
    "video, size, wanted",
    [((48, 80), None, (48, 80)), ((90, 160), None, (64, 112)), ((90, 160), (48, 80), (48, 80))],
)
def test_small_views_are_not_enlarged(tmp_path, video, size, wanted):
    data = import_videos(take(tmp_path / "in", "time,W\n", size=video), tmp_path / "out", size=size)
    assert data.clip(0, 0, 1).frames.shape[2:4] == wanted


def test_a_model_that_spells_the_keys_otherwise_still_fits(tmp_path):
    source = take(tmp_path / "in", "time,ArrowUp,Shift\n0.2,1,1\n")
    data = import_videos(source, tmp_path / "out", keys=["ArrowUp", "Shift"])
    assert data.key_names == ("UP", "LShiftKey")
    assert data.has_keys(("ARROWUP", "SHIFT")) and not data.has_keys(("SHIFT", "ARROWUP"))


def test_a_second_import_mends_a_damaged_shard(tmp_path, capsys):
    source, shard = take(tmp_path / "in", "time,W\n0.2,1\n"), tmp_path / "out/dataset_00000.tar"
    import_videos(source, shard.parent)
    whole = shard.read_bytes()
    for damaged in (whole[:2000], whole[:1700] + b"\xff" * 9 + whole[1709:], b""):
        shard.write_bytes(damaged)
        import_videos(source, shard.parent)
        assert shard.read_bytes() == whole and "is damaged" in capsys.readouterr().out


def test_two_imports_into_one_folder_both_succeed(tmp_path):
    source = take(tmp_path / "in", "time,W\n0.2,1\n")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(import_videos, [source] * 3, [tmp_path / "out"] * 3))
    alone = import_videos(source, tmp_path / "alone")
    assert {data.fingerprint() for data in found} == {alone.fingerprint()}


def test_a_folder_goes_on_only_with_the_same_videos_and_keys(tmp_path):
    source, out = take(tmp_path / "in", "time,gas\n0,0.3\n0.5,0.9\n"), tmp_path / "out"
    before = import_videos(source, out, axes={"gas": 0.5}).fingerprint()
    with pytest.raises(MiraError, match="holds other keys"):
        import_videos(source, out, axes={"gas": 0.2})
    video = (source / "a.mp4").read_bytes()
    (source / "a.mp4").write_bytes(video.replace(b"videolan", b"VideoLAN"))
    with pytest.raises(MiraError, match="holds other data .videos"):
        import_videos(source, out, axes={"gas": 0.5})
    recipe = json.loads((out / "recipe.json").read_text())
    del recipe["videos"]  # as 0.1.0 wrote it
    (out / "recipe.json").write_text(json.dumps(recipe))
    assert import_videos(source, out, axes={"gas": 0.5}).fingerprint() == before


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
