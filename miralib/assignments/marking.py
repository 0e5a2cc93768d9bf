"""`miralib mark`: every step of every student's assignments, in one table."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from pandas import DataFrame
from tqdm.auto import tqdm

from miralib.assignments.checking import PASSED, STEPS
from miralib.data.checks import positive
from miralib.errors import MiraError
from miralib.experiments.tidy import write_csv


def mark(submissions: str | Path, out: str | Path, seconds: float = 120) -> DataFrame:
    """Mark each folder in `submissions`, and write the table to the new CSV file `out`.

    It has a row for each student: the steps that pass in each assignment, and each step's verdict.
    This runs the students' code, each one's for at most so many `seconds`.
    """
    submissions, out = Path(submissions).expanduser().resolve(), Path(out).expanduser()
    positive("seconds", seconds)
    if out.exists():
        raise MiraError(f"{out} exists already. Choose another --out.")
    students = sorted(
        path for path in submissions.glob("*") if path.is_dir() and path.name[0] not in "._"
    )
    if not any(map(_work_in, students)):
        raise MiraError(f"{submissions} needs a folder for each student, with their a1_codec.py.")
    rows = []
    for student in tqdm(students, "marking", unit="student"):
        said = _verdicts(_work_in(student) or student, seconds)
        passed = {name: sum(said[x] == PASSED for x in steps) for name, steps in STEPS.items()}
        rows.append({"student": student.name, **passed, "total": sum(passed.values()), **said})
    write_csv(table := DataFrame(rows), out)
    return table


def _work_in(student: Path) -> Path | None:
    """The folder with their assignments, which an unpacked archive may have put further down."""
    found = [
        path.parent
        for path in student.rglob("a[0-9]_*")
        if path.stem in STEPS and not any(x[0] == "." for x in path.relative_to(student).parts)
    ]
    return min(found, key=lambda folder: (len(folder.parts), folder), default=None)


def _verdicts(folder: Path, seconds: float) -> dict[str, str]:
    with TemporaryDirectory() as scratch:  # where whatever their code saves will go
        results = Path(scratch, "results.jsonl")
        results.touch()
        command = [sys.executable, "-m", "miralib.assignments.submission"]
        command += [str(folder), str(results)]
        nowhere = subprocess.DEVNULL
        try:
            subprocess.run(
                command, cwd=scratch, timeout=seconds, stdin=nowhere, stdout=nowhere, stderr=nowhere
            )
            otherwise = "Not reached: the process ended."
        except subprocess.TimeoutExpired:
            otherwise = f"Not reached in {seconds:g} s."
        said = dict(map(json.loads, results.read_text(encoding="utf-8").splitlines()))
    return {step: said.get(step, otherwise) for steps in STEPS.values() for step in steps}
