"""All that the package needs from a game with a simulator. There are two: `arena` and `table`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from miralib.errors import MiraError
from miralib.keys import KEYS

GameName = Literal["arena", "table"]
ARENA: GameName = "arena"
TABLE: GameName = "table"
GAMES = (ARENA, TABLE)


class Event(NamedTuple):
    name: str
    frame: int


class Match(Protocol):
    """P players with K keys each. It is an exact function of its seed and of the keys given."""

    game: GameName
    arena: str  # the dataset format's word for the map
    seed: int
    frame: int
    noise: tuple[str, ...]  # each player's kind of action noise
    events: list[Event]

    @property
    def phase(self) -> str:
        """It is "play", but for the breaks that the game has."""

    def bot_keys(self) -> np.ndarray:
        """Bool [P, K]: what the bots, noise included, hold down at this frame."""

    def noisy(self) -> np.ndarray:
        """Bool [P]: whose row of `bot_keys` is noise."""

    def step(self, keys: np.ndarray | None = None) -> None:
        """Go on by one frame with bool `keys` [P, K] held down, or with the bots' keys."""

    def branch(self) -> "Match":
        """An independent copy."""

    def render_with_masks(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The views, uint8 [P, H, W, 3], and their `miralib.labels`, uint8 [P, H, W]."""

    def physics_row(self) -> dict[str, Any]:
        """This frame's state, as a row of the dataset format."""


@dataclass(frozen=True)
class Game:
    name: str
    version: int | str  # changes whenever a seed would give another match or other pictures
    keys: tuple[str, ...]
    size: tuple[int, int]  # of a view, unless another is asked for
    fps: int
    teams: tuple[int, ...]  # of each player
    match: Callable[[int, bool], Match]  # from a seed, and whether it has action noise
    # Video [P, ..., H, W, 3] -> each body's place in each view [P, ..., bodies, 2], or NaN.
    # None where that takes a network.
    find_bodies: Callable[[np.ndarray], np.ndarray] | None = None

    def after_opening(self, seed: int | None, frames: int) -> Match:
        """The match of a model's opening, at the last of that opening's `frames`."""
        assert seed is not None
        match = self.match(seed, False)
        for _ in range(frames - 1):
            match.step()
        return match


def get_game(name: str) -> Game:
    """A simulator is imported only here, so that reading data never loads one."""
    if check_game(name) == ARENA:
        from miralib.arena import FPS, TEAMS, VIEW_SIZE, WORLD_VERSION, Match

        return Game(name, WORLD_VERSION, KEYS, VIEW_SIZE, FPS, TEAMS, Match)
    from miralib import table

    return Game(
        name,
        table.WORLD_VERSION,
        table.KEYS,
        table.VIEW_SIZE,
        table.FPS,
        table.TEAMS,
        table.Match,
        table.find_bodies,
    )


class Learner(Protocol):
    """A model, of which only its game matters here."""

    @property
    def game(self) -> str | None: ...


def game_of(model: Learner, purpose: str) -> Game:
    """The game that `model` has learned. `purpose` names what needs its simulator."""
    if model.game is None:
        raise MiraError(
            f"{purpose} needs the arena's simulator or the table's, and this model was trained on "
            "another game. `miralib evaluate` scores it on matches of its own."
        )
    return get_game(model.game)


def check_arena(model: Learner, purpose: str) -> None:
    """Refuse a model of another game, whose figures in the arena would mean nothing."""
    if model.game != ARENA:
        learned = f"the {model.game}" if model.game else "another game"
        raise MiraError(
            f"{purpose} needs the arena's simulator, and this model was trained on {learned}. "
            "`miralib evaluate` scores it on matches of its own."
        )


def check_learned(learned: str | None, asked: str | None, model: str) -> None:
    """Refuse a `model` that has `learned` another game than any that was `asked` for."""
    if asked is not None and check_game(asked) != learned:
        actual = f"the {learned}" if learned else "recordings of another game"
        raise MiraError(f"{model} was trained on {actual}, and not on the {asked}.")


def check_game(name: str) -> str:
    if name not in GAMES:
        raise MiraError(f"Unknown game {name!r}. Choose one of: {', '.join(GAMES)}.")
    return name


def check_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise MiraError(f"A match's seed is a whole number, 0 or more, not {seed!r}.")
    return int(seed)


def check_keys(keys: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`keys` as a bool array, if it has that `shape`."""
    try:
        keys = np.asarray(keys, bool)
    except (TypeError, ValueError) as error:
        raise MiraError(f"A match takes keys as an array of shape {[*shape]}: {error}") from error
    if keys.shape != shape:
        raise MiraError(f"A match takes keys of shape {[*shape]}, not {[*keys.shape]}.")
    return keys
