"""Is a guided model's match a match? Its scoreboard, its goals, its opening and its priming.

python scripts/check_match.py [--model FOLDER] [--only board opening priming chaos objects]
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro

import miralib
from miralib import bodies, table
from miralib.arena import FPS, Match
from miralib.arena.hud_reading import read_scoreboard, shows_replay
from miralib.arena.match import CELEBRATION, MATCH_SECONDS, REPLAY
from miralib.data import record
from miralib.keys import W
from miralib.markdown import markdown_table, table_row
from miralib.metrics.clips import CONTEXT, TEST_SEED, next_play
from miralib.metrics.intervals import share
from miralib.metrics.objects import object_scores, objects
from miralib.model import Model

Part = Literal["board", "opening", "priming", "chaos", "objects"]
Rows = Iterator[list[str]]


def percent(trials: list) -> str:
    """With a row of trials for each match."""
    return interval(share(np.array(trials, float)))


def interval(found: dict[str, float] | None) -> str:
    if found is None:
        return "no trial"
    return f"{found['mean']:.1%} ({found['low']:.0%} to {found['high']:.0%}) of {found['count']:,}"


def board(model: Model, rollouts: int, seconds: float, seed: int) -> Rows:
    """The reference is counted here, from when the guide's ball is away and its cars move."""
    right, plain, scores = [], [], []
    for number in range(rollouts):
        stream, keys = model.start(seed + number), np.zeros((4, len(model.key_names)), bool)
        score, played, goals, read, wanted, banners = [0, 0], None, [], [], [], []
        for step in range(round(seconds * FPS / 2)):
            before, frames = stream.state, stream.step(keys, range(4))
            was_away, away = (x[0, bodies.AWAY].item() > 0 for x in (before, stream.state))
            if away and not was_away:
                score[int(stream.state[0, 1] < 0)] += 1
                goals.append(step)
            running = not was_away and not np.array_equal(before, stream.state)
            played = (
                stream.conditioner_state.progress.played.item()
                if played is None
                else played + 2 * running
            )
            times = played - running, played
            wanted.append([[score[0], abs(MATCH_SECONDS - t // FPS), score[1]] for t in times])
            read.append(read_scoreboard(frames))
            banners.append(shows_replay(frames).all())
        same = (np.array(read) == np.array(wanted)[:, None]).all((1, 3))
        right.append(same.ravel())
        span = (CELEBRATION + REPLAY) // 2
        for goal in (goal for goal in goals if goal + span <= len(same)):
            counted = same[goal + 1 : goal + span].mean() > 0.9
            plain.append(counted and sum(banners[goal : goal + span]) >= 0.9 * REPLAY / 2)
        scores.append(f"{score[0]}-{score[1]}")
    yield ["Frames whose clock and score are right in all four views", percent(right)]
    yield [
        "Goals that all views count, and show again under the banner",
        percent(plain or [np.nan]),
    ]
    yield ["Final scores", ", ".join(scores)]


def opening(model: Model, count: int, seed: int) -> Rows:
    for name, absent in (("stand still", ()), ("are the model's", (1, 2, 3))):
        hits = []
        for number in range(count if absent else 1):
            stream, keys = model.start(seed + number), np.zeros((4, len(model.key_names)), bool)
            belief, keys[0, W] = stream.conditioner_state, True
            held = torch.from_numpy(keys)[None, None, :, None].expand(-1, -1, -1, 2, -1)
            away = torch.tensor([[[car in absent for car in range(4)]]])
            rng, hit = torch.Generator().manual_seed(seed + number), False
            for _ in range(3 * FPS // 2):
                before, belief = belief.state[0], model.guide.advance(belief, held, away, [rng])[1]
                state = belief.state[0]
                struck = (state - before)[0, bodies.VELOCITY][:2].norm() > 0.3
                hit |= bool(struck and (state[1] - state[0])[bodies.POSITION].norm() < 0.6)
            hits.append(hit)
        yield [f"Holding W hits the ball within 3 s, if the others {name}", percent(hits)]


def primed(model: Model, frames: np.ndarray) -> tuple[str, bool, np.ndarray]:
    """How the guide goes on from them, whether it warns of anything, and the next board [4, 3]."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        stream = model.stream(frames)
    text = " ".join(str(each.message) for each in said)
    verdict = "kickoff" if "kickoff" in text else "unguided" if "without it" in text else "play"
    keys = np.zeros((4, len(model.key_names)), bool)
    return verdict, "guide" in text, read_scoreboard(stream.step(keys)[:, 0])


def priming(model: Model, count: int, seed: int) -> Rows:
    """Each moment is a random one of its phase, in the first five minutes of a match."""
    phases = {"play": "play", "goal": "kickoff", "replay": "kickoff"}
    told: dict[str, list[bool]] = {name: [] for name in (*phases, "table")}
    boards, silent, in_play = [], [], []
    for number in range(seed, seed + count):
        match, rng, seen = Match(number), np.random.default_rng(number), []
        for _ in range(MATCH_SECONDS * FPS):
            seen.append(match.phase)
            match.step()
        ends = {p: rng.choice(np.flatnonzero(np.array(seen[CONTEXT:]) == p)) + 1 for p in phases}
        for phase, start in ends.items():
            frames = record(match.branch(int(start)), CONTEXT).frames
            verdict, warned, shown = primed(model, frames)
            told[phase].append(verdict == phases[phase])
            boards.append((abs(shown - read_scoreboard(frames[:, -1])) <= [0, 1, 0]).all())
            silent.append(not (warned or (told[phase][-1] and boards[-1])))
            in_play += [warned] * (phase == "play")
        other = record(table.Match(number, True), 10 * CONTEXT, (96, 160)).frames
        told["table"].append(primed(model, other[:, -CONTEXT:, 16:80, 24:136])[0] == "unguided")
    yield ["Primed in play, it goes on from there", percent(told["play"])]
    yield ["Primed in a goal's celebration, it warns and kicks off", percent(told["goal"])]
    yield ["Primed in a replay, likewise", percent(told["replay"])]
    yield [
        "In all three, the score is kept, and the clock to 1 s",
        percent(np.reshape(boards, (count, -1))),
    ]
    yield ["It is wrong in any of that with no warning", percent(np.reshape(silent, (count, -1)))]
    yield ["Primed in play, it warns", percent(in_play)]
    yield ["Primed on the table's video, it warns and plays unguided", percent(told["table"])]


def chaos(model: Model, count: int, seed: int) -> Rows:
    """The simulator, with every body's place and velocity as the guide read them, and true keys."""
    pictures, masks, errors = [], [], []
    for number in range(seed, seed + count):
        match, length = Match(number), CONTEXT + 4 * FPS
        for _ in range(np.random.default_rng(number).integers(20, 600)):
            match.step()
        clip = next_play(match, length, model.size, 4)
        twin = match.branch(match.frame - length + CONTEXT - 1)
        read = model.stream(clip.frames[:, :CONTEXT], clip.keys[:, :CONTEXT]).state
        error = bodies.UNIT * (read - twin.bodies())
        errors.append(np.linalg.norm(error[:, bodies.POSITION], axis=1))
        error[:, [2, 5]] = 0  # a nudge into the floor would be a kick
        twin._physics.nudge(error[:, bodies.POSITION], error[:, bodies.VELOCITY])
        views = []
        for frame in range(4 * FPS):
            twin.step(clip.keys[:, CONTEXT - 1 + frame])
            views += [twin.render()] if frame + 1 in (FPS, 4 * FPS) else []
        assert clip.masks is not None
        pictures.append(views)
        masks.append(clip.masks[:, [CONTEXT + FPS - 1, -1]].swapaxes(0, 1))
    ball, cars = np.median(np.array(errors)[:, 0]), np.median(np.array(errors)[:, 1:])
    yield ["Median error of the guide's reading: ball, cars (units)", f"{ball:.0f}, {cars:.0f}"]
    for index, time in enumerate((1, 4)):
        found = object_scores(np.array(pictures)[:, index], np.array(masks)[:, index])
        yield [f"The nudged simulator's ball is there at {time} s", interval(found["ball_there"])]


def after_a_second(model: Model, count: int, seed: int) -> Rows:
    """As in `miralib evaluate`, whose intervals are wide. The first of these matches are its."""
    found = objects(model, count, seed, seconds=(1,))["1 s"]["model"]
    yield ["The ball is there at 1 s", interval(found["ball_there"])]
    yield ["Another car is there at 1 s", interval(found["cars_there"])]
    yield ["Two views agree on the ball at 1 s", interval(found["views_agree"])]


def main(
    model: Path | None = None,
    only: tuple[Part, ...] = ("board", "opening", "priming", "chaos", "objects"),
    matches: int = 48,
    rollouts: int = 2,
    seconds: float = MATCH_SECONDS,
    seed: int = TEST_SEED,
    precision: str = "fp32",
) -> None:
    """Print a Markdown table, with 95% intervals."""
    loaded = miralib.load(model, "cpu", precision)
    if not (loaded.guide and loaded.guide.referee):
        raise SystemExit("This needs a model whose guide keeps a scoreboard.")
    parts = {
        "board": board(loaded, rollouts, seconds, seed),
        "opening": opening(loaded, matches, seed),
        "priming": priming(loaded, matches, seed),
        "chaos": chaos(loaded, matches, seed),
        "objects": after_a_second(loaded, 5 * matches, seed),
    }
    print(markdown_table(["Measure", "Result"]))
    with torch.inference_mode():
        for row in (row for name in only for row in parts[name]):
            print(table_row(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
