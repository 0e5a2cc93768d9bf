import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from jupyterlab.labapp import LabApp

from miralib import lab as module
from miralib import reader_copy
from miralib.classroom import handout
from miralib.errors import MiraError
from miralib.lab import FIRST_CHAPTER, lab

BOOK = {"01_play.ipynb": "notebook", "01_play.py": "script", "results/flow.json": "{}"}


@pytest.fixture
def launches(tmp_path, monkeypatch):
    """A three-file book, and the arguments of each JupyterLab that would have started."""
    source = tmp_path / "source"
    for name, text in {**BOOK, ".ipynb_checkpoints/01_play.ipynb": "litter"}.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    calls = []
    for user in (module, reader_copy):
        monkeypatch.setattr(user, "bundled", {"notebooks": source, "docs": tmp_path / "none"}.get)
    monkeypatch.setattr(LabApp, "launch_instance", calls.append)
    monkeypatch.chdir(tmp_path)
    return calls


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_the_book_is_copied_to_a_default_folder(tmp_path, launches):
    lab()
    assert contents(tmp_path / "mira-book") == BOOK
    assert len(launches) == 1


def test_a_changed_file_is_kept_and_a_deleted_one_comes_back(tmp_path, launches, capsys):
    lab("book")
    (tmp_path / "book/01_play.py").write_text("scripT")  # the same size
    (tmp_path / "book/notes.txt").write_text("mine")
    (tmp_path / "book/results/flow.json").unlink()
    lab("book")
    assert contents(tmp_path / "book") == {**BOOK, "01_play.py": "scripT", "notes.txt": "mine"}
    assert "Kept your own 01_play.py." in capsys.readouterr().out


def test_a_fresh_script_does_not_hide_a_changed_notebook(tmp_path, launches):
    lab("book")
    (tmp_path / "book/01_play.ipynb").write_text("mine")
    (tmp_path / "book/01_play.py").unlink()
    lab("book")
    assert not (tmp_path / "book/01_play.py").exists()


def test_a_restored_notebook_is_no_newer_than_its_changed_script(tmp_path, launches):
    lab("book")
    (tmp_path / "book/01_play.py").write_text("mine")
    os.utime(tmp_path / "book/01_play.py", (1e9, 1e9))
    (tmp_path / "book/01_play.ipynb").unlink()
    lab("book")
    assert (tmp_path / "book/01_play.ipynb").stat().st_mtime == 1e9


def test_the_book_opens_in_place(tmp_path, launches, capsys):
    before = contents(tmp_path / "source")
    lab("source")
    assert contents(tmp_path / "source") == before
    assert "Kept" not in capsys.readouterr().out
    assert f"--ServerApp.root_dir={tmp_path}" in launches[0]  # where ../docs is
    assert f"--LabApp.default_url=/lab/tree/source/{FIRST_CHAPTER}" in launches[0]


@pytest.mark.parametrize("copy", [lab, handout])
def test_every_link_in_a_copy_leads_to_a_file_in_it(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(LabApp, "launch_instance", lambda arguments: None)
    copy(tmp_path)
    targets = {
        (page.parent / link).resolve()
        for page in [*tmp_path.rglob("*.ipynb"), *tmp_path.rglob("*.md")]
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))[#)]", page.read_text("utf-8"))
    }
    assert tmp_path / "docs/papers.md" in targets and tmp_path / "06_players.ipynb" in targets
    assert [x for x in targets if not (x.is_file() and x.is_relative_to(tmp_path))] == []


def test_bad_arguments_start_nothing(tmp_path, launches):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(MiraError, match="Cannot copy the book to .*taken"):
        lab("taken")
    with pytest.raises(MiraError, match="port"):
        lab("book", port=70000)
    assert (tmp_path / "taken").read_text() == "mine"
    assert not (tmp_path / "book").exists()
    assert not launches


@pytest.mark.skipif(sys.platform == "win32", reason="stops the server with a POSIX signal")
def test_jupyterlab_serves_every_chapter_on_loopback_whatever_the_timestamps(tmp_path):
    folder, runtime = tmp_path / "my book's é", tmp_path / "runtime"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = f"from miralib.lab import lab; lab({str(folder)!r}, port={port}, browser=False)"
    env = {
        **os.environ,
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_DATA_DIR": str(tmp_path / "data"),
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
    }
    server = subprocess.Popen([sys.executable, "-c", code], env=env, stdin=subprocess.DEVNULL)
    try:
        for _ in range(1200):
            assert server.poll() is None
            if list(runtime.glob("jpserver-*-open.html")):  # written after the JSON file
                break
            time.sleep(0.1)
        info = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        assert info["hostname"] == "127.0.0.1"
        get, url, token = build_opener(ProxyHandler({})).open, info["url"], info["token"]
        with pytest.raises(HTTPError, match="403"):
            get(f"{url}api/contents", timeout=60)
        with get(f"{url}?token={token}", timeout=60) as page:
            assert f"/lab/tree/{FIRST_CHAPTER}" in page.url
        notebooks = sorted(folder.glob("*.ipynb"))
        assert folder / FIRST_CHAPTER in notebooks
        for notebook in notebooks:
            os.utime(notebook.with_suffix(".py"), (1e9, 1e9))  # as after a slow clone
            with get(f"{url}api/contents/{notebook.name}?token={token}", timeout=60) as reply:
                opened = json.load(reply)["content"]
            assert opened["metadata"]["kernelspec"]["name"] == "python3"
            assert any("parameters" in c["metadata"].get("tags", ()) for c in opened["cells"])
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)
