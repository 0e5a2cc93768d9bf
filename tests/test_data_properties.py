"""What holds for any request, any damage and any path. The dataset is test_data_reader's."""

import json

import numpy as np
import pytest
from test_data_reader import HELD, SHARD, members, write  # noqa: F401

from miralib.data import open_dataset
from miralib.errors import MiraError


@pytest.fixture
def folder(tmp_path, members):  # noqa: F811
    return write(tmp_path / "mes données 1", members)


def read_everything(folder):
    data = open_dataset(folder)
    for match in data.matches:
        data.meta(match), match.events(), repr(data)
        for span in data.spans(match):
            list(data.clip(match, span.start, len(span)).physics or ())


def test_any_clip_is_a_slice_of_its_span(folder):
    data, rng = open_dataset(folder), np.random.default_rng(0)
    for span in data.spans(0):
        whole = data.clip(0, span.start, len(span))
        for _ in range(15):
            first, last = np.sort(rng.integers(len(span), size=2))
            players, part = rng.integers(4, size=rng.integers(1, 4)), slice(first, last + 1)
            clip = data.clip(0, span.start + first, last + 1 - first, players=players)
            assert np.array_equal(clip.frames, whole.frames[players, part])
            assert np.array_equal(clip.keys, HELD[players, span.start :][:, part])
            assert list(clip.physics) == whole.physics[part]


@pytest.mark.parametrize("name", ["index.json", SHARD])
def test_any_damage_is_harmless_or_names_the_file(folder, name):
    rng, sound, refused = np.random.default_rng(0), (folder / name).read_bytes(), 0
    used = np.flatnonzero(np.frombuffer(sound, np.uint8))
    for _ in range(40):
        start, junk = rng.choice(used), rng.bytes(rng.integers(1, 9))
        (folder / name).write_bytes(sound[:start] + junk + sound[start + len(junk) :])
        try:
            read_everything(folder)
        except MiraError as error:
            assert str(folder) in str(error)
            refused += 1
    assert refused > 10


def test_any_value_in_an_index_is_read_or_refused(folder):
    rng, sound = np.random.default_rng(0), (folder / "index.json").read_bytes()
    values, refused = [None, True, -1, 0, 10**30, 1e-320, 1e308, "", "\0", [], [[]], {}], 0
    for _ in range(150):
        node = index = json.loads(sound)
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
            if not isinstance(node[key], dict | list) or rng.random() < 0.05:
                break
            node = node[key]
        node[key] = values[rng.integers(len(values))]
        (folder / "index.json").write_text(json.dumps(index))
        try:
            data = open_dataset(folder)
            data.clip(0, 11, 1, players=[0]), data.fingerprint(), repr(data)
            assert all(len(data.matches[0].events(view)) in (0, 2) for view in range(4))
        except MiraError:
            refused += 1
    assert refused > 30


def test_no_path_in_an_index_leaves_its_folder(folder):
    rng, index = np.random.default_rng(0), json.loads((folder / "index.json").read_bytes())
    parts, accepted = ["..", ".", "/", "/", "\\", "000", "C:", "~", "a.tar", " ", "\0"], 0
    for _ in range(300):
        index["entries"][0]["shard"] = "".join(rng.choice(np.array(parts, object), 4))
        (folder / "index.json").write_text(json.dumps(index))
        try:
            data = open_dataset(folder)
        except MiraError as error:
            assert "shard" in str(error)
        else:
            assert (data.path / data.matches[0].shard).resolve().is_relative_to(folder.resolve())
            accepted += 1
    assert 30 < accepted < 270
