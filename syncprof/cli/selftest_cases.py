"""Small programs whose time belongs to one known line, for the self-test of a backend.

The line that causes its waits is marked "cause".
"""

from __future__ import annotations

from collections.abc import Callable

import torch

Case = Callable[[], object]
Cycles = Callable[[float], int]  # of torch.cuda._sleep() for so many seconds
QUEUE_LAUNCHES = 3000  # a queue holds about a thousand


def _matmul(cycles: Cycles) -> Case:
    matrix = torch.ones(4096, 4096, device="cuda", dtype=torch.half)

    def matmul() -> None:
        for _ in range(10):
            product = matrix @ matrix @ matrix @ matrix @ matrix  # cause
        product[0, 0].item()

    return matmul


def _graph(cycles: Cycles) -> Case:
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles(0.03))
        torch.cuda._sleep(cycles(0.002))
        torch.cuda.current_stream().wait_stream(side)

    def graph_with_branches() -> None:
        for _ in range(5):
            graph.replay()  # cause
            torch.cuda.current_stream().synchronize()

    return graph_with_branches


def _second_stream(cycles: Cycles) -> Case:
    side = torch.cuda.Stream()
    x = torch.ones((), device="cuda")
    length = cycles(0.03)

    def second_stream() -> None:
        for _ in range(5):
            with torch.cuda.stream(side):
                torch.cuda._sleep(length)  # cause
            torch.cuda.current_stream().wait_stream(side)
            x.item()

    return second_stream


def _full_queue(cycles: Cycles) -> Case:
    x = torch.ones((), device="cuda")
    length = cycles(0.0006)

    def full_queue() -> None:
        for _ in range(QUEUE_LAUNCHES // 2):
            torch.cuda._sleep(length)  # cause
            x.add_(1)
        x.item()

    return full_queue


def make_cases(cycles: Cycles) -> dict[str, Case]:
    """Each is profiled in a recording of its own, so the last is a graph's second."""
    graph = _graph(cycles)
    return {
        "graph with branches": graph,
        "matmul": _matmul(cycles),
        "second stream": _second_stream(cycles),
        "full queue": _full_queue(cycles),
        "second recording": graph,
    }
