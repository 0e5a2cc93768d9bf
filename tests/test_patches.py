"""A cell's patches reach another process, or are refused by name."""

import importlib
import pickle
import subprocess
import sys
from functools import lru_cache

import pytest

from miralib import files, keys, patches
from miralib.errors import MiraError
from miralib.patches import Parcel, settle

LIBRARY = """
LEVEL = 1

def double(x):
    return 2 * x

def triple(x):
    return 3 * x

class Box:
    def size(self):
        return 5

def report():
    return [LEVEL, double(1), triple(1), Box().size()]
"""
CELL = """
import functools
import shelf

double, triple = shelf.double, shelf.triple
shelf.LEVEL = 7
shelf.double = lambda x: -double(x)
shelf.triple = functools.wraps(triple)(lambda x: 10 * triple(x))
shelf.Box.size = lambda self: shelf.LEVEL + 1
"""


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("shelf")
    del sys.modules["shelf"]


def elsewhere(parcel):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).open()())"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(parcel), capture_output=True
    )
    return (done.stdout or done.stderr).decode().strip()


def test_constants_functions_wrappers_and_methods_are_carried_over(shelf):
    exec(CELL, {"__name__": "__main__"})
    assert shelf.report() == [7, -2, 30, 8]
    assert elsewhere(Parcel(shelf.report)) == "[7, -2, 30, 8]"


def test_a_file_that_was_edited_since_its_import_is_refused_by_name(shelf, tmp_path):
    (tmp_path / "shelf.py").write_text(LIBRARY.replace("2 * x", "2000 * x"))
    assert "would run other code for shelf.double. If you have edited" in elsewhere(
        Parcel(shelf.report)
    )


def test_a_patch_that_cannot_travel_is_refused_by_name(shelf):
    cell = "import shelf, threading; lock = threading.Lock(); shelf.double = lambda x: lock"
    exec(cell, {"__name__": "__main__"})
    assert "would run other code for shelf.report" in elsewhere(Parcel(shelf.report))
    with pytest.raises(MiraError, match="cannot be sent.*lock"):
        Parcel(shelf.double)


def test_a_patch_that_an_import_bypasses_is_refused(monkeypatch):
    from miralib import store

    settle([store.write_json])
    monkeypatch.setattr(files, "atomic", lambda path: path)
    with pytest.raises(MiraError, match=r"miralib.files.atomic, but miralib.store.atomic"):
        settle([store.write_json])


@lru_cache
def counted():
    return len(keys.KEYS)


def test_a_memo_is_emptied_when_its_code_changes(monkeypatch):
    monkeypatch.setattr(patches, "_memos", {})
    settle([lambda: counted()])
    assert counted() == 9
    monkeypatch.setattr(keys, "KEYS", ("W",))
    settle([lambda: counted()])
    assert counted() == 1
