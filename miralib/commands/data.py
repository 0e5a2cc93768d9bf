"""Commands that write datasets."""

from pathlib import Path

from tyro.conf import Positional

from miralib.game import ARENA, GameName


def generate(
    out: Positional[Path],
    matches: int = 4,
    seconds: float = 60,
    seed: int = 0,
    size: tuple[int, int] | None = None,
    noise: bool = True,
    physics: bool = True,
    workers: int | None = None,
    game: GameName = ARENA,
) -> None:
    """Let the bots play, and write a dataset in the MIRA format. Run it again to resume.

    Args:
        out: A new or empty folder.
        matches: How many matches.
        seconds: The length of each.
        seed: Different seeds share no match.
        size: Height and width of a view. The default is 64 112, or 48 80 at the table.
        noise: Replace some keys with no-op and random noise.
        physics: Write the physics rows.
        workers: Processes. The default is one for each core.
        game: Car soccer, or air hockey.
    """
    from miralib.data import generate

    print(generate(out, matches, seconds, seed, size, noise, workers, physics, game), "in", out)


def import_(
    source: Positional[Path],
    out: Positional[Path],
    fps: int = 20,
    size: tuple[int, int] | None = None,
    keys: tuple[str, ...] = (),
    sync: str = "sync",
    warmup: float = 0,
    separate: bool = False,
    axes: dict[str, float] | None = None,
    ignore: tuple[str, ...] = (),
) -> None:
    """Turn your own videos and key logs into a dataset. Run it again to resume.

    Args:
        source: A folder for each match, with a video and a log of the same name for each player.
        out: A new or empty folder.
        fps: The dataset's frames a second.
        size: Height and width of a view. The default is the videos' shape, 64 high at most.
        keys: All the keys there are. The default is those that the logs have.
        sync: The event in each log that happened to all players at once.
        warmup: Seconds to drop from the start of each recording.
        separate: Each video is a match of one player.
        axes: Analogue columns, each with the threshold beyond which it is a key: steer 0.5.
        ignore: Columns, keys, events and files to leave out. * stands for any text.
    """
    from miralib.data.importer import import_videos

    data = import_videos(source, out, fps, size, keys, sync, warmup, separate, axes, ignore)
    print(f"{data} in {out}. Players: {data.matches[0].n_players}.")
