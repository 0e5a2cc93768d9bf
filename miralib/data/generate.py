"""Let the bots play, and write their matches in the MIRA format, one shard a match."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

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
from miralib.game import ARENA, Game, Match, get_game
from miralib.keys import KEYS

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
    game: str  # its name
    world_version: int | str  # of its simulator
    seed: int  # from which each match's follows
    frames: int  # in a match
    size: Size  # of a view
    noise: bool  # some players' keys are at times replaced by none, or by random ones
    physics: bool  # the shards hold physics rows


def match_seed(seed: int, number: int) -> int:
    """Differs for every pair, and is never below MAX_MATCHES: smaller seeds are always unseen."""
    return (seed + 1) * MAX_MATCHES + number


def match_name(recipe: MatchSettings, number: int) -> str:
    prefix = "" if recipe.game == ARENA else f"{recipe.game}-"
    return f"{prefix}seed{recipe.seed}-{number:05d}"


def plan(
    game: Game,
    matches: int,
    seconds: float,
    seed: int,
    size: Size | None,
    noise: bool,
    physics: bool,
) -> MatchSettings:
    """Check the arguments of `generate`."""
    if whole("matches", matches, 1) > MAX_MATCHES:
        raise MiraError(f"matches must be at most {MAX_MATCHES:,} for one seed, not {matches:,}")
    if not 1 / game.fps <= positive("seconds", seconds) <= MAX_SECONDS:
        raise MiraError(f"seconds must be from {1 / game.fps} to {MAX_SECONDS}, not {seconds}")
    return MatchSettings(
        format_version=FORMAT_VERSION,
        game=game.name,
        world_version=game.version,
        seed=whole("seed", seed, 0),
        frames=round(seconds * game.fps),
        size=_view_size(game, size, CHUNK_FRAMES),
        noise=bool(noise),
        physics=bool(physics),
    )


def record(match: Match, frames: int, size: Size | None = None) -> Clip:
    """Let the bots play `frames` frames from the match's current one. The match moves on."""
    frames = whole("frames", frames, 1)
    return play(match, frames, _view_size(get_game(match.game), size, frames), physics=True)[0]


def generate(
    out: str | Path,
    matches: int = 4,
    seconds: float = 60,
    seed: int = 0,
    size: Size | None = None,
    noise: bool = True,
    workers: int | None = None,
    physics: bool = True,
    game: str = ARENA,
) -> Dataset:
    """Write `matches` matches of `seconds` each to the folder `out`, and open them.

    The same call again finishes an interrupted run, and one with more `matches` adds to it.
    `game` is "arena" or "table". `size` defaults to the game's, and `workers` to one a core.
    """
    rules = get_game(game)
    recipe = plan(rules, matches, seconds, seed, size, noise, physics)
    out, matches = Path(out).expanduser().absolute(), int(matches)
    workers = whole("workers", cores() if workers is None else workers, 1)
    if not (out / RECIPE).exists():
        # The renderer's refusal comes before anything is written, and it compiles only once.
        rules.match(0, False).render_with_masks(recipe.size)
    with writing(out, asdict(recipe)) as folder:
        if folder.indexed() > matches:
            raise MiraError(f"{out} already holds {folder.indexed()} matches, more than {matches}.")
        missing = [n for n in range(matches) if not folder.has(n, _last_member(recipe, n))]
        with closing(run_each(partial(_write_match, out, recipe), missing, workers)) as done:
            for _ in tqdm(done, "matches", matches, initial=matches - len(missing), unit="match"):
                pass
        entries = [_entry(rules, shard_path(out, n)) for n in range(matches)]
        keys = {} if rules.keys == KEYS else {"keys": rules.keys}
        folder.write_index(asdict(recipe) | keys, entries)
    return open_dataset(out)


def _view_size(game: Game, size: Size | None, frames: int) -> Size:
    """The size to render at, if that many frames of it fit in memory."""
    height, width = image_size(game.size if size is None else size)
    fits_memory(len(game.teams) * frames * height * width * 3)
    return height, width


def play(match: Match, frames: int, size: Size, physics: bool) -> tuple[Clip, np.ndarray]:
    """The next frames, and bool [P, T]: which of their key rows are noise."""
    steps, rows = [], []
    for _ in range(frames):
        keys = match.bot_keys()
        steps.append((*match.render_with_masks(size), keys, match.noisy()))
        if physics:
            rows.append(match.physics_row())
        match.step(keys)
    views, masks, held, noisy = (np.stack(column, 1) for column in zip(*steps, strict=True))
    return Clip(views, held, masks, rows if physics else None, get_game(match.game).fps), noisy


def _write_match(out: Path, recipe: MatchSettings, number: int) -> None:
    write_shard(shard_path(out, number), _members(recipe, number))


def _last_member(recipe: MatchSettings, number: int) -> str:
    last = (recipe.frames - 1) // CHUNK_FRAMES
    masks = chunk.MASKS.format(len(get_game(recipe.game).teams) - 1)
    return chunk.member_name(match_name(recipe, number), last, masks)


def _members(recipe: MatchSettings, number: int) -> Iterator[tuple[str, bytes]]:
    """Play one match, holding one chunk in memory at a time."""
    game = get_game(recipe.game)
    match = game.match(match_seed(recipe.seed, number), recipe.noise)
    match_id = match_name(recipe, number)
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
        for member, data in chunk.encode_chunk(clip, meta, game.keys):
            yield chunk.member_name(match_id, position, member), data


def _entry(game: Game, path: Path) -> Row:
    """A match's index entry. It comes from the shard, so a resumed run needs no other record."""
    shard = Shard(path)
    metas = [json.loads(shard.read(name)) for name in shard.members if name.endswith(chunk.META)]
    frames = sum(meta["frames"] for meta in metas)
    anchors = [
        {
            "event_type": EVENT_TYPES[event["name"]],
            "event_name": event["name"],
            "master_sec": event["frame"] / game.fps,
        }
        for meta in metas
        for event in meta["events"]
    ]
    view = {"frames": frames, "duration": frames / game.fps, "anchors": anchors}
    return {
        **{field: metas[0][field] for field in ("match_id", "seed", "arena")},
        "shard": path.name,
        "n_players": len(game.teams),
        "chunk_frames": [meta["frames"] for meta in metas],
        "perspectives": [
            {"player_id": i, "team": team} | view for i, team in enumerate(game.teams)
        ],
    }
