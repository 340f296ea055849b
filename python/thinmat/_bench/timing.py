"""Timing by the method of thinmat-bench: contenders take turns in shuffled order."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

ROUNDS = 7
LEAST_GRAPH_US = 1500
MOST_GRAPH_CALLS = 256

# One call for each copy of the weights.
Calls = Sequence[Callable[[], object]]
# Runs once, and returns the microseconds that it took for each unit of work.
Turn = Callable[[], float]


class Timing(NamedTuple):
    us: float
    spread: float  # the interquartile range over the median


def now(device: torch.device) -> float:
    """Seconds on the wall clock, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def wall_clock(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Microseconds for each repeat."""
    start = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - start) * 1e6 / repeats


def captured(work: Callable[[], object]) -> Callable[[], object]:
    """The work as a CUDA graph. It must have run once already."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def _eager_turn(calls: Calls, device: torch.device) -> Callable[[int], float]:
    rotation = itertools.cycle(calls)

    def work(count: int) -> None:
        for call in itertools.islice(rotation, count):
            call()

    def turn(count: int) -> float:
        work(1)
        return wall_clock(partial(work, count), device) / count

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
    return take_turns({name: partial(turn, counts[name]) for name, turn in turns.items()})


def take_turns(
    turns: Mapping[str, Turn], rounds: int | None = None, seconds: float = math.inf
) -> dict[str, Timing]:
    """It stops early after `seconds`, once there are three samples of each."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    shuffler, start = random.Random(1), time.monotonic()
    for done in range(1, (rounds or ROUNDS) + 1):
        for name in shuffler.sample(list(turns), len(turns)):
            samples[name].append(turns[name]())
        if done >= 3 and time.monotonic() - start > seconds:
            break
    quartiles = {name: statistics.quantiles(values) for name, values in samples.items()}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}
