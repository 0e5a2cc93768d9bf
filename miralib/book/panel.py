"""Pick arms, a budget and a seed, and watch them train in the background."""

import threading
import time
from dataclasses import replace
from pathlib import Path

import ipywidgets as widgets

from miralib.book.canvas import PALETTE, panels, png
from miralib.errors import MiraError
from miralib.experiments import Experiment, Result, recorded, report, scoreboard
from miralib.experiments.background import Background
from miralib.experiments.progress import News
from miralib.model import Model

BUDGETS = {"1/16": 1 / 16, "1/8": 1 / 8, "1/4": 1 / 4, "1/2": 1 / 2, "all": 1, "twice": 2}
DRAW_SECONDS = 3
Curves = dict[tuple[str, int, str], list[tuple[int, float]]]  # by arm, seed and stage
_shown: dict[tuple[str, str], "Panel"] = {}


class Panel(widgets.VBox):
    """`result` is that of its last run, once that has finished.

    `chosen` is the experiment as that run had it, with the ticked arms and the chosen budget.
    """

    def __init__(
        self,
        experiment: Experiment,
        weights: Model | str | Path | None = None,
        device: str = "auto",
    ) -> None:
        self.result: Result | None = None
        self.chosen = self._experiment = experiment
        self._weights, self._device = weights, device
        self._run: Background | None = None
        self.follower: threading.Thread | None = None
        narrow = {"indent": False, "layout": {"width": "auto", "margin": "0 1.5em 0 0"}}
        self.arms = [widgets.Checkbox(True, description=a, **narrow) for a in experiment.arms]
        self.budget = widgets.Dropdown(options=BUDGETS, value=1, description="Budget")
        self.seed = widgets.BoundedIntText(0, min=0, max=10**6, description="Seed")
        self.budget.layout.width = self.seed.layout.width = "13em"
        self.start = widgets.Button(description="Train", button_style="primary")
        self.cancel = widgets.Button(description="Cancel", disabled=True)
        self.status, self.detail = widgets.Label(), widgets.Label()
        for control in (*self.arms, self.budget):
            control.observe(lambda _: self._estimate(), "value")
        self._estimate()
        self.curves = widgets.Image(format="png", layout={"display": "none", "max_width": "100%"})
        self.report = widgets.Output()
        self.start.on_click(lambda _: self._start())
        self.cancel.on_click(lambda _: self._stop())
        rows = self.arms, [self.budget, self.seed, self.start, self.cancel]
        boxes = [widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        super().__init__([*boxes, self.status, self.detail, self.curves, self.report])

    def close(self) -> None:
        self._stop()
        super().close()

    def _stop(self) -> None:
        if run := self._run:
            run.cancel()

    def _ticked(self) -> list[str]:
        return [box.description for box in self.arms if box.value]

    def _estimate(self) -> None:
        self.status.value = "Nothing is trained until you press Train."
        self.detail.value = estimate(self._experiment, self._ticked(), self.budget.value)

    def _start(self) -> None:
        if self._run:  # a second click can arrive before the button is disabled
            return
        if not (names := self._ticked()):
            self.status.value = "Tick one arm or more."
            return
        chosen = self._experiment.only(names)
        self.chosen = replace(chosen, budget=chosen.budget * self.budget.value)
        try:
            self._run = Background(self.chosen, self._weights, self.seed.value, self._device)
        except MiraError as error:
            self._say({"text/plain": str(error)})
            self.status.value = "Failed."
            return
        self.result, self.report.outputs, self.curves.layout.display = None, (), "none"
        self._lock(True, "Starting.")
        self.follower = threading.Thread(target=self._follow, args=[self._run], daemon=True)
        self.follower.start()

    def _lock(self, running: bool, status: str) -> None:
        for control in (*self.arms, self.budget, self.seed, self.start):
            control.disabled = running
        self.cancel.disabled, self.status.value = not running, status
        self.detail.value = ""

    def _follow(self, run: Background) -> None:
        curves: Curves = {}
        status, drawn = "Failed.", 0.0
        try:
            for news in run.news():
                if isinstance(news, str):
                    self.detail.value = news
                    continue
                self.status.value, self.detail.value = str(news), ""
                if _add(curves, news) and time.monotonic() > drawn + DRAW_SECONDS:
                    self._draw(curves)
                    drawn = time.monotonic()
            status = "Cancelled. Whatever was finished is kept."
            if run.saved:
                status = f"Cancelled. Train goes on after {run.saved}."
            if run.result:
                self.result, status = run.result, "Finished."
                self._say({"text/markdown": report.markdown(run.result)})
            self._draw(curves)
        except MiraError as error:
            self._say({"text/plain": str(error)})
        finally:
            run.kill()
            self._run = None
            self._lock(False, status)

    def _say(self, data: dict[str, str]) -> None:
        self.report.outputs = ({"output_type": "display_data", "data": data, "metadata": {}},)

    def _draw(self, curves: Curves) -> None:
        if not (stages := list(dict.fromkeys(stage for _, _, stage in curves))):
            return
        figure, axes = panels(1, len(stages), 2.8)
        arms, marks = list(self._experiment.arms), {}
        for (arm, _, stage), points in curves.items():
            ax = axes[stages.index(stage)]
            colour = PALETTE[arms.index(arm) % len(PALETTE)]
            (marks[arm],) = ax.plot(*zip(*points, strict=True), ".-", color=colour, ms=2, lw=1)
            ax.set(title=stage, xlabel="update", ylabel="loss")
        figure.legend(marks.values(), marks, loc="outside right upper", frameon=False)
        self.curves.value, self.curves.layout.display = png(figure), "block"


def estimate(experiment: Experiment, arms: list[str], budget: float) -> str:
    """What training those arms will take, by the book's own run of the experiment."""
    # Arms that differ only in how they are sampled or scored share their models.
    chosen = (experiment.arms[name] for name in arms)
    trained = {repr(replace(x, sampling={}, prompt={}, sampler=None)) for x in chosen if x.trained}
    models = len(trained) * (1 if experiment.scale == "smoke" else experiment.seeds)
    work = f"Models to train, unless the cache has them: {models}."
    book = recorded(experiment.name, experiment.scale, experiment.game)
    if not (book and (timed := [book.arms[x].seconds for x in arms if x in book.arms])):
        return f"{work} The book has not timed them, so begin with a small budget."
    # An arm's seconds include what it shares with others, such as a codec. One that the book
    # lacks is taken to cost as much as the rest.
    seconds = min(sum(timed), book.seconds) * len(arms) / len(timed) * budget * experiment.budget
    return (
        f"{work} At the pace of the book's run, that is roughly {scoreboard.cost(book, seconds)}."
    )


def _add(curves: Curves, news: News) -> bool:
    if news.loss is not None:
        curves.setdefault((news.arm, news.seed, news.task), []).append((news.step, news.loss))
    return news.loss is not None


def panel(
    experiment: Experiment, device: object = "auto", weights: Model | str | Path | None = None
) -> Panel:
    """A `Panel`, to end a cell with. It cancels and closes the last one of that experiment.

    `weights` is the given model or its folder, by default the one that ships for the experiment's
    game. Its run has whatever the cells have defined or patched by the time that Train is pressed.
    """
    if old := _shown.pop(key := (experiment.name, experiment.game), None):
        old.close()
    _shown[key] = Panel(experiment, weights, str(device))
    return _shown[key]
