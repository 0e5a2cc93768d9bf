"""Run a function over many arguments in fresh Python processes.

`multiprocessing` would import the caller's main script again in each process, so a script with no
`if __name__ == "__main__"`, such as a chapter, would run twice. These workers import only miralib.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from queue import SimpleQueue

from miralib.errors import MiraError


def run_each(
    function: Callable[[int], None], jobs: Sequence[int], workers: int
) -> Generator[None, None, None]:
    """Call a picklable `function` on each job, and yield as each ends. One worker: this process."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        yield from map(function, jobs)
        return

    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    env = os.environ | {"PYTHONPATH": paths, "NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    processes: list[subprocess.Popen] = []
    idle: SimpleQueue[subprocess.Popen] = SimpleQueue()

    def run(job: int) -> None:
        process = idle.get()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((function, job)))
            error = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            error = MiraError(f"a worker process ended with status {process.wait()}")
        finally:
            idle.put(process)
        if error:
            raise error

    threads = ThreadPoolExecutor(workers)
    try:
        for _ in range(workers):
            pipe = subprocess.PIPE
            processes.append(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=env))
            idle.put(processes[-1])
        for future in as_completed([threads.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
        threads.shutdown()
        for process in processes:
            process.communicate()  # closes the pipes and reaps it


def serve() -> None:
    """A worker's life: answer each request with None or an exception, until the parent goes."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a library prints must not end up among the replies
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function, job = pickle.load(sys.stdin.buffer)
            reply = None
            try:
                function(job)
            except Exception as error:
                reply = error
            replies.write(pickle.dumps(reply))
