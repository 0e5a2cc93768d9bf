"""Let the bots play, and write their matches in the MIRA format, one shard a match."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from miralib.data import chunk
from miralib.data.checks import Size, fits_memory, image_size, positive, whole
from miralib.data.clip import Clip, Row
from miralib.data.dataset import Dataset, open_dataset
from miralib.data.folder import RECIPE, shard_path, writing
from miralib.data.index import FORMAT_VERSION
from miralib.data.shard import Shard, write_shard
from miralib.data.workers import cores, run_each
from miralib.errors import MiraError

# The arena is imported inside the functions, so that reading data never loads the simulator.
if TYPE_CHECKING:
    from miralib.arena import Match

CHUNK_FRAMES = 80
MAX_MATCHES = 1_000_000
MAX_SECONDS = 3600
EVENT_TYPES = {
    "KickoffEnded": 0,
    "GoalScored": 1,
    "GoalReplayStarted": 2,
    "GoalReplayEnded": 3,
    "KickoffStarted": 4,
    "Demolition": 5,
}


@dataclass(frozen=True)
class MatchSettings:
    """All that decides what a match's shard holds. Shards of one recipe can share a folder."""

    format_version: int  # of the dataset
    world_version: int | str  # of the simulator
    seed: int  # from which each match's follows
    frames: int  # in a match
    size: Size  # of a view
    noise: bool  # some players' keys are at times replaced by none, or by random ones
    physics: bool  # the shards hold physics rows


def match_seed(seed: int, number: int) -> int:
    """Differs for every pair, and is never below MAX_MATCHES: smaller seeds are always unseen."""
    return (seed + 1) * MAX_MATCHES + number


def match_name(seed: int, number: int) -> str:
    return f"seed{seed}-{number:05d}"


def plan(
    matches: int, seconds: float, seed: int, size: Size | None, noise: bool, physics: bool
) -> MatchSettings:
    """Check the arguments of `generate`."""
    from miralib.arena import FPS, WORLD_VERSION

    if whole("matches", matches, 1) > MAX_MATCHES:
        raise MiraError(f"matches must be at most {MAX_MATCHES:,} for one seed, not {matches:,}")
    if not 1 / FPS <= positive("seconds", seconds) <= MAX_SECONDS:
        raise MiraError(f"seconds must be from {1 / FPS} to {MAX_SECONDS}, not {seconds}")
    return MatchSettings(
        format_version=FORMAT_VERSION,
        world_version=WORLD_VERSION,
        seed=whole("seed", seed, 0),
        frames=round(seconds * FPS),
        size=_view_size(size, CHUNK_FRAMES),
        noise=bool(noise),
        physics=bool(physics),
    )


def record(match: "Match", frames: int, size: Size | None = None) -> Clip:
    """Let the bots play `frames` frames from the match's current one. The match moves on."""
    frames = whole("frames", frames, 1)
    return play(match, frames, _view_size(size, frames), physics=True)[0]


def generate(
    out: str | Path,
    matches: int = 4,
    seconds: float = 60,
    seed: int = 0,
    size: Size | None = None,
    noise: bool = True,
    workers: int | None = None,
    physics: bool = True,
) -> Dataset:
    """Write `matches` matches of `seconds` each to the folder `out`, and open them.

    The same call again finishes an interrupted run, and one with more `matches` adds to it.
    `size` defaults to the arena's, and `workers` to one process a core.
    """
    from miralib.arena import Match

    recipe = plan(matches, seconds, seed, size, noise, physics)
    out, matches = Path(out).expanduser().absolute(), int(matches)
    workers = whole("workers", cores() if workers is None else workers, 1)
    if not (out / RECIPE).exists():
        # The renderer's refusal comes before anything is written, and it compiles only once.
        Match(0).render(recipe.size)
    with writing(out, asdict(recipe)) as folder:
        if folder.indexed() > matches:
            raise MiraError(f"{out} already holds {folder.indexed()} matches, more than {matches}.")
        missing = [n for n in range(matches) if not folder.has(n, _last_member(recipe, n))]
        with closing(run_each(partial(_write_match, out, recipe), missing, workers)) as done:
            for _ in tqdm(done, "matches", matches, initial=matches - len(missing), unit="match"):
                pass
        folder.write_index(asdict(recipe), [_entry(shard_path(out, n)) for n in range(matches)])
    return open_dataset(out)


def _view_size(size: Size | None, frames: int) -> Size:
    """The size to render at, if that many frames of it fit in memory."""
    from miralib.arena import TEAMS, VIEW_SIZE

    height, width = image_size(VIEW_SIZE if size is None else size)
    fits_memory(len(TEAMS) * frames * height * width * 3)
    return height, width


def play(match: "Match", frames: int, size: Size, physics: bool) -> tuple[Clip, np.ndarray]:
    """The next frames, and bool [P, T]: which of their key rows are noise."""
    from miralib.arena import FPS

    steps, rows = [], []
    for _ in range(frames):
        keys = match.bot_keys()
        steps.append((*match.render_with_masks(size), keys, match.noisy()))
        if physics:
            rows.append(match.physics_row())
        match.step(keys)
    views, masks, held, noisy = (np.stack(column, 1) for column in zip(*steps, strict=True))
    return Clip(views, held, masks, rows if physics else None, FPS), noisy


def _write_match(out: Path, recipe: MatchSettings, number: int) -> None:
    write_shard(shard_path(out, number), _members(recipe, number))


def _last_member(recipe: MatchSettings, number: int) -> str:
    from miralib.arena import TEAMS

    last, masks = (recipe.frames - 1) // CHUNK_FRAMES, chunk.MASKS.format(len(TEAMS) - 1)
    return chunk.member_name(match_name(recipe.seed, number), last, masks)


def _members(recipe: MatchSettings, number: int) -> Iterator[tuple[str, bytes]]:
    """Play one match, holding one chunk in memory at a time."""
    from miralib.arena import Match

    match = Match(match_seed(recipe.seed, number), noise=recipe.noise)
    match_id = match_name(recipe.seed, number)
    for position, start in enumerate(range(0, recipe.frames, CHUNK_FRAMES)):
        frames = min(CHUNK_FRAMES, recipe.frames - start)
        clip, noisy = play(match, frames, recipe.size, recipe.physics)
        meta = {
            "match_id": match_id,
            "seed": match.seed,
            "arena": match.arena,
            "start": start,
            "frames": frames,
            "noise": [
                {"kind": kind, "frames": (start + np.flatnonzero(rows)).tolist()}
                for kind, rows in zip(match.noise, noisy, strict=True)
            ],
            "events": [
                {"name": event.name, "frame": int(event.frame)}
                for event in match.events
                if start <= event.frame < start + frames
            ],
        }
        for member, data in chunk.encode_chunk(clip, meta):
            yield chunk.member_name(match_id, position, member), data


def _entry(path: Path) -> Row:
    """A match's index entry. It comes from the shard, so a resumed run needs no other record."""
    from miralib.arena import FPS, TEAMS

    shard = Shard(path)
    metas = [json.loads(shard.read(name)) for name in shard.members if name.endswith(chunk.META)]
    frames = sum(meta["frames"] for meta in metas)
    anchors = [
        {
            "event_type": EVENT_TYPES[event["name"]],
            "event_name": event["name"],
            "master_sec": event["frame"] / FPS,
        }
        for meta in metas
        for event in meta["events"]
    ]
    view = {"frames": frames, "duration": frames / FPS, "anchors": anchors}
    return {
        **{field: metas[0][field] for field in ("match_id", "seed", "arena")},
        "shard": path.name,
        "n_players": len(TEAMS),
        "chunk_frames": [meta["frames"] for meta in metas],
        "perspectives": [{"player_id": i, "team": team} | view for i, team in enumerate(TEAMS)],
    }
