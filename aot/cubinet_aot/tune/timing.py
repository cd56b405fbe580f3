"""Times GPU work fairly: inside CUDA graphs, from a cold L2, with the contenders interleaved."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

_PAST_L2 = 256 * 2**20
_MOST_LAUNCHES = 32
_GRAPH_MICROSECONDS = 500


def launches_for(microseconds: float) -> int:
    """Enough launches of about this length to hide a graph's own start."""
    return max(2, min(_MOST_LAUNCHES, round(_GRAPH_MICROSECONDS / microseconds)))


def copies_for(size: int, launches: int) -> int:
    """How many copies of a `size`-byte input to rotate through, so that no launch finds it in L2."""
    return min(launches, -(-_PAST_L2 // size))


@cache
def _workplace() -> tuple[torch.cuda.Stream, torch.Tensor]:
    return torch.cuda.Stream(), torch.ones(_PAST_L2 // 8, device="cuda")


def time_interleaved(contenders: Sequence[Callable[[int], Any]], launches: int, rounds: int = 5) -> list[float]:
    """Each contender's median µs for one launch. It is called with the launch's number, to pick its inputs by.

    Large GEMMs are limited by power, so whichever runs first would win: the order rotates with each round.
    """
    stream, filler = _workplace()
    stream.wait_stream(torch.cuda.current_stream())
    graphs, events = [], []
    with torch.cuda.stream(stream):
        pool = torch.cuda.graph_pool_handle()
        for contender in contenders:
            contender(0)
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool)
            for launch in range(launches):
                contender(launch)
            graph.capture_end()
        for round in range(-1, rounds):
            start = max(round, 0) * max(1, len(graphs) // rounds) % len(graphs)
            order = [*range(start, len(graphs)), *range(start)]
            for index in order[:: -1 if round // len(graphs) % 2 else 1]:
                begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                filler.sum()
                begin.record()
                graphs[index].replay()
                end.record()
                events += [(index, begin, end)] if round >= 0 else []
    stream.synchronize()
    times: list[list[float]] = [[] for _ in graphs]
    for index, begin, end in events:
        times[index].append(begin.elapsed_time(end) * 1000 / launches)
    return [statistics.median(each) for each in times]
