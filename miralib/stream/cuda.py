"""Launch a step as one CUDA graph, so that the GPU never waits for Python."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Run = Callable[[nn.Module], Tensor]  # a step of that network, on inputs that never move


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """What is launched inside this goes into `graph`, and is not run."""
    # The collector might destroy an old graph meanwhile, which fails a capture.
    collecting = gc.isenabled()
    gc.disable()
    try:
        # A notebook's other threads may go on using the GPU.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        if collecting:
            gc.enable()


def captured(run: Run, network: nn.Module, device: torch.device) -> Run:
    """Each call overwrites the result of the one before. Capturing it runs the step twice."""
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # compiles, and lets the libraries choose their kernels
            run(network), run(network)
        torch.cuda.current_stream().wait_stream(side)
        with capturing(graph, side):
            result = run(network)

    def replay(_: nn.Module, memory: Run = run) -> Tensor:
        """The graph has only addresses, so it must keep `run`, which owns their memory."""
        with torch.cuda.device(device):
            graph.replay()
        return result

    return replay
