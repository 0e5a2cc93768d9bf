"""Open a chapter on an experiment's recorded result, with the reader's rerun beside it."""

from collections.abc import Mapping

from miralib.arena import FPS
from miralib.book.chapter import Chapter
from miralib.book.comparisons import interval, wrapped
from miralib.book.media import video
from miralib.book.pictures import labelled_grid
from miralib.book.results import WITHHELD, ranges
from miralib.book.text import say
from miralib.experiments import Result, recorded, report, run, why_stale
from miralib.experiments.paper import define, table
from miralib.experiments.results import own_path, read_samples
from miralib.game import TABLE, game_of
from miralib.model import Model


def nearest_scale(chapter: Chapter, game: str) -> str:
    """The chapter's, or the largest at which that game has experiments."""
    if game == TABLE:
        return chapter.scale if chapter.scale in table.CLIPS else "cpu"
    return "gpu" if chapter.scale == "paper" else chapter.scale


def find_results(
    chapter: Chapter, name: str, rerun: bool, seed: int, model: Model
) -> dict[str, Result]:
    """What there is of the "recorded" result and of "yours", which `rerun` makes on `model`.

    Both are of `model`'s game. A scale with no recorded result opens on that of `cpu` scale.
    """
    found, game = {}, game_of(model, "An experiment").name
    if book := recorded(name, chapter.scale, game) or recorded(name, "cpu", game):
        found["recorded"] = book
    if rerun:
        own = run(define(name, nearest_scale(chapter, game), game), model, seed)
        if own.scale == "smoke":
            say(WITHHELD)
        else:
            found["yours"] = own
    return found


def warn(name: str, game: str, book: Result | None) -> None:
    """Say so if the book's result is missing or stale."""
    if book is None:
        say(
            f"**`{name}` has no recorded result yet on the {game}**, so the book makes no claim "
            "about it. Set `rerun = True` to run it here."
        )
    elif reasons := why_stale(book, define(name, book.scale, game)):
        say(
            f"**The {game}'s recorded result of `{name}` is {report.staleness(reasons)}.** Today's "
            "code would give other numbers, and perhaps another verdict, so read it as a record "
            "of the earlier code. Set `rerun = True` for today's."
        )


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
    conclude("yours", result)


def conclude(source: str, result: Result) -> None:
    """Its verdict, its notes, and how it was made."""
    points = "".join(f"\n- {point}" for point in (*result.notes, report.origin(result)))
    say(f"**{source.title()}:** {report.headline(result)}\n{points}")


def show_part(results: Mapping[str, Result], scores: list[str], caption: str) -> None:
    """Every arm's `scores` as a figure, and the claims that are made of them as a table."""
    charts: dict[str, dict[str, tuple[float, float, float]]] = {}
    for score in scores:
        for source, result in results.items():
            for arm, row in result.arms.items():
                if found := row.scores.get(score):
                    label = wrapped(result.label(score), len(scores))
                    ends = found.mean, *interval(result, score, found)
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
