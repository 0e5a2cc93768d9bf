"""Print the time and peak memory of each part that handles data, and again at ten times the data.

Every row runs in a fresh process. Seconds are the processor's, without imports.
"""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import miralib
from miralib.bench.machine import peak_memory
from miralib.data import generate, open_dataset
from miralib.training import load_recipe
from miralib.training.latents import Latents, cache_latents

SECONDS = 10  # of a generated match


def write_index(path: Path, matches: int) -> None:
    """Matches of five minutes in chunks of 4 s, with 20 events in each view."""
    events = [
        {"event_type": 1, "event_name": "GoalScored", "master_sec": 15.0 * n} for n in range(20)
    ]
    view = {"frames": 6000, "duration": 300.0, "recording_offset_sec": 0.0, "anchors": events}
    views = [view | {"player_id": n, "team": n % 2} for n in range(4)]
    same = {"n_players": 4, "chunk_frames": [80] * 75, "perspectives": views}
    with path.open("w") as file:
        for n in range(matches):
            entry = same | {"match_id": f"match-{n}", "shard": f"{n // 4}.tar"}
            file.write((", " if n else '{"entries": [') + json.dumps(entry))
        file.write("]}")


def open_index(folder: Path, matches: int) -> None:
    open_dataset(folder / f"{matches}.json")


def open_two_shards(folder: Path, matches: int) -> None:
    open_dataset(folder / f"{matches}.json", shards=2)


def generate_matches(folder: Path, matches: int) -> None:
    generate(folder / str(matches), matches=matches, seconds=SECONDS, seed=0, workers=1)


def encode_matches(folder: Path, matches: int) -> None:
    cache_latents(miralib.load(guide=False).codec, open_dataset(folder / str(matches)))


def draw_batches(folder: Path, matches: int) -> None:
    """1,000 of them, from one file of latents that stands for every match."""
    latents = Latents([next(folder.glob("latents/*/*/*.safetensors"))] * matches, 4, 8, True)
    for _ in range(1000):
        latents.sample(8, torch.device("cpu"))


def measure(part: Callable[[Path, int], None], folder: Path, matches: int) -> tuple[float, float]:
    start = time.process_time()
    part(folder, matches)
    return time.process_time() - start, peak_memory(torch.device("cpu")) / 1e9


def main() -> None:
    data = load_recipe("cpu").data
    usual = int(data.matches * data.seconds / SECONDS)
    parts = {open_index: 10_000, open_two_shards: 10_000, generate_matches: 2, encode_matches: 2}
    with tempfile.TemporaryDirectory() as name:
        os.environ["MIRALIB_HOME"], folder = name, Path(name)
        for matches in (10_000, 100_000):
            write_index(folder / f"{matches}.json", matches)
        for part, few in (parts | {draw_batches: usual}).items():
            for matches in (few, 10 * few):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(measure, part, folder, matches).result()
                print(f"| {part.__name__} | {matches:,} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
