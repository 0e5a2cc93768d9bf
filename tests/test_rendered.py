"""Matches that are rendered on demand are those that `generate` writes."""

import subprocess
import sys

import numpy as np
import pytest

from miralib import table
from miralib.arena import Match
from miralib.codec import Codec
from miralib.config import changed
from miralib.data import generate, record, rendered
from miralib.data.dataset import Piece
from miralib.data.generate import MAX_MATCHES
from miralib.data.rendered import Rendered
from miralib.data.workers import run_each
from miralib.errors import MiraError
from miralib.recipes import load_recipe
from miralib.training.latents import cache_latents

SIZE, SECONDS, SEED = (16, 24), 9, 8  # the first match has an early goal
FRAMES = 20 * SECONDS


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), 2, SECONDS, SEED, SIZE, workers=1)


def same(a, b):
    return all(np.array_equal(getattr(a, n), getattr(b, n)) for n in ("frames", "keys", "masks"))


def test_rendered_matches_are_the_generated_ones(written):
    data = Rendered(2, SECONDS, SEED, SIZE, workers=2)
    clips = list(data.clips([Piece(number, 0, FRAMES) for number in range(2)]))
    for ours, theirs, clip in zip(data.matches, written.matches, clips, strict=True):
        for name in ("match_id", "seed", "frames", "fps", "teams"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.seed >= MAX_MATCHES and ours.events() == theirs.events()
        assert same(clip, record(Match(theirs.seed), FRAMES, SIZE))
        stored = written.clip(theirs, 0, FRAMES)
        assert np.array_equal(clip.keys, stored.keys) and np.array_equal(clip.masks, stored.masks)
        assert np.abs(clip.frames - stored.frames.astype(float)).mean() < 5  # H.264 is lossy
    assert "GoalReplayEnded" in {event.name for m in data.matches for event in m.events()}
    assert data.world_version == written.world_version


def test_events_are_known_before_anything_is_rendered(written):
    data = Rendered(2, SECONDS, SEED, SIZE)
    data.clip(0, 0, 5)
    assert [m.events() for m in data.matches] == [m.events() for m in written.matches]


@pytest.mark.parametrize("job_bytes", [rendered.JOB_BYTES, 0])
def test_pieces_come_in_the_order_asked_for(monkeypatch, job_bytes):
    monkeypatch.setattr(rendered, "JOB_BYTES", job_bytes)
    data = Rendered(2, 2, 3, SIZE, workers=1)
    whole = [record(Match(match.seed), 40, SIZE) for match in data.matches]
    pieces = [(1, 2, 5, [3, 0]), (1, 20, 4, [1]), (1, 22, 4, [1]), (0, 30, 10, [2]), (0, 0, 1, [2])]
    clips = data.clips([Piece(*piece) for piece in pieces])
    for (match, start, frames, views), clip in zip(pieces, clips, strict=True):
        for name in ("frames", "keys", "masks"):
            wanted = getattr(whole[match], name)[views, start : start + frames]
            assert np.array_equal(getattr(clip, name), wanted)


def test_workers_stay_a_bounded_way_ahead_of_the_reader(tmp_path):
    paths = [tmp_path / str(number) for number in range(12)]
    results = run_each(type(tmp_path).touch, paths, 2)
    next(results), next(results)
    results.close()
    assert 2 <= len(list(tmp_path.iterdir())) <= 5


def test_other_matches_have_another_fingerprint():
    kinds = [(2, 1, 0, SIZE), (3, 1, 0, SIZE), (2, 2, 0, SIZE), (2, 1, 1, SIZE), (2, 1, 0, (8, 8))]
    assert len({Rendered(*kind).fingerprint() for kind in kinds}) == len(kinds)
    assert Rendered(2, 1, workers=1).fingerprint() == Rendered(2, 1, workers=2).fingerprint()


def test_bad_requests_are_refused():
    data = Rendered(1, 3600)
    for call, cause in [
        (lambda: Rendered(0, 1), "matches"),
        (lambda: Rendered(1, 1, seed=-1), "seed"),
        (lambda: Rendered(1, 1, workers=0), "workers"),
        (lambda: data.clip(1, 0, 1), "no match 1"),
        (lambda: data.clip(0, 71_999, 2), "it has 72000 frames"),
        (lambda: data.clip(0, 0, 1, players=[4]), "players"),
        (lambda: data.clip(0, 0, 72_000), "GiB"),
        (lambda: data.meta(0), "generate"),
    ]:
        with pytest.raises(MiraError, match=cause):
            call()


def test_rendering_loads_neither_torch_nor_a_video_library():
    code = (
        "import sys; from miralib.data.rendered import Rendered; Rendered(1, 1).clip(0, 0, 1);"
        "print({'av', 'PIL', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_match_is_played_once_for_its_latents(home, monkeypatch):
    played, step = [], table.Match.step
    monkeypatch.setattr(table.Match, "step", lambda *given: played.append(step(*given)))
    shape = {"size": (48, 80), "extractor_size": (42, 70), "features": "pixels", "channels": 1536}
    codec = Codec(changed(load_recipe("smoke", game="table").codec, shape))
    cache_latents(codec, Rendered(1, 1, workers=1, game="table"))
    assert len(played) == 20
