"""Timing by the method of thinmat-bench: contenders take turns in shuffled order."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

ROUNDS = 7
LEAST_GRAPH_US = 1500
MOST_GRAPH_CALLS = 256

# One call for each copy of the weights.
Calls = Sequence[Callable[[], object]]


class Timing(NamedTuple):
    us: float
    spread: float  # the interquartile range over the median


def _eager_turn(calls: Calls, device: torch.device) -> Callable[[int], float]:
    rotation = itertools.cycle(calls)

    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def turn(count: int) -> float:
        next(rotation)()
        start = finish()
        for call in itertools.islice(rotation, count):
            call()
        return (finish() - start) * 1e6 / count

    return turn


def _graph_turn(calls: Calls, device: torch.device) -> Callable[[int], float]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        us = _eager_turn(calls, device)(2)
        length = len(calls) * math.ceil(
            min(max(LEAST_GRAPH_US / us, 32 if us < 1000 else 1), MOST_GRAPH_CALLS) / len(calls)
        )
        graph.capture_begin()
        try:
            for call in itertools.islice(itertools.cycle(calls), length):
                call()
        finally:
            graph.capture_end()

    def turn(count: int) -> float:
        replays = math.ceil(count / length)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / (replays * length)

    return turn


def side_by_side(
    contenders: Mapping[str, Calls], device: torch.device, milliseconds: float, *, eager: bool = False
) -> dict[str, Timing]:
    """Microseconds a call: on a GPU from CUDA-graph replays, unless `eager` asks for the wall clock."""
    make_turn = _eager_turn if eager or device.type == "cpu" else _graph_turn
    turns = {name: make_turn(calls, device) for name, calls in contenders.items()}
    counts = {name: math.ceil(milliseconds * 1e3 / ROUNDS / turn(4)) for name, turn in turns.items()}
    samples: dict[str, list[float]] = {name: [] for name in turns}
    shuffler = random.Random(1)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(turns), len(turns)):
            samples[name].append(turns[name](counts[name]))
    quartiles = {name: statistics.quantiles(values) for name, values in samples.items()}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}
