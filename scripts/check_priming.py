"""What the guide says and reads when it is primed in play, a goal, a replay or another game."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import tyro

import miralib
from miralib import bodies, table
from miralib.arena import Match
from miralib.data import record
from miralib.markdown import markdown_table, table_row
from miralib.metrics.clips import CONTEXT, TEST_SEED
from miralib.model import Model

# Words of each warning, and the heading of its column.
VERDICTS = {"a guess": "Warns of the ball", "without it": "Plays unguided"}
SILENT = "Says nothing"


def primed(model: Model, frames: np.ndarray) -> tuple[str, np.ndarray | None]:
    """The verdict on those frames, and the state that is read in silence, if one is."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        stream = model.stream(frames)
    text = " ".join(str(each.message) for each in said)
    verdict = next((name for words, name in VERDICTS.items() if words in text), SILENT)
    return verdict, stream.state if verdict == SILENT else None


def main(model: Path | None = None, matches: int = 24, seed: int = 2 * TEST_SEED) -> None:
    """Print a Markdown table. A match gives a moment of each phase, up to its first goal."""
    loaded = miralib.load(model, "cpu")
    counts = {name: Counter[str]() for name in ("play", "goal", "replay", "countdown", "table")}
    errors: dict[str, list[float]] = {name: [] for name in counts}
    for number in range(seed, seed + matches):
        match, rng, phases, states = Match(number), np.random.default_rng(number), [], []
        while "replay" not in phases or match.phase != "play":
            phases.append(match.phase)
            states.append(match.bodies())
            match.step()
        for phase in list(counts)[:-1]:
            start = int(rng.choice(np.flatnonzero(np.array(phases[CONTEXT - 1 :]) == phase)))
            verdict, state = primed(loaded, record(match.branch(start), CONTEXT).frames)
            counts[phase][verdict] += 1
            if state is not None:
                gaps = (state - states[start + CONTEXT - 1])[:, bodies.POSITION]
                errors[phase].append(bodies.UNIT * np.linalg.norm(gaps, axis=1).max())
        other = record(table.Match(number, True), 3 * CONTEXT, (96, 160)).frames
        counts["table"][primed(loaded, other[:, -CONTEXT:, 16:80, 24:136])[0]] += 1
    columns = [*VERDICTS.values(), SILENT]
    print(markdown_table(["Primed in", *columns, "... and its worst body is off by, median"]))
    for name, count in counts.items():
        error = f"{np.median(errors[name]):.0f}" if errors[name] else ""
        print(table_row([name, *(str(count[column]) for column in columns), error]))


if __name__ == "__main__":
    tyro.cli(main)
