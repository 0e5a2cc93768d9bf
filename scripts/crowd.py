"""Hold a crowd of viewers in a room on loopback. Print their frame rate and the server's memory."""

import asyncio
import json
import multiprocessing
import time
from itertools import cycle
from multiprocessing.queues import Queue
from types import SimpleNamespace
from typing import Any

import psutil
import tyro
from tornado.websocket import websocket_connect


def host(links: Queue, viewers: int, replay: bool) -> None:
    import numpy as np

    import miralib
    from miralib.play.server import serving

    model: Any = miralib.load()
    if replay:
        stream = model.start()
        steps = cycle([stream.step(np.zeros((4, 9)), range(4)) for _ in range(10)])
        loop = SimpleNamespace(frames=stream.frames, step=lambda keys, absent: next(steps))
        same = ("players", "key_streams", "size", "fps", "key_names", "opening", "game")
        model = SimpleNamespace(start=lambda seed: loop, **{x: getattr(model, x) for x in same})

    async def stay() -> None:
        async with serving(model, port=0, guests=viewers) as served:
            links.put(served.guest)
            await asyncio.Event().wait()

    asyncio.run(stay())


async def watch(link: str, counts: list[int], number: int) -> None:
    socket = await websocket_connect(link.replace("http", "ws", 1).replace("/?", "/ws?"))
    while isinstance(data := await socket.read_message(), bytes):
        if frame := json.loads(data[: data.index(b"\n")]).get("number"):
            counts[number] += 1
            if frame % 3 == 0:  # as the page does
                socket.write_message(json.dumps({"type": "ack", "number": frame}))


async def measure(link: str, server: psutil.Process, viewers: int, minutes: int) -> None:
    counts = [0] * viewers
    tasks = [asyncio.create_task(watch(link, counts, number)) for number in range(viewers)]
    for minute in range(1, minutes + 1):
        began, counts[:] = time.monotonic(), [0] * viewers
        await asyncio.sleep(60)
        slowest, memory = min(counts) / (time.monotonic() - began), server.memory_info().rss / 1e6
        print(f"Minute {minute}: {slowest:.1f} fps for the slowest, {memory:.0f} MB", flush=True)
    for task in tasks:
        task.cancel()


def main(viewers: int = 20, minutes: int = 10, replay: bool = False) -> None:
    """With `replay`, one second of the model's frames is looped, which times the server alone."""
    context = multiprocessing.get_context("spawn")
    links = context.Queue()
    server = context.Process(target=host, args=(links, viewers, replay), daemon=True)
    server.start()
    asyncio.run(measure(links.get(timeout=300), psutil.Process(server.pid), viewers, minutes))


if __name__ == "__main__":
    tyro.cli(main)
