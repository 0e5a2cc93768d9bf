"""All that a recipe takes from a game: matches to learn from, and an opening to play from."""

import torch

from miralib.codec import Codec
from miralib.config import Matches, Seconds, Whole, config
from miralib.data import Dataset, generate, record
from miralib.data.rendered import Rendered
from miralib.disk_cache import owned_folder
from miralib.errors import MiraError
from miralib.files import home
from miralib.game import ARENA, GAMES, TABLE, GameName, get_game
from miralib.model import Opening, encode_clip

# An opening is just after a kickoff, in a match that no dataset holds. In the arena's, every car
# faces the ball, and W alone takes Blue there in time.
OPENING_SEEDS: dict[str, int] = {ARENA: 14, TABLE: 1}
OPENING_FRAMES = 16


@config
class DataConfig:
    """The matches that are generated when no dataset is given."""

    matches: Matches  # how many
    seconds: Seconds  # the length of each
    seed: Whole = 0  # as in `generate`
    render: bool = False  # render them straight into training, and write no video
    noise: bool = True  # the paper's action noise, on top of the bots' keys
    game: GameName = ARENA  # whose matches they are


def generated(cfg: DataConfig | None, size: tuple[int, int]) -> Dataset:
    """A recipe's matches, with views of `size`. Unless they are rendered, they are kept on disk."""
    if cfg is None:
        raise MiraError("This recipe generates no matches. Give it a dataset with --data.")
    if cfg.render:
        return Rendered(cfg.matches, cfg.seconds, cfg.seed, size, noise=cfg.noise, game=cfg.game)
    name = "" if cfg.game == ARENA else f"{cfg.game}-"
    name += f"seed{cfg.seed}-{cfg.matches}x{cfg.seconds:g}s-{size[0]}x{size[1]}"
    name += "" if cfg.noise else "-clean"
    folder = owned_folder(home() / "data" / name, generate)
    return generate(folder, cfg.matches, cfg.seconds, cfg.seed, size, cfg.noise, game=cfg.game)


def simulated_game(data: Dataset) -> str | None:
    """The game of `data`, if there is a simulator for it."""
    return data.game if data.game in GAMES else None


def check_opening(data: Dataset, size: tuple[int, int]) -> None:
    """Refuse views that the game cannot draw before the training, and not after it."""
    if game := simulated_game(data):
        get_game(game).match(OPENING_SEEDS[game], False).render_with_masks(size)


def make_opening(
    codec: Codec,
    data: Dataset,
    players: int,
    key_streams: int | None = None,
    seed: int | None = None,
) -> Opening:
    """A kickoff of the data's game, or the start of the data if that game has no simulator.

    `seed` chooses another match than the game's usual one.
    """
    game = simulated_game(data)
    if game is None:
        seed = None
        clip = data.clip(0, 0, min(OPENING_FRAMES, len(data.spans(0)[0])), size=codec.cfg.size)
    else:
        seed = OPENING_SEEDS[game] if seed is None else seed
        clip = record(get_game(game).match(seed, False), OPENING_FRAMES, codec.cfg.size)
    keys = torch.from_numpy(clip.keys[: key_streams or players])
    z, causes = encode_clip(codec, clip.frames[:players], keys, OPENING_FRAMES)
    assert causes is not None
    return Opening(z, causes, seed, clip.frames.shape[1])
