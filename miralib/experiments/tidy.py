"""Results as tidy tables, with one number in each row, for other people's analyses."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miralib.errors import MiraError
from miralib.experiments.results import Result
from miralib.files import atomic

if TYPE_CHECKING:
    from pandas import DataFrame

SCORE_COLUMNS = ["experiment", "game", "arm", "seed", "clip", "score", "value"]
LOSS_COLUMNS = ["experiment", "game", "arm", "seed", "stage", "update", "loss"]
FORMULA = r"^(?=[=+\-@\t\r])"  # how text begins that a spreadsheet would run


def has_values(result: Result) -> bool:
    """A result of format version 1 kept only the means and their intervals."""
    return any(row.values for row in result.arms.values())


def score_table(results: Iterable[Result]) -> "DataFrame":
    """Every score of every seed and clip. A clip with nothing to measure has the value NaN."""
    rows = [
        (result.name, result.game, arm, seed, clip, score, value)
        for result in map(_checked, results)
        for arm, row in result.arms.items()
        for score, values in row.values.items()
        for seed, clips in zip(row.seeds, values, strict=True)
        for clip, value in enumerate(clips)
    ]
    return _frame(rows, SCORE_COLUMNS).astype({"value": float})


def loss_table(results: Iterable[Result]) -> "DataFrame":
    """The loss curves of every trained arm. A row is the mean since the row before it."""
    rows = [
        (result.name, result.game, arm, seed, stage, update, loss)
        for result in map(_checked, results)
        for arm, row in result.arms.items()
        for seed, curves in zip(row.seeds, row.losses, strict=True)
        for stage, curve in curves.items()
        for update, loss in zip(*curve, strict=True)
    ]
    return _frame(rows, LOSS_COLUMNS)


def write_csv(table: "DataFrame", path: Path) -> None:
    """A name that a spreadsheet would take for a formula gets an apostrophe before it."""
    with atomic(path) as partial:
        table.replace(FORMULA, "'", regex=True).to_csv(partial, index=False)


def _frame(rows: list[Any], columns: list[str]) -> "DataFrame":
    from pandas import DataFrame  # slow to import

    return DataFrame(rows, columns=columns)


def _checked(result: Result) -> Result:
    if not has_values(result):
        raise MiraError(
            f"This result of {result.name} was made before each seed's and clip's scores were "
            "kept. Run it again to get them."
        )
    return result
