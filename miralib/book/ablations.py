"""An ablation as its chapter shows it: rollouts, figures and tables, beside the paper's."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from miralib.arena import FPS
from miralib.book import comparisons, plots
from miralib.book.chapter import Chapter
from miralib.book.comparisons import Point
from miralib.book.media import video
from miralib.book.pictures import labelled_grid
from miralib.book.recorded import conclude, find_results, nearest_scale, warn
from miralib.book.text import say, table
from miralib.experiments import Result, report
from miralib.experiments.paper import define, published
from miralib.experiments.paper.generation import Generation
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.results import own_path, read_samples, recorded_path
from miralib.game import TABLE, game_of
from miralib.model import Model

Place = Callable[[str], tuple[str, float] | None]  # from an arm's name to its line and its x


class Ablation:
    """Opens on the recorded result. With `rerun` it trains the arms here, on `model`'s device.

    It is that of `model`'s game. Nothing is shown until a method is called, and the verdict
    follows the first of its `tables`.
    """

    def __init__(self, chapter: Chapter, name: str, rerun: bool, seed: int, model: Model) -> None:
        game = game_of(model, "An experiment").name
        self.experiment = define(name, nearest_scale(chapter, game), game)
        self.results = find_results(chapter, name, rerun, seed, model)
        self._paper = published.table(name, game)
        # What it still has to say once. Its parts share these.
        self._warnings = [partial(warn, name, game, self.results.get("recorded"))]
        self._verdicts = [*self.results.items()]

    def explain(self, words: Callable[[Result], str]) -> None:
        """Say what `words` makes of the recorded result, so that its numbers are never typed."""
        if book := self.results.get("recorded"):
            say(words(book))

    def only(self, *arms: str) -> "Ablation":
        """With those rows alone, controls too, and the claims that need no others."""
        if unknown := {*arms} - self.experiment.rows.keys():
            raise ValueError(f"There is no arm {min(unknown)!r}.")
        part = copy(self)
        part._paper = {arm: row for arm, row in self._paper.items() if arm in arms}
        part.results = {
            source: replace(
                result,
                arms={arm: row for arm, row in result.arms.items() if arm in arms},
                findings=tuple(f for f in result.findings if {t[0] for t in f.terms} <= {*arms}),
            )
            for source, result in self.results.items()
        }
        return part

    def rollouts(self, caption: str, arms: Sequence[str] | None = None, columns: int = 4) -> None:
        """One video of those arms and the simulator. By default, of all arms."""
        self._check([])
        for source, result in self.results.items():
            path = _path(source, result)
            if not path.with_suffix(".mp4").exists():
                continue
            videos, chosen = read_samples(path), ["real", *(arms or result.contenders)]
            frames = list(range(len(videos["real"])))
            if isinstance(self.experiment.measure, Generation):  # it skips most of a long rollout
                seconds = Generation(**result.config["measure"]).sampled
                frames = [(t - 1) * FPS + n for t in seconds for n in range(FPS)]
            times = [f"{(frame + 1) / FPS:.1f} s" for frame in frames]
            video(
                labelled_grid({arm: videos[arm] for arm in chosen}, times, columns),
                f"{source.title()}: a clip of the test set, from each arm's first seed, with "
                f"the same inputs. Drag the bar to compare a moment. {caption}",
            )

    def figure(self, scores: Sequence[str], caption: str) -> None:
        """A panel for each score, over a panel of the paper's values where it has any."""
        self._check(scores)
        if self.results or any(s in row.scores for s in scores for row in self._paper.values()):
            comparisons.arms(self.results, self._paper, scores, caption)

    def curves(self, score: str, place: Place, x: str, caption: str, log: bool = False) -> None:
        """`score` along `x`, with each arm where `place` puts it."""

        def points(result: Result) -> list[Point]:
            return [Point(*at, arm, score) for arm in result.contenders if (at := place(arm))]

        if not any(map(place, self.experiment.arms)):
            raise ValueError("No arm has a place.")
        self.lines(points, score, x, caption, log)

    def drift(self, caption: str) -> None:
        """The score along the long rollouts."""

        def points(result: Result) -> list[Point]:
            marks = _measure(result).marks.items()
            return [
                Point(arm, time, arm, score) for arm in result.contenders for score, time in marks
            ]

        last, y = "late", "Distance from real frames"
        if self.experiment.game == TABLE:
            last, y = "playing_late", "All five bodies there and the puck moving"
        self.lines(points, last, "seconds into the rollout", caption, True, y)

    def lines(
        self,
        points: Callable[[Result], list[Point]],
        like: str,
        x: str,
        caption: str,
        log: bool,
        y: str = "",
    ) -> None:
        """Any scores of any arms. They have the unit and the floor of the score `like`.

        `y` names what several scores have in common.
        """
        self._check([like])
        if self.results:
            placed = {source: (r, points(r)) for source, r in self.results.items()}
            comparisons.lines(placed, like, x, caption, log, y)

    def losses(self, stage: str, caption: str) -> None:
        """Each arm's training loss in that stage, as a mean over its seeds."""
        self._check([])
        for source, result in self.results.items():
            series = {
                arm: tuple(np.mean([curves[stage] for curves in result.arms[arm].losses], 0))
                for arm in result.contenders
            }
            words = f"{source.title()}: means over the seeds. {caption}"
            plots.lines(series, "updates", "training loss", words, log=True)

    def tables(self, scores: Sequence[str]) -> None:
        """The paper's table beside ours, and then each claim with its verdict."""
        self._check(scores)
        theirs = [s for s in scores if any(s in row.scores for row in self._paper.values())]
        for source, result in self.results.items() or [("", None)]:
            ours = scores if result else []
            whose = f"{source.title()}: " if len(self.results) > 1 else ""
            header = [whose + result.label(s) for s in scores] if result else []
            header += ["The paper's arm"] if theirs else []
            header += [f"its {published.label(s)}" for s in theirs]
            rows = []
            for arm in result.arms if result else self._paper:
                found = result.arms[arm].scores if result else {}
                row = [arm, *(report.figure(found[s]) if s in found else "–" for s in ours)]
                label, values = self._paper.get(arm, ("–", {}))
                paper = [label, *(f"{values[s]:g}" if s in values else "–" for s in theirs)]
                rows.append(row + paper * bool(theirs))
            if header:
                table(["Arm", *header], rows)
            if result and result.findings:
                say(report.claims(result, result.findings))
        while self._verdicts:
            conclude(*self._verdicts.pop(0))

    def _check(self, scores: Sequence[str]) -> None:
        """Before anything is shown."""
        while self._warnings:
            self._warnings.pop()()
        if unknown := {*scores} - self.experiment.measure.scores.keys():
            raise ValueError(f"There is no score {min(unknown)!r}.")


def _measure(result: Result) -> Generation | AgainstSimulator:
    return (AgainstSimulator if result.game == TABLE else Generation)(**result.config["measure"])


def _path(source: str, result: Result) -> Path:
    book = recorded_path(result.name, result.scale, result.game)
    return book if source == "recorded" else own_path(result)
