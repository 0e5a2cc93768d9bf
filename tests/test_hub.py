"""Datasets and models by name. The real client talks to a stand-in for the hub, on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
import test_data_reader as released
import tiny
import torch
from test_data_reader import members  # noqa: F401

from miralib import MiraError, load, open_dataset
from miralib.data import dataset, index
from miralib.data.video import encode_h264
from miralib.hub import pretrained

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its one repository, `us/it`, and the files that were fetched from it."""
    folder, fetched = tmp_path / "repository", []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            files = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
            name = path.partition("/resolve/")[2].partition("/")[2]
            if "/us/it" not in path:
                return self.send_error(404)
            if name and (folder / "gated").exists():
                self.send_response(401)
                self.send_header("X-Error-Code", "GatedRepo")
                return self.end_headers()
            if name:
                body = (folder / name).read_bytes()
                fetched.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                rows = [(x, (folder / x).read_bytes()) for x in files]
                listed = [
                    {"path": x, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for x, b in rows
                ]
                body = json.dumps([row | {"type": "file"} for row in listed]).encode()
            else:
                siblings = [{"rfilename": x} for x in files]
                body = json.dumps({"id": "us/it", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield folder, fetched
        server.shutdown()


def test_only_the_first_shards_of_a_dataset_of_720p_are_fetched(hub, members):  # noqa: F811
    folder, fetched, large = *hub, dict(members)
    for view in range(4):
        video, times = BytesIO(), released.CHUNKS[1]
        images = [np.full((720, 1280, 3), released.grey(view, t), np.uint8) for t in times]
        encode_h264(video, images, released.FPS, "yuv420p", {"crf": "1", "preset": "ultrafast"})
        large[f"{released.MATCH}_c00001.p{view}.mp4"] = video.getvalue()
    split = released.write(folder / "train", large)
    content = json.loads((split / "index.json").read_bytes())
    content["entries"].append(content["entries"][0] | {"match_id": "next", "shard": "next.tar"})
    (split / "index.json").write_text(json.dumps(content))
    shutil.copy(split / released.SHARD, split / "next.tar")

    with pytest.raises(MiraError, match="how many shards"):
        open_dataset("us/it")
    data = open_dataset("us/it", shards=1)
    assert fetched == ["train/index.json", f"train/{released.SHARD}"] and len(data) == 1
    assert data.clip(0, 7, 1).frames.shape == (4, 1, 720, 1280, 3)
    clip = data.clip(0, 6, 5, size=(64, 112))
    greys = released.grey(np.arange(4)[:, None], np.arange(6, 11))
    assert np.abs(clip.frames.mean((2, 3, 4)) - greys).max() < 1.9
    assert np.array_equal(clip.keys, released.HELD[:, 6:11])
    assert [len(open_dataset(split, shards)) for shards in (1, 2, 9)] == [1, 2, 2]
    with pytest.raises(MiraError, match="no index.json"):
        open_dataset("us/it/test", shards=1)


def test_the_released_data_says_its_terms_first(hub, members, monkeypatch, capsys):  # noqa: F811
    folder, fetched = hub
    monkeypatch.setattr(dataset, "RELEASED", Path("us/it"))
    released.write(folder / "dev", members)
    for name, shards in (("us/it/dev", None), ("us/it/validation", 1)):
        with pytest.raises(MiraError, match="is gated.* train, dev, test.* about 3 GB"):
            open_dataset(name, shards)
    (folder / "gated").touch()
    with pytest.raises(MiraError, match="us/it is gated, and you have no access.*hf auth login"):
        open_dataset("us/it/dev", shards=2)
    assert "about 6 GB" in capsys.readouterr().out and not fetched
    (folder / "gated").unlink()
    assert len(open_dataset("us/it/dev", shards=2)) == 1


def test_a_pushed_model_loads_by_its_name(hub, monkeypatch):
    folder, model, made = hub[0], tiny.model(), []
    api = huggingface_hub.HfApi
    monkeypatch.setattr(
        api, "create_repo", lambda _, name, private, exist_ok: made.append((name, private))
    )
    monkeypatch.setattr(
        api, "upload_folder", lambda _, repo_id, folder_path: shutil.copytree(folder_path, folder)
    )
    model.push("us/it")
    assert made == [("us/it", True)] and tiny.same_weights(load("us/it").world, load(folder).world)
    with pytest.raises(MiraError, match="no folder us/other, and Hugging Face gave no model"):
        load("us/other")
    with pytest.raises(MiraError, match="no model at repository/typo"):
        load("repository/typo")


def test_an_index_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "index.json").open("wb") as file:
        file.truncate(index.MAX_BYTES + 1)  # it takes no room on most disks
    with pytest.raises(MiraError, match="limit of 4 GiB"):
        open_dataset(tmp_path)


def test_a_pretrained_network_is_float32_and_leaves_no_bar(dino, tmp_path, capsys):
    pretrained(dino).half().save_pretrained(tmp_path)
    capsys.readouterr()
    assert pretrained(str(tmp_path)).dtype == torch.float32
    assert not capsys.readouterr().err
