"""Run a function over many arguments in fresh Python processes.

The pool is loky's. `multiprocessing` would import the caller's main script again in each process,
so a script with no `if __name__ == "__main__"`, such as a chapter, would run twice.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import islice
from threading import Thread
from typing import Any, TypeVar

import loky
import psutil

from miralib.data.checks import MAX_PROCESSES, whole
from miralib.errors import MiraError
from miralib.patches import Parcel

Job = TypeVar("Job")
Result = TypeVar("Result")
ONE_THREAD = {"NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_function: Callable[[Any], Any] | None = None  # in a worker: what it runs


def cores() -> int:
    """Those that this process may use. A cluster's scheduler often grants only some."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_each(
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Generator[Result, None, None]:
    """Yield what `function` gives for each job, in order. One worker: this process.

    The workers go on while the caller is busy, until they are two jobs each ahead of it. They
    run it with any patch that has been made to the package in this process.
    """
    workers = whole("workers", min(workers, len(jobs)), 0, MAX_PROCESSES)
    if workers <= 1:
        yield from map(function, jobs)
        return
    # The function travels with the jobs. As an argument of the initializer it could fill the pipe
    # to a worker that died while starting, and loky would wait for ever.
    parcel, caller = Parcel(function), (os.getpid(),)
    pool = loky.ProcessPoolExecutor(workers, initializer=exit_with, initargs=caller, env=ONE_THREAD)
    try:
        futures = (pool.submit(_run, parcel, job) for job in jobs)
        ahead = deque(islice(futures, 2 * workers))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(islice(futures, 1))
    except loky.BrokenProcessPool as error:
        raise MiraError(str(error)) from error
    finally:
        pool.shutdown(kill_workers=True)


def _run(parcel: Parcel, job: Any) -> Any:
    global _function
    _function = _function or parcel.open()
    return _function(job)


def exit_with(caller: int) -> None:
    """End this worker when the process `caller` ends: one that is killed cancels nobody."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(caller)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    Thread(target=watch, daemon=True).start()
