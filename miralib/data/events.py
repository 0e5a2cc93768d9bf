"""Put a match's events on its frames.

An anchor is a time on the match's clock. The released recordings lost about their first 8 s
(appendix B.1), which the index's offsets leave out. So where a match has physics rows, the frames
on which its score rises say how the two clocks differ.
"""

from bisect import bisect_right
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple

from miralib.data import chunk
from miralib.data.shard import Shard, blame

if TYPE_CHECKING:
    from miralib.data.index import Entry

# Seconds by which a goal's offset may differ from the usual one. A view's clock can slip by half a
# second, whereas a view that misses a goal shows the new score after the replay, 13 s late.
SLIP = 2.0


class Event(NamedTuple):
    name: str
    frame: int


def place_events(entry: "Entry", player: int, shard: Shard | None) -> list[Event]:
    """The events in order, on the frames of one view. With no `shard`, the index alone decides."""
    view = entry.perspectives[player]
    offsets = _goal_offsets(entry, player, shard) if shard else {}
    offsets = offsets or {0.0: view.recording_offset_sec or 0.0}
    times, events = sorted(offsets), []
    for anchor in sorted(view.anchors or [], key=lambda anchor: anchor.master_sec):
        # That of the last goal before it, or else of the first.
        offset = offsets[times[max(bisect_right(times, anchor.master_sec) - 1, 0)]]
        recorded = round((anchor.master_sec - offset) * view.frames / view.duration)
        events.append(Event(anchor.event_name, _without_gaps(entry, recorded)))
    return events


def _goal_offsets(entry: "Entry", player: int, shard: Shard) -> dict[float, float]:
    """Each goal's anchor -> the time at which the recording began, if that goal is to fit."""
    views: list[dict[float, float]] = []
    for number, view in enumerate(entry.perspectives):
        goals = sorted(x.master_sec for x in view.anchors or [] if x.event_name == "GoalScored")
        scored = _score_frames(entry, number, shard)
        period = view.duration / view.frames
        views.append({t: t - scored[n] * period for n, t in enumerate(goals, 1) if n in scored})
    if not (found := [offset for view in views for offset in view.values()]):
        return {}
    usual = median_high(found)  # a late score makes an offset too small, never too large
    return {t: x for t, x in views[player].items() if abs(x - usual) <= SLIP} or {0.0: usual}


def _score_frames(entry: "Entry", view: int, shard: Shard) -> dict[int, int]:
    """A number of goals -> the frame of the recording on which the score rose to it."""
    found: dict[int, int] = {}
    before, follows = 0, None
    for number, frames, start in zip(
        entry.chunk_numbers, entry.chunk_frames, _recorded_starts(entry), strict=True
    ):
        name = chunk.member_name(entry.match_id, number, chunk.PHYSICS.format(view))
        if name not in shard.members:
            continue
        with blame(f"{name} in {shard.path}"):
            lines = chunk.decode_lines(shard.read(name), range(frames))
            if number != follows:  # after a gap, nothing says when the score rose
                before = chunk.decode_goals(lines[0])
            if chunk.decode_goals(lines[-1]) != before:
                for frame, goals in enumerate(map(chunk.decode_goals, lines), start):
                    if goals > before:
                        found.setdefault(goals, frame)
                    before = goals
        follows = number + 1
    return found


def _recorded_starts(entry: "Entry") -> list[int]:
    """Each chunk's first frame, had no chunk been left out. A missing chunk is a full one."""
    full = max(entry.chunk_frames)
    chunks = enumerate(zip(entry.chunk_numbers, entry.chunks, strict=True))
    return [frames.start + (number - place) * full for place, (number, frames) in chunks]


def _without_gaps(entry: "Entry", recorded: int) -> int:
    """A frame of the recording as a frame of the match. In a gap, it is the first one after."""
    starts, chunks = _recorded_starts(entry), entry.chunks
    place = max(bisect_right(starts, recorded) - 1, 0)
    frame = chunks[place].start + recorded - starts[place]
    return frame if place == len(chunks) - 1 else min(frame, chunks[place].stop)
