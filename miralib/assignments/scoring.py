"""How well a student's model follows the real game."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from miralib.data.checks import whole
from miralib.markdown import markdown_table
from miralib.play.game import ROWS
from miralib.play.own import OwnModel
from miralib.table import FPS, Match, find_bodies
from miralib.table.instruments import PLACED, disagreement, errors

FIRST_SEED = 1000  # the assignments train on the first few hundred
SECONDS = (1, 2, 4)
BODIES = {"Your disc": slice(1, 2), "The other players": slice(2, 5), "The puck": slice(0, 1)}


def report(model: OwnModel, matches: int = 24) -> str:
    """A table of how often bodies are within 6 pixels of their true places, in the first view.

    The model plays from the kickoff, with the true keys of its players, in unseen `matches` that
    have no goal in that time.
    """
    chosen = list(islice(_rounds(), whole("matches", matches, 1, 1000)))
    truth = np.stack([places for _, places in chosen])  # [matches, seconds, 5, 2]
    found = np.stack([_found(model, keys, seed) for seed, (keys, _) in enumerate(chosen)], 1)
    placed, frozen = (errors(x, truth) < PLACED for x in (found[0], Match(0).places()))
    rows = [
        [f"{name} placed (a frozen frame)"]
        + [
            f"{ours:.0%} ({still:.0%})"
            for ours, still in zip(
                *(x[..., part].mean((0, 2)) for x in (placed, frozen)), strict=True
            )
        ]
        for name, part in BODIES.items()
    ]
    if model.players > 1:
        agreeing = (disagreement(found) < PLACED).mean((0, 2))
        rows.append(["Bodies on which all views agree", *(f"{x:.0%}" for x in agreeing)])
    return markdown_table([f"In {matches} matches, after", *(f"{x} s" for x in SECONDS)], rows)


def _rounds() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The bots' keys [4, frames, 6], and the true places at each of `SECONDS`, [seconds, 5, 2]."""
    for seed in count(FIRST_SEED):
        match, keys, places = Match(seed), [], []
        for _ in range(FPS * max(SECONDS)):
            keys.append(match.bot_keys())
            match.step()
            places.append(match.places())
        if not any(match.score):
            yield np.stack(keys, 1), np.stack([places[FPS * second - 1] for second in SECONDS])


def _found(model: OwnModel, keys: np.ndarray, seed: int) -> np.ndarray:
    """Where each of the model's views shows the bodies at each of `SECONDS`: [P, seconds, 5, 2]."""
    stream, pairs = model.start(seed), np.split(keys[: model.players], keys.shape[1] // ROWS, 1)
    video = np.concatenate([stream.step(rows) for rows in pairs], 1)
    return find_bodies(video[:, [FPS * second - 1 for second in SECONDS]])
