"""The matches that `generate` would write, played and rendered when they are asked for."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from miralib.data.checks import Size, fits_memory, image_size, whole
from miralib.data.clip import Clip, Row
from miralib.data.dataset import Dataset, Piece, Which
from miralib.data.events import Event
from miralib.data.generate import match_name, match_seed, plan, play
from miralib.data.index import Entry, Perspective
from miralib.data.workers import cores, run_each
from miralib.errors import MiraError
from miralib.game import ARENA, Match, get_game

JOB_BYTES = 160 * 2**20  # of the clips that a worker returns at once: a minute at 64x112
MAX_WORKERS = 32  # by default. One reader keeps up with no more.
Job = tuple[int, list[tuple[range, list[int]]]]  # a match's seed, and frames and views in order


class _Entry(Entry):
    """A match's events are known only when it has been played to its end."""

    seed: int
    game: str
    noise: bool
    _events: list[Event] | None = None

    def events(self, player: int = 0) -> list[Event]:
        super().events(player)  # checks the player
        if self._events is None:
            match = get_game(self.game).match(self.seed, self.noise)
            _skip(match, self.frames)
            self._events = _events(match)
        return list(self._events)


class Rendered(Dataset):
    """A dataset with no files. Its pictures are uncompressed, and it has no physics rows.

    A match is played from its start for every call, so ask `clips` for many pieces at once.
    """

    matches: tuple[_Entry, ...]
    rendered = True

    def __init__(
        self,
        matches: int,
        seconds: float,
        seed: int = 0,
        size: Size | None = None,
        workers: int | None = None,
        noise: bool = True,
        game: str = ARENA,
    ) -> None:
        rules = get_game(game)
        self.game, self.key_names = rules.name, rules.keys
        self.recipe = plan(rules, matches, seconds, seed, size, noise=noise, physics=False)
        readers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine
        usual = min(max(1, cores() // readers), MAX_WORKERS)
        self.workers = whole("workers", usual if workers is None else workers, 1)
        self.world_version, frames = self.recipe.world_version, self.recipe.frames
        views = [
            Perspective(player_id=player, team=team, frames=frames, duration=frames / rules.fps)
            for player, team in enumerate(rules.teams)
        ]
        self.matches = tuple(
            _Entry(
                match_id=match_name(self.recipe, number),
                seed=match_seed(seed, number),
                game=game,
                noise=noise,
                shard="",
                n_players=len(views),
                chunk_frames=[frames],
                perspectives=views,
            )
            for number in range(matches)
        )
        self._by_id = {entry.match_id: entry for entry in self.matches}
        self._by_seed = {entry.seed: entry for entry in self.matches}

    def fingerprint(self) -> object:
        recipe = self.recipe
        kind = "rendered" if recipe.noise else "rendered without noise"
        return kind, self.world_version, recipe.seed, recipe.frames, recipe.size, len(self)

    def outline(self) -> object:
        return self.fingerprint()

    def clip(
        self,
        match: Which,
        start: int,
        frames: int,
        *,
        players: Sequence[int] | None = None,
        size: Size | None = None,
    ) -> Clip:
        """As `Dataset.clip`, but it is rendered at `size`, not resized."""
        (clip,) = self.clips([Piece(match, start, frames, players)], size)
        return clip

    def clips(
        self, pieces: Sequence[Piece], size: Size | None = None
    ) -> Generator[Clip, None, None]:
        """The clip of each piece, in order, from workers that render ahead of the reader.

        Pieces that follow each other in one match share one playing of it.
        """
        size = self.recipe.size if size is None else image_size(size)
        game = get_game(self.recipe.game)
        jobs = self._jobs(pieces, len(game.teams) * size[0] * size[1] * 4)
        if min(len(jobs), self.workers) > 1:
            game.match(0, False).render_with_masks(size)  # compiles once, for all of the workers
        render = partial(_render, game.name, size, self.recipe.noise)
        with closing(run_each(render, jobs, self.workers)) as results:
            for (seed, parts), (clips, events) in zip(jobs, results, strict=True):
                if parts[-1][0].stop == self.recipe.frames:
                    self._by_seed[seed]._events = events
                yield from clips

    def meta(self, match: Which) -> list[Row]:
        raise MiraError("rendered matches have no meta.json. Write them with `generate`.")

    def _jobs(self, pieces: Sequence[Piece], frame_bytes: int) -> list[Job]:
        jobs: list[Job] = []
        held = reached = 0
        for entry, frames, views in map(self._locate, pieces):
            assert entry.seed is not None
            fits_memory(needed := len(frames) * frame_bytes)
            follows = jobs and jobs[-1][0] == entry.seed and frames.start >= reached
            if not follows or held + needed > JOB_BYTES:
                jobs.append((entry.seed, []))
                held = 0
            jobs[-1][1].append((frames, views))
            held, reached = held + needed, frames.stop
        return jobs


def _render(game: str, size: Size, noise: bool, job: Job) -> tuple[list[Clip], list[Event]]:
    match, clips = get_game(game).match(job[0], noise), []
    for frames, views in job[1]:
        _skip(match, frames.start)
        clip, _ = play(match, len(frames), size, physics=False)
        assert clip.masks is not None
        clips.append(Clip(clip.frames[views], clip.keys[views], clip.masks[views], None, clip.fps))
    return clips, _events(match)


def _skip(match: Match, frame: int) -> None:
    while match.frame < frame:
        match.step()


def _events(match: Match) -> list[Event]:
    """Those of the frames that have been shown."""
    return [Event(*event) for event in match.events if event.frame < match.frame]
