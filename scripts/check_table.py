"""Print the table's figures: its speed, its play, and each instrument on video of known quality.

The seeds are under a million, so no dataset holds them, and the game was tuned on smaller ones.
"""

import time
from collections import Counter
from collections.abc import Callable
from io import BytesIO

import numpy as np
import tyro

from miralib.data import chunk
from miralib.data.video import encode_h264
from miralib.markdown import markdown_table
from miralib.metrics.damage import blurred, noisy
from miralib.table import FPS, KEYS, Match, scores
from miralib.table.finder import RADIUS
from miralib.table.instruments import PLACED, errors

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


def real(damage: Callable[[np.ndarray], np.ndarray]) -> scores.Predictor:
    return lambda moment, keys: damage(scores.simulated(moment, keys))


PREDICTORS = {
    "Real": scores.simulated,
    "H.264": real(through_h264),
    "Blur and noise": real(like_a_codec),
    "Nudged": scores.nudged,
    "Frozen": scores.frozen,
}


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


def main(matches: int = 100, minutes: int = 60) -> None:
    """Score moments of so many `matches`, and count what happens in so many `minutes` of play."""
    print_speed()
    print_play(minutes)
    print_ceiling(minutes)
    results = scores.score(PREDICTORS, range(FIRST_SEED, FIRST_SEED + matches))
    rows = [
        [figure, len(values), *(f"{np.mean(x[figure]):.2f}" for x in results.values())]
        for figure, values in sorted(results["Real"].items())
    ]
    print(f"\n{markdown_table(['Mean', 'Matches', *results], rows)}")


if __name__ == "__main__":
    tyro.cli(main)
