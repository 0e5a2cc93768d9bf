"""Run an experiment in another process, which can be cancelled at any moment.

A thread would share torch's random numbers with the notebook, and could not be stopped.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from miralib.errors import MiraError
from miralib.experiments.definition import Experiment
from miralib.experiments.progress import News
from miralib.experiments.results import Result, own_path, read
from miralib.experiments.runner import given_model, run
from miralib.model import Model
from miralib.patches import Parcel

LOG_TAIL = 1500  # bytes of a crashed run's output that its error shows


class Background:
    """It starts at once. `news` ends when the run does, and `result` is then set if it finished."""

    result: Result | None = None

    def __init__(
        self, experiment: Experiment, weights: Model | str | Path | None, seed: int, device: str
    ) -> None:
        parcel = Parcel((experiment, weights, seed, device), run)
        self._log, self._cancelled = TemporaryFile(), False
        with TemporaryFile() as order:
            pickle.dump(parcel, order)
            order.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as it; it.serve()"],
                stdin=order,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,  # interrupting a cell leaves it running
            )

    def news(self) -> Iterator[News]:
        with self._log, self._process as process:
            for line in process.stdout or ():
                kind, content = json.loads(line)
                if kind == "news":
                    yield News(*content)
                elif kind == "result":
                    self.result = read(Path(content))
                else:
                    raise MiraError(content)
            if process.wait() and not self._cancelled:
                self._log.seek(0)
                tail = self._log.read()[-LOG_TAIL:].decode(errors="replace")
                raise MiraError(f"The run ended with code {process.returncode}:\n{tail}")

    def cancel(self) -> None:
        """What is finished stays in the cache, and a stage goes on from its last checkpoint."""
        self._cancelled = True
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                helpers = psutil.Process(self._process.pid).children(recursive=True)
                self._process.kill()
                for helper in helpers:
                    with suppress(psutil.NoSuchProcess):
                        helper.kill()


def serve() -> None:
    """The other process. Once nobody reads its news, the broken pipe ends it."""
    pipe = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # all other output goes to the log

    def send(kind: str, content: object) -> None:
        print(json.dumps([kind, content]), file=pipe)

    try:
        experiment, weights, seed, device = pickle.load(sys.stdin.buffer).open()
        model = given_model(weights, device)
        result = run(experiment, model, seed, lambda news: send("news", news))
        send("result", str(own_path(result)))
    except MiraError as error:
        send("error", str(error))
