"""Print the table's figures: its speed, its play, and each instrument on video of known quality.

The seeds are under a million, so no dataset holds them, and the game was tuned on smaller ones.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Literal

import numpy as np
import tyro

from miralib.data import chunk
from miralib.data.video import encode_h264
from miralib.markdown import markdown_table
from miralib.metrics.arr import accuracy
from miralib.metrics.damage import blurred, noisy
from miralib.metrics.intervals import summary
from miralib.metrics.report import figure
from miralib.table import FPS, KEYS, Match, moments, scores
from miralib.table.finder import RADIUS
from miralib.table.instruments import PLACED, errors
from miralib.table.watching import watch

FIRST_SEED = 1000


def through_h264(video: np.ndarray) -> np.ndarray:
    """As a dataset stores it."""
    views = []
    for frames in video:
        encode_h264(file := BytesIO(), frames, FPS, chunk.PIXEL_FORMAT, chunk.X264)
        views.append(chunk.decode_frames(file.getvalue(), range(len(frames)), None))
    return np.stack(views)


def like_a_codec(video: np.ndarray) -> np.ndarray:
    """A blur of a pixel, and noise of 8 levels."""
    return noisy(blurred(video, 2), 8)


def real(damage: Callable[[np.ndarray], np.ndarray]) -> moments.Predictor:
    def predict(some: Sequence[moments.Moment], frames: Sequence[int]) -> np.ndarray:
        videos = moments.video_of(moments.simulated, some, range(frames[-1] + 1))
        return np.moveaxis([damage(video)[:, frames] for video in videos], 2, 0)

    return predict


PREDICTORS: dict[str, moments.Predictor] = {
    "Real": moments.simulated,
    "H.264": real(through_h264),
    "Blur and noise": real(like_a_codec),
    "Nudged": moments.nudged,
    "Frozen": moments.frozen,
}


def score(seeds: range) -> dict[str, dict[str, np.ndarray]]:
    """Predictor -> figure -> its value in each match, or NaN."""
    some, goals = [*map(moments.moment_of, seeds)], [*map(moments.before_goal, seeds)]
    trials = {
        name: scores.prediction(predict, some) | scores.goals(predict, goals)
        for name, predict in PREDICTORS.items()
    } | {"Constant velocity": scores.constant_velocity(some)}
    return {name: {k: scores.by_match(x) for k, x in each.items()} for name, each in trials.items()}


def print_speed(frames: int = 4000) -> None:
    match = Match(FIRST_SEED)
    match.render()  # compiles
    began = time.process_time()
    for _ in range(frames):
        match.step()
        match.render_with_masks()
    rate = 4 * frames / (time.process_time() - began)
    print(f"{rate:,.0f} views a second of CPU time, with masks, bots and physics")


def print_play(minutes: int) -> None:
    places, keys, events = [], [], Counter[str]()
    for seed in range(FIRST_SEED, FIRST_SEED + minutes):
        match = Match(seed)
        for _ in range(60 * FPS):
            places.append(match.places())
            keys.append(match.bot_keys())
            match.step()
        events.update(event.name for event in match.events if event.frame)
    path = np.reshape(places, (minutes, -1, 5, 2))
    still = errors(path[:, :-FPS], path[:, FPS:]) < PLACED
    gaps = errors(path[:, :, None], path[:, :, :, None]) - RADIUS - RADIUS[:, None]
    goals, kickoffs = events["GoalScored"] / minutes, events["KickoffEnded"] / minutes
    shares = zip(KEYS, np.mean(keys, (0, 1)), strict=True)
    print(f"In {minutes} minutes: {goals:.1f} goals and {kickoffs:.1f} kickoffs a minute")
    print("Keys are down for:", ", ".join(f"{key} {share:.1%}" for key, share in shares))
    print(f"A frozen frame places {still[..., 0].mean():.1%} of pucks at 1 s")
    print(f"The least gap between bodies is {gaps[..., ~np.eye(5, dtype=bool)].min():.2f} pixels")


def print_ceiling(minutes: int) -> None:
    """From places alone, which is quick enough for many more moments than the instruments get."""
    missed = []
    for seed in range(FIRST_SEED, FIRST_SEED + minutes):
        match = Match(seed)
        for moment in range(15):
            other, apart = match.nudged(15 * seed + moment), []
            for _ in range(4 * FPS):
                other.step(match.bot_keys())
                match.step()
                apart.append(errors(other.places(), match.places()))
            missed.append(apart)
    for seconds in (1, 4):
        placed = np.array(missed)[:, seconds * FPS - 1] < PLACED
        print(
            f"In {len(placed)} moments a nudged match places {placed[:, 1:].mean():.1%} of players "
            f"and {placed[:, 0].mean():.1%} of pucks at {seconds} s"
        )


def print_instruments(matches: int) -> None:
    results = score(range(FIRST_SEED, FIRST_SEED + matches))
    rows = [
        [
            about.words,
            np.isfinite(results["Real"][name]).sum(),
            *(f"{np.nanmean(x[name]):.2f}" if name in x else "" for x in results.values()),
        ]
        for name, about in scores.FIGURES.items()
        if name in results["Real"]
    ]
    print(f"\n{markdown_table(['Mean', 'Matches', *results], rows)}")


def print_probe(matches: int) -> None:
    some = [moments.moment_of(FIRST_SEED + n) for n in range(matches)]
    videos = scores.videos(moments.simulated, some, range(moments.AHEAD))
    found = accuracy(videos, [moment.causes() for moment in some])
    rows = [(key, f"{x['rate']:.1%}", figure(x["ap"])) for key, x in found["keys"].items()]
    rows += [(name, "", figure(found[name])) for name in ("map", "shuffled_keys", "frozen")]
    print(f"\n{markdown_table(['Key', 'Windows with it', 'AP'], rows)}")


def print_watching(matches: int) -> None:
    """A minute of each match, beside the simulator's own count of goals."""
    starts, frames = [moments.moment_of(FIRST_SEED + n, 0) for n in range(matches)], 60 * FPS
    players = {
        "Bots": [x.given(None) for x in starts],
        "Random keys": [x.given(moments.aimless_keys(x.match.seed, frames)) for x in starts],
        "No keys": [x.given(moments.no_keys(frames)) for x in starts],
    }
    rows = []
    for name, some in players.items():
        play = watch(moments.simulated, some, 60).play()
        ends = [next(x.played(x.match.branch(), [frames - 1])) for x in some]
        goals = [sum(end.score) - sum(x.match.score) for x, end in zip(some, ends, strict=True)]
        rows.append([name, *(figure(summary(x)) for x in (goals, *play.values()))])
    print(f"\n{markdown_table(['A minute', 'true goals', *play], rows)}")


def main(
    only: tuple[Literal["game", "instruments", "probe", "watching"], ...] = (),
    matches: int = 100,
    minutes: int = 60,
) -> None:
    """Print the parts that `only` names, or all.

    Args:
        only: Which parts.
        matches: For the instruments. The probe takes a third of them, and the watching a tenth.
        minutes: Of play, in which to count what happens in the game.
    """
    if not only or "game" in only:
        print_speed()
        print_play(minutes)
        print_ceiling(minutes)
    if not only or "instruments" in only:
        print_instruments(matches)
    if not only or "probe" in only:
        print_probe(max(2, matches // 3))
    if not only or "watching" in only:
        print_watching(max(2, matches // 10))


if __name__ == "__main__":
    tyro.cli(main)
