"""Events fall on the frames that the physics rows show, with the released data's faults."""

import json

import pytest
import tiny

from miralib.data import generate, open_dataset
from miralib.data.shard import write_shard
from miralib.store import read_tensors
from miralib.training.latents import cache_latents

# From the audit guptaishaan/mira-interp (results/source_clock_failures.json), match d83e77: each
# goal's anchor, and the frames on which each view's score rose. View 2 missed the second goal.
ANCHORS = 76.6476676, 235.3813441, 298.6217436
SCORED = (1370, 4545, 5810), (1370, 4544, 5809), (1371, 4816, 5809), (1370, 4545, 5809)


def match(folder, scored=SCORED, missing=(), goals=ANCHORS):
    """Its replays start 3 s after each goal, and last 5 s."""
    after = {"GoalScored": 0, "GoalReplayStarted": 3, "GoalReplayEnded": 8}
    anchors = [{"event_name": x, "master_sec": t + s} for t in goals for x, s in after.items()]
    anchors.append({"event_name": "KickoffEnded", "master_sec": 10.15})
    numbers = [n for n in range(76) if n not in missing]
    view = {"team": 0, "frames": 80 * len(numbers), "duration": 4 * len(numbers)}
    views = [view | {"player_id": n, "anchors": anchors} for n in range(len(scored))]
    entry = {"match_id": "m", "shard": "s.tar", "n_players": len(views), "perspectives": views}
    entry |= {"chunk_frames": [80] * len(numbers), "chunk_indices": numbers}
    (folder / "index.json").write_text(json.dumps({"entries": [entry]}))

    def rows(number, frames):
        totals = (sum(x <= t for x in frames) for t in range(80 * number, 80 * number + 80))
        row = b'{"game": {"score_blue": %d, "score_orange": %d}}\n'
        return b"".join(row % (n // 2, n - n // 2) for n in totals)

    name = "m_c{:05d}.p{}.physics.jsonl"
    members = ((name.format(n, p), rows(n, x)) for n in numbers for p, x in enumerate(scored))
    write_shard(folder / "s.tar", members)
    return open_dataset(folder).matches[0]


def frames(entry, name, player=0):
    return [event.frame for event in entry.events(player) if event.name == name]


def test_events_follow_each_views_score_but_not_one_that_is_late(tmp_path):
    entry = match(tmp_path)
    assert frames(entry, "GoalScored") == [1370, 4545, 5810]
    assert frames(entry, "GoalReplayStarted", 1) == [1430, 4604, 5869]
    assert frames(entry, "GoalScored", 2) == [1371, 4546, 5809]
    assert frames(entry, "KickoffEnded") == [40]


def test_one_goal_is_enough_even_if_half_of_the_views_miss_it(tmp_path):
    entry = match(tmp_path, [(1640,), (1370,)], goals=ANCHORS[:1])
    assert frames(entry, "GoalScored") == frames(entry, "GoalScored", 1) == [1370]


def test_missing_chunks_are_allowed_for(tmp_path):
    entry = match(tmp_path, SCORED[:1], missing=(0, 20, 56))  # the second goal is in chunk 56
    assert frames(entry, "GoalScored") == [1370 - 80, 54 * 80, 5810 - 240]
    assert frames(entry, "GoalReplayEnded") == [1530 - 80, 4705 - 240, 5970 - 240]


@pytest.mark.usefixtures("seeded", "home")
def test_skip_replays_cuts_the_same_frames_when_the_anchors_are_late(tmp_path, dino):
    data = generate(tmp_path, 1, 12, seed=8, size=tiny.SIZE, workers=1)
    codec = tiny.model(dino).codec

    def replays():
        (file,) = cache_latents(codec, open_dataset(tmp_path))
        return file, read_tensors(file)[0]["replay"]

    (file, wanted), index = replays(), json.loads((tmp_path / "index.json").read_text())
    for view in index["entries"][0]["perspectives"]:
        for anchor in view["anchors"]:
            anchor["master_sec"] += 8.13
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert open_dataset(tmp_path).matches[0].events() == data.matches[0].events()
    other, found = replays()
    assert other != file and wanted.any() and found.equal(wanted)
