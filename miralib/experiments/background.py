"""Run an experiment in another process, which can be cancelled at any moment.

A thread would share torch's random numbers with the notebook, and could not be stopped.
"""

import json
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Timer

import psutil

from miralib.data.workers import exit_with
from miralib.errors import MiraError
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.definition import Experiment
from miralib.experiments.progress import News
from miralib.experiments.results import Result, own_path, read
from miralib.experiments.runner import finish, given_model, prepare, run
from miralib.model import Model
from miralib.patches import Parcel
from miralib.training.loop import Monitor, OutOfTime

LOG_TAIL = 20  # lines of a crashed run's output that its error shows
GRACE = 60  # seconds that a cancelled stage gets to end its update and save
MARK = "\x1e"  # begins a message to the caller, among the run's other output


class Background:
    """It starts at once, and ends when this process does. `news` ends when the run does.

    `result` is then set if it finished, and `saved` if it was cancelled in a stage of training.
    """

    result: Result | None = None
    saved: str | None = None  # where it stopped, in words

    def __init__(
        self, experiment: Experiment, weights: Model | str | Path | None, seed: int, device: str
    ) -> None:
        parcel = Parcel((experiment, weights, seed, device), run)
        self._folder, self._cancelled, self._training = TemporaryDirectory(), False, False
        self._stop = Path(self._folder.name) / "stop"  # the run stops once this file exists
        code = f"import {__name__} as it; it.serve()"
        with TemporaryFile() as order:
            pickle.dump(parcel, order)
            order.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(os.getpid()), self._stop],
                stdin=order,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                encoding="utf-8",  # as text, each turn of a progress bar is a line
                errors="replace",
                start_new_session=True,  # interrupting a cell leaves it running
            )

    def news(self) -> Iterator[News | str]:
        """A string is a line that the run has printed, such as the progress of making matches."""
        log = deque[str](maxlen=LOG_TAIL)
        with self._folder, self._process as process:
            for line in process.stdout or ():
                text, mark, message = line.partition(MARK)
                if text.strip():
                    log.append(text.rstrip())
                    yield text.strip()
                if not mark:
                    continue
                kind, content = json.loads(message)
                if kind == "news":
                    news = News(*content)
                    self._training = news.steps > 0
                    yield news
                elif kind == "result":
                    self.result = read(Path(content))
                elif kind == "saved":
                    self.saved = content
                else:
                    raise MiraError(content)
            if process.wait() and not self._cancelled:
                raise MiraError("\n".join([f"The run ended with code {process.returncode}:", *log]))

    def cancel(self) -> None:
        """What is finished stays in the cache, and a stage that is training saves a checkpoint."""
        self._cancelled = True
        if not self._training or self._process.poll() is not None:
            return self.kill()
        with suppress(FileNotFoundError):  # it has just ended
            self._stop.touch()
        timer = Timer(GRACE, self.kill)
        timer.daemon = True
        timer.start()

    def kill(self) -> None:
        self._cancelled = True
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                helpers = psutil.Process(self._process.pid).children(recursive=True)
                self._process.kill()
                for helper in helpers:
                    with suppress(psutil.NoSuchProcess):
                        helper.kill()


def serve() -> None:
    """The other process. Its arguments are the caller's id and the file that stops it."""
    exit_with(int(sys.argv[1]))
    stop, latest = Path(sys.argv[2]), list[News]()

    def send(kind: str, content: object) -> None:
        os.write(1, f"{MARK}{json.dumps([kind, content])}\n".encode())

    def watch(news: News) -> None:
        if not news.steps and stop.exists():  # between two stages there is nothing to save
            sys.exit()
        latest[:] = [news]
        send("news", news)

    try:
        experiment, weights, seed, device = pickle.load(sys.stdin.buffer).open()
        model = given_model(weights, experiment.game, device)
        cache = ExperimentCache(model, monitor=Monitor(stop=stop.exists))
        result = finish(experiment, prepare(experiment, model, seed), cache, watch)
        send("result", str(own_path(result)))
    except OutOfTime:
        (news,) = latest
        send("saved", f"update {news.step} of {news.task}, in {news.arm}, seed {news.seed}")
    except MiraError as error:
        send("error", str(error))
