"""The one cache on disk, and the keys of those who use it."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tiny
import torch

from miralib.arena import Match
from miralib.codec import Codec
from miralib.data.rendered import Rendered
from miralib.disk_cache import cached, concatenated
from miralib.errors import MiraError
from miralib.guide.played import played
from miralib.recipes.matches import DataConfig, generated
from miralib.store import read_tensors
from miralib.training.latents import cache_latents


def counted(log, scale, seed):
    with open(log, "a") as file:
        file.write(f"{seed} ")
    return {"x": torch.full((500,), scale * seed)}


def test_an_entry_is_made_once_however_many_ask(home, tmp_path):
    make = partial(counted, log := tmp_path / "log", 2)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: cached("toy", make, [1, 2]), range(3)))
    assert concatenated(cached("toy", make, [3, 1]))["x"][::500].tolist() == [6, 2]
    assert log.read_text() == "1 2 3 "
    assert concatenated(cached("toy", partial(counted, log, 5), [1]))["x"][0] == 5


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-900], lambda x: x[:-900] + bytes(900), lambda x: b""]
)
def test_a_damaged_entry_is_made_again(home, damage):
    make = partial(counted, os.devnull, 2)
    (path,) = cached("toy", make, [1])
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert cached("toy", make, [1])[0].read_bytes() == whole


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MIRALIB_HOME", str(tmp_path / "file"))
    with pytest.raises(MiraError, match="Set MIRALIB_HOME"):
        cached("toy", partial(counted, os.devnull, 2), [1])


def test_patched_bots_are_not_served_the_old_matches(home, monkeypatch):
    def pressed():
        data = generated(DataConfig(matches=1, seconds=2), (16, 24))
        return played(1, 2, 0).keys.any(), data.clip(0, 0, 40).keys.any()

    assert all(pressed()) and all(pressed()) and len(list(home.glob("data/seed*"))) == 1
    keys = Match.bot_keys
    monkeypatch.setattr(Match, "bot_keys", lambda self: keys(self) & False)
    assert not any(pressed())


def test_latents_follow_the_code_and_the_precision_and_mend_themselves(home, dino, monkeypatch):
    codec, data = tiny.model(dino).codec, Rendered(1, 0.5, size=tiny.SIZE, workers=1)
    (path,) = cache_latents(codec, data)
    whole, z = path.read_bytes(), read_tensors(path)[0]["z"]
    path.write_bytes(whole[: len(whole) // 2])
    assert cache_latents(codec, data) == [path] and path.read_bytes() == whole
    assert cache_latents(codec, data, torch.bfloat16) != [path]
    encode = Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda self, pixels: -encode(self, pixels))
    assert torch.equal(read_tensors(cache_latents(codec, data)[0])[0]["z"], -z)
