"""Kill a task at random moments, and resume it. test_faults.py runs this in a process of its own.

Each try is a fork, so that none of them waits for the imports.
"""

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from random import Random

import test_experiments as toy
import tiny
import tqdm.auto

from miralib.config import changed
from miralib.data import generate
from miralib.experiments import Arm, run
from miralib.training import load_recipe, loop, train

KILLS = 20


def generation(folder, dino):
    generate(folder / "data", 4, 1, size=(16, 24), workers=1)
    return {x.name: x.read_bytes() for x in (folder / "data").glob("[!.]*")}


def training(folder, dino):
    train(changed(load_recipe("smoke"), tiny.recipe(dino)), folder / "run", precision="fp32")
    return {x.name: x.read_bytes() for x in (folder / "run").glob("*.safetensors")}


def experiment(folder, dino):
    arms = {"base": Arm(recipe={"stages": {"multi": {"objective": {"distil": 0}}}})}
    claims = (toy.brighter("base", "real"),)
    result = run(toy.toy(arms, claims, dino, scale="smoke"), tiny.model())
    return asdict(result.findings[0]) | {"light": asdict(result.arms["base"].scores["light"])}


def survives(task, root, dino):
    def go():
        return task(folder, dino)

    os.environ["MIRALIB_HOME"] = str(folder := root / task.__name__)
    for _ in "ab":  # the first also warms everything up
        shutil.rmtree(folder, ignore_errors=True)
        began, expected = time.monotonic(), go()
    span, rng, kills = time.monotonic() - began, Random(0), 0
    while kills < KILLS:
        shutil.rmtree(folder)
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    go()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            time.sleep(rng.uniform(0, 0.6 * span))
            os.kill(child, signal.SIGKILL)
            assert (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) <= 0
            kills += code < 0
        found = go()
        assert found == expected, [name for name in found if found[name] != expected.get(name)]
    print(f"{task.__name__} was killed {kills} times")


if __name__ == "__main__":
    loop.SAVE_SECONDS = 0
    for bar in tqdm.tqdm, tqdm.auto.tqdm:  # forks would share their lock, and die holding it
        bar.set_lock(threading.RLock())
    for each in generation, training, experiment:
        survives(each, Path(sys.argv[1]), sys.argv[2])
