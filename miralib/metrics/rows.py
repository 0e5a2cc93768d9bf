"""What a report card is made of, in either game: rows, sections of rows, and judged targets."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tqdm.auto import tqdm

from miralib.errors import MiraError
from miralib.metrics.targets import Target

Score = dict[str, float] | None


@dataclass(frozen=True)
class Row:
    name: str
    measure: str
    score: Score
    over: str
    baselines: Mapping[str, Score] = field(default_factory=dict)
    percent: bool = False


def rows_by_key(found: Mapping[str, Any]) -> Iterable[Row]:
    """Each key's ratio, from the result of `arr`."""
    for key, each in found["keys"].items():
        beside = {f"AP {arm}": each[f"ap_{arm}"] for arm in ("generated", "reconstructed")}
        held = f"down in {each['rate']:.1%} of {found['windows']} windows"
        yield Row(f"arr_{key}", f"... of {key}", each["arr"], held, beside)


def check_sections(chosen: Sequence[str], known: Sequence[str]) -> None:
    for name in chosen:
        if name not in known:
            raise MiraError(f"Unknown section {name!r}. Choose from: {', '.join(known)}.")


def run_sections(
    offered: Sequence[str],
    chosen: Sequence[str],
    run: Callable[[str], Iterable[Row]],
    asked: bool,
    vital: Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """Each section's "rows", "note" and "seconds". `asked` is whether the user named `chosen`.

    A section that cannot judge the model leaves a note and the others go on, unless it is `vital`.
    """
    found = {}
    for name in (progress := tqdm(offered, leave=False)):
        progress.set_description(name)
        began, note = time.perf_counter(), ""
        rows: list[Row] = []
        if name not in chosen:
            note = f"Not run: ask for it with --only {name}." if asked else "Not run: use --full."
        else:
            try:
                rows += run(name)
            except MiraError as error:
                if name in vital:
                    raise
                note = f"Not measured. {error}"
        spent = round(time.perf_counter() - began, 1)
        found[name] = {"rows": list(map(asdict, rows)), "note": note, "seconds": spent}
    return found


def judged(targets: Mapping[str, Target], sections: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each target, the row of its name with a verdict, or a row that says why there is none."""
    verdicts = []
    for name, target in targets.items():
        section = sections[target.section]
        row = next((row for row in section["rows"] if row["name"] == name), None)
        verdict = target.verdict(row["score"]) if row else "not measured"
        row = row or asdict(Row(name, "", None, section["note"] or target.needs))
        words = {"measure": target.measure, "target": str(target), "verdict": verdict}
        verdicts.append(row | words)
    return verdicts
