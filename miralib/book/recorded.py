"""Open a chapter on an experiment's recorded result, with the reader's rerun beside it."""

import textwrap
from collections.abc import Mapping

from miralib.arena import FPS
from miralib.book.chapter import Chapter
from miralib.book.media import video
from miralib.book.pictures import labelled_grid
from miralib.book.results import WITHHELD, ranges
from miralib.book.text import say
from miralib.experiments import Result, recorded, report, run, why_stale
from miralib.experiments.paper import define
from miralib.experiments.results import own_path, read_samples
from miralib.model import Model


def open_results(
    chapter: Chapter, name: str, rerun: bool, seed: int, model: Model
) -> dict[str, Result]:
    """What there is of the "recorded" result and of "yours", which `rerun` makes on `model`.

    A scale with no recorded result of its own opens on that of `cpu` scale.
    """
    found = {}
    if book := recorded(name, chapter.scale) or recorded(name, "cpu"):
        found["recorded"] = book
        _introduce("Recorded", book)
        if reasons := why_stale(book, define(name, book.scale)):
            say(
                f"**That result is {report.staleness(reasons)}.** Today's code would give other "
                "numbers, and perhaps another verdict, so read what follows as a record of the "
                "earlier code. Set `rerun = True` for today's."
            )
    else:
        say(f"**`{name}` has no recorded result yet.** Set `rerun = True` to run it here.")
    if rerun:
        own = run(define(name, chapter.scale), model, seed)
        if own.scale == "smoke":
            say(WITHHELD)
        else:
            found["yours"] = own
            _introduce("Yours", own)
    return found


def show_own(result: Result, caption: str) -> None:
    """A run of the reader's own experiment: its rollouts, its scores and its verdicts."""
    if (path := own_path(result)).with_suffix(".mp4").exists():
        videos = read_samples(path)
        times = [f"{(frame + 1) / FPS:.1f} s" for frame in range(len(videos["real"]))]
        video(labelled_grid(videos, times, 3), caption)
    if result.scale == "smoke":
        say(WITHHELD)
        return
    show_part({"yours": result}, list(result.scores), "Each arm's scores, over seeds and matches.")
    _introduce("Yours", result)


def _introduce(whose: str, result: Result) -> None:
    points = "".join(f"\n- {point}" for point in (*result.notes, report.origin(result)))
    say(f"**{whose}:** {report.headline(result)}\n{points}")


def show_part(results: Mapping[str, Result], scores: list[str], caption: str) -> None:
    """Every arm's `scores` as a figure, and the claims that are made of them as a table."""
    charts: dict[str, dict[str, tuple[float, float, float]]] = {}
    for score in scores:
        for source, result in results.items():
            for arm, row in result.arms.items():
                if found := row.scores.get(score):
                    about, unit = result.scores[score]
                    label = f"{score} ({unit})" if unit else textwrap.fill(f"{score}: {about}", 40)
                    ends = found.mean, found.mean - found.margin, found.mean + found.margin
                    name = f"{arm}, {source}" if len(results) > 1 else arm
                    charts.setdefault(label, {})[name] = ends
    if not charts:
        say("*There is no result to show here yet.*")
        return
    ranges(charts, caption)
    for source, result in results.items():
        findings = [f for f in result.findings if {score for _, score, _ in f.terms} <= {*scores}]
        say(
            (f"{source.title()}:\n\n" if len(results) > 1 else "") + report.claims(result, findings)
        )
